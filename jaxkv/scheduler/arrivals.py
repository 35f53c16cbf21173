"""Putting new samples into a queue, and making room for them."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxkv._xla.loops import fori_loop, iota, running_total, sum_i32
from jaxkv._xla.masked import NONE, gather_clipped, put_rows, take_rows
from jaxkv.scheduler.queue import Action, Queue
from jaxkv.scheduler.table import FREE, NEVER, Table
from jaxkv.scheduler.vectors import follow_prompts, index_by_place

_TOKENS_PER_PASS = 1024


def accept(queue: Queue, new: Table, n: int, vectors: jax.Array | None) -> jax.Array:
    """Which new entries there is room for. Padding needs none, and is never accepted.

    Each `n` in a row are one request, and are taken or refused together. After the first request
    that is refused, all others are too. `vectors[R]` is the running total of the requests' own.
    """
    is_real = new.status != FREE
    count = running_total(is_real)
    too_many = (count > len(queue.table) - queue.size) | (count >= NEVER - queue.next_id)
    too_long = running_total(_own_prompts(new)) > len(queue.prompts) - queue.prompts_end
    too_long |= running_total(new.request.limit) > len(queue.outputs) - queue.outputs_end
    refused = (too_many | too_long).reshape(-1, n).any(axis=1)
    if vectors is not None and queue.vectors is not None:
        refused |= vectors > len(queue.vectors) - queue.vectors.count
    return is_real & jnp.repeat(running_total(refused) == 0, n)


def append(queue: Queue, new: Table, tokens: jax.Array, mask: jax.Array) -> tuple[Queue, jax.Array]:
    """Adds the entries under `mask`, which must have room, and copies their prompts from `tokens`.

    Returns the queue, and each new entry's id, or NONE where it was not added.
    """
    nth = running_total(mask) - 1
    ids = jnp.where(mask, queue.next_id + nth, NONE)
    sizes, limits = (jnp.where(mask, size, 0) for size in (_own_prompts(new), new.request.limit))
    placed = _lay_out(new, sizes, limits, queue.prompts_end, queue.outputs_end).replace(id=ids)
    return queue.then(Action.DECIDE).replace(
        table=put_rows(queue.table, queue.size + nth, mask, placed),
        prompts=_copy(queue.prompts, placed.request.start, tokens, new.request.start, sizes),
        size=queue.size + sum_i32(mask),
        next_id=queue.next_id + sum_i32(mask),
        prompts_end=queue.prompts_end + sum_i32(sizes),
        outputs_end=queue.outputs_end + sum_i32(limits),
    ), ids


def is_unsorted(queue: Queue) -> jax.Array:
    """Whether an entry has come that outranks one before it."""
    priority = queue.table.request.priority
    return ((priority[1:] < priority[:-1]) & (iota(len(priority))[1:] < queue.size)).any()


def sort_entries(queue: Queue) -> Queue:
    """Ranks the entries by priority and then by arrival, and closes the gaps of removed ones."""
    queue = queue.rewind(True, entry=0).then(Action.DECIDE)
    table, rows = queue.table, queue.rows
    order = jnp.lexsort((table.request.priority, table.status == FREE)).astype(jnp.int32)
    new_places = jnp.zeros_like(order).at[order].set(iota(len(order)))
    table = take_rows(table, order)
    is_kept = table.status != FREE
    table = table.replace(id=jnp.where(is_kept, table.id, NEVER)).with_request(
        length=jnp.where(is_kept, table.request.length, 0),
        limit=jnp.where(is_kept, table.request.limit, 0),
    )
    return queue.replace(
        table=table,
        by_id=jnp.argsort(table.id, stable=True).astype(jnp.int32),
        rows=rows.update(rows.running, entry=gather_clipped(new_places, rows.entry)),
        size=sum_i32(is_kept),
    )


def compact(queue: Queue) -> Queue:
    """`sort_entries`, which also closes the gaps that removed entries left in the tokens."""
    queue = sort_entries(queue)
    old, sizes = queue.table, _own_prompts(queue.table)
    new = _lay_out(old, sizes, old.request.limit, 0, 0)

    def move(source: Any, start: jax.Array, to: jax.Array, sizes: jax.Array) -> Any:
        return _copy(jax.tree.map(jnp.zeros_like, source), to, source, start, sizes)

    generated = jnp.where(old.status == FREE, 0, old.generated)
    outputs, logprobs, extras = move(
        (queue.outputs, queue.logprobs, queue.extras), old.output_start, new.output_start, generated
    )
    prompts, index = move(
        (queue.prompts, index_by_place(queue)), old.request.start, new.request.start, sizes
    )
    return queue.replace(
        table=new,
        prompts=prompts,
        vectors=follow_prompts(queue.vectors, index),
        outputs=outputs,
        logprobs=logprobs,
        extras=extras,
        prompts_end=sum_i32(sizes),
        outputs_end=sum_i32(old.request.limit),
    )


def _own_prompts(table: Table) -> jax.Array:
    """The length of each entry's prompt, or 0 if it shares that of the entry before it."""
    start, length = table.request.start, table.request.length
    is_shared = (start == jnp.roll(start, 1)) & (length == jnp.roll(length, 1))
    return jnp.where(is_shared & (iota(len(table)) > 0), 0, length)


def _lay_out(
    table: Table, sizes: jax.Array, limits: jax.Array, prompts_from: Any, outputs_from: Any
) -> Table:
    """The entries, with prompts of `sizes` and outputs of `limits` placed back to back."""
    table = table.with_request(start=prompts_from + running_total(sizes) - table.request.length)
    return table.replace(output_start=outputs_from + running_total(limits) - limits)


def _copy(target: Any, to: jax.Array, source: Any, start: jax.Array, sizes: jax.Array) -> Any:
    """`target`, with `sizes[i]` items of `source` copied from `start[i]` to `to[i]` for each i.

    The cost follows the sum of `sizes`, not the length of either array.
    """
    ends = running_total(sizes)

    def copy(done: jax.Array, target: Any) -> Any:
        index = done * _TOKENS_PER_PASS + iota(_TOKENS_PER_PASS)
        nth = jnp.searchsorted(ends, index, side="right")
        place = index - gather_clipped(ends - sizes, nth)
        values = take_rows(source, gather_clipped(start, nth) + place)
        return put_rows(target, gather_clipped(to, nth) + place, index < ends[-1], values)

    most = len(jax.tree.leaves(target)[0]) // _TOKENS_PER_PASS + 1
    return fori_loop(
        (ends[-1] + _TOKENS_PER_PASS - 1) // _TOKENS_PER_PASS, copy, target, max_steps=most
    )
