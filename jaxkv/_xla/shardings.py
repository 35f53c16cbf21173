"""What an array's type says of its mesh, and what JAX must be told where its axes are explicit."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec


def typed_sharding(like: jax.Array, *spec: Any) -> NamedSharding | None:
    """`spec` on the mesh of `like` if that has explicit axes, where ambiguous results need one."""
    mesh = jax.typeof(like).sharding.mesh
    return NamedSharding(mesh, PartitionSpec(*spec)) if mesh.explicit_axes else None


def splitting_axes(array: jax.Array) -> list[str]:
    """The axes of the array's mesh along which XLA may have split it."""
    mesh = jax.typeof(array).sharding.mesh
    return [name for name, size in mesh.shape.items() if size > 1 and name not in mesh.manual_axes]


def with_auto_axes(function: Callable[..., Any], result: NamedSharding | None) -> Any:
    """`function`, with XLA left to split all but its result, which is a `typed_sharding`."""
    if result is None:
        return function
    return jax.sharding.auto_axes(function, axes=result.mesh.explicit_axes, out_sharding=result)


def shard_like(y: jax.Array, x: jax.Array) -> jax.Array:
    """`y`, split along its axes as `x` is."""
    spec = jax.typeof(x).sharding.spec
    sharding = typed_sharding(y, *spec) or typed_sharding(x, *spec)
    return y if sharding is None else jax.reshard(y, sharding)


def unshard_rows(x: jax.Array) -> jax.Array:
    """`x[..., T, width]`, with only its leading axes still split over a mesh's explicit axes."""
    sharding = jax.typeof(x).sharding
    if not any(sharding.spec[-2:]):
        return x
    return jax.reshard(x, sharding.update(spec=jax.P(*sharding.spec[:-2])))
