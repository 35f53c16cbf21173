"""Tables of tokens and of positions, and Gemma 4's further embedding for each block."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxkv._xla.shardings import typed_sharding
from jaxkv.models.parts.mlp import ACTIVATIONS
from jaxkv.nnx.linear import Linear
from jaxkv.products.weights import Quantized


@dataclasses.dataclass(frozen=True, kw_only=True)
class VectorsConfig:
    """How a family treats the vectors that stand for tokens.

    Attributes:
      causal_full_layers: Whether a bidirectional run sees itself only in the window layers.
      token: The one whose own inputs each block gets for a vector.
    """

    causal_full_layers: bool = False
    token: int = 0


def build_table(rows: int, features: int, dtype: DTypeLike, rngs: nnx.Rngs) -> Linear:
    """An embedding table. It is a `Linear`, so that the tokens' can be the output head too."""
    return Linear(features, rows, bias=False, dtype=dtype, rngs=rngs)


def look_up(table: Linear, index: jax.Array) -> jax.Array:
    """The table's rows in float32, and NaN for an index that it does not have."""
    weight, spec = table.weight.get_value(), jax.typeof(index).sharding.spec

    def take(array: jax.Array) -> jax.Array:
        return array.at[index].get(mode="clip", out_sharding=typed_sharding(array, *spec))

    rows = jax.tree.map(take, weight)
    rows = rows.dequantize() if isinstance(rows, Quantized) else rows.astype(jnp.float32)
    return jnp.where(((index >= 0) & (index < weight.shape[0]))[..., None], rows, jnp.nan)


class BlockInputs(nnx.Module):
    """Makes each block's own small input, from the token and from its main embedding."""

    def __init__(
        self,
        vocab_size: int,
        features: int,
        num_blocks: int,
        width: int,
        *,
        norm_eps: float,
        dtype: DTypeLike,
        rngs: nnx.Rngs,
    ) -> None:
        self.width = width
        self.embedding = build_table(vocab_size, num_blocks * width, dtype, rngs)
        self.proj = Linear(features, num_blocks * width, bias=False, dtype=dtype, rngs=rngs)
        self.norm = nnx.RMSNorm(width, epsilon=norm_eps, rngs=rngs)

    def __call__(self, tokens: jax.Array, x: jax.Array) -> jax.Array:
        """`[blocks, *tokens.shape, width]`."""
        shape = *tokens.shape, -1, self.width
        own = look_up(self.embedding, tokens).reshape(shape) * self.width**0.5
        projected = self.norm(self.proj(x).reshape(shape) * x.shape[-1] ** -0.5)
        return jnp.moveaxis(own + projected, -2, 0) * 0.5**0.5


class BlockInputGate(nnx.Module):
    """What a block adds to the residual stream of its own input, which that stream gates."""

    def __init__(
        self,
        features: int,
        width: int,
        *,
        activation: str,
        norm_eps: float,
        dtype: DTypeLike,
        rngs: nnx.Rngs,
    ) -> None:
        linear = functools.partial(Linear, bias=False, dtype=dtype, rngs=rngs)
        self.activation = activation
        self.gate_proj = linear(features, width)
        self.down_proj = linear(width, features)
        self.norm = nnx.RMSNorm(features, epsilon=norm_eps, rngs=rngs)

    def __call__(self, x: jax.Array, block_input: jax.Array) -> jax.Array:
        gate = ACTIVATIONS[self.activation](self.gate_proj(x))
        return self.norm(self.down_proj(gate * block_input))
