"""The public functions of `jaxkv.scheduler`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv.cache.arguments import int_array
from jaxkv.cache.attachments import (
    Embeddings,
    Form,
    checked_embeddings,
    checked_inputs,
    is_list_of_numbers,
)
from jaxkv.cache.state import Cache, checked_cache
from jaxkv.checks import whole_number
from jaxkv.config import CacheConfig
from jaxkv.drafting.drafter import Drafter, checked_drafter
from jaxkv.identity.flat import Model
from jaxkv.identity.hashing import bind
from jaxkv.placement import Placement
from jaxkv.sampling.biases import checked_biases
from jaxkv.sampling.parameters import GREEDY, Sampling, stages_of
from jaxkv.sampling.processors import Rules, checked_processor
from jaxkv.sampling.settings import USUAL_STAGES, Settings, Stages
from jaxkv.scheduler import handover, loop
from jaxkv.scheduler.extras import with_room_for
from jaxkv.scheduler.queue import Queue, Sizes, usual_token_budget, usual_token_capacity
from jaxkv.scheduler.reading import read_entries
from jaxkv.scheduler.requests import checked_prompts, checked_requests, one_for_each
from jaxkv.scheduler.results import Samples
from jaxkv.scheduler.submitting import add_requests
from jaxkv.scheduler.table import NEVER
from jaxkv.scheduler.vectors import checked_vectors
from jaxkv.slips import explains_slips

_OPTIONS_WITH_COLUMNS = {
    *("sampling", "stop_tokens", "logprobs", "top_logprobs", "processor", "inputs", "embeddings")
}


def init(
    config: CacheConfig,
    capacity: int = 64,
    *,
    max_seqs: int | None = None,
    token_capacity: int | None = None,
    token_budget: int | None = None,
    speculate: Drafter | None = None,
    extras: Any = None,
    **options: Any,
) -> Queue:
    """An empty queue, for caches with this config.

    Remove its samples before you drop it, or they hold their blocks until you `release` them.

    Args:
      config: Of the cache.
      capacity: The most samples that it holds: waiting, running, or ended and not yet removed.
      max_seqs: The most of the cache's slots that it takes. By default all. While it holds every
        slot, the work of `generate`, `score` or a second queue is `REJECTED`.
      token_capacity: The most tokens in all their prompts, and the most in all their
        `max_new_tokens`. By default `capacity * max_seq_len`, up to 4,194,304.
      token_budget: The most tokens in one step. By default 128 on a CPU and 1,024 elsewhere, or
        twice the rows if that is more.
      speculate: A drafter, as for `generate`. It lives on in the queue, as `queue.drafter`.
      extras: The model's extras for one token, or their shapes. Without them, the first `advance`
        makes room for those of `token_capacity` tokens, which changes the queue's structure.
      **options: `sampling`, `stop_tokens`, `logprobs`, `top_logprobs`, `processor`, `inputs` or
        `embeddings`, as later given to `submit`. They set no defaults. The first `submit` that uses
        a penalty, `min_tokens`, over 16 stop tokens or one of the others changes the queue's
        structure, and `advance` compiles again. The carry of a loop must have that structure from
        the start, and a `submit` under any `jit` needs it for `inputs`. Each sample gets room for
        the S vectors of these `embeddings`.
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
    form, vectors = _form_of(options.pop("inputs", None), options.pop("embeddings", None))
    if token_budget is None:
        token_budget = usual_token_budget(Placement.of().platform, rows, form.run)
    token_budget = whole_number("token_budget", token_budget)
    drafter, rows = checked_drafter(speculate), min(rows, token_budget)
    guesses = 0 if drafter is None else drafter.max_tokens
    sizes = Sizes(config, capacity, token_capacity, rows, token_budget, guesses=guesses)

    # A made-up request with these options shows what the queue needs. A field of `sampling` that
    # is set counts even if it is neutral, as it may be traced later.
    sampling = options.pop("sampling", GREEDY)
    names, biases = stages_of(sampling, counts_neutral=True), sampling.logit_bias
    biases = checked_biases(biases, len(biases) if isinstance(biases, list | tuple) else 1)
    asked = Stages(frozenset(names), biases=biases.tokens.shape[1])
    processor = checked_processor(options.pop("processor", None))
    ones = np.ones(np.shape(options.get("stop_tokens", ()))[:-1] or 1, np.int32)
    like = checked_requests(ones, ones, **options).to_samples(1, 1, processor).settings
    queue = _empty(sizes, USUAL_STAGES | asked, form, min(capacity * vectors, token_capacity), like)
    queue = with_room_for(queue, jax.eval_shape(lambda tree: tree, extras))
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
    keep: Any = False,
    inputs: Any = None,
    embeddings: Embeddings | None = None,
) -> tuple[Queue, jax.Array]:
    """Adds requests, which start in a later `advance` and give what `generate` would give.

    The options are those of `generate`, so pass a new key to each call. Requests are taken in
    order, each with all its samples. After the first that there is no room for, the rest are
    refused too: `remove` some samples, and submit those again. One whose `n * max_new_tokens` alone
    exceeds `token_capacity` is `REJECTED`. No id is given twice, so a queue is full for good after
    2,147,483,646 samples.

    It does not see the model. So a processor or vectors that do not fit that, or a `top_logprobs`
    above its vocabulary, raise in the next `advance`: go on from the queue that you had before. A
    bias for an id past the vocabulary has no effect.

    Args:
      queue: The queue.
      prompts: `int32[R, T]`, padded on the right.
      lengths: `int32[R]`. A row with -1 is padding, and is not submitted.
      max_new_tokens: One number or `int32[R]`, which may be traced.
      n: If given, each request gets so many samples, which share one prefill. Static.
      processor: A queue has one, which requests may use or not. Keep what differs between them in
        its state. Arrays that it closes over are compiled in. Those bound with
        `jax.tree_util.Partial` can change without compiling, but there is no room for requests with
        other arrays until the samples that use the present ones have ended.
      inputs: All unfinished requests of a queue have inputs of one structure, or none have any.
      embeddings: The room for vectors doubles as needed. Under `jit` it cannot: there the first
        call makes room for S vectors a sample, unless `init` has.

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
        keep=keep,
        inputs=inputs,
        logprobs=logprobs,
        top_logprobs=top_logprobs,
    )
    requests, vectors = checked_vectors(
        requests, embeddings, prompts.shape[1], queue.sizes.token_budget
    )
    processor = checked_processor(processor)
    samples = requests.to_samples(count, prompts.shape[1], processor)
    rules = None if processor is None else Rules.of(processor)
    shape = (len(prompts),) if n is None else (len(prompts), count)
    return add_requests(queue, prompts, samples, vectors, rules, shape)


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
      same_weights: As for `generate`. The check takes about one decode step, so pass True between
        updates if you advance a few steps at a time. Static.
    """
    _check_pair(cache, queue)
    steps = int_array("steps", NEVER if steps is None else steps, ())
    return _advance(*bind(model, cache, same_weights, queue.form), queue, steps)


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


@functools.partial(jax.jit, static_argnames=("sizes", "stages", "form", "vectors"))
def _empty(sizes: Sizes, stages: Stages, form: Form, vectors: int, like: Settings) -> Queue:
    return Queue.empty(sizes, stages, form, vectors).extend(like.stages, like.processing)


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


def _form_of(inputs: Any, embeddings: Any) -> tuple[Form, int]:
    """That of these options of `submit`, and the vectors that one of its requests may have."""

    def count_rows(tree: Any) -> int:
        leaves = jax.tree.leaves(tree, is_leaf=is_list_of_numbers)
        return next((len(leaf) for leaf in leaves if np.ndim(leaf)), 1)

    form = Form.of(checked_inputs(inputs, count_rows(inputs)), None)
    if (embeddings := checked_embeddings(embeddings, count_rows(embeddings))) is None:
        return form, 0
    _, count, features = embeddings.vectors.shape
    vector = jax.ShapeDtypeStruct((features,), embeddings.vectors.dtype)
    return form._replace(vector=vector, run=count * embeddings.bidirectional), count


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
