"""What a model's static parts hold, or close over, that can change between two calls.

JAX keeps a program for as long as those parts are the same objects. So it would go on running an
array that a function closes over after it was replaced, or a config after it was edited in place.
"""

import dis
import functools
import types
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

_LIBRARIES = {"builtins", "equinox", "flax", "jax", "jaxkv", "jaxlib", "numpy"}


def static_parts(treedef: Any) -> Iterator[Any]:
    """All that the nodes of a pytree keep beside their children."""
    if (node := treedef.node_data()) is not None:
        yield node[1]
    for child in treedef.children():
        yield from static_parts(child)


def find_captures(value: Any, seen: set[int]) -> Iterator[Any]:
    """The arrays within reach of a value, and the numbers and strings in the user's objects."""
    parts = list(value.values()) if isinstance(value, dict) else value  # Its keys may not sort.
    for leaf in jax.tree.leaves(parts, is_leaf=lambda part: isinstance(part, dict)):
        if isinstance(leaf, jax.Array | np.ndarray):
            yield from () if isinstance(leaf, jax.core.Tracer) else (leaf,)
        elif id(leaf) not in seen and _has_an_inside(leaf):
            seen.add(id(leaf))
            yield from _look_inside(leaf, seen)


def _look_inside(thing: Any, seen: set[int]) -> Iterator[Any]:
    inside: list[Any]
    if isinstance(thing, dict):
        inside = list(thing.values())
    elif isinstance(thing, types.MethodType):
        inside = [thing.__self__, thing.__func__]
    elif isinstance(thing, types.FunctionType):
        inside = [] if _is_of_a_library(thing) else _closed_over(thing)
    elif isinstance(thing, functools.partial):
        inside = [thing.func, thing.args, thing.keywords]
    else:
        inside = list(vars(thing).values())
        if not _is_of_a_library(type(thing)):
            yield from (field for field in inside if isinstance(field, int | float | str))
    yield from find_captures(inside, seen)


def _closed_over(function: types.FunctionType) -> list[Any]:
    filled = (cell for cell in function.__closure__ or () if cell != types.CellType())
    named = map(function.__globals__.get, _global_names(function.__code__))
    return [*(cell.cell_contents for cell in filled), *named]


@functools.lru_cache(maxsize=1024)
def _global_names(code: types.CodeType) -> list[str]:
    own = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    inner = (const for const in code.co_consts if isinstance(const, types.CodeType))
    return own + [name for each in inner for name in _global_names(each)]


def _has_an_inside(thing: Any) -> bool:
    is_instance = hasattr(thing, "__dict__") and not isinstance(thing, type | types.ModuleType)
    return is_instance or isinstance(thing, dict)


def _is_of_a_library(code: Any) -> bool:
    return (code.__module__ or "").partition(".")[0] in _LIBRARIES
