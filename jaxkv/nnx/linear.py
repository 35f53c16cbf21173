"""A dense layer laid out for decoding."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxkv.products.dense import project


class Linear(nnx.Module):
    """Maps `[..., inputs]` to `float32[..., outputs]`. The weight is `[outputs, inputs]`."""

    def __init__(
        self, inputs: int, outputs: int, *, bias: bool, dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        weight = jax.random.normal(rngs.params(), (outputs, inputs), dtype) * inputs**-0.5
        self.weight = nnx.Param(weight)
        self.bias = nnx.Param(jnp.zeros(outputs, dtype)) if bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        y = project(x, self.weight.get_value())
        if self.bias is None:
            return y
        return y + jnp.broadcast_to(self.bias[...].astype(y.dtype), y.shape)
