"""The calls on recurrent layers: `recur`, and `read_state` and `write_state` for one's own scan."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import jax
import jax.numpy as jnp

from jaxkv._xla.closures import as_pytree
from jaxkv._xla.masked import NONE, gather_clipped, select_rows
from jaxkv.batch import Batch
from jaxkv.blocks.gaps import has_written, stamp_layer
from jaxkv.blocks.state import BlockState
from jaxkv.cache.arguments import checked_layer
from jaxkv.cache.state import Cache, checked_cache, with_written
from jaxkv.cache.step import Step, allocation_of, open_batch
from jaxkv.config import recurrent_layers
from jaxkv.layers import RecurrentState
from jaxkv.placement import replicated
from jaxkv.recurrent import (
    Cell,
    SpanCell,
    StatePool,
    checked_cell,
    checked_state,
    scan_rows,
    scan_spans,
)
from jaxkv.status import Status

Result = TypeVar("Result")


def recur(
    cache: Cache, step: Step, layer: int | jax.Array, cell: Cell, x: Any
) -> tuple[Cache, Any]:
    """Runs a recurrent cell along each row of a step, from the state that its sequence has reached.

    A layer keeps one state for each sequence, so it can be run only once in a step.

    Args:
      layer: A `RecurrentState` layer. It may be traced if all of those are equal. If it then names
        none of them, the call writes nothing and gives NaN.
      cell: `cell(state, x_t) -> (state, y_t)`, written for one token of one sequence. It may close
        over weights. A new sequence's state is zeros. After each token, the state is rounded to the
        dtypes of the layer's spec.
      x: A pytree of `step.tokens.shape + features`.

    Returns:
      The cache, and y: a pytree of `step.tokens.shape + features`. Padding gives 0. In arrays of
      floats, the tokens of a refused row give NaN.
    """
    pool, layer, spec = _recurrent_layer(cache, layer)
    cell, x = checked_cell(cell, spec), _flat_tokens(step, x)
    x_t = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), x)
    cell = as_pytree(cell, spec.state, x_t)
    pool, written, y = _recur(spec, pool, cache.block_state, step, layer, cell, x)
    return with_written(cache, written, states=pool), y


def recur_in_spans(
    cache: Cache, step: Step, layer: int | jax.Array, cell: SpanCell, x: Any
) -> tuple[Cache, Any]:
    """`recur` for the package's own cells, which are pytrees and take many tokens at once."""
    pool, layer, spec = _recurrent_layer(cache, layer)
    x = _flat_tokens(step, x)
    pool, written, y = _recur_in_spans(spec, pool, cache.block_state, step, layer, cell, x)
    return with_written(cache, written, states=pool), y


def read_state(cache: Cache, step: Step, layer: int | jax.Array) -> Any:
    """Each row's state before the step: the pytree of the layer's spec, with a leading axis of B.

    Read it before `write_state`, which replaces it. A new sequence and a padding row give zeros.
    In arrays of floats, NaN stands for a refused row and for a state that was already replaced.
    """
    pool, layer, spec = _recurrent_layer(cache, layer)
    allocation_of(step)  # Raises unless it is a Step.
    return _read_state(spec, pool, cache.block_state, step, layer)[0]


def write_state(cache: Cache, step: Step, layer: int | jax.Array, state: Any) -> Cache:
    """Stores each row's state after its `step.counts` tokens. Rows that have none are skipped.

    Args:
      state: As `read_state` gives it. It is rounded to the dtypes of the layer's spec.
    """
    pool, layer, spec = _recurrent_layer(cache, layer)
    state = checked_state("state", state, spec, rows=len(allocation_of(step).status))
    pool, written = _write_state(spec, pool, cache.block_state, step, layer, state)
    return with_written(cache, written, states=pool)


def _jit_without_gradient(function: Callable[..., Result]) -> Callable[..., Result]:
    """Jits a function of a static spec, and makes differentiating it raise a helpful error."""

    def refuse(*_: Any) -> NoReturn:
        raise TypeError(
            "recur and write_state cannot be differentiated: the cache holds values, not their "
            "gradients. Train with jaxkv.nnx.recurrence, which runs the same cell without a cache"
        )

    guarded = jax.custom_jvp(jax.jit(function, static_argnums=0), nondiff_argnums=(0,))
    guarded.defjvp(refuse)
    return guarded


@_jit_without_gradient
def _recur(
    spec: RecurrentState,
    pool: StatePool,
    state: BlockState,
    step: Step,
    layer: Any,
    cell: Cell,
    x: Any,
) -> tuple[StatePool, jax.Array, Any]:
    batch, refused = open_batch(state, step)
    before, is_lost = _read_state(spec, pool, state, step, layer)
    after, y = scan_rows(cell, batch, before, x, pool.placement.platform)
    y = _outputs(step, batch, y, refused, is_lost)
    return *_store(spec, pool, state, batch, layer, after, ~is_lost), y


