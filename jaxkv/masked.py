"""Reads and writes that skip masked-out elements.

JAX wraps a negative index round to the end of the array, even with `mode="drop"`, and a `where`
over a pool copies it. So every conditional write masks its indices, here.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

NONE = -1  # No block, no slot, no entry.

Index = ArrayLike | tuple[ArrayLike, ...]


class _MaskedWrite:
    def __init__(self, array: jax.Array, index: Index, mask: ArrayLike) -> None:
        first, *rest = index if isinstance(index, tuple) else (index,)
        self._at = array.at[(jnp.where(mask, first, len(array)), *rest)]

    _OPTIONS: Any = {"mode": "drop", "wrap_negative_indices": False}  # noqa: RUF012

    def set(self, values: ArrayLike) -> jax.Array:
        return self._at.set(values, **self._OPTIONS)

    def add(self, values: ArrayLike) -> jax.Array:
        return self._at.add(values, **self._OPTIONS)

    def min(self, values: ArrayLike) -> jax.Array:
        return self._at.min(values, **self._OPTIONS)

    def max(self, values: ArrayLike) -> jax.Array:
        return self._at.max(values, **self._OPTIONS)


def at(array: jax.Array, index: Index, mask: ArrayLike) -> _MaskedWrite:
    """Like `array.at[index]`, but writes only where `mask` is true."""
    return _MaskedWrite(array, index, mask)


def peek(array: jax.Array, index: Index) -> jax.Array:
    """`array[index]`, clamped into range. The caller masks what an invalid index gave."""
    return array.at[index].get(mode="clip", wrap_negative_indices=False)


def after_reading(blocks: jax.Array, mask: jax.Array) -> jax.Array:
    """The same mask, for a write to the array that the valid `blocks` were read from.

    XLA copies an array that is read and then overwritten, unless the write depends on the read.
    """
    return mask & (blocks >= 0)
