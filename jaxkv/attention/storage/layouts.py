"""The orders in which a page can hold its tokens. A page is one layer of one block.

A layout describes one device's share of the pool. In each, key parts and value parts keep places
of their own, so that a block which passes to a layer of another shape never shows an old key,
which may be NaN, as a value.
"""

import dataclasses
import math
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxkv._xla.loops import iota
from jaxkv._xla.masked import at, gather_clipped
from jaxkv.layers import PageShape
from jaxkv.layers.lanes import Lanes


@dataclasses.dataclass(frozen=True)
class PageLayout:
    """How to shape, write, read and copy an array of pages."""

    block_size: int
    head_axis: ClassVar[int] = 2  # The axis of that array which is split between devices.

    @property
    def page_shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    def put(
        self, pool: Array, page: Array, offset: Array, mask: Array, k: Array, v: Array
    ) -> Array:
        """Writes the two parts, each `[N, H, D]`, at `page[N]` and `offset[N]`, under `mask[N]`."""
        raise NotImplementedError

    def take(self, pool: Array, page: Array, shape: PageShape) -> tuple[Array, Array]:
        """The two parts of `page[B, n]`, in the order that products want them.

        Keys are `[B, H, D, n, block_size]`, and values `[B, H, n, block_size, D]`.
        """
        raise NotImplementedError

    def copy(self, pool: Array, source: Array, target: Array, mask: Array) -> Array:
        """Copies whole pages, where `mask` is true."""
        return at(pool, target, mask).set(gather_clipped(pool, source))


@dataclasses.dataclass(frozen=True)
class HeadMajor(PageLayout):
    """Each head's K, transposed, then each head's V: a CPU multiplies these without repacking."""

    heads: int
    head_dim: int

    @property
    def page_shape(self) -> tuple[int, ...]:
        return 2, self.heads, self.block_size * self.head_dim

    def put(
        self, pool: Array, page: Array, offset: Array, mask: Array, k: Array, v: Array
    ) -> Array:
        def write(pool: Array, part: int, token_axis: int, heads: Array) -> Array:
            # With `at`, XLA would transpose the pool to bring the indexed axes to the front.
            shape = [self.head_dim, self.head_dim]
            shape[token_axis - 3] = self.block_size
            starts: list[Any] = [jnp.where(mask, page, len(pool)), part, 0, 0, 0]
            starts[token_axis] = offset
            index = jnp.stack(jnp.broadcast_arrays(*starts), axis=1).astype(jnp.int32)
            windows = jax.lax.ScatterDimensionNumbers((1, 2), (0, 1, token_axis), (0, 1, 2, 3, 4))
            by_token = pool.reshape(*pool.shape[:3], *shape)
            return jax.lax.scatter(by_token, index, heads, windows, mode="drop").reshape(pool.shape)

        return write(write(pool, 0, 4, k), 1, 3, v)

    def take(self, pool: Array, page: Array, shape: PageShape) -> tuple[Array, Array]:
        head = iota(self.heads)[None, :, None]
        k, v = (gather_clipped(pool, (page[:, None, :], part, head)) for part in range(2))
        k = k.reshape(*k.shape[:3], self.head_dim, self.block_size).swapaxes(2, 3)
        return k, v.reshape(*v.shape[:3], self.block_size, self.head_dim)


@dataclasses.dataclass(frozen=True)
class Interleaved(PageLayout):
    """For each token, rows of K and of V by turns: what the TPU kernel reads.

    Where the kernel cannot take all of a token's rows at once, a page is several *slabs*, each with
    some of the rows of all its tokens. The kernel sees a slab as a page, and a row as a head.
    """

    lanes: Lanes
    rows_per_slab: int

    @property
    def slabs(self) -> int:
        return self.lanes.rows // self.rows_per_slab

    @property
    def page_shape(self) -> tuple[int, ...]:
        return self.slabs * self.block_size, 2 * self.rows_per_slab, self.lanes.width

    def put(
        self, pool: Array, page: Array, offset: Array, mask: Array, k: Array, v: Array
    ) -> Array:
        kv = jnp.stack([jax.lax.collapse(self._by_row(part), 2) for part in (k, v)], axis=2)
        kv = _pad_axis(kv, 3, self.lanes.width).reshape(-1, *pool.shape[2:])
        place = offset[:, None] + iota(self.slabs)[None, :] * self.block_size
        index = jnp.repeat(page, self.slabs), place.ravel()
        return at(pool, index, jnp.repeat(mask, self.slabs)).set(kv)

    def take(self, pool: Array, page: Array, shape: PageShape) -> tuple[Array, Array]:
        # Unless the pages are flattened here, a TPU lays the whole pool out anew for the product.
        lanes, tokens = self.lanes, (*page.shape, self.block_size)
        rows = gather_clipped(pool, self._by_token(page)).reshape(-1, lanes.width)
        both = jax.lax.optimization_barrier(rows)[:, : lanes.heads_per_row * lanes.head_dim]
        both = both.reshape(*page.shape, self.slabs, self.block_size, self.rows_per_slab, 2, -1)
        k, v = (
            x.reshape(*tokens, -1, lanes.head_dim) for x in jnp.unstack(both.swapaxes(2, 3), axis=5)
        )
        return _for_products(k[..., : lanes.heads, :], v[..., : lanes.heads, :])

    def copy(self, pool: Array, source: Array, target: Array, mask: Array) -> Array:
        tokens = gather_clipped(pool, self._by_token(source))
        return at(pool, self._by_token(target), mask[..., None]).set(tokens)

    def fold_queries(self, q: Array) -> Array:
        """`q[N, heads, D]` as `[N, rows, query heads of a row, width]`.

        Each query stands in the lanes of its KV head, with zeros in those of the row's other heads.
        """
        dim, width = self.lanes.head_dim, self.lanes.width
        by_place = jnp.unstack(self._by_row(q.reshape(len(q), self.lanes.heads, -1, dim)), axis=2)
        spread = [
            jnp.pad(x, [(0, 0)] * 3 + [(nth * dim, width - (nth + 1) * dim)])
            for nth, x in enumerate(by_place)
        ]
        return jnp.stack(spread, axis=2).reshape(len(q), self.lanes.rows, -1, width)

    def unfold_outputs(self, out: Array) -> Array:
        """The inverse of `fold_queries`: each query head's own lanes."""
        lanes, dim = self.lanes, self.lanes.head_dim
        out = out.reshape(len(out), lanes.rows, lanes.heads_per_row, -1, lanes.width)
        own = [
            x[..., nth * dim : (nth + 1) * dim] for nth, x in enumerate(jnp.unstack(out, axis=2))
        ]
        by_head = jax.lax.collapse(jnp.stack(own, axis=2), 1, 3)
        return jax.lax.collapse(by_head[:, : lanes.heads], 1, 3)

    def _by_row(self, heads: Array) -> Array:
        """`[N, H, ...]` as `[N, rows, heads_per_row, ...]`, with heads of zeros to fill them."""
        shape = self.lanes.rows, self.lanes.heads_per_row
        return _pad_axis(heads, 1, math.prod(shape)).reshape(len(heads), *shape, *heads.shape[2:])

    def _by_token(self, page: Array) -> tuple[Array, Array]:
        """An index of whole pages, under which a TPU keeps the pool in this order."""
        places = self.page_shape[0]
        return page[..., None], jnp.broadcast_to(iota(places), (*page.shape, places))


