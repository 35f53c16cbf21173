"""A step's plan: a list of KV chunks, so that work follows the live tokens."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct

from jaxkv.attention.tiling import Tiling, max_tiles
from jaxkv.batch import Batch
from jaxkv.config import CacheConfig, groups_of
from jaxkv.loops import iota, locate, row_of, running_total
from jaxkv.masked import gather_clipped


class Chunks(NamedTuple):
    """One pass's work: C KV chunks, each with the Q queries of its tile and K keys."""

    tiles: jax.Array  # int32[C] In ascending order.
    seqs: jax.Array  # int32[C]
    tokens: jax.Array  # int32[C, Q] The queries' indices among the step's N.
    q_positions: jax.Array  # int32[C, Q]
    k_positions: jax.Array  # int32[C, K]
    logical_blocks: jax.Array  # int32[C, pages_per_chunk] All lie within what the tile sees.
    is_real: jax.Array  # bool[C] False past the end of the list.
    is_final: jax.Array  # bool[C, Q] A real query, in the last chunk of its tile.


class Schedule(struct.PyTreeNode):
    """The KV chunks of a step, in order of row, tile and position, for each distinct spec.

    Say that a row adds 5 tokens to 30, with blocks of 4, tiles of 4 and chunks of 2 pages. In a
    full layer its first tile, at 30 .. 33, sees blocks 0 .. 8, which are 5 chunks. In a window of
    6 it sees blocks 6 .. 8, which are 2.
    """

    ends: jax.Array  # int32[specs, tiles] The KV chunks up to and including each tile's.
    tile_info: jax.Array  # int32[specs, tiles, 6] What a chunk needs of its tile.
    tiling: Tiling = struct.field(pytree_node=False)
    block_size: int = struct.field(pytree_node=False)

    @classmethod
    def of(cls, config: CacheConfig, tiling: Tiling, batch: Batch, counts: jax.Array) -> Self:
        """The schedule of the rows whose `counts[B]` are not 0."""
        (block_q, pages_per_chunk), size = tiling, config.block_size
        tile = iota(max_tiles(batch, block_q))
        if block_q == 1 or block_q >= batch.width:
            row, nth = tile, jnp.zeros_like(tile)
        else:
            row, nth = locate(-(-counts // block_q), tile)
        queries = jnp.clip(gather_clipped(counts, row) - nth * block_q, 0, block_q)
        start, offset = (
            gather_clipped(x, row) + nth * block_q for x in (batch.starts, batch.offsets)
        )
        seq, last = gather_clipped(batch.seqs, row), (start + queries - 1) // size

        ends, tile_info = [], []
        for spec in groups_of(config).distinct_specs:
            first = spec.first_visible(start) // size
            chunks = jnp.where(queries > 0, (last - first) // pages_per_chunk + 1, 0)
            ends.append(running_total(chunks))
            # Chunk c of the whole list starts at logical block `base + c * pages_per_chunk`.
            base = first - (ends[-1] - chunks) * pages_per_chunk
            tile_info.append(jnp.stack([seq, offset, start, queries, base, last], axis=1))
        return cls(jnp.stack(ends), jnp.stack(tile_info), tiling, size)

    def for_spec(self, spec_index: jax.Array) -> Self:
        """The part for the layers of one distinct spec, on which `total` and `chunks` work."""
        index = spec_index if len(self.ends) > 1 else 0
        return jax.tree.map(lambda x: gather_clipped(x, index), self)

    @property
    def total(self) -> jax.Array:
        """The KV chunks of all tiles."""
        return self.ends[-1]

    def chunks(self, first_chunk: jax.Array, count: int) -> Chunks:
        """The `count` KV chunks of one pass. Those past the end repeat the last real one."""
        block_q, pages_per_chunk = self.tiling
        wanted = first_chunk + iota(count)
        chunk = jnp.minimum(wanted, self.total - 1)
        tiles = row_of(chunk, self.ends)
        tile_info = jnp.split(gather_clipped(self.tile_info, tiles), 6, axis=1)
        seq, offset, start, queries, base, last = tile_info
        first, nth = base + chunk[:, None] * pages_per_chunk, iota(block_q)[None, :]
        ends_tile = gather_clipped(self.ends, tiles) == wanted + 1
        return Chunks(
            tiles=tiles,
            seqs=seq[:, 0],
            tokens=offset + nth,
            q_positions=start + nth,
            k_positions=first * self.block_size + iota(pages_per_chunk * self.block_size)[None, :],
            logical_blocks=jnp.minimum(first + iota(pages_per_chunk)[None, :], last),
            is_real=chunk == wanted,
            is_final=(nth < queries) & ends_tile[:, None],
        )


def schedules(config: CacheConfig, tilings: list[Tiling], batch: Batch) -> list[Schedule]:
    """One for each tiling. Where there are two, the first takes the rows of one token."""
    if len(tilings) == 1:
        return [Schedule.of(config, tilings[0], batch, batch.counts)]
    decodes = jnp.where(batch.counts == 1, batch.counts, 0)
    return [
        Schedule.of(config, tilings[0], batch, decodes),
        Schedule.of(config, tilings[1], batch, batch.counts - decodes),
    ]
