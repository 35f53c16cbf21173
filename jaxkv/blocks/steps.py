"""Growing sequences: opening a step, and committing it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jaxkv._xla.loops import branch, iota, row_of, running_total
from jaxkv._xla.masked import NONE, at, at_least_two, gather_clipped, take_rows
from jaxkv.batch import Batch
from jaxkv.blocks import rows
from jaxkv.blocks.appending import append, block_bounds
from jaxkv.blocks.attachments import NOTHING, Attachments
from jaxkv.blocks.checkpoints import AT_JUNCTION, AT_LATEST, AT_PROMPT_END, Checkpoints
from jaxkv.blocks.endings import trim_live
from jaxkv.blocks.gaps import find_gap_ends, mark_gaps
from jaxkv.blocks.marks import StepVectors, mark_step
from jaxkv.blocks.prefixes import publish
from jaxkv.blocks.ranges import Ranges, free_ranges
from jaxkv.blocks.state import DROPPED, HIT, MATCH, PROMPT, BlockState, Copies
from jaxkv.config import CacheConfig
from jaxkv.layers.base import MAX_POSITION
from jaxkv.status import Status


class Allocation(struct.PyTreeNode):
    """What the bookkeeping knows of a step."""

    batch: Batch
    status: jax.Array  # int32[B]
    asked: jax.Array  # int32[B] Tokens that belong to the row, accepted or not; 0 for padding.
    stamp: jax.Array  # uint32[B, 2] The slot's stamp while this step is open.
    gap_ends: jax.Array  # int32[B, layers] The position after the last gap before the step.
    config: CacheConfig = struct.field(pytree_node=False)  # That of the cache that made it.
    inputs: Any = None  # A pytree of [B, ...].
    vectors: StepVectors | None = None

    def is_current(self, state: BlockState) -> jax.Array:
        """`bool[B]`: whether a row's slot is still as `allocate` left it.

        It is not once the row has been committed or released, nor in another cache: there the
        row's blocks may be missing or another sequence's, and must not be touched.
        """
        batch, seqs = self.batch, state.seqs
        if self.config != state.config:
            return jnp.zeros(len(batch.seqs), bool)
        # The two words are compared apart, as a GPU would give `all` a launch of its own.
        same_count, same_hash = (gather_clipped(seqs.stamp, batch.seqs) == self.stamp).T
        return (
            (same_count & same_hash)
            & (gather_clipped(seqs.length, batch.seqs) == batch.starts)
            & (gather_clipped(seqs.pending, batch.seqs) == batch.counts)
        )

    def open_counts(self, state: BlockState) -> jax.Array:
        """`int32[B]`: the tokens that each row may still write and commit."""
        return jnp.where(self.is_current(state), self.batch.counts, 0)


@jax.jit
def allocate(
    state: BlockState,
    slots: jax.Array,
    tokens: jax.Array,
    counts: jax.Array,
    attached: Attachments = NOTHING,
) -> tuple[BlockState, Allocation]:
    """Opens a step of padded `tokens[B, T]` or packed `tokens[T]`, and takes its new blocks."""
    config, width, packed = state.config, tokens.shape[-1], tokens.ndim == 1
    if packed:
        ends = running_total(jnp.clip(counts, 0, width))
        offsets = jnp.minimum(ends - jnp.clip(counts, 0, width), width)
        token_rows, room = row_of(iota(width), ends), width - offsets
    else:
        offsets, room = iota(len(slots)) * width, jnp.int32(width)
        token_rows = iota(tokens.size) // width

    starts = jnp.maximum(gather_clipped(state.seqs.length, slots), 0)
    dropped = gather_clipped(state.seqs.compaction, (slots, DROPPED))
    attached = attached.without_first(dropped)
    status = rows.first_error(
        slots,
        *rows.resize_errors(state, slots),
        ((counts < 0) | (counts > room), Status.BAD_LENGTH),
        (
            counts > jnp.minimum(config.max_seq_len, MAX_POSITION - dropped) - starts,
            Status.TOO_LONG,
        ),
        *rows.attachment_errors(attached, starts, starts + counts),
    )
    new_blocks = state.blocks_for(starts + counts) - state.blocks_for(starts)
    new_blocks = jnp.where(rows.is_accepted(slots, status), new_blocks, 0)
    demand = running_total(new_blocks)
    status = rows.serve_in_order(status, new_blocks > 0, demand > state.pool.idle // state.groups)
    ok = rows.is_accepted(slots, status)
    asked, counts = jnp.where(slots == NONE, 0, jnp.clip(counts, 0, room)), jnp.where(ok, counts, 0)

    nth = iota(tokens.size) - gather_clipped(offsets, token_rows)
    mask = nth < gather_clipped(counts, token_rows)
    positions = jnp.where(mask, gather_clipped(starts, token_rows) + nth, 0)
    slots = jnp.where(ok, slots, 0)
    batch = Batch(slots, offsets, starts, counts, token_rows, positions, mask, width, packed)

    stored, batch, vectors = mark_step(state, batch, tokens.ravel(), attached)
    state = append(state, batch, stored, jnp.where(ok, new_blocks, 0), demand - new_blocks)
    state = state.with_seqs(slots, counts > 0, pending=counts)
    stamp = gather_clipped(state.seqs.stamp, slots)
    gap_ends = find_gap_ends(state, batch)
    allocation = Allocation(batch, status, asked, stamp, gap_ends, config, attached.inputs, vectors)
    return rows.tally_refusals(state, status), allocation


@functools.partial(jax.jit, static_argnames="trim")
def commit(
    state: BlockState, step: Allocation, trim: bool, kept: jax.Array | None = None
) -> tuple[BlockState, Copies | None]:
    """Closes a step. Returns the state, and the live states to copy into checkpoints.

    With `kept[B]`, each row keeps only so many tokens. A row with NONE stays open.
    """
    batch, size = step.batch, state.config.block_size
    counts = step.open_counts(state)
    is_open = counts > 0
    if kept is not None:
        is_open &= kept != NONE
        counts = jnp.where(is_open, kept, 0)
        state = _free_refused(state, batch, counts, is_open)
    ends = batch.starts + counts
    is_token = batch.mask & (batch.positions < gather_clipped(ends, batch.rows))
    state = mark_gaps(state, batch.replace(counts=counts, mask=is_token))
    state = state.with_seqs(batch.seqs, is_open, length=ends, pending=0)
    most, usual = block_bounds(batch, size)
    state = _extend_digests(state, batch.replace(counts=counts), step.vectors, most, usual)
    has_grown = counts > 0
    state, saves = _checkpoint(state, batch.seqs, has_grown & (ends % size == 0), ends // size)
    return trim_live(state, batch.seqs, has_grown, usual * state.groups) if trim else state, saves


def _extend_digests(
    state: BlockState, batch: Batch, vectors: StepVectors | None, most: int, usual: int
) -> BlockState:
    """Publishes the blocks that the step has filled. Later vectors join the running digest now."""
    size = state.config.block_size
    low, high = batch.starts // size, (batch.starts + batch.counts) // size
    if vectors is None:
        return publish(state, batch.seqs, low, high - low, most, usual)

    def terms(row: jax.Array, logical_block: jax.Array) -> jax.Array:
        return vectors.terms(batch, row, logical_block * size, (logical_block + 1) * size)

    state = publish(state, batch.seqs, low, high - low, most, usual, terms)
    running = at(state.seqs.digest, batch.seqs, batch.counts > 0).add(terms(iota(len(high)), high))
    return state.replace(seqs=state.seqs.replace(digest=running))


def _free_refused(state: BlockState, batch: Batch, kept: jax.Array, mask: jax.Array) -> BlockState:
    """Gives back the blocks that hold only refused tokens. They were never findable."""
    low, high = (state.blocks_for(batch.starts + n)[:, None] for n in (kept, batch.counts))
    refused = Ranges(jnp.broadcast_to(low, (len(low), state.groups)), high, mask)
    return free_ranges(state, batch.seqs, refused, usual=max(len(low) // 4, 1) * state.groups)


def next_checkpoint_length(state: BlockState) -> jax.Array:
    """`int32[max_seqs]`: the length at which each sequence's prefill should next end a step.

    Only the end of a step leaves a checkpoint, and one is wanted at each resume point.
    """
    seqs, longest = state.seqs, state.config.max_seq_len
    if state.checkpoints is None:
        return jnp.full_like(seqs.length, longest)
    points = seqs.resume * state.config.block_size
    return jnp.where(points > seqs.length[:, None], points, longest).min(axis=1)


def _checkpoint(
    state: BlockState, slots: jax.Array, mask: jax.Array, boundaries: jax.Array
) -> tuple[BlockState, Copies | None]:
    """Takes a checkpoint of the sequences under the mask, which stand at `boundaries[B]`."""
    if (checkpoints := state.checkpoints) is None:
        return state, None
    mask, (slots, boundaries) = at_least_two(mask, (slots, boundaries))
    seqs = state.seqs
    resume, digests, public = take_rows((seqs.resume, seqs.digest, seqs.publishes), slots)
    # A match that reaches the prompt's end is a repeated prompt, and no junction.
    hold = jnp.where(boundaries == resume[:, MATCH], AT_JUNCTION, AT_LATEST)
    hold = jnp.where(boundaries == resume[:, PROMPT], AT_PROMPT_END, hold).astype(jnp.int32)

    def record(carry: tuple[Checkpoints, jax.Array, jax.Array]) -> Any:
        return carry[0].record(slots, mask, boundaries, resume[:, HIT], hold, digests, public)

    unchanged = checkpoints, jnp.full_like(slots, NONE), jnp.int32(0)
    checkpoints, ids, evicted = branch(mask.any(), record, unchanged, state.pool.platform)
    saves = Copies.where(ids != NONE, slots, state.checkpoint_rows(ids))
    return state.replace(checkpoints=checkpoints).tally(checkpoint_evictions=evicted), saves
