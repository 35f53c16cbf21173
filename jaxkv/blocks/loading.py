"""Filling an empty pool with what a saved cache held."""

from typing import NamedTuple

import jax

from jaxkv._xla.loops import Items, for_items
from jaxkv._xla.masked import at, gather_clipped, take_rows
from jaxkv.blocks.pool import Pool


class Loaded(NamedTuple):
    """Blocks to put in a pool, the idle ones in the order of eviction. Padded to its size."""

    digest: jax.Array  # uint32[num_blocks, LANES]
    findable: jax.Array  # bool[num_blocks]
    spare: jax.Array  # bool[num_blocks]
    kept: jax.Array  # bool[num_blocks]
    holders: jax.Array  # int32[num_blocks] The sequences that hold each.


@jax.jit
def load(pool: Pool, blocks: Loaded, count: jax.Array) -> tuple[Pool, jax.Array]:
    """An empty `pool` with the first `count` of `blocks` in it, and the id that each has got.

    Each block is taken, published, held by its sequences and dropped, as it was when in use.
    So the index and the queues come out as the bookkeeping itself keeps them.
    """
    pool, taken = pool.take(count, pool.size)

    def visit(pool: Pool, items: Items) -> Pool:
        ids = gather_clipped(taken, items.nth)
        saved = take_rows(blocks, items.nth)
        pool, _ = pool.publish(ids, saved.digest, items.mask, items.mask & saved.findable)
        pool = pool.replace(refcount=at(pool.refcount, ids, items.mask).add(saved.holders))
        return pool.keep(ids, items.mask & saved.kept).drop(ids, items.mask, saved.spare)

    return for_items(count[None], visit, pool, platform=pool.platform, most=pool.size), taken
