"""Products with a quantised matrix, which hold as little of it at full size as they can."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxkv._xla.fusion import compute_if
from jaxkv._xla.loops import fori_loop
from jaxkv._xla.shardings import splitting_axes, typed_sharding, with_auto_axes
from jaxkv._xla.tuning import (
    CPU_INTEGER_ROWS,
    CPU_WIDENED_NUMBERS,
    GPU_SUMMED_ROWS,
    GPU_WIDENED_NUMBERS,
    KERNEL_DENSE_ROWS,
)
from jaxkv.products import gpu
from jaxkv.products.tiles import cut_tiles
from jaxkv.products.weights import OneOf, Quantized, deal, dequantized, first_of, with_weight

_LOW_STEPS = 254  # That the second int8 of a number has within one step of the first.
_MOST_INTEGER_INPUTS = 2**31 // 127**2  # With more, a sum could overflow.


def multiply(rows: jax.Array, weight: Any) -> jax.Array:
    """`rows[R, inputs] @ weight.T` in float32. The rows have a gradient, and the weight none."""
    like = first_of(weight)
    assert isinstance(like, Quantized)
    if not len(rows):
        return jnp.zeros((0, like.shape[0]), jnp.float32)
    spec = (jax.typeof(x).sharding.spec[0] for x in (rows, like.codes))
    return with_auto_axes(_multiply, typed_sharding(like.codes, *spec))(rows, weight)


@jax.custom_vjp
def _multiply(rows: jax.Array, weight: Quantized | OneOf) -> jax.Array:
    if isinstance(weight, OneOf):  # Only a CPU's loop over layers makes one.
        return _on_cpu(rows, weight)
    return lax.platform_dependent(rows, weight, cpu=_on_cpu, cuda=_on_gpu, default=_widened)


def _forward(rows: jax.Array, weight: Any) -> tuple[jax.Array, Any]:
    # By itself, JAX would keep every weight at full size for the backward pass.
    return _multiply(rows, weight), weight


def _backward(weight: Any, cotangent: jax.Array) -> tuple[jax.Array, None]:
    # Without the barrier, XLA could keep them too, by sharing them with the forward pass.
    weight, cotangent = lax.optimization_barrier((weight, cotangent.astype(weight.dtype)))
    return with_weight(weight, lambda weight: cotangent @ dequantized(weight)), None


_multiply.defvjp(_forward, _backward)


def _on_cpu(rows: jax.Array, weight: Any) -> jax.Array:
    like: Any = first_of(weight)
    is_int8 = like.format == "int8" and like.groups == 1 and like.shape[1] <= _MOST_INTEGER_INPUTS
    if is_int8 and len(rows) <= CPU_INTEGER_ROWS:
        return _in_integers(rows, weight)
    parts = deal(rows.astype(jnp.float32), like.codes_per_byte)

    def multiply_piece(piece: Quantized) -> jax.Array:
        # Outside a branch, XLA would widen the codes inside the product, ten times as slowly.
        planes = compute_if(rows.ravel()[0].view(f"uint{8 * rows.itemsize}") | 1 != 0, piece.planes)
        return functools.reduce(jnp.add, map(_product, planes, parts))

    by_output = functools.partial(_in_pieces, multiply_piece, most=CPU_WIDENED_NUMBERS, axis=0)
    return lax.optimization_barrier(with_weight(weight, by_output)).T


def _in_integers(rows: jax.Array, weight: Any) -> jax.Array:
    """Multiplies int8 by int8, which a CPU does as it reads the weight.

    One int8 would lose a row's small numbers beside its largest, which may be thousands of times
    as large. So each number becomes two, and keeps 16 bits.
    """
    rows = rows.astype(jnp.float32)
    largest = jnp.abs(rows).max(axis=1, keepdims=True)
    step = jnp.maximum(largest / 127, jnp.finfo(jnp.float32).tiny)
    high = jnp.round(rows / step)
    both = jnp.concatenate([high, jnp.round((rows / step - high) * _LOW_STEPS)]).astype(jnp.int8)
    sums, scales = with_weight(weight, lambda w: (_product(w.codes, both, jnp.int32), w.scales))
    high, low = jnp.split(lax.optimization_barrier(sums).T.astype(jnp.float32), 2)
    # A conversion to integers hides what is not finite, and a fast maximum may skip a NaN.
    step = jnp.where(jnp.isfinite(rows).all(axis=1, keepdims=True), step, jnp.nan)
    return (high + low / _LOW_STEPS) * step * scales.T.astype(jnp.float32)


def _on_gpu(rows: jax.Array, weight: Quantized) -> jax.Array:
    if gpu.has_kernels() and weight.format == "int8":  # XLA fuses this one, and tunes it.
        return _widened(rows, weight)
    if len(rows) <= KERNEL_DENSE_ROWS and gpu.serves(weight) and not splitting_axes(weight.codes):
        stack = jax.tree.map(lambda x: x[None], weight)
        tiles = cut_tiles(jnp.full(1, len(rows), jnp.int32), len(rows), min(len(rows), 128))
        return gpu.multiply_tiles(rows, stack, tiles)
    if len(rows) <= GPU_SUMMED_ROWS:
        return sum_of_products(rows, jax.tree.map(lambda x: x[None], weight))
    return _in_pieces(functools.partial(_widened, rows), weight, GPU_WIDENED_NUMBERS, axis=1)


def sum_of_products(rows: jax.Array, weights: Any) -> jax.Array:
    """Each row times its own of `weights[R, outputs, inputs]`, or all times the only one.

    A GPU's compiler makes one kernel of this, which copies no weight.
    """
    if not isinstance(weights, Quantized):
        return (weights.astype(jnp.float32) * rows[:, None].astype(jnp.float32)).sum(axis=2)
    parts = deal(rows.astype(jnp.float32), weights.codes_per_byte)
    terms = map(lambda values, part: values * part[:, None], weights.code_values(), parts)
    products = functools.reduce(jnp.add, terms)
    by_group = products.reshape(*products.shape[:2], weights.groups, -1)
    return (by_group * weights.scale_values()[..., None]).sum(axis=(2, 3))


def _widened(rows: jax.Array, weight: Quantized) -> jax.Array:
    """Leaves it to XLA whether the weight is widened inside the product or before it."""
    if weight.groups == 1 and weight.codes_per_byte == 1:
        return _product(rows, weight.codes.astype(rows.dtype)) * weight.scale_values().T
    return _product(rows, dequantized(weight))


def _in_pieces(multiply_piece: Any, weight: Quantized, most: int, axis: int) -> jax.Array:
    """Joins along `axis` the products with runs of outputs that have about `most` numbers."""
    outputs, count = weight.shape[0], -(-weight.size // most)
    if count == 1 or splitting_axes(weight.codes):
        return multiply_piece(weight)
    size = min(math.ceil(outputs / count / 8) * 8, outputs)

    def multiply_from(start: Any) -> jax.Array:
        return multiply_piece(
            jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, size), weight)
        )

    def add_piece(nth: jax.Array, whole: jax.Array) -> jax.Array:
        # Both the slice and the update move the last run back, so that it ends with the outputs.
        return lax.dynamic_update_slice_in_dim(whole, multiply_from(nth * size), nth * size, axis)

    shape = list(jax.eval_shape(multiply_from, 0).shape)
    shape[axis] = outputs
    return fori_loop(count, add_piece, lax.empty(tuple(shape), jnp.float32), max_steps=count)


def _product(a: jax.Array, b: jax.Array, dtype: Any = jnp.float32) -> jax.Array:
    """`a @ b.T`."""
    return lax.dot_general(a, b, (((1,), (1,)), ((), ())), preferred_element_type=dtype)
