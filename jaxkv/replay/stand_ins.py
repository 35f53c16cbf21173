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
    real: int  # The tokens in one of the model's blocks.
    fed: int  # The tokens that are fed for such a block.

    @property
    def page_shape(self) -> PageShape:
        return PageShape(1, 1, 1)

    def first_visible(self, position: Position) -> Position:
        blocks, rest = position // self.fed, position % self.fed
        first = self.spec.first_visible(blocks * self.real + rest * self.real // self.fed)
        return first // self.real * self.fed

    def max_blocks_seen(self, queries: int, block_size: int) -> int:
        return self.spec.max_blocks_seen(1 + -(-(queries - 1) * self.real // self.fed), self.real)


def stand_in_config(
    trace: Trace, layers: Sequence[LayerSpec], num_blocks: int, num_checkpoints: int | None
) -> CacheConfig:
    """A config of one slot. Its pools are smaller than given if the trace cannot fill them."""
    real, fed = trace.block_size, trace.fed_block_size
    model, width = CacheConfig(layers, 1, 1, 1), -(-trace.longest // fed)
    specs = groups_of(model).specs if groups_of(model).size else ()
    if width * real >= MAX_POSITION and any(spec.first_visible(width * real) for spec in specs):
        raise ValueError(f"a request must have fewer than {MAX_POSITION:,} tokens for these layers")
    stand_ins = [_GroupStandIn(spec, group, real, fed) for group, spec in enumerate(specs)]
    return CacheConfig(
        [*stand_ins, *recurrent_layers(model).values()],
        num_blocks=min(num_blocks, unbounded_blocks(trace, layers)),
        max_seqs=1,
        max_seq_len=width * fed,
        block_size=fed,
        num_checkpoints=num_checkpoints and min(num_checkpoints, trace.blocks),
    )


def unbounded_blocks(trace: Trace, layers: Sequence[LayerSpec]) -> int:
    """A pool that never evicts, even if no two requests share a block."""
    return trace.blocks * len(groups_of(CacheConfig(layers, 1, 1, 1)))
