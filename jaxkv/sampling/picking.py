"""The sampler's stages in order: bans, processor, biases, penalties, `min_tokens`, draw."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkv._xla.masked import NONE
from jaxkv.sampling.biases import add_biases
from jaxkv.sampling.draws import below_highest, draw, temper
from jaxkv.sampling.history import History
from jaxkv.sampling.penalties import Bans, ban, penalize
from jaxkv.sampling.processors import Rules
from jaxkv.sampling.settings import LOGPROBS, Settings


class Logprobs(NamedTuple):
    """What is reported of each token. k is `top_logprobs`, and may be 0."""

    chosen: jax.Array  # float32[B]
    top_tokens: jax.Array  # int32[B, k]
    top: jax.Array  # float32[B, k]

    @classmethod
    def empty(cls, size: int, k: int) -> "Logprobs":
        zeros = functools.partial(jnp.zeros, dtype=jnp.float32)
        return cls(zeros(size), jnp.full((size, k), NONE, jnp.int32), zeros((size, k)))


class Picked(NamedTuple):
    token: jax.Array  # int32[B]
    logprobs: Logprobs
    stops: jax.Array  # bool[B] Whether it is one of the row's stop tokens.
    failed: jax.Array  # bool[B] The logits were NaN or allowed nothing, so there is no token.
    state: Any  # The processor's, after the token.


def pick(
    logits: jax.Array,
    settings: Settings,
    history: History,
    mask: jax.Array,
    platform: str,
    rules: Rules | None = None,
    processed: jax.Array | None = None,
) -> Picked:
    """The next token of each row of `logits: float32[B, V]`. Rows outside the mask give any.

    A processor either runs here, by its `rules`, or has run already and gave `processed`.
    """
    stages, sampling, processing = settings.stages, settings.sampling, settings.processing
    check_top_logprobs(stages.top_logprobs, logits.shape[1])
    if rules is not None and processing is not None:
        processed = rules.logits(ban(logits, settings.bans, history.generated), processing, history)
    # A processor may have undone the bans.
    shaped = ban(logits if processed is None else processed, settings.bans, history.generated)
    shaped = add_biases(shaped, settings.biases)
    if "penalties" in stages.names:
        shaped = penalize(shaped, sampling, history, mask, platform)
    if "min_tokens" in stages.names:
        stops = Bans(settings.stop_tokens, sampling.min_tokens[:, None])
        going_on = ban(shaped, stops, history.generated)
        # A grammar that has come to its end allows nothing but a stop token.
        shaped = jnp.where((going_on == -jnp.inf).all(axis=1, keepdims=True), shaped, going_on)

    reported, failed = _normalize(below_highest(logits))
    shifted = below_highest(shaped)
    if shaped is not logits:
        failed |= jnp.isnan(shifted).any(axis=1)
    sampling = sampling.replace(temperature=jnp.where(mask, sampling.temperature, 0))
    keys = settings.keys if "draws" in stages.names else None
    token, weights = draw(shifted, sampling, keys, history.sample, history.generated, platform)

    others = {
        "sampling": lambda: jnp.log(weights) - jnp.log(weights.sum(axis=1, keepdims=True)),
        "tempered": lambda: _normalize(temper(below_highest(logits), sampling))[0],
    }
    for kind in sorted(others.keys() & stages.names):
        is_kind = settings.logprobs == LOGPROBS.index(kind)
        reported = jnp.where(is_kind[:, None], others[kind](), reported)
    chosen = jnp.take_along_axis(reported, token[:, None], axis=1, mode="clip")[:, 0]
    logprobs = Logprobs.empty(len(token), 0)._replace(chosen=chosen)
    if stages.top_logprobs:
        logprobs = Logprobs(chosen, *reversed(lax.top_k(reported, stages.top_logprobs)))
    return Picked(
        token=token,
        logprobs=logprobs,
        stops=(token[:, None] == settings.stop_tokens).any(axis=1),
        failed=failed,
        state=rules and processing and rules.states(processing, token),
    )


def _normalize(shifted: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The logprobs of logits that are `below_highest`, and `bool[B]`: the rows that have a NaN."""
    # Without the `where`, a CPU hands `exp` to its library of sums, which is several times slower.
    log_total = jnp.log(jnp.where(shifted == -jnp.inf, 0, jnp.exp(shifted)).sum(axis=1))
    return shifted - log_total[:, None], jnp.isnan(log_total)


def check_top_logprobs(top_logprobs: int, vocab: int) -> None:
    if top_logprobs > vocab:
        raise ValueError(
            f"top_logprobs must be at most the vocabulary's {vocab}, got {top_logprobs}"
        )
