"""Decisions, starts and steps, joined in one compiled loop."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxkv._xla.loops import one_of, sum_i32, when, while_loop
from jaxkv.cache.batching import Shape
from jaxkv.cache.state import Cache
from jaxkv.generation.queue import starts
from jaxkv.generation.queue.decisions import decide
from jaxkv.generation.queue.planning import shortened
from jaxkv.generation.queue.shapes import StepShapes, count_weights
from jaxkv.generation.queue.state import Action, Queue, Schedule
from jaxkv.generation.queue.steps import close_step, forward, open_step, plan_next, record
from jaxkv.generation.queue.table import NEVER
from jaxkv.identity.flat import Model

State = tuple[Cache, Queue]


def run(
    model: Model, cache: Cache, queue: Queue, steps: jax.Array | int = NEVER, forks: bool = True
) -> State:
    """Runs until no entry is left, or until the next thing to do is a step too many.

    Without `forks`, no request may have two samples, and their code is left out.
    """
    rows, platform = len(queue.schedule.rows), cache.placement.platform
    shapes = StepShapes.of(queue.schedule, rows, count_weights(model), platform)

    def goes_on(state: State) -> jax.Array:
        schedule = state[1].schedule
        is_spent = (schedule.action == int(Action.STEP)) & (schedule.steps >= steps)
        return (schedule.action != int(Action.IDLE)) & ~is_spent

    def iteration(state: State) -> State:
        decided = decide(state[0], state[1].schedule)
        decided = when(decided[1].action == int(Action.ADMIT), lambda s: starts.admit(*s), decided)
        if forks:
            must_branch = decided[1].action == int(Action.BRANCH)
            decided = when(must_branch, lambda s: starts.branch(*s), decided)
        cache, schedule = decided
        return run_steps(model, cache, state[1].replace(schedule=schedule), steps, shapes)

    # Each step feeds the oldest entry a token or more. Between two steps, each entry can be
    # refused, and each row be started or fail to fork, only once.
    schedule = queue.schedule.then(Action.DECIDE).replace(steps=jnp.int32(0))
    entries = len(schedule.table)
    most = (entries * cache.config.max_seq_len + 1) * 2 * (len(schedule.rows) + 1) + entries
    return while_loop(goes_on, iteration, (cache, queue.replace(schedule=schedule)), max_steps=most)


def run_steps(
    model: Model, cache: Cache, queue: Queue, steps: jax.Array | int, shapes: StepShapes
) -> State:
    """Runs steps until one calls for a decision, or until the queue has counted so many."""
    every_shape = [*shapes.usual, *(shorter.shape for shorter in shapes.shorter)]

    def goes_on(state: State) -> jax.Array:
        schedule = state[1].schedule
        return (schedule.action == int(Action.STEP)) & (schedule.steps < steps)

    def iteration(state: State) -> State:
        queue, (schedule, index) = state[1], _fitted(state[1].schedule, shapes, steps == NEVER)
        cache, step = open_step(state[0], schedule)

        def in_shape(shape: Shape, carry: tuple[Cache, Any]) -> tuple[Cache, Any]:
            cache, output = forward(model, carry[0], schedule, step, shape)
            # XLA would give each shape's logits a layout of their own, unless they are flat.
            return cache, jax.tree.map(jnp.ravel, output)

        runs = [functools.partial(in_shape, shape) for shape in every_shape]
        _, like = forward.eval_shape(model, cache, schedule, step, every_shape[0])
        output = jax.tree.map(lambda leaf: jnp.zeros(leaf.size, leaf.dtype), like)
        cache, output = one_of(index, runs, (cache, output), cache.placement.platform)
        output = jax.tree.map(lambda flat, leaf: flat.reshape(leaf.shape), output, like)
        cache, schedule = close_step(cache, schedule, step)
        queue = record(cache, queue.replace(schedule=schedule), output)
        return cache, queue.replace(
            schedule=plan_next(cache, queue.schedule, schedule.has_preempted)
        )

    most = len(queue.schedule.table) * cache.config.max_seq_len
    return while_loop(goes_on, iteration, (cache, queue), max_steps=most)


def _fitted(
    schedule: Schedule, shapes: StepShapes, may_split: jax.Array | bool
) -> tuple[Schedule, jax.Array]:
    """The step cut to its quickest shape, and that shape's index. The usual shapes come first.

    A caller that counts steps expects each to do all that was planned. So without `may_split`,
    a shorter shape is taken only if it holds the whole step.
    """
    if not shapes.shorter:
        return schedule, schedule.shape
    index, most = schedule.shape, jnp.int32(schedule.token_budget)
    is_packed = jnp.array([shape.packed for shape in shapes.usual])[schedule.shape]
    for nth, shorter in reversed(list(enumerate(shapes.shorter, len(shapes.usual)))):
        serves = jnp.where(may_split, shorter.serves, shorter.tokens)
        suits = is_packed & (sum_i32(schedule.rows.count) <= serves)
        index, most = jnp.where(suits, nth, index), jnp.where(suits, shorter.tokens, most)
    return shortened(schedule, most), index
