"""Keeps a CPU from splitting the bookkeeping's kernels between its threads.

XLA splits a kernel whose operands have 512 KiB, or which does some 200,000 operations. These
kernels take a microsecond or two, and JAX 0.10 then waits 5 to 40 µs for the second thread.
"""

import jax
from jax import lax

from jaxkv._xla.masked import gather_clipped

HASH_CHUNK = 64  # Blocks that are hashed at once. XLA would split the kernel for 128 of them.

_WIDEST_SLICE = 64  # For longer rows, XLA launches each turn of a loop of slices by itself.


@jax.jit
def gather_rows(table: jax.Array, rows: jax.Array) -> jax.Array:
    """`gather_clipped(table, rows)`, for a few rows of a large two-dimensional table.

    XLA counts the whole table as the operand of a gather, but only one row as that of a slice.
    So a CPU gets a loop of slices, which XLA compiles into a single kernel.
    """

    def by_slices(table: jax.Array, rows: jax.Array) -> jax.Array:
        def one(row: jax.Array) -> jax.Array:
            return lax.dynamic_index_in_dim(table, row, allow_negative_indices=False)

        return lax.map(one, rows.ravel()).reshape(*rows.shape, -1)

    if table.shape[1] > _WIDEST_SLICE:
        return gather_clipped(table, rows)
    return lax.platform_dependent(table, rows, cpu=by_slices, default=gather_clipped)
