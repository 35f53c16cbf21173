"""What one attention call asks of a backend, and the sums that all backends share."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from jaxkv.attention.storage.pages import Pages
from jaxkv.attention.storage.view import LayerView
from jaxkv.batch import Batch

# The highest score so far, before there is any. It is not -inf, whose distance from itself is NaN.
LOWEST = float(jnp.finfo(jnp.float32).min)


class AttentionOptions(struct.PyTreeNode):
    scale: float = struct.field(pytree_node=False)
    soft_cap: float | None = struct.field(pytree_node=False, default=None)
    needs_lse: bool = struct.field(pytree_node=False, default=False)
    score_mod: Callable[..., jax.Array] | None = None  # A pytree, written for one score.
    # Whether queries see as far as `Batch.last_visible`, which the step then has.
    bidirectional: bool = struct.field(pytree_node=False, default=False)

    def scale_and_cap(self, products: jax.Array) -> jax.Array:
        """Products of queries and keys, after the scale and the soft cap."""
        if self.soft_cap is None:
            return products * self.scale
        return self.soft_cap * jnp.tanh(products * (self.scale / self.soft_cap))

    def to_scores(
        self, products: jax.Array, head: jax.Array, q_position: jax.Array, k_position: jax.Array
    ) -> jax.Array:
        """What the softmax sees, from products of queries and keys. The arrays broadcast."""
        scores, score_mod = self.scale_and_cap(products), self.score_mod
        if score_mod is None:
            return scores
        return jnp.vectorize(lambda *one: score_mod(*one))(scores, head, q_position, k_position)


@dataclasses.dataclass(frozen=True)
class AttentionCall:
    """One layer's attention in one step, as one device sees it."""

    pages: Pages
    view: LayerView
    batch: Batch
    q: jax.Array  # [N, heads, D]
    heads: jax.Array  # int32[heads] Each query head's index in the whole model.
    options: AttentionOptions


class Normalizer(NamedTuple):
    """A softmax's denominator, `total * exp(highest)`.

    As one log-sum-exp it would lose `total` to rounding where scores are as large as a mask's -1e9.
    """

    highest: jax.Array  # The highest score, or LOWEST if there is none.
    total: jax.Array  # The sum of the weights relative to that: at least 1, or 0 if there is none.

    @property
    def lse(self) -> jax.Array:
        return self.highest + jnp.log(self.total)


def merge(
    out: jax.Array, own: Normalizer, other_out: jax.Array, other: Normalizer
) -> tuple[jax.Array, Normalizer]:
    """The output and its normalizer over two sets of keys, from those over each."""
    highest = jnp.maximum(own.highest, other.highest)
    weight, other_weight = (each.total * jnp.exp(each.highest - highest) for each in (own, other))
    total = weight + other_weight
    weighted = out * weight[..., None] + other_out * other_weight[..., None]
    return weighted / jnp.maximum(total, 1)[..., None], Normalizer(highest, total)


def add_sinks(out: jax.Array, lse: jax.Array, sinks: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`out[..., heads, D]` and `lse[..., heads]`, once `sinks[heads]` have joined the softmax.

    A sink has no value. It only takes its share of the weight from the keys.
    """
    joined = jnp.logaddexp(lse, jnp.broadcast_to(sinks.astype(lse.dtype), lse.shape))
    share_of_keys = jnp.exp(lse - jnp.where(joined == -jnp.inf, 0, joined))
    return out.astype(lse.dtype) * share_of_keys[..., None], joined
