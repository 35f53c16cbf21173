"""Which tokens of a whole sequence see which others, in memory that is linear in their number."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxkv._xla.loops import iota
from jaxkv._xla.masked import NONE
from jaxkv.layers.base import MAX_POSITION
from jaxkv.nnx.groups import Groups, places_of


def is_finite(x: jax.Array) -> jax.Array:
    """`bool[..., 1]`: whether all features are finite."""
    return jnp.isfinite(x).all(axis=-1, keepdims=True)


def places(shape: tuple[int, ...], groups: Groups | None) -> jax.Array:
    """For tokens of this shape `[..., T]`: how many come before each in its sequence."""
    return jnp.broadcast_to(iota(shape[-1]), shape) if groups is None else places_of(groups)


def last_visible(position: jax.Array, runs: ArrayLike | None) -> jax.Array:
    """For tokens at `position[..., T]`: the end of each one's run, or its own position."""
    if runs is None:
        return position
    runs, shape = jnp.asarray(runs), position.shape
    if runs.dtype != bool or runs.shape != shape:
        raise ValueError(f"runs must be bool{list(shape)}, got {runs.dtype}{list(runs.shape)}")
    index = places(shape, None)
    goes_on = runs & jnp.roll(runs, -1, axis=-1) & (index < shape[-1] - 1)
    end = lax.cummin(jnp.where(goes_on, shape[-1], index), len(shape) - 1, reverse=True)
    return position + end - index


def sees_only(
    chosen: jax.Array,
    position: jax.Array,
    first: jax.Array,
    runs: ArrayLike | None,
    groups: Groups | None,
) -> jax.Array:
    """`bool[..., T, X]`: whether all tokens from each one's `first[..., T]` on are `chosen`."""
    axis = chosen.ndim - 2

    def latest_other(others: jax.Array, runs: ArrayLike | None) -> jax.Array:
        latest = lax.cummax(others, axis)
        if runs is None:
            return latest
        index = places(others.shape[:-1], None)
        ends_a_run = (last_visible(index, runs) == index)[..., None]
        return lax.cummin(jnp.where(ends_a_run, latest, MAX_POSITION), axis, reverse=True)

    others = jnp.where(chosen, NONE, position[..., None])
    if groups is None:
        return latest_other(others, runs) < first[..., None]
    prompt, own = groups.split(others)
    in_prompt = jnp.where(prompt < groups.lengths[:, None, None], prompt, NONE).max(axis=1)
    prompt = latest_other(prompt, None if runs is None else groups.split(jnp.asarray(runs))[0])
    own = jnp.maximum(lax.cummax(own, 2), in_prompt[:, None, None])
    return groups.join(prompt, own) < first[..., None]
