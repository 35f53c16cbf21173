"""One layer's way from a position in a sequence to its page."""

import jax
import jax.numpy as jnp
from flax import struct

from jaxkv.config import CacheConfig, LayerSpec, groups_of
from jaxkv.masked import peek


class LayerView(struct.PyTreeNode):
    """A layer's tables and window. Layers of one shape differ in data alone, so share a trace."""

    tables: jax.Array  # int32[max_seqs, groups, table_width]
    layer: jax.Array  # int32[]
    config: CacheConfig = struct.field(pytree_node=False)
    specs: tuple[LayerSpec, ...] = struct.field(pytree_node=False)  # What the layer may be.

    @property
    def spec(self) -> LayerSpec:
        """A spec with the layer's heads and head_dim."""
        return self.specs[0]

    @property
    def exists(self) -> jax.Array:
        """False for a traced layer that is out of range."""
        return (self.layer >= 0) & (self.layer < len(self.config.layers))

    @property
    def window(self) -> jax.Array | int:
        """How many tokens a query sees at most."""
        if len(self.specs) == 1:
            return self.widest_window
        groups = groups_of(self.config)
        return self._own(tuple(groups.windows[group] for group in groups.group_of))

    @property
    def widest_window(self) -> int:
        """A static bound on `window`."""
        groups = groups_of(self.config)
        return max(groups.windows[groups.specs.index(spec)] for spec in self.specs)

    def blocks(self, seqs: jax.Array, logical: jax.Array) -> jax.Array:
        """The physical blocks at these places in the tables, -1 for none."""
        return peek(self.tables, (seqs, self._own(groups_of(self.config).group_of), logical))

    def pages(self, seqs: jax.Array, logical: jax.Array) -> jax.Array:
        """The layer's pages in those blocks."""
        rank = self._own(groups_of(self.config).rank_of)
        return rank * self.config.num_blocks + self.blocks(seqs, logical)

    def _own(self, by_layer: tuple[int, ...]) -> jax.Array | int:
        if len(set(by_layer)) == 1:
            return by_layer[0]
        return peek(jnp.array(by_layer, jnp.int32), self.layer)
