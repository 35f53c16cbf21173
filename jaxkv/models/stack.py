"""Runs a decoder's blocks in turn, tracing and compiling like blocks once where that pays."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxkv import Cache, Step
from jaxkv.config import groups_of
from jaxkv.loops import fori_loop
from jaxkv.nnx.linear import Linear, OneOf

Block = Callable[..., tuple[Cache, jax.Array]]  # A pytree, called as (cache, step, layer, x).


def run_blocks(
    blocks: Sequence[Block], cache: Cache, step: Step, x: jax.Array
) -> tuple[Cache, jax.Array]:
    """Feeds `x` through every block, as the cache's layers 0, 1, ...

    XLA's CPU compiler is slow on unrolled blocks, so there they run in a loop at the same speed.
    An accelerator would lose time at each of the loop's branches.
    """
    shapes = {spec.page_shape for spec in groups_of(cache.config).specs}
    repeats = len(shapes) == 1 and 2 * _period(blocks) <= len(blocks)
    run = _looped if repeats and cache.placement.platform == "cpu" else _unrolled
    return run(list(blocks), cache, step, x)


def _unrolled(
    blocks: Sequence[Block], cache: Cache, step: Step, x: jax.Array, start: int = 0
) -> tuple[Cache, jax.Array]:
    # A traced layer number lets blocks share a trace, but would hide a mixed model's windows.
    run = _run_jitted if len(set(cache.config.layers)) == 1 else _run
    for layer in range(start, len(blocks)):
        cache, x = run(blocks[layer], cache, step, layer, x)
    return cache, x


def _run(block: Block, *arguments: Any) -> tuple[Cache, jax.Array]:
    return block(*arguments)


_run_jitted = jax.jit(_run)


def _looped(
    blocks: Sequence[Block], cache: Cache, step: Step, x: jax.Array
) -> tuple[Cache, jax.Array]:
    period = _period(blocks)
    repeats = len(blocks) // period

    def one_period(done: jax.Array, state: tuple[Cache, jax.Array]) -> tuple[Cache, jax.Array]:
        cache, x = state
        for offset in range(period):
            block = _select(done, blocks[offset : repeats * period : period])
            cache, x = block(cache, step, done * period + offset, x)
        return cache, x

    cache, x = fori_loop(repeats, one_period, (cache, x), max_steps=repeats)
    return _unrolled(blocks, cache, step, x, start=repeats * period)


def _select(index: jax.Array, blocks: Sequence[Block]) -> Block:
    """`blocks[index]` for a traced index. Vectors are gathered, and matrices stay in place."""

    def select(*parts: Any) -> Any:
        if isinstance(parts[0], Linear):
            return jax.tree.map(
                lambda *w: OneOf(index, w) if w[0].ndim == 2 else select(*w), *parts
            )
        return jnp.stack(parts)[index]

    return jax.tree.map(select, *blocks, is_leaf=lambda part: isinstance(part, Linear))


def _period(blocks: Sequence[Block]) -> int:
    """After how many blocks their structure repeats: 1 for Llama, 6 for Gemma 3."""
    kinds = [
        (treedef, [jax.typeof(leaf) for leaf in leaves])
        for leaves, treedef in map(jax.tree.flatten, blocks)
    ]
    return next(n for n in range(1, len(kinds) + 1) if kinds[n:] == kinds[:-n])
