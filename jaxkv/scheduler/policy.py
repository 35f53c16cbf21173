"""The admission policy: what to do next about the *candidate*, the waiting entry at the cursor."""

import jax
import jax.numpy as jnp

from jaxkv._xla.loops import iota, sum_i32, while_loop
from jaxkv._xla.masked import NONE, gather_clipped, take_rows
from jaxkv.cache import capacity
from jaxkv.cache.lifecycle import release
from jaxkv.cache.state import Cache
from jaxkv.config import recurrent_layers
from jaxkv.scheduler.planning import needs_preemption, plan
from jaxkv.scheduler.queue import Action, Queue
from jaxkv.scheduler.results import Finish
from jaxkv.scheduler.table import NEVER, WAITING

_CHUNK = 64  # Entries or tokens that one pass of a search looks at.


def decide(cache: Cache, queue: Queue) -> tuple[Cache, Queue]:
    """Releases the sequences that have ended, and sets an action other than `DECIDE`."""

    def consider(state: tuple[Cache, Queue]) -> tuple[Cache, Queue]:
        cache, queue = state
        queue = _skip_to_waiting(queue.rewind(has_woken(queue)))
        cache, queue = _release_ended(cache, queue)
        queue = _judge_candidate(cache, queue)
        return cache, _plan_or_preempt(cache, queue)

    # Each turn but the last passes an entry over, rejects one, or empties a row. Only an emptied
    # row moves the cursor back.
    most = (len(queue.table) + 1) * (len(queue.rows) + 1)
    state = cache, queue.then(Action.DECIDE)
    return while_loop(lambda s: s[1].action == int(Action.DECIDE), consider, state, max_steps=most)


def _judge_candidate(cache: Cache, queue: Queue) -> Queue:
    """Sets the action that the candidate calls for. The first of these cases holds.

    1. A sibling has just ended: the candidate takes over its row and its prompt.
    2. It has no row or could never fit: it waits, or is rejected if nothing runs that could end.
    3. A running row is about to compute its prefix: it is passed over until then.
    4. The pool cannot feed it beside the running rows, or the host is fetching for it: it waits.
    5. It starts, as a fork of a sibling or else through the prefix cache.

    While it waits, a step runs, and no entry behind it may start.
    """
    rows, entry, can_fork = queue.rows, queue.cursor, parents(queue)
    exists, is_alone = entry < queue.size, ~rows.running.any()
    takes_over = (can_fork & rows.has_ended).any()
    has_place = exists & ~takes_over & _has_place(cache, queue)
    is_rejected = exists & ~takes_over & ~has_place & is_alone

    shared = capacity.shareable(cache.config, _common_prefixes(queue, rows.running & has_place))
    awaited = jnp.where(_siblings(queue), fork_point(queue), shared)
    blockers = has_place & rows.running & (rows.computed < awaited)
    is_passed = blockers.any()
    starts = has_place & ~is_passed & (is_alone | _can_all_grow(cache, queue, shared.max()))
    if queue.fetching is not None:
        starts &= gather_clipped(queue.table.id, entry) != queue.fetching.awaited

    start = jnp.where(can_fork.any(), int(Action.BRANCH), int(Action.ADMIT))
    action = jnp.where(takes_over | starts, start, int(Action.STEP))
    moves_on = is_rejected | is_passed
    wants_row_kept = gather_clipped(queue.table.request.reserves, entry) | _siblings(queue).any()
    return queue.then(jnp.where(moves_on, int(Action.DECIDE), action)).replace(
        table=queue.table.update(entry, is_rejected, status=int(Finish.REJECTED)),
        rows=rows.update(blockers, wakes_at=jnp.minimum(rows.wakes_at, awaited)),
        cursor=entry + moves_on.astype(jnp.int32),
        first_passed=jnp.minimum(queue.first_passed, jnp.where(is_passed, entry, NEVER)),
        reserved=queue.reserved + (is_passed & wants_row_kept).astype(jnp.int32),
    )


def _has_place(cache: Cache, queue: Queue) -> jax.Array:
    """Whether a row and a slot are free for the candidate, and the pool could hold it alone."""
    vacancies = jnp.minimum(sum_i32(queue.rows.slot == NONE), sum_i32(capacity.empty_slots(cache)))
    fits = capacity.fits(cache.config, queue.final_length(queue.cursor), queue.room)
    return fits & (vacancies > queue.reserved) & ~queue.has_preempted


def _can_all_grow(cache: Cache, queue: Queue, reused: jax.Array) -> jax.Array:
    """Whether the pool can feed the running rows and the candidate, which reuses so many tokens."""
    rows = queue.rows
    entries, is_real = jnp.append(rows.entry, queue.cursor), jnp.append(rows.running, True)
    computed = jnp.append(rows.computed, reused)
    lengths = computed, queue.num_tokens(entries), queue.final_length(entries)
    return capacity.can_grow(cache, *(jnp.where(is_real, each, 0) for each in lengths))


