"""Products with a weight, in the forms in which XLA neither copies nor repacks it."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxkv._xla.shardings import typed_sharding
from jaxkv._xla.tuning import FEW_ROWS, WIDE_WEIGHT
from jaxkv.products import quantized
from jaxkv.products.weights import OneOf, Weight, first_of, is_quantized, with_weight


def project(x: jax.Array, weight: Weight | OneOf) -> jax.Array:
    """`x[..., in] @ weight[out, in].T`, multiplied in the weight's dtype and summed in float32."""

    def rows_first(rows: jax.Array) -> jax.Array:
        return with_weight(weight, lambda w: _product(rows, w))

    def weight_first(rows: jax.Array) -> jax.Array:
        if len(rows) == 1 and rows.dtype == jnp.bfloat16:
            return with_weight(weight, lambda w: _one_row_product(rows, w))
        # XLA's CPU kernels repack their right operand on every call, so that must be the small
        # one. Without the barrier the transpose is folded into the product, which swaps them back.
        return lax.optimization_barrier(with_weight(weight, lambda w: _product(w, rows))).T

    rows = x.reshape(-1, x.shape[-1]).astype(weight.dtype)
    if is_quantized(first_of(weight)):
        y = quantized.multiply(rows, weight)
    elif len(rows) > (FEW_ROWS if rows.shape[1] >= WIDE_WEIGHT else FEW_ROWS // 2):
        y = rows_first(rows)
    elif isinstance(weight, OneOf):  # Only a CPU's loop over layers makes one.
        y = weight_first(rows)
    else:
        y = lax.platform_dependent(rows, cpu=weight_first, default=rows_first)
    return y.reshape(*x.shape[:-1], y.shape[-1])


def _one_row_product(row: jax.Array, weight: jax.Array) -> jax.Array:
    """`row[1, in] @ weight.T` in bfloat16 on a CPU, in the form that widens the weight as it reads.

    That is a matrix product on JAX 0.10, and a sum of elementwise products on JAX 0.12.
    """
    if jax.__version_info__ < (0, 11) or typed_sharding(weight) is not None:
        return _product(row, weight)
    return (weight.astype(jnp.float32) * row.astype(jnp.float32)).sum(axis=1)[None]


def _product(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a @ b.T`."""
    spec = [jax.typeof(x).sharding.spec[0] for x in (a, b)]
    sharding = typed_sharding(a, *spec) or typed_sharding(b, *spec)
    inputs = ((1,), (1,)), ((), ())
    return lax.dot_general(a, b, inputs, preferred_element_type=jnp.float32, out_sharding=sharding)
