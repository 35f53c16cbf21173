"""One layer's way from a position in a sequence to its page."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct

from jaxkv.config import CacheConfig, LayerSpec, groups_of
from jaxkv.masked import peek


class LayerView(struct.PyTreeNode):
    """A layer's tables and window. Layers of one spec differ in data alone, so share a trace."""

    tables: jax.Array  # int32[max_seqs, groups, table_width]
    group: jax.Array  # int32[]
    first_page: jax.Array  # int32[] The page of block 0.
    exists: jax.Array  # bool[] False for a traced layer that is out of range.
    spec: LayerSpec = struct.field(pytree_node=False)  # One with the layer's heads and head_dim.
    windows: tuple[int, ...] = struct.field(pytree_node=False)  # Those that the layer may have.
    kind: jax.Array  # int32[] Which of `windows` it has.

    @classmethod
    def of(
        cls, config: CacheConfig, tables: jax.Array, layer: jax.Array, specs: tuple[LayerSpec, ...]
    ) -> Self:
        """The view of `layer`, which has one of `specs`."""
        groups = groups_of(config)
        windows = tuple(groups.windows[groups.specs.index(spec)] for spec in specs)
        facts = [
            (group, rank * config.num_blocks, specs.index(spec) if spec in specs else 0, 1)
            for spec, group, rank in zip(
                config.layers, groups.group_of, groups.rank_of, strict=True
            )
        ]
        row = jnp.where(layer < 0, len(facts), layer)
        own = peek(jnp.array([*facts, (0, 0, 0, 0)], jnp.int32), row)
        # XLA compiles equal kernels once. Folded into them, these would make each layer's unique.
        group, first_page, kind, exists = jax.lax.optimization_barrier(own)
        return cls(tables, group, first_page, exists > 0, specs[0], windows, kind)

    @property
    def window(self) -> jax.Array | int:
        """How many tokens a query sees at most."""
        if len(self.windows) == 1:
            return self.windows[0]
        return peek(jnp.array(self.windows, jnp.int32), self.kind)

    def blocks(self, seqs: jax.Array, logical: jax.Array) -> jax.Array:
        """The physical blocks at these places in the tables, -1 for none."""
        return peek(self.tables, (seqs, self.group, logical))

    def pages(self, seqs: jax.Array, logical: jax.Array) -> jax.Array:
        """The layer's pages in those blocks."""
        return self.first_page + self.blocks(seqs, logical)
