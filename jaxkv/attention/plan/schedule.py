"""A step's plan: a list of KV chunks, so that work follows the live tokens."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct

from jaxkv._xla.loops import iota, locate, row_of, running_total, when
from jaxkv._xla.masked import gather_clipped
from jaxkv.attention.plan.sharing import Grouped, Sharing, group_queries
from jaxkv.attention.plan.tiling import Tiling, max_tiles
from jaxkv.batch import Batch
from jaxkv.config import CacheConfig, groups_of

_UNSEEN = 2**31 - 1  # A position after every query's.


class Chunks(NamedTuple):
    """One pass's work: C KV chunks, each with the Q queries of its tile and K keys."""

    tiles: jax.Array  # int32[C] In ascending order.
    seqs: jax.Array  # int32[C] The slot whose table has the chunk's blocks.
    tokens: jax.Array  # int32[C, Q] The queries' indices among the step's N.
    q_positions: jax.Array  # int32[C, Q]
    k_positions: jax.Array  # int32[C, K] After every query's in the blocks that only fill a chunk.
    logical_blocks: jax.Array  # int32[C, pages_per_chunk] All lie within what the tile sees.
    is_final: jax.Array  # bool[C, Q] A real query, in the last chunk of its tile.
    query_seqs: jax.Array | None  # int32[C, Q] Each query's own slot, if rows share the tile.


