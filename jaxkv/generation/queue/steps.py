"""One step in its four phases: open it, run the model, commit it, and record what came out."""

import functools
import operator
import warnings
from typing import Any

import jax
import jax.numpy as jnp

from jaxkv._xla.loops import iota, row_of, running_total
from jaxkv._xla.masked import NONE, gather_clipped
from jaxkv.cache.batching import Shape, allocate_packed, reshaped
from jaxkv.cache.capacity import lengths_of
from jaxkv.cache.lifecycle import commit
from jaxkv.cache.state import Cache
from jaxkv.cache.step import Step, sampled_if
from jaxkv.generation.queue.decisions import has_woken
from jaxkv.generation.queue.planning import needs_preemption, plan
from jaxkv.generation.queue.recording import record_tokens
from jaxkv.generation.queue.scoring import record_scores, token_scores
from jaxkv.generation.queue.state import Action, Queue, Schedule
from jaxkv.generation.results import Finish
from jaxkv.identity.flat import Model
from jaxkv.placement import replicated
from jaxkv.status import Status


def open_step(cache: Cache, schedule: Schedule) -> tuple[Cache, Step]:
    """Allocates the planned step."""
    rows, index = schedule.rows, iota(schedule.token_budget)
    ends = running_total(rows.count)
    row = row_of(index, ends)
    positions = index + gather_clipped(rows.computed + rows.count - ends, row)
    tokens = schedule.tokens_at(gather_clipped(rows.entry, row), positions)
    seqs = jnp.where(rows.count > 0, rows.slot, NONE)
    return allocate_packed(cache, seqs, jnp.where(index < ends[-1], tokens, 0), rows.count)


@functools.partial(jax.jit, static_argnames="shape")
def forward(
    model: Model, cache: Cache, schedule: Schedule, step: Step, shape: Shape
) -> tuple[Cache, Any]:
    """Runs the model. In any shape it gives `float32[B, V]` logits, or else the tokens' scores."""
    step, places = reshaped(cache, step, shape)
    if shape.packed and not schedule.scores:
        rows = schedule.rows
        is_last = rows.computed + rows.count == schedule.num_tokens(rows.entry)
        step = sampled_if(step, (is_last & (rows.count > 0)).any())
    cache, logits = _checked_output(model(cache, step), cache, shape)
    logits = replicated(logits.astype(jnp.float32))
    if schedule.scores:
        return cache, token_scores(schedule, logits)
    is_narrowed = shape.rows < len(places)
    return cache, gather_clipped(logits[:, 0], places) if is_narrowed else logits[:, 0]


def close_step(cache: Cache, schedule: Schedule, step: Step) -> tuple[Cache, Schedule]:
    """Commits the step. A row keeps its count only if the cache took its tokens."""
    cache, rows, table = commit(cache, step), schedule.rows, schedule.table
    was_fed, computed = rows.count > 0, rows.computed + rows.count
    total = gather_clipped(table.computed, rows.entry) + rows.count
    # A model that returns some other cache would otherwise be fed the same tokens for ever.
    is_stuck = (step.status != int(Status.OK)) | (lengths_of(cache, rows.slot) != computed)
    schedule = schedule.replace(
        table=table.updated(rows.entry, was_fed, computed=total),
        rows=rows.replace(computed=computed, count=jnp.where(is_stuck, 0, rows.count)),
    )
    return cache, schedule.abandoned(was_fed & is_stuck, int(Finish.REJECTED))


def record(cache: Cache, queue: Queue, output: Any) -> Queue:
    """Keeps what `forward` gave. A decision is next, unless `plan_next` finds none needed."""
    if queue.schedule.scores:
        queue = record_scores(queue, output)
    else:
        queue = record_tokens(queue, output, cache.placement.platform)
    done = queue.schedule.then(Action.DECIDE)
    return queue.replace(
        schedule=done.replace(has_preempted=jnp.bool_(False), steps=done.steps + 1)
    )


def plan_next(cache: Cache, done: Schedule, had_preempted: jax.Array) -> Schedule:
    """Plans another step of the same rows, with no loop, if nothing calls for a decision."""
    schedule, starved = plan(cache, done)
    # A prefill, and the step after a preemption, may have left room for an entry to start.
    has_changed = (done.rows.count.max() > 1) | had_preempted | done.rows.has_ended.any()
    is_stalled = needs_preemption(schedule, starved) | ~schedule.rows.count.any()
    must_decide = has_changed | has_woken(done) | is_stalled
    return schedule.then(jnp.where(must_decide, int(Action.DECIDE), int(Action.STEP)))


def _checked_output(output: Any, given: Cache, shape: Shape) -> tuple[Cache, jax.Array]:
    if not (isinstance(output, tuple) and len(output) == 2 and isinstance(output[0], Cache)):
        parts = output if isinstance(output, tuple) else (output,)
        got = ", ".join(type(part).__name__ for part in parts)
        raise TypeError(f"the model must return (cache, logits), got ({got})")
    if output[1].ndim != 3 or output[1].shape[:2] != (shape.rows, shape.num_logits):
        raise ValueError(
            f"the model's logits must have shape [{shape.rows}, {shape.num_logits}, vocab], got "
            f"{list(output[1].shape)}: compute them from step.last(x)"
        )
    before, after = (jax.tree.leaves((c.pages, c.states)) for c in (given, output[0]))
    if all(map(operator.is_, before, after)):
        message = "the model wrote no K or V and no state: return the cache that its layers give"
        warnings.warn(message, stacklevel=1)
    return output
