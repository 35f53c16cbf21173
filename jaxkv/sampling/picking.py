"""The sampler's stages in their order: bans, processor, penalties, `min_tokens`, and the draw."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkv.sampling.draws import below_highest, draw
from jaxkv.sampling.history import History
from jaxkv.sampling.penalties import Bans, ban, penalized
from jaxkv.sampling.processors import Rules
from jaxkv.sampling.settings import Settings


class Logprobs(NamedTuple):
    """What is reported of each token."""

    chosen: jax.Array  # float32[B]
    top_tokens: jax.Array | None  # int32[B, k]
    top: jax.Array | None  # float32[B, k]


class Picked(NamedTuple):
    token: jax.Array  # int32[B]
    logprobs: Logprobs
    stops: jax.Array  # bool[B] Whether it is one of the row's stop tokens.
    failed: jax.Array  # bool[B] The logits were NaN or allowed nothing, so there is no token.
    state: Any  # The processor's, after the token.


def pick(
    logits: jax.Array,
    settings: Settings,
    rules: Rules | None,
    history: History,
    mask: jax.Array,
    top_logprobs: int,
    platform: str,
) -> Picked:
    """The next token of each row of `logits: float32[B, V]`. Rows outside the mask give any."""
    check_top_logprobs(top_logprobs, logits.shape[1])
    shaped = ban(logits, settings.bans, history.generated)
    if rules is not None and settings.processing is not None:
        shaped = rules.logits(shaped, settings.processing, history)
        shaped = ban(shaped, settings.bans, history.generated)  # It may have undone them.
    if settings.penalties is not None:
        shaped = penalized(shaped, settings.penalties, history, mask, platform)
    if settings.min_tokens is not None:
        stops = Bans(settings.stop_tokens, settings.min_tokens[:, None])
        going_on = ban(shaped, stops, history.generated)
        # A grammar that has come to its end allows nothing but a stop token.
        shaped = jnp.where((going_on == -jnp.inf).all(axis=1, keepdims=True), shaped, going_on)

    own = below_highest(logits)
    # Without the `where`, a CPU hands `exp` to its library of sums, which is several times slower.
    log_total = jnp.log(jnp.where(own == -jnp.inf, 0, jnp.exp(own)).sum(axis=1))
    own -= log_total[:, None]
    shifted, failed = below_highest(shaped), jnp.isnan(log_total)
    if shaped is not logits:
        failed |= jnp.isnan(shifted).any(axis=1)
    draws = settings.draws
    if draws is not None:
        draws = draws.replace(temperature=jnp.where(mask, draws.temperature, 0))
    token, weights = draw(shifted, draws, history.sample, history.generated, platform)

    reported = own
    if settings.reports_draws is not None:
        drawn_from = jnp.log(weights) - jnp.log(weights.sum(axis=1, keepdims=True))
        reported = jnp.where(settings.reports_draws[:, None], drawn_from, own)
    chosen = jnp.take_along_axis(reported, token[:, None], axis=1, mode="clip")[:, 0]
    top, top_tokens = lax.top_k(reported, top_logprobs) if top_logprobs else (None, None)
    return Picked(
        token=token,
        logprobs=Logprobs(chosen, top_tokens, top),
        stops=(token[:, None] == settings.stop_tokens).any(axis=1),
        failed=failed,
        state=rules and settings.processing and rules.states(settings.processing, token),
    )


def check_top_logprobs(top_logprobs: int, vocab: int) -> None:
    if top_logprobs > vocab:
        raise ValueError(
            f"top_logprobs must be at most the vocabulary's {vocab}, got {top_logprobs}"
        )
