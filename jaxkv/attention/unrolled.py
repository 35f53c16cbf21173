"""A decode step's products on a CPU, computed straight from the pool.

A matrix product wants its operand in one piece, so pages are copied for it, and for three or four
queries the copy costs as much as the product. Here a product is written out as a sum of elementwise
terms instead. XLA fuses the sum and its gathers into one vectorised kernel, which reads each page
once. It does so only for a gather whose result is used once, so every term has its own.
"""

import functools
import operator
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from jax import lax

from jaxkv.attention.layouts import HeadMajor
from jaxkv.attention.pages import Pages
from jaxkv.loops import iota, varying
from jaxkv.masked import NONE

_MOST_QUERIES = 4  # Of one KV head. With more, a matrix product repays its copy.
_ACCUMULATORS = 4  # Sums that run side by side, since each addition waits for the one before.


def suits(pages: Pages, queries: int) -> bool:
    """Whether this is the faster way for a tile with so many queries of each KV head."""
    layout = pages.layout
    return (
        isinstance(layout, HeadMajor)
        and queries <= _MOST_QUERIES
        and pages.config.dtype != jnp.float8_e4m3fn  # Each query would pay to widen it.
        # Smaller ones would not fill a vector register, and larger ones are too many terms.
        and 8 <= layout.block_size <= 32
        and 32 <= layout.head_dim <= 128
    )


def key_products(pages: Pages, page: jax.Array, q: jax.Array) -> jax.Array:
    """`[C, H, Q, group, K]`, from `page[C, n]` and `q[C, H, Q, group, D]`."""

    def products() -> jax.Array:
        features = _vectors(pages, page, 0, shape, pages.config.block_size)
        return _sum([q[..., nth, None, None] * k for nth, k in enumerate(features)])

    shape = *q.shape[:4], page.shape[1]
    return lax.collapse(_as_one_kernel(products, page, (*shape, pages.config.block_size)), 4)


def weighted_values(pages: Pages, page: jax.Array, weights: jax.Array) -> jax.Array:
    """`[C, H, Q, group, D]`, from `page[C, n]` and `weights[C, H, Q, group, K]`."""
    size = pages.config.block_size
    dim, by_page = pages.values.shape[-1] // size, weights.reshape(*weights.shape[:4], -1, size)

    def products() -> jax.Array:
        tokens = _vectors(pages, page, 1, by_page.shape[:5], dim)
        each_page = _sum([by_page[..., nth, None] * v for nth, v in enumerate(tokens)])
        return _sum(list(jnp.unstack(each_page, axis=4)))

    return _as_one_kernel(products, page, (*weights.shape[:4], dim))


def _as_one_kernel(
    products: Callable[[], jax.Array], page: jax.Array, shape: tuple[int, ...]
) -> jax.Array:
    """`products()`, in a branch that is always taken.

    Otherwise XLA would repeat the sum in each kernel that uses it, and leave the gathers out.
    """
    zeros = functools.partial(jnp.zeros, shape, jnp.float32)
    return lax.cond(page[0, 0] >= NONE, lambda: varying(products()), lambda: varying(zeros()))


def _vectors(
    pages: Pages, page: jax.Array, part: int, shape: tuple[int, ...], width: int
) -> Iterator[jax.Array]:
    """Each run of `width` numbers in the heads' K (part 0) or V, as `float32[*shape, width]`."""
    _, parts, heads, numbers = pages.values.shape
    rows = pages.values.reshape(-1, numbers)
    row = (page[:, None, None, None, :] * parts + part) * heads
    row = jnp.broadcast_to(row + iota(heads)[None, :, None, None, None], shape)[..., None]
    axes = lax.GatherDimensionNumbers((len(shape),), (0,), (0,))
    for end in range(width, numbers + 1, width):
        # XLA would merge equal gathers, so each takes a longer piece. Only its end is ever read.
        bits = lax.gather(rows, row, axes, (1, end), mode="clip")[..., end - width :]
        yield lax.bitcast_convert_type(bits, pages.config.dtype).astype(jnp.float32)


def _sum(terms: list[jax.Array]) -> jax.Array:
    add = functools.partial(functools.reduce, operator.add)
    return add(add(terms[nth::_ACCUMULATORS]) for nth in range(min(_ACCUMULATORS, len(terms))))


def keeping_threads(out: jax.Array) -> jax.Array:
    """`out` unchanged, by way of a sort of two numbers.

    JAX 0.12 runs a loop on one thread if nothing in it calls a library, as a sort does. Without
    matrix products in attention, that would befall a whole model's loop over its layers at batch 1.
    """
    first = (0,) * out.ndim
    return out.at[first].set(jnp.sort(jnp.stack([out[first]] * 2))[0])
