"""The two ways to start the entry at the cursor."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxkv._xla.loops import iota
from jaxkv._xla.masked import NONE, gather_clipped, take_rows
from jaxkv.cache.batching import admit_one
from jaxkv.cache.capacity import empty_slots
from jaxkv.cache.lifecycle import fork, rollback
from jaxkv.cache.state import Cache
from jaxkv.config import recurrent_layers
from jaxkv.generation.queue.decisions import fork_point, parents
from jaxkv.generation.queue.state import Action, Schedule
from jaxkv.generation.queue.table import RUNNING
from jaxkv.generation.results import Finish
from jaxkv.status import Status


def admit(cache: Cache, schedule: Schedule) -> tuple[Cache, Schedule]:
    """Starts or resumes it through the prefix cache."""
    entry, slot = schedule.cursor, _first(empty_slots(cache))
    tokens_at = functools.partial(schedule.tokens_at, entry)
    own, length = take_rows(schedule.table, entry), schedule.num_tokens(entry)
    transient = jnp.where(own.generated == 0, own.transient, 0)
    cache, (cached, status) = admit_one(cache, slot, tokens_at, length, own.salt, transient)
    refused = status != int(Status.OK)
    table = schedule.table.updated(entry, refused, status=int(Finish.REJECTED))
    row = _first(schedule.rows.slot == NONE)
    return cache, _seated(schedule.replace(table=table), row, slot, cached, ~refused)


def branch(cache: Cache, schedule: Schedule) -> tuple[Cache, Schedule]:
    """Starts it from a sibling: in that one's place if it has ended, or else as a fork."""
    rows, candidates, length = schedule.rows, parents(schedule), fork_point(schedule)
    takes_over = (candidates & rows.has_ended).any()
    parent = _first(candidates & (rows.has_ended == takes_over))
    row = jnp.where(takes_over, parent, _first(rows.slot == NONE))
    slot = jnp.where(takes_over, rows.slot[parent], _first(empty_slots(cache)))
    cache, status = fork(cache, rows.slot[parent][None], jnp.where(takes_over, NONE, slot)[None])
    if not recurrent_layers(cache.config):
        cache, status = rollback(cache, slot[None], length[None])  # It fails if the fork did.
    # After a failure the slot is released, and the entry starts through the prefix cache.
    failed, own_id = status[0] != int(Status.OK), gather_clipped(schedule.table.id, schedule.cursor)
    schedule = schedule.replace(
        rows=rows.updated(iota(len(rows)) == row, slot=slot, request=NONE),
        unforkable=jnp.where(failed, own_id, schedule.unforkable),
    )
    return cache, _seated(schedule, row, slot, length, ~failed)


def _seated(
    schedule: Schedule, row: jax.Array, slot: jax.Array, cached: jax.Array, succeeded: jax.Array
) -> Schedule:
    table, entry = schedule.table, schedule.cursor
    is_first_start = succeeded & (gather_clipped(table.computed, entry) == 0)
    table = table.updated(entry, succeeded, status=RUNNING)
    rows = schedule.rows.updated(
        succeeded & (iota(len(schedule.rows)) == row),
        slot=slot,
        entry=entry,
        request=schedule.request_of(entry),
        computed=cached,
    )
    table = table.updated(entry, is_first_start, cached=cached)
    return schedule.then(Action.DECIDE).replace(table=table, rows=rows)


def _first(mask: jax.Array) -> jax.Array:
    return lax.argmax(mask, 0, jnp.int32)
