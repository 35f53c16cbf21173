"""`score`: the logprobs of given texts, through the same queue as `generate`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv._xla.loops import iota
from jaxkv.cache.arguments import checked_salt
from jaxkv.cache.state import Cache, checked_cache
from jaxkv.checks import whole_number_or_none
from jaxkv.generation.host import eager
from jaxkv.generation.host.calls import Call
from jaxkv.generation.queue.arrivals import Arrivals
from jaxkv.generation.queue.loop import run
from jaxkv.generation.queue.reading import read_entries
from jaxkv.generation.requests import Requests, checked_prompts, on_host, one_for_each
from jaxkv.generation.results import Finish, Scores
from jaxkv.generation.whole import filled_queue
from jaxkv.identity.flat import Model
from jaxkv.identity.hashing import bind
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
    requests = Requests(lengths, limits, checked_salt(on_host(salt), len(tokens)), settings=None)
    flat, cache = bind(model, cache, same_weights)

    if eager.can_run_on_host(cache, flat, (tokens, vars(requests))):
        call = Call(cache.config, eager.rows_of(tokens, lengths), requests)
        result = functools.partial(_gathered, call, tokens.shape[1])
        return eager.run_call(flat, cache, call, result, token_budget)
    arrivals = requests.all_arrivals(1, tokens.shape[1], reserves=True)
    return _score(flat, cache, tokens, arrivals, token_budget)


def _gathered(call: Call, width: int) -> Scores:
    logprobs, ends = np.zeros((len(call.samples), width), np.float32), call.requests.lengths
    starts = ends - call.requests.limits
    for row, sample, start, end in zip(logprobs, call.samples, starts, ends, strict=True):
        row[start:end] = np.nan
        row[start:][: len(sample.logprobs)] = sample.logprobs
    finish = np.array([sample.finish for sample in call.samples], np.int32)
    is_greedy = np.array([sample.is_greedy for sample in call.samples]) & (finish == Finish.LENGTH)
    return Scores(logprobs, is_greedy, finish)  # type: ignore[arg-type]


@functools.partial(jax.jit, static_argnames="token_budget")
def _score(
    model: Model, cache: Cache, tokens: jax.Array, arrivals: Arrivals, token_budget: int | None
) -> tuple[Cache, Scores]:
    count, width = tokens.shape
    queue, entries = filled_queue(cache, tokens, arrivals, width, "prefix", token_budget)
    cache, queue = run(model, cache, queue, forks=False)
    starts, position = arrivals.prompt_length - arrivals.limit, iota(width)[None]
    out = read_entries(queue, entries, jnp.ones(count, bool), -starts, width)
    is_past_the_scores = position >= (starts + out.lengths)[:, None]
    is_nan = is_past_the_scores & (position < arrivals.prompt_length[:, None])
    assert queue.is_greedy is not None
    is_greedy = queue.is_greedy[entries] & (out.finish == int(Finish.LENGTH))
    return cache, Scores(jnp.where(is_nan, jnp.nan, out.logprobs), is_greedy, out.finish)
