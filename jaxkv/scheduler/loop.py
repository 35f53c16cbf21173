"""Decisions, starts and steps, joined in one compiled loop."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxkv._xla.loops import one_of, sum_i32, while_loop
from jaxkv.cache.batching import Shape
from jaxkv.cache.state import Cache
from jaxkv.identity.flat import Model
from jaxkv.scheduler.extras import of_one_token, with_room_for
from jaxkv.scheduler.planning import fits_room, keep_guesses, shorten
from jaxkv.scheduler.queue import Action, Queue
from jaxkv.scheduler.shapes import StepKind, StepShapes, count_weights
from jaxkv.scheduler.speculation import note_next_rows, propose
from jaxkv.scheduler.starts import start_entries
from jaxkv.scheduler.steps import (
    Output,
    close_step,
    count_step,
    forward,
    open_step,
    plan_next,
    record,
)
from jaxkv.scheduler.table import NEVER

State = tuple[Cache, Queue]


def run(
    model: Model,
    cache: Cache,
    queue: Queue,
    steps: jax.Array | int = NEVER,
    forks: bool = True,
    rows: int | None = None,
    may_split: jax.Array | bool = True,
    keeps_extras: bool = True,
) -> State:
    """Runs until no entry is left, or until the next thing to do is a step too many.

    If the queue may score, all its entries must. With a host tier it also stops where a row has
    ended, so that the host can spill that row's blocks, and fetch for the next.

    Args:
      forks: Whether a request may have two samples.
      rows: The most entries that can run at once, if that is less than the queue's rows.
      may_split: Whether a step may leave some of its planned tokens to the next, to save padding.
      keeps_extras: Whether the queue gets room for any that the model gives.
    """
    platform = cache.placement.platform
    shapes = StepShapes.of(queue.sizes, rows or len(queue.rows), count_weights(model), platform)
    cache, may_split = cache.replace(tapes=()), False if queue.has_runs else may_split
    if keeps_extras:
        shape = shapes.scoring[0] if queue.sizes.scores else shapes.generating[0]
        queue = with_room_for(queue, describe_step(model, cache, queue, shape)[1])

    def goes_on(state: State) -> jax.Array:
        queue = state[1]
        decides = queue.action == int(Action.DECIDE)
        return (
            decides & ~(queue.rows.has_ended.any() & (queue.steps > 0))
            if queue.sizes.has_host
            else decides
        )

    def iteration(state: State) -> State:
        bare, sampler = state[1].split()
        cache, bare = start_entries(state[0], bare, forks)
        return run_steps(model, cache, bare.join(sampler), steps, shapes, may_split)

    # Each iteration but the last runs a step, which feeds the first-ranked entry a token or more.
    most = len(queue.table) * cache.config.max_seq_len + 1
    queue = queue.then(Action.DECIDE).replace(steps=jnp.int32(0))
    return while_loop(goes_on, iteration, (cache, queue), max_steps=most)


def describe_step(model: Model, cache: Cache, queue: Queue, shape: Shape) -> tuple[int, Any]:
    """The model's vocabulary, and the shapes of its extras for one token. It is only traced."""
    output = _open_and_run.eval_shape(model, cache, queue.split()[0], shape)
    return output.logits.shape[1], output.extras and of_one_token(output.extras.values)


@functools.partial(jax.jit, static_argnames="shape")
def _open_and_run(model: Model, cache: Cache, queue: Queue, shape: Shape) -> Any:
    cache, step = open_step(cache, queue)
    return forward(model, cache, queue, step, shape, queue.sizes.scores)[1]


def run_steps(
    model: Model,
    cache: Cache,
    queue: Queue,
    steps: jax.Array | int,
    shapes: StepShapes,
    may_split: jax.Array | bool = True,
) -> State:
    """Runs steps until one calls for a decision, or until the queue has counted so many."""
    scores = queue.sizes.scores
    every_shape = list(dict.fromkeys(shapes.scoring)) if scores else shapes.generating

    def goes_on(state: State) -> jax.Array:
        return (state[1].action == int(Action.STEP)) & (state[1].steps < steps)

    def iteration(state: State) -> State:
        bare, sampler = state[1].split()
        if scores:
            places = jnp.array([every_shape.index(shape) for shape in shapes.scoring], jnp.int32)
            index = places[bare.kind - int(StepKind.SCORE_LAST)]
        else:
            bare, index = _fit_step(bare, shapes, may_split)
            bare = note_next_rows(bare)
        cache, step = open_step(state[0], bare)

        def run_model(shape: Shape, cache: Cache) -> tuple[Cache, Output]:
            cache, output = forward(model, cache, bare, step, shape, scores)
            return cache, output._replace(logits=None) if scores else output

        def in_shape(shape: Shape, carry: tuple[Cache, Output]) -> tuple[Cache, Output]:
            cache, output = run_model(shape, carry[0])
            # XLA would give each shape's logits a layout of their own, unless they are flat.
            output = jax.tree.map(jnp.ravel, output)
            if not shape.is_tentative:
                output = output._replace(guess_logits=carry[1].guess_logits, tapes=carry[1].tapes)
            return cache, output

        runs = [functools.partial(in_shape, shape) for shape in every_shape]
        # The last shape is that for guesses, if there is one. It gives the most.
        _, like = jax.eval_shape(functools.partial(run_model, every_shape[-1]), cache)
        output = jax.tree.map(lambda leaf: jnp.zeros(leaf.size, leaf.dtype), like)
        if like.guess_logits is not None:  # Only a step that has written them reads them.
            output = output._replace(
                guess_logits=jax.lax.empty((like.guess_logits.size,), jnp.float32)
            )
        cache, output = one_of(index, runs, (cache, output), cache.placement.platform)
        output = jax.tree.map(lambda flat, leaf: flat.reshape(leaf.shape), output, like)
        queue = record(cache, count_step(cache, bare, step).join(sampler), output)
        cache = close_step(cache, queue, step, output.tapes)
        if output.logits is not None:
            queue = propose(cache, queue, shapes.room, output.logits.shape[1])
        return cache, plan_next(cache, queue, bare.has_preempted)

    most = len(queue.table) * cache.config.max_seq_len
    return while_loop(goes_on, iteration, (cache, queue), max_steps=most)


def _fit_step(
    queue: Queue, shapes: StepShapes, may_split: jax.Array | bool
) -> tuple[Queue, jax.Array]:
    """The step cut to its quickest shape, and that shape's index in `shapes.generating`.

    Without `may_split`, a shorter shape is taken only if it holds the whole step.
    """
    index, most = queue.kind, jnp.int32(queue.sizes.token_budget)
    if shapes.draft is not None:
        guesses = sum_i32(queue.guesses_fed)
        drafts = (guesses > 0) & fits_room(shapes.room, sum_i32(queue.rows.count), guesses)
        queue = keep_guesses(queue, drafts)
        index = jnp.where(drafts, shapes.generating.index(shapes.draft), index)
    if not shapes.shorter:
        return queue, index
    for shorter in reversed(shapes.shorter):
        serves = jnp.where(may_split, shorter.serves, shorter.tokens)
        suits = (queue.kind == int(StepKind.PREFILL)) & (sum_i32(queue.rows.count) <= serves)
        index = jnp.where(suits, shapes.generating.index(shorter.shape), index)
        most = jnp.where(suits, shorter.tokens, most)
    return shorten(queue, most), index
