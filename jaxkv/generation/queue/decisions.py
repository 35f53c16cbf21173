"""What to do next: start the entry at the cursor, pass it over, preempt one, or run a step."""

import jax
import jax.numpy as jnp

from jaxkv._xla.loops import iota, sum_i32, while_loop
from jaxkv._xla.masked import NONE, gather_clipped
from jaxkv.cache import capacity
from jaxkv.cache.lifecycle import release
from jaxkv.cache.state import Cache
from jaxkv.config import recurrent_layers
from jaxkv.generation.queue.planning import needs_preemption, plan
from jaxkv.generation.queue.state import Action, Schedule
from jaxkv.generation.queue.table import NEVER, WAITING
from jaxkv.generation.results import Finish

_CHUNK = 64  # Entries or tokens that one pass of a search looks at.


def decide(cache: Cache, schedule: Schedule) -> tuple[Cache, Schedule]:
    """Releases the sequences that have ended, and sets an action other than `DECIDE`."""

    def consider(state: tuple[Cache, Schedule]) -> tuple[Cache, Schedule]:
        cache, schedule = state
        schedule = _at_next_waiting(schedule.rewound(has_woken(schedule)))
        cache, schedule = _released(cache, schedule)
        return cache, _planned(cache, _examined(cache, schedule))

    # Each turn but the last passes an entry over, rejects one, or empties a row. Only an emptied
    # row moves the cursor back.
    most = (len(schedule.table) + 1) * (len(schedule.rows) + 1)
    state = cache, schedule.then(Action.DECIDE)
    return while_loop(lambda s: s[1].action == int(Action.DECIDE), consider, state, max_steps=most)


def has_woken(schedule: Schedule) -> jax.Array:
    """Whether a row that some entry waits for has computed their common prefix, or never will."""
    rows = schedule.rows
    return ((rows.wakes_at != NEVER) & ((rows.computed >= rows.wakes_at) | ~rows.running)).any()


def parents(schedule: Schedule) -> jax.Array:
    """`bool[B]`: the rows whose sequence the entry at the cursor can start from now.

    A recurrent state cannot be rewound, so there the parent must stand at the fork point. A sample
    that comes later starts through the prefix cache, from the checkpoint at the prompt's end.
    """
    past = schedule.rows.computed - fork_point(schedule)
    return _siblings(schedule) & (past == 0 if recurrent_layers(schedule.config) else past >= 0)


def fork_point(schedule: Schedule) -> jax.Array:
    """Where the entry at the cursor parts from its siblings: before its prompt's last token."""
    return schedule.context_length(schedule.cursor) - 1


def _siblings(schedule: Schedule) -> jax.Array:
    """`bool[B]`: the rows of the same request as the entry at the cursor, if that may fork."""
    entry = schedule.cursor
    has_failed = gather_clipped(schedule.table.id, entry) == schedule.unforkable
    may_fork = schedule.is_new(entry) & ~schedule.has_preempted & ~has_failed
    request = schedule.rows.request
    return may_fork & (request != NONE) & (request == schedule.request_of(entry))


def _at_next_waiting(schedule: Schedule) -> Schedule:
    status, size = schedule.table.status, schedule.size

    def is_no_candidate(entry: jax.Array) -> jax.Array:
        return (entry < size) & (gather_clipped(status, entry) != WAITING)

    def skip(entry: jax.Array) -> jax.Array:
        return entry + jnp.where(is_no_candidate(entry + iota(_CHUNK)), _CHUNK, iota(_CHUNK)).min()

    cursor = while_loop(is_no_candidate, skip, schedule.cursor, max_steps=len(status))
    return schedule.replace(
        cursor=cursor, has_preempted=schedule.has_preempted & schedule.rows.running.any()
    )


def _released(cache: Cache, schedule: Schedule) -> tuple[Cache, Schedule]:
    """Releases the rows that have ended. One whose sibling is next stays, to be taken over."""
    gone = schedule.rows.has_ended & ~parents(schedule)
    cache = release(cache, jnp.where(gone, schedule.rows.slot, NONE))
    rows = schedule.rows.updated(gone, slot=NONE, request=NONE)
    room = jnp.where((rows.slot == NONE).all(), capacity.room(cache), schedule.room)
    return cache, schedule.replace(rows=rows, room=room)


