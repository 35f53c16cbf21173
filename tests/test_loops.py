"""The passes that a GPU takes in place of a loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxkv._xla import loops

MOST, SIZES = 8000, [2, 8]


@jax.jit
def visits(total):
    """How often each item was in a pass."""

    def visit(start, size, seen):
        return seen.at[start + loops.iota(size)].add(1)

    seen = jnp.zeros(MOST, jnp.int32)
    return loops.in_passes(total, visit, seen, sizes=SIZES, most=MOST, platform="gpu")


@pytest.fixture(scope="module")
def launches():
    launched, switch = [], loops._switch

    def counted(*arguments):
        jax.debug.callback(lambda: launched.append(1))
        return switch(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loops, "_switch", counted)
        visits(0)
    return launched


@pytest.mark.parametrize("total", [0, 1, 3, 64, 65, 256, 257, 1025, MOST, MOST + 1])
def test_each_item_is_visited_once_in_few_more_passes_than_it_takes(total, launches):
    jax.effects_barrier()
    launches.clear()
    seen, total = np.asarray(visits(total)), min(total, MOST)
    jax.effects_barrier()
    assert (seen[:total] == 1).all() and seen.sum() < total + SIZES[-1]
    guards, needed = 4, -(-total // SIZES[-1])
    assert needed <= len(launches) <= max(4 * needed, loops.UNGUARDED_PASSES) + guards
