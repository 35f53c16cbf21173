"""The calls on recurrent layers: `recur`, and `read_state` and `write_state` for one's own scan."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct

from jaxkv._xla.closures import as_closure, as_pytree
from jaxkv._xla.masked import NONE, after_reading, first_bit, gather_clipped, select_rows
from jaxkv.batch import Batch
from jaxkv.blocks.gaps import has_written, stamp_layer
from jaxkv.blocks.state import BlockState
from jaxkv.cache.arguments import checked_layer, jit_without_gradient
from jaxkv.cache.state import Cache, checked_cache, with_written
from jaxkv.cache.step import Step, allocation_of, open_batch, tentative_of
from jaxkv.cache.taping import with_track
from jaxkv.config import recurrent_layers
from jaxkv.layers import RecurrentState
from jaxkv.placement import replicated
from jaxkv.recurrent import (
    Cell,
    Runs,
    Scan,
    SpanCell,
    StatePool,
    Tape,
    Track,
    checked_cell,
    checked_state,
    scan_spans,
    scan_tokens,
)
from jaxkv.status import Status


def recur(
    cache: Cache, step: Step, layer: int | jax.Array, cell: Cell, x: Any
) -> tuple[Cache, Any]:
    """Runs a recurrent cell along each row of a step, from the state that its sequence has reached.

    A layer keeps one state for each sequence, so a second call in one step gives NaN. In a step
    with tentative tokens, `commit` runs the cell again on the accepted ones. Until then the cache
    holds a copy of all that the cell closes over, so keep large products outside it.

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
    # A cell on tape is called again by `commit`, after any loop that it was made in has ended.
    convert = as_closure if tentative_of(step) else as_pytree
    return _run(cache, layer, call, convert(cell, call.spec.state, x_t), x)


def recur_in_spans(
    cache: Cache, step: Step, layer: int | jax.Array, cell: SpanCell, x: Any
) -> tuple[Cache, Any]:
    """`recur` for the package's own cells, which are pytrees and take many tokens at once."""
    call = _RecurrentCall.of(cache, step, layer).replace(scan=scan_spans)
    return _run(cache, layer, call, cell, _flatten_tokens(step, x))


def read_state(cache: Cache, step: Step, layer: int | jax.Array) -> Any:
    """Each row's state before the step: the pytree of the layer's spec, with a leading axis of B.

    Read it before `write_state`, which replaces it. A new sequence and a padding row give zeros.
    In arrays of floats, NaN stands for a refused row and for a state that was already replaced.
    """
    return _read_state(_RecurrentCall.of(cache, step, layer))


def write_state(cache: Cache, step: Step, layer: int | jax.Array, state: Any) -> Cache:
    """Stores each row's state after its `step.counts` tokens. Rows that have none are skipped.

    Args:
      state: As `read_state` gives it. It is rounded to the dtypes of the layer's spec.
    """
    call = _RecurrentCall.of(cache, step, layer)
    if tentative_of(step):
        raise TypeError(
            "write_state cannot serve a step with tentative tokens, as in speculation: its state "
            "could not be cut back to those that are accepted. Use recur"
        )
    pool, written = _write_state(call, checked_state("state", state, call.spec, len(step.status)))
    return with_written(cache, written, states=pool)


class _RecurrentCall(struct.PyTreeNode):
    """One recurrent layer of a cache, in one step."""

    pool: StatePool
    state: BlockState
    step: Step
    layer: jax.Array
    spec: RecurrentState = struct.field(pytree_node=False)
    scan: Scan = struct.field(pytree_node=False, default=scan_tokens)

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


def _run(cache: Cache, layer: Any, call: _RecurrentCall, cell: Any, x: Any) -> tuple[Cache, Any]:
    pool, written, y, track = _recur(call, cell, x)
    cache = with_written(cache, written, states=pool)
    if track is not None:
        is_traced = isinstance(layer, jax.core.Tracer)
        layers = (*recurrent_layers(cache.config), NONE) if is_traced else (int(layer),)
        outline = Tape.outline(track, layers, call.spec, call.scan)
        cache = with_track(cache, outline, call.layer, track)
    return cache, y


@jit_without_gradient("recur", "recurrence")
def _recur(call: _RecurrentCall, cell: Any, x: Any) -> tuple[StatePool, jax.Array, Any, Any]:
    """The pool, the new `state.written`, the outputs, and a `Track` of any tentative tokens."""
    batch, refused = open_batch(call.state, call.step)
    is_lost, tentative = call.find_lost_rows(), tentative_of(call.step)
    # Unless a layer's read waits for its input, XLA makes room for the states of all at once.
    is_run = after_reading(first_bit(x), ~is_lost)
    runs = Runs.of(batch).replace(counts=jnp.where(is_run, batch.counts, 0))
    written = stamp_layer(call.state, call.layer, runs.seqs, runs.counts > 0)

    def scan(pool: StatePool, runs: Runs, stores: bool = True) -> tuple[StatePool, Any]:
        return call.scan(cell, call.spec, pool, call.layer, runs, x, stores)

    pool, y, track = call.pool, None, None
    firm, unsure = runs.split(tentative) if tentative else (runs, None)
    if tentative < runs.width:
        pool, y = scan(pool, firm)
    if unsure is not None:
        starts, stamps = batch.starts + firm.counts, allocation_of(call.step).stamp[:, 0]
        pool, later = scan(pool, unsure, stores=False)
        is_firm = batch.positions < gather_clipped(starts, batch.rows)
        y = select_rows(is_firm, y, later) if tentative < runs.width else later
        track = Track.of(cell, x, unsure, starts, stamps)
    return pool, written, _shape_outputs(call.step, batch, y, refused, is_lost), track


@jax.jit
def _read_state(call: _RecurrentCall) -> Any:
    is_lost, seqs = call.find_lost_rows(), allocation_of(call.step).batch.seqs
    states = call.pool.read(call.spec, call.layer, seqs, mask=call.step.seqs != NONE)
    return select_rows(is_lost, _nan_like(states), states)


@jit_without_gradient("write_state", "recurrence")
def _write_state(call: _RecurrentCall, states: Any) -> tuple[StatePool, jax.Array]:
    batch, _ = open_batch(call.state, call.step)
    mask = call.pool.has(call.spec, call.layer) & (batch.counts > 0)
    written = stamp_layer(call.state, call.layer, batch.seqs, mask)
    return call.pool.write(call.spec, call.layer, batch.seqs, mask, states), written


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
