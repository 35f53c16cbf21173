"""`score`: the logprobs of given texts, through the same queue as `generate`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv._xla.loops import iota
from jaxkv.blocks.attachments import Vectors
from jaxkv.cache.attachments import Embeddings, Form
from jaxkv.cache.state import Cache, checked_cache
from jaxkv.checks import whole_number_or_none
from jaxkv.engine import eager
from jaxkv.engine.handle import Handle
from jaxkv.identity.flat import Model
from jaxkv.identity.hashing import bind
from jaxkv.scheduler.loop import run
from jaxkv.scheduler.reading import read_entries
from jaxkv.scheduler.requests import Requests, checked_prompts, checked_requests, one_for_each
from jaxkv.scheduler.results import Finish, Scores
from jaxkv.scheduler.vectors import checked_vectors
from jaxkv.scheduler.whole import fill_queue, run_to_hold
from jaxkv.slips import explains_slips


@explains_slips
def score(
    model: Model,
    cache: Cache,
    tokens: Any,
    lengths: Any,
    starts: Any,
    *,
    salt: Any = None,
    keep: Any = False,
    token_budget: int | None = None,
    same_weights: bool = False,
    inputs: Any = None,
    embeddings: Embeddings | None = None,
) -> tuple[Cache, Scores]:
    """The model's logprob of each token of some texts, from a start on.

    What lies before a start is reused from the cache, and computed once if texts share it. No more
    than `token_budget` rows of logits exist at a time, however long a text is.

    Args:
      model: As for `generate`. It must give logits for all of `step.last(x)`.
      cache: The cache. The prefixes that this model made are reused, and the texts are left in it.
      tokens: `int32[R, T]`, padded on the right.
      lengths: `int32[R]`.
      starts: `int32[R]`, or one for all: the first position to score. Position 0 has nothing
        before it, and so gets 0. A start below 0 or past the length is `REJECTED`.
      salt: `uint32[4]` or `uint32[R, 4]`, from `make_salt`.
      keep: As for `generate`.
      token_budget: The most tokens in one step, as for `generate`. Static.
      same_weights: As for `generate`. Static.
      inputs, embeddings: As for `generate`. A text cannot end in a bidirectional run, as its last
        token is never fed: it is `REJECTED`.

    Returns:
      The cache, and `Scores` in the order of the texts.
    """
    cache = checked_cache(cache)
    tokens, lengths = checked_prompts("tokens", tokens, lengths)
    starts = one_for_each("starts", starts, len(tokens))
    token_budget = whole_number_or_none("token_budget", token_budget)
    is_valid = (starts >= 0) & (starts <= lengths) & (lengths <= cache.config.max_seq_len)
    lengths = lengths * is_valid.astype(np.int32)
    limits = (lengths - starts.clip(min=1)).clip(min=0)
    requests = checked_requests(
        lengths, limits, salt=salt, keep=keep, scores=True, reserves=True, inputs=inputs
    )
    requests, vectors = checked_vectors(requests, embeddings, tokens.shape[1], token_budget)
    if vectors is not None:
        requests = requests.replace(limit=limits * (requests.length > 0).astype(np.int32))
    flat, cache = bind(model, cache, same_weights, Form.of(requests.inputs, vectors))

    if eager.can_run_on_host(cache, flat, (tokens, requests, vectors)):
        handle = eager.make_handle(cache, tokens, requests, vectors, "prefix")
        result = functools.partial(_gather_scores, handle, tokens.shape[1])
        return eager.run_handle(flat, cache, handle, result, token_budget)[:2]
    texts = requests.to_samples(1, tokens.shape[1])
    return _score(
        flat, cache, tokens, texts, vectors, token_budget, run_to_hold(vectors, len(tokens))
    )


def _gather_scores(handle: Handle, width: int) -> Scores:
    logprobs, ends = np.zeros((len(handle.samples), width), np.float32), handle.requests.length
    starts = ends - handle.requests.limit
    for row, sample, start, end in zip(logprobs, handle.samples, starts, ends, strict=True):
        row[start:end] = np.nan
        row[start:][: len(sample.logprobs)] = sample.logprobs
    finish = np.array([sample.finish for sample in handle.samples], np.int32)
    is_greedy = np.array([sample.is_greedy for sample in handle.samples]) & (
        finish == Finish.LENGTH
    )
    extras = eager.gather_extras(handle, width, starts)
    return Scores(logprobs, is_greedy, finish, extras)  # type: ignore[arg-type]


@functools.partial(jax.jit, static_argnames=("token_budget", "longest_run"))
def _score(
    model: Model,
    cache: Cache,
    tokens: jax.Array,
    texts: Requests,
    vectors: Vectors | None,
    token_budget: int | None,
    longest_run: int,
) -> tuple[Cache, Scores]:
    count, width = tokens.shape
    queue, entries = fill_queue(
        cache, tokens, texts, width, "prefix", token_budget, True, None, vectors, longest_run
    )
    cache, queue = run(model, cache, queue, forks=False)
    starts, position = texts.length - texts.limit, iota(width)[None]
    out = read_entries(queue, entries, jnp.ones(count, bool), -starts, width)
    is_past_the_scores = position >= (starts + out.lengths)[:, None]
    is_nan = is_past_the_scores & (position < texts.length[:, None])
    is_greedy = queue.table.is_greedy[entries] & (out.finish == int(Finish.LENGTH))
    return cache, Scores(
        jnp.where(is_nan, jnp.nan, out.logprobs), is_greedy, out.finish, out.extras
    )
