"""`generate`: the scheduler, from start to finish, as one pure function."""

import inspect
import warnings
from typing import Any

import jax
from jax.tree_util import Partial, all_leaves

from jaxkv.cache.state import Cache, checked_cache
from jaxkv.generation.requests import GREEDY, Requests, checked_requests
from jaxkv.generation.run import Generation, Run
from jaxkv.generation.sampling import Sampling
from jaxkv.generation.scheduler import Model, advance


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
) -> tuple[Cache, Generation]:
    """Generates for any number of prompts, with continuous batching, in one compiled loop.

    It uses only empty slots, and leaves them empty. A sample depends on the model, its prompt,
    the key and its index `[request, sample]`; not on its neighbours, the order or the pool.

    Args:
      model: A pytree callable as `model(cache, step) -> (cache, logits[B, 1, vocab])`, on padded
        and packed steps: an NNX module, or `jax.tree_util.Partial(apply, params)`.
      cache: The cache. Its prefixes are reused, and new ones are left in it.
      prompts: `int32[R, T]`, padded on the right.
      lengths: `int32[R]`.
      max_new_tokens: The most new tokens of a sample. Static. Prompt and output together also
        stop at `max_seq_len`.
      n: Samples of each prompt, which share one prefill. Static.
      sampling: How tokens are picked. Greedy by default.
      key: A PRNG key, needed unless greedy.
      stop_tokens: A list of tokens that end a sample, and are included in it.
      salt: `uint32[4]` or `uint32[R, 4]`, from `make_salt`.
      token_limits: `int32[R]`: a lower limit than `max_new_tokens` for each request.
      order: In which requests start: "prefix", where those that share a prefix run together, or
        a fixed order of `batch_order`. Static.
      token_budget: The most tokens in one step. Static. By default 128 on a CPU and 1,024
        elsewhere, or twice the rows if that is more.

    Returns:
      The cache, and a `Generation` in the order of the prompts.
    """
    if not callable(model):
        raise TypeError(f"model must be callable as model(cache, step), got {type(model).__name__}")
    requests = checked_requests(
        checked_cache(cache).config,
        cache.placement.platform,
        prompts,
        lengths,
        max_new_tokens,
        n,
        sampling,
        key,
        stop_tokens,
        salt,
        token_limits,
        order,
        token_budget,
    )
    return _generate(_as_pytree(model, cache), cache, requests)


def _as_pytree(model: Model, cache: Cache) -> Model:
    """The model in a form whose weights cannot go stale in a compiled program."""
    if not all_leaves([model]):
        return model
    if inspect.ismethod(model) and not all_leaves([model.__self__]):
        return Partial(model.__func__, model.__self__)
    if not isinstance(jax.tree.leaves(cache)[0], jax.core.Tracer):
        warnings.warn(
            "the model is not a pytree, so every call of generate compiles anew. Pass "
            "jax.tree_util.Partial(apply, params) or an NNX module",
            stacklevel=3,
        )
    return Partial(lambda cache, step: model(cache, step))  # A new function, so it is traced anew.


@jax.jit
def _generate(model: Model, cache: Cache, requests: Requests) -> tuple[Cache, Generation]:
    cache, run = advance(model, cache, requests, Run.begin(cache, requests))
    return cache, run.result()
