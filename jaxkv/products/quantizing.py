"""Rounds a matrix to int8 or int4. It needs no data to calibrate on."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxkv.products.weights import Format, Quantized

FORMATS = ("int8", "int4")

_INT4_GROUP = 32  # Inputs that share a scale.
_NUMBERS_AT_ONCE = 2**22


def checked_format(quantize: object) -> Format | None:
    if quantize is not None and not (isinstance(quantize, str) and quantize in FORMATS):
        raise ValueError(f'quantize must be "int8", "int4" or None, got {quantize!r}')
    return quantize  # type: ignore[return-value]


def quantize_on_host(matrix: np.ndarray, format: Format, dtype: DTypeLike) -> Quantized:
    """`quantize` of NumPy arrays. The device holds only a few rows at a time."""
    return _by_rows(lambda rows: quantize(rows, format, dtype), matrix)


def dequantize_on_host(weight: Quantized) -> np.ndarray:
    """`weight.dequantize()` of NumPy arrays, likewise."""
    rows = jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]), weight)
    return _by_rows(_dequantize, rows).reshape(weight.shape)


def _by_rows(function: Callable[[Any], Any], matrix: Any) -> Any:
    rows, inputs = matrix.shape
    count = min(max(_NUMBERS_AT_ONCE // inputs, 1), rows)
    whole = jax.tree.map(lambda x: np.empty(x.shape, x.dtype), jax.eval_shape(function, matrix))
    for first in range(0, rows, count):
        start = min(first, rows - count)  # The last run overlaps, so that all have one shape.
        run = slice(start, start + count)
        part = function(jax.tree.map(operator.itemgetter(run), matrix))
        for target, values in zip(*map(jax.tree.leaves, (whole, part)), strict=True):
            target[run] = values
    return whole


_dequantize = jax.jit(Quantized.dequantize)


@functools.partial(jax.jit, static_argnums=(1, 2))
def quantize(weight: jax.Array, format: Format, dtype: DTypeLike) -> Quantized:
    """`weight[..., outputs, inputs]`, to be multiplied in `dtype`. Each row is rounded by itself.

    int8 has a scale for each row, and int4 one for every 32 inputs. Inputs that form no groups of
    at least 8 get int8.
    """
    weight, group = weight.astype(jnp.float32), math.gcd(weight.shape[-1], _INT4_GROUP)
    if format == "int8" or group < 8:
        scales = _keep_nan(jnp.abs(weight).max(axis=-1, keepdims=True) / 127, weight)
        codes = _round(weight, scales, -127, 127).astype(jnp.int8)
        return Quantized(codes, scales, "int8", jnp.dtype(dtype))
    groups = weight.reshape(*weight.shape[:-1], -1, group)
    highest, lowest = groups.max(axis=-1, keepdims=True), groups.min(axis=-1, keepdims=True)
    # Codes run from -8 to 7, so a scale's sign turns its group's largest number to the long side.
    scales = jnp.where(highest > -lowest, highest, lowest) / -8
    scales = _keep_nan(jax.lax.reduce_precision(scales, 8, 7), groups)  # As bfloat16 holds them.
    codes = _round(groups, scales, -8, 7).reshape(weight.shape) + 8
    packed = (codes[..., 0::2] + 16 * codes[..., 1::2]).astype(jnp.uint8)
    return Quantized(packed, scales[..., 0].astype(jnp.bfloat16), "int4", jnp.dtype(dtype))


def _round(values: jax.Array, scales: jax.Array, least: int, most: int) -> jax.Array:
    return jnp.round(values / jnp.where(scales == 0, 1, scales)).clip(least, most)


def _keep_nan(scales: jax.Array, values: jax.Array) -> jax.Array:
    """No code stands for a number that is not finite, so its scale must."""
    return jnp.where(jnp.isfinite(values).all(axis=-1, keepdims=True), scales, jnp.nan)
