"""Putting new samples into a queue, and making room for them."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jaxkv._xla.loops import in_passes, iota, running_total, sum_i32
from jaxkv._xla.masked import NONE, gather_clipped, put_rows, select_rows, take_rows
from jaxkv.cache.capacity import fits
from jaxkv.generation.queue.state import Action, Queue, Schedule
from jaxkv.generation.queue.table import FREE, NEVER, WAITING, Table
from jaxkv.generation.results import Finish
from jaxkv.sampling.settings import Settings

_TOKENS_PER_PASS = 1024


class Arrivals(struct.PyTreeNode):
    """New samples, with those of one request side by side. Each column has a row for each sample.

    The columns mean what those of `Table` do.
    """

    prompt_start: jax.Array  # int32 Where its prompt lies in the tokens that come with these.
    prompt_length: jax.Array  # int32 Below 0 for padding.
    transient: jax.Array  # int32
    limit: jax.Array  # int32
    sample: jax.Array  # int32
    salt: jax.Array  # uint32[.., 4]
    reserves: jax.Array  # bool
    settings: Settings | None


def as_entries(schedule: Schedule, arrivals: Arrivals, most_output: int = NEVER) -> Table:
    """The table entries of these arrivals, yet to be given ids and places for their tokens.

    One with a limit of 0 has ended already. So has one that can never run, or that may make more
    than `most_output` tokens: it is `REJECTED`.
    """
    config, length, limit = schedule.config, arrivals.prompt_length, arrivals.limit
    # The last token of a scored text is never fed, and so needs no place in the cache.
    is_valid = (length > 0) & (length <= config.max_seq_len + schedule.scores)
    if not schedule.scores:
        limit = jnp.clip(limit, 0, config.max_seq_len - length)
    final = length - 1 if schedule.scores else length + limit - 1
    status = jnp.where(fits(config, final) & (limit <= most_output), WAITING, int(Finish.REJECTED))
    status = jnp.where(limit > 0, status, int(Finish.LENGTH))
    status = jnp.where(is_valid, status, int(Finish.REJECTED)).astype(jnp.int32)
    return Table.empty(len(length)).replace(
        status=jnp.where(length < 0, FREE, status),
        sample=arrivals.sample,
        prompt_start=arrivals.prompt_start,
        prompt_length=jnp.where(status == WAITING, length, 0),
        transient=arrivals.transient,
        limit=jnp.where(status == WAITING, limit, 0),
        salt=arrivals.salt,
        reserves=arrivals.reserves,
    )


def accepted(schedule: Schedule, new: Table, n: int) -> jax.Array:
    """Which new entries there is room for. Padding needs none, and is never accepted.

    Each `n` in a row are one request, and are taken or refused together. After the first request
    that is refused, all others are too.
    """
    is_real = new.status != FREE
    count = running_total(is_real)
    too_many = (count > len(schedule.table) - schedule.size) | (count >= NEVER - schedule.next_id)
    too_long = running_total(_own_prompts(new)) > len(schedule.prompts) - schedule.prompts_end
    too_long |= running_total(new.limit) > len(schedule.outputs) - schedule.outputs_end
    refused = (too_many | too_long).reshape(-1, n).any(axis=1)
    return is_real & jnp.repeat(running_total(refused) == 0, n)


def appended(
    queue: Queue, new: Table, settings: Settings | None, tokens: jax.Array, mask: jax.Array
) -> tuple[Queue, jax.Array]:
    """Adds the entries under `mask`, which `accepted` gave, and copies their prompts from `tokens`.

    Returns the queue, and each new entry's id, or NONE where it was not added.
    """
    old, nth = queue.schedule, running_total(mask) - 1
    ids = jnp.where(mask, old.next_id + nth, NONE)
    sizes, limits = (jnp.where(mask, size, 0) for size in (_own_prompts(new), new.limit))
    placed = _laid_out(new, sizes, limits, old.prompts_end, old.outputs_end).replace(id=ids)
    schedule = old.then(Action.DECIDE).replace(
        table=put_rows(old.table, old.size + nth, mask, placed),
        prompts=_copied(old.prompts, placed.prompt_start, tokens, new.prompt_start, sizes),
        size=old.size + sum_i32(mask),
        next_id=old.next_id + sum_i32(mask),
        prompts_end=old.prompts_end + sum_i32(sizes),
        outputs_end=old.outputs_end + sum_i32(limits),
    )
    return queue.replace(
        schedule=schedule,
        settings=put_rows(queue.settings, old.size + nth, mask, settings),
        is_greedy=put_rows(queue.is_greedy, old.size + nth, mask, schedule.scores or None),
    ), ids


def compacted(queue: Queue) -> Queue:
    """The queue without the gaps that removed entries left in its table and in its tokens."""
    old = queue.schedule.rewound(True, entry=0)
    ends, capacity = running_total(old.table.status != FREE), len(old.table)
    sources = jnp.searchsorted(ends, iota(capacity), side="right").astype(jnp.int32)
    kept = select_rows(sources < capacity, take_rows(old.table, sources), Table.empty(capacity))
    sizes = _own_prompts(kept)
    table = _laid_out(kept, sizes, kept.limit, 0, 0)

    def moved(source: Any, start: str, sizes: jax.Array) -> Any:
        target = jax.tree.map(jnp.zeros_like, source)
        return _copied(target, getattr(table, start), source, getattr(kept, start), sizes)

    outputs, logprobs = moved((old.outputs, queue.logprobs), "output_start", kept.generated)
    schedule = old.then(Action.DECIDE).replace(
        table=table,
        rows=old.rows.updated(old.rows.running, entry=gather_clipped(ends, old.rows.entry) - 1),
        prompts=moved(old.prompts, "prompt_start", sizes),
        outputs=outputs,
        size=ends[-1],
        prompts_end=sum_i32(sizes),
        outputs_end=sum_i32(kept.limit),
    )
    settings, is_greedy = take_rows((queue.settings, queue.is_greedy), sources)
    return queue.replace(
        schedule=schedule, logprobs=logprobs, settings=settings, is_greedy=is_greedy
    )


def _own_prompts(table: Table) -> jax.Array:
    """The length of each entry's prompt, or 0 if it shares that of the entry before it."""
    start, length = table.prompt_start, table.prompt_length
    is_shared = (start == jnp.roll(start, 1)) & (length == jnp.roll(length, 1))
    return jnp.where(is_shared & (iota(len(table)) > 0), 0, length)


