"""Products of rows with their experts' weights, at the cost of the experts that are used.

The rows are sorted by expert, and `sizes[e]` of them are expert e's. That is `lax.ragged_dot`, but
only a TPU has a kernel for it. Elsewhere XLA multiplies every row by every expert. So there each
expert's rows are cut into tiles of one size, which a CPU visits in turn and a GPU all at once.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkv._xla.loops import fori_loop, iota, locate, running_total, sum_i32
from jaxkv._xla.masked import gather_clipped
from jaxkv._xla.products import OneOf, with_weight
from jaxkv._xla.tuning import CPU_EXPERT_ROWS, GPU_EXPERT_ROWS

Stacks = tuple[jax.Array, ...]  # Each is `[experts, outputs, inputs]`.
_OUTPUTS, _INPUTS = 1, 2  # The axes of a stack.


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def multiply(
    max_rows: int, rows: jax.Array, stacks: Stacks, index: jax.Array | None, sizes: jax.Array
) -> jax.Array:
    """`float32[rows, outputs]`, which is 0 in the rows after the last expert's.

    Args:
      max_rows: A bound on `sizes`.
      rows: `[rows, inputs]`, in the dtype of the weights.
      stacks: The weights are `stacks[index]`, or the only stack if `index` is None.
      index: A traced number, as in a `OneOf`.
      sizes: The number of rows of each expert.
    """
    return _contract(rows, stacks, index, sizes, axis=_INPUTS, max_rows=max_rows)


def _forward(max_rows: int, *operands: jax.Array) -> tuple[jax.Array, tuple]:
    return multiply(max_rows, *operands), operands


def _backward(max_rows: int, operands: tuple, cotangent: jax.Array) -> tuple:
    rows, stacks, index, sizes = operands
    cotangent = cotangent.astype(rows.dtype)
    for_rows = _contract(cotangent, stacks, index, sizes, axis=_OUTPUTS, max_rows=max_rows)
    for_stack = _outer_products(cotangent, rows, sizes, max_rows).astype(rows.dtype)
    for_stacks = tuple(
        for_stack if index is None else jnp.where(index == nth, for_stack, 0)
        for nth in range(len(stacks))
    )
    return for_rows.astype(rows.dtype), for_stacks, None, None


multiply.defvjp(_forward, _backward)


class _Tiles(NamedTuple):
    """Runs of up to `tile_rows` rows of one expert, in order. Only the first `used` have rows."""

    tile_rows: int
    used: jax.Array
    expert: jax.Array  # int32[tiles]
    start: jax.Array  # int32[tiles] The first row.
    end: jax.Array  # int32[tiles] Where the rows of the tile's expert end.


def _cut_tiles(sizes: jax.Array, num_rows: int, tile_rows: int) -> _Tiles:
    active = min(len(sizes), num_rows)
    counts, ends = (sizes + tile_rows - 1) // tile_rows, running_total(sizes)
    expert, nth = locate(counts, iota(active + (num_rows - active) // tile_rows))
    start = gather_clipped(ends - sizes, expert) + nth * tile_rows
    return _Tiles(tile_rows, sum_i32(counts), expert, start, gather_clipped(ends, expert))


def _cpu_tile_rows(num_rows: int, experts: int, max_rows: int) -> int:
    """Enough rows for most experts under even routing, as a second tile reads the weight again."""
    mean = num_rows / experts
    return min(math.ceil(mean + 2 * math.sqrt(mean)), max_rows, CPU_EXPERT_ROWS)


@functools.partial(jax.jit, static_argnames=("axis", "max_rows"))
def _contract(
    rows: jax.Array,
    stacks: Stacks,
    index: jax.Array | None,
    sizes: jax.Array,
    *,
    axis: int,
    max_rows: int,
) -> jax.Array:
    """Contracts each row with that axis of its expert's weight."""
    static: dict[str, Any] = {"axis": axis, "max_rows": max_rows}
    if index is not None:  # Only a CPU picks its weights by a traced index.
        y = _multiply_in_turn(rows, OneOf(index, stacks), sizes, **static)
    else:
        y = lax.platform_dependent(
            *(rows, stacks[0], sizes),
            cpu=functools.partial(_multiply_in_turn, **static),
            tpu=functools.partial(_multiply_ragged, axis=axis),
            default=functools.partial(_multiply_at_once, **static),
        )
    return jnp.where(iota(len(rows))[:, None] < sum_i32(sizes), y, 0)


