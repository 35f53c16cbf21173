"""Products of rows with their experts' weights, at the cost of the experts that are used.

The rows are sorted by expert, and `sizes[e]` of them are expert e's. That is `lax.ragged_dot`, but
only a TPU has a kernel for it, and not for quantised weights. Elsewhere XLA multiplies every row by
every expert. So each expert's rows are cut into tiles of one size, which our kernel multiplies side
by side on a GPU that can run it. All other devices visit them in turn.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkv._xla.fusion import compute_if
from jaxkv._xla.loops import fori_loop, iota, locate, sum_i32, varying
from jaxkv._xla.masked import gather_clipped
from jaxkv._xla.shardings import splitting_axes
from jaxkv.products import gpu
from jaxkv.products.quantized import sum_of_products
from jaxkv.products.tiles import accelerator_tile_rows, cpu_tile_rows, cut_tiles
from jaxkv.products.weights import (
    OneOf,
    Quantized,
    Weight,
    deal,
    dequantized,
    first_of,
    planes_of,
    with_weight,
)

OUTPUTS, INPUTS = 1, 2  # The axes of a stack, which is `[experts, outputs, inputs]`.


class Layout(NamedTuple):
    max_rows: int  # A bound on the rows of one expert.
    split: int  # The axis of the stack that a mesh splits.


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def multiply(layout: Layout, rows: jax.Array, stack: Any, sizes: jax.Array) -> jax.Array:
    """`float32[rows, outputs]`, which is 0 in the rows after the last expert's.

    Args:
      rows: `[rows, inputs]`, in the dtype of the weights.
      stack: A `Weight`, or a `OneOf` them. Only a plain array has a gradient.
      sizes: The number of rows of each expert.
    """
    return _contract(rows, stack, sizes, layout=layout, axis=INPUTS)


def _forward(layout: Layout, *operands: Any) -> tuple[jax.Array, tuple]:
    return multiply(layout, *operands), operands


def _backward(layout: Layout, operands: tuple, cotangent: jax.Array) -> tuple:
    rows, stack, sizes = operands
    cotangent = cotangent.astype(rows.dtype)
    for_rows = _contract(cotangent, stack, sizes, layout=layout, axis=OUTPUTS).astype(rows.dtype)
    if isinstance(stack, Quantized | OneOf):
        return for_rows, None, None
    for_stack = _outer_products(cotangent, rows, sizes, layout.max_rows)
    return for_rows, for_stack.astype(rows.dtype), None


multiply.defvjp(_forward, _backward)


def split_axis(weight: Any, wanted: int, ways: int) -> int | None:
    """The axis along which so many devices share a matrix or a stack, if they can.

    Inputs cannot be cut within a group that has one scale. A stack is too large to be replicated,
    so then its outputs are.
    """
    if not isinstance(weight, Quantized) or wanted != weight.ndim - 1:
        return None if weight.shape[wanted] % ways else wanted
    if (weight.codes.shape[-1] if weight.groups == 1 else weight.groups) % ways == 0:
        return wanted
    return split_axis(weight, OUTPUTS, ways) if weight.ndim == 3 else None


def split_spec(array: Any, axis: int | None, name: Any) -> jax.P:
    """For an array of a weight that is split at `axis`. One scale for a whole row is not."""
    return jax.P() if axis is None or array.shape[axis] == 1 else jax.P(*[None] * axis, name)


@functools.partial(jax.jit, static_argnames=("layout", "axis"))
def _contract(
    rows: jax.Array, stack: Any, sizes: jax.Array, *, layout: Layout, axis: int
) -> jax.Array:
    """Contracts each row with that axis of its expert's weight."""
    tile_rows = cpu_tile_rows(len(rows), len(sizes), layout.max_rows)
    on_cpu = functools.partial(_multiply_in_turn, axis=axis, tile_rows=tile_rows)
    if isinstance(stack, OneOf):  # Only a CPU picks its weights by a traced index.
        y = on_cpu(rows, stack, sizes)
    else:
        on_shards = functools.partial(_on_each_shard, axis=axis, wanted=layout.split)
        y = lax.platform_dependent(
            *(rows, stack, sizes),
            cpu=on_cpu,
            tpu=functools.partial(on_shards, _multiply_on_tpu),
            default=functools.partial(on_shards, _multiply_on_gpu),
        )
    return jnp.where(iota(len(rows))[:, None] < sum_i32(sizes), y, 0)


def _on_each_shard(
    product: Callable[..., jax.Array],
    rows: jax.Array,
    stack: Weight,
    sizes: jax.Array,
    *,
    axis: int,
    wanted: int,
) -> jax.Array:
    """XLA cannot split a kernel, and would add up a loop's results across the mesh in each turn."""
    mesh = jax.typeof(jax.tree.leaves(stack)[0]).sharding.mesh
    if not (names := splitting_axes(jax.tree.leaves(stack)[0])):
        return product(rows, stack, sizes, axis=axis)
    name = "model" if "model" in names else names[-1]
    split = split_axis(stack, wanted, mesh.shape[name])

    def on_shard(*operands: Any) -> jax.Array:
        y = product(*operands, axis=axis)
        return lax.psum(y, name) if split == axis else y

    by_feature, specs = jax.P(None, name), jax.tree.map(lambda x: split_spec(x, split, name), stack)
    return jax.shard_map(
        on_shard,
        mesh=mesh,
        in_specs=(by_feature if split == axis else jax.P(), specs, jax.P()),
        out_specs=jax.P() if split in (axis, None) else by_feature,
        axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
        check_vma=False,
    )(rows, stack, sizes)


