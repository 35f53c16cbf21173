"""Cuts a step's attention into pieces of equal size, so that work follows the live tokens.

A *tile* is up to `height` consecutive queries of one row. A *piece* is a tile and one run of the
blocks that it sees. A loop takes `lanes` pieces at a time, whichever rows they belong to.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxkv.batch import Batch
from jaxkv.config import first_visible
from jaxkv.masked import peek


class Tiling(NamedTuple):
    """The static sizes of one loop."""

    height: int  # Queries in a tile.
    run: int  # Blocks in a piece.
    lanes: int  # Pieces in a turn.


class Pieces(NamedTuple):
    """One turn's work: L lanes, Q queries, n blocks."""

    tiles: jax.Array  # int32[L] Ascending.
    seqs: jax.Array  # int32[L]
    tokens: jax.Array  # int32[L, Q] Indices among the step's N.
    final: jax.Array  # bool[L, Q] A real query whose tile ends in this turn.
    blocks: jax.Array  # int32[L, n] Logical. None lies outside what the tile sees.
    visible: jax.Array  # bool[L, Q, n * S]


class Schedule:
    """Lists the pieces of the first `counts[B]` tokens of each row, in order of row and tile."""

    def __init__(
        self, tiling: Tiling, batch: Batch, counts: jax.Array, window: jax.Array | int, size: int
    ) -> None:
        self._tiling, self._window, self._size = tiling, window, size
        height = tiling.height
        most = most_tiles(batch, height)
        if most == len(counts) and (height == 1 or not batch.packed):
            row, nth = jnp.arange(most), jnp.zeros_like(counts)
        else:
            row, nth = _owners(-(-counts // height), jnp.arange(most))
        count = jnp.clip(peek(counts, row) - nth * height, 0, height)
        start, offset = (peek(x, row) + nth * height for x in (batch.starts, batch.offsets))
        first, last = first_visible(start, window) // size, (start + count - 1) // size
        runs = jnp.where(count > 0, (last - first) // tiling.run + 1, 0)
        self._ends = jnp.cumsum(runs)
        # What a piece needs of its tile lies in one table, to be fetched with one gather.
        base = first - (self._ends - runs) * tiling.run
        self._tiles = jnp.stack([peek(batch.seqs, row), offset, start, count, base, last], axis=1)
        self.turns = -(-self._ends[-1] // tiling.lanes)

    def pieces(self, turn: jax.Array) -> Pieces:
        """The work of one turn. Lanes past the end hold nothing real."""
        height, run, lanes = self._tiling
        piece = turn * lanes + jnp.arange(lanes)
        live = (piece < self._ends[-1])[:, None]
        piece = jnp.minimum(piece, self._ends[-1] - 1)
        tiles = _rank(self._ends, piece)
        seq, offset, start, count, base, last = jnp.split(peek(self._tiles, tiles), 6, axis=1)
        first, nth = base + piece[:, None] * run, jnp.arange(height)[None, :]
        query = (start + nth)[:, :, None]
        key = (first * self._size + jnp.arange(run * self._size)[None, :])[:, None, :]
        return Pieces(
            tiles=tiles,
            seqs=seq[:, 0],
            tokens=offset + nth,
            final=(nth < count) & (peek(self._ends, tiles) <= (turn + 1) * lanes)[:, None],
            blocks=jnp.minimum(first + jnp.arange(run)[None, :], last),
            visible=live[:, None] & (first_visible(query, self._window) <= key) & (key <= query),
        )


def most_tiles(batch: Batch, height: int) -> int:
    """A static bound on the tiles of a step. Rows are single tokens if `height` is 1."""
    rows = len(batch.counts)
    if height == 1:
        return rows
    if batch.packed:
        return (len(batch.mask) + rows * (height - 1)) // height
    return rows * -(-batch.width // height)


def _rank(ends: jax.Array, index: jax.Array) -> jax.Array:
    return jnp.sum(ends[None, :] <= index[:, None], axis=1, dtype=jnp.int32)


def _owners(sizes: jax.Array, index: jax.Array) -> tuple[jax.Array, jax.Array]:
    """With runs of `sizes` back to back: which run holds each index, and how far into it."""
    ends = jnp.cumsum(sizes)
    owner = _rank(ends, index)
    return owner, index - peek(ends - sizes, owner)