def _multiply_ragged(
    rows: jax.Array, stack: jax.Array, sizes: jax.Array, *, axis: int
) -> jax.Array:
    axes = lax.RaggedDotDimensionNumbers((((1,), (axis,)), ((), ())), [0], [0])
    return lax.ragged_dot_general(rows, stack, sizes, axes, preferred_element_type=jnp.float32)


def _multiply_in_turn(
    rows: jax.Array, stack: jax.Array | OneOf, sizes: jax.Array, *, axis: int, max_rows: int
) -> jax.Array:
    """A loop over the tiles that have rows. What one writes past its end, the next overwrites."""
    tiles = _cut_tiles(sizes, len(rows), _cpu_tile_rows(len(rows), len(sizes), max_rows))
    padded = jnp.pad(rows, ((0, tiles.tile_rows), (0, 0)))
    shape = (stack.weights[0] if isinstance(stack, OneOf) else stack).shape

    def one_tile(nth: jax.Array, y: jax.Array) -> jax.Array:
        tile = lax.dynamic_slice_in_dim(padded, tiles.start[nth], tiles.tile_rows)
        weight = _weight_of(stack, tiles.expert[nth])
        axes = ((axis - 1,), (1,)), ((), ())
        product = lax.dot_general(weight, tile, axes, preferred_element_type=jnp.float32)
        return lax.dynamic_update_slice_in_dim(y, product.T, tiles.start[nth], axis=0)

    y = jnp.zeros((len(padded), shape[_OUTPUTS + _INPUTS - axis]), jnp.float32)
    return fori_loop(tiles.used, one_tile, y, max_steps=len(tiles.start))[: len(rows)]


def _weight_of(stack: jax.Array | OneOf, expert: jax.Array) -> jax.Array:
    """`stack[expert]`, inside a loop on a CPU."""
    if isinstance(stack, OneOf):
        return with_weight(stack, lambda stack: stack[expert])
    if stack.dtype == jnp.float32 or jax.__version_info__ >= (0, 12):
        return stack[expert]
    # JAX 0.10 widens bfloat16 to slice it, and would do that to the whole stack ahead of the loop.
    # It moves nothing out of a branch.
    return lax.cond(expert < len(stack), lambda: stack[expert], lambda: jnp.zeros_like(stack[0]))


def _multiply_at_once(
    rows: jax.Array, stack: jax.Array, sizes: jax.Array, *, axis: int, max_rows: int
) -> jax.Array:
    """Batched products of all tiles, with no loop for the host to wait on."""
    expert, place = locate(sizes, iota(len(rows)))
    if len(rows) <= len(sizes):  # XLA fuses this gather with the sum, and copies no weight.
        weights = gather_clipped(stack, expert).astype(jnp.float32)
        vectors = jnp.expand_dims(rows, _OUTPUTS + _INPUTS - axis).astype(jnp.float32)
        return (weights * vectors).sum(axis)

    tile_rows, starts = min(max_rows, GPU_EXPERT_ROWS), running_total(sizes) - sizes

    def products(weights: jax.Array, starts: jax.Array, tile: jax.Array) -> jax.Array:
        tiles = gather_clipped(rows, starts[:, None] + iota(tile_rows)[None])
        axes = ((2,), (axis,)), ((0,), (0,))
        y = lax.dot_general(tiles, weights, axes, preferred_element_type=jnp.float32)
        return gather_clipped(y, (tile, place % tile_rows))

    # Every expert has a first tile, so those read the weights where they lie.
    first = products(stack, starts, expert)
    if max_rows == tile_rows:
        return first
    counts = jnp.maximum(sizes - 1, 0) // tile_rows
    owner, nth = locate(counts, iota((len(rows) - 1) // tile_rows))
    further = products(
        gather_clipped(stack, owner),
        gather_clipped(starts, owner) + (nth + 1) * tile_rows,
        gather_clipped(running_total(counts) - counts, expert) + place // tile_rows - 1,
    )
    return jnp.where(place[:, None] < tile_rows, first, further)


def _outer_products(
    left: jax.Array, right: jax.Array, sizes: jax.Array, max_rows: int
) -> jax.Array:
    """`left.T @ right` over each expert's rows: the gradient of a stack."""
    over_rows = ((0,), (0,)), ((), ())

    def ragged(left: jax.Array, right: jax.Array, sizes: jax.Array) -> jax.Array:
        axes = lax.RaggedDotDimensionNumbers(over_rows, [0], [])
        return lax.ragged_dot_general(left, right, sizes, axes, preferred_element_type=jnp.float32)

    def in_turn(left: jax.Array, right: jax.Array, sizes: jax.Array) -> jax.Array:
        tiles = _cut_tiles(sizes, len(left), _cpu_tile_rows(len(left), len(sizes), max_rows))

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
