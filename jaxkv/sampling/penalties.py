"""Penalties for tokens that a sample already has, and bans on those that it may not have."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxkv._xla.loops import Items, for_items, iota
from jaxkv._xla.masked import at, gather_clipped
from jaxkv.sampling.history import History
from jaxkv.sampling.parameters import Sampling

FOREVER = 2**31 - 1


class Bans(NamedTuple):
    """Tokens that are ruled out while an output is short, or `FOREVER`."""

    tokens: Any  # int32[B, bans]
    until: Any  # int32[B, bans] or [B, 1] The length of the output at which a ban is lifted.


def penalize(
    logits: jax.Array, sampling: Sampling, history: History, mask: jax.Array, platform: str
) -> jax.Array:
    """`logits[B, V]` after the penalties, in the rows under the mask.

    The tokens are counted anew at each step. That costs less than attention over them does, and
    leaves no `[E, V]` counts to keep, or to rebuild after a preemption.
    """
    repetition, presence = sampling.repetition_penalty, sampling.presence_penalty
    frequency = sampling.frequency_penalty
    is_used = mask & ((repetition != 1) | (presence != 0) | (frequency != 0))
    first = jnp.where(repetition != 1, 0, history.prompt_length)
    ends = history.prompt_length + history.generated

    def count(tallies: jax.Array, items: Items) -> jax.Array:
        position = gather_clipped(first, items.row) + items.nth
        is_output = position >= gather_clipped(history.prompt_length, items.row)
        index = items.row, is_output.astype(jnp.int32), history.tokens_at(items.row, position)
        return at(tallies, index, items.mask).add(1)

    rows, vocab = logits.shape
    tallies = for_items(
        jnp.where(is_used, ends - first, 0),
        count,
        jnp.zeros((rows, 2, vocab), jnp.int32),
        platform=platform,
        most=rows * history.longest,
    )
    in_prompt, in_output = tallies[:, 0], tallies[:, 1].astype(jnp.float32)
    repeated = jnp.where(logits > 0, logits / repetition[:, None], logits * repetition[:, None])
    logits = jnp.where((in_prompt > 0) | (in_output > 0), repeated, logits)
    logits -= frequency[:, None] * in_output
    return logits - presence[:, None] * jnp.minimum(in_output, 1)


def ban(logits: jax.Array, bans: Bans, generated: jax.Array) -> jax.Array:
    """`logits[B, V]`, with -inf for the tokens that outputs of these lengths may not get."""
    if not bans.tokens.shape[1]:
        return logits
    rows = jnp.broadcast_to(iota(len(logits))[:, None], bans.tokens.shape)
    return at(logits, (rows, bans.tokens), generated[:, None] < bans.until).set(-jnp.inf)
