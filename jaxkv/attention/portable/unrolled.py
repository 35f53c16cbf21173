"""A decode step's products on a CPU, computed straight from the pool.

A matrix product wants its operand in one piece, so pages are copied for it, and for three or four
queries the copy costs as much as the product. Here a product is written out as a sum of elementwise
terms instead. XLA fuses the sum and its gathers into one vectorised kernel, which reads each page
once. It does so only for a gather whose result is used once, so every term has its own.
"""

import functools
import operator
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import lax

from jaxkv._xla.fusion import compute_once
from jaxkv._xla.loops import iota
from jaxkv._xla.tuning import ACCUMULATORS, UNROLLED_QUERIES
from jaxkv.attention.storage.layouts import HeadMajor
from jaxkv.attention.storage.pages import Pages


def suits(pages: Pages, queries: int) -> bool:
    """Whether this is the faster way for a tile with so many queries of each KV head."""
    layout = pages.layout
    return (
        isinstance(layout, HeadMajor)
        and queries <= UNROLLED_QUERIES
        and pages.config.dtype != jnp.float8_e4m3fn  # Each query would pay to widen it.
        # Smaller ones would not fill a vector register, and larger ones are too many terms.
        and 8 <= layout.block_size <= 32
        and 32 <= layout.head_dim <= 128
    )


def key_products(pages: Pages, page: jax.Array, q: jax.Array) -> jax.Array:
    """`[C, H, Q, group, K]`, from `page[C, n]` and `q[C, H, Q, group, D]`."""
    rows, size = _locate_rows(pages, page, 0, q.shape), pages.config.block_size
    by_query = lax.collapse(q, 0, 4)

    def products() -> jax.Array:
        features = _read_vectors(pages, rows, size)
        return _sum([by_query[:, nth, None, None] * k for nth, k in enumerate(features)])

    return compute_once(products, (*rows.shape, size), page).reshape(*q.shape[:4], -1)


def weighted_values(pages: Pages, page: jax.Array, weights: jax.Array) -> jax.Array:
    """`[C, H, Q, group, D]`, from `page[C, n]` and `weights[C, H, Q, group, K]`."""
    rows, size = _locate_rows(pages, page, 1, weights.shape), pages.config.block_size
    dim, by_query = pages.values.shape[-1] // size, lax.collapse(weights, 0, 4)

    def products() -> jax.Array:
        by_page, tokens = by_query.reshape(*rows.shape, size), _read_vectors(pages, rows, dim)
        each_page = _sum([by_page[..., nth, None] * v for nth, v in enumerate(tokens)])
        return _sum(list(jnp.unstack(each_page, axis=1)))

    return compute_once(products, (len(rows), dim), page).reshape(*weights.shape[:4], dim)


def _locate_rows(pages: Pages, page: jax.Array, part: int, shape: tuple[int, ...]) -> jax.Array:
    """`[C * H * Q * group, n]`: where each query finds its head's K (part 0) or V in each page."""
    _, parts, heads, _ = pages.values.shape
    row = (page[:, None, None, None, :] * parts + part) * heads
    row += iota(heads)[None, :, None, None, None]
    return lax.collapse(jnp.broadcast_to(row, (*shape[:4], page.shape[1])), 0, 4)


def _read_vectors(pages: Pages, rows: jax.Array, width: int) -> Iterator[jax.Array]:
    """Each run of `width` numbers in those rows of the pool, as `float32[*rows.shape, width]`."""
    numbers = pages.values.shape[-1]
    pool = pages.values.reshape(-1, numbers)
    axes = lax.GatherDimensionNumbers((rows.ndim,), (0,), (0,))
    for end in range(width, numbers + 1, width):
        # XLA would merge equal gathers, so each takes a longer piece. Only its end is ever read.
        bits = lax.gather(pool, rows[..., None], axes, (1, end), mode="clip")[..., end - width :]
        yield lax.bitcast_convert_type(bits, pages.config.dtype).astype(jnp.float32)


def _sum(terms: list[jax.Array]) -> jax.Array:
    add = functools.partial(functools.reduce, operator.add)
    return add(add(terms[nth::ACCUMULATORS]) for nth in range(min(ACCUMULATORS, len(terms))))
