"""Checks a user's cell and states against the layer's spec, with the cache and without it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxkv.layers import RecurrentState
from jaxkv.placement import replicated

Cell = Callable[[Any, Any], tuple[Any, Any]]  # From a state and a token's x to a state and its y.


def checked_cell(cell: Cell, spec: RecurrentState) -> Cell:
    """`cell`, with each new state checked, and rounded to the dtypes that it is stored in.

    As every token rounds it, the result does not depend on how a sequence is cut into steps.
    """
    expected = "cell(state, x_t) -> (state, y_t)"
    if not callable(cell):
        raise TypeError(f"cell must be callable as {expected}, got {cell!r:.60}")

    def checked(state: Any, x: Any) -> tuple[Any, Any]:
        result = cell(state, x)
        if not isinstance(result, tuple) or len(result) != 2:
            raise TypeError(f"expected {expected}, but it returned {jax.tree.structure(result)}")
        y = jax.tree.map(lambda leaf: replicated(jnp.asarray(leaf)), result[1])
        return checked_state("the cell's new state", result[0], spec), y

    return checked


def checked_state(name: str, state: Any, spec: RecurrentState, rows: int | None = None) -> Any:
    """`state` in the spec's dtypes, if it has the spec's shapes after any axis of `rows`."""
    actual: Any = jax.tree.structure(state)
    if actual != (expected := jax.tree.structure(spec.state)):
        raise TypeError(f"{name} must have the structure of the layer's, {expected}, got {actual}")

    def checked(path: jax.tree_util.KeyPath, wanted: jax.ShapeDtypeStruct, leaf: Any) -> jax.Array:
        array, where = jnp.asarray(leaf), f"{name}{jax.tree_util.keystr(path)}"
        shape = wanted.shape if rows is None else (rows, *wanted.shape)
        if array.shape != shape:
            raise ValueError(f"{where} must have shape {shape}, got {array.shape}")
        if _generality(array.dtype) > _generality(wanted.dtype):
            raise TypeError(f"{where} must fit the layer's {wanted.dtype}, got {array.dtype}")
        return replicated(array.astype(wanted.dtype))

    return jax.tree.map_with_path(checked, spec.state, state)


def _generality(dtype: Any) -> int:
    """Ranks the kinds of dtype, so that a float is never silently stored as an integer."""
    kinds: tuple[Any, ...] = jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating
    return next(rank for rank, kind in enumerate(kinds) if jnp.issubdtype(dtype, kind))
