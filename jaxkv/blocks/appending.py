"""Appending a step's tokens to their sequences: to the tables, the blocks and the stamps."""

import jax
import jax.numpy as jnp

from jaxkv._xla.loops import iota, sum_i32
from jaxkv._xla.masked import at, gather_clipped
from jaxkv.batch import Batch
from jaxkv.blocks import digest
from jaxkv.blocks.state import BlockState


def append(
    state: BlockState, batch: Batch, tokens: jax.Array, new_blocks: jax.Array, new_before: jax.Array
) -> BlockState:
    """Adds new blocks to each row's tables, writes its tokens into them, and stamps its slot.

    Args:
      tokens: `int32[N]`.
      new_blocks: `int32[B]`: the logical blocks that each row adds.
      new_before: `int32[B]`: those that the rows before it add.
    """
    size, groups = state.config.block_size, state.groups
    most, usual = (bound * groups for bound in block_bounds(batch, size))
    state, taken = state.take(sum_i32(new_blocks) * groups, most, usual)

    logical_block, offset = jnp.divmod(batch.positions, size)
    entries = state.entries_at(gather_clipped(batch.seqs, batch.rows), logical_block)
    shift = gather_clipped(new_before - state.blocks_for(batch.starts), batch.rows)
    nth_taken = (logical_block + shift)[:, None] * groups + iota(groups)[None]
    opens_block = (batch.mask & (offset == 0))[:, None]
    state = state.with_entries(entries, opens_block, gather_clipped(taken, nth_taken))

    places = gather_clipped(state.seqs.tables, entries), offset[:, None]
    stored = at(state.tokens, places, batch.mask[:, None]).set(tokens[:, None])
    stamp = at(state.seqs.stamp, batch.seqs, batch.counts > 0).add(_stamp_increments(batch, tokens))
    return state.replace(tokens=stored, seqs=state.seqs.replace(stamp=stamp))


def block_bounds(batch: Batch, block_size: int) -> tuple[int, int]:
    """The most logical blocks that a step can start or fill, and a count that it seldom passes."""
    tokens = len(batch.mask)
    most = min(tokens, len(batch.seqs) * -(-batch.width // block_size))
    return min(most, tokens // block_size + len(batch.seqs)), -(-2 * tokens // block_size)


def _stamp_increments(batch: Batch, tokens: jax.Array) -> jax.Array:
    """`uint32[B, 2]`: one more step for each row, and a hash of the row's tokens."""
    hashes = jnp.where(batch.mask, digest.scramble(tokens, batch.positions), 0)
    if batch.packed:
        sums = jax.ops.segment_sum(hashes, batch.rows, len(batch.seqs), indices_are_sorted=True)
    else:
        sums = hashes.reshape(-1, batch.width).sum(axis=1, dtype=jnp.uint32)
    return jnp.stack([jnp.ones_like(sums), sums], axis=1)
