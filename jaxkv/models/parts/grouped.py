"""A dense layer with a weight for each expert, applied to rows that are sorted by expert."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike

from jaxkv._xla.loops import iota, sum_i32
from jaxkv._xla.shardings import typed_sharding, with_auto_axes
from jaxkv.products import ragged
from jaxkv.products.weights import first_of


class GroupedLinear(nnx.Module):
    """One `Linear` for each expert. The weight is `[experts, outputs, inputs]`.

    Attributes:
      split: The axis of the weight that a mesh splits.
    """

    def __init__(
        self,
        experts: int,
        inputs: int,
        outputs: int,
        *,
        bias: bool,
        split: int = ragged.OUTPUTS,
        dtype: DTypeLike,
        rngs: nnx.Rngs,
    ) -> None:
        weight = jax.random.normal(rngs.params(), (experts, outputs, inputs), dtype) * inputs**-0.5
        self.split = split
        self.weight = nnx.Param(weight)
        self.bias = nnx.Param(jnp.zeros((experts, outputs), dtype)) if bias else None

    def __call__(self, rows: jax.Array, experts: jax.Array, max_rows: int) -> jax.Array:
        """Maps `[rows, inputs]` to `float32[rows, outputs]`, each row by its own expert.

        Args:
          rows: Sorted by expert.
          experts: Each row's expert. A row whose number is past the last is skipped, and gives 0.
          max_rows: The most rows that one expert may have.
        """
        weight = self.weight.get_value()
        stack = jax.tree.leaves(first_of(weight))[0]
        is_for = experts[:, None] == iota(len(stack))[None]
        # JAX 0.10 cannot type a ragged product on explicit axes, so they are left to XLA.
        multiply = with_auto_axes(
            functools.partial(ragged.multiply, ragged.Layout(max_rows, self.split)),
            typed_sharding(stack, None, jax.typeof(stack).sharding.spec[1]),
        )
        y = multiply(rows.astype(weight.dtype), weight, sum_i32(is_for, axis=0))
        if self.bias is None:
            return y
        # The gradient of a gather would add floats in any order on a GPU.
        bias = self.bias[...].astype(jnp.float32)
        return y + jnp.dot(is_for.astype(jnp.float32), bias, precision=lax.Precision.HIGHEST)