@dataclasses.dataclass(frozen=True)
class TokenMajor(PageLayout):
    """For each token, all key parts and then all value parts. It serves layers of any shape.

    A narrower layer uses the front of each of the two regions.
    """

    key_width: int
    value_width: int
    tokens_per_row: int = 1  # Several lie side by side where one would not fill a TPU's lanes.

    @classmethod
    def filling_lanes(cls, block_size: int, key_width: int, value_width: int) -> Self:
        """With rows that are a multiple of 128 wide, if any can be. A TPU writes those in place."""
        tokens = 128 // math.gcd(key_width + value_width, 128)
        return cls(block_size, key_width, value_width, 1 if block_size % tokens else tokens)

    @property
    def page_shape(self) -> tuple[int, ...]:
        width = self.key_width + self.value_width
        return self.block_size // self.tokens_per_row, self.tokens_per_row * width

    def put(
        self, pool: Array, page: Array, offset: Array, mask: Array, k: Array, v: Array
    ) -> Array:
        def region(part: Array, width: int) -> Array:
            return jnp.pad(jax.lax.collapse(part, 1), ((0, 0), (0, width - part[0].size)))

        tokens = jnp.concatenate([region(k, self.key_width), region(v, self.value_width)], axis=1)
        if self.tokens_per_row == 1:
            return at(pool, (page, offset), mask).set(tokens)
        row, nth = jnp.divmod(offset, self.tokens_per_row)
        starts = jnp.stack([jnp.where(mask, page, len(pool)), row, nth * tokens.shape[1]], axis=1)
        windows = jax.lax.ScatterDimensionNumbers((1,), (0, 1), (0, 1, 2))
        return jax.lax.scatter(pool, starts.astype(jnp.int32), tokens, windows, mode="drop")

    def take(self, pool: Array, page: Array, shape: PageShape) -> tuple[Array, Array]:
        def heads(region: Array, dim: int) -> Array:
            return region[..., : shape.heads * dim].reshape(*region.shape[:3], shape.heads, dim)

        tokens = gather_clipped(pool, page)
        if self.tokens_per_row > 1:  # The barrier keeps this reshape from moving to the whole pool.
            tokens = jax.lax.optimization_barrier(tokens).reshape(*page.shape, self.block_size, -1)
        k, v = jnp.split(tokens, [self.key_width], axis=-1)
        return _for_products(heads(k, shape.key_dim), heads(v, shape.value_dim))


@dataclasses.dataclass(frozen=True)
class Scales(PageLayout):
    """One row for the scales of a page. A TPU updates it in place if it is a multiple of 128."""

    heads: int
    head_axis: ClassVar[int] = 1

    @property
    def page_shape(self) -> tuple[int, ...]:
        return (2 * self.heads * self.block_size,)

    def put(
        self, pool: Array, page: Array, offset: Array, mask: Array, k: Array, v: Array
    ) -> Array:
        kv = jnp.stack([k, v], axis=1)
        _, part, head, _ = jnp.indices(kv.shape, jnp.int32, sparse=True)
        page, offset, mask = (x[:, None, None, None] for x in (page, offset, mask))
        place = (part * self.heads + head) * self.block_size + offset
        return at(pool, (page, place), mask).set(kv)

    def take(self, pool: Array, page: Array, shape: PageShape) -> tuple[Array, Array]:
        both = gather_clipped(pool, page).reshape(*page.shape, 2, self.heads, self.block_size)
        k, v = jnp.unstack(both[:, :, :, : shape.heads].transpose(2, 0, 3, 1, 4))
        return k[:, :, None], v[..., None]


def _pad_axis(array: Array, axis: int, size: int) -> Array:
    return jnp.pad(array, [(0, size - n if i == axis else 0) for i, n in enumerate(array.shape)])


def _for_products(k: Array, v: Array) -> tuple[Array, Array]:
    """What `PageLayout.take` returns, from two parts that are `[B, n, block_size, H, D]`."""
    return k.transpose(0, 3, 4, 1, 2), v.transpose(0, 3, 1, 2, 4)
