"""Steers how a CPU shares work between its threads. None of it changes a result."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxkv._xla.masked import gather_clipped
from jaxkv._xla.tuning import WIDEST_SLICE


@jax.jit
def gather_rows(table: jax.Array, rows: jax.Array) -> jax.Array:
    """`gather_clipped(table, rows)`, for a few rows of a large two-dimensional table.

    XLA splits a kernel whose operands have 512 KiB. This one takes a microsecond or two, and JAX
    0.10 then waits 5 to 40 µs for the second thread. XLA counts the whole table as the operand of
    a gather, but only one row as that of a slice. So a CPU gets a loop of slices, which XLA
    compiles into a single kernel.
    """

    def by_slices(table: jax.Array, rows: jax.Array) -> jax.Array:
        def one(row: jax.Array) -> jax.Array:
            return lax.dynamic_index_in_dim(table, row, allow_negative_indices=False)

        return lax.map(one, rows.ravel()).reshape(*rows.shape, -1)

    if table.shape[1] > WIDEST_SLICE:
        return gather_clipped(table, rows)
    return lax.platform_dependent(table, rows, cpu=by_slices, default=gather_clipped)


def keep_threads(out: jax.Array) -> jax.Array:
    """`out` unchanged, by way of a sort of two numbers.

    JAX 0.12 runs a loop on one thread if nothing in it calls a library, as a sort does. Without
    matrix products in attention, that would befall a whole model's loop over its layers at batch 1.
    """
    first = (0,) * out.ndim
    return out.at[first].set(jnp.sort(jnp.stack([out[first]] * 2))[0])


def fill_zeros_in_background(shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
    """A CPU takes a second or two to clear a gigabyte, which is better spent on compiling.

    XLA keeps the caller waiting for a program with no arithmetic, so this one compares numbers.
    """

    def none_past(count: jax.Array) -> jax.Array:
        return (lax.broadcasted_iota(jnp.int32, shape, 0) >= count).astype(dtype)

    return jax.jit(none_past)(shape[0])
