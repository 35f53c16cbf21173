"""The programs that the host runs, as one replica sees them.

Each takes a cache and a split queue, and returns them with one result. It gets None for any of
the three that it does not need, so that a new option of the sampler compiles only the sampler.
`close_and_propose` has the drafter in the sampler's place.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxkv._xla.loops import iota, sum_i32
from jaxkv._xla.masked import NONE, gather_clipped
from jaxkv.blocks.attachments import Vectors
from jaxkv.blocks.checkpoints import HOLDS
from jaxkv.blocks.latest_model import Identity
from jaxkv.blocks.transfers import Prompt, must_spill
from jaxkv.cache.attachments import Form
from jaxkv.cache.batching import Shape
from jaxkv.cache.capacity import room
from jaxkv.cache.inspection import stats
from jaxkv.cache.state import Cache, with_model
from jaxkv.cache.step import Step
from jaxkv.config import CacheConfig, groups_of
from jaxkv.identity.flat import Model
from jaxkv.sampling.settings import Stages
from jaxkv.scheduler import (
    arrivals,
    handover,
    loop,
    planning,
    recording,
    speculation,
    starts,
    steps,
    vectors,
)
from jaxkv.scheduler.extras import StepExtras
from jaxkv.scheduler.queue import Fetching, Queue, SamplerState, Sizes
from jaxkv.scheduler.reading import read_entries
from jaxkv.scheduler.requests import Requests
from jaxkv.scheduler.shapes import Room
from jaxkv.scheduler.table import FREE, Table

Outputs = tuple[Any, Any, Any, Any]

GAUGES = "cached_checkpoints", "kept_blocks", "host_blocks"  # Of `stats`, and of `Usage`.


class Report(NamedTuple):
    """All that the host needs to know after some steps. Few arrays are quick to read."""

    totals: Any  # int32[5] The steps and the most blocks in use since the last, and the `GAUGES`.
    entries: Any  # int32[E, 9] The id and status of each, its six counts, and `is_greedy`.
    newest: tuple[Any, ...]  # Each entry's last tokens, logprobs, top tokens and top logprobs.
    extras: StepExtras | None  # Those of a step come with its first report. The queue keeps none.


def switch_model(cache: Cache, _: None, __: None, identity: Identity) -> Outputs:
    return with_model(cache, identity), None, None, None


def empty(
    _: None, __: None, ___: None, *, sizes: Sizes, stages: Stages, form: Form, room: int
) -> Outputs:
    return None, *Queue.empty(sizes, stages, form, room).split(), None


def extend(_: None, queue: Queue, sampler: SamplerState, *, stages: Stages) -> Outputs:
    return None, *queue.join(sampler).extend(stages).split(), None


def append(
    _: None, queue: Queue, sampler: SamplerState, samples: Requests, tokens: jax.Array
) -> Outputs:
    new = Table.of(queue.sizes.config, samples)
    return (
        None,
        *arrivals.append(queue.join(sampler), new, tokens, new.status != FREE)[0].split(),
        None,
    )


def add_vectors(_: None, queue: Queue, __: None, ids: jax.Array, new: Vectors) -> Outputs:
    return None, vectors.add_vectors(queue, ids, new), None, None


def compact(_: None, queue: Queue, sampler: SamplerState) -> Outputs:
    return None, *arrivals.compact(queue.join(sampler)).split(), None


def remove(_: None, queue: Queue, __: None, ids: jax.Array) -> Outputs:
    return None, handover.free_entries(queue, ids), None, None


class Planned(NamedTuple):
    """What the host learns of the next step. Each field has a number for each replica."""

    kind: Any
    tokens: Any  # Without its guesses.
    guesses: Any
    awaited: Any = None  # With a host tier: the id of the entry that awaits a fetch, or NONE.
    must_spill: Any = None  # Likewise: whether the step could evict what the tier lacks.


def start(cache: Cache, queue: Queue, _: None, *, forks: bool) -> Outputs:
    """Also gives the fields of `Planned`, as one array."""
    cache, queue = starts.start_entries(cache, queue, forks)
    counts = map(sum_i32, (queue.rows.count, queue.guesses_fed))
    return cache, queue, None, jnp.stack([queue.kind, *counts, *_host_work(cache, queue)])


def _host_work(cache: Cache, queue: Queue) -> tuple[jax.Array, ...]:
    if queue.host is None or queue.fetching is None:
        return ()
    is_due = must_spill(cache.block_state, queue.host, most_taken(queue.sizes, 1))
    return queue.fetching.awaited, is_due.astype(jnp.int32)


def most_taken(sizes: Sizes, steps: int) -> tuple[int, int]:
    """The blocks and the checkpoints that so many steps can take, and the forks before them.

    A row that goes on reuses its own checkpoint, but for those that it holds.
    """
    blocks = steps * sizes.token_budget // sizes.config.block_size + 2 * sizes.rows
    return blocks * len(groups_of(sizes.config)), min(steps, HOLDS) * sizes.rows


def end_fetch(_: None, queue: Queue, __: None, is_done: jax.Array) -> Outputs:
    assert queue.fetching is not None
    done = Fetching(jnp.int32(NONE), queue.fetching.awaited)
    fetching = jax.tree.map(functools.partial(jnp.where, is_done > 0), done, queue.fetching)
    return None, queue.replace(fetching=fetching), None, None


def awaited_prompt(_: CacheConfig, queue: Queue) -> Prompt:
    """That of the entry which awaits a fetch. It is empty if there is no such entry."""
    assert queue.fetching is not None
    entry, is_there = queue.find(queue.fetching.awaited[None])
    prompt = starts.prompt_at(queue, entry[0])
    return prompt._replace(length=jnp.where(is_there, prompt.length, 0))


def open_step(cache: Cache, queue: Queue, _: None, limits: jax.Array) -> Outputs:
    """`limits` has the most tokens, and whether to keep the guesses."""
    queue = planning.keep_guesses(planning.shorten(queue, limits[0]), limits[1] > 0)
    cache, step = steps.open_step(cache, queue)
    return cache, speculation.note_next_rows(queue), None, step


def forward(
    cache: Cache, queue: Queue, _: None, model: Model, step: Step, *, shape: Shape, scores: bool
) -> Outputs:
    cache, output = steps.forward(model, cache, queue, step, shape, scores)
    return cache, steps.count_step(cache, queue, step), None, output


def ready_ids(_: None, queue: Queue, __: None) -> Outputs:
    ids = gather_clipped(queue.table.id, queue.rows.entry)
    return None, queue, None, jnp.where(recording.ready_rows(queue), ids, NONE)


def next_logits(_: None, queue: Queue, __: None, output: steps.Output) -> Outputs:
    assert output.logits is not None
    rows = iota(len(queue.rows))
    return None, queue, None, recording.next_logits(queue, output.logits, output.guess_logits, rows)


def record(
    cache: Cache, queue: Queue, sampler: SamplerState, output: steps.Output, processed: Any
) -> Outputs:
    return cache, *steps.record(cache, queue.join(sampler), output, processed).split(), None


def close_step(cache: Cache, queue: Queue, _: None, step: Step) -> Outputs:
    return steps.close_step(cache, queue, step), queue, None, None


def close_and_propose(
    cache: Cache, queue: Queue, drafter: Any, step: Step, tapes: Any, room: jax.Array, *, vocab: int
) -> Outputs:
    """One program, as a launch costs more than the drafter. `room` has the fields of a `Room`."""
    cache = steps.close_step(cache, queue, step, tapes)
    limits = Room(room[0].astype(jnp.int32), room[1].astype(jnp.int32), room[2])
    queue = speculation.propose(cache, queue.replace(drafter=drafter), limits, vocab)
    return cache, queue.replace(drafter=None), queue.drafter, None


def run_loop(
    cache: Cache, queue: Queue, sampler: SamplerState, model: Model, count: jax.Array, *, rows: int
) -> Outputs:
    """All the phases, for so many steps of entries that generate."""
    generating = queue.join(sampler).replace(sizes=queue.sizes._replace(scores=False))
    cache, done = loop.run(model, cache, generating, count, rows=rows, keeps_extras=False)
    return cache, *done.replace(sizes=queue.sizes).split(), None


def report(
    cache: Cache, queue: Queue, sampler: SamplerState, extras: StepExtras | None, *, width: int
) -> Outputs:
    table, zero = queue.table, jnp.int32(0)
    everything = iota(len(table)), jnp.ones(len(table), bool)
    out = read_entries(queue.join(sampler), *everything, table.generated - width, width)
    counts = (
        table.generated,
        table.cached,
        table.stateless,
        table.computed,
        table.drafted,
        table.accepted,
    )
    peak = jnp.maximum(queue.peak_blocks, cache.config.num_blocks - room(cache))
    now = stats(cache)
    result = Report(
        totals=jnp.stack([queue.steps, peak, *(getattr(now, name) for name in GAUGES)]),
        entries=jnp.stack(
            [table.id, table.status, *counts, table.is_greedy.astype(jnp.int32)], axis=1
        ),
        newest=(out.tokens, out.logprobs, out.top_tokens, out.top_logprobs),
        extras=extras,
    )
    return cache, queue.replace(steps=zero, peak_blocks=zero), sampler, result


READ_BY_THE_HOST = start, ready_ids, report
# All others only move integers about, or copy a block.
COMPUTE_HEAVY = forward, next_logits, record, close_and_propose, run_loop
COPYING_STATES = start, close_step
HASHING_VECTORS = start, open_step
# Others get the queue's guesses only in a step that checks some, as each array slows a launch.
WITH_GUESSES = start, open_step, next_logits, close_and_propose, run_loop
# The model's own program is not among these, so that more room for vectors does not compile it.
WITH_VECTORS = add_vectors, compact, start, open_step, run_loop
_ON_THE_QUEUE = add_vectors, remove, end_fetch, ready_ids, next_logits
WITHOUT_CACHE = *_ON_THE_QUEUE, extend, append, compact
WITHOUT_SAMPLER = *_ON_THE_QUEUE, start, open_step, forward, close_step
