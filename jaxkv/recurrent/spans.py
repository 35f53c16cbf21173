"""Runs a cell that takes many tokens at once along the rows of a padded or packed step."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxkv._xla.loops import fori_loop, in_passes, iota, sum_i32
from jaxkv._xla.masked import gather_clipped, put_rows, select_rows, take_rows
from jaxkv._xla.tuning import tuning_for
from jaxkv.layers import RecurrentState
from jaxkv.recurrent.pool import StatePool
from jaxkv.recurrent.runs import Runs

# `cell(state, x, count) -> (state, y)` for a span of one sequence, where x and y are pytrees of
# `[T, ...]`. The new state is that after the first `count` tokens. The rest of x is zeros.
SpanCell = Callable[[Any, Any, jax.Array], tuple[Any, Any]]


def scan_spans(
    cell: SpanCell,
    spec: RecurrentState,
    pool: StatePool,
    layer: jax.Array,
    runs: Runs,
    x: Any,
    stores: bool = True,
) -> tuple[StatePool, Any]:
    """`scan_tokens` for a cell of spans, which is a callable pytree."""
    outputs = jax.eval_shape(lambda x: cell(spec.zeros(), take_rows(x, iota(1)), iota(1)[0])[1], x)
    y = jax.tree.map(lambda a: jnp.zeros((runs.tokens, *a.shape[1:]), a.dtype), outputs)
    if pool.placement.tuning.caches_one_state:
        # Left to itself, the compiler would split the pool as the model's heads are, and copy it.
        run = pool.placement.on_each_shard(
            functools.partial(_run_row_by_row, spec, stores), (None,) * 6, None
        )
        return run(cell, pool, layer, runs, x, y)
    has_tokens = runs.counts > 0
    states = pool.read(spec, layer, runs.seqs, has_tokens)
    states, y = _run_side_by_side(cell, runs, x, (states, y), pool.placement.platform)
    return pool.write(spec, layer, runs.seqs, has_tokens, states) if stores else pool, y


def _run_row_by_row(
    spec: RecurrentState,
    stores: bool,
    cell: SpanCell,
    pool: StatePool,
    layer: jax.Array,
    runs: Runs,
    x: Any,
    y: Any,
) -> tuple[StatePool, Any]:
    """Runs one row after another, each from the pool and back into it.

    A CPU pays in full for padding, and its cache holds the state of about one row.
    """

    def run(chosen: jax.Array, span: int, carry: Any) -> Any:
        chosen_first = jnp.argsort(~chosen).astype(jnp.int32)

        def one_row(done: jax.Array, carry: Any) -> Any:
            (pool, y), row = carry, gather_clipped(chosen_first, done)
            seq, offset, count = take_rows((runs.seqs, runs.offsets, runs.counts), row)

            def one_span(nth: jax.Array, carry: Any) -> Any:
                (state, y), computed = carry, nth * span
                state, outputs, tokens, is_real = _feed(
                    cell, x, span, state, offset + computed, count - computed
                )
                return state, put_rows(y, tokens, is_real, outputs)

            start, most = (pool.read_row(spec, layer, seq), y), -(-runs.width // span)
            state, y = fori_loop(-(-count // span), one_span, start, max_steps=most)
            return pool.write_row(spec, layer, seq, state) if stores else pool, y

        return fori_loop(sum_i32(chosen), one_row, carry, max_steps=len(chosen))

    carry, span = (pool, y), min(runs.width, pool.placement.tuning.span_tokens)
    if runs.is_mixed:
        return run(runs.counts > 1, span, run(runs.counts == 1, 1, carry))
    return run(runs.counts > 0, span, carry)


def _run_side_by_side(cell: SpanCell, runs: Runs, x: Any, carry: Any, platform: str) -> Any:
    """Runs many rows at once, as an accelerator pays for each pass and little for padding."""

    def advance(span: int, offsets: jax.Array, counts: jax.Array, carry: Any) -> Any:
        old, y = carry
        feed = jax.vmap(functools.partial(_feed, cell, x, span))
        new, outputs, tokens, is_real = feed(old, offsets, counts)
        return select_rows(counts > 0, new, old), put_rows(y, tokens, is_real, outputs)

    if not runs.is_mixed:
        return advance(runs.width, runs.offsets, runs.counts, carry)

    # Rows of one token go together. Each later pass feeds a span to the few rows that have the
    # most tokens left. No other order takes fewer passes.
    is_single = runs.counts == 1
    carry = advance(1, runs.offsets, is_single.astype(jnp.int32), carry)
    span = min(runs.width, tuning_for(platform).span_tokens)
    per_pass = min(len(runs.counts), tuning_for(platform).long_rows_per_pass)

    def one_pass(_start: jax.Array, _size: int, carry: Any) -> Any:
        left, (states, y) = carry
        counts, rows = jax.lax.top_k(left, per_pass)
        offsets = gather_clipped(runs.offsets + runs.counts, rows) - counts
        some, y = advance(span, offsets, counts, (take_rows(states, rows), y))
        left = put_rows(left, rows, True, jnp.maximum(counts - span, 0))
        return left, (put_rows(states, rows, counts > 0, some), y)

    left = jnp.where(is_single, 0, runs.counts)
    spans = -(-left // span)
    passes = jnp.maximum(spans.max(), -(-sum_i32(spans) // per_pass))
    most_spans = runs.tokens // span + min(len(runs.counts), runs.tokens // 2)
    most = max(-(-runs.width // span), -(-most_spans // per_pass))
    return in_passes(passes, one_pass, (left, carry), sizes=[1], most=most, platform=platform)[1]


def _feed(
    cell: SpanCell, x: Any, span: int, state: Any, offset: jax.Array, left: jax.Array
) -> tuple[Any, Any, jax.Array, jax.Array]:
    """Runs the cell on `span` tokens from `offset`, of which the first `left` are the row's.

    Returns the state, the outputs, the tokens' indices, and a mask of those that are the row's.
    """
    tokens, is_real = offset + iota(span), iota(span) < left
    inputs = take_rows(x, tokens)
    inputs = select_rows(is_real, inputs, jax.tree.map(jnp.zeros_like, inputs))
    return *cell(state, inputs, jnp.minimum(left, span)), tokens, is_real
