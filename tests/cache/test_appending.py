"""A CPU appends long rows a block at a time, and other platforms a token at a time."""

import math
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkv
from jaxkv.blocks import steps
from jaxkv.blocks.state import BlockState

LAYERS = [jaxkv.FullAttention(1, 1), jaxkv.SlidingWindow(1, 1, 8)]


@pytest.mark.parametrize("shape", [(3, 9), (26,)], ids=["padded", "packed"])
def test_both_ways_leave_the_same_state(shape):
    config, rng = jaxkv.CacheConfig(LAYERS, 24, 3, 32, block_size=4), np.random.default_rng(0)
    empty = [BlockState.empty(config, name, jnp.zeros(4, jnp.uint32)) for name in ("cpu", "tpu")]
    # Each slot's part-filled blocks are at the pool's end, where no new block is taken from.
    tables = np.broadcast_to(23 - np.arange(6, dtype=np.int32).reshape(3, 2, 1), (3, 2, 8))

    def after(state, lengths, *step):
        seqs = state.seqs.replace(length=lengths, tables=tables)
        state, allocation = steps.allocate(state.replace(seqs=seqs, tokens=state.tokens - 5), *step)
        return state.seqs, state.tokens, allocation

    for _ in range(200):
        lengths, counts = rng.integers(-1, 30, 3, np.int32), rng.integers(-1, 14, 3, np.int32)
        step = np.int32(rng.permutation(3)), rng.integers(1, 100, shape, np.int32), counts
        chex.assert_trees_all_equal(*(after(state, lengths, *step) for state in empty))


def test_appending_blocks_copies_nothing_as_large_as_the_pool():
    def two_steps(cache, seqs, tokens, counts):
        cache = jaxkv.commit(*jaxkv.allocate(cache, seqs, tokens, counts))
        return jaxkv.allocate(cache, seqs + 1, tokens, counts)

    cache = jax.eval_shape(lambda: jaxkv.init(jaxkv.CacheConfig(LAYERS[:1], 50_000, 256, 4096)))
    row, tokens = np.ones(1, np.int32), np.ones((1, 64), np.int32)
    text = jax.jit(two_steps, donate_argnums=0).lower(cache, row, tokens, row).compile().as_text()
    copies = re.findall(r"= \w+\[([\d,]+)\]\S* copy\(", text)
    assert not [shape for shape in copies if math.prod(map(int, shape.split(","))) >= 50_000]
