"""Starting sequences as copies of others."""

import jax
import jax.numpy as jnp

from jaxkv._xla.loops import running_total, sum_i32
from jaxkv._xla.masked import NONE, after_reading, gather_clipped, put_rows, take_rows
from jaxkv.blocks import rows
from jaxkv.blocks.ranges import Ranges, TableEntries, share_ranges
from jaxkv.blocks.state import BlockState, Copies
from jaxkv.status import Status


@jax.jit
def fork(
    state: BlockState, parents: jax.Array, children: jax.Array
) -> tuple[BlockState, jax.Array, Copies, Copies]:
    """Returns the state, the status, the blocks to copy, and the live states to copy."""
    children = jnp.where(parents == NONE, NONE, children)
    status = rows.first_error(
        children,
        (~(rows.can_start(state, children) & rows.is_live(state, parents)), Status.BAD_SEQ),
        (gather_clipped(state.seqs.pending, parents) > 0, Status.UNCOMMITTED),
    )
    inherited = {
        name: gather_clipped(getattr(state.seqs, name), parents)
        for name in ("first", "length", "seed", "digest", "publishes", "resume", "compaction")
    }
    full, rest = jnp.divmod(inherited["length"], state.config.block_size)
    part_filled = rows.is_accepted(children, status) & (rest > 0)
    short = running_total(part_filled) > state.pool.idle // state.groups
    status = rows.serve_in_order(status, part_filled, short)
    ok = rows.is_accepted(children, status)

    def parent_blocks(state: BlockState, entries: TableEntries) -> jax.Array:
        return gather_clipped(state.seqs.tables, entries.of(parents))

    full_blocks = Ranges(inherited["first"], full[:, None], ok)
    state = share_ranges(state, children, full_blocks, parent_blocks)
    sources = state.blocks_at(parents, full)
    state, copies = copy_blocks(state, children, full, sources, (ok & part_filled)[:, None])
    if (checkpoints := state.checkpoints) is not None:
        held = checkpoints.exchange(children, checkpoints.held_by(parents), ok[:, None])
        state = state.replace(checkpoints=held)
    state = rows.tally_refusals(state.with_seqs(children, ok, **inherited), status)
    return state, status, copies, Copies.where(ok, parents, children)


def copy_blocks(
    state: BlockState,
    slots: jax.Array,
    logical_block: jax.Array,
    sources: jax.Array,
    mask: jax.Array,
) -> tuple[BlockState, Copies]:
    """Gives each row private copies of `sources[B, G]`, at its `logical_block[B]`."""
    mask = jnp.broadcast_to(mask, sources.shape)
    state, taken = state.take(sum_i32(mask), mask.size)
    targets = gather_clipped(taken, running_total(mask.ravel()) - 1).reshape(mask.shape)
    entries = state.entries_at(slots, logical_block)
    state = state.with_entries(entries, after_reading(sources, mask), targets)
    contents = state.tokens, state.gaps
    tokens, gaps = put_rows(contents, targets, mask, take_rows(contents, sources))
    return state.replace(tokens=tokens, gaps=gaps), Copies.where(mask, sources, targets)
