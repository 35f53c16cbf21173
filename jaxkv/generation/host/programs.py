"""The programs that the host runs. Each takes and returns a cache and a queue, and one result.

Those that take a `Schedule` for the queue are shared by all settings of the sampler.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxkv._xla.loops import iota, sum_i32
from jaxkv._xla.masked import take_rows
from jaxkv.cache.batching import Shape
from jaxkv.cache.capacity import room
from jaxkv.cache.state import Cache
from jaxkv.cache.step import Step
from jaxkv.config import CacheConfig
from jaxkv.generation.queue import arrivals, decisions, handover, loop, planning, starts, steps
from jaxkv.generation.queue.reading import read_entries
from jaxkv.generation.queue.shapes import StepShapes
from jaxkv.generation.queue.state import Queue, Schedule
from jaxkv.generation.results import Samples
from jaxkv.identity.flat import Model
from jaxkv.sampling.settings import Settings

Outputs = tuple[Any, Any, Any]


class Sizes(NamedTuple):
    """The arguments of `Schedule.empty`."""

    config: CacheConfig
    capacity: int
    tokens: int
    rows: int
    token_budget: int
    scores: bool


class Upcoming(NamedTuple):
    """What is to be done next. It leaves the device as one array."""

    action: int
    shape: int = 0
    tokens: int = 0  # Of the next step.
    is_warm: int = False  # Whether some entry has a token already, or has hit a prefix.


class Report(NamedTuple):
    """All that the host needs to know after some steps."""

    next: Any  # The fields of `Upcoming`.
    used_blocks: Any
    ids: Any  # int32[E]
    samples: Samples  # Of every entry, with its newest tokens alone.
    is_greedy: Any


def widen(
    _: None, __: None, queue: Queue | None, like: Settings | None, *, sizes: Sizes, top: int
) -> Outputs:
    """The queue, or an empty one, with all the columns that requests with such settings use."""
    queue = Queue.around(Schedule.empty(*sizes)) if queue is None else queue
    return None, queue.widened(like, top), None


def append(_: None, queue: Queue, new: arrivals.Arrivals, tokens: jax.Array) -> Outputs:
    entries = arrivals.as_entries(queue.schedule, new)
    mask = arrivals.accepted(queue.schedule, entries, n=1)
    return None, *arrivals.appended(queue, entries, new.settings, tokens, mask)


def compact(_: None, queue: Queue) -> Outputs:
    return None, arrivals.compacted(queue), None


def mark(_: None, schedule: Schedule, ids: jax.Array, status: jax.Array) -> Outputs:
    return None, handover.marked(schedule, ids, status), None


def vacate(cache: Cache, schedule: Schedule) -> Outputs:
    return *handover.vacated(cache, schedule), None


def decide(cache: Cache, schedule: Schedule) -> Outputs:
    cache, schedule = decisions.decide(cache, schedule)
    return cache, schedule, _upcoming(schedule)


def admit(cache: Cache, schedule: Schedule) -> Outputs:
    return *starts.admit(cache, schedule), None


def branch(cache: Cache, schedule: Schedule) -> Outputs:
    return *starts.branch(cache, schedule), None


def shorten(_: None, schedule: Schedule, *, tokens: int) -> Outputs:
    return None, planning.shortened(schedule, tokens), None


def open_step(cache: Cache, schedule: Schedule) -> Outputs:
    cache, step = steps.open_step(cache, schedule)
    return cache, schedule, step


def forward(cache: Cache, schedule: Schedule, model: Model, step: Step, *, shape: Shape) -> Outputs:
    cache, output = steps.forward(model, cache, schedule, step, shape)
    return cache, schedule, output


def close_step(cache: Cache, schedule: Schedule, step: Step) -> Outputs:
    return *steps.close_step(cache, schedule, step), None


def record(cache: Cache, queue: Queue, output: Any) -> Outputs:
    return cache, steps.record(cache, queue, output), None


def run_steps(
    cache: Cache, queue: Queue, model: Model, count: jax.Array, *, shapes: StepShapes
) -> Outputs:
    queue = queue.replace(schedule=queue.schedule.replace(steps=jnp.int32(0)))
    return *loop.run_steps(model, cache, queue, count, shapes), None


def report(cache: Cache, queue: Queue, *, width: int) -> Outputs:
    schedule, table = queue.schedule, queue.schedule.table
    everything = iota(len(table)), jnp.ones(len(table), bool)
    samples = read_entries(queue, *everything, table.generated - width, width)
    samples = samples.replace(processor_state=None)
    used = cache.config.num_blocks - room(cache)
    return cache, queue, Report(_upcoming(schedule), used, table.id, samples, queue.is_greedy)


def processor_state(_: None, queue: Queue, entry: jax.Array) -> Outputs:
    assert queue.settings is not None and queue.settings.processing is not None
    return None, queue, take_rows(queue.settings.processing.state, entry)


def _upcoming(schedule: Schedule) -> jax.Array:
    is_warm = jnp.minimum((schedule.table.generated + schedule.table.cached).max(), 1)
    return jnp.stack([schedule.action, schedule.shape, sum_i32(schedule.rows.count), is_warm])


# All others only move integers about, or copy a block.
COMPUTE_HEAVY = forward, record, run_steps
COPYING_STATES = admit, branch, close_step
