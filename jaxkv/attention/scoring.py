"""What is done to the product of a query and a key before the softmax."""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class Scoring(NamedTuple):
    """Static options of one attention call."""

    scale: float
    soft_cap: float | None

    def __call__(self, products: jax.Array) -> jax.Array:
        if self.soft_cap is None:
            return products * self.scale
        return self.soft_cap * jnp.tanh(products * (self.scale / self.soft_cap))