def _laid_out(
    table: Table, sizes: jax.Array, limits: jax.Array, prompts_from: Any, outputs_from: Any
) -> Table:
    """The entries, with prompts of `sizes` and outputs of `limits` placed back to back."""
    return table.replace(
        prompt_start=prompts_from + running_total(sizes) - table.prompt_length,
        output_start=outputs_from + running_total(limits) - limits,
    )


def _copied(target: Any, to: jax.Array, source: Any, start: jax.Array, sizes: jax.Array) -> Any:
    """`target`, with `sizes[i]` items of `source` copied from `start[i]` to `to[i]` for each i.

    The cost follows the sum of `sizes`, not the length of either array.
    """
    ends = running_total(sizes)

    def copy(first: jax.Array, size: int, target: Any) -> Any:
        index = first + iota(size)
        nth = jnp.searchsorted(ends, index, side="right")
        place = index - gather_clipped(ends - sizes, nth)
        values = take_rows(source, gather_clipped(start, nth) + place)
        return put_rows(target, gather_clipped(to, nth) + place, index < ends[-1], values)

    # This is no part of a step, so a plain loop will do for a GPU too.
    most = len(jax.tree.leaves(target)[0])
    return in_passes(ends[-1], copy, target, sizes=[_TOKENS_PER_PASS], most=most, platform="cpu")
