"""Data parallelism: a cache and a queue on each replica of a mesh, run by one program.

With several replicas, each array of the state gets a first axis that is split over them. With one,
nothing is added. This file alone knows which it is.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxkv.cache.state import Cache, abstract_cache
from jaxkv.identity.flat import FlatModel
from jaxkv.placement import Placement


@dataclasses.dataclass(frozen=True)
class Replicas:
    """How a mesh is divided.

    Attributes:
      placement: Of an ordinary cache on the whole mesh, which is how callers and files see one.
      axes: Those of the mesh along which replicas lie.
    """

    placement: Placement
    axes: tuple[str, ...] = ()

    @classmethod
    def of(
        cls, mesh: Mesh | None, head_axis: str | None, data_axis: str | Sequence[str] | None = None
    ) -> Self:
        """By default, every axis but `head_axis` is one of replicas."""
        axes = (data_axis,) if isinstance(data_axis, str) else tuple(data_axis or ())
        names = getattr(mesh, "axis_names", ())
        is_all_data = head_axis not in names and set(names) == set(axes or ["data"])
        placement = Placement.of(mesh, None if is_all_data else head_axis)
        others = tuple(name for name in names if name != head_axis)
        if not set(axes) <= set(others):
            raise ValueError(
                f"data_axis must be among the mesh's axes other than head_axis, {others}, "
                f"got {data_axis!r}"
            )
        made = cls(placement, tuple(name for name in others if data_axis is None or name in axes))
        # An axis of one device splits nothing, and must not be named where all axes are mapped.
        return cls(Placement.of(mesh), made.axes) if made._has_single_devices else made

    @functools.cached_property
    def count(self) -> int:
        return math.prod(self._mesh.shape[axis] for axis in self.axes)

    @property
    def _mesh(self) -> Any:
        return self.placement.mesh

    @property
    def _has_single_devices(self) -> bool:
        return self.count > 1 and self.count == self._mesh.size

    @property
    def _mapped_axes(self) -> tuple[str, ...]:
        return self._mesh.axis_names if self._has_single_devices else self.axes

    def sharding(self, *spec: Any) -> NamedSharding:
        """Of an array for each replica, which is split as `spec` says."""
        return NamedSharding(self._mesh, jax.P(*[self.axes] * (self.count > 1), *spec))

    def whole_on_each(self, sharding: Any) -> NamedSharding:
        """A weight's sharding, without its splits over the replicas."""
        parts = ((part,) if isinstance(part, str) else part or () for part in sharding.spec)
        kept = [
            tuple(axis for axis in part if axis not in self._mapped_axes) or None for part in parts
        ]
        return sharding if self.count == 1 else sharding.update(spec=jax.P(*kept))

    def to_each(self, trees: Any) -> Any:
        """A program's argument, from a pytree of NumPy arrays for each replica."""
        if self.count == 1:
            return trees[0]

        def place(*own: Any) -> jax.Array:
            whole = np.stack(own)
            return jax.make_array_from_callback(whole.shape, self.sharding(), whole.__getitem__)

        return jax.tree.map(place, *trees)

    def replicate(self, tree: Any, home: Any) -> Any:
        """A whole copy of a pytree for each replica. If there is only one, it lies at `home`."""
        if self.count == 1:
            return jax.device_put(tree, home, may_alias=False)
        return self.to_each([jax.device_get(tree)] * self.count)

    def from_each(self, tree: Any) -> Any:
        """A program's result in NumPy, with a first axis of replicas."""
        return jax.tree.map(lambda x: np.asarray(x)[None if self.count == 1 else ...], tree)

    def spread(self, program: Callable[..., Any]) -> Callable[..., Any]:
        """`program`, run by each replica on its own arguments. All of them see the one model."""
        if self.count == 1:
            return program

        @functools.wraps(program)
        def on_all(*arguments: Any, **static: Any) -> Any:
            def on_one(*parts: Any) -> Any:
                own = (x if isinstance(x, FlatModel) else _unstack(_with_empties(x)) for x in parts)
                return _without_empties(_stack(program(*own, **static)))

            specs = [jax.P() if isinstance(x, FlatModel) else jax.P(self.axes) for x in arguments]
            parts = (x if isinstance(x, FlatModel) else _without_empties(x) for x in arguments)
            results = self._map(on_one, tuple(specs), jax.P(self.axes))(*parts)
            return _with_empties(results, self.count)

        return on_all

    def copy_to_each(self, cache: Cache) -> Cache:
        """An ordinary cache, which is consumed, as that of every replica."""
        if self.count == 1:
            return cache
        leaves = jax.tree.leaves(cache)
        shardings = tuple(self.sharding(*leaf.sharding.spec) for leaf in leaves)
        # A replica of one device is not split at all, and takes the quicker paths of such a cache.
        alone = dataclasses.replace(self.placement, mesh=None, head_axis=None)
        placement = alone if self._has_single_devices else self.placement
        return _as_cache(_copier(self, shardings)(*leaves), cache, placement)

    def take(self, caches: Cache, replica: int) -> Cache:
        """One replica's cache as an ordinary one. If there are several, it is a copy."""
        if self.count == 1:
            return caches
        leaves, is_chosen = jax.tree.leaves(caches), self.to_each(np.arange(self.count) == replica)
        shardings = tuple(NamedSharding(self._mesh, jax.P(*x.sharding.spec[1:])) for x in leaves)
        return _as_cache(_taker(self, shardings)(is_chosen, *leaves), caches, self.placement)

    def _map(self, work: Callable[..., Any], in_specs: Any, out_specs: Any) -> Any:
        options = {"mesh": self._mesh, "axis_names": set(self._mapped_axes), "check_vma": False}
        return jax.shard_map(work, in_specs=in_specs, out_specs=out_specs, **options)


