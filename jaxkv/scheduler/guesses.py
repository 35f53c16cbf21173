"""What a queue keeps of its drafter's guesses, and of how they have fared."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct

from jaxkv._xla.masked import NONE

_PRIOR = 1.0  # A new sample is trusted as if so many guesses had come true, as often as promised.


class Guesses(struct.PyTreeNode):
    """One row for each of the queue's. It stays when the sample leaves, so mind `id`."""

    id: jax.Array  # int32[B] The sample that the drafter was last shown in this row.
    length: jax.Array  # int32[B] The tokens that it then had, which the guesses follow.
    tokens: jax.Array  # int32[B, max_tokens]
    chances: jax.Array  # float32[B, max_tokens] As the drafter gave them; 0 where it has no guess.
    chosen: jax.Array  # int32[B] How many of them are worth the model's time.
    fed: jax.Array  # int32[B] How many the next step has, after the row's own token.
    entry: jax.Array  # int32[B] The entry that gets a token in this step, or NONE.
    # Of late, the guesses that came true, and as many as should have by their chances.
    hits: jax.Array  # float32[B]
    promised: jax.Array  # float32[B]

    @classmethod
    def none(cls, rows: int, max_tokens: int) -> Self:
        return cls(
            **{name: jnp.full(rows, NONE, jnp.int32) for name in ("id", "entry")},
            **{name: jnp.zeros(rows, jnp.int32) for name in ("length", "chosen", "fed")},
            **{name: jnp.zeros(rows, jnp.float32) for name in ("hits", "promised")},
            tokens=jnp.full((rows, max_tokens), NONE, jnp.int32),
            chances=jnp.zeros((rows, max_tokens), jnp.float32),
        )

    @property
    def trust(self) -> jax.Array:
        """`float32[B]`: the factor by which the drafter's chances have been off."""
        return (self.hits + _PRIOR) / (self.promised + _PRIOR)
