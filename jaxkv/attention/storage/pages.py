"""The pool of K and V."""

import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import DTypeLike

from jaxkv._xla.masked import at_least_two
from jaxkv.attention.storage.codec import Encoded
from jaxkv.attention.storage.layouts import PageLayout, Scales
from jaxkv.config import SCALE_DTYPE, CacheConfig, groups_of, is_quantized
from jaxkv.layers import PagedLayer, PageShape
from jaxkv.placement import Placement, replicated


class Pages(struct.PyTreeNode):
    """K and V of every block. Page `rank * num_blocks + block` is one layer of one block.

    On a mesh, the methods that take or give tokens work on one device's share, inside `compute`.
    """

    values: jax.Array  # [pages, ...] In the order of `layout`.
    scales: jax.Array | None  # float32[pages, ...] If the values have 8 bits.
    config: CacheConfig = struct.field(pytree_node=False)
    placement: Placement = struct.field(pytree_node=False)
    layout: PageLayout = struct.field(pytree_node=False)

    @classmethod
    def empty(cls, config: CacheConfig, placement: Placement, layout: PageLayout) -> Self:
        """A pool of zeros."""

        def zeros(layout: PageLayout, dtype: DTypeLike) -> jax.Array:
            shape = [groups_of(config).size * config.num_blocks, *layout.page_shape]
            shape[layout.head_axis] *= placement.shards
            return placement.zeros(tuple(shape), dtype, layout.head_axis)

        values = zeros(layout, placement.storage_dtype(config.dtype))
        scales = zeros(_scales(config, placement), SCALE_DTYPE) if is_quantized(config) else None
        return cls(values, scales, config, placement, layout)

    def compute(
        self, work: Callable[..., Any], *arguments: Any, heads: tuple[Any, ...], result: Any
    ) -> Any:
        """`work(self, *arguments)` on each device.

        `heads` has the axis of the heads in each argument, and `result` that in each result. Both
        have None where every device has the whole array.
        """
        mapped = self.placement.on_each_shard(work, (self.head_axes, *heads), result)
        return mapped(self, *arguments)

    def update(self, work: Callable[..., Self], *arguments: Any, heads: tuple[Any, ...]) -> Self:
        """`compute`, for work that returns the new pages."""
        return self.compute(work, *arguments, heads=heads, result=self.head_axes)

    @property
    def head_axes(self) -> Self:
        """In place of each array, the axis of its heads."""
        scales = None if self.scales is None else Scales.head_axis
        return self.replace(values=self.layout.head_axis, scales=scales)

    def page_of(self, rank: jax.Array | int, block: jax.Array) -> jax.Array:
        """The page that holds the layer of that rank in `block`."""
        return rank * self.config.num_blocks + block

    def put(
        self, page: jax.Array, offset: jax.Array, mask: jax.Array, k: Encoded, v: Encoded
    ) -> Self:
        """Writes the two parts, each `[N, H, D]`, at `page[N]` and `offset[N]`, under `mask[N]`."""
        mask, (page, offset, k, v) = at_least_two(mask, (page, offset, k, v))
        bits = (jax.lax.bitcast_convert_type(part.values, self.values.dtype) for part in (k, v))
        values = self.layout.put(self.values, page, offset, mask, *bits)
        if self.scales is None or k.scales is None or v.scales is None:
            return self.replace(values=values)
        scales = self._scales_layout.put(self.scales, page, offset, mask, k.scales, v.scales)
        return self.replace(values=values, scales=scales)

    def copy(self, source: jax.Array, target: jax.Array, mask: jax.Array) -> Self:
        """Copies whole pages, where `mask` is true."""
        pages = self.replace(values=self.layout.copy(self.values, source, target, mask))
        if self.scales is None:
            return pages
        return pages.replace(scales=self._scales_layout.copy(self.scales, source, target, mask))

    def take(self, page: jax.Array, spec: PagedLayer) -> tuple[Encoded, Encoded]:
        """Key parts `[B, H, D, K]` and value parts `[B, H, K, D]`: the tokens of `page[B, n]`."""

        def tokens(layout: PageLayout, pool: jax.Array, dtype: DTypeLike) -> list[jax.Array]:
            k, v = layout.take(pool, page, shard_shape(spec, self.placement))
            joined = jax.lax.collapse(k, 3, 5), jax.lax.collapse(v, 2, 4)
            return [jax.lax.bitcast_convert_type(x, dtype) for x in joined]

        k, v = tokens(self.layout, self.values, self.config.dtype)
        if self.scales is None:
            return Encoded(k, None), Encoded(v, None)
        k_scales, v_scales = tokens(self._scales_layout, self.scales, SCALE_DTYPE)
        return Encoded(k, k_scales), Encoded(v, v_scales)

    def take_tokens(self, page: jax.Array, spec: PagedLayer) -> tuple[Encoded, Encoded]:
        """Both parts of the K tokens in `page[B, n]`, each as `[B, K, H, D]`."""
        k, v = self.take(page, spec)
        return (
            jax.tree.map(lambda x: x.transpose(0, 3, 1, 2), k),
            jax.tree.map(lambda x: x.swapaxes(1, 2), v),
        )

    @property
    def _scales_layout(self) -> Scales:
        return _scales(self.config, self.placement)


def shard_shape(spec: PagedLayer, placement: Placement) -> PageShape:
    """What one device stores of a layer's token."""
    shape = spec.page_shape
    heads = shape.heads * copies_of_heads(spec, placement) // placement.shards
    return shape._replace(heads=heads) if spec.splits_heads else shape


def copies_of_heads(spec: PagedLayer, placement: Placement) -> int:
    """How often a mesh stores each KV head: the fewest times that its devices can share evenly.

    Two heads on eight devices are stored as 0 0 0 0 1 1 1 1. The copies share out the queries.
    """
    ways = placement.shards if spec.splits_heads else 1
    return ways // math.gcd(spec.page_shape.heads, ways)


def repeat_heads(tree: Any, axis: int, spec: PagedLayer, placement: Placement) -> Any:
    """Arrays with a layer's KV heads at `axis`, with each head as often as it is stored."""
    if (copies := copies_of_heads(spec, placement)) == 1:
        return tree
    return jax.tree.map(lambda x: jnp.repeat(replicated(x), copies, axis), tree)


def distinct_heads(tree: Any, axis: int, spec: PagedLayer, placement: Placement) -> Any:
    """Undoes `repeat_heads`."""
    if (copies := copies_of_heads(spec, placement)) == 1:
        return tree
    return jax.tree.map(lambda x: jax.lax.slice_in_dim(replicated(x), 0, None, copies, axis), tree)


def head_axis_of(spec: PagedLayer, axis: int) -> int | None:
    """For `Pages.compute`: `axis` if the layer's KV heads are split between devices, or None."""
    return axis if spec.splits_heads else None


def bytes_of_block(config: CacheConfig, placement: Placement, layout: PageLayout) -> int:
    """What one block takes on all the devices that share a pool."""
    size = math.prod(layout.page_shape) * jnp.dtype(config.dtype).itemsize
    if is_quantized(config):
        size += math.prod(_scales(config, placement).page_shape) * SCALE_DTYPE.itemsize
    return size * groups_of(config).size * placement.shards


def _scales(config: CacheConfig, placement: Placement) -> Scales:
    heads = max(shard_shape(spec, placement).heads for spec in groups_of(config).specs)
    return Scales(config.block_size, heads)
