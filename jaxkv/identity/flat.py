"""Any model as a list of arrays and a static rest, which is how compiled programs take it."""

import dataclasses
import functools
import inspect
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self

import jax
import numpy as np
from flax import struct
from jax.tree_util import GetAttrKey, Partial, all_leaves

from jaxkv.cache.state import Cache
from jaxkv.cache.step import Step
from jaxkv.identity.captures import find_captures, static_parts

Model = Callable[[Cache, Step], tuple[Cache, jax.Array] | tuple[Cache, jax.Array, Any]]


@dataclasses.dataclass(frozen=True, eq=False)
class Skeleton:
    """A model less its arrays. Programs are kept for the object, so they compare it at once.

    Attributes:
      settings: The leaves that are no arrays, such as Equinox's activations, by their place.
      keeps_programs: Whether an equal model gets this same object, as does any that hides nothing.
      captures: What its static parts held when it was made. They keep their `id`s while it lives.
    """

    treedef: Any
    settings: dict[int, Any]
    keeps_programs: bool
    captures: Sequence[Any] = ()

    def fill(self, weights: list[Any]) -> Any:
        """The model, with these arrays."""
        rest, places = iter(weights), range(self.treedef.num_leaves)
        leaves = [self.settings[n] if n in self.settings else next(rest) for n in places]
        return self.treedef.unflatten(leaves)


class FlatModel(struct.PyTreeNode):
    """A model that is quick to pass to a program. Flattening a module takes milliseconds."""

    weights: list[jax.Array]
    skeleton: Skeleton = struct.field(pytree_node=False)

    @classmethod
    def of(cls, model: Model) -> Self:
        """The model as it is now. No later change to it, or to its NumPy arrays, reaches this."""
        if not callable(model):
            kind = type(model).__name__
            raise TypeError(f"model must be callable as model(cache, step), got {kind}")
        model = _expose_weights(model)
        leaves, treedef = jax.tree.flatten(model)
        settings = _find_settings(model, leaves)
        if all_leaves([model]) or any(map(_may_hide_weights, settings.values())):
            skeleton = Skeleton(treedef, settings, keeps_programs=False)
        else:
            skeleton = _series_for(treedef, *settings, *settings.values()).latest()
        weights = [_snapshot(leaf) for n, leaf in enumerate(leaves) if n not in settings]
        return cls(weights, skeleton)

    def __call__(self, cache: Cache, step: Step) -> Any:
        return self.skeleton.fill(self.weights)(cache, step)


class _Series:
    """The skeletons of one structure. Another begins whenever a capture has changed."""

    def __init__(self, treedef: Any, settings: dict[int, Any]) -> None:
        parts = [*static_parts(treedef), *settings.values()]
        self._watched = [part for part in parts if any(True for _ in find_captures(part, set()))]
        self._skeleton = Skeleton(treedef, settings, keeps_programs=True)

    def latest(self) -> Skeleton:
        now, then = list(find_captures(self._watched, set())), self._skeleton.captures
        if list(map(_comparable, now)) != list(map(_comparable, then)):
            self._skeleton = dataclasses.replace(self._skeleton, captures=now)
        return self._skeleton


def _comparable(capture: Any) -> Any:
    return repr(capture) if isinstance(capture, int | float | str) else id(capture)


def _expose_weights(model: Any) -> Any:
    """The model, with a module that it calls or is a method of among its leaves."""
    if inspect.ismethod(model) and not all_leaves([model.__self__]):
        return Partial(model.__func__, model.__self__)
    if isinstance(model, Partial):
        function = _expose_weights(model.func)
        if not all_leaves([function]):
            return Partial(operator.call, function, *model.args, **model.keywords)
    return model


def _find_settings(model: Model, leaves: list[Any]) -> dict[int, Any]:
    """The leaves that cannot be traced, or that the model may not expect to be.

    A Python number is a setting in an object's field, as Equinox has it, where it often sets a
    shape. As an argument of a `Partial` it is traced, so that a new value compiles nothing.
    """
    if all(isinstance(leaf, jax.Array) for leaf in leaves):
        return {}

    def is_traced(path: jax.tree_util.KeyPath, leaf: Any) -> bool:
        if isinstance(leaf, jax.Array | np.ndarray | np.generic):
            return True
        is_field = any(isinstance(key, GetAttrKey) for key in path)
        return isinstance(leaf, int | float | complex) and not is_field

    with_paths = enumerate(jax.tree.leaves_with_path(model))
    return {n: leaf for n, (path, leaf) in with_paths if not is_traced(path, leaf)}


def _may_hide_weights(setting: Any) -> bool:
    """Whether it is an object that can change and still compare equal to itself."""
    if inspect.ismethod(setting) or not isinstance(setting, Hashable):
        return True
    function: Any = setting.func if isinstance(setting, functools.partial) else setting
    is_code = inspect.isroutine(inspect.unwrap(function)) or inspect.isclass(function)
    return not is_code and type(setting).__hash__ is object.__hash__


@functools.lru_cache(maxsize=64, typed=True)
def _series_for(treedef: Any, *places_and_settings: Any) -> _Series:
    half = len(places_and_settings) // 2
    settings = dict(zip(places_and_settings[:half], places_and_settings[half:], strict=True))
    return _Series(treedef, settings)


def _snapshot(weight: Any) -> jax.Array:
    if isinstance(weight, jax.Ref):
        raise TypeError("a model's weights must be arrays, got a jax.Ref: pass its value, ref[...]")
    if isinstance(weight, jax.Array):
        return weight
    # On a CPU, JAX would go on reading the memory of a NumPy array that the caller may change.
    return jax.device_put(weight.copy() if isinstance(weight, np.ndarray) else weight)
