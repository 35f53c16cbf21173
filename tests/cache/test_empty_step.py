"""A replica with nothing to do runs its peers' shape of step on no token."""

import chex
import jax
import numpy as np

import jaxkv
from jaxkv.blocks.attachments import NOTHING
from jaxkv.cache.batching import Shape, allocate_packed, reshaped
from tests.generation import toy


def test_a_step_of_no_token_in_fewer_rows_writes_nothing():
    params, tokens = toy.weights(0, 2), np.arange(8, dtype=np.int32)

    @jax.jit
    def feed(cache, seqs, counts):
        cache, step = allocate_packed(cache, seqs, tokens + counts[0], counts, NOTHING)
        cache, _ = toy.paged(params, cache, reshaped(cache, step, Shape(1, packed=True))[0])
        return jaxkv.commit(cache, step)

    cache = jaxkv.init(jaxkv.CacheConfig([toy.STATE, toy.FULL], 4, 2, 16, 4))
    cache = feed(jaxkv.admit(cache, [0], [[0]], [1])[0], np.int32([0, -1]), np.int32([6, 0]))
    after = feed(cache, np.int32([-1, -1]), np.int32([0, 0]))
    assert jaxkv.seq_lengths(after).tolist() == [6, -1]
    chex.assert_trees_all_equal((after.pages, after.states), (cache.pages, cache.states))
