"""One step in its phases: open it, run the model, count it, record its tokens, and commit it."""

import functools
import operator
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxkv._xla.loops import iota, locate, row_of, running_total
from jaxkv._xla.masked import NONE, gather_clipped, take_rows
from jaxkv.cache.batching import Shape, allocate_packed, reshaped
from jaxkv.cache.capacity import lengths_after
from jaxkv.cache.lifecycle import commit, commit_some
from jaxkv.cache.state import Cache
from jaxkv.cache.step import Step, allocation_of, sampled_if
from jaxkv.cache.taping import with_tapes
from jaxkv.identity.flat import Model
from jaxkv.placement import replicated
from jaxkv.scheduler.extras import StepExtras, keep_extras, list_extras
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
    counts = rows.count + queue.guesses_fed
    ends = running_total(counts)
    row = row_of(index, ends)
    positions = index + gather_clipped(rows.computed + counts - ends, row)
    tokens = queue.tokens_at(gather_clipped(rows.entry, row), positions)
    if queue.guesses is not None:
        nth = positions - gather_clipped(rows.computed + rows.count, row)
        tokens = jnp.where(nth < 0, tokens, gather_clipped(queue.guesses.tokens, (row, nth)))
    seqs = jnp.where(counts > 0, rows.slot, NONE)
    tokens = jnp.where(index < ends[-1], tokens, 0)
    return allocate_packed(cache, seqs, tokens, counts, queue.attachments(rows.entry))


class Output(NamedTuple):
    """What a step gave."""

    logits: jax.Array | None  # float32[B, V] Of each row's last own token.
    scores: TokenScores | None
    guess_logits: jax.Array | None = None  # float32[guesses, V] Row by row.
    tapes: Any = ()  # The cache's, which is handed on without them, so that its structure stays.
    extras: StepExtras | None = None


@functools.partial(jax.jit, static_argnames=("shape", "scores"))
def forward(
    model: Model, cache: Cache, queue: Queue, step: Step, shape: Shape, scores: bool = False
) -> tuple[Cache, Output]:
    """Runs the model, which sees the step in this shape."""
    step, places = reshaped(cache, step, shape)
    if shape.packed and not scores and not shape.is_tentative:
        rows = queue.rows
        is_last = rows.computed + rows.count == queue.num_tokens(rows.entry)
        step = sampled_if(step, (is_last & (rows.count > 0)).any())
    cache = with_tapes(model, cache, step)
    cache, logits, extras = _checked_output(model(cache, step), cache, shape)
    extras = None if extras is None else list_extras(queue, extras, places)
    logits = replicated(logits.astype(jnp.float32))
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.manual_axes and mesh.auto_axes:
        # On a split vocabulary, the sampler would use collective permutes. Those can wait for
        # every device of the mesh, and so for ever once replicas have taken different branches.
        logits = jax.lax.with_sharding_constraint(logits, jax.P())
    if shape.is_tentative:
        fed = queue.guesses_fed
        row, nth = locate(fed, iota(len(step.tokens) - 1))
        last_own = shape.num_logits - 1 - fed
        place, column = take_rows((places, last_own), row)
        own, guessed = (
            gather_clipped(logits, i) for i in [(places, last_own), (place, column + 1 + nth)]
        )
        return cache.replace(tapes=()), Output(own, None, guessed, cache.tapes, extras)
    last = gather_clipped(logits[:, -1], places) if shape.rows < len(places) else logits[:, -1]
    return cache, Output(last, token_scores(queue, logits) if scores else None, extras=extras)


def count_step(cache: Cache, queue: Queue, step: Step) -> Queue:
    """Counts the rows' own tokens as computed. A row keeps its count only if the cache has them.

    A decision is next, unless `plan_next` finds none needed.
    """
    rows, table, fed = queue.rows, queue.table, queue.guesses_fed
    was_fed, computed = rows.count > 0, rows.computed + rows.count
    totals = {"computed": gather_clipped(table.computed, rows.entry) + rows.count + fed}
    if queue.guesses is not None:
        totals["drafted"] = gather_clipped(table.drafted, rows.entry) + fed
    # A model that returns some other cache would otherwise be fed the same tokens for ever.
    is_stuck = (step.status != int(Status.OK)) | (lengths_after(cache, step) != computed + fed)
    queue = queue.then(Action.DECIDE).replace(
        table=table.update(rows.entry, was_fed, **totals),
        rows=rows.replace(computed=computed, count=jnp.where(is_stuck, 0, rows.count)),
        has_preempted=jnp.bool_(False),
        steps=queue.steps + 1,
    )
    return queue.abandon(was_fed & is_stuck, int(Finish.REJECTED))


def record(cache: Cache, queue: Queue, output: Output, processed: jax.Array | None = None) -> Queue:
    """Keeps what `forward` gave."""
    queue = keep_extras(queue, output.extras)
    if output.logits is not None:
        queue = record_tokens(
            queue, output.logits, output.guess_logits, processed, cache.placement.platform
        )
    return queue if output.scores is None else record_scores(queue, output.scores)


def close_step(cache: Cache, queue: Queue, step: Step, tapes: Any = ()) -> Cache:
    """Commits the rows' own tokens, and the guesses that `record` has accepted."""
    if queue.guesses is None:
        return commit(cache, step)
    kept = jnp.clip(queue.rows.computed - allocation_of(step).batch.starts, 0, step.counts)
    return commit_some(cache.replace(tapes=tapes), step, kept)


def plan_next(cache: Cache, done: Queue, had_preempted: jax.Array) -> Queue:
    """Plans another step of the same rows, with no loop, if nothing calls for a decision."""
    queue, starved = plan(cache, done)
    # A prefill, and the step after a preemption, may have left room for an entry to start.
    has_changed = (done.rows.count.max() > 1) | had_preempted | done.rows.has_ended.any()
    is_stalled = needs_preemption(queue, starved) | ~queue.rows.count.any()
    must_decide = has_changed | has_woken(done) | is_stalled
    return queue.then(jnp.where(must_decide, int(Action.DECIDE), int(Action.STEP)))


def _checked_output(output: Any, given: Cache, shape: Shape) -> tuple[Cache, jax.Array, Any]:
    if not (isinstance(output, tuple) and len(output) in (2, 3) and isinstance(output[0], Cache)):
        parts = output if isinstance(output, tuple) else (output,)
        got = ", ".join(type(part).__name__ for part in parts)
        raise TypeError(
            f"the model must return (cache, logits) or (cache, logits, extras), got ({got})"
        )
    if output[1].ndim != 3 or output[1].shape[:2] != (shape.rows, shape.num_logits):
        raise ValueError(
            f"the model's logits must have shape [{shape.rows}, {shape.num_logits}, vocab], got "
            f"{list(output[1].shape)}: compute them from step.last(x)"
        )
    extras = output[2] if jax.tree.leaves(output[2:]) else None
    for path, leaf in jax.tree.leaves_with_path(extras):
        if jnp.shape(leaf)[:2] != output[1].shape[:2]:
            raise ValueError(
                f"the model's extras{jax.tree_util.keystr(path)} must have shape [{shape.rows}, "
                f"{shape.num_logits}, ...], got {list(jnp.shape(leaf))}: compute them from "
                "step.last(x)"
            )
    before, after = (jax.tree.leaves((c.pages, c.states)) for c in (given, output[0]))
    if all(map(operator.is_, before, after)):
        message = "the model wrote no K or V and no state: return the cache that its layers give"
        warnings.warn(message, stacklevel=1)
    return output[0], output[1], jax.tree.map(jnp.asarray, extras)
