"""Appending, compiled as for users: LLVM's faults show only when it optimises."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxkv


def test_the_compiler_splits_positions_into_blocks_and_offsets(optimized):
    """JAX 0.10.0 does not. Its LLVM negates the absolute value of a sum of non-negative numbers."""

    @jax.jit
    def places(length):
        return jnp.divmod(jnp.maximum(length, 0) + jnp.arange(5), 4)

    np.testing.assert_array_equal(places(6), np.divmod(6 + np.arange(5), 4))


def test_a_prompt_that_fills_the_pool_gets_every_block(optimized):
    cache = jaxkv.init(jaxkv.CacheConfig([jaxkv.FullAttention(2, 8)], 3, 4, 48, block_size=4))
    tokens = np.arange(1, 17, dtype=np.int32)[None]
    cache, _ = jaxkv.admit(cache, [3], tokens, [12])
    cache = jaxkv.commit(*jaxkv.allocate(cache, [3], tokens, [12]))
    assert cache.block_state.seqs.tables[3, 0, :4].tolist() == [0, 1, 2, -1]
    assert jaxkv.lookup(cache, tokens, [13]) == 12
