"""Appending a step's tokens to their sequences: to the tables, the blocks and the stamps."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxkv.batch import Batch
from jaxkv.blocks import digest
from jaxkv.blocks.state import BlockState
from jaxkv.loops import iota, locate, sum_i32
from jaxkv.masked import at, gather_clipped


class _Pieces(NamedTuple):
    """A step's tokens as C pieces that each lie in one block: single tokens, or whole blocks."""

    row: jax.Array  # int32[C]
    start: jax.Array  # int32[C] The position in the sequence at which the piece starts.
    tokens: jax.Array  # int32[C, piece size]
    mask: jax.Array  # bool[C, piece size] False where the step has no token.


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

    # A CPU pays for each index that it scatters to, so there long rows go a block at a time.
    by_block = state.pool.platform == "cpu" and len(tokens) >= 2 * size * len(batch.seqs)
    if by_block:
        pieces = _whole_blocks(state, batch, tokens)
    else:
        pieces = _Pieces(batch.rows, batch.positions, tokens[:, None], batch.mask[:, None])

    logical_block, offset = jnp.divmod(pieces.start, size)
    entries = state.entries_at(gather_clipped(batch.seqs, pieces.row), logical_block)
    shift = gather_clipped(new_before - state.blocks_for(batch.starts), pieces.row)
    nth_taken = (logical_block + shift)[:, None] * groups + iota(groups)[None]
    opens_block = pieces.mask[:, :1] & (offset[:, None] == 0)
    state = state.with_entries(entries, opens_block, gather_clipped(taken, nth_taken))

    blocks = gather_clipped(state.seqs.tables, entries)
    if by_block:
        merged = jnp.where(pieces.mask[:, None], pieces.tokens[:, None], state.tokens_in(blocks))
        stored = at(state.tokens, blocks, pieces.mask.any(axis=1, keepdims=True)).set(merged)
    else:
        stored = at(state.tokens, (blocks, offset[:, None]), pieces.mask).set(pieces.tokens)
    stamp = at(state.seqs.stamp, batch.seqs, batch.counts > 0).add(_stamp_increments(batch, pieces))
    return state.replace(tokens=stored, seqs=state.seqs.replace(stamp=stamp))


def block_bounds(batch: Batch, block_size: int) -> tuple[int, int]:
    """The most logical blocks that a step can start or fill, and a count that it seldom passes."""
    tokens = len(batch.mask)
    most = min(tokens, len(batch.seqs) * -(-batch.width // block_size))
    return min(most, tokens // block_size + len(batch.seqs)), -(-2 * tokens // block_size)


def _whole_blocks(state: BlockState, batch: Batch, tokens: jax.Array) -> _Pieces:
    """A piece for each logical block that a row touches. Its first and last may be part-masked."""
    size, rows = state.config.block_size, len(batch.seqs)
    first_block = batch.starts // size
    if batch.packed:
        touched = state.blocks_for(batch.starts + batch.counts) - first_block
        row, nth = locate(touched, iota(len(tokens) // size + 2 * rows))
    else:
        per_row = -(-batch.width // size) + 1
        row, nth = jnp.divmod(iota(rows * per_row), per_row)
    start = (gather_clipped(first_block, row) + nth) * size
    nth_token = (start - gather_clipped(batch.starts, row))[:, None] + iota(size)[None]
    mask = (nth_token >= 0) & (nth_token < gather_clipped(batch.counts, row)[:, None])
    index = gather_clipped(batch.offsets, row)[:, None] + nth_token
    return _Pieces(row, start, gather_clipped(tokens, index), mask)


def _stamp_increments(batch: Batch, pieces: _Pieces) -> jax.Array:
    """`uint32[B, 2]`: one more step for each row, and a hash of the row's tokens."""
    positions, rows = pieces.start[:, None] + iota(pieces.tokens.shape[1])[None], len(batch.seqs)
    hashes = jnp.where(pieces.mask, digest.scramble(pieces.tokens, positions), 0)
    if batch.packed or hashes.shape[1] > 1:
        by_piece = hashes.sum(axis=1, dtype=jnp.uint32)
        sums = jax.ops.segment_sum(by_piece, pieces.row, rows, indices_are_sorted=True)
    else:  # A padded step of single tokens needs no scatter.
        sums = hashes.reshape(rows, -1).sum(axis=1, dtype=jnp.uint32)
    return jnp.stack([jnp.ones_like(sums), sums], axis=1)
