"""What a call of `generate` asks for: its arguments, checked and made into arrays."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxkv.cache.arguments import checked_key, checked_salt, int_array
from jaxkv.checks import whole_number
from jaxkv.config import CacheConfig
from jaxkv.generation.order import ORDERS
from jaxkv.generation.sampling import Sampling, per_request
from jaxkv.masked import NONE

GREEDY = Sampling(temperature=0.0)


class Requests(struct.PyTreeNode):
    prompts: jax.Array  # int32[R, T]
    lengths: jax.Array  # int32[R]
    limits: jax.Array  # int32[R] The most new tokens.
    salt: jax.Array  # uint32[R, 4]
    sampling: Sampling  # Each field [R].
    stop_tokens: jax.Array  # int32[stops]
    key: jax.Array
    max_new_tokens: int = struct.field(pytree_node=False)
    n: int = struct.field(pytree_node=False)
    order: str = struct.field(pytree_node=False)
    rows: int = struct.field(pytree_node=False)  # B
    token_budget: int = struct.field(pytree_node=False)


def checked_requests(
    config: CacheConfig,
    platform: str,
    prompts: Any,
    lengths: Any,
    max_new_tokens: int,
    n: int = 1,
    sampling: Sampling = GREEDY,
    key: Any = None,
    stop_tokens: Any = (),
    salt: Any = None,
    token_limits: Any = None,
    order: str = "prefix",
    token_budget: int | None = None,
) -> Requests:
    """The arguments of `generate`, which describes them."""
    prompts = int_array("prompts", prompts, ("R", "T"))
    requests, width = prompts.shape
    max_new_tokens, n = whole_number("max_new_tokens", max_new_tokens), whole_number("n", n)
    if order not in ORDERS:
        raise ValueError(f"order must be one of {ORDERS}, got {order!r}")
    sampling = per_request(sampling, requests)
    lengths = int_array("lengths", lengths, (requests,))
    if key is None and isinstance(sampling.temperature, jax.core.Tracer):
        lengths = jnp.where(sampling.temperature > 0, 0, lengths)  # And so they are rejected.
    elif key is None and sampling.temperature.any():
        raise ValueError("a temperature above 0 needs a key, such as key=jax.random.key(0)")
    if token_limits is None:
        token_limits = np.full(requests, max_new_tokens)

    rows = min(config.max_seqs, requests * n)
    if token_budget is None:
        token_budget = max(_usual_budget(platform), 2 * rows)
    rows = min(rows, whole_number("token_budget", token_budget))
    return Requests(
        prompts=prompts,
        lengths=lengths,
        limits=int_array("token_limits", token_limits, (requests,)),
        salt=checked_salt(salt, requests),
        sampling=sampling,
        stop_tokens=_checked_stop_tokens(stop_tokens),
        key=jax.random.key(0) if key is None else checked_key(key),
        max_new_tokens=max_new_tokens,
        n=n,
        order=order,
        rows=rows,
        token_budget=min(int(token_budget), rows * width),
    )


def _usual_budget(platform: str) -> int:
    """About the fewest tokens at which a prefill step is bound by arithmetic, not by memory."""
    return 128 if platform == "cpu" else 1024


def _checked_stop_tokens(tokens: Any) -> jax.Array:
    if isinstance(tokens, set | frozenset):
        tokens = sorted(tokens)
    is_empty = tokens is None or (np.size(tokens) == 0 if _is_array(tokens) else tokens in ((), []))
    return jnp.atleast_1d(int_array("stop_tokens", NONE if is_empty else tokens, ("K",), ()))


def _is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray | np.generic)
