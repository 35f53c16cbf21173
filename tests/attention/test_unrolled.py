"""A decode step's products on a CPU, straight from the pool."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkv
from jaxkv import CacheConfig, FullAttention, SlidingWindow
from jaxkv.attention.portable import unrolled
from tests.attention.oracle import Bare

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="Only a CPU takes this way.")


@pytest.mark.parametrize(
    ("dtype", "atol"), [(jnp.float32, 2e-5), (jnp.bfloat16, 3e-2), (jnp.int8, 4e-2)]
)
def test_it_gives_dense_attention_in_a_pool_of_nans(dtype, atol):
    layers = [FullAttention(2, 32), SlidingWindow(2, 32, 70)]
    bare = Bare(CacheConfig(layers, 120, 3, 160, 8, dtype), "cpu", group=3)
    assert unrolled.suits(bare.pages, 3)
    bare.poison()
    bare.write([150, 63, 0], (3, 150))

    def spoil(q, k, v):
        v[1, 0, 1, 5] = np.inf
        return q, k, v

    for counts, edit in ([1, 1, 1], None), ([1, 1, 0], spoil), ([0, 1, 1], None):
        bare.feed(counts, (3, 1), edit, atol)


@pytest.mark.parametrize("rows", [1, 16])
def test_xla_fuses_every_gather_and_leaves_the_layers_their_threads(rows, usual_buffers):
    config = CacheConfig([FullAttention(3, 64)] * 2, 4096, rows, 128)
    cache, ones = jax.eval_shape(lambda: jaxkv.init(config)), np.ones(rows, np.int32)
    cache, step = jax.eval_shape(jaxkv.allocate, cache, ones, ones[:, None], ones)

    def model(cache, step, q):
        def layer(index, state):
            kv = state[1][:, :, :3]
            return jaxkv.attend(state[0], step, index, state[1], kv, kv)

        return jax.lax.fori_loop(0, 2, layer, (cache, q))

    q = jnp.ones((rows, 1, 9, 64))
    compiled = jax.jit(model, donate_argnums=0).lower(cache, step, q).compile()
    # One pass's K alone would be 48 KiB a row, and each unfused gather several times that.
    assert compiled.memory_analysis().temp_size_in_bytes < max(rows, 2) * 32 * 1024
    entry = compiled.as_text().split("\nENTRY")[1]
    assert re.search(r" while\(", entry) and "xla_cpu_small_call" not in entry
