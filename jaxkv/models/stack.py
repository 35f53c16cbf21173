"""Runs a decoder's blocks in turn, tracing and compiling like blocks once where that pays."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv import Cache, Step
from jaxkv._xla.loops import fori_loop
from jaxkv.models.parts.grouped import GroupedLinear
from jaxkv.nnx.linear import Linear
from jaxkv.nnx.mixer import TokenMixer
from jaxkv.products.weights import OneOf, is_quantized

AnyBlock = Callable[..., tuple[Any, jax.Array]]  # A pytree, called as (cache, step, layer, x).
Stream = tuple[Cache, jax.Array]
BlockNumber = int | jax.Array


def run_blocks(
    blocks: Sequence[AnyBlock],
    layers: Sequence[int],
    cache: Cache,
    step: Step,
    x: jax.Array,
    block_inputs: jax.Array | None,
) -> Stream:
    """Feeds `x` through every block, each on its layer of the cache.

    XLA's CPU compiler is slow on unrolled blocks, so there they run in loops at the same speed.
    An accelerator would lose time at each of the loops' branches.
    """
    # A mixer of the user's own does not tell `attend` which spec a traced layer has.
    can_trace = len(set(cache.config.layers)) == 1 or all(map(_knows_its_spec, blocks))

    def run(block: AnyBlock, index: BlockNumber, state: Stream, call: Any = _call) -> Stream:
        layer = layers[index] if isinstance(index, int) else jnp.array(layers, jnp.int32)[index]
        return call(block, state[0], step, layer, state[1], **own_input(block_inputs, index))

    kinds = group_like_blocks(blocks)
    if can_trace and cache.placement.tuning.branches_cheaply and len(kinds) < len(blocks):
        return _run_in_loops(list(blocks), kinds, run, (cache, x))
    state = cache, x
    for index, block in enumerate(blocks):
        state = run(block, index, state, call_jitted if can_trace else _call)
    return state


def own_input(block_inputs: jax.Array | None, index: BlockNumber) -> dict[str, Any]:
    """The keyword that hands a block its input, if the model has such inputs."""
    return {} if block_inputs is None else {"block_input": block_inputs[index]}


def _call(block: AnyBlock, *arguments: Any, **options: Any) -> tuple[Any, jax.Array]:
    return block(*arguments, **options)


call_jitted = jax.jit(_call)  # Like blocks share one trace.


def _run_in_loops(
    blocks: Sequence[AnyBlock],
    kinds: list[list[int]],
    run: Callable[[AnyBlock, BlockNumber, Stream], Stream],
    state: Stream,
) -> Stream:
    """Compiles each kind of block once, in whatever order the kinds come.

    A round has a loop for each kind, which runs as many blocks as come next. For the blocks
    A A B A B B the rounds are (2 A, 1 B) and (1 A, 2 B). A `switch` would copy the pools.
    """
    counts = _count_rounds(kinds)
    done_before = counts.cumsum(axis=0) - counts

    def run_member(members: list[int], first: BlockNumber, nth: jax.Array, state: Stream) -> Stream:
        if len(members) == 1:
            return run(blocks[members[0]], members[0], state)
        block = _select(first + nth, [blocks[index] for index in members])
        return run(block, jnp.array(members, jnp.int32)[first + nth], state)

    def run_round(nth: jax.Array, state: Stream) -> Stream:
        for members, count, first in zip(kinds, counts.T, done_before.T, strict=True):
            body = functools.partial(run_member, members, _entry(first, nth))
            state = fori_loop(_entry(count, nth), body, state, max_steps=int(count.max()))
        return state

    return fori_loop(len(counts), run_round, state, max_steps=len(counts))


def _count_rounds(kinds: list[list[int]]) -> np.ndarray:
    """`int32[rounds, kinds]`: how many blocks of each kind run in each round."""
    kind_of = {index: kind for kind, members in enumerate(kinds) for index in members}
    rounds: list[list[int]] = []
    for index in range(len(kind_of)):
        if index == 0 or kind_of[index] < kind_of[index - 1]:
            rounds.append([0] * len(kinds))
        rounds[-1][kind_of[index]] += 1
    return np.array(rounds, np.int32)


def _entry(column: np.ndarray, nth: jax.Array) -> BlockNumber:
    return int(column[0]) if (column == column[0]).all() else jnp.asarray(column)[nth]


def _select(index: jax.Array, blocks: Sequence[AnyBlock]) -> AnyBlock:
    """`blocks[index]` for a traced index. The projections' matrices stay in place."""

    def is_product(part: Any) -> bool:
        return isinstance(part, Linear | GroupedLinear)

    def select(*parts: Any) -> Any:
        if not is_product(parts[0]):
            return _select_array(index, parts)
        rank = parts[0].weight.ndim
        return jax.tree.map(
            lambda *w: OneOf(index, w) if w[0].ndim == rank else select(*w),
            *parts,
            is_leaf=is_quantized,
        )

    return jax.tree.map(select, *blocks, is_leaf=is_product)


def _select_array(index: jax.Array, arrays: Sequence[jax.Array]) -> jax.Array:
    if all(array is arrays[0] for array in arrays):
        return arrays[0]
    if arrays[0].ndim < 3:
        return jnp.stack(arrays)[index]
    # Stacking every block's several adapters at each step would take a third of its time.
    return jax.lax.switch(index, [lambda array=array: array for array in arrays])


def group_like_blocks(blocks: Sequence[AnyBlock]) -> list[list[int]]:
    """The blocks' indices, in one list for each structure: one for Llama, two for Gemma 3."""
    structures = [
        (treedef, [jax.typeof(leaf) for leaf in leaves])
        for leaves, treedef in map(jax.tree.flatten, blocks)
    ]
    kinds: dict[int, list[int]] = {}
    for index, structure in enumerate(structures):
        kinds.setdefault(structures.index(structure), []).append(index)
    return list(kinds.values())


def _knows_its_spec(block: AnyBlock) -> bool:
    return isinstance(getattr(block, "attention", None), TokenMixer)
