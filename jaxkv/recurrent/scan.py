"""Runs a cell that is written for one token along the rows of a padded or packed step."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxkv._xla.loops import fori_loop, iota, sum_i32
from jaxkv._xla.masked import gather_clipped, put_rows, select_rows, take_rows
from jaxkv._xla.tuning import tuning_for
from jaxkv.batch import Batch
from jaxkv.recurrent.cell import Cell


def scan_rows(cell: Cell, batch: Batch, states: Any, x: Any, platform: str) -> tuple[Any, Any]:
    """The states after each row's tokens, and each token's output, which is 0 for padding.

    Args:
      states: A pytree of `[B, ...]`: those before the step.
      x: A pytree of `[N, ...]`: each token's input.
    """
    _, outputs = jax.eval_shape(jax.vmap(cell), states, take_rows(x, batch.offsets))
    y = jax.tree.map(
        lambda leaf: jnp.zeros((len(batch.rows), *leaf.shape[1:]), leaf.dtype), outputs
    )

    def advance(nth: jax.Array, offsets: jax.Array, counts: jax.Array, carry: Any) -> Any:
        """Feeds some rows their `nth` token, if they have one."""
        (old, y), token, is_real = carry, offsets + nth, nth < counts
        new, outputs = jax.vmap(cell)(old, take_rows(x, token))
        return select_rows(is_real, new, old), put_rows(y, token, is_real, outputs)

    def run(first: int, offsets: jax.Array, counts: jax.Array, carry: Any) -> Any:
        """Feeds some rows side by side, from their `first` token to the end of the longest."""

        def body(done: jax.Array, carry: Any) -> Any:
            return advance(first + done, offsets, counts, carry)

        return fori_loop(counts.max() - first, body, carry, max_steps=batch.width)

    rows = len(batch.counts)
    if batch.width == 1:
        return advance(jnp.int32(0), batch.offsets, batch.counts, (states, y))
    per_pass = tuning_for(platform).long_rows_per_pass
    if not batch.packed or rows <= per_pass:
        return run(0, batch.offsets, batch.counts, (states, y))

    # A packed step is often many rows of one token beside a long one. All take their first token
    # together. The rest then go a few at a time, longest first, so that like lengths meet.
    carry = advance(jnp.int32(0), batch.offsets, batch.counts, (states, y))
    longest_first = jnp.argsort(-batch.counts).astype(jnp.int32)

    def run_some(done: jax.Array, carry: Any) -> Any:
        (states, y), place = carry, done * per_pass + iota(per_pass)
        row, is_real = gather_clipped(longest_first, place), place < rows
        offsets, counts = take_rows((batch.offsets, batch.counts), row)
        some, y = run(1, offsets, jnp.where(is_real, counts, 0), (take_rows(states, row), y))
        return put_rows(states, row, is_real, some), y

    rounds = -(-sum_i32(batch.counts > 1) // per_pass)
    return fori_loop(rounds, run_some, carry, max_steps=-(-rows // per_pass))
