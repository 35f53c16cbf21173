"""How large the pieces of the portable attention are, for a step and a platform's `Tuning`.

A *tile* is up to `block_q` consecutive queries of one row. A *KV chunk* is `pages_per_chunk` of
the pages that a tile sees. One *pass* takes `chunks_per_pass` KV chunks, whichever rows they belong
to.
"""

from collections.abc import Sequence
from typing import NamedTuple

from jaxkv._xla.tuning import Tuning
from jaxkv.batch import Batch
from jaxkv.config import CacheConfig, groups_of, table_width
from jaxkv.layers import PagedLayer, PageShape

LEAST_ROWS = 4  # Fewer read a prefix sooner one by one than in a shared tile.
_SMALL_TILE = 8  # With fewer queries, attention is bound by reading K and V.
_MOST_CHUNKS = 512  # In a pass, which compares each of its chunks with each other.


class Tiling(NamedTuple):
    """The static sizes that all layers of a step share."""

    block_q: int
    pages_per_chunk: int


def choose_tilings(config: CacheConfig, tuning: Tuning, batch: Batch) -> list[Tiling]:
    """The loops of a step. Where there are two, the first takes the rows of one token."""

    def tiling(block_q: int) -> Tiling:
        is_alone = max_tiles(batch, block_q) == 1
        if block_q < _SMALL_TILE:
            keys = tuning.least_pass_keys if is_alone else tuning.decode_keys
        else:
            keys = tuning.prefill_keys if block_q > 64 or is_alone else tuning.short_prefill_keys
        seen = max_pages_seen(config, groups_of(config).specs, block_q)
        return Tiling(block_q, min(max(keys // config.block_size, 1), seen))

    if not batch.is_mixed:
        # The smallest tiles that cover a row with as few of them as the largest would.
        return [tiling(-(-batch.width // -(-batch.width // tuning.tile_queries)))]
    # Packed rows are of any length, so their tiles are smaller.
    block_q = tuning.tile_queries // (4 if batch.width <= 256 else 2)
    if batch.width < len(batch.rows):  # Rows with guesses, of which few have twice their share.
        block_q = max(2 * len(batch.rows) // len(batch.counts), _SMALL_TILE)
    return [tiling(1), tiling(min(batch.width, block_q))]


def choose_shared_tilings(config: CacheConfig, tuning: Tuning, batch: Batch) -> list[Tiling]:
    """The loops over prefixes that rows share: for small groups, and then for large ones.

    Only those that the step could fill are compiled. A GPU has none, since finding the prefixes
    takes a loop of unknown count.
    """
    rows = len(batch.counts)
    seen = max_pages_seen(config, groups_of(config).specs, 1)
    has_short_rows = batch.packed or batch.width < tuning.shared_tile_queries[0]
    may_share = rows >= LEAST_ROWS and seen > 2 * sharing_stride(config, tuning)
    if not (tuning.loops_freely and has_short_rows and may_share):
        return []
    pages = min(max(tuning.shared_keys // config.block_size, 1), seen)
    small, large = (Tiling(block_q, pages) for block_q in tuning.shared_tile_queries)
    return [small, large] if 3 * rows > 2 * large.block_q else [small]


def sharing_stride(config: CacheConfig, tuning: Tuning) -> int:
    """Blocks are shared in multiples of this: a decoding row's KV chunk."""
    return max(tuning.decode_keys // config.block_size, 1)


def tile_cost(tiling: Tiling, spec: PagedLayer) -> float:
    """About how long a tile takes over a block, where one decoding row takes 1."""
    if tiling.block_q == 1:
        return 1
    # Where dozens of heads use each key, as in a latent layer, little of the time is reading.
    return 1 + tiling.block_q / 4 if spec.splits_heads else tiling.block_q * 3 / 4


def shared_chunks_per_pass(batch: Batch, tiling: Tiling) -> int:
    """At most. It is the tiles of a step in which every row shares a prefix and decodes."""
    return min(max(len(batch.counts) // tiling.block_q, 1), 8)


def chunks_per_pass(
    tuning: Tuning, tiling: Tiling, keys: int, tiles: int, chunks: int, shape: PageShape, heads: int
) -> int:
    """How many KV chunks one layer takes at a time.

    Args:
      keys: In one KV chunk.
      tiles, chunks: The most tiles that the step is likely to have, and a bound on its chunks.
      shape, heads: What this device stores of a token, and its query heads.
    """
    features = shape.heads * (shape.key_dim + shape.value_dim)
    most = min(
        tuning.most_pass_features // features, tuning.most_pass_scores // (tiling.block_q * heads)
    )
    most, least = min(max(most // keys, 1), chunks), max(tuning.least_pass_keys // keys, 1)
    # A pass costs the same however few of its chunks are real, and many rows may be idle.
    # A power of two most often divides the chunks of a batch of like rows.
    size = min(max(tiles if tiling.block_q <= 32 else tiles // 2, least), most, _MOST_CHUNKS)
    return 1 << size.bit_length() - 1


def max_tiles(batch: Batch, block_q: int) -> int:
    """A static bound on the tiles of a step."""
    rows = len(batch.counts)
    if block_q == 1 or block_q >= batch.width:
        return rows
    if batch.packed:
        return (len(batch.rows) + rows * (block_q - 1)) // block_q
    return rows * -(-batch.width // block_q)


def max_pages_seen(config: CacheConfig, specs: Sequence[PagedLayer], queries: int) -> int:
    """A static bound on the pages that so many consecutive queries see, in any of these layers."""
    seen = max(spec.max_blocks_seen(queries, config.block_size) for spec in specs)
    return min(seen, table_width(config))


def sum_shrink(config: CacheConfig) -> float:
    """A factor under which no weighted sum of finite values overflows. A power of two is exact."""
    return 0.5 ** config.max_seq_len.bit_length()
