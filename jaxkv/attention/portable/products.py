"""The two products of attention over one pass's KV chunks, summed in float32."""

import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxkv.attention.portable import unrolled
from jaxkv.attention.storage.codec import Encoded
from jaxkv.attention.storage.pages import Pages
from jaxkv.layers import PagedLayer


class ChunkKV(NamedTuple):
    """K and V of C chunks. XLA gathers only those parts of `k` and `v` that a product uses."""

    pages: Pages
    page: jax.Array  # int32[C, pages_per_chunk]
    k: Encoded  # [C, H, D, K]
    v: Encoded  # [C, H, K, D]

    @classmethod
    def at(cls, pages: Pages, page: jax.Array, spec: PagedLayer) -> Self:
        return cls(pages, page, *pages.take(page, spec))

    def key_products(self, q: jax.Array, q_for_values: jax.Array | None) -> jax.Array:
        """`[C, H, Q, group, K]`, from `q[C, H, Q, group, D]`.

        A latent layer's value part is most of its key too, and `q_for_values` multiplies that.
        """
        if unrolled.suits(self.pages, math.prod(q.shape[2:4])):
            total = _apply_scales(unrolled.key_products(self.pages, self.page, q), self.k.scales)
        else:
            total = _apply_scales(_product(q, self.k.values.astype(q.dtype)), self.k.scales)
        if q_for_values is None:
            return total
        values, scales = jax.tree.map(lambda x: x.swapaxes(2, 3), self.v)
        return total + _apply_scales(_product(q_for_values, values.astype(q.dtype)), scales)

    def weighted_values(self, weights: jax.Array, factor: float, dtype: DTypeLike) -> jax.Array:
        """`[C, H, Q, group, D]`, from `factor * weights[C, H, Q, group, K]`, in `dtype`."""
        values, scales = self.v
        if scales is not None:
            weights, factor = _apply_scales(weights, scales.swapaxes(2, 3) * factor), 1
        if unrolled.suits(self.pages, math.prod(weights.shape[2:4])):
            return unrolled.weighted_values(self.pages, self.page, weights * factor)
        # The factor costs nothing where the values are copied anyway.
        return _product(weights, values.astype(dtype) * factor)


def _apply_scales(by_key: jax.Array, scales: jax.Array | None) -> jax.Array:
    return by_key if scales is None else by_key * scales[:, :, None]


def _product(rows: jax.Array, matrix: jax.Array) -> jax.Array:
    """`[C, H, Q, group, a]` times `[C, H, a, b]`."""
    flat = jax.lax.collapse(rows, 2, 4).astype(matrix.dtype)
    product = jnp.matmul(flat, matrix, preferred_element_type=jnp.float32)
    return product.reshape(*rows.shape[:4], -1)
