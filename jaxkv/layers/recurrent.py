"""Layers that keep a state of fixed size: linear attention, state-space models, convolutions."""

import dataclasses
import functools
import math
import reprlib
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxkv.checks import whole_number
from jaxkv.layers.base import LayerSpec

_SEQUENCES = {"list": list, "tuple": tuple}


@dataclasses.dataclass(frozen=True, eq=False)
class RecurrentState(LayerSpec, tag="recurrent"):
    """A layer that keeps a fixed-size state for each sequence, and no K or V.

    Attributes:
      state: A pytree of `jax.ShapeDtypeStruct`: the state of one sequence, in dtypes of its own.
    """

    state: Any

    def __post_init__(self) -> None:
        state = jax.tree.map_with_path(_checked_leaf, self.state)
        if not jax.tree.leaves(state):
            raise ValueError(f"state must hold at least one array, got {self.state!r}")
        object.__setattr__(self, "state", state)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RecurrentState) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    @functools.cached_property
    def _key(self) -> tuple[Any, ...]:
        leaves, treedef = jax.tree.flatten(self.state)
        return treedef, *leaves

    @property
    def nbytes(self) -> int:
        """The bytes of one sequence's state."""
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self.state))

    def zeros(self) -> Any:
        """The state of a new sequence."""
        return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), self.state)

    def to_json(self) -> dict[str, Any]:
        return {"state": _tree_to_json(self.state)}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        return cls(_tree_from_json(fields["state"]))


class UnknownNodeError(Exception):
    """A saved state holds a class of the user's, which a file can name but cannot rebuild."""


def _checked_leaf(path: jax.tree_util.KeyPath, leaf: Any) -> jax.ShapeDtypeStruct:
    name = f"state{jax.tree_util.keystr(path)}"
    if not (hasattr(leaf, "shape") and hasattr(leaf, "dtype")):
        raise TypeError(
            f"{name} must be a jax.ShapeDtypeStruct, such as "
            f"jax.ShapeDtypeStruct((4, 64), jnp.float32), got {reprlib.repr(leaf)}"
        )
    if not (jnp.issubdtype(leaf.dtype, jnp.number) or leaf.dtype == bool):
        raise TypeError(f"{name} must hold numbers or booleans, got {leaf.dtype}")
    shape = tuple(whole_number(f"each size of {name}", size) for size in leaf.shape)
    if math.prod(shape) * leaf.dtype.itemsize >= 2**31:
        raise ValueError(f"{name} must be smaller than 2 GiB, got {leaf.dtype}{list(shape)}")
    return jax.ShapeDtypeStruct(shape, leaf.dtype)


def _tree_to_json(tree: Any) -> Any:
    if tree is None:
        return None
    if isinstance(tree, jax.ShapeDtypeStruct):
        return {"dtype": tree.dtype.name, "shape": list(tree.shape)}
    if type(tree) in _SEQUENCES.values():
        return {type(tree).__name__: [_tree_to_json(child) for child in tree]}
    if type(tree) is dict and all(isinstance(key, str) for key in tree):
        return {"dict": {key: _tree_to_json(child) for key, child in tree.items()}}
    name = "dict with keys that are not strings" if type(tree) is dict else type(tree).__name__
    leaves = jax.tree.leaves_with_path(tree)
    named = {jax.tree_util.keystr(path): _tree_to_json(leaf) for path, leaf in leaves}
    return {"class": name, "leaves": [list(item) for item in named.items()]}


def _tree_from_json(node: Any) -> Any:
    match node:
        case None:
            return None
        case {"dtype": str(dtype), "shape": list(shape)}:
            return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))
        case {"dict": dict(children)}:
            return {key: _tree_from_json(child) for key, child in children.items()}
        case {"class": str(name)}:
            raise UnknownNodeError(name)
    ((kind, children),) = node.items()
    return _SEQUENCES[kind](map(_tree_from_json, children))
