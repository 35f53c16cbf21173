"""The calls on recurrent layers: `recur`, and `read_state` and `write_state` for one's own scan."""

from collections.abc import Callable
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
from flax import struct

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
    call = _RecurrentCall.of(cache, step, layer)
    cell, x = checked_cell(cell, call.spec), _flatten_tokens(step, x)
    x_t = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), x)
    pool, written, y = _recur(call, as_pytree(cell, call.spec.state, x_t), x)
    return with_written(cache, written, states=pool), y


def recur_in_spans(
    cache: Cache, step: Step, layer: int | jax.Array, cell: SpanCell, x: Any
) -> tuple[Cache, Any]:
    """`recur` for the package's own cells, which are pytrees and take many tokens at once."""
    call = _RecurrentCall.of(cache, step, layer)
    pool, written, y = _recur_in_spans(call, cell, _flatten_tokens(step, x))
    return with_written(cache, written, states=pool), y


def read_state(cache: Cache, step: Step, layer: int | jax.Array) -> Any:
    """Each row's state before the step: the pytree of the layer's spec, with a leading axis of B.

    Read it before `write_state`, which replaces it. A new sequence and a padding row give zeros.
    In arrays of floats, NaN stands for a refused row and for a state that was already replaced.
    """
    return _read_state(_RecurrentCall.of(cache, step, layer))[0]


def write_state(cache: Cache, step: Step, layer: int | jax.Array, state: Any) -> Cache:
    """Stores each row's state after its `step.counts` tokens. Rows that have none are skipped.

    Args:
      state: As `read_state` gives it. It is rounded to the dtypes of the layer's spec.
    """
    call = _RecurrentCall.of(cache, step, layer)
    pool, written = _write_state(call, checked_state("state", state, call.spec, len(step.status)))
    return with_written(cache, written, states=pool)


class _RecurrentCall(struct.PyTreeNode):
    """One recurrent layer of a cache, in one step."""

    pool: StatePool
    state: BlockState
    step: Step
    layer: jax.Array
    spec: RecurrentState = struct.field(pytree_node=False)

    @classmethod
    def of(cls, cache: Cache, step: Step, layer: Any) -> Self:
        config = checked_cache(cache).config
        layer, specs = checked_layer(config, layer), recurrent_layers(config)
        if cache.states is None or (isinstance(layer, int) and layer not in specs):
            which = f"layer {layer} is not" if isinstance(layer, int) else "no layer is"
            raise ValueError(f"{which} a RecurrentState: use attend on an attention layer")
        spec, *others = [specs[layer]] if isinstance(layer, int) else dict.fromkeys(specs.values())
        if others:
            raise ValueError(
                f"layer may be traced only if all recurrent layers are equal, got {spec} and "
                f"{others[0]}. Pass a Python int"
            )
        allocation_of(step)  # Raises unless it is a Step.
        layer = jnp.int32(layer) if isinstance(layer, int) else layer
        return cls(cache.states, cache.block_state, step, layer, spec)

    def find_lost_rows(self) -> jax.Array:
        """`bool[B]`: the rows whose state before the step is not to be had.

        Either the row was refused or is no longer open, or this step has already overwritten the
        state, or a traced `layer` is not a recurrent one.
        """
        allocation = allocation_of(self.step)
        batch, is_padding = allocation.batch, self.step.seqs == NONE
        is_replaced = (batch.counts > 0) & has_written(self.state, self.layer, batch.seqs)
        is_accepted = (allocation.status == int(Status.OK)) & allocation.is_current(self.state)
        return ~is_padding & (is_replaced | ~is_accepted | ~self.pool.has(self.spec, self.layer))

    def store(self, batch: Batch, states: Any, mask: jax.Array) -> tuple[StatePool, jax.Array]:
        """The pool with `states` in the open rows under the mask, and the new `state.written`."""
        mask = mask & (batch.counts > 0)
        written = stamp_layer(self.state, self.layer, batch.seqs, mask)
        return self.pool.write(self.spec, self.layer, batch.seqs, mask, states), written


def _jit_without_gradient(function: Callable[..., Any]) -> Callable[..., Any]:
    """Jits a function, and makes differentiating it raise a helpful error."""

    def refuse(*_: Any) -> NoReturn:
        raise TypeError(
            "recur and write_state cannot be differentiated: the cache holds values, not their "
            "gradients. Train with jaxkv.nnx.recurrence, which runs the same cell without a cache"
        )

    guarded = jax.custom_jvp(jax.jit(function))
    guarded.defjvp(refuse)
    return guarded


@_jit_without_gradient
def _recur(call: _RecurrentCall, cell: Cell, x: Any) -> tuple[StatePool, jax.Array, Any]:
    batch, refused = open_batch(call.state, call.step)
    before, is_lost = _read_state(call)
    after, y = scan_rows(cell, batch, before, x, call.pool.placement.platform)
    y = _shape_outputs(call.step, batch, y, refused, is_lost)
    return *call.store(batch, after, ~is_lost), y


@_jit_without_gradient
def _recur_in_spans(
    call: _RecurrentCall, cell: SpanCell, x: Any
) -> tuple[StatePool, jax.Array, Any]:
    batch, refused = open_batch(call.state, call.step)
    is_lost = call.find_lost_rows()
    counts = jnp.where(is_lost, 0, batch.counts)
    pool, y = scan_spans(cell, call.spec, call.pool, call.layer, batch.replace(counts=counts), x)
    written = stamp_layer(call.state, call.layer, batch.seqs, counts > 0)
    return pool, written, _shape_outputs(call.step, batch, y, refused, is_lost)


@jax.jit
def _read_state(call: _RecurrentCall) -> tuple[Any, jax.Array]:
    """The states before the step, and `bool[B]`: the rows that got NaN in place of theirs."""
    is_lost, seqs = call.find_lost_rows(), allocation_of(call.step).batch.seqs
    states = call.pool.read(call.spec, call.layer, seqs, mask=call.step.seqs != NONE)
    return select_rows(is_lost, _nan_like(states), states), is_lost


@_jit_without_gradient
def _write_state(call: _RecurrentCall, states: Any) -> tuple[StatePool, jax.Array]:
    batch, _ = open_batch(call.state, call.step)
    return call.store(batch, states, call.pool.has(call.spec, call.layer))


def _shape_outputs(step: Step, batch: Batch, y: Any, refused: jax.Array, is_lost: jax.Array) -> Any:
    """`y[N, ...]` in the step's shape, with NaN for `refused[N]` and the rows of `is_lost[B]`."""
    failed = refused | (batch.mask & gather_clipped(is_lost, batch.rows))
    y = select_rows(failed, _nan_like(y), y)
    return jax.tree.map(lambda leaf: leaf.reshape(*step.tokens.shape, *leaf.shape[1:]), y)


def _nan_like(tree: Any) -> Any:
    """NaN in each array of floats, and 0 in the others."""
    return jax.tree.map(
        lambda x: jnp.full_like(x, jnp.nan if jnp.issubdtype(x.dtype, jnp.inexact) else 0), tree
    )


def _flatten_tokens(step: Step, x: Any) -> Any:
    """`x` as a pytree of `[N, ...]`."""

    def flatten(path: jax.tree_util.KeyPath, leaf: Any) -> jax.Array:
        array, lead = replicated(jnp.asarray(leaf)), step.tokens.shape
        if array.shape[: len(lead)] != lead:
            raise ValueError(
                f"x{jax.tree_util.keystr(path)} must start with the tokens' shape {lead}, "
                f"got {array.shape}"
            )
        return jax.lax.collapse(array, 0, len(lead))

    return jax.tree.map_with_path(flatten, x)
