"""A dense layer laid out for decoding."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

FEW_ROWS = 128  # Up to here a product is bound by reading the weight, not by arithmetic.


def project(x: jax.Array, weight: jax.Array) -> jax.Array:
    """`x[..., in] @ weight[out, in].T`, multiplied in the weight's dtype and summed in float32."""
    rows = x.reshape(-1, x.shape[-1]).astype(weight.dtype)
    if len(rows) <= FEW_ROWS:
        y = lax.platform_dependent(rows, weight, cpu=_weight_first, default=_rows_first)
    else:
        y = _rows_first(rows, weight)
    return y.reshape(*x.shape[:-1], len(weight))


def typed_sharding(like: jax.Array, *spec: Any) -> NamedSharding | None:
    """`spec` on the mesh of `like` if that has explicit axes, where ambiguous results need one."""
    mesh = jax.typeof(like).sharding.mesh
    return NamedSharding(mesh, PartitionSpec(*spec)) if mesh.explicit_axes else None


def _rows_first(a: jax.Array, b: jax.Array) -> jax.Array:
    sharding = typed_sharding(b, *(jax.typeof(x).sharding.spec[0] for x in (a, b)))
    inputs = ((1,), (1,)), ((), ())
    return lax.dot_general(a, b, inputs, preferred_element_type=jnp.float32, out_sharding=sharding)


def _weight_first(rows: jax.Array, weight: jax.Array) -> jax.Array:
    # XLA's CPU kernels repack their right operand on every call, so that must be the small one.
    # Without the barrier the transpose is folded into the product, which swaps them back.
    return lax.optimization_barrier(_rows_first(weight, rows)).T


class Linear(nnx.Module):
    """Maps `[..., inputs]` to `float32[..., outputs]`. The weight is `[outputs, inputs]`."""

    def __init__(
        self, inputs: int, outputs: int, *, bias: bool, dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        weight = jax.random.normal(rngs.params(), (outputs, inputs), dtype) * inputs**-0.5
        self.weight = nnx.Param(weight)
        self.bias = nnx.Param(jnp.zeros(outputs, dtype)) if bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        y = project(x, self.weight[...])
        if self.bias is None:
            return y
        return y + jnp.broadcast_to(self.bias[...].astype(y.dtype), y.shape)
