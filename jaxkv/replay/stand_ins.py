"""A scaled-down config, whose bookkeeping does on a trace what the model's would.

A trace of hashes has one id for each block of, say, 512 real tokens. The replay feeds 16 tokens
that stand in for them. A window of 1,024 real tokens must then act as one of 32.
"""

import dataclasses
from collections.abc import Sequence

from jaxkv.config import CacheConfig, groups_of, recurrent_layers
from jaxkv.layers import LayerSpec, PagedLayer, PageShape
from jaxkv.layers.base import MAX_POSITION, Position
from jaxkv.replay.trace import Trace


@dataclasses.dataclass(frozen=True)
class _GroupStandIn(PagedLayer):
    """One layer that stands for a whole group of the model, on smaller blocks."""

    spec: PagedLayer
    group: int  # Keeps like groups from being merged into one.
    real_block_size: int  # The tokens in one of the model's blocks.
    block_size: int  # The tokens that stand in for such a block.

    @property
    def page_shape(self) -> PageShape:
        return PageShape(1, 1, 1)

    def first_visible(self, position: Position) -> Position:
        real_size, size = self.real_block_size, self.block_size
        real_position = position // size * real_size + position % size * real_size // size
        return self.spec.first_visible(real_position) // real_size * size

    def max_blocks_seen(self, queries: int, block_size: int) -> int:
        real_queries = 1 + -(-(queries - 1) * self.real_block_size // self.block_size)
        return self.spec.max_blocks_seen(real_queries, self.real_block_size)


def stand_in_config(
    trace: Trace, layers: Sequence[LayerSpec], num_blocks: int, num_checkpoints: int | None
) -> CacheConfig:
    """A config of one slot. Its pools are smaller than given if the trace cannot fill them."""
    real_size, size = trace.block_size, trace.fed_block_size
    model, width = CacheConfig(layers, 1, 1, 1), -(-trace.longest // size)
    specs = groups_of(model).specs if groups_of(model).size else ()
    real_length = width * real_size
    if real_length >= MAX_POSITION and any(spec.first_visible(real_length) for spec in specs):
        raise ValueError(f"a request must have fewer than {MAX_POSITION:,} tokens for these layers")
    stand_ins = [_GroupStandIn(spec, group, real_size, size) for group, spec in enumerate(specs)]
    return CacheConfig(
        [*stand_ins, *recurrent_layers(model).values()],
        num_blocks=min(num_blocks, unbounded_blocks(trace, layers)),
        max_seqs=1,
        max_seq_len=width * size,
        block_size=size,
        num_checkpoints=num_checkpoints and min(num_checkpoints, trace.blocks),
    )


def unbounded_blocks(trace: Trace, layers: Sequence[LayerSpec]) -> int:
    """A pool that never evicts, even if no two requests share a block."""
    return trace.blocks * len(groups_of(CacheConfig(layers, 1, 1, 1)))