def _multiply_on_tpu(rows: jax.Array, stack: Weight, sizes: jax.Array, *, axis: int) -> jax.Array:
    if isinstance(stack, Quantized):
        tile_rows = accelerator_tile_rows(len(rows), len(sizes))
        return _multiply_in_turn(rows, stack, sizes, axis=axis, tile_rows=tile_rows)
    axes = lax.RaggedDotDimensionNumbers((((1,), (axis,)), ((), ())), [0], [0])
    return lax.ragged_dot_general(rows, stack, sizes, axes, preferred_element_type=jnp.float32)


def _multiply_on_gpu(rows: jax.Array, stack: Any, sizes: jax.Array, *, axis: int) -> jax.Array:
    tile_rows = accelerator_tile_rows(len(rows), len(sizes))
    if axis == OUTPUTS and gpu.has_kernels():
        stack, axis = dequantized(lax.optimization_barrier((stack, rows))[0]).mT, INPUTS
    if axis == INPUTS and gpu.serves(stack):
        return gpu.multiply_tiles(rows, stack, cut_tiles(sizes, len(rows), tile_rows))
    if axis == INPUTS and len(rows) <= len(sizes):  # So few would gain nothing from tiles.
        expert, _ = locate(sizes, iota(len(rows)))
        return sum_of_products(rows, jax.tree.map(lambda x: gather_clipped(x, expert), stack))
    return _multiply_in_turn(rows, stack, sizes, axis=axis, tile_rows=tile_rows)


def _multiply_in_turn(
    rows: jax.Array, stack: Any, sizes: jax.Array, *, axis: int, tile_rows: int
) -> jax.Array:
    """A loop over the tiles that have rows. What one writes past its end, the next overwrites."""
    tiles, padded = cut_tiles(sizes, len(rows), tile_rows), jnp.pad(rows, ((0, tile_rows), (0, 0)))
    axes = ((axis - 1,), (1,)), ((), ())
    product = functools.partial(lax.dot_general, preferred_element_type=jnp.float32)

    def one_tile(nth: jax.Array, y: jax.Array) -> jax.Array:
        tile = lax.dynamic_slice_in_dim(padded, tiles.start[nth], tile_rows)
        planes = _planes_of(stack, tiles.expert[nth])
        if axis == INPUTS:
            pairs = zip(planes, deal(tile, len(planes)), strict=True)
            result = functools.reduce(jnp.add, (product(w, x, axes) for w, x in pairs))
        else:
            result = lax.collapse(jnp.stack([product(w, tile, axes) for w in planes], 1), 0, 2)
        return lax.dynamic_update_slice_in_dim(y, result.T, tiles.start[nth], axis=0)

    y = jnp.zeros((len(padded), first_of(stack).shape[OUTPUTS + INPUTS - axis]), jnp.float32)
    return fori_loop(tiles.used, one_tile, y, max_steps=len(tiles.start))[: len(rows)]


def _planes_of(stack: Any, expert: jax.Array) -> list[jax.Array]:
    """The planes of `stack[expert]`, inside a loop."""

    def take(stack: Weight) -> list[jax.Array]:
        planes = planes_of(jax.tree.map(lambda x: x[expert], stack))
        return varying([plane.astype(stack.dtype) for plane in planes])

    if isinstance(stack, OneOf):
        return with_weight(stack, take)
    is_quantized = isinstance(stack, Quantized)
    if not is_quantized and (stack.dtype == jnp.float32 or jax.__version_info__ >= (0, 12)):
        return take(stack)
    # A CPU would widen codes inside the product, which is slow. JAX 0.10 would widen bfloat16 to
    # slice it, and do that to the whole stack ahead of the loop. Nothing is moved out of a branch.
    own = functools.partial(take, stack)
    return lax.platform_dependent(cpu=lambda: compute_if(expert >= 0, own), default=own)


def _outer_products(
    left: jax.Array, right: jax.Array, sizes: jax.Array, max_rows: int
) -> jax.Array:
    """`left.T @ right` over each expert's rows: the gradient of a stack."""
    over_rows = ((0,), (0,)), ((), ())

    def ragged(left: jax.Array, right: jax.Array, sizes: jax.Array) -> jax.Array:
        axes = lax.RaggedDotDimensionNumbers(over_rows, [0], [])
        return lax.ragged_dot_general(left, right, sizes, axes, preferred_element_type=jnp.float32)

    def in_turn(left: jax.Array, right: jax.Array, sizes: jax.Array) -> jax.Array:
        tiles = cut_tiles(sizes, len(left), cpu_tile_rows(len(left), len(sizes), max_rows))

        def one_tile(nth: jax.Array, total: jax.Array) -> jax.Array:
            row, expert = tiles.start[nth] + iota(tiles.tile_rows), tiles.expert[nth]
            is_own = row[:, None] < tiles.end[nth]
            a, b = (jnp.where(is_own, gather_clipped(x, row), 0) for x in (left, right))
            product = lax.dot_general(a, b, over_rows, preferred_element_type=jnp.float32)
            return lax.dynamic_update_index_in_dim(total, total[expert] + product, expert, axis=0)

        total = jnp.zeros((len(sizes), left.shape[1], right.shape[1]), jnp.float32)
        most = len(tiles.start)  # A count that is known spares a GPU its waits for the host.
        return fori_loop(most, one_tile, total, max_steps=most)

    return lax.platform_dependent(left, right, sizes, tpu=ragged, default=in_turn)