def _examined(cache: Cache, schedule: Schedule) -> Schedule:
    """Sets the action that the entry at the cursor calls for, or `STEP` if it must stay there."""
    config, rows, table, entry = cache.config, schedule.rows, schedule.table, schedule.cursor
    waits, is_alone, can_fork = entry < schedule.size, ~rows.running.any(), parents(schedule)
    takes_over = (can_fork & rows.has_ended).any()
    vacancies = jnp.minimum(sum_i32(rows.slot == NONE), sum_i32(capacity.empty_slots(cache)))
    fits = capacity.fits(config, schedule.final_length(entry), schedule.room)
    may_start = (
        waits & fits & ~schedule.has_preempted & ~takes_over & (vacancies > schedule.reserved)
    )
    is_hopeless = waits & is_alone & ~takes_over & ~may_start

    # An entry does not compute what a running row is about to.
    shared = capacity.shareable(config, _common_prefixes(schedule, rows.running & may_start))
    awaited = jnp.where(_siblings(schedule), fork_point(schedule), shared)
    blockers = may_start & rows.running & (rows.computed < awaited)
    is_passed = blockers.any()
    reserves = is_passed & (gather_clipped(table.reserves, entry) | _siblings(schedule).any())

    entries, is_real = jnp.append(rows.entry, entry), jnp.append(rows.running, True)
    computed = jnp.where(is_real, jnp.append(rows.computed, shared.max()), 0)
    num_tokens = jnp.where(is_real, schedule.num_tokens(entries), 0)
    final = jnp.where(is_real, schedule.final_length(entries), 0)
    starts = (
        may_start & ~is_passed & (is_alone | capacity.can_grow(cache, computed, num_tokens, final))
    )

    action = jnp.where(can_fork.any(), int(Action.BRANCH), int(Action.ADMIT))
    action = jnp.where(starts | takes_over, action, int(Action.STEP))
    moves_on = is_passed | is_hopeless
    return schedule.then(jnp.where(moves_on, int(Action.DECIDE), action)).replace(
        table=table.updated(entry, is_hopeless, status=int(Finish.REJECTED)),
        rows=rows.updated(blockers, wakes_at=jnp.minimum(rows.wakes_at, awaited)),
        cursor=entry + moves_on.astype(jnp.int32),
        first_passed=jnp.minimum(schedule.first_passed, jnp.where(is_passed, entry, NEVER)),
        reserved=schedule.reserved + reserves.astype(jnp.int32),
    )


def _common_prefixes(schedule: Schedule, mask: jax.Array) -> jax.Array:
    """`int32[B]`: how much of each row's prompt the entry at the cursor could reuse, or 0.

    It compares only as far as some row agrees.
    """
    table, own, theirs = schedule.table, schedule.cursor, schedule.rows.entry
    same_salt = (gather_clipped(table.salt, theirs) == gather_clipped(table.salt, own)[None]).all(1)
    most = jnp.minimum(gather_clipped(table.prompt_length, theirs), fork_point(schedule))

    def compare(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        start, common = state
        positions = start + iota(_CHUNK)[None]
        ours = gather_clipped(schedule.prompts, gather_clipped(table.prompt_start, own) + positions)
        starts = gather_clipped(table.prompt_start, theirs)[:, None]
        differs = gather_clipped(schedule.prompts, starts + positions) != ours
        return start + _CHUNK, jnp.minimum(common, jnp.where(differs, positions, NEVER).min(axis=1))

    state = jnp.int32(0), jnp.where(mask & same_salt, most, 0)
    passes = schedule.config.max_seq_len // _CHUNK + 1
    return while_loop(lambda s: s[0] < s[1].max(), compare, state, max_steps=passes)[1]


def _planned(cache: Cache, schedule: Schedule) -> Schedule:
    """Plans the step, if that is next. A pool that is too full for it costs an entry its row."""
    schedule, starved = plan(cache, schedule)
    rows, starved = schedule.rows, starved & (schedule.action == int(Action.STEP))
    preempts, youngest = needs_preemption(schedule, starved), rows.entry.max()
    # An entry that is starved though it runs alone has lost its room to others than the queue.
    is_rejected = starved.any() & ~preempts & ~rows.count.any()
    status = jnp.where(preempts, WAITING, int(Finish.REJECTED)).astype(jnp.int32)
    schedule = schedule.abandoned((preempts | is_rejected) & (rows.entry == youngest), status)
    schedule = schedule.rewound(preempts, youngest).replace(
        has_preempted=schedule.has_preempted | preempts
    )
    is_idle = (schedule.action == int(Action.STEP)) & ~rows.running.any()
    action = jnp.where(is_idle, int(Action.IDLE), schedule.action)
    return schedule.then(jnp.where(preempts | is_rejected, int(Action.DECIDE), action))
