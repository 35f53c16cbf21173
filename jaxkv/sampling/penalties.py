"""Penalties for tokens that a sample already has, and bans on those that it may not have."""

import jax
import jax.numpy as jnp
from flax import struct

from jaxkv._xla.loops import Items, for_items, iota
from jaxkv._xla.masked import at, gather_clipped
from jaxkv.sampling.history import History

FOREVER = 2**31 - 1


class Penalties(struct.PyTreeNode):
    """Zeros change nothing."""

    repetition: jax.Array  # float32[B] 0 stands for 1.
    presence: jax.Array  # float32[B]
    frequency: jax.Array  # float32[B]


class Bans(struct.PyTreeNode):
    """Tokens that are ruled out while an output is short, or `FOREVER`. Zeros change nothing."""

    tokens: jax.Array  # int32[B, bans]
    until: jax.Array  # int32[B, bans] or [B, 1] The length of the output at which a ban is lifted.


def penalized(
    logits: jax.Array, penalties: Penalties, history: History, mask: jax.Array, platform: str
) -> jax.Array:
    """`logits[B, V]` after the penalties, in the rows under the mask.

    The tokens are counted anew at each step. That costs less than attention over them does, and
    leaves no `[E, V]` counts to keep, or to rebuild after a preemption.
    """
    repetition = jnp.where(penalties.repetition > 0, penalties.repetition, 1)
    is_used = mask & ((repetition != 1) | (penalties.presence != 0) | (penalties.frequency != 0))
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
    logits -= penalties.frequency[:, None] * in_output
    return logits - penalties.presence[:, None] * jnp.minimum(in_output, 1)


def ban(logits: jax.Array, bans: Bans | None, generated: jax.Array) -> jax.Array:
    """`logits[B, V]`, with -inf for the tokens that outputs of these lengths may not get."""
    if bans is None:
        return logits
    rows = jnp.broadcast_to(iota(len(logits))[:, None], bans.tokens.shape)
    return at(logits, (rows, bans.tokens), generated[:, None] < bans.until).set(-jnp.inf)
