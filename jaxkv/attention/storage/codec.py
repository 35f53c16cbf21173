"""Turns the key part and the value part of a token into what the pool holds, and back.

One invariant keeps sequences apart: **every value part in the pool is finite.** A weight of zero
then hides it, whoever wrote it. Where a token is not finite, its key part is stored as NaN and its
value part as 0, and the NaN reaches exactly the queries that see that token.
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


def encode(k: jax.Array, v: jax.Array, dtype: DTypeLike) -> tuple[Encoded, Encoded]:
    """Encodes two float32 `[N, H, D]`. A finite value stays finite, and saturates if it must."""
    is_integer = jnp.issubdtype(dtype, jnp.integer)
    largest = float(jnp.iinfo(dtype).max if is_integer else jnp.finfo(dtype).max)
    if k.shape == v.shape:
        finite = jnp.isfinite(k) & jnp.isfinite(v)
    else:
        finite = _is_finite_head(k) & _is_finite_head(v)

    def encoded(part: jax.Array, mark: float) -> Encoded:
        if jnp.dtype(dtype).itemsize > 1:
            values = jnp.where(finite, jnp.clip(part, -largest, largest), mark)
            return Encoded(values.astype(dtype), None)
        part = jnp.where(finite, part, 0)
        # The upper bound leaves room for rounding, so that `largest * scale` cannot overflow.
        most = float(_FLOAT32.max) / largest * (1 - 2**-20)
        scales = jnp.clip(jnp.abs(part).max(-1, keepdims=True) / largest, _FLOAT32.tiny, most)
        values = jnp.clip(part / scales, -largest, largest)
        values = jnp.round(values) if is_integer else values
        return Encoded(values.astype(dtype), jnp.where(finite.all(-1, keepdims=True), scales, mark))

    return encoded(k, jnp.nan), encoded(v, 0)


def decode(heads: Encoded) -> jax.Array:
    """The float32 `[..., D]` that `heads` stand for."""
    values = heads.values.astype(jnp.float32)
    return values if heads.scales is None else values * heads.scales


def as_stored(k: jax.Array, v: jax.Array, dtype: DTypeLike) -> tuple[jax.Array, jax.Array]:
    """Two float32 `[N, H, D]` after the rounding of a pool in `dtype`."""
    # Without the barrier, a GPU's compiler drops a conversion to float8 and back.
    keys, values = jax.lax.optimization_barrier(encode(k, v, dtype))
    return decode(keys), decode(values)


def decode_both(k: Encoded, v: Encoded) -> tuple[jax.Array, jax.Array]:
    """Both parts in float32, with NaN in both where the token was not finite."""
    keys, values = decode(k), decode(v)
    finite = ~jnp.isnan(keys) if keys.shape == values.shape else _is_finite_head(keys)
    return keys, jnp.where(finite, values, jnp.nan)


def make_safe(k: Encoded, v: Encoded) -> tuple[Encoded, Encoded]:
    """Holds parts from a file to the invariant. What `encode` made stays bit for bit."""
    finite = _is_finite_head(decode(v))

    def marked(part: jax.Array, mark: float) -> jax.Array:
        return jnp.where(finite, part, jnp.array(mark, part.dtype))

    def safe(part: Encoded, mark: float) -> Encoded:
        if part.scales is None:
            return Encoded(marked(part.values, mark), None)
        return Encoded(marked(part.values, 0), marked(part.scales, mark))

    return safe(k, jnp.nan), safe(v, 0)


def _is_finite_head(heads: jax.Array) -> jax.Array:
    return jnp.isfinite(heads).all(axis=-1, keepdims=True)
