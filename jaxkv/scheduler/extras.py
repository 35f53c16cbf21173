"""*Extras*: what a model returns beside its logits, kept for each token that those predict."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxkv._xla.loops import iota, locate, sum_i32
from jaxkv._xla.masked import NONE, gather_clipped, put_rows, take_rows
from jaxkv.cache.attachments import one_row
from jaxkv.placement import replicated
from jaxkv.scheduler.queue import Queue


class StepExtras(NamedTuple):
    """Those for every token that a step may give or score, row by row. Each is `[token_budget]`.

    Some follow a guess that will prove wrong. They lie past the end of their sample's output, and
    are overwritten when that grows.
    """

    id: Any  # Of the sample, or NONE for padding.
    place: Any  # In `Queue.outputs`.
    values: Any  # A pytree.


def list_extras(queue: Queue, extras: Any, places: jax.Array) -> StepExtras:
    """From a pytree of `[rows, num_logits, ...]`, in which the queue's rows have `places[B]`."""
    rows, num_logits = queue.rows, jax.tree.leaves(extras)[0].shape[1]
    own, end = take_rows(queue.table, rows.entry), rows.computed + rows.count + queue.guesses_fed
    counts = jnp.where(rows.count > 0, jnp.maximum(end + 1 - queue.num_tokens(rows.entry), 0), 0)
    index = iota(queue.sizes.token_budget)
    row, nth = locate(counts, index)
    column = num_logits - gather_clipped(counts, row) + nth
    return StepExtras(
        id=jnp.where(index < sum_i32(counts), gather_clipped(own.id, row), NONE),
        place=gather_clipped(own.output_start + own.generated, row) + nth,
        values=take_rows(jax.tree.map(replicated, extras), (gather_clipped(places, row), column)),
    )


def keep_extras(queue: Queue, step: StepExtras | None) -> Queue:
    if step is None or queue.extras is None:
        return queue
    return queue.replace(extras=put_rows(queue.extras, step.place, step.id != NONE, step.values))


def with_room_for(queue: Queue, one_token: Any) -> Queue:
    """The queue, able to keep extras like these for each of its new tokens."""
    if queue.extras is None:
        size = len(queue.outputs)
        extras = jax.tree.map(lambda x: jnp.zeros((size, *x.shape), x.dtype), one_token)
        return queue.replace(extras=extras)
    if (kept := of_one_token(queue.extras)) != one_token:
        raise ValueError(
            f"the queue keeps extras like {kept} for each token, but the model gives {one_token}. "
            "Use a new queue"
        )
    return queue


def of_one_token(extras: Any) -> Any:
    """The shapes of one item of a list of extras."""
    return jax.tree.map(one_row, extras)
