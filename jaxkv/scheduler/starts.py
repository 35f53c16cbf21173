"""Starting entries: through the prefix cache, or from a sibling."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxkv._xla.loops import iota, when, while_loop
from jaxkv._xla.masked import NONE, gather_clipped, take_rows
from jaxkv.blocks.transfers import Prompt, has_more
from jaxkv.cache.batching import admit_one, prompt_of
from jaxkv.cache.capacity import empty_slots
from jaxkv.cache.lifecycle import fork, rollback
from jaxkv.cache.state import Cache
from jaxkv.config import recurrent_layers
from jaxkv.scheduler.policy import decide, fork_point, parents
from jaxkv.scheduler.queue import Action, Fetching, Queue
from jaxkv.scheduler.results import Finish
from jaxkv.scheduler.table import RUNNING
from jaxkv.status import Status


def start_entries(cache: Cache, queue: Queue, forks: bool) -> tuple[Cache, Queue]:
    """Starts all that can start, until the action is `STEP` or `IDLE`.

    Without `forks`, no request may have two samples, and their code is left out.
    """

    def start_one(state: tuple[Cache, Queue]) -> tuple[Cache, Queue]:
        cache, queue = decide(*state)
        if queue.host is not None:
            ask = functools.partial(_ask_for_fetch, cache)
            queue = when(queue.action == int(Action.ADMIT), ask, queue)
        state = when(queue.action == int(Action.ADMIT), lambda s: _admit(*s), (cache, queue))
        if forks:
            state = when(state[1].action == int(Action.BRANCH), lambda s: _branch(*s), state)
        return state

    # Each entry can be refused, and each row be started or fail to fork, only once. Then one may
    # ask for a fetch.
    most = len(queue.table) + 2 * (len(queue.rows) + 1) + 1
    state = cache, queue.then(Action.DECIDE)
    return while_loop(lambda s: s[1].action == int(Action.DECIDE), start_one, state, max_steps=most)


def prompt_at(queue: Queue, entry: jax.Array) -> Prompt:
    """All the tokens that an entry has, to look up."""
    tokens_at, salt = functools.partial(queue.tokens_at, entry), queue.table.request.salt
    own = queue.num_tokens(entry), gather_clipped(salt, entry), queue.attachments(entry[None])
    return prompt_of(queue.sizes.config, tokens_at, *own)


def _ask_for_fetch(cache: Cache, queue: Queue) -> Queue:
    """Makes the candidate wait, if the host tier has something for it that is yet to be fetched."""
    assert queue.host is not None and queue.fetching is not None
    id, (awaited, fetched) = gather_clipped(queue.table.id, queue.cursor), queue.fetching
    waits = (id != fetched) & has_more(
        cache.block_state, queue.host, prompt_at(queue, queue.cursor)
    )
    fetching = Fetching(jnp.where(waits, id, awaited), jnp.where(id == fetched, NONE, fetched))
    return queue.replace(fetching=fetching).then(jnp.where(waits, int(Action.DECIDE), queue.action))


def _admit(cache: Cache, queue: Queue) -> tuple[Cache, Queue]:
    """Starts or resumes the candidate through the prefix cache."""
    entry, slot = queue.cursor, _first(empty_slots(cache))
    own = take_rows(queue.table, entry)
    transient = jnp.where(own.generated == 0, own.request.transient, 0)
    cache, (cached, status), stateless = admit_one(cache, slot, prompt_at(queue, entry), transient)
    refused = status != int(Status.OK)
    table = queue.table.update(entry, refused, status=int(Finish.REJECTED))
    table = table.update(entry, own.computed == 0, stateless=stateless)
    row = _first(queue.rows.slot == NONE)
    return cache, _give_row(queue.replace(table=table), row, slot, cached, ~refused)


def _branch(cache: Cache, queue: Queue) -> tuple[Cache, Queue]:
    """Starts the candidate from a sibling: in that one's place if it has ended, or as a fork."""
    rows, candidates, length = queue.rows, parents(queue), fork_point(queue)
    takes_over = (candidates & rows.has_ended).any()
    parent = _first(candidates & (rows.has_ended == takes_over))
    row = jnp.where(takes_over, parent, _first(rows.slot == NONE))
    slot = jnp.where(takes_over, rows.slot[parent], _first(empty_slots(cache)))
    cache, status = fork(cache, rows.slot[parent][None], jnp.where(takes_over, NONE, slot)[None])
    if not recurrent_layers(cache.config):
        cache, status = rollback(cache, slot[None], length[None])  # It fails if the fork did.
    # After a failure the slot is released, and the entry starts through the prefix cache.
    failed, own_id = status[0] != int(Status.OK), gather_clipped(queue.table.id, queue.cursor)
    queue = queue.replace(
        rows=rows.update(iota(len(rows)) == row, slot=slot, request=NONE),
        unforkable=jnp.where(failed, own_id, queue.unforkable),
    )
    return cache, _give_row(queue, row, slot, length, ~failed)


def _give_row(
    queue: Queue, row: jax.Array, slot: jax.Array, cached: jax.Array, succeeded: jax.Array
) -> Queue:
    table, entry = queue.table, queue.cursor
    is_first_start = succeeded & (gather_clipped(table.computed, entry) == 0)
    table = table.update(entry, succeeded, status=RUNNING)
    rows = queue.rows.update(
        succeeded & (iota(len(queue.rows)) == row),
        slot=slot,
        entry=entry,
        request=queue.request_of(entry),
        computed=cached,
        keep=gather_clipped(table.request.keep, entry),
    )
    table = table.update(entry, is_first_start, cached=cached)
    return queue.then(Action.DECIDE).replace(table=table, rows=rows)


def _first(mask: jax.Array) -> jax.Array:
    return lax.argmax(mask, 0, jnp.int32)
