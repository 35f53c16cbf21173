"""Passes a user's function into a jitted one, with the arrays that it closes over as arguments.

As a static argument, a function would be compiled anew for each lambda, and would keep the arrays
that it saw first. So it is traced at every call, which is cheap, and known by what it computes.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.extend.core import Jaxpr, Literal, find_top_trace
from jax.tree_util import Partial

from jaxkv._xla.loops import varying


def is_tracing() -> bool:
    """Whether `jit` or another transformation is under way."""
    with jax.core.eval_context():
        outermost = find_top_trace(())
    return find_top_trace(()) is not outermost


def as_pytree(function: Callable[..., Any], *examples: Any) -> Callable[..., Any]:
    """`function` as a callable pytree, for arguments that are shaped like `examples`."""
    if jax.sharding.get_abstract_mesh().manual_axes:
        # In a `shard_map`, a program is typed by the axes that its arguments vary over, and the
        # examples do not tell those.
        return Partial(lambda *arguments: function(*arguments))
    return as_closure(function, *examples)


def as_closure(function: Callable[..., Any], *examples: Any) -> Callable[..., Any]:
    """`as_pytree`, which may outlive its trace. In a `shard_map`, its results vary."""

    def fresh(*arguments: Any) -> Any:  # A new function, so that JAX reuses no earlier trace.
        return function(*arguments)

    if jax.sharding.get_abstract_mesh().manual_axes:
        examples = varying(jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), examples))
    traced, shapes = jax.make_jaxpr(fresh, return_shape=True)(*examples)
    return _Closure(list(traced.consts), _Computation(traced.jaxpr, jax.tree.structure(shapes)))


class _Closure(struct.PyTreeNode):
    """A callable pytree. Two that compute the same share a compiled program."""

    captured: list[jax.Array]
    program: "_Computation" = struct.field(pytree_node=False)

    def __call__(self, *arguments: Any) -> Any:
        inputs = varying(jax.tree.leaves(arguments))
        leaves = jax.core.eval_jaxpr(self.program.jaxpr, self.captured, *inputs)
        return jax.tree.unflatten(self.program.results, leaves)


class _Computation:
    """A jaxpr that equals any other that computes the same."""

    def __init__(self, jaxpr: Jaxpr, results: Any) -> None:
        self.jaxpr, self.results = jaxpr, results
        self._key = str(jaxpr), results, *_hidden_parts(jaxpr)

    def __repr__(self) -> str:
        """Its text without addresses, which is the same in every process."""
        return re.sub("0x[0-9a-f]+", "", str(self.jaxpr))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Computation) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


def _hidden_parts(jaxpr: Any) -> Iterator[int | bytes]:
    """What a program's text rounds or leaves out: literals, inner constants and callbacks."""
    atoms = [*jaxpr.outvars, *(atom for equation in jaxpr.eqns for atom in equation.invars)]
    yield from (np.asarray(atom.val).tobytes() for atom in atoms if isinstance(atom, Literal))
    for equation in jaxpr.eqns:
        if "callback" in equation.params:
            yield id(equation.params["callback"])
        for inner in jax.tree.leaves(equation.params):
            if hasattr(inner, "eqns"):
                yield from map(id, getattr(inner, "consts", ()))
                yield from _hidden_parts(getattr(inner, "jaxpr", inner))