@functools.lru_cache(maxsize=64)
def _copier(replicas: Replicas, shardings: tuple[NamedSharding, ...]) -> Any:
    copy = replicas._map(lambda *leaves: _stack(leaves), jax.P(), jax.P(replicas.axes))
    return jax.jit(copy, out_shardings=shardings, donate_argnums=range(len(shardings)))


@functools.lru_cache(maxsize=64)
def _taker(replicas: Replicas, shardings: tuple[NamedSharding, ...]) -> Any:
    def take(is_chosen: jax.Array, leaf: jax.Array) -> jax.Array:
        """A sum of bits needs room for one more pool, where a gather would need it for all."""
        bits = leaf[0].view(f"uint{8 * leaf.dtype.itemsize}")
        return jax.lax.psum(jnp.where(is_chosen[0], bits, 0), replicas.axes).view(leaf.dtype)

    def take_all(is_chosen: jax.Array, *leaves: jax.Array) -> Any:
        return tuple(take(is_chosen, leaf) for leaf in leaves)

    return jax.jit(replicas._map(take_all, jax.P(replicas.axes), jax.P()), out_shardings=shardings)


def _as_cache(leaves: Sequence[jax.Array], like: Cache, placement: Placement) -> Cache:
    return jax.tree.unflatten(jax.tree.structure(abstract_cache(like.config, placement)), leaves)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Empty:
    """Stands in for an array of size 0. JAX 0.11.2 crashes on one that crosses a `shard_map`."""

    shape: tuple[int, ...]  # Without the first axis.
    dtype: np.dtype


def _without_empties(tree: Any) -> Any:
    return jax.tree.map(lambda x: x if x.size else _Empty(x.shape[1:], x.dtype), tree)


def _with_empties(tree: Any, replicas: int = 1) -> Any:
    def restore(x: Any) -> Any:
        return jnp.zeros((replicas, *x.shape), x.dtype) if isinstance(x, _Empty) else x

    return jax.tree.map(restore, tree, is_leaf=lambda x: isinstance(x, _Empty))


def _stack(tree: Any) -> Any:
    return jax.tree.map(lambda x: x[None], tree)


def _unstack(tree: Any) -> Any:
    return jax.tree.map(lambda x: x[0], tree)
