"""A donated step copies nothing pool-sized, as the compiled program and the buffers show."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkv
from jaxkv import CacheConfig, FullAttention, SlidingWindow
from jaxkv.attention import copy_blocks
from tests.attention.oracle import DTYPES
from tests.marks import slow_but

pytestmark = pytest.mark.usefixtures("usual_buffers")
LAYERS = [FullAttention(2, 32), SlidingWindow(2, 32, 20)] * 2


def shapes(layers, dtype, tokens=(1, 1)):
    """An abstract cache with a pool of 512 MiB, and a step."""
    config = CacheConfig.for_memory(2**29, layers, 2, 256, dtype=dtype)
    cache = jax.eval_shape(lambda: jaxkv.init(config))
    rows = np.arange(3 - len(tokens))
    return jax.eval_shape(jaxkv.allocate, cache, rows, np.zeros(tokens, int), rows)


def assert_in_place(function, cache, *arguments):
    compiled = jax.jit(function, donate_argnums=0).lower(cache, *arguments).compile()
    memory, pool = compiled.memory_analysis(), cache.config.pool_bytes
    assert memory.alias_size_in_bytes >= pool
    assert memory.temp_size_in_bytes < pool / 256  # The scales alone would be more.
    pages = len(cache.pages.values)
    assert not re.findall(rf"\[{pages},.* (?:copy|convert|transpose)\(", compiled.as_text())


def decode_loop(cache, step, x, turns, chained=True):
    def one_step(_, state):
        cache, q = state
        for layer, spec in enumerate(cache.config.layers[:3]):
            heads = np.s_[..., : spec.num_kv_heads, : spec.head_dim]
            kv = (q if chained else x)[heads]
            cache, y = jaxkv.attend(cache, step, layer, q[heads], kv, -kv)
            q = q.at[heads].add(y)
        return cache, q

    return jax.lax.fori_loop(0, turns, one_step, (cache, x))


@pytest.mark.parametrize("dtype", slow_but([jnp.float32, jnp.bfloat16], DTYPES))
def test_a_decode_loop_at_batch_1(dtype):
    assert_in_place(decode_loop, *shapes(LAYERS[:1] * 3, dtype), jnp.ones((1, 1, 2, 32)), 5)


def test_layers_of_different_shapes():
    layers = [FullAttention(2, 32), SlidingWindow(1, 16, 20)]
    assert_in_place(decode_loop, *shapes(layers, jnp.bfloat16), jnp.ones((1, 1, 2, 32)), 5)


def test_k_and_v_that_do_not_depend_on_the_layer_before():
    loop = functools.partial(decode_loop, chained=False)
    assert_in_place(loop, *shapes(LAYERS[:1] * 2, jnp.float32), jnp.ones((1, 1, 2, 32)), 5)


def test_a_packed_step_scanned_over_mixed_layers():
    def model(cache, step, x):
        def one_layer(layer, state):
            return jaxkv.attend(state[0], step, layer, *[state[1]] * 3)

        return jax.lax.fori_loop(0, 4, one_layer, (cache, x))

    assert_in_place(model, *shapes(LAYERS, jnp.int8, (16,)), jnp.ones((16, 2, 32)))


def test_copying_one_block():
    def copy(cache, source, target):
        return cache.replace(pages=copy_blocks(cache.pages, source, target))

    cache, _ = shapes(LAYERS[:1], jnp.float8_e4m3fn)
    assert_in_place(copy, cache, np.int32([0]), np.int32([1]))
