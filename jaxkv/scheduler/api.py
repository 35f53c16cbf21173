"""The public functions of `jaxkv.scheduler`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv._xla.loops import when
from jaxkv.cache.arguments import int_array
from jaxkv.cache.state import Cache, checked_cache
from jaxkv.checks import whole_number
from jaxkv.config import CacheConfig
from jaxkv.drafting.drafter import Drafter, checked_drafter
from jaxkv.identity.flat import Model
from jaxkv.identity.hashing import bind
from jaxkv.placement import Placement
from jaxkv.sampling.parameters import GREEDY, Sampling, stages_of
from jaxkv.sampling.processors import Rules, checked_processor
from jaxkv.sampling.settings import USUAL_STAGES, Settings, Stages
from jaxkv.scheduler import arrivals, handover, loop
from jaxkv.scheduler.queue import Queue, Sizes, usual_token_budget, usual_token_capacity
from jaxkv.scheduler.reading import read_entries
from jaxkv.scheduler.requests import Requests, checked_prompts, checked_requests, one_for_each
from jaxkv.scheduler.results import Samples
from jaxkv.scheduler.table import FREE, NEVER, RUNNING, Table
from jaxkv.slips import explains_slips

_OPTIONS_WITH_COLUMNS = {"sampling", "stop_tokens", "logprobs", "top_logprobs", "processor"}


def init(
    config: CacheConfig,
    capacity: int = 64,
    *,
    max_seqs: int | None = None,
    token_capacity: int | None = None,
    token_budget: int | None = None,
    speculate: Drafter | None = None,
    **options: Any,
) -> Queue:
    """An empty queue, for caches with this config.

    Args:
      config: Of the cache.
      capacity: The most samples that it holds: waiting, running, or ended and not yet removed.
      max_seqs: The most of the cache's slots that it takes. By default all.
      token_capacity: The most tokens in all their prompts, and the most in all their
        `max_new_tokens`. By default `capacity * max_seq_len`, up to 4,194,304.
      token_budget: The most tokens in one step. By default 128 on a CPU and 1,024 elsewhere, or
        twice the rows if that is more.
      speculate: A drafter, as for `generate`. It lives on in the queue, as `queue.drafter`.
      **options: `sampling`, `stop_tokens`, `logprobs`, `top_logprobs` or `processor`, as later
        given to `submit`. They set no defaults. The first `submit` that uses a penalty or such an
        option changes the queue's structure, which the carry of a loop must have from the start.
    """
    if not isinstance(config, CacheConfig):
        raise TypeError(f"config must be a CacheConfig, got {type(config).__name__}")
    if unknown := set(options) - _OPTIONS_WITH_COLUMNS:
        raise TypeError(f"init() got an unexpected keyword argument {min(unknown)!r}")
    capacity = whole_number("capacity", capacity)
    if token_capacity is None:
        token_capacity = usual_token_capacity(config, capacity)
    token_capacity = whole_number("token_capacity", token_capacity, least=config.max_seq_len)
    rows = min(config.max_seqs, capacity)
    if max_seqs is not None:
        rows = min(rows, whole_number("max_seqs", max_seqs))
    if token_budget is None:
        token_budget = usual_token_budget(Placement.of().platform, rows)
    token_budget = whole_number("token_budget", token_budget)
    drafter, rows = checked_drafter(speculate), min(rows, token_budget)
    guesses = 0 if drafter is None else drafter.max_tokens
    sizes = Sizes(config, capacity, token_capacity, rows, token_budget, guesses=guesses)

    # A made-up request with these options shows what the queue needs. A field of `sampling` that
    # is set counts even if it is neutral, as it may be traced later.
    asked = Stages(frozenset(stages_of(options.pop("sampling", GREEDY), counts_neutral=True)))
    processor = checked_processor(options.pop("processor", None))
    ones = np.ones(np.shape(options.get("stop_tokens", ()))[:-1] or 1, np.int32)
    like = checked_requests(ones, ones, **options).to_samples(1, 1, processor).settings
    queue = _empty(sizes, USUAL_STAGES | asked, like)
    # They are copied, so that the queue can be donated.
    rules, drafter = jax.tree.map(jnp.array, (processor and Rules.of(processor), drafter))
    return queue.replace(rules=rules, drafter=drafter)


@explains_slips
def submit(
    queue: Queue,
    prompts: Any,
    lengths: Any,
    max_new_tokens: Any = 64,
    *,
    n: int | None = None,
    sampling: Sampling = GREEDY,
    key: jax.Array | None = None,
    stop_tokens: Any = (),
    salt: Any = None,
    logprobs: str = "model",
    top_logprobs: int = 0,
    processor: Any = None,
    priority: Any = 0,
) -> tuple[Queue, jax.Array]:
    """Adds requests, which start in a later `advance` and give what `generate` would give.

    The options are those of `generate`. Requests are taken in order, each with all its samples.
    After the first that there is no room for, the rest are refused too.

    Args:
      queue: The queue.
      prompts: `int32[R, T]`, padded on the right.
      lengths: `int32[R]`. A row with -1 is padding, and is not submitted.
      max_new_tokens: One number or `int32[R]`, which may be traced.
      n: If given, each request gets so many samples, which share one prefill. Static.
      processor: A queue has one, which requests may use or not. While any that use it are
        unfinished, there is no room for requests that bring it other arrays.

    Returns:
      The queue, and the samples' ids: `int32[R]`, or `int32[R, n]`. They are -1 for padding, and
      where there was no room.
    """
    queue = _checked_queue(queue)
    prompts, lengths = checked_prompts("prompts", prompts, lengths, pads=True)
    limits = one_for_each("max_new_tokens", max_new_tokens, len(prompts))
    if isinstance(limits, np.ndarray) and (limits < 0).any():
        raise ValueError(f"max_new_tokens must be at least 0, got {limits.min()}")
    count, capacity = whole_number("n", 1 if n is None else n), queue.sizes.capacity
    if count > capacity:
        raise ValueError(f"n must be at most the queue's capacity of {capacity}, got {n}")
    requests = checked_requests(
        lengths,
        limits,
        sampling=sampling,
        key=key,
        stop_tokens=stop_tokens,
        salt=salt,
        priority=priority,
        logprobs=logprobs,
        top_logprobs=top_logprobs,
    )
    processor = checked_processor(processor)
    samples = requests.to_samples(count, prompts.shape[1], processor)
    rules = None if processor is None else Rules.of(processor)
    _check_same_processor(queue, rules, samples)
    # Requests that the queue already serves then share one program.
    assert samples.settings is not None
    settings = samples.settings.extend(queue.settings.stages | samples.settings.stages)
    shape = (len(prompts),) if n is None else (len(prompts), count)
    return _submit(queue, prompts, samples.replace(settings=settings), rules, shape)


@explains_slips
def advance(
    model: Model, cache: Cache, queue: Queue, steps: Any = None, *, same_weights: bool = False
) -> tuple[Cache, Queue]:
    """Runs the batch, starting requests as there is room, for at most `steps` calls of the model.

    Unfinished samples keep their slots and blocks until the next call. If that has another model,
    they compute their history again, and go on.

    Args:
      model: As for `generate`.
      cache: The cache that the last call returned. Other sequences may use it in between.
      queue: The queue.
      steps: One number, which may be traced. With None it runs until every sample has ended.
      same_weights: As for `generate`. Static.
    """
    _check_pair(cache, queue)
    steps = int_array("steps", NEVER if steps is None else steps, ())
    return _advance(*bind(model, cache, same_weights), queue, steps)


def read(queue: Queue, ids: Any, *, width: int | None = None) -> Samples:
    """What the samples with these ids have produced so far. Changes nothing.

    An id of -1, or of a sample that was removed, reads as `REJECTED` with no tokens.

    Args:
      queue: The queue.
      ids: From `submit`, in any shape.
      width: How many tokens of each to return. Static. By default `max_seq_len`.
    """
    longest = _checked_queue(queue).sizes.config.max_seq_len
    width = whole_number("width", longest if width is None else width)
    return _read(queue, _checked_ids(ids), width)


def remove(cache: Cache, queue: Queue, ids: Any) -> tuple[Cache, Queue]:
    """Frees the places and the blocks of samples, finished or not. Unknown ids are ignored.

    What they computed stays in the prefix cache.
    """
    _check_pair(cache, queue)
    # The storage is left out, so that a call from outside `jit` does not copy it.
    bookkeeping = cache.replace(pages=None, states=None)
    bare, sampler = queue.split()
    bookkeeping, bare = _remove(bookkeeping, bare, _checked_ids(ids))
    return cache.replace(block_state=bookkeeping.block_state), bare.join(sampler)


@functools.partial(jax.jit, static_argnames=("sizes", "stages"))
def _empty(sizes: Sizes, stages: Stages, like: Settings) -> Queue:
    return Queue.empty(sizes, stages).extend(like.stages, like.processing)


@functools.partial(jax.jit, static_argnames="shape")
def _submit(
    queue: Queue, prompts: jax.Array, samples: Requests, rules: Rules | None, shape: tuple[int, ...]
) -> tuple[Queue, jax.Array]:
    assert samples.settings is not None
    queue = queue.extend(samples.settings.stages, samples.settings.processing)
    settings = samples.settings.extend(queue.settings.stages, queue.settings.processing)
    n = len(samples) // len(prompts)
    new = Table.of(queue.sizes.config, samples.replace(settings=settings), len(queue.outputs) // n)
    lacks_room = (arrivals.accept(queue, new, n) != (new.status != FREE)).any()
    queue = when(lacks_room, arrivals.compact, queue)
    mask = arrivals.accept(queue, new, n)
    if rules is not None:
        queue, may_join = _with_rules(queue, rules)
        mask &= may_join
    queue, ids = arrivals.append(queue, new, prompts.ravel(), mask)
    return when(arrivals.is_unsorted(queue), arrivals.sort_entries, queue), ids.reshape(shape)


def _with_rules(queue: Queue, rules: Rules) -> tuple[Queue, jax.Array]:
    """The queue with this processor's arrays, unless unfinished samples use others.

    Also returns whether the queue then has those arrays, so that the new requests may join.
    """
    assert queue.settings.processing is not None
    status = queue.table.status
    is_unused = ~(queue.settings.processing.is_on & (status != FREE) & (status <= RUNNING)).any()
    kept = jax.tree.map(functools.partial(jnp.where, is_unused), rules, queue.rules or rules)
    equal = jax.tree.map(lambda a, b: ((a == b) | ((a != a) & (b != b))).all(), rules, kept)
    return queue.replace(rules=kept), jnp.array(jax.tree.leaves(equal), bool).all()


@jax.jit
def _advance(model: Model, cache: Cache, queue: Queue, steps: jax.Array) -> tuple[Cache, Queue]:
    queue = handover.restart_stale(cache, handover.take_back(cache, queue))
    # A caller that counts steps expects each to do all that was planned.
    cache, queue = loop.run(model, cache, queue, steps, may_split=steps == NEVER)
    return cache, handover.hand_over(cache, queue)


@functools.partial(jax.jit, static_argnames="width")
def _read(queue: Queue, ids: jax.Array, width: int) -> Samples:
    entries, exists = queue.find(ids.ravel())
    samples = read_entries(queue, entries, exists, jnp.zeros_like(entries), width)
    return jax.tree.map(lambda leaf: leaf.reshape(*ids.shape, *leaf.shape[1:]), samples)


@jax.jit
def _remove(cache: Cache, queue: Queue, ids: jax.Array) -> tuple[Cache, Queue]:
    ids = jnp.append(ids.ravel(), jnp.int32(-1))  # An unknown id, so that the array is not empty.
    return handover.vacate(cache, handover.free_entries(handover.take_back(cache, queue), ids))


def _checked_queue(queue: Queue) -> Queue:
    if not isinstance(queue, Queue):
        raise TypeError(f"queue must be a Queue from scheduler.init, got {type(queue).__name__}")
    return queue


def _check_pair(cache: Cache, queue: Queue) -> None:
    if checked_cache(cache).config != _checked_queue(queue).sizes.config:
        raise ValueError("the queue was made for another config: use scheduler.init(cache.config)")


def _checked_ids(ids: Any) -> Any:
    if (isinstance(ids, list | tuple) and not ids) or getattr(ids, "size", None) == 0:
        return np.zeros(np.shape(ids), np.int32)
    return int_array("ids", ids, (), ("R",), ("R", "n"), ("calls", "R", "n"))


def _check_same_processor(queue: Queue, rules: Rules | None, samples: Requests) -> None:
    if rules is None or queue.rules is None:
        return

    def form(rules: Rules, settings: Any) -> Any:
        arrays = jax.tree.map(lambda x: (jnp.shape(x), jnp.result_type(x)), rules)
        states = jax.tree.map(lambda x: (x.shape[1:], x.dtype), settings.processing.state)
        return jax.tree.flatten((arrays, states))

    if form(rules, samples.settings) != form(queue.rules, queue.settings):
        raise ValueError(
            "a queue has one processor, and this one has other functions or shapes than the first. "
            "Define the functions once, and pass their arrays through jax.tree_util.Partial or "
            "keep them in the state"
        )
