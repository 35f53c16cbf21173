"""Which prefixes outlast the others: kept ones, and checkpoints that save much."""

import itertools

import jax
import numpy as np
import pytest

import jaxkv
from jaxkv.blocks.endings import TURNOVERS_A_REVIEW
from tests.generation import toy
from tests.marks import slow

WIDTH = 64
KINDS = {
    "full": [toy.FULL],
    "hybrid": [toy.STATE, toy.FULL],
    "windows": [toy.WINDOW, toy.FULL],
    "window alone": [toy.WINDOW],
}
_firsts = itertools.count(100)


def empty(kind, blocks=40, checkpoints=8):
    return jaxkv.init(
        jaxkv.CacheConfig(KINDS[kind], blocks, 1, WIDTH, 4, num_checkpoints=checkpoints)
    )


@jax.jit
def _serve(cache, prompt, length, reply, keep):
    cache, (cached, _) = jaxkv.admit(cache, [0], prompt[None], length[None])
    ends = jax.numpy.stack([(length - 1) // 4 * 4, length, length + reply])

    def feed(cache, end):
        done = jaxkv.seq_lengths(cache)
        rest = jax.numpy.roll(prompt, -done[0])[None]
        return jaxkv.commit(*jaxkv.allocate(cache, [0], rest, end - done)), None

    return jaxkv.release(jax.lax.scan(feed, cache, ends)[0], [0], keep=keep), cached[0]


def serve(cache, first, length, keep=False, reply=0):
    """A prompt that repeats one token. Returns the cache and the hit."""
    return _serve(cache, np.full(WIDTH, first, np.int32), np.int32(length), np.int32(reply), keep)


def flood(cache, count, length=9, keep=False):
    for first in itertools.islice(_firsts, count):
        cache = serve(cache, first, length, keep)[0]
    return cache


@pytest.mark.parametrize("kind", ["hybrid", "window alone", slow("full"), slow("windows")])
def test_a_kept_prefix_outlasts_other_traffic_and_its_own_plain_hits(kind):
    cache = serve(serve(empty(kind), 1, 21, keep=True, reply=14)[0], 2, 21)[0]
    for _ in range(2):
        cache, hit = serve(flood(cache, 60), 1, 21)
        assert hit == 20
    assert serve(cache, 2, 21)[1] == 0
    jaxkv.check(cache)


def test_a_kept_prefix_lapses_only_if_nobody_asks_for_it():
    cache = serve(serve(empty("hybrid", 8), 1, 5, keep=True)[0], 2, 5, keep=True)[0]
    for _ in range(5):
        cache, hit = serve(flood(cache, TURNOVERS_A_REVIEW * 8 // 4), 1, 5)
        assert hit == 4
    assert (jaxkv.stats(cache).kept_blocks, jaxkv.stats(cache).kept_checkpoints) == (1, 1)
    assert serve(cache, 2, 5)[1] == 0


def test_with_everything_kept_blocks_go_as_by_lru():
    rng, caches = np.random.default_rng(0), {keep: empty("full") for keep in (False, True)}
    for first, length in zip(rng.zipf(1.3, 300) % 30, rng.integers(1, 40, 300), strict=True):
        hits = []
        for keep, cache in caches.items():
            caches[keep], hit = serve(cache, first, length, keep)
            hits.append(int(hit))
        assert hits[0] == hits[1]
    assert jaxkv.stats(caches[True]).kept_blocks == 30


@pytest.mark.slow
def test_a_costly_checkpoint_outlasts_cheap_ones_but_not_for_ever():
    cache = flood(serve(empty("hybrid", 400), 1, 61)[0], 16, length=5)
    assert jaxkv.stats(cache).checkpoint_evictions == 9
    assert serve(cache, 1, 61)[1] == 60

    cache, hit = serve(flood(cache, 40, length=5), 1, 61)
    stats = jaxkv.stats(cache)
    assert (hit, stats.stateless_tokens, stats.evictions) == (0, 60, 0)
    assert (stats.held_checkpoints, stats.cached_checkpoints) == (0, 8)


def test_priorities_may_wrap_round():
    cache = empty("hybrid", 400)
    state = cache.block_state
    state = state.replace(checkpoints=state.checkpoints.replace(floor=np.int32(2**31 - 8)))
    cache = flood(serve(cache.replace(block_state=state), 1, 61)[0], 16, length=5)
    assert cache.block_state.checkpoints.floor < 0 and serve(cache, 1, 61)[1] == 60


@pytest.mark.parametrize(
    ("keep", "error"), [(1, TypeError), ("no", TypeError), ([True] * 2, ValueError)]
)
def test_keep_must_be_a_bool_for_each_row(keep, error):
    with pytest.raises(error, match="keep must"):
        jaxkv.release(empty("full"), [0], keep=keep)
