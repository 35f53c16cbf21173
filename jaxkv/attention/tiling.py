"""How large the pieces of the portable attention are on each platform.

A *tile* is up to `height` consecutive queries of one row. A *piece* is a tile and one run of the
blocks that it sees. A loop takes `lanes` pieces a turn, whichever rows they belong to.
"""

from typing import NamedTuple

from jaxkv.attention.pages import Pages
from jaxkv.attention.view import LayerView
from jaxkv.batch import Batch
from jaxkv.config import table_width


class Tiling(NamedTuple):
    """The static sizes of one loop. A height of 1 takes only rows of one token."""

    height: int  # Queries in a tile.
    run: int  # Blocks in a piece.
    lanes: int  # Pieces in a turn.
    holds_all: bool = False  # Whether one turn is always enough, so that no loop is needed.


class _Budget(NamedTuple):
    """What suits a platform."""

    height: int
    decode_keys: int  # In a piece. More waste work on short rows; fewer make small products.
    prefill_keys: int
    least_keys: int  # In a turn, so that its fixed cost is worth paying.
    kv: int  # The most numbers of K and V in a turn.
    scores: int  # The most scores in a turn.
    unlooped_keys: int  # Up to this many, it is cheaper to read every key than to loop.


# A CPU's turn stays in its caches, and a TPU's in its vector memory. A GPU's turn is large, since
# each one waits for the host. Only the CPU's figures come from measurements.
_CPU = _Budget(128, 64, 128, 128, kv=2**20, scores=2**16, unlooped_keys=0)
_TPU = _Budget(256, 256, 512, 1024, kv=2**22, scores=2**21, unlooped_keys=0)
_GPU = _Budget(256, 256, 512, 8192, kv=2**26, scores=2**25, unlooped_keys=2**14)


def tilings(pages: Pages, view: LayerView, batch: Batch, heads: int) -> list[Tiling]:
    """The loops for a step with `heads` query heads on this device."""
    budget = {"cpu": _CPU, "tpu": _TPU}.get(pages.platform, _GPU)
    size = pages.config.block_size
    token = 2 * view.spec.num_kv_heads // pages.shards * view.spec.head_dim

    def tiling(height: int) -> Tiling:
        tiles, seen = most_tiles(batch, height), most_blocks_seen(pages, view, height)
        keys = budget.decode_keys if height <= 8 else budget.prefill_keys
        if tiles == 1:
            keys = max(keys, min(budget.least_keys, budget.scores // (height * heads)))
        run = min(max(keys // size, 1), seen)
        keys, pieces = run * size, tiles * -(-seen // run)
        most = max(1, min(budget.kv // token, budget.scores // (height * heads)) // keys)
        if pieces <= most and pieces * keys <= budget.unlooped_keys:
            return Tiling(height, run, pieces, holds_all=True)
        # A turn costs the same however few lanes are live, and many rows may be idle.
        lanes = max(tiles // 2, budget.least_keys // keys, 1)
        return Tiling(height, run, min(lanes, most, pieces))

    if not batch.packed or len(batch.counts) == 1 or batch.width == 1:
        return [tiling(_even_height(batch.width, budget.height))]
    # Rows that decode get a loop of their own. The rest are of any length, so their tiles are low.
    height = min(batch.width, budget.height // (4 if batch.width <= 256 else 2))
    return [tiling(1), tiling(height)]


def most_tiles(batch: Batch, height: int) -> int:
    """A static bound on the tiles of a step."""
    rows = len(batch.counts)
    if height == 1 or height >= batch.width:
        return rows
    if batch.packed:
        return (batch.width + rows * (height - 1)) // height
    return rows * -(-batch.width // height)


def most_blocks_seen(pages: Pages, view: LayerView, queries: int) -> int:
    """A static bound on the blocks that so many consecutive queries see."""
    keys = max(view.windows) + queries - 1
    return min((keys - 2) // pages.config.block_size + 2, table_width(pages.config))


def _even_height(width: int, most: int) -> int:
    """The lowest tiles that cover `width` with as few tiles as those of height `most`."""
    return -(-width // -(-width // most))