def _plan_or_preempt(cache: Cache, queue: Queue) -> Queue:
    """Plans the step, if that is next. If the pool is too full, the last-ranked row gives way."""
    queue, starved = plan(cache, queue)
    rows, starved = queue.rows, starved & (queue.action == int(Action.STEP))
    preempts, last = needs_preemption(queue, starved), rows.entry.max()
    # An entry that is starved though it runs alone has lost its room to others than the queue.
    is_rejected = starved.any() & ~preempts & ~rows.count.any()
    status = jnp.where(preempts, WAITING, int(Finish.REJECTED)).astype(jnp.int32)
    queue = queue.abandon((preempts | is_rejected) & (rows.entry == last), status)
    queue = queue.rewind(preempts, last).replace(has_preempted=queue.has_preempted | preempts)
    is_idle = (queue.action == int(Action.STEP)) & ~rows.running.any()
    action = jnp.where(is_idle, int(Action.IDLE), queue.action)
    return queue.then(jnp.where(preempts | is_rejected, int(Action.DECIDE), action))


def has_woken(queue: Queue) -> jax.Array:
    """Whether a row that some entry waits for has computed their common prefix, or never will."""
    rows = queue.rows
    return ((rows.wakes_at != NEVER) & ((rows.computed >= rows.wakes_at) | ~rows.running)).any()


def parents(queue: Queue) -> jax.Array:
    """`bool[B]`: the rows whose sequence the candidate can start from now.

    A recurrent state cannot be rewound, so there the parent must stand at the fork point. A sample
    that comes later starts through the prefix cache, from the checkpoint at the prompt's end.
    """
    past = queue.rows.computed - fork_point(queue)
    return _siblings(queue) & (past == 0 if recurrent_layers(queue.sizes.config) else past >= 0)


def fork_point(queue: Queue) -> jax.Array:
    """Where the candidate parts from its siblings: before its prompt's last token."""
    return queue.context_length(queue.cursor) - 1


def _siblings(queue: Queue) -> jax.Array:
    """`bool[B]`: the rows of the same request as the candidate, if that may fork."""
    entry = queue.cursor
    has_failed = gather_clipped(queue.table.id, entry) == queue.unforkable
    may_fork = queue.is_new(entry) & ~queue.has_preempted & ~has_failed & queue.can_fork(entry)
    request = queue.rows.request
    return may_fork & (request != NONE) & (request == queue.request_of(entry))


def _skip_to_waiting(queue: Queue) -> Queue:
    status, size = queue.table.status, queue.size

    def is_no_candidate(entry: jax.Array) -> jax.Array:
        return (entry < size) & (gather_clipped(status, entry) != WAITING)

    def skip(entry: jax.Array) -> jax.Array:
        return entry + jnp.where(is_no_candidate(entry + iota(_CHUNK)), _CHUNK, iota(_CHUNK)).min()

    cursor = while_loop(is_no_candidate, skip, queue.cursor, max_steps=len(status))
    return queue.replace(
        cursor=cursor, has_preempted=queue.has_preempted & queue.rows.running.any()
    )


def _release_ended(cache: Cache, queue: Queue) -> tuple[Cache, Queue]:
    """Releases the rows that have ended. One whose sibling is next stays, to be taken over."""
    gone = queue.rows.has_ended & ~parents(queue)
    peak = jnp.maximum(queue.peak_blocks, cache.config.num_blocks - capacity.room(cache))
    cache = release(cache, jnp.where(gone, queue.rows.slot, NONE), keep=queue.rows.keep)
    rows = queue.rows.update(gone, slot=NONE, request=NONE)
    room = jnp.where((rows.slot == NONE).all(), capacity.room(cache), queue.room)
    return cache, queue.replace(rows=rows, room=room, peak_blocks=peak)


def _common_prefixes(queue: Queue, mask: jax.Array) -> jax.Array:
    """`int32[B]`: how much of each row's prompt the candidate could reuse, or 0.

    It compares only as far as some row agrees.
    """
    asked, own, theirs = queue.table.request, queue.cursor, queue.rows.entry
    is_kin = (take_rows(asked, theirs).kin == take_rows(asked, own[None]).kin).all(axis=1)
    most = jnp.minimum(gather_clipped(asked.length, theirs), fork_point(queue))

    def compare(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        start, common = state
        positions = start + iota(_CHUNK)[None]
        ours = queue.likeness_at(gather_clipped(asked.start, own) + positions)
        starts = gather_clipped(asked.start, theirs)[:, None]
        differs = queue.likeness_at(starts + positions) != ours
        return start + _CHUNK, jnp.minimum(common, jnp.where(differs, positions, NEVER).min(axis=1))

    state = jnp.int32(0), jnp.where(mask & is_kin, most, 0)
    passes = queue.sizes.config.max_seq_len // _CHUNK + 1
    common = while_loop(lambda s: s[0] < s[1].max(), compare, state, max_steps=passes)[1]
    return queue.attachments(own[None]).run_start(jnp.int32(0), common)
