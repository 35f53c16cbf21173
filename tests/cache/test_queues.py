"""Rings full of holes, which the state machine's small pools never reach."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxkv._xla.tuning import tuning_for
from jaxkv.blocks.queues import BLANK, CACHED, SPARE, Queues

BLOCKS = 3 * tuning_for("gpu").items_per_pass
every = np.arange(BLOCKS, dtype=np.int32)
tiers = np.where(every % 3 == 0, SPARE, CACHED).astype(np.int32)


def findable():
    return Queues.all_blank(BLOCKS, 0).push(every, tiers, jnp.ones(BLOCKS, bool))


def lru_order(is_idle):
    return [*every[is_idle & (tiers == SPARE)], *every[is_idle & (tiers == CACHED)]]


@jax.jit
def pop(queues, wanted):
    queues, popped = queues.pop_at_once(BLANK, wanted, most=16, platform="gpu")
    return queues, popped.blocks


@pytest.mark.parametrize("holes", [0, 100, BLOCKS - 30])
def test_a_gpu_pops_in_order_however_far_in_the_first_block_stands(holes):
    queues = jax.jit(lambda: findable().remove(every, every < holes))()
    expected = lru_order(every >= holes)
    for start, wanted in (0, 7), (7, 0), (7, 16):
        queues, blocks = pop(queues, wanted)
        assert blocks.tolist() == expected[start : start + wanted] + [-1] * (16 - wanted)
    assert queues.live.sum() == len(expected) - 23


@pytest.mark.parametrize("platform", ["cpu", "gpu", "tpu"])
def test_compacting_keeps_the_order_and_drops_the_holes(platform):
    is_hit = every % 5 != 0

    @jax.jit
    def hit_and_release(queues):
        return queues.remove(every, is_hit).with_room(platform).push(every, tiers, is_hit)

    queues = hit_and_release(hit_and_release(jax.jit(findable)()))
    for tier in SPARE, CACHED:
        places = (queues.head[tier] + np.arange(queues.span[tier])) % queues.capacity
        ring = queues.rings[tier * queues.capacity + places]
        expected = [*every[~is_hit & (tiers == tier)], *every[is_hit & (tiers == tier)]]
        assert ring.tolist() == expected
        np.testing.assert_array_equal(queues.rings[queues.place[ring]], ring)
