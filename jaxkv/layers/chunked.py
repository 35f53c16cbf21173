"""Chunked local attention, as in Llama 4."""

import dataclasses
import math

from jaxkv.checks import set_whole_numbers
from jaxkv.layers.base import MAX_POSITION, MultiHeadLayer, Position


@dataclasses.dataclass(frozen=True)
class ChunkedAttention(MultiHeadLayer, tag="chunked"):
    """A layer whose query at position p sees positions `p // chunk * chunk` .. p."""

    chunk: int

    def __post_init__(self) -> None:
        super().__post_init__()
        set_whole_numbers(self, chunk=1)

    def first_visible(self, position: Position) -> Position:
        return position - position % min(self.chunk, MAX_POSITION)

    def max_blocks_seen(self, queries: int, block_size: int) -> int:
        # At worst the first query is the last of its chunk, and that chunk starts as late in its
        # block as any does. Where a block divides the chunk, every chunk starts a block.
        latest_start = block_size - math.gcd(self.chunk, block_size)
        return -(-(latest_start + self.chunk - 1 + queries) // block_size)

    @property
    def label(self) -> str:
        return f"chunk {self.chunk}"
