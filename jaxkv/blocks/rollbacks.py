"""Shortening sequences.

A sequence that is cut inside a full block will write to it again. If others hold that block, the
sequence needs a copy, and so a rollback can run out of blocks. A batch gets the statuses that its
rows would get one after another: a row may use the blocks that it and earlier rows free, and
needs no copy of a block that all other holders have left.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxkv._xla.loops import iota, running_total, sum_i32, while_loop
from jaxkv._xla.masked import NONE, after_reading, at, gather_clipped, take_rows
from jaxkv.blocks import rows
from jaxkv.blocks.forks import copy_blocks
from jaxkv.blocks.ranges import Ranges, TableEntries, free_ranges
from jaxkv.blocks.state import COMPACTED, DROPPED, BlockState, Copies
from jaxkv.config import recurrent_layers
from jaxkv.status import Status


class _Cuts(NamedTuple):
    """Where each row's sequence will end."""

    slots: jax.Array  # int32[B]
    logical_block: jax.Array  # int32[B] The one that holds the first token to be removed.
    blocks: jax.Array  # int32[B, G] The table's blocks there. NONE where trimmed or not reached.
    reopens: jax.Array  # bool[B] Whether the cut leaves full blocks part-filled.
    tail: Ranges  # The logical blocks that are removed whole.


@jax.jit
def rollback(
    state: BlockState, slots: jax.Array, lengths: jax.Array
) -> tuple[BlockState, jax.Array, Copies, Copies]:
    """Returns the state, the status, the blocks to copy, and the recurrent states to load."""
    size = state.config.block_size
    seqs = state.seqs
    old, first, compaction = take_rows((seqs.length, seqs.first, seqs.compaction), slots)
    logical_block, offset = jnp.divmod(lengths, size)
    blocks, was_full = state.blocks_at(slots, logical_block), logical_block < old // size
    running = _digest_before(state, slots, lengths, blocks, was_full)

    needed, kept = state.first_needed(lengths), state.blocks_for(lengths)[:, None]
    is_lost = ((needed < first) & (needed < kept)).any(axis=1)
    # A chunked layer needs no block at the start of a chunk, but the digest is read from one.
    is_lost |= was_full & (blocks == NONE).all(axis=1)
    is_lost |= lengths < compaction[:, COMPACTED]
    checkpoint = _checkpoint_at(state, slots, lengths, running)
    if recurrent_layers(state.config):
        is_lost |= (lengths < old) & (checkpoint == NONE)
    status = rows.first_error(
        slots,
        *rows.resize_errors(state, slots),
        ((lengths < 0) | (lengths > old), Status.BAD_LENGTH),
        ((lengths > 0) & is_lost, Status.TRIMMED),
    )
    tail = Ranges(
        jnp.maximum(first, kept), state.blocks_for(old)[:, None], rows.is_accepted(slots, status)
    )
    cuts = _Cuts(slots, logical_block, blocks, was_full & (offset > 0), tail)
    status = jnp.where(tail.mask & ~_fits(state, cuts), int(Status.OUT_OF_BLOCKS), status)
    ok = rows.is_accepted(slots, status)

    state = free_ranges(state, slots, tail._replace(mask=ok))
    # A copy writes to `state.tokens`, so it must wait until the digests have been read from them.
    state, copies = _make_private(state, cuts, after_reading(running[:, 0], ok & cuts.reopens))
    moves = ok & ((lengths < old) | ((lengths == 0) & (compaction[:, DROPPED] > 0)))
    if state.checkpoints is not None:
        held = state.checkpoints.rewind(slots, moves, checkpoint, logical_block)
        state = state.replace(checkpoints=held)
    loads = Copies.where(moves, state.checkpoint_rows(checkpoint), slots)
    first = jnp.minimum(first, needed)
    compaction = jnp.where(lengths[:, None] > 0, compaction, 0)
    state = state.with_seqs(
        slots, ok, length=lengths, digest=running, first=first, compaction=compaction
    )
    return rows.tally_refusals(state, status), status, copies, loads


