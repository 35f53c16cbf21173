"""Sliding-window attention."""

import dataclasses
from typing import Any

from jaxkv.checks import set_whole_numbers
from jaxkv.layers.base import MAX_POSITION, MultiHeadLayer, Position


@dataclasses.dataclass(frozen=True)
class SlidingWindow(MultiHeadLayer, tag="window"):
    """A layer whose query at position p sees positions p-window+1 .. p. `window` is at least 2."""

    window: int

    def __post_init__(self) -> None:
        super().__post_init__()
        set_whole_numbers(self, window=2)

    def first_visible(self, position: Position) -> Position:
        first: Any = position - (min(self.window, MAX_POSITION) - 1)
        clipped: Any = max(first, 0) if isinstance(first, int) else first.clip(0)
        return clipped

    def max_blocks_seen(self, queries: int, block_size: int) -> int:
        # At worst the first key is the last token of its block, and the rest start a new one.
        keys = self.window + queries - 1
        return 1 + -(-(keys - 1) // block_size)

    @property
    def label(self) -> str:
        return f"window {self.window}"
