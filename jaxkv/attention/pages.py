"""The pool of K and V."""

import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.sharding import Mesh, NamedSharding
from jax.typing import DTypeLike

from jaxkv.attention import backends, sharding
from jaxkv.attention.codec import Encoded
from jaxkv.attention.layouts import Flat, HeadMajor, Interleaved, Layout, Strip
from jaxkv.config import SCALE_DTYPE, CacheConfig, LayerSpec, groups_of, is_quantized
from jaxkv.masked import Index, at, peek


class Pages(struct.PyTreeNode):
    """K and V of every block. Page `rank * num_blocks + block` is one layer of one block."""

    values: jax.Array  # [P, ...] In the order of `layout`.
    scales: jax.Array | None  # float32[P, ...] A `Strip`, if the values have 8 bits.
    config: CacheConfig = struct.field(pytree_node=False)
    platform: str = struct.field(pytree_node=False)  # What the layout and the tiles are chosen for.
    layout: Layout = struct.field(pytree_node=False)
    mesh: Mesh | None = struct.field(pytree_node=False)
    head_axis: str | None = struct.field(pytree_node=False)

    @property
    def shards(self) -> int:
        """The number of ways that the heads are split."""
        return sharding.shards(self.mesh, self.head_axis)

    def backend(self, wanted: str) -> str:
        """The backend that serves a request for `wanted`."""
        return backends.choose_backend(wanted, self.config, self.platform, self.shards)

    def update(self, work: Callable[..., Self], *arguments: Any, heads: tuple[Any, ...]) -> Self:
        """`work(self, *arguments)` on each device. `heads` has each argument's axis of heads."""
        return self.compute(work, *arguments, heads=heads, result=self.head_axes)

    def compute(
        self, work: Callable[..., Any], *arguments: Any, heads: tuple[Any, ...], result: Any
    ) -> Any:
        """The same for work whose result is not the pages, and has its heads at `result`."""
        inputs = self.head_axes, *heads
        mapped = sharding.on_each_shard(work, self.mesh, self.head_axis, inputs, result)
        return mapped(self, *arguments)

    @property
    def head_axes(self) -> Self:
        """In place of each array, the axis of its heads."""
        scales = None if self.scales is None else Strip.head_axis
        return self.replace(values=self.layout.head_axis, scales=scales)

    def page_of(self, rank: jax.Array | int, block: jax.Array) -> jax.Array:
        """The page that holds the layer of that rank in `block`."""
        return rank * self.config.num_blocks + block

    def put(self, page: jax.Array, offset: jax.Array, mask: jax.Array, kv: Encoded) -> Self:
        """Writes this device's `[N, 2, H, D]` at `page[N]`, `offset[N]`, where `mask[N]`."""
        if len(page) == 1:
            # XLA turns a scatter of one into a read and a write, and may then copy the pool.
            page, offset, kv = jax.tree.map(lambda x: jnp.concatenate([x, x]), (page, offset, kv))
            mask = jnp.pad(mask, (0, 1))
        bits = jax.lax.bitcast_convert_type(kv.values, self.values.dtype)
        values = self.layout.put(self.values, page, offset, mask, bits)
        if self.scales is None or kv.scales is None:
            return self.replace(values=values)
        scales = Strip(self.config.block_size).put(self.scales, page, offset, mask, kv.scales)
        return self.replace(values=values, scales=scales)

    def copy(self, source: jax.Array, target: jax.Array, mask: jax.Array) -> Self:
        """Copies whole pages, where `mask` is true."""
        index: tuple[Index, Index] = source, target
        if isinstance(self.layout, Interleaved):  # It has no scales.
            index = self.layout.by_token(source), self.layout.by_token(target)
            mask = mask[..., None]
        return jax.tree.map(lambda x: at(x, index[1], mask).set(peek(x, index[0])), self)

    def take(self, page: jax.Array, spec: LayerSpec) -> tuple[Encoded, Encoded]:
        """This device's K `[B, H, D, T]` and V `[B, H, T, D]` in `page[B, n]`: T is n * S."""

        def tokens(layout: Layout, pool: jax.Array, dim: int, dtype: DTypeLike) -> list[jax.Array]:
            k, v = layout.take(pool, page, spec.num_kv_heads // self.shards, dim)
            joined = jax.lax.collapse(k, 3, 5), jax.lax.collapse(v, 2, 4)
            return [jax.lax.bitcast_convert_type(x, dtype) for x in joined]

        k, v = tokens(self.layout, self.values, spec.head_dim, self.config.dtype)
        if self.scales is None:
            return Encoded(k, None), Encoded(v, None)
        k_scales, v_scales = tokens(Strip(self.config.block_size), self.scales, 1, SCALE_DTYPE)
        return Encoded(k, k_scales), Encoded(v, v_scales)

    def take_tokens(self, page: jax.Array, spec: LayerSpec) -> Encoded:
        """The same as one `[B, 2, T, H, D]`."""

        def stacked(k: jax.Array, v: jax.Array) -> jax.Array:
            return jnp.stack([k.transpose(0, 3, 1, 2), v.swapaxes(1, 2)], axis=1)

        return jax.tree.map(stacked, *self.take(page, spec))


def empty_pages(
    config: CacheConfig, mesh: Mesh | None = None, head_axis: str | None = "model"
) -> Pages:
    """A pool of zeros, split by KV head along `head_axis` of `mesh`. None splits nothing."""
    head_axis = None if mesh is None else head_axis
    sharding.check_mesh(config.layers, mesh, head_axis)
    platform = target_platform(mesh)
    shapes = {(spec.num_kv_heads, spec.head_dim) for spec in config.layers}
    dtype = jnp.dtype(config.dtype)
    layout: Layout
    if not backends.obstacles(config, platform, sharding.shards(mesh, head_axis)):
        layout = Interleaved(config.block_size)
    elif platform == "cpu" and len(shapes) == 1:
        layout = HeadMajor(config.block_size)
    else:
        layout = Flat(config.block_size)
    if platform != "tpu" and dtype.itemsize < 4:
        # To scatter into narrow floats, XLA may widen the whole array. Bits it leaves alone.
        dtype = np.dtype(f"uint{8 * dtype.itemsize}")

    def zeros(layout: Layout, heads: int, dim: int, dtype: np.dtype) -> jax.Array:
        shape = groups_of(config).size * config.num_blocks, *layout.page_shape(heads, dim)
        if mesh is None:
            return jnp.zeros(shape, dtype)
        placed = NamedSharding(mesh, sharding.split_at(layout.head_axis, head_axis))
        return jax.jit(jnp.zeros, static_argnums=(0, 1), out_shardings=placed)(shape, dtype)

    values = zeros(layout, *max(shapes, key=math.prod), dtype)
    scales = (
        zeros(Strip(config.block_size), max(shapes)[0], 1, SCALE_DTYPE)
        if is_quantized(config)
        else None
    )
    return Pages(values, scales, config, platform, layout, mesh, head_axis)


def target_platform(mesh: Mesh | None) -> str:
    """The platform that a new pool will live on."""
    device = jax.default_device.value if mesh is None else mesh.devices.flat[0]
    return getattr(device, "platform", device) or jax.default_backend()
