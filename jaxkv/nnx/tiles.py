"""Work on a few tokens at a time, which the backward pass does again rather than keep."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxkv._xla.loops import varying


def map_tiles(function: Callable[..., Any], arrays: tuple[Any, ...], axis: int, size: int) -> Any:
    """Joins along `axis` what `function` gives for each run of at most `size` items on that axis.

    The last run is filled up with copies of the last item, whose results are dropped.
    """
    function, length = jax.checkpoint(function), jax.tree.leaves(arrays)[0].shape[axis]
    if (count := -(-length // size)) == 1:
        return function(*arrays)
    size = -(-length // count)

    def cut(x: jax.Array) -> jax.Array:
        padding = [(0, (count * size - length) * (n == axis)) for n in range(x.ndim)]
        x = jnp.pad(x, padding, "edge") if count * size > length else x
        return jnp.moveaxis(x.reshape(*x.shape[:axis], count, size, *x.shape[axis + 1 :]), axis, 0)

    def join(y: jax.Array) -> jax.Array:
        whole = jax.lax.collapse(jnp.moveaxis(y, 0, axis), axis, axis + 2)
        return jax.lax.slice_in_dim(whole, 0, length, axis=axis)

    tiles = jax.tree.map(cut, arrays)
    return jax.tree.map(join, jax.lax.map(lambda tile: varying(function(*tile)), tiles))
