"""A step of another cache, as between a draft and a target model, touches nothing."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkv
from tests.marks import slow

LAYERS = [jaxkv.FullAttention(1, 2), jaxkv.RecurrentState(jax.ShapeDtypeStruct((), jnp.float32))]
CONFIG = jaxkv.CacheConfig(LAYERS, num_blocks=6, max_seqs=2, max_seq_len=16, block_size=4)


def run_layers(cache, step):
    x = step.tokens.astype(jnp.float32)
    heads = jnp.stack([x, x], axis=-1)[..., None, :]
    cache, *attended = jaxkv.attend(cache, step, 0, heads, heads, heads, return_lse=True)
    state = jaxkv.read_state(cache, step, 1)
    cache, y = jaxkv.recur(cache, step, 1, lambda state, x: (state + x, state), x)
    return cache, (*attended, state, y)


def opened(config=CONFIG, key=0, slot=1, before=(1, 2), tokens=(3, 4)):
    """A cache with a bystander in slot 0, and an open step in `slot` after one of `before`."""

    def allocate(cache, slot, tokens):
        return jaxkv.allocate(cache, [slot], [[*tokens, *[0] * (8 - len(tokens))]], [len(tokens)])

    cache = jaxkv.init(config, key=jax.random.key(key))
    for seq, start in (0, [9] * 4), (slot, before):
        cache, step = allocate(jaxkv.admit(cache, [seq], [[0]], [1])[0], seq, start)
        cache = jaxkv.commit(run_layers(cache, step)[0], step)
    return allocate(cache, slot, tokens)


@pytest.mark.parametrize(
    "difference",
    [
        {"before": [1] * 8},
        {"before": [1]},
        {"before": [2, 1]},
        {"tokens": [3, 5]},
        {"key": 1},
        slow({"config": dataclasses.replace(CONFIG, layers=LAYERS * 2)}),
        slow({"config": dataclasses.replace(CONFIG, max_seqs=3), "slot": 2}),
    ],
    ids=["longer", "shorter", "history", "tokens", "key", "layers", "slot"],
)
def test_it_writes_and_commits_nothing_and_gives_nan(difference):
    (cache, own), (_, foreign) = opened(), opened(**difference)
    after, (y, lse, state, recurred) = run_layers(cache, foreign)
    assert all(np.isnan(x).all() for x in (y[:, :2], lse[:, :2], state, recurred[:, :2]))
    after = jaxkv.write_state(jaxkv.write(after, foreign, 0, y, y), foreign, 1, jnp.ones(1))
    chex.assert_trees_all_equal(jaxkv.commit(after, foreign), cache)
    assert np.isfinite(run_layers(cache, own)[1][0]).all()
