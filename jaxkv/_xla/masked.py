"""Reads and writes that skip masked-out elements.

JAX wraps a negative index round to the end of the array, even with `mode="drop"`, and a `where`
over a pool copies it. So every conditional write masks its indices, here.
"""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxkv._xla.tuning import tuning_for

NONE = -1  # No block, no slot, no entry.

Indexer = ArrayLike | tuple[ArrayLike, ...]
Tree = TypeVar("Tree")


class _MaskedWrite:
    def __init__(self, array: jax.Array, index: Indexer, mask: ArrayLike) -> None:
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


def at(array: jax.Array, index: Indexer, mask: ArrayLike) -> _MaskedWrite:
    """Like `array.at[index]`, but writes only where `mask` is true."""
    return _MaskedWrite(array, index, mask)


def gather_clipped(array: jax.Array, index: Indexer) -> jax.Array:
    """`array[index]`, clamped into range. The caller masks what an invalid index gave."""
    return array.at[index].get(mode="clip", wrap_negative_indices=False)


def take_rows(tree: Tree, index: Indexer) -> Tree:
    """`gather_clipped` on each leaf of a pytree."""
    return jax.tree.map(lambda leaf: gather_clipped(leaf, index), tree)


def put_rows(tree: Tree, index: Indexer, mask: ArrayLike, values: Tree) -> Tree:
    """Sets the rows at `index` under the mask, in each leaf of a pytree."""
    return jax.tree.map(lambda leaf, new: at(leaf, index, mask).set(new), tree, values)


def select_rows(mask: jax.Array, chosen: Any, otherwise: Any) -> Any:
    """`jnp.where` along the first axis of two pytrees, by `mask[n]`."""

    def select(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.where(jnp.expand_dims(mask, range(1, a.ndim)), a, b)

    return jax.tree.map(select, chosen, otherwise)


def at_least_two(mask: jax.Array, items: Tree) -> tuple[jax.Array, Tree]:
    """`mask[n]` and a pytree of `[n, ...]`, with a masked-out second item if n is 1.

    XLA turns a scatter of one item into a read and a write, and may then copy the whole array.
    """
    if len(mask) > 1:
        return mask, items
    return jnp.pad(mask, (0, 1)), jax.tree.map(lambda x: jnp.concatenate([x, x]), items)


def after_reading(values: jax.Array, mask: jax.Array) -> jax.Array:
    """`mask` unchanged, for a write to the array that the integer `values` were read from.

    XLA copies an array that is read and then overwritten, unless the write depends on the read.
    An odd number is never 0, so this adds that dependency and changes no value.
    """
    return mask & (values | 1 != 0)


def first_bit(tree: Any) -> jax.Array:
    """An `int32[]` that depends on every leaf that holds numbers, for `after_reading`."""
    leaves = (x for x in jax.tree.leaves(tree) if not jnp.issubdtype(x.dtype, jax.dtypes.extended))
    return sum(
        (x.ravel()[0].astype(bool).astype(jnp.int32) for x in leaves if x.size), jnp.int32(0)
    )


def wait_for(pools: Tree, result: jax.Array, platform: str) -> tuple[Tree, jax.Array]:
    """`pools` and `result` unchanged, but later writes to the pools now wait for `result`.

    Where a write might overtake the reads that make `result`, XLA copies the pool.
    """
    if not tuning_for(platform).drops_barriers:
        return jax.lax.optimization_barrier((pools, result))
    # The CPU compiler of JAX 0.10 drops that barrier. It keeps a write that is out of range, and
    # so does nothing, if its index depends on `result`.
    first = result[(0,) * result.ndim]
    nowhere = jnp.array([-1, -2], jnp.int32) - (first == 0).astype(jnp.int32)

    def touched(pool: jax.Array) -> jax.Array:
        return at(pool, (nowhere, *[0] * (pool.ndim - 1)), True).set(jnp.zeros((), pool.dtype))

    return jax.tree.map(touched, pools), result