class ChunkSchedule(struct.PyTreeNode):
    """The KV chunks of a step, in order of row, tile and position, for each distinct spec.

    Say that a row adds 5 tokens to 30, with blocks of 4, tiles of 4 and chunks of 2 pages. In a
    full layer its first tile, at 30 .. 33, sees blocks 0 .. 8, which are 5 chunks. In a window of
    6 it sees blocks 6 .. 8, which are 2.
    """

    ends: jax.Array  # int32[specs, tiles] The KV chunks up to and including each tile's.
    tile_info: jax.Array  # int32[specs, tiles, 6] What a chunk needs of its tile.
    tiling: Tiling = struct.field(pytree_node=False)
    block_size: int = struct.field(pytree_node=False)
    # Over shared prefixes, a tile's queries are of several rows. Its offset points into this list.
    shared_tokens: jax.Array | None = None  # int32[specs, N]

    @classmethod
    def of(
        cls,
        config: CacheConfig,
        tiling: Tiling,
        batch: Batch,
        counts: jax.Array,
        sharing: list[Sharing] | None = None,
    ) -> Self:
        """The schedule of the rows whose `counts[B]` are not 0.

        `sharing` has, for each distinct spec, the first blocks of each row that are left out.
        """
        block_q, size = tiling.block_q, config.block_size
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
        if batch.last_visible is not None:
            last = gather_clipped(batch.last_visible, offset + queries - 1) // size

        by_spec = []
        for index, spec in enumerate(groups_of(config).distinct_specs):
            first = spec.first_visible(start) // size
            if sharing is not None:
                first = jnp.maximum(first, gather_clipped(sharing[index].blocks, row))
            by_spec.append(_list_chunks(tiling, seq, offset, start, queries, first, last))
        ends, tile_info = map(jnp.stack, zip(*by_spec, strict=True))
        return cls(ends, tile_info, tiling, size)

    @classmethod
    def of_prefixes(cls, config: CacheConfig, tiling: Tiling, groups: list[Grouped]) -> Self:
        """The schedule of the blocks that groups share. Its tiles have no slot or position."""
        block_q, by_spec = tiling.block_q, []
        for tokens, offsets, counts, blocks in groups:
            # A row that shares has fewer queries than a tile, so the rows bound the tiles.
            row, nth = locate(-(-counts // block_q), iota(len(counts)))
            queries = jnp.clip(gather_clipped(counts, row) - nth * block_q, 0, block_q)
            offset, zeros = gather_clipped(offsets, row) + nth * block_q, jnp.zeros_like(row)
            last = gather_clipped(blocks, row) - 1
            by_spec.append(
                (*_list_chunks(tiling, zeros, offset, zeros, queries, zeros, last), tokens)
            )
        ends, tile_info, tokens = map(jnp.stack, zip(*by_spec, strict=True))
        return cls(ends, tile_info, tiling, config.block_size, tokens)

    def for_spec(self, spec_index: jax.Array) -> Self:
        """The part for the layers of one distinct spec, on which `total` and `chunks` work."""
        index = spec_index if len(self.ends) > 1 else 0
        return jax.tree.map(lambda x: gather_clipped(x, index), self)

    @property
    def total(self) -> jax.Array:
        """The KV chunks of all tiles."""
        return self.ends[-1]

    def chunks(self, batch: Batch, first_chunk: jax.Array, count: int) -> Chunks:
        """The `count` KV chunks of one pass. Those past the end repeat the last real one."""
        (block_q, pages_per_chunk), size = self.tiling, self.block_size
        wanted = first_chunk + iota(count)
        chunk = jnp.minimum(wanted, self.total - 1)
        tiles = row_of(chunk, self.ends)
        tile_info = jnp.split(gather_clipped(self.tile_info, tiles), 6, axis=1)
        seq, offset, start, queries, base, last = tile_info
        blocks = base + chunk[:, None] * pages_per_chunk + iota(pages_per_chunk)[None, :]
        nth, is_real = iota(block_q)[None, :], (chunk == wanted)[:, None] & (blocks <= last)
        tokens, q_positions, query_seqs = offset + nth, start + nth, None
        if self.shared_tokens is not None:
            tokens = gather_clipped(self.shared_tokens, offset + jnp.minimum(nth, queries - 1))
            q_positions = gather_clipped(batch.positions, tokens)
            # A row may have been released since the plan was made, so read an open one's table.
            query_seqs = gather_clipped(batch.seqs, gather_clipped(batch.rows, tokens))
            seq = jnp.where(gather_clipped(batch.mask, tokens), query_seqs, 0).max(1, keepdims=True)
        starts = jnp.where(is_real, blocks * size, _UNSEEN - size)
        return Chunks(
            tiles=tiles,
            seqs=seq[:, 0],
            tokens=tokens,
            q_positions=q_positions,
            k_positions=(starts[..., None] + iota(size)[None, None]).reshape(count, -1),
            logical_blocks=jnp.minimum(blocks, last),
            is_final=(nth < queries) & (gather_clipped(self.ends, tiles) == wanted + 1)[:, None],
            query_seqs=query_seqs,
        )


def schedule_rows(
    config: CacheConfig, tilings: list[Tiling], batch: Batch, sharing: list[Sharing] | None = None
) -> list[ChunkSchedule]:
    """One for each tiling. Where there are two, the first takes the rows of one token."""
    decodes = jnp.where(batch.counts == 1, batch.counts, 0)
    counts = [batch.counts] if len(tilings) == 1 else [decodes, batch.counts - decodes]
    return [
        ChunkSchedule.of(config, tiling, batch, own, sharing)
        for tiling, own in zip(tilings, counts, strict=True)
    ]


def schedule_prefixes(
    config: CacheConfig, tilings: list[Tiling], batch: Batch, sharing: list[Sharing]
) -> list[ChunkSchedule]:
    """One for each tiling. Making them compares every pair of rows, so only sharing pays for it."""
    make = jax.jit(lambda: _schedule_groups(config, tilings, batch, sharing))
    empty = jax.tree.map(jnp.zeros_like, make.eval_shape())
    has_groups = jnp.stack([each.blocks for each in sharing]).any()
    return when(has_groups, lambda _: make(), empty)


def _schedule_groups(
    config: CacheConfig, tilings: list[Tiling], batch: Batch, sharing: list[Sharing]
) -> list[ChunkSchedule]:
    """The tilings ascend, and a group takes the largest that it mostly fills."""
    left, found = [group_queries(batch, each) for each in sharing], []
    for tiling in reversed(tilings):
        size, taken = tiling.block_q, left
        if tiling != tilings[0]:
            fills = [3 * each.counts > 2 * size * -(-each.counts // size) for each in left]
            taken = [each.only(mask) for each, mask in zip(left, fills, strict=True)]
            left = [each.only(~mask) for each, mask in zip(left, fills, strict=True)]
        found.append(ChunkSchedule.of_prefixes(config, tiling, taken))
    return found


def _list_chunks(
    tiling: Tiling,
    seq: jax.Array,
    offset: jax.Array,
    start: jax.Array,
    queries: jax.Array,
    first: jax.Array,
    last: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """One spec's `ends` and `tile_info`, for tiles that see the logical blocks `first .. last`."""
    chunks = jnp.where(queries > 0, (last - first) // tiling.pages_per_chunk + 1, 0)
    ends = running_total(chunks)
    # Chunk c of the whole list starts at logical block `base + c * pages_per_chunk`.
    base = first - (ends - chunks) * tiling.pages_per_chunk
    return ends, jnp.stack([seq, offset, start, queries, base, last], axis=1)
