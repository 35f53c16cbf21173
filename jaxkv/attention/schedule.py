"""Lists the pieces of a step's attention, so that work follows the live tokens."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxkv.attention.tiling import Tiling, most_tiles
from jaxkv.batch import Batch
from jaxkv.config import first_visible
from jaxkv.loops import iota, row_of, running_total
from jaxkv.masked import peek


class Pieces(NamedTuple):
    """One turn's work: L lanes of Q queries and n blocks."""

    tiles: jax.Array  # int32[L] In ascending order.
    seqs: jax.Array  # int32[L]
    tokens: jax.Array  # int32[L, Q] Indices among the step's N.
    final: jax.Array  # bool[L, Q] A real query, of a tile that ends in this turn.
    blocks: jax.Array  # int32[L, n] Logical. None lies outside what the tile sees.
    visible: jax.Array  # bool[L, Q, n * S]


class Schedule:
    """The pieces of the rows whose `counts[B]` are not 0, in order of row, tile and position."""

    def __init__(
        self, tiling: Tiling, batch: Batch, counts: jax.Array, window: jax.Array | int, size: int
    ) -> None:
        self._tiling, self._window, self._size = tiling, window, size
        height = tiling.height
        tile = iota(most_tiles(batch, height))
        if height == 1 or height >= batch.width:
            row, nth = tile, jnp.zeros_like(tile)
        else:
            row, nth = locate(-(-counts // height), tile)
        count = jnp.clip(peek(counts, row) - nth * height, 0, height)
        start, offset = (peek(x, row) + nth * height for x in (batch.starts, batch.offsets))
        first, last = first_visible(start, window) // size, (start + count - 1) // size
        runs = jnp.where(count > 0, (last - first) // tiling.run + 1, 0)
        self._ends = running_total(runs)
        # All that a piece needs of its tile, to be fetched by one gather.
        base = first - (self._ends - runs) * tiling.run
        self._facts = jnp.stack([peek(batch.seqs, row), offset, start, count, base, last], axis=1)
        self.turns = -(-self._ends[-1] // tiling.lanes)
        self.fits_one_turn = tiling.holds_all

    def pieces(self, turn: jax.Array) -> Pieces:
        """The work of one turn. Lanes past the end repeat the last piece, but see none of it."""
        height, run, lanes, _ = self._tiling
        wanted = turn * lanes + iota(lanes)
        piece = jnp.minimum(wanted, self._ends[-1] - 1)
        tiles = row_of(piece, self._ends)
        seq, offset, start, count, base, last = jnp.split(peek(self._facts, tiles), 6, axis=1)
        first, nth = base + piece[:, None] * run, iota(height)[None, :]
        query = (start + nth)[:, :, None]
        key = (first * self._size + iota(run * self._size)[None, :])[:, None, :]
        in_reach = (first_visible(query, self._window) <= key) & (key <= query)
        return Pieces(
            tiles=tiles,
            seqs=seq[:, 0],
            tokens=offset + nth,
            final=(nth < count) & (peek(self._ends, tiles) <= (turn + 1) * lanes)[:, None],
            blocks=jnp.minimum(first + iota(run)[None, :], last),
            visible=(piece == wanted)[:, None, None] & in_reach,
        )


def locate(sizes: jax.Array, index: jax.Array) -> tuple[jax.Array, jax.Array]:
    """With spans of `sizes` back to back: the span that holds each index, and how far into it."""
    ends = running_total(sizes)
    span = row_of(index, ends)
    return span, index - peek(ends - sizes, span)
