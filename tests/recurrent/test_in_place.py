"""A donated call copies neither the states nor the checkpoints' bookkeeping."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct

import jaxkv
from jaxkv import CacheConfig, RecurrentState

pytestmark = pytest.mark.usefixtures("usual_buffers")


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="reads the CPU's program")
@pytest.mark.parametrize(("rows", "shape"), [(1, (1, 1)), (4, (32,))])
def test_a_whole_life_copies_no_pool_of_states(rows, shape):
    """The second state is only the last token, so nothing makes its write wait for its read."""
    wide = ShapeDtypeStruct((64, 128), jnp.float32), ShapeDtypeStruct((4096,), jnp.bfloat16)
    config = CacheConfig([RecurrentState(wide)] * 2, 1, 4, 64, num_checkpoints=9996)

    def shift(state, x):
        y = x + state[1].astype(x.dtype) + state[0].sum()
        return (state[0] + x[:128][None], x), y

    def life(cache, seqs, tokens, x):
        cache, _ = jaxkv.admit(cache, seqs, jnp.resize(tokens, (rows, 40)), seqs)
        cache, step = jaxkv.allocate(cache, seqs, tokens, seqs)
        cache, y = jaxkv.recur(cache, step, 0, shift, x)
        state, z = jax.vmap(shift)(jaxkv.read_state(cache, step, 1), step.last(x)[:, 0])
        cache = jaxkv.commit(jaxkv.write_state(cache, step, 1, state), step)
        cache, _ = jaxkv.rollback(jaxkv.fork(cache, seqs, seqs + 1)[0], seqs, seqs)
        return jaxkv.release(cache, seqs), y, z

    cache, ints = jax.eval_shape(lambda: jaxkv.init(config)), np.zeros(shape, np.int32)
    arguments = cache, np.zeros(rows, np.int32), ints, np.zeros((*shape, 4096), np.float32)
    compiled = jax.jit(life, donate_argnums=0).lower(*arguments).compile()
    assert compiled.memory_analysis().alias_size_in_bytes >= config.pool_bytes
    assert not re.findall(r"\[(?:20000,|9996).* (?:copy|convert|transpose)\(", compiled.as_text())
    assert compiled.memory_analysis().temp_size_in_bytes < config.pool_bytes / 100


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="reads the CPU's program")
def test_tentative_tokens_take_no_state_each():
    state, rows, width = ShapeDtypeStruct((256, 256), jnp.float32), 2, 16
    config = CacheConfig([RecurrentState(state)] * 8, 1, rows, 64, num_checkpoints=100)

    def cell(state, x):
        return 0.9 * state + jnp.outer(x, x), x @ state

    def feed(cache, seqs, tokens, x, tentative):
        cache, step = jaxkv.allocate(cache, seqs, tokens, seqs, tentative=tentative)
        for layer in range(len(config.layers)):
            cache, x = jaxkv.recur(cache, step, layer, cell, x)
        return jaxkv.commit(cache, step, accepted=x[:, 0].argmax(axis=1) if tentative else None)

    cache, ints = jax.eval_shape(lambda: jaxkv.init(config)), np.zeros((rows, width), np.int32)
    arguments = cache, ints[:, 0], ints, np.zeros((rows, width, 256), np.float32)
    plain, guessing = (
        jax.jit(feed, donate_argnums=0, static_argnums=4).lower(*arguments, tentative).compile()
        for tentative in (0, width - 1)
    )
    extra = np.subtract(*(each.memory_analysis().temp_size_in_bytes for each in (guessing, plain)))
    assert extra < 0.5 * rows * len(config.layers) * state.size * 4
