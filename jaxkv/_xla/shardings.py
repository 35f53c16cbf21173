"""What JAX must be told on a mesh with explicit axes. On any other, these do nothing."""

from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec


def typed_sharding(like: jax.Array, *spec: Any) -> NamedSharding | None:
    """`spec` on the mesh of `like` if that has explicit axes, where ambiguous results need one."""
    mesh = jax.typeof(like).sharding.mesh
    return NamedSharding(mesh, PartitionSpec(*spec)) if mesh.explicit_axes else None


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
