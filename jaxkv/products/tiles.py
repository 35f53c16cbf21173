"""Cuts rows that are sorted by expert into tiles, each of which meets one expert's weight."""

import math
from typing import NamedTuple

import jax

from jaxkv._xla.loops import iota, locate, running_total, sum_i32
from jaxkv._xla.masked import gather_clipped
from jaxkv._xla.tuning import EXPERT_TILE_ROWS


class Tiles(NamedTuple):
    """Runs of up to `tile_rows` rows of one expert, in order. Only the first `used` have rows."""

    tile_rows: int
    used: jax.Array
    expert: jax.Array  # int32[tiles]
    start: jax.Array  # int32[tiles] The first row.
    end: jax.Array  # int32[tiles] Where the rows of the tile's expert end.


def cut_tiles(sizes: jax.Array, num_rows: int, tile_rows: int) -> Tiles:
    active = min(len(sizes), num_rows)
    counts, ends = (sizes + tile_rows - 1) // tile_rows, running_total(sizes)
    expert, nth = locate(counts, iota(active + (num_rows - active) // tile_rows))
    start = gather_clipped(ends - sizes, expert) + nth * tile_rows
    return Tiles(tile_rows, sum_i32(counts), expert, start, gather_clipped(ends, expert))


def cpu_tile_rows(num_rows: int, experts: int, max_rows: int) -> int:
    """Enough rows for most experts under even routing, as a second tile reads the weight again."""
    mean = num_rows / experts
    return min(math.ceil(mean + 2 * math.sqrt(mean)), max_rows, EXPERT_TILE_ROWS)


def accelerator_tile_rows(num_rows: int, experts: int) -> int:
    """Half of an expert's mean rows, so that padding adds at most half, however they are routed.

    It is a power of two, and at least the 16 that the hardware multiplies at once.
    """
    half = max(num_rows // experts // 2, 16)
    return min(1 << half.bit_length() - 1, EXPERT_TILE_ROWS)
