"""The orders in which a page can hold its heads. A page is one layer of one block.

Layouts see one device's share of the pool. In each, K and V keep places of their own, so that a
block which passes to a layer of another shape never shows an old K as a V.
"""

import dataclasses
from typing import ClassVar, Protocol

import jax
import jax.numpy as jnp

from jaxkv.masked import at, peek


class Layout(Protocol):
    """How to shape, write and read an array of pages."""

    head_axis: ClassVar[int]  # The axis that is split between devices.

    def page_shape(self, block_size: int, heads: int, dim: int) -> tuple[int, ...]:
        """The shape of a page with room for `[S, 2, H, D]`."""

    def put(
        self, pool: jax.Array, page: jax.Array, offset: jax.Array, mask: jax.Array, kv: jax.Array
    ) -> jax.Array:
        """Writes `kv[N, 2, H, D]` at `page[N]`, `offset[N]`, where `mask[N]` is true."""

    def take(self, pool: jax.Array, page: jax.Array, part: int, heads: int, dim: int) -> jax.Array:
        """`[B, H, n, S, D]`: the K (`part` 0) or the V (1) of `page[B, n]`."""


@dataclasses.dataclass(frozen=True)
class HeadMajor:
    """`[P, 2, H, S, D]`: each head's tokens lie together, ready for a matrix product."""

    head_axis: ClassVar[int] = 2

    def page_shape(self, block_size: int, heads: int, dim: int) -> tuple[int, ...]:
        return 2, heads, block_size, dim

    def put(
        self, pool: jax.Array, page: jax.Array, offset: jax.Array, mask: jax.Array, kv: jax.Array
    ) -> jax.Array:
        part, head = jnp.arange(2)[None, :, None], jnp.arange(kv.shape[2])[None, None, :]
        page, offset, mask = (x[:, None, None] for x in (page, offset, mask))
        return at(pool, (page, part, head, offset), mask).set(kv)

    def take(self, pool: jax.Array, page: jax.Array, part: int, heads: int, dim: int) -> jax.Array:
        return peek(pool, (page[:, None, :], part, jnp.arange(heads)[None, :, None]))


@dataclasses.dataclass(frozen=True)
class Interleaved:
    """`[P, S, 2 * H, D]`, K even and V odd: what the TPU kernel reads."""

    head_axis: ClassVar[int] = 2

    def page_shape(self, block_size: int, heads: int, dim: int) -> tuple[int, ...]:
        return block_size, 2 * heads, dim

    def put(
        self, pool: jax.Array, page: jax.Array, offset: jax.Array, mask: jax.Array, kv: jax.Array
    ) -> jax.Array:
        return at(pool, (page, offset), mask).set(kv.swapaxes(1, 2).reshape(-1, *pool.shape[2:]))

    def take(self, pool: jax.Array, page: jax.Array, part: int, heads: int, dim: int) -> jax.Array:
        return jnp.moveaxis(peek(pool, page)[..., part::2, :], 3, 1)


@dataclasses.dataclass(frozen=True)
class Flat:
    """`[P, S, 2 * H * D]`, K then V. A narrower layer uses the front of each half."""

    head_axis: ClassVar[int] = 2

    def page_shape(self, block_size: int, heads: int, dim: int) -> tuple[int, ...]:
        return block_size, 2 * heads * dim

    def put(
        self, pool: jax.Array, page: jax.Array, offset: jax.Array, mask: jax.Array, kv: jax.Array
    ) -> jax.Array:
        halves = jax.lax.collapse(kv, 2)
        halves = jnp.pad(halves, ((0, 0), (0, 0), (0, pool.shape[2] // 2 - halves.shape[2])))
        return at(pool, (page, offset), mask).set(jax.lax.collapse(halves, 1))

    def take(self, pool: jax.Array, page: jax.Array, part: int, heads: int, dim: int) -> jax.Array:
        start = part * pool.shape[2] // 2
        half = peek(pool, page)[..., start : start + heads * dim]
        return jnp.moveaxis(half.reshape(*half.shape[:3], heads, dim), 3, 1)
