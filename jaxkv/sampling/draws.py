"""Temperature, the cuts, and the random draw."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkv._xla.loops import branch, iota, loops_freely, short_loop, sum_i32, varying
from jaxkv.sampling.parameters import Sampling

_BITS = 30  # The float32 values from 0 to 1 differ in their lowest 30 bits.


class Keys(NamedTuple):
    """Where each row's random numbers come from."""

    bits: Any  # uint32[B, 2] The data of a Threefry key.
    stream: Any  # int32[B] Tells apart the requests that were given one key.


def below_highest(logits: jax.Array) -> jax.Array:
    """`logits[B, V]` less each row's highest. An infinite logit becomes 0, and the others -inf.

    A row with a NaN, or with no logit above -inf, gets a NaN.
    """
    highest = logits.max(axis=1, keepdims=True)
    return jnp.where(logits == jnp.inf, 0, logits - highest)


def greedy(shifted: jax.Array) -> jax.Array:
    """The argmax of logits that are `below_highest`. A CPU does not vectorise `argmax` itself."""
    return jnp.where(shifted < 0, shifted.shape[1], iota(shifted.shape[1])[None]).min(axis=1)


def draw(
    shifted: jax.Array,
    sampling: Sampling,
    keys: Keys | None,
    sample: jax.Array,
    place: jax.Array,
    platform: str,
) -> tuple[jax.Array, jax.Array]:
    """A token for each row, and the `[B, V]` weights that it was drawn in proportion to.

    Args:
      shifted: Logits that are `below_highest`.
      keys: None if every row is greedy.
      sample, place: `int32[B]`: the sample's index and the token's, which pick the random numbers.
    """
    best = greedy(shifted)

    def all_greedy() -> tuple[jax.Array, jax.Array]:
        return varying((best, (iota(shifted.shape[1])[None] == best[:, None]).astype(jnp.float32)))

    if keys is None:
        return all_greedy()
    is_random = sampling.temperature > 0

    def some_random() -> tuple[jax.Array, jax.Array]:
        weights = jnp.exp(temper(shifted, sampling))
        cut = _lowest_kept(weights, sampling, is_random, platform)
        weights = jnp.where(weights >= cut[:, None], weights, 0)
        path = jnp.stack([keys.stream, sample, place], axis=1)
        tokens = jax.vmap(_draw)(_keys(keys.bits, path, platform), weights)
        weights = jnp.where(is_random[:, None], weights, all_greedy()[1])
        return varying((jnp.where(is_random, tokens, best), weights))

    return lax.cond(is_random.any(), some_random, all_greedy)


def temper(logits: jax.Array, sampling: Sampling) -> jax.Array:
    """`logits[B, V]` over each row's temperature. A greedy row keeps its own."""
    return logits / jnp.where(sampling.temperature > 0, sampling.temperature, 1)[:, None]


def _keys(bits: jax.Array, path: jax.Array, platform: str) -> jax.Array:
    """`[B]`: each row's key, with the numbers of its `path[B, 3]` folded in."""

    def fold(nth: jax.Array, keys: jax.Array) -> jax.Array:
        return jax.vmap(jax.random.fold_in)(keys, path[:, nth])

    keys = jax.random.wrap_key_data(bits, impl="threefry2x32")
    return short_loop(path.shape[1], fold, keys, path.shape[1], platform)


def _draw(key: jax.Array, weights: jax.Array) -> jax.Array:
    """An index in proportion to `weights[V]`: first a run of about sqrt(V), then one of those.

    Gumbel noise rather than a cumulative sum, so that rounding matters only at a near tie.
    """
    width = 1 << len(weights).bit_length() // 2
    runs = jnp.pad(weights, (0, -len(weights) % width)).reshape(-1, width)
    noise = jax.random.gumbel(key, (width + len(runs),), jnp.float32)
    run = lax.argmax(jnp.log(runs.sum(axis=1)) + noise[width:], 0, jnp.int32)
    return run * width + lax.argmax(jnp.log(runs[run]) + noise[:width], 0, jnp.int32)


def _lowest_kept(weights: jax.Array, cuts: Sampling, mask: jax.Array, platform: str) -> jax.Array:
    """`[B]`: the weight below which tokens are cut. The likeliest token's weight is 1."""
    weights = weights[:, None]

    def count_from(lowest: jax.Array) -> jax.Array:
        return sum_i32(weights >= lowest[..., None], axis=2)

    def mass_from(lowest: jax.Array) -> jax.Array:
        return jnp.where(weights >= lowest[..., None], weights, 0).sum(axis=2)

    count = cuts.top_k[:, None]
    by_k = _highest_cut(mask & (cuts.top_k > 0), lambda c: count_from(c) >= count, platform)
    mass = cuts.top_p[:, None] * mass_from(by_k[:, None])
    by_p = _highest_cut(mask & (cuts.top_p < 1), lambda c: mass_from(c) >= mass, platform)
    return jnp.maximum(jnp.maximum(by_k, by_p), cuts.min_p)


def _highest_cut(
    wanted: jax.Array, keeps_enough: Callable[[jax.Array], jax.Array], platform: str
) -> jax.Array:
    """The highest float32 in 0 .. 1 that keeps enough, or 0 in rows where no cut is `wanted`.

    Floats from 0 up are ordered as their bits are, so a search of the bits finds it exactly, with
    no sort. A GPU pays for launches rather than arithmetic, and so tries seven cuts in each pass.
    """
    per_pass = 1 if loops_freely(platform) else 3

    def try_bits(done: jax.Array, bits: jax.Array) -> jax.Array:
        shift = _BITS - per_pass * (done + 1)
        cuts = bits[:, None] | (iota(2**per_pass - 1)[None] + 1) << shift
        passed = sum_i32(keeps_enough(cuts.view(jnp.float32)), axis=1)
        return bits | jnp.where(wanted, passed, 0) << shift

    def search(bits: jax.Array) -> jax.Array:
        return short_loop(_BITS // per_pass, try_bits, bits, _BITS // per_pass, platform)

    bits = branch(wanted.any(), search, jnp.zeros_like(wanted, jnp.int32), platform)
    return jnp.minimum(bits.view(jnp.float32), 1)
