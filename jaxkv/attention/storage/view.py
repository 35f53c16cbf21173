"""One layer's way from a position in a sequence to its page."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct

from jaxkv._xla.masked import gather_clipped
from jaxkv.config import CacheConfig, groups_of
from jaxkv.layers import PagedLayer


class LayerView(struct.PyTreeNode):
    """A layer's tables and rules. Layers of one spec differ in data alone, so share a trace."""

    tables: jax.Array  # int32[max_seqs, G, table_width]
    # The four properties below. They are one array, since a GPU takes a launch to split one off.
    numbers: jax.Array  # int32[4]
    # The layer's own spec, or all the distinct ones if the layer is traced. They store one shape.
    specs: tuple[PagedLayer, ...] = struct.field(pytree_node=False)

    @classmethod
    def of(
        cls, config: CacheConfig, tables: jax.Array, layer: jax.Array, specs: tuple[PagedLayer, ...]
    ) -> Self:
        """The view of `layer`, which has one of `specs`."""
        groups, missing = groups_of(config), (0, 0, 0, 0)
        by_layer = [
            missing
            if group is None or rank is None
            else (
                group,
                rank * config.num_blocks,
                groups.distinct_specs.index(groups.specs[group]),
                1,
            )
            for group, rank in zip(groups.group_of, groups.rank_of, strict=True)
        ]
        row = jnp.where(layer < 0, len(by_layer), layer)
        own = gather_clipped(jnp.array([*by_layer, missing], jnp.int32), row)
        # XLA compiles equal kernels once. Folded into them, these would make each layer's unique.
        return cls(tables, jax.lax.optimization_barrier(own), specs)

    @property
    def group(self) -> jax.Array:
        return self.numbers[0]

    @property
    def first_page(self) -> jax.Array:
        """The page of block 0."""
        return self.numbers[1]

    @property
    def spec_index(self) -> jax.Array:
        """Among the config's distinct specs."""
        return self.numbers[2]

    @property
    def exists(self) -> jax.Array:
        """False for a traced layer that is out of range, or recurrent."""
        return self.numbers[3] > 0

    @property
    def spec(self) -> PagedLayer:
        """A spec that stores what the layer does."""
        return self.specs[0]

    def first_visible(self, position: jax.Array) -> jax.Array:
        """The earliest position that the layer's query at `position` sees."""
        first = self.specs[0].first_visible(position)
        for index, spec in enumerate(self.specs[1:], start=1):
            first = jnp.where(self.spec_index == index, spec.first_visible(position), first)
        return first

    def blocks(self, seqs: jax.Array, logical_block: jax.Array) -> jax.Array:
        """The physical blocks at these places in the tables, -1 for none."""
        return gather_clipped(self.tables, (seqs, self.group, logical_block))

    def pages(self, seqs: jax.Array, logical_block: jax.Array) -> jax.Array:
        """The layer's pages at these places in the tables. Where there is no block, any page."""
        return self.first_page + self.blocks(seqs, logical_block)
