"""What one attention call asks of a backend, besides its arrays."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import struct


class Options(struct.PyTreeNode):
    scale: float = struct.field(pytree_node=False)
    soft_cap: float | None = struct.field(pytree_node=False, default=None)
    needs_lse: bool = struct.field(pytree_node=False, default=False)
    score_mod: Callable[..., jax.Array] | None = None  # A pytree, written for one score.

    def scores(
        self, products: jax.Array, head: jax.Array, q_position: jax.Array, k_position: jax.Array
    ) -> jax.Array:
        """What the softmax sees, from products of queries and keys. The arrays broadcast."""
        if self.soft_cap is None:
            scores = products * self.scale
        else:
            scores = self.soft_cap * jnp.tanh(products * (self.scale / self.soft_cap))
        if self.score_mod is None:
            return scores
        score_mod = self.score_mod
        return jnp.vectorize(lambda *one: score_mod(*one))(scores, head, q_position, k_position)


def with_sinks(out: jax.Array, lse: jax.Array, sinks: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`out[..., heads, D]` and `lse[..., heads]`, once `sinks[heads]` have joined the softmax.

    A sink has no value. It only takes its share of the weight from the keys.
    """
    joined = jnp.logaddexp(lse, jnp.broadcast_to(sinks.astype(lse.dtype), lse.shape))
    share_of_keys = jnp.exp(lse - jnp.where(joined == -jnp.inf, 0, joined))
    return out.astype(lse.dtype) * share_of_keys[..., None], joined
