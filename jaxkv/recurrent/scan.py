"""Runs a cell that is written for one token along the rows of a padded or packed step."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxkv._xla.loops import fori_loop, iota, short_loop, sum_i32
from jaxkv._xla.masked import gather_clipped, put_rows, select_rows, take_rows
from jaxkv._xla.tuning import tuning_for
from jaxkv.layers import RecurrentState
from jaxkv.recurrent.cell import Cell
from jaxkv.recurrent.pool import StatePool
from jaxkv.recurrent.runs import Runs


def scan_tokens(
    cell: Cell,
    spec: RecurrentState,
    pool: StatePool,
    layer: jax.Array,
    runs: Runs,
    x: Any,
    stores: bool = True,
) -> tuple[StatePool, Any]:
    """The pool after each run, and each token's output, which is 0 outside the runs.

    Args:
      x: A pytree of `[N, ...]`: each token's input.
      stores: If false, the pool keeps the states from before the runs.
    """
    has_tokens = runs.counts > 0
    states = pool.read(spec, layer, runs.seqs, has_tokens)
    states, y = _scan(cell, runs, states, x, pool.placement.platform)
    return pool.write(spec, layer, runs.seqs, has_tokens, states) if stores else pool, y


def _scan(cell: Cell, runs: Runs, states: Any, x: Any, platform: str) -> tuple[Any, Any]:
    _, outputs = jax.eval_shape(jax.vmap(cell), states, take_rows(x, runs.offsets))
    y = jax.tree.map(lambda leaf: jnp.zeros((runs.tokens, *leaf.shape[1:]), leaf.dtype), outputs)

    def advance(nth: jax.Array, offsets: jax.Array, counts: jax.Array, carry: Any) -> Any:
        """Feeds some rows their `nth` token, if they have one."""
        (old, y), token, is_real = carry, offsets + nth, nth < counts
        new, outputs = jax.vmap(cell)(old, take_rows(x, token))
        return select_rows(is_real, new, old), put_rows(y, token, is_real, outputs)

    def run(first: int, offsets: jax.Array, counts: jax.Array, carry: Any) -> Any:
        """Feeds some rows side by side, from their `first` token to the end of the longest."""

        def body(done: jax.Array, carry: Any) -> Any:
            return advance(first + done, offsets, counts, carry)

        return short_loop(counts.max() - first, body, carry, runs.width - first, platform)

    rows = len(runs.counts)
    if runs.width == 1:
        return advance(jnp.int32(0), runs.offsets, runs.counts, (states, y))
    per_pass = tuning_for(platform).long_rows_per_pass
    if not runs.is_mixed or rows <= per_pass:
        return run(0, runs.offsets, runs.counts, (states, y))

    # A packed step is often many rows of one token beside a long one. All take their first token
    # together. The rest then go a few at a time, longest first, so that like lengths meet.
    carry = advance(jnp.int32(0), runs.offsets, runs.counts, (states, y))
    longest_first = jnp.argsort(-runs.counts).astype(jnp.int32)

    def run_some(done: jax.Array, carry: Any) -> Any:
        (states, y), place = carry, done * per_pass + iota(per_pass)
        row, is_real = gather_clipped(longest_first, place), place < rows
        offsets, counts = take_rows((runs.offsets, runs.counts), row)
        some, y = run(1, offsets, jnp.where(is_real, counts, 0), (take_rows(states, row), y))
        return put_rows(states, row, is_real, some), y

    rounds = -(-sum_i32(runs.counts > 1) // per_pass)
    return fori_loop(rounds, run_some, carry, max_steps=-(-rows // per_pass))
