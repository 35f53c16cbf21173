"""What the GPU's kernels share of Pallas's Triton dialect. Import it late: it is slow to load.

A GPU checks no bounds, so every index must be either clamped or masked.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from jaxkv._xla.loops import iota, varying
from jaxkv._xla.tuning import round_to_block

# What a kernel is given is a reference, in the pytree where its caller had an array.
Ref = Any


def launch(
    kernel: Any, grid: tuple[int, int, int], updated: Any, read: Any, warps: int, stages: int
) -> Any:
    """Runs `kernel(*place_in_grid, updated, *read)`, which changes `updated` in place.

    Programs that differ in the grid's last axis alone run together, and so meet in the L2 cache.
    """
    arrays, tree = jax.tree.flatten(varying(updated))

    def program(_: Any, read: Any, *outputs: Ref) -> None:
        rest, last = divide(pl.program_id(0), grid[2])
        kernel(*divide(rest, grid[1]), last, jax.tree.unflatten(tree, outputs), *read)

    call = pl.pallas_call(
        program,
        out_shape=[
            jax.ShapeDtypeStruct(x.shape, x.dtype, manual_axis_type=jax.typeof(x).mat)
            for x in arrays
        ],
        grid=(math.prod(grid),),
        input_output_aliases={n: n for n in range(len(arrays))},
        compiler_params=triton.CompilerParams(num_warps=warps, num_stages=stages),
        name=f"jaxkv{kernel.func.__name__}",
    )
    return jax.tree.unflatten(tree, call(arrays, varying(read)))


def load(ref: Ref, index: tuple[jax.Array, ...], mask: jax.Array | None = None) -> jax.Array:
    """`ref[index]`, with 0 outside the mask. An axis that the index leaves out is padded."""
    place, mask = _masked_place(ref, index, mask)
    other = None if mask is None else jnp.zeros(mask.shape, ref.dtype)
    return triton.load(place, mask=mask, other=other)


def store(ref: Ref, index: tuple[jax.Array, ...], mask: jax.Array, value: jax.Array) -> None:
    place, inside = _masked_place(ref, index, mask)
    triton.store(place, value.astype(ref.dtype), mask=inside)


def dot(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.dot(a, b, preferred_element_type=jnp.float32)


def divide(a: jax.Array, b: int) -> tuple[jax.Array, jax.Array]:
    """`divmod` of numbers that are not negative, which spares the corrections that `//` makes."""
    return lax.div(a, jnp.int32(b)), lax.rem(a, jnp.int32(b))


def from_float8_bits(bits: jax.Array) -> jax.Array:
    """The float32 of a float8_e4m3fn that is given as a signed integer. An A100 has no float8."""
    # With its sign, exponent and mantissa moved into a float16, the number is 256 times too small,
    # since the exponent's bias is then 15 where it was 7.
    half = lax.bitcast_convert_type(bits.astype(jnp.int16) << 7 & ~0x4000, jnp.float16)
    return half.astype(jnp.float32) * 256


def _masked_place(
    ref: Ref, index: tuple[jax.Array, ...], mask: jax.Array | None
) -> tuple[Ref, jax.Array | None]:
    index = tuple(jnp.broadcast_arrays(*index))
    if len(index) < ref.ndim and mask is not None:
        column = jnp.expand_dims(iota(round_to_block(ref.shape[-1])), range(mask.ndim))
        index = tuple(jnp.broadcast_arrays(*(x[..., None] for x in index), column))
        mask = mask[..., None] & (column < ref.shape[-1])
    return ref.at[index], None if mask is None else jnp.broadcast_to(mask, index[0].shape)
