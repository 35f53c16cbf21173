"""Sharing the next step's tokens among the running rows."""

import jax
import jax.numpy as jnp

from jaxkv._xla.loops import sum_i32
from jaxkv.cache.batching import Shape
from jaxkv.cache.capacity import grant, next_checkpoint, serve_in_turn
from jaxkv.cache.state import Cache
from jaxkv.generation.queue.state import Rows, Schedule
from jaxkv.generation.queue.table import NEVER


def plan(cache: Cache, schedule: Schedule) -> tuple[Schedule, jax.Array]:
    """Sets each row's count and the step's shape, and says which rows got nothing for want of room.

    The pool serves the oldest first, so the oldest always advances.
    """
    rows = schedule.rows
    if schedule.scores:
        wanted, shape = _wanted_for_scores(cache, schedule)
    else:
        wanted = _within_budget(_wanted(cache, schedule, 1), rows, schedule.token_budget)
    counts = grant(cache, rows.slot, wanted, rows.entry[None] < rows.entry[:, None])
    if schedule.scores:
        # Logits take a third of a step's time, and a context or a one-letter answer needs few.
        needs_many = (counts > 0) & (rows.computed + counts > schedule.num_tokens(rows.entry))
        shape = jnp.where(needs_many.any(), shape, 0)
    else:
        shape = (counts.max() <= 1).astype(jnp.int32)
    starved = (wanted > 0) & (counts == 0)
    return schedule.replace(rows=rows.replace(count=counts), shape=shape), starved


def shortened(schedule: Schedule, tokens: jax.Array | int) -> Schedule:
    """Cuts the planned step down to so many tokens. The rest are left to the next."""
    rows = schedule.rows
    return schedule.replace(rows=rows.replace(count=_within_budget(rows.count, rows, tokens)))


def needs_preemption(schedule: Schedule, starved: jax.Array) -> jax.Array:
    """Whether the youngest must give way. If it alone is starved, it loses less by waiting."""
    return (starved & (schedule.rows.entry < schedule.rows.entry.max())).any()


def _wanted_for_scores(cache: Cache, schedule: Schedule) -> tuple[jax.Array, jax.Array]:
    """The tokens that each row is to be fed, and which of the shapes has the logits for them.

    Among many rows, each has only a few logits. One or two long texts go faster alone.
    """
    rows, budget, shapes = schedule.rows, schedule.token_budget, schedule.shapes
    shared = Shape(len(rows), True, budget // len(rows))
    together = _within_budget(_wanted(cache, schedule, shared.num_logits), rows, budget)
    is_oldest = rows.entry == jnp.where(rows.running, rows.entry, NEVER).min()
    alone = jnp.where(is_oldest, jnp.minimum(_wanted(cache, schedule, budget), budget), 0)
    goes_alone = sum_i32(alone) > sum_i32(together)
    shape = jnp.where(goes_alone, jnp.int32(len(shapes) - 1), shapes.index(shared))
    return jnp.where(goes_alone, alone, together), shape


def _wanted(cache: Cache, schedule: Schedule, num_logits: int) -> jax.Array:
    """The tokens that each row could be fed, if it gets logits for its last `num_logits`."""
    rows = schedule.rows
    goal = schedule.num_tokens(rows.entry) + num_logits - 1
    goal = jnp.minimum(goal, schedule.final_length(rows.entry))
    # A prefill pauses where waiting siblings will fork from it, and where a checkpoint is wanted.
    fork_point, following = schedule.context_length(rows.entry) - 1, rows.entry + 1
    has_sibling = schedule.is_new(following) & (schedule.request_of(following) == rows.request)
    goal = jnp.where(has_sibling & (rows.computed < fork_point), fork_point, goal)
    goal = jnp.minimum(goal, next_checkpoint(cache, rows.slot))
    return jnp.where(rows.running, goal - rows.computed, 0)


def _within_budget(wanted: jax.Array, rows: Rows, budget: jax.Array | int) -> jax.Array:
    """Each decoding row gets its token, and the oldest prefill half of what is left.

    The rest goes to the shortest prefills first. So a long prompt neither starves nor keeps a
    short one waiting.
    """
    entry, wanted = rows.entry, jnp.minimum(wanted, budget + 1)
    is_oldest = entry == jnp.where(wanted > 1, entry, NEVER).min()
    half = (budget - sum_i32(wanted == 1) + 1) // 2
    head_start = jnp.where(is_oldest, jnp.minimum(wanted, half), 0)
    theirs, own = wanted[None], wanted[:, None]
    is_ahead = (theirs < own) | ((theirs == own) & (entry[None] < entry[:, None]))
    return head_start + serve_in_turn(wanted - head_start, budget - sum_i32(head_start), is_ahead)
