"""What may stand for a matrix `[..., outputs, inputs]`: its few bits, or one of several."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax

Format = Literal["int8", "int4", "fp8", "mxfp4"]


class Quantized(struct.PyTreeNode):
    """A weight as short codes. Each row is cut into equal groups of inputs, each with a scale.

    | Format | A code                                   | A scale                          |
    |--------|------------------------------------------|----------------------------------|
    | int8   | An int8                                  | A float                          |
    | fp8    | A float8_e4m3fn                          | A float                          |
    | int4   | Half a uint8, which is 8 more than it    | A float                          |
    | mxfp4  | Half a uint8: a sign, and one of 8 sizes | A uint8, for `2 ** (scale - 127)` |

    Where a byte holds two codes, its low half is the first.
    """

    codes: jax.Array  # [..., outputs, inputs / codes_per_byte]
    scales: jax.Array  # [..., outputs, groups]
    format: Format = struct.field(pytree_node=False)
    dtype: np.dtype = struct.field(pytree_node=False)  # That it is multiplied in.

    @property
    def codes_per_byte(self) -> int:
        return 2 if self.format in ("int4", "mxfp4") else 1

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.codes.shape[:-1], self.codes.shape[-1] * self.codes_per_byte

    @property
    def ndim(self) -> int:
        return self.codes.ndim

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def groups(self) -> int:
        return self.scales.shape[-1]

    def dequantize(self) -> jax.Array:
        """The weight in float32."""
        return jnp.stack(self.planes(), axis=-1).reshape(self.shape)

    def planes(self) -> list[jax.Array]:
        """The weight in float32: its even inputs and then its odd ones, if a byte holds both.

        A product is quicker with each plane in turn, since nothing is then interleaved.
        """
        scales = self.scale_values()[..., None]
        return [
            (values.reshape(*self.scales.shape, -1) * scales).reshape(values.shape)
            for values in self.code_values()
        ]

    def code_values(self) -> list[jax.Array]:
        """`planes`, without the scales."""
        if self.codes_per_byte == 1:
            return [self.codes.astype(jnp.float32)]
        byte = self.codes.astype(jnp.int32)
        decode = _from_int4 if self.format == "int4" else _from_fp4
        return [decode(byte & 15), decode(byte >> 4)]

    def scale_values(self) -> jax.Array:
        if self.scales.dtype != jnp.uint8:
            return self.scales.astype(jnp.float32)
        return lax.bitcast_convert_type(self.scales.astype(jnp.int32) << 23, jnp.float32)


Weight = jax.Array | Quantized


class OneOf(struct.PyTreeNode):
    """`weights[index]` for a traced index, without the copy that slicing a stack would make."""

    index: jax.Array
    weights: Sequence[Weight]

    @property
    def dtype(self) -> np.dtype:
        return self.weights[0].dtype


def is_quantized(part: Any) -> bool:
    return isinstance(part, Quantized)


def first_of(weight: Weight | OneOf) -> Weight:
    """The weight, or the first of several, which all have one shape and format."""
    return weight.weights[0] if isinstance(weight, OneOf) else weight


def with_weight(weight: Weight | OneOf, product: Callable[[Any], Any]) -> Any:
    """`product(weight)`. For a `OneOf` it is compiled once for each weight, so keep it small."""
    if isinstance(weight, OneOf):
        return lax.switch(weight.index, [functools.partial(product, w) for w in weight.weights])
    return product(weight)


def dequantized(weight: Weight) -> jax.Array:
    """The weight as an array in its own dtype."""
    return weight.dequantize().astype(weight.dtype) if isinstance(weight, Quantized) else weight


def planes_of(weight: Weight) -> list[jax.Array]:
    return weight.planes() if isinstance(weight, Quantized) else [weight]


def deal(rows: jax.Array, planes: int) -> list[jax.Array]:
    """The features of `rows[..., inputs]` that multiply each of a weight's planes."""
    return [rows[..., plane::planes] for plane in range(planes)]


def _from_int4(code: jax.Array) -> jax.Array:
    # As the low bits of the float 2**23, which spares a GPU its slow conversion of integers.
    return lax.bitcast_convert_type(code | 0x4B000000, jnp.float32) - (2**23 + 8)


def _from_fp4(code: jax.Array) -> jax.Array:
    """The three low bits stand for 0, 0.5, 1, 1.5, 2, 3, 4 and 6, and the fourth is the sign."""
    size = code & 7
    # From 1 on, they are the end of a float's exponent and the start of its mantissa.
    bits = jnp.where(size < 2, size * (252 << 22), (size + 252) << 22)
    return lax.bitcast_convert_type(bits | (code & 8) << 28, jnp.float32)
