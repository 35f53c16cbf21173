"""Compaction: a sequence gives up its blocks, and takes new ones for some of its tokens.

A *place* counts the tokens that a sequence holds. Until it is compacted, that is also their
position. The new blocks may be among those just given up, so compacting works in a full pool.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxkv._xla.loops import iota, running_total, sum_i32
from jaxkv._xla.masked import NONE, after_reading, at, first_bit, gather_clipped
from jaxkv.blocks import rows
from jaxkv.blocks.ranges import Ranges, TableEntries, free_ranges
from jaxkv.blocks.state import DROPPED, BlockState
from jaxkv.config import groups_of
from jaxkv.status import Status


class Moves(NamedTuple):
    """The tokens that the storage must move. A refused row has none."""

    sources: jax.Array  # int32[B, G, table_width] The tables as they were.
    lengths: jax.Array  # int32[B] The tokens in those.
    targets: jax.Array  # int32[B, G, K] The new block of each kept token.
    counts: jax.Array  # int32[B] The kept tokens.


def compact(
    state: BlockState, slots: jax.Array, kept: Sequence[jax.Array], counts: jax.Array
) -> tuple[BlockState, jax.Array, Moves]:
    """`kept` has each group's places, as `int32[B, layers or 1, heads or 1, K]`."""
    size, groups, width = state.config.block_size, state.groups, kept[0].shape[-1]
    lengths, sources = (gather_clipped(x, slots) for x in (state.seqs.length, state.seqs.tables))
    is_malformed = (counts < 0) | (counts > width)
    for places in kept:
        is_malformed |= ~_are_places(places, counts, lengths)
    status = rows.first_error(
        slots, *rows.resize_errors(state, slots), (is_malformed, Status.BAD_LENGTH)
    )
    first = jnp.zeros((len(slots), groups), jnp.int32)
    held = Ranges(first, state.blocks_for(lengths)[:, None], rows.is_accepted(slots, status))
    gain = _count_unshared(state, slots, held)
    demand = jnp.where(held.mask, state.blocks_for(counts) * groups - gain, 0)
    status = rows.serve_in_order(status, demand > 0, running_total(demand) > state.pool.idle)
    ok = rows.is_accepted(slots, status)
    counts, contents = jnp.where(ok, counts, 0), _contents(state, sources, kept)

    state = free_ranges(state, slots, held._replace(mask=after_reading(first_bit(sources), ok)))
    new = state.blocks_for(counts)
    state, taken = state.take(sum_i32(new) * groups, len(slots) * groups * -(-width // size))
    group, (logical_block, offset) = iota(groups)[None, :, None], jnp.divmod(iota(width), size)
    logical_block, offset = logical_block[None, None], offset[None, None]
    nth = ((running_total(new) - new)[:, None, None] + logical_block) * groups + group
    targets, is_token = gather_clipped(taken, nth), iota(width)[None, None] < counts[:, None, None]

    opens_block, is_token = is_token & (offset == 0), after_reading(first_bit(contents), is_token)
    state = state.with_entries((slots[:, None, None], group, logical_block), opens_block, targets)
    tokens, gaps = jax.tree.map(
        lambda old, new: at(old, (targets, offset), is_token).set(new),
        (state.tokens, state.gaps),
        contents,
    )
    groups_by_block = at(state.group, targets, opens_block).set(group)
    state = state.replace(tokens=tokens, gaps=gaps, group=groups_by_block)
    if state.checkpoints is not None:  # They are of the whole prefix, and stay cached with it.
        state = state.replace(checkpoints=state.checkpoints.release(slots, ok))
    dropped = gather_clipped(state.seqs.compaction, (slots, DROPPED)) + lengths - counts
    compaction = jnp.stack([dropped, counts], axis=1)
    state = state.with_seqs(
        slots, ok, length=counts, publishes=False, resume=0, compaction=compaction
    )
    moves = Moves(sources, jnp.where(ok, lengths, 0), targets, counts)
    return rows.tally_refusals(state, status), status, moves


def _are_places(places: jax.Array, counts: jax.Array, lengths: jax.Array) -> jax.Array:
    """`bool[B]`: whether the first `counts` of all a row's lists ascend within its length."""
    before = jnp.pad(places[..., :-1], [(0, 0)] * 3 + [(1, 0)], constant_values=NONE)
    is_place = (before < places) & (places < lengths[:, None, None, None])
    is_padding = iota(places.shape[-1])[None] >= counts[:, None]
    return (is_place.all(axis=(1, 2)) | is_padding).all(axis=1)


def _count_unshared(state: BlockState, slots: jax.Array, ranges: Ranges) -> jax.Array:
    """`int32[B]`: the blocks that no other sequence holds."""

    def visit(counts: jax.Array, entries: TableEntries) -> jax.Array:
        blocks = gather_clipped(state.seqs.tables, entries.of(slots))
        is_unshared = gather_clipped(state.pool.refcount, blocks) == 1
        return at(counts, entries.row, entries.mask & is_unshared).add(1)

    return ranges.walk(state, visit, jnp.zeros_like(slots))


def _contents(
    state: BlockState, tables: jax.Array, kept: Sequence[jax.Array]
) -> tuple[jax.Array, jax.Array | None]:
    """The kept tokens' ids `[B, G, K]` and gaps `[B, G, K, bytes]`.

    A group's first head gives the ids. A layer has a gap wherever any of its heads got one.
    """
    ids, gaps = [], []
    for group, places in enumerate(kept):
        logical_block, offset = jnp.divmod(places, state.config.block_size)
        row = iota(len(tables))[:, None, None, None]
        blocks = gather_clipped(tables, (row, group, logical_block))
        ids.append(gather_clipped(state.tokens, (blocks[:, 0, 0], offset[:, 0, 0])))
        if state.gaps is not None:
            byte, bit = jnp.divmod(iota(groups_of(state.config).size)[None, :, None, None], 8)
            marks = gather_clipped(state.gaps, (blocks, offset, byte)).astype(jnp.int32)
            is_gap = (marks << bit & 128 > 0).any(axis=2)
            gaps.append(jnp.packbits(is_gap.swapaxes(1, 2), axis=2))
    return jnp.stack(ids, axis=1), jnp.stack(gaps, axis=1) if gaps else None
