"""`score`: the logprobs of given texts, through the same queue as `generate`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv._xla.loops import iota
from jaxkv.cache.state import Cache, checked_cache
from jaxkv.checks import whole_number_or_none
from jaxkv.engine import eager
from jaxkv.engine.handle import Handle
from jaxkv.identity.flat import Model
from jaxkv.identity.hashing import bind
from jaxkv.scheduler.loop import run
from jaxkv.scheduler.order import ragged_order
from jaxkv.scheduler.reading import read_entries
from jaxkv.scheduler.requests import Requests, checked_prompts, checked_requests, one_for_each
from jaxkv.scheduler.results import Finish, Scores
from jaxkv.scheduler.whole import fill_queue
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
    token_budget: int | None = None,
    same_weights: bool = False,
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
      token_budget: The most tokens in one step, as for `generate`. Static.
      same_weights: As for `generate`. Static.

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
    requests = checked_requests(lengths, limits, salt=salt, scores=True, reserves=True)
    flat, cache = bind(model, cache, same_weights)

    if eager.can_run_on_host(cache, flat, (tokens, requests)):
        rows = eager.rows_of(tokens, lengths)
        order = ragged_order("prefix", rows, requests.salt, cache.config.block_size)
        handle = Handle(rows, requests, order=order)
        result = functools.partial(_gather_scores, handle, tokens.shape[1])
        return eager.run_handle(flat, cache, handle, result, token_budget)[:2]
    return _score(flat, cache, tokens, requests.to_samples(1, tokens.shape[1]), token_budget)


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
    return Scores(logprobs, is_greedy, finish)  # type: ignore[arg-type]


@functools.partial(jax.jit, static_argnames="token_budget")
def _score(
    model: Model, cache: Cache, tokens: jax.Array, texts: Requests, token_budget: int | None
) -> tuple[Cache, Scores]:
    count, width = tokens.shape
    queue, entries = fill_queue(cache, tokens, texts, width, "prefix", token_budget, scores=True)
    cache, queue = run(model, cache, queue, forks=False)
    starts, position = texts.length - texts.limit, iota(width)[None]
    out = read_entries(queue, entries, jnp.ones(count, bool), -starts, width)
    is_past_the_scores = position >= (starts + out.lengths)[:, None]
    is_nan = is_past_the_scores & (position < texts.length[:, None])
    is_greedy = queue.table.is_greedy[entries] & (out.finish == int(Finish.LENGTH))
    return cache, Scores(jnp.where(is_nan, jnp.nan, out.logprobs), is_greedy, out.finish)
