"""Rows times their experts' weights on an NVIDIA GPU, in Pallas's Triton dialect.

A program multiplies one tile of rows with some outputs of its expert. It reads no other expert, and
widens a quantised weight in its registers. A dense layer is a stack of one expert.
"""

import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxkv._xla import triton
from jaxkv._xla.loops import iota
from jaxkv._xla.triton import Ref
from jaxkv._xla.tuning import round_to_block
from jaxkv.products.tiles import Tiles
from jaxkv.products.weights import Quantized, Weight, deal

_MOST_SPLITS = 8


class _Blocking(NamedTuple):
    """What a program works on. Three turns of it fit the 99 KiB of an L4's shared memory."""

    rows: int
    outputs: int
    inputs: int  # In one turn of its loop.
    splits: int  # The programs that share out a row's inputs, so that few outputs fill the card.

    @classmethod
    def of(cls, stack: Weight, tiles: Tiles, multiprocessors: int) -> Self:
        rows, (_, outputs, inputs) = round_to_block(tiles.tile_rows), stack.shape
        block_outputs = min(64 if rows < 64 else 128, round_to_block(outputs))
        block_inputs = (256 if rows < 64 else 128) // stack.dtype.itemsize
        if isinstance(stack, Quantized):
            group = inputs // stack.groups if stack.groups > 1 else 0
            block_inputs = max(block_inputs * (stack.codes_per_byte if rows < 64 else 1), group)
        block_inputs = min(block_inputs, 2 * round_to_block(inputs // 2))
        programs = len(tiles.start) * pl.cdiv(outputs, block_outputs)
        splits = min(2 * multiprocessors // programs, inputs // (4 * block_inputs), _MOST_SPLITS)
        return cls(rows, block_outputs, block_inputs, max(splits, 1))


def multiply_tiles(rows: jax.Array, stack: Weight, tiles: Tiles, multiprocessors: int) -> jax.Array:
    blocking, outputs = _Blocking.of(stack, tiles, multiprocessors), stack.shape[1]
    parts = deal(rows, stack.codes_per_byte) if isinstance(stack, Quantized) else [rows]
    if isinstance(stack, Quantized) and stack.format == "fp8":
        stack = stack.replace(codes=lax.bitcast_convert_type(stack.codes, jnp.int8))
    end = jnp.minimum(tiles.end, tiles.start + tiles.tile_rows)
    end = jnp.where(iota(len(end)) < tiles.used, end, 0)
    sums = triton.launch(
        functools.partial(_multiply_tile, blocking),
        grid=(blocking.splits, pl.cdiv(outputs, blocking.outputs), len(end)),
        updated=lax.empty((blocking.splits, len(rows), outputs), jnp.float32),
        read=((tiles.expert, tiles.start, end), parts, stack),
        warps=4 if blocking.rows < 128 else 8,
        stages=3 if rows.itemsize == 2 else 2,
    )
    return sums.sum(axis=0)


def _multiply_tile(
    blocking: _Blocking,
    split: jax.Array,
    output_block: jax.Array,
    tile: jax.Array,
    sums: Ref,
    tiles: tuple[Ref, Ref, Ref],
    parts: list[Ref],
    stack: Any,
) -> None:
    expert, start, end = (column[tile] for column in tiles)
    width, (outputs, inputs) = blocking.inputs // len(parts), stack.shape[1:]

    @pl.when(start < end)
    def _() -> None:
        row = start + iota(blocking.rows)
        output = output_block * blocking.outputs + iota(blocking.outputs)
        # Places past the end read the last one, and are not written.
        read_row, read_output = jnp.minimum(row, end - 1), jnp.minimum(output, outputs - 1)

        def read(ref: Ref, index: tuple[Any, ...], turn: jax.Array, count: int) -> jax.Array:
            """The turn's `count` columns, and zeros where the array has no more."""
            column = (turn * count + iota(count))[None, :]
            mask = column < ref.shape[-1] if ref.shape[-1] % count else None
            return triton.load(ref, (*index, column), mask)

        def planes(turn: jax.Array) -> list[jax.Array]:
            index = expert, read_output[:, None]
            if not isinstance(stack, Quantized):
                return [read(stack, index, turn, width)]
            codes = read(stack.codes, index, turn, width)
            if stack.format == "fp8":
                codes = triton.from_float8_bits(codes)
            if stack.groups == 1:
                return stack.replace(codes=codes).code_values()
            scales = read(stack.scales, index, turn, blocking.inputs * stack.groups // inputs)
            return stack.replace(codes=codes, scales=scales).planes()

        def add_turn(turn: jax.Array, total: jax.Array) -> jax.Array:
            # Only the left operand of a product can stay in registers, so the weight is that.
            for plane, part in zip(planes(turn), parts, strict=True):
                x = read(part, (read_row[:, None],), turn, width)
                total += triton.dot(plane.astype(x.dtype), x.T)
            return total

        turns = pl.cdiv(inputs, blocking.inputs)
        first, last = (lax.div((split + n) * turns, jnp.int32(blocking.splits)) for n in (0, 1))
        zeros = jnp.zeros((blocking.outputs, blocking.rows), jnp.float32)
        total = lax.fori_loop(first, last, add_turn, zeros)
        if isinstance(stack, Quantized) and stack.groups == 1:
            scales = read(stack.scales, (expert, read_output[:, None]), jnp.int32(0), 1)
            total *= stack.replace(scales=scales).scale_values()
        is_real = (row < end)[None, :] & (output < outputs)[:, None]
        triton.store(sums, (split, row[None, :], output[:, None]), is_real, total)
