"""One step in its four phases: open it, run the model, commit it, and record what came out."""

import functools
import operator
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxkv._xla.loops import iota, row_of, running_total
from jaxkv._xla.masked import NONE, gather_clipped
from jaxkv.cache.batching import Shape, allocate_packed, reshaped
from jaxkv.cache.capacity import lengths_of
from jaxkv.cache.lifecycle import commit
from jaxkv.cache.state import Cache
from jaxkv.cache.step import Step, sampled_if
from jaxkv.identity.flat import Model
from jaxkv.placement import replicated
from jaxkv.scheduler.planning import needs_preemption, plan
from jaxkv.scheduler.policy import has_woken
from jaxkv.scheduler.queue import Action, Queue
from jaxkv.scheduler.recording import record_tokens
from jaxkv.scheduler.results import Finish
from jaxkv.scheduler.scoring import TokenScores, record_scores, token_scores
from jaxkv.status import Status


def open_step(cache: Cache, queue: Queue) -> tuple[Cache, Step]:
    """Allocates the planned step."""
    rows, index = queue.rows, iota(queue.sizes.token_budget)
    ends = running_total(rows.count)
    row = row_of(index, ends)
    positions = index + gather_clipped(rows.computed + rows.count - ends, row)
    tokens = queue.tokens_at(gather_clipped(rows.entry, row), positions)
    seqs = jnp.where(rows.count > 0, rows.slot, NONE)
    return allocate_packed(cache, seqs, jnp.where(index < ends[-1], tokens, 0), rows.count)


class Output(NamedTuple):
    """What a step gave, in shapes that do not depend on the step's."""

    logits: jax.Array | None  # float32[B, V] Of each row's last token.
    scores: TokenScores | None


@functools.partial(jax.jit, static_argnames=("shape", "scores"))
def forward(
    model: Model, cache: Cache, queue: Queue, step: Step, shape: Shape, scores: bool = False
) -> tuple[Cache, Output]:
    """Runs the model, which sees the step in this shape."""
    step, places = reshaped(cache, step, shape)
    if shape.packed and not scores:
        rows = queue.rows
        is_last = rows.computed + rows.count == queue.num_tokens(rows.entry)
        step = sampled_if(step, (is_last & (rows.count > 0)).any())
    cache, logits = _checked_output(model(cache, step), cache, shape)
    logits = replicated(logits.astype(jnp.float32))
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.manual_axes and mesh.auto_axes:
        # On a split vocabulary, the sampler would use collective permutes. Those can wait for
        # every device of the mesh, and so for ever once replicas have taken different branches.
        logits = jax.lax.with_sharding_constraint(logits, jax.P())
    last = gather_clipped(logits[:, -1], places) if shape.rows < len(places) else logits[:, -1]
    return cache, Output(last, token_scores(queue, logits) if scores else None)


def close_step(cache: Cache, queue: Queue, step: Step) -> tuple[Cache, Queue]:
    """Commits the step. A row keeps its count only if the cache took its tokens."""
    cache, rows, table = commit(cache, step), queue.rows, queue.table
    was_fed, computed = rows.count > 0, rows.computed + rows.count
    total = gather_clipped(table.computed, rows.entry) + rows.count
    # A model that returns some other cache would otherwise be fed the same tokens for ever.
    is_stuck = (step.status != int(Status.OK)) | (lengths_of(cache, rows.slot) != computed)
    queue = queue.replace(
        table=table.update(rows.entry, was_fed, computed=total),
        rows=rows.replace(computed=computed, count=jnp.where(is_stuck, 0, rows.count)),
    )
    return cache, queue.abandon(was_fed & is_stuck, int(Finish.REJECTED))


def record(cache: Cache, queue: Queue, output: Output, processed: jax.Array | None = None) -> Queue:
    """Keeps what `forward` gave. A decision is next, unless `plan_next` finds none needed."""
    if output.logits is not None:
        queue = record_tokens(queue, output.logits, cache.placement.platform, processed)
    if output.scores is not None:
        queue = record_scores(queue, output.scores)
    return queue.then(Action.DECIDE).replace(has_preempted=jnp.bool_(False), steps=queue.steps + 1)


def plan_next(cache: Cache, done: Queue, had_preempted: jax.Array) -> Queue:
    """Plans another step of the same rows, with no loop, if nothing calls for a decision."""
    queue, starved = plan(cache, done)
    # A prefill, and the step after a preemption, may have left room for an entry to start.
    has_changed = (done.rows.count.max() > 1) | had_preempted | done.rows.has_ended.any()
    is_stalled = needs_preemption(queue, starved) | ~queue.rows.count.any()
    must_decide = has_changed | has_woken(done) | is_stalled
    return queue.then(jnp.where(must_decide, int(Action.DECIDE), int(Action.STEP)))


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
