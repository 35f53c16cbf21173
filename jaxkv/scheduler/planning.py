"""Sharing the next step's tokens among the running rows."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxkv._xla.loops import iota, sum_i32
from jaxkv._xla.masked import gather_clipped
from jaxkv.cache.capacity import can_take, end_at_checkpoint, grant, next_checkpoint, serve_in_turn
from jaxkv.cache.state import Cache
from jaxkv.scheduler.queue import Queue, Rows
from jaxkv.scheduler.shapes import Room, StepKind
from jaxkv.scheduler.table import NEVER


def plan(cache: Cache, queue: Queue) -> tuple[Queue, jax.Array]:
    """Sets each row's count and the step's kind, and says which rows got nothing for want of room.

    The pool serves rows by rank, so the first always advances.
    """
    rows = queue.rows
    is_scored = rows.running & queue.is_scored(rows.entry)
    if queue.sizes.scores:
        wanted, goes_alone = _wanted_with_scores(cache, queue, is_scored)
    else:
        wanted = _share_budget(queue, _wanted(cache, queue, 1))
    counts = grant(cache, rows.slot, wanted, rows.entry[None] < rows.entry[:, None])
    counts = _whole_runs(queue, counts)
    kind = jnp.where(counts.max() > 1, int(StepKind.PREFILL), int(StepKind.DECODE))
    if queue.sizes.scores:
        # Logits take a third of a step's time, and a context or a one-letter answer needs few.
        needs_many = (counts > 0) & (rows.computed + counts > queue.num_tokens(rows.entry))
        many = jnp.where(goes_alone, int(StepKind.SCORE_ALONE), int(StepKind.SCORE_SHARED))
        scoring = jnp.where(needs_many.any(), many, int(StepKind.SCORE_LAST))
        kind = jnp.where((is_scored & (counts > 0)).any(), scoring, kind)
    starved = (wanted > 0) & (counts == 0)
    queue = queue.replace(rows=rows.replace(count=counts), kind=kind.astype(jnp.int32))
    return _add_guesses(cache, queue), starved


def keep_guesses(queue: Queue, condition: jax.Array) -> Queue:
    """Takes the guesses out of the planned step, unless `condition` holds."""
    if (guesses := queue.guesses) is None:
        return queue
    fed = jnp.where(condition & (queue.rows.count > 0), guesses.fed, 0)
    return queue.replace(guesses=guesses.replace(fed=fed))


def fits_room(room: Room, rows: Any, guesses: Any) -> Any:
    """Whether a decode step of so many rows and guesses can be run as one that checks guesses."""
    return (rows <= room.rows) & (rows + guesses <= room.tokens)


def shorten(queue: Queue, tokens: jax.Array | int) -> Queue:
    """Cuts the planned step down to so many tokens. The rest are left to the next."""
    rows = queue.rows
    return queue.replace(rows=rows.replace(count=_within_budget(queue, rows.count, tokens)))


def needs_preemption(queue: Queue, starved: jax.Array) -> jax.Array:
    """Whether the last-ranked row must give way. If it alone is starved, it waits instead."""
    return (starved & (queue.rows.entry < queue.rows.entry.max())).any()


def _add_guesses(cache: Cache, queue: Queue) -> Queue:
    """Adds the chosen guesses to a decode step, unless the pool is too full for them all."""
    if (guesses := queue.guesses) is None:
        return queue
    rows, length = queue.rows, queue.num_tokens(queue.rows.entry)
    is_current = (guesses.id == gather_clipped(queue.table.id, rows.entry)) & (
        guesses.length == length
    )
    decodes = (
        (queue.kind == int(StepKind.DECODE)) & (rows.count > 0) & (rows.computed + 1 == length)
    )
    fed = jnp.where(is_current & decodes, guesses.chosen, 0)
    has_blocks = can_take(cache, rows.slot, rows.count + fed)
    return queue.replace(guesses=guesses.replace(fed=jnp.where(has_blocks, fed, 0)))


def _wanted_with_scores(
    cache: Cache, queue: Queue, is_scored: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The tokens that each row is to be fed, and whether they are all the first row's.

    Among many rows, each has only a few logits. One or two long texts go faster alone, but no row
    that generates is made to wait for that. Only a bidirectional run that needs more logits goes
    alone in any case.
    """
    rows, budget = queue.rows, queue.sizes.token_budget
    num_logits = jnp.where(is_scored, jnp.int32(budget // len(rows)), 1)
    wanted = _wanted(cache, queue, num_logits)
    together, is_stuck = _share_budget(queue, wanted), is_scored & (wanted == 0)
    must = is_stuck.any() if queue.has_runs else None
    is_first = _is_first(
        rows, rows.running if must is None else jnp.where(must, is_stuck, rows.running)
    )
    alone = jnp.where(is_first, jnp.minimum(_wanted(cache, queue, budget), budget), 0)
    alone = _whole_runs(queue, alone)
    goes_alone = (sum_i32(alone) > sum_i32(together)) & (is_scored == rows.running).all()
    goes_alone = goes_alone if must is None else goes_alone | must
    return jnp.where(goes_alone, alone, together), goes_alone


def _wanted(cache: Cache, queue: Queue, num_logits: jax.Array | int) -> jax.Array:
    """The tokens that each row could be fed, if it gets logits for its last `num_logits`."""
    rows = queue.rows
    goal = queue.num_tokens(rows.entry) + num_logits - 1
    goal = jnp.minimum(goal, queue.final_length(rows.entry))
    # A prefill pauses where waiting siblings will fork from it, and where a checkpoint is wanted.
    fork_point, following = queue.context_length(rows.entry) - 1, rows.entry + 1
    has_sibling = queue.is_new(following) & (queue.request_of(following) == rows.request)
    has_sibling &= queue.can_fork(rows.entry)
    goal = jnp.where(has_sibling & (rows.computed < fork_point), fork_point, goal)
    pause = queue.attachments(rows.entry).run_end(
        iota(len(rows)), next_checkpoint(cache, rows.slot)
    )
    return _whole_runs(queue, jnp.where(rows.running, jnp.minimum(goal, pause) - rows.computed, 0))


def _whole_runs(queue: Queue, counts: jax.Array) -> jax.Array:
    """The rows' counts, less any bidirectional run that they would end in."""
    if not queue.has_runs:
        return counts
    rows = queue.rows
    ends = queue.attachments(rows.entry).run_start(iota(len(rows)), rows.computed + counts)
    return jnp.maximum(ends - rows.computed, 0)


def _share_budget(queue: Queue, wanted: jax.Array) -> jax.Array:
    """`_within_budget`, in which the first prefill gets all of a run that it stands at."""
    rows, least = queue.rows, None
    if queue.has_runs:
        ends = queue.attachments(rows.entry).run_end(iota(len(rows)), rows.computed + 1)
        least = ends - rows.computed
    return _whole_runs(queue, _within_budget(queue, wanted, queue.sizes.token_budget, least))


def _is_first(rows: Rows, mask: jax.Array) -> jax.Array:
    return rows.entry == jnp.where(mask, rows.entry, NEVER).min()


def _within_budget(
    queue: Queue, wanted: jax.Array, budget: jax.Array | int, least: jax.Array | None = None
) -> jax.Array:
    """Each decoding row gets its token, and the first prefill half of what is left.

    The rest goes to the shortest prefills first. So a long prompt neither starves nor keeps a
    short one waiting. A prefill that is cut leaves a checkpoint, to resume from if it is cancelled.
    """
    rows = queue.rows
    entry, wanted = rows.entry, jnp.minimum(wanted, budget + 1)
    half = (budget - sum_i32(wanted == 1) + 1) // 2
    half = half if least is None else jnp.maximum(half, least)
    head_start = jnp.where(_is_first(rows, wanted > 1), jnp.minimum(wanted, half), 0)
    theirs, own = wanted[None], wanted[:, None]
    is_ahead = (theirs < own) | ((theirs == own) & (entry[None] < entry[:, None]))
    counts = head_start + serve_in_turn(wanted - head_start, budget - sum_i32(head_start), is_ahead)
    cut = end_at_checkpoint(queue.sizes.config, rows.computed, counts)
    is_cut = (counts < wanted) & queue.attachments(entry).can_cut(
        iota(len(rows)), rows.computed + cut
    )
    return jnp.where(is_cut, cut, counts)
