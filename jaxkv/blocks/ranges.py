"""Walking a range of each row's block table: to share its blocks, or to free them."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxkv._xla.loops import Carry, Items, for_items
from jaxkv._xla.masked import NONE, after_reading, gather_clipped
from jaxkv.blocks.state import BlockState
from jaxkv.config import table_width


class TableEntries(NamedTuple):
    """One chunk of the entries that a walk visits."""

    row: jax.Array  # int32[C]
    group: jax.Array  # int32[C]
    logical_block: jax.Array  # int32[C]
    mask: jax.Array  # bool[C]

    def of(self, slots: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Their index into the tables, where row b is the sequence in `slots[b]`."""
        return gather_clipped(slots, self.row), self.group, self.logical_block


class Ranges(NamedTuple):
    """For each row and group, the logical blocks from `low` up to but not including `high`."""

    low: jax.Array  # int32[B, G]
    high: jax.Array  # int32[B, G], or [B, 1] for all groups alike.
    mask: jax.Array  # bool[B]

    def walk(
        self,
        state: BlockState,
        visit: Callable[[Carry, TableEntries], Carry],
        carry: Carry,
        usual: int | None = None,
    ) -> Carry:
        """Visits the rows in order, each from its last block down, the groups taking turns.

        `usual` is a count of entries that is seldom passed, if the caller knows one.
        """
        groups, most = state.groups, self.low.size * table_width(state.config)
        high = jnp.broadcast_to(self.high, self.low.shape)
        longest = jnp.where(self.mask, (high - self.low).max(axis=1, initial=0), 0)

        def visit_items(carry: Carry, items: Items) -> Carry:
            back, group = jnp.divmod(items.nth, groups)
            logical_block = gather_clipped(high, (items.row, group)) - 1 - back
            mask = items.mask & (logical_block >= gather_clipped(self.low, (items.row, group)))
            return visit(carry, TableEntries(items.row, group, logical_block, mask))

        counts, platform = longest * groups, state.pool.platform
        return for_items(counts, visit_items, carry, platform=platform, most=most, usual=usual)


def share_ranges(
    state: BlockState,
    slots: jax.Array,
    ranges: Ranges,
    source: Callable[[BlockState, TableEntries], jax.Array],
) -> BlockState:
    """Fills ranges of the slots' tables with the blocks that `source` names, and holds them."""

    def visit(state: BlockState, entries: TableEntries) -> BlockState:
        blocks = source(state, entries)
        state = state.with_entries(entries.of(slots), entries.mask, blocks)
        return state.replace(pool=state.pool.hold(blocks, entries.mask))

    return ranges.walk(state, visit, state)


def free_ranges(
    state: BlockState,
    slots: jax.Array,
    ranges: Ranges,
    is_spare: Callable[[TableEntries], jax.Array | bool] = lambda _: False,
    usual: int | None = None,
    keep: jax.Array | None = None,
) -> BlockState:
    """Clears ranges of the slots' tables and drops their blocks, each row's last one first.

    Those of the rows under `keep[B]` are kept.
    """

    def visit(state: BlockState, entries: TableEntries) -> BlockState:
        blocks = gather_clipped(state.seqs.tables, entries.of(slots))
        state = state.with_entries(entries.of(slots), after_reading(blocks, entries.mask), NONE)
        pool = state.pool
        if keep is not None:
            pool = pool.keep(blocks, entries.mask & gather_clipped(keep, entries.row))
        return state.replace(pool=pool.drop(blocks, entries.mask, is_spare(entries)))

    return ranges.walk(state, visit, state.replace(pool=state.pool.with_room()), usual)
