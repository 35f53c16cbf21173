"""Freeing blocks: those of ended sequences, those that a layer no longer sees, and cached ones."""

import jax
import jax.numpy as jnp

from jaxkv._xla.loops import iota, while_loop
from jaxkv._xla.masked import NONE, at_least_two, gather_clipped, take_rows
from jaxkv.blocks import digest, rows
from jaxkv.blocks.pool import Pool
from jaxkv.blocks.ranges import Ranges, TableEntries, free_ranges
from jaxkv.blocks.state import RESUME_POINTS, TOTALS, BlockState
from jaxkv.config import table_width

# Kept prefixes are reviewed whenever the pool has evicted so many times the blocks that it has.
TURNOVERS_A_REVIEW = 32


@jax.jit
def release(state: BlockState, slots: jax.Array, keep: jax.Array | None = None) -> BlockState:
    live, seqs = rows.can_change(state, slots), state.seqs
    held = state.blocks_for(gather_clipped(seqs.length + seqs.pending, slots))
    everything = Ranges(gather_clipped(seqs.first, slots), held[:, None], live)
    if keep is not None and state.trims.any():
        state = state.replace(pool=_keep_trimmed(state, slots, live & keep))
    state = free_ranges(state, slots, everything, keep=keep)

    period = min(TURNOVERS_A_REVIEW * state.pool.size, 2**31 - 1)
    review = state.totals[TOTALS.index("evictions"), 0], period
    if state.checkpoints is not None:
        released = state.checkpoints.release(slots, live, keep)
        state = state.replace(checkpoints=released.replace(pool=released.pool.limit_kept(*review)))
    state = state.replace(pool=state.pool.limit_kept(*review))
    return state.with_seqs(slots, live, length=NONE, pending=0)


def _keep_trimmed(state: BlockState, slots: jax.Array, mask: jax.Array) -> Pool:
    """Keeps the trimmed blocks that are needed at the sequences' resume points, or at their ends.

    No table names them any more. So it goes back block by block, and finds each by the digest that
    the one after it gives.
    """
    mask, slots = at_least_two(mask & gather_clipped(state.seqs.publishes, slots), slots)
    seqs, size = state.seqs, state.config.block_size
    length, first, resume, running = take_rows(
        (seqs.length, seqs.first, seqs.resume, seqs.digest), slots
    )
    end = (length // size)[:, None]
    points = jnp.concatenate([jnp.where(resume <= end, resume, 0), end], axis=1)[..., None]
    lows = state.first_needed(points[..., 0] * size)  # [B, points, G]
    highs = jnp.minimum(points, first[:, None])
    lowest = jnp.where(lows < highs, lows, table_width(state.config)).min(axis=(1, 2))

    def goes_on(carry: tuple[Pool, jax.Array, jax.Array]) -> jax.Array:
        return (carry[1] >= lowest).any()

    def go_back(carry: tuple[Pool, jax.Array, jax.Array]) -> tuple[Pool, jax.Array, jax.Array]:
        pool, logical_block, through = carry
        held = state.blocks_at(slots, logical_block)
        is_held = (held != NONE).any(axis=1, keepdims=True)
        now = state.replace(pool=pool)
        through = jnp.where(is_held, now.digest_through(held, logical_block)[0], through)
        found = pool.index.find(state.in_each_group(through, logical_block)).reshape(held.shape)
        found, here = jnp.where(held == NONE, found, held), logical_block[:, None, None]
        is_kept = (((lows <= here) & (here < highs)).any(axis=1) & (found != NONE)).ravel()
        ids = found.ravel()
        pool = pool.hold(ids, is_kept).keep(ids, is_kept).with_room().drop(ids, is_kept)
        before = jnp.where((found != NONE).any(axis=1), logical_block - 1, NONE)
        return pool, before, now.digest_before(found, logical_block)

    start = state.pool, jnp.where(mask, end[:, 0] - 1, NONE), running
    return while_loop(goes_on, go_back, start, max_steps=table_width(state.config))[0]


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
        pool=state.pool.invalidate(),
        checkpoints=checkpoints,
        seqs=seqs,
        model=unknown,
        on_host=state.on_host ^ state.on_host,
        key=digest.next_key(state.key),  # So no copy outside the pool is found either.
    )
