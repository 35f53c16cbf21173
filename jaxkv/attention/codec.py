"""Turns K and V into what the pool holds, and back.

One invariant keeps sequences apart: **every V in the pool is finite.** A weight of zero then
hides it, whoever wrote it. Where K or V is not finite, K is stored as NaN and V as 0, and the NaN
reaches exactly the queries that see that token.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

_FLOAT32 = jnp.finfo(jnp.float32)


class Encoded(NamedTuple):
    """Heads in the pool's dtype. With 8 bits, a head stands for `values * scales`."""

    values: jax.Array  # [..., D]
    scales: jax.Array | None  # float32[..., 1]


def encode(kv: jax.Array, dtype: DTypeLike) -> Encoded:
    """Encodes float32 `[N, 2, H, D]`. A finite value stays finite, and saturates if it must."""
    integer = jnp.issubdtype(dtype, jnp.integer)
    largest = float(jnp.iinfo(dtype).max if integer else jnp.finfo(dtype).max)
    finite = jnp.isfinite(kv[:, :1]) & jnp.isfinite(kv[:, 1:])
    if jnp.dtype(dtype).itemsize > 1:
        return Encoded(_marked(jnp.clip(kv, -largest, largest), finite).astype(dtype), None)
    kv = jnp.where(finite, kv, 0)
    # The upper bound leaves room for rounding, so that `largest * scale` cannot overflow.
    most = float(_FLOAT32.max) / largest * (1 - 2**-20)
    scales = jnp.clip(jnp.abs(kv).max(-1, keepdims=True) / largest, _FLOAT32.tiny, most)
    values = jnp.clip(kv / scales, -largest, largest)
    values = jnp.round(values) if integer else values
    return Encoded(values.astype(dtype), _marked(scales, finite.all(-1, keepdims=True)))


def decode(heads: Encoded) -> jax.Array:
    """The float32 `[..., D]` that `heads` stand for."""
    values = heads.values.astype(jnp.float32)
    return values if heads.scales is None else values * heads.scales


def made_safe(kv: Encoded) -> Encoded:
    """Holds foreign `[N, 2, H, D]` to the invariant. What `encode` made stays bit for bit."""
    finite = jnp.isfinite(decode(kv)[:, 1:]).all(axis=-1, keepdims=True)
    if kv.scales is None:
        return Encoded(_marked(kv.values, finite), None)
    values = jnp.where(finite, kv.values, jnp.zeros_like(kv.values))
    return Encoded(values, _marked(kv.scales, finite))


def _marked(kv: jax.Array, finite: jax.Array) -> jax.Array:
    return jnp.where(finite, kv, jnp.array([jnp.nan, 0], kv.dtype).reshape(1, 2, 1, 1))
