"""From logits to tokens."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax

from jaxkv.loops import fori_loop, iota, varying, when


class Sampling(struct.PyTreeNode):
    """How to pick each token. A pytree, so a change of value compiles nothing.

    Each field is one number for all requests, or `[R]`, one for each. They apply in this order,
    and tokens that tie at a cut are all kept.

    Attributes:
      temperature: Divides the logits. 0 is greedy, whatever the other fields say.
      top_k: Keeps the k likeliest tokens. 0 keeps all.
      top_p: Keeps the fewest likeliest tokens whose probabilities reach p. 1 keeps all.
      min_p: Keeps the tokens at least `min_p` times as likely as the likeliest. 0 keeps all.
    """

    temperature: Any = 1.0
    top_k: Any = 0
    top_p: Any = 1.0
    min_p: Any = 0.0


def per_request(sampling: Sampling, requests: int) -> Sampling:
    """The same settings, with every field a checked `[R]` array."""
    if not isinstance(sampling, Sampling):
        raise TypeError(f"sampling must be a jaxkv.Sampling, got {type(sampling).__name__}")
    return Sampling(
        temperature=_checked("temperature", sampling.temperature, requests, np.float32, np.inf),
        top_k=_checked("top_k", sampling.top_k, requests, np.int32, 2**31 - 1),
        top_p=_checked("top_p", sampling.top_p, requests, np.float32, 1),
        min_p=_checked("min_p", sampling.min_p, requests, np.float32, 1),
    )


def sample(
    logits: jax.Array, sampling: Sampling, keys: Callable[[], jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """A token for each row of `logits[B, V]`, and its logprob before temperature.

    `keys` makes a key for each row, and is paid for only if some row is not greedy.
    """
    logits = logits.astype(jnp.float32)
    shifted, is_random = logits - logits.max(axis=1, keepdims=True), sampling.temperature > 0
    # This is argmax, which a CPU does not vectorise.
    greedy = jnp.where(shifted < 0, logits.shape[1], iota(logits.shape[1])[None]).min(axis=1)

    def draw() -> jax.Array:
        weights = jnp.exp(shifted / jnp.where(is_random, sampling.temperature, 1)[:, None])
        weights = jnp.where(weights >= _lowest_kept(weights, sampling)[:, None], weights, 0)
        return jnp.where(is_random, jax.vmap(_draw)(keys(), weights), greedy)

    tokens = lax.cond(is_random.any(), lambda: varying(draw()), lambda: varying(greedy))
    chosen = jnp.take_along_axis(shifted, tokens[:, None], axis=1)[:, 0]
    return tokens, chosen - jnp.log(jnp.exp(shifted).sum(axis=1))


def _draw(key: jax.Array, weights: jax.Array) -> jax.Array:
    """An index in proportion to `weights[V]`: first a run of about sqrt(V), then one of those.

    Gumbel noise rather than a cumulative sum, so that rounding matters only at a near tie.
    """
    width = 1 << len(weights).bit_length() // 2
    runs = jnp.pad(weights, (0, -len(weights) % width)).reshape(-1, width)
    noise = jax.random.gumbel(key, (width + len(runs),), jnp.float32)
    run = lax.argmax(jnp.log(runs.sum(axis=1)) + noise[width:], 0, jnp.int32)
    return run * width + lax.argmax(jnp.log(runs[run]) + noise[:width], 0, jnp.int32)


def _lowest_kept(weights: jax.Array, sampling: Sampling) -> jax.Array:
    """`[B]`: the weight below which tokens are cut. The likeliest token's weight is 1."""

    def count_from(cut: jax.Array) -> jax.Array:
        return (weights >= cut[:, None]).sum(axis=1, dtype=jnp.int32)

    def mass_from(cut: jax.Array) -> jax.Array:
        return jnp.where(weights >= cut[:, None], weights, 0).sum(axis=1)

    by_k = _highest_cut(sampling.top_k > 0, lambda cut: count_from(cut) >= sampling.top_k)
    mass = sampling.top_p * mass_from(by_k)
    by_p = _highest_cut(sampling.top_p < 1, lambda cut: mass_from(cut) >= mass)
    return jnp.maximum(jnp.maximum(by_k, by_p), sampling.min_p)


def _highest_cut(wanted: jax.Array, keeps_enough: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """The highest float32 in 0 .. 1 that keeps enough, or 0 in rows where no cut is `wanted`.

    Floats from 0 up are ordered as their bits are, so 30 passes find it exactly, with no sort.
    """

    def try_bit(done: jax.Array, bits: jax.Array) -> jax.Array:
        higher = bits | jnp.int32(1 << 29) >> done
        return jnp.where(wanted & keeps_enough(higher.view(jnp.float32)), higher, bits)

    def bisect(bits: jax.Array) -> jax.Array:
        return fori_loop(30, try_bit, bits, max_steps=30)

    # With the count known, a GPU does not wait for the host at each pass.
    bits = when(wanted.any(), bisect, jnp.zeros_like(wanted, jnp.int32))
    return jnp.minimum(bits.view(jnp.float32), 1)


def _checked(name: str, value: Any, requests: int, dtype: Any, highest: float) -> Any:
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))
    xp: Any = jnp if is_traced else np
    array = xp.asarray(value)
    if array.shape not in ((), (requests,)):
        raise ValueError(f"{name} must have shape [] or [{requests}], got {list(array.shape)}")
    kinds = (jnp.integer,) if dtype is np.int32 else (jnp.integer, jnp.floating)
    if not any(jnp.issubdtype(array.dtype, kind) for kind in kinds):
        expected = "an integer" if dtype is np.int32 else "a number"
        raise TypeError(f"{name} must be {expected}, got {value!r}")
    if not is_traced and not np.all((array >= 0) & (array <= highest) & np.isfinite(array)):
        expected = "between 0 and 1" if highest == 1 else "finite and at least 0"
        hint = " (0 keeps all tokens)" if name == "top_k" else ""
        raise ValueError(f"{name} must be {expected}{hint}, got {value}")
    return xp.broadcast_to(array.astype(dtype), (requests,))
