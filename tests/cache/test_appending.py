"""Appending, compiled as for users: JAX 0.10 has miscompiled it for a pool this small."""

import numpy as np

import jaxkv


def test_a_prompt_that_fills_the_pool_gets_every_block(optimized):
    cache = jaxkv.init(jaxkv.CacheConfig([jaxkv.FullAttention(2, 8)], 3, 4, 48, block_size=4))
    tokens = np.arange(1, 17, dtype=np.int32)[None]
    cache, _ = jaxkv.admit(cache, [3], tokens, [12])
    cache = jaxkv.commit(*jaxkv.allocate(cache, [3], tokens, [12]))
    assert cache.block_state.seqs.tables[3, 0, :4].tolist() == [0, 1, 2, -1]
    assert jaxkv.lookup(cache, tokens, [13]) == 12
