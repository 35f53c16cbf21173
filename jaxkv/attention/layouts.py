"""The orders in which a page can hold its heads. A page is one layer of one block.

Layouts see one device's share of the pool. In each, K and V keep places of their own, so that a
block which passes to a layer of another shape never shows an old K as a V.
"""

import dataclasses
from typing import ClassVar, Protocol

import jax
import jax.numpy as jnp

from jaxkv.loops import iota
from jaxkv.masked import at, peek

Array = jax.Array


class Layout(Protocol):
    """How to shape, write and read an array of pages."""

    head_axis: ClassVar[int]  # The axis that is split between devices.

    def page_shape(self, heads: int, dim: int) -> tuple[int, ...]:
        """The shape of a page with room for `[S, 2, H, D]`."""

    def put(self, pool: Array, page: Array, offset: Array, mask: Array, kv: Array) -> Array:
        """Writes `kv[N, 2, H, D]` at `page[N]`, `offset[N]`, where `mask[N]` is true."""

    def take(self, pool: Array, page: Array, heads: int, dim: int) -> tuple[Array, Array]:
        """K `[B, H, D, n, S]` and V `[B, H, n, S, D]` of `page[B, n]`, as products want them."""


@dataclasses.dataclass(frozen=True)
class HeadMajor:
    """`[P, 2, H, S * D]`, with K transposed: a CPU multiplies these without repacking them."""

    block_size: int
    head_axis: ClassVar[int] = 2

    def page_shape(self, heads: int, dim: int) -> tuple[int, ...]:
        return 2, heads, self.block_size * dim

    def put(self, pool: Array, page: Array, offset: Array, mask: Array, kv: Array) -> Array:
        # Element by element: a scatter of strided K and one of V would compile twice as long.
        _, part, head, feature = jnp.indices(kv.shape, jnp.int32, sparse=True)
        page, offset, mask = (x[:, None, None, None] for x in (page, offset, mask))
        place = jnp.where(
            part == 0, feature * self.block_size + offset, offset * kv.shape[-1] + feature
        )
        return at(pool, (page, part, head, place), mask).set(kv)

    def take(self, pool: Array, page: Array, heads: int, dim: int) -> tuple[Array, Array]:
        head = iota(heads)[None, :, None]
        k, v = (peek(pool, (page[:, None, :], part, head)) for part in range(2))
        k = k.reshape(*k.shape[:3], dim, self.block_size).swapaxes(2, 3)
        return k, v.reshape(*v.shape[:3], self.block_size, dim)


@dataclasses.dataclass(frozen=True)
class Interleaved:
    """`[P, S, 2 * H, D]`, K even and V odd: what the TPU kernel reads."""

    block_size: int
    head_axis: ClassVar[int] = 2

    def page_shape(self, heads: int, dim: int) -> tuple[int, ...]:
        return self.block_size, 2 * heads, dim

    def put(self, pool: Array, page: Array, offset: Array, mask: Array, kv: Array) -> Array:
        return at(pool, (page, offset), mask).set(kv.swapaxes(1, 2).reshape(-1, *pool.shape[2:]))

    def take(self, pool: Array, page: Array, heads: int, dim: int) -> tuple[Array, Array]:
        # Unless the pages are flattened here, a TPU lays the whole pool out anew for the product.
        rows = jax.lax.optimization_barrier(peek(pool, self.by_token(page)).reshape(-1, dim))
        both = rows.reshape(*page.shape, self.block_size, heads, 2, dim)
        return _for_products(*jnp.unstack(both, axis=4))

    def by_token(self, page: Array) -> tuple[Array, Array]:
        """An index of whole pages, under which a TPU keeps the pool in this order."""
        return page[..., None], jnp.broadcast_to(
            iota(self.block_size), (*page.shape, self.block_size)
        )


@dataclasses.dataclass(frozen=True)
class Flat:
    """`[P, S, 2 * H * D]`, K then V. A narrower layer uses the front of each half."""

    block_size: int
    head_axis: ClassVar[int] = 2

    def page_shape(self, heads: int, dim: int) -> tuple[int, ...]:
        return self.block_size, 2 * heads * dim

    def put(self, pool: Array, page: Array, offset: Array, mask: Array, kv: Array) -> Array:
        halves = jax.lax.collapse(kv, 2)
        halves = jnp.pad(halves, ((0, 0), (0, 0), (0, pool.shape[2] // 2 - halves.shape[2])))
        return at(pool, (page, offset), mask).set(jax.lax.collapse(halves, 1))

    def take(self, pool: Array, page: Array, heads: int, dim: int) -> tuple[Array, Array]:
        halves = jnp.split(peek(pool, page), 2, axis=-1)
        return _for_products(*(_split(half[..., : heads * dim], heads, dim) for half in halves))


@dataclasses.dataclass(frozen=True)
class Strip:
    """`[P, 2 * H * S]`, for scales. A TPU updates it in place if its rows are multiples of 128."""

    block_size: int
    head_axis: ClassVar[int] = 1

    def page_shape(self, heads: int, dim: int) -> tuple[int, ...]:
        return (2 * heads * self.block_size,)

    def put(self, pool: Array, page: Array, offset: Array, mask: Array, kv: Array) -> Array:
        _, part, head, _ = jnp.indices(kv.shape, jnp.int32, sparse=True)
        page, offset, mask = (x[:, None, None, None] for x in (page, offset, mask))
        place = part * (pool.shape[1] // 2) + head * self.block_size + offset
        return at(pool, (page, place), mask).set(kv)

    def take(self, pool: Array, page: Array, heads: int, dim: int) -> tuple[Array, Array]:
        both = peek(pool, page).reshape(*page.shape, 2, -1, self.block_size)
        k, v = jnp.unstack(both[:, :, :, :heads].transpose(2, 0, 3, 1, 4))
        return k[:, :, None], v[..., None]


def _split(tokens: Array, *shape: int) -> Array:
    return tokens.reshape(*tokens.shape[:3], *shape)


def _for_products(k: Array, v: Array) -> tuple[Array, Array]:
    """From `[B, n, S, H, D]`."""
    return k.transpose(0, 3, 4, 1, 2), v.transpose(0, 3, 1, 2, 4)
