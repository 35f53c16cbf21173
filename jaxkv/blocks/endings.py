"""Freeing blocks: those of ended sequences, those that a layer no longer sees, and cached ones."""

import jax
import jax.numpy as jnp

from jaxkv._xla.loops import iota
from jaxkv._xla.masked import NONE, gather_clipped
from jaxkv.blocks import rows
from jaxkv.blocks.ranges import Ranges, TableEntries, free_ranges
from jaxkv.blocks.state import RESUME_POINTS, BlockState


@jax.jit
def release(state: BlockState, slots: jax.Array) -> BlockState:
    live, seqs = rows.can_change(state, slots), state.seqs
    held = state.blocks_for(gather_clipped(seqs.length + seqs.pending, slots))
    everything = Ranges(gather_clipped(seqs.first, slots), held[:, None], live)
    state = free_ranges(state, slots, everything)
    if state.checkpoints is not None:
        state = state.replace(checkpoints=state.checkpoints.release(slots, live))
    return state.with_seqs(slots, live, length=NONE, pending=0)


@jax.jit
def trim(state: BlockState, slots: jax.Array) -> BlockState:
    return trim_live(state, slots, rows.can_change(state, slots))


def trim_live(
    state: BlockState, slots: jax.Array, mask: jax.Array, usual: int | None = None
) -> BlockState:
    """Frees the blocks that the layers of distinct, live sequences will not see again.

    Such a block is of use only to a request that resumes soon after it. So it waits its turn with
    the other cached blocks only if it is needed at one of the sequence's resume points. The rest
    are spare: still findable, but the first to be evicted. For example, with a window of two
    blocks and a prompt that ends in block 10, blocks 8 and 9 wait their turn and 0 to 7 are spare.
    """
    if not state.trims.any():
        return state
    resume = gather_clipped(state.seqs.resume, slots)
    needed_from = state.first_needed(resume * state.config.block_size)  # [B, RESUME_POINTS, G]

    def is_spare(entries: TableEntries) -> jax.Array:
        row, group, logical_block, _ = (field[:, None] for field in entries)
        low = gather_clipped(needed_from, (row, iota(RESUME_POINTS)[None], group))
        high = gather_clipped(resume, entries.row)
        return ~((low <= logical_block) & (logical_block < high)).any(axis=1)

    first = gather_clipped(state.seqs.first, slots)
    needed = jnp.maximum(state.first_needed(gather_clipped(state.seqs.length, slots)), first)
    state = free_ranges(state, slots, Ranges(first, needed, mask), is_spare, usual)
    return state.with_seqs(slots, mask, first=needed)


@jax.jit
def evict(state: BlockState, wanted: jax.Array) -> BlockState:
    wanted = jnp.clip(wanted, 0, state.pool.cached)
    return state.replace(pool=state.pool.evict(wanted)).tally(evictions=wanted)


@jax.jit
def invalidate(state: BlockState) -> BlockState:
    if (checkpoints := state.checkpoints) is not None:
        checkpoints = checkpoints.replace(pool=checkpoints.pool.invalidate())
    seqs = state.seqs.replace(publishes=jnp.zeros_like(state.seqs.publishes))
    # A loop of the user's own may go on with any weights, and must not publish for the last model.
    unknown = jax.tree.map(lambda field: field ^ field, state.model)
    return state.replace(
        pool=state.pool.invalidate(), checkpoints=checkpoints, seqs=seqs, model=unknown
    )
