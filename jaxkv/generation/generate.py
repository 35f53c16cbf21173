"""`generate`: a batch of requests through the queue, from start to finish, as a pure function."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv.blocks.attachments import Vectors
from jaxkv.cache.attachments import Embeddings, Form
from jaxkv.cache.state import Cache, checked_cache
from jaxkv.checks import check_samples, whole_number, whole_number_or_none
from jaxkv.drafting.drafter import Drafter, checked_drafter
from jaxkv.engine import eager
from jaxkv.engine.probing import outputs_of
from jaxkv.identity.flat import Model
from jaxkv.identity.hashing import bind
from jaxkv.sampling.biases import check_in_vocabulary
from jaxkv.sampling.parameters import GREEDY, Sampling
from jaxkv.sampling.processors import Rules, checked_processor, snapshot
from jaxkv.scheduler import shapes
from jaxkv.scheduler.loop import run
from jaxkv.scheduler.order import checked_order
from jaxkv.scheduler.reading import read_entries
from jaxkv.scheduler.requests import Requests, checked_prompts, checked_requests, one_for_each
from jaxkv.scheduler.results import Generation, as_generation
from jaxkv.scheduler.vectors import checked_vectors
from jaxkv.scheduler.whole import fill_queue, run_to_hold
from jaxkv.slips import explains_slips


@explains_slips
def generate(
    model: Model,
    cache: Cache,
    prompts: Any,
    lengths: Any,
    max_new_tokens: int = 64,
    n: int = 1,
    sampling: Sampling = GREEDY,
    key: jax.Array | None = None,
    stop_tokens: Any = (),
    salt: Any = None,
    *,
    token_limits: Any = None,
    order: str = "prefix",
    token_budget: int | None = None,
    logprobs: str = "model",
    top_logprobs: int = 0,
    processor: Any = None,
    priority: Any = 0,
    keep: Any = False,
    speculate: Drafter | None = None,
    same_weights: bool = False,
    inputs: Any = None,
    embeddings: Embeddings | None = None,
) -> tuple[Cache, Generation]:
    """Generates for any number of prompts, with continuous batching.

    Under `jit` or `scan` it is one compiled loop. Called eagerly, it copies the pool once, and runs
    programs that the prompts' width, `max_new_tokens` and up to 16 stop tokens do not change. Parts
    of them compile when a call's samples first pass 1, 4, 16, ..., and for a new shaping option.

    It uses only empty slots, and leaves them empty. A sample depends on the model, its prompt,
    the key and its index `[request, sample]`. Its neighbours, the order and the pool change only
    the rounding of its logits, and so a token only at a near tie. A request that cannot run is
    `Finish.REJECTED`, and the others finish as usual.

    Args:
      model: A pytree callable as `model(cache, step) -> (cache, logits[B, 1, vocab])`, on padded
        and packed steps: a module of NNX or Equinox, or
        `jax.tree_util.Partial(apply, params)`. It may return a third value, its *extras*: a pytree
        of `[B, 1, ...]`. A plain function works too, but compiles again at each call.
      cache: The cache. The prefixes that this model made are reused, and new ones are left in it.
      prompts: `int32[R, T]`, padded on the right. R may be far more than the slots or pool hold.
      lengths: `int32[R]`.
      max_new_tokens: The most new tokens of a sample. Static. Prompt and output together also
        stop at `max_seq_len`.
      n: Samples of each prompt, which share one prefill. Static.
      sampling: How tokens are picked. Greedy by default.
      key: A PRNG key, needed unless greedy. With one for each request, a request draws what it
        would draw alone. A key that is not Threefry's, such as `rbg`, only seeds one that is.
      stop_tokens: Tokens that end a sample, and are included in it: a list, or `[R, stops]`
        padded with -1.
      salt: `uint32[4]` or `uint32[R, 4]`, from `make_salt`.
      token_limits: `int32[R]`: a lower limit than `max_new_tokens` for each request.
      order: In which requests start: "prefix", where those that share a prefix run together, or
        a fixed order of `batch_order`. Static.
      token_budget: The most tokens in one step. Static. By default 128 on a CPU and 1,024
        elsewhere, or twice the rows if that is more. Under `jit` on a CPU, a large model with
        prompts at least 512 wide gets 512. The default grows to hold a bidirectional run.
      logprobs: "model" for the model's own, "tempered" for those after the temperature alone, or
        "sampling" for those of the distribution that each token was drawn from. A greedy
        token has the model's own under "tempered", and 0 under "sampling". Static.
      top_logprobs: How many of the likeliest tokens to report at each place, from that same
        distribution and the likeliest first. A token that was cut has -inf. Static.
      processor: A `Processor`, or a bare `(logits, sample) -> logits`.
      priority: One integer or `int32[R]`. A lower one starts sooner and is preempted later.
        Equal ones go by `order`.
      keep: One bool or `bool[R]`: whether a request's prefix is evicted last, as for `release`.
      speculate: A drafter such as `SuffixDrafter()`, whose guesses let a step give several tokens.
        The samples are those of a run without it. The model must return `num_logits` logits for
        each row, as it does if it computes them from `step.last`.
      same_weights: True is your word that the model is that of the cache's last call. It saves
        the check, which under `jit` reads every weight once. Static.
      inputs: A pytree of `[R, ...]`, such as each request's adapter. The model sees its rows' as
        `step.inputs`. Requests share prefixes only if their inputs are equal.
      embeddings: Vectors that stand for some of the prompts' tokens.

    Returns:
      The cache, and a `Generation` in the order of the prompts.
    """
    cache = checked_cache(cache)
    prompts, lengths = checked_prompts("prompts", prompts, lengths)
    width, n = whole_number("max_new_tokens", max_new_tokens), whole_number("n", n)
    order, limits = checked_order(order), np.full(len(prompts), width, np.int32)
    if token_limits is not None:
        limits = one_for_each("token_limits", token_limits, len(prompts)).clip(0, width)
    token_budget = whole_number_or_none("token_budget", token_budget)
    requests = checked_requests(
        lengths,
        limits,
        reserves=True,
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
    check_samples(len(prompts), n)
    processor, drafter = checked_processor(processor), checked_drafter(speculate)
    requests, vectors = checked_vectors(requests, embeddings, prompts.shape[1], token_budget)
    form = Form.of(requests.inputs, vectors)
    flat, cache = bind(model, cache, same_weights, form)
    outputs = functools.partial(outputs_of, flat, cache, form)
    if requests.settings is not None and requests.settings.stages.biases:
        check_in_vocabulary(requests.settings.biases, outputs().vocab)

    if eager.can_run_on_host(cache, flat, (prompts, requests, vectors, drafter)):
        if processor is not None:
            processor = snapshot(processor, outputs().vocab, cache.config.max_seq_len)
        handle = eager.make_handle(
            cache, prompts, requests, vectors, order, n=n, processor=processor
        )

        def result() -> Generation:
            return as_generation(
                eager.gather_samples(handle, width), np.int32(handle.usage.steps), None
            )

        cache, out, drafter = eager.run_handle(flat, cache, handle, result, token_budget, drafter)
        return cache, out._replace(drafter=drafter)
    samples = requests.to_samples(n, prompts.shape[1], processor)
    rules = processor and Rules.of(processor).forget_traces()
    static = width, order, token_budget, run_to_hold(vectors, len(prompts))
    return _generate(flat, cache, prompts, samples, vectors, rules, drafter, *static)


@functools.partial(jax.jit, static_argnames=("width", "order", "token_budget", "longest_run"))
def _generate(
    model: Model,
    cache: Cache,
    prompts: jax.Array,
    samples: Requests,
    vectors: Vectors | None,
    rules: Rules | None,
    drafter: Drafter | None,
    width: int,
    order: str,
    token_budget: int | None,
    longest_run: int,
) -> tuple[Cache, Generation]:
    count, size = len(prompts), len(samples)
    if token_budget is None and _gains_by_long_steps(model, cache, prompts.shape[1]):
        token_budget = max(shapes.LONG_STEP, 2 * min(size, cache.config.max_seqs), longest_run)
    queue, entries = fill_queue(
        cache, prompts, samples, width, order, token_budget, False, drafter, vectors, longest_run
    )
    cache, queue = run(model, cache, queue.replace(rules=rules), forks=size > count)
    out = read_entries(queue, entries, jnp.ones(size, bool), jnp.zeros_like(entries), width)
    out = jax.tree.map(lambda x: x.reshape(count, -1, *x.shape[1:]), out)
    return cache, as_generation(out, queue.steps, queue.drafter)


def _gains_by_long_steps(model: Model, cache: Cache, prompt_width: int) -> bool:
    is_large = shapes.count_weights(model) >= shapes.LARGE_MODEL
    has_shorter_steps = cache.placement.tuning.pays_for_padding
    return is_large and has_shorter_steps and prompt_width >= shapes.LONG_STEP