def _digest_before(
    state: BlockState, slots: jax.Array, lengths: jax.Array, blocks: jax.Array, is_full: jax.Array
) -> jax.Array:
    """`uint32[B, LANES]`: each sequence's running digest, once it is cut in `blocks[B, G]`.

    The terms of those blocks' vectors stay in it, even of any that are cut away. See `marks`.
    """
    before = state.digest_before(blocks, lengths // state.config.block_size)
    before = jnp.where(is_full[:, None], before, gather_clipped(state.seqs.digest, slots))
    return jnp.where(lengths[:, None] > 0, before, gather_clipped(state.seqs.seed, slots))


def _checkpoint_at(
    state: BlockState, slots: jax.Array, lengths: jax.Array, digests: jax.Array
) -> jax.Array:
    """`int32[B]`: the checkpoint of each sequence's first `lengths` tokens, or NONE."""
    if state.checkpoints is None:
        return jnp.full_like(slots, NONE)
    boundary, offset = jnp.divmod(lengths, state.config.block_size)
    held = state.checkpoints.held_by(slots)
    own = jnp.where(held.boundaries == boundary[:, None], held.ids, NONE).max(axis=1)
    # After `invalidate`, the index holds only what newer weights have made.
    may_search = (own == NONE) & gather_clipped(state.seqs.publishes, slots)
    found = jnp.where(may_search, state.checkpoints.pool.index.find(digests), own)
    return jnp.where((offset == 0) & (boundary > 0), found, NONE)


def _fits(state: BlockState, cuts: _Cuts) -> jax.Array:
    """`bool[B]`: the valid rows that the pool can serve.

    These are all rows before the first that finds too few idle blocks for its copies, and the
    later rows that need no copy.
    """
    valid, row = cuts.tail.mask, iota(len(cuts.slots))

    def copies_needed(served: jax.Array) -> jax.Array:
        return sum_i32(_is_shared(state, cuts, valid & cuts.reopens, served), axis=1)

    needed = copies_needed(valid)
    is_short = (needed > 0) & (running_total(needed - _count_freed(state, cuts)) > state.pool.idle)
    before_short = valid & (row < jnp.where(is_short, row, len(row)).min())

    # A refused row stays in its blocks, so a later row may need a copy after all. A later row
    # that is served leaves its own, which may spare the next one a copy. Each round therefore
    # serves the rows that need none, given those served so far, until no more join.
    def serve_more(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        served = before_short | (valid & (copies_needed(carry[0]) == 0))
        return served, (served != carry[0]).any()

    start = before_short, is_short.any()
    return while_loop(lambda carry: carry[1], serve_more, start, max_steps=len(row))[0]


def _other_holders(
    state: BlockState, cuts: _Cuts, entries: TableEntries, blocks: jax.Array, served: jax.Array
) -> jax.Array:
    """`int32[C]`: how many others hold `blocks`, once the earlier `served[B]` rows have left.

    All holders of a block have it in the same group and at the same logical block, so one entry
    of each earlier row's table shows whether that row holds it.
    """
    row, group, logical_block, _ = (field[:, None] for field in entries)
    theirs = gather_clipped(state.seqs.tables, (cuts.slots[None], group, logical_block))
    leaves = (theirs == blocks[:, None]) & (logical_block >= cuts.logical_block[None])
    is_earlier = served[None] & (iota(len(served))[None] < row)
    return gather_clipped(state.pool.refcount, blocks) - 1 - sum_i32(leaves & is_earlier, axis=1)


def _is_shared(state: BlockState, cuts: _Cuts, mask: jax.Array, served: jax.Array) -> jax.Array:
    """`bool[B, G]`: whether a row under the mask must copy the block that it is cut in."""
    row, group = (index.ravel() for index in jnp.indices(cuts.blocks.shape, jnp.int32))
    logical_block, mask = (jnp.repeat(x, state.groups) for x in (cuts.logical_block, mask))
    entries = TableEntries(row, group, logical_block, mask)
    others = _other_holders(state, cuts, entries, cuts.blocks.ravel(), served)
    return (mask & (others > 0)).reshape(cuts.blocks.shape)


def _count_freed(state: BlockState, cuts: _Cuts) -> jax.Array:
    """`int32[B]`: the blocks that each row frees, if it and all valid rows before it are served."""

    def visit(freed: jax.Array, entries: TableEntries) -> jax.Array:
        blocks = gather_clipped(state.seqs.tables, entries.of(cuts.slots))
        is_last_holder = _other_holders(state, cuts, entries, blocks, cuts.tail.mask) == 0
        return at(freed, entries.row, entries.mask & is_last_holder).add(1)

    return cuts.tail.walk(state, visit, jnp.zeros_like(cuts.slots))


def _make_private(state: BlockState, cuts: _Cuts, mask: jax.Array) -> tuple[BlockState, Copies]:
    """Readies the cut blocks to be written: the last holder keeps one, and the others copy it."""
    shared = _is_shared(state, cuts, mask, served=mask)
    pool = state.pool.unpublish(cuts.blocks, mask[:, None] & ~shared)
    # Others hold a shared block, so it stays held and joins no queue.
    pool = pool.replace(refcount=at(pool.refcount, cuts.blocks, shared).add(-1))
    return copy_blocks(
        state.replace(pool=pool), cuts.slots, cuts.logical_block, cuts.blocks, shared
    )