@_jit_without_gradient
def _recur_in_spans(
    spec: RecurrentState,
    pool: StatePool,
    state: BlockState,
    step: Step,
    layer: Any,
    cell: SpanCell,
    x: Any,
) -> tuple[StatePool, jax.Array, Any]:
    batch, refused = open_batch(state, step)
    is_lost = _lost_rows(spec, pool, state, step, layer)
    counts = jnp.where(is_lost, 0, batch.counts)
    pool, y = scan_spans(cell, spec, pool, layer, batch.replace(counts=counts), x)
    written = stamp_layer(state, layer, batch.seqs, counts > 0)
    return pool, written, _outputs(step, batch, y, refused, is_lost)


def _outputs(step: Step, batch: Batch, y: Any, refused: jax.Array, is_lost: jax.Array) -> Any:
    """`y[N, ...]` in the step's shape, with NaN for `refused[N]` and the rows of `is_lost[B]`."""
    failed = refused | (batch.mask & gather_clipped(is_lost, batch.rows))
    y = select_rows(failed, _nan_like(y), y)
    return jax.tree.map(lambda leaf: leaf.reshape(*step.tokens.shape, *leaf.shape[1:]), y)


@functools.partial(jax.jit, static_argnums=0)
def _read_state(
    spec: RecurrentState, pool: StatePool, state: BlockState, step: Step, layer: Any
) -> tuple[Any, jax.Array]:
    """The states before the step, and `bool[B]`: the rows that got NaN in place of theirs."""
    is_lost = _lost_rows(spec, pool, state, step, layer)
    states = pool.read(spec, layer, allocation_of(step).batch.seqs, mask=step.seqs != NONE)
    return select_rows(is_lost, _nan_like(states), states), is_lost


def _lost_rows(
    spec: RecurrentState, pool: StatePool, state: BlockState, step: Step, layer: Any
) -> jax.Array:
    """`bool[B]`: the rows whose state before the step is not to be had.

    Either the row was refused or is no longer open, or this step has already overwritten the
    state, or a traced `layer` is not a recurrent one.
    """
    allocation = allocation_of(step)
    batch, is_padding = allocation.batch, step.seqs == NONE
    is_replaced = (batch.counts > 0) & has_written(state, layer, batch.seqs)
    is_accepted = (allocation.status == int(Status.OK)) & allocation.is_current(state)
    return ~is_padding & (is_replaced | ~is_accepted | ~pool.has(spec, layer))


@_jit_without_gradient
def _write_state(
    spec: RecurrentState, pool: StatePool, state: BlockState, step: Step, layer: Any, states: Any
) -> tuple[StatePool, jax.Array]:
    batch, _ = open_batch(state, step)
    return _store(spec, pool, state, batch, layer, states, pool.has(spec, layer))


def _store(
    spec: RecurrentState,
    pool: StatePool,
    state: BlockState,
    batch: Batch,
    layer: Any,
    states: Any,
    mask: jax.Array,
) -> tuple[StatePool, jax.Array]:
    """The pool with `states` in the open rows under the mask, and the new `state.written`."""
    mask = mask & (batch.counts > 0)
    written = stamp_layer(state, layer, batch.seqs, mask)
    return pool.write(spec, layer, batch.seqs, mask, states), written


def _nan_like(tree: Any) -> Any:
    """NaN in each array of floats, and 0 in the others."""
    return jax.tree.map(
        lambda x: jnp.full_like(x, jnp.nan if jnp.issubdtype(x.dtype, jnp.inexact) else 0), tree
    )


def _recurrent_layer(cache: Cache, layer: Any) -> tuple[StatePool, Any, RecurrentState]:
    """The pool, the checked layer, and its spec."""
    config = checked_cache(cache).config
    layer, specs = checked_layer(config, layer), recurrent_layers(config)
    if cache.states is None or (isinstance(layer, int) and layer not in specs):
        which = f"layer {layer} is not" if isinstance(layer, int) else "no layer is"
        raise ValueError(f"{which} a RecurrentState: use attend on an attention layer")
    if isinstance(layer, int):
        return cache.states, jnp.int32(layer), specs[layer]
    first, *others = dict.fromkeys(specs.values())
    if others:
        raise ValueError(
            f"layer may be traced only if all recurrent layers are equal, got {first} and "
            f"{others[0]}. Pass a Python int"
        )
    return cache.states, layer, first


def _flat_tokens(step: Step, x: Any) -> Any:
    """`x` as a pytree of `[N, ...]`."""
    allocation_of(step)  # Raises unless it is a Step.

    def flat(path: jax.tree_util.KeyPath, leaf: Any) -> jax.Array:
        array, lead = replicated(jnp.asarray(leaf)), step.tokens.shape
        if array.shape[: len(lead)] != lead:
            raise ValueError(
                f"x{jax.tree_util.keystr(path)} must start with the tokens' shape {lead}, "
                f"got {array.shape}"
            )
        return jax.lax.collapse(array, 0, len(lead))

    return jax.tree.map_with_path(flat, x)
