"""From an actor's weights to a `Decoder`'s, in one compiled program."""

import dataclasses
import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.typing import DTypeLike
from tunix.rl.reshard import reshard_pytree
from tunix.utils.sharding_utils import spec_on_mesh

from jaxkv.checks import checked_dtype
from jaxkv.config import FLOAT_DTYPES
from jaxkv.integrations.tunix.families import architecture_of, norm_offset_of
from jaxkv.integrations.tunix.lora import (
    Adapter,
    QuantizedWeight,
    adapters_of,
    quantized_weights_of,
)
from jaxkv.integrations.tunix.renaming import Renamer, Weights
from jaxkv.integrations.tunix.sizing import HEAD_AXIS
from jaxkv.models import Decoder, DecoderConfig
from jaxkv.models.sharding import weight_shardings

# Those of Gemma's towers. A rollout is given no images and no sound.
_FOR_OTHER_INPUTS = "vision_encoder/", "audio_encoder/", "embedder/mm_", "embedder/audio_"


@dataclasses.dataclass(frozen=True)
class Conversion:
    """All that is needed of an actor, but for the values of its weights. Hashable."""

    architecture: DecoderConfig
    dtype: np.dtype
    norm_offset: int
    quantized: tuple[QuantizedWeight, ...]
    adapters: tuple[Adapter, ...]

    @classmethod
    def of(cls, actor: Any, dtype: DTypeLike | None) -> Self:
        """`dtype` is by default the one that the actor multiplies in."""
        adapters, architecture = adapters_of(actor), architecture_of(actor)
        if dtype is None:
            dtype = getattr(actor.config, "dtype", actor.embedder.input_embedding.dtype)
        return cls(
            architecture,
            checked_dtype(dtype, FLOAT_DTYPES),
            norm_offset_of(actor),
            quantized_weights_of(actor),
            adapters,
        )


def weights_of(actor: nnx.Module, updates: Any = ()) -> Weights:
    """The actor's weights, with those of the state `updates` in their place. Nothing is copied."""
    weights = _by_path(nnx.state(actor, nnx.Param))
    for path, update in _by_path(updates).items():
        if path not in weights:
            raise ValueError(f"params has {path}, which is no weight of the actor")
        if update.shape != weights[path].shape:
            raise ValueError(f"{path} must be {weights[path].shape}, got {update.shape}")
        weights[path] = jnp.asarray(update)
    return {
        path: weight for path, weight in weights.items() if not path.startswith(_FOR_OTHER_INPUTS)
    }


def moved(weights: Weights, mesh: Mesh) -> Weights:
    """The weights on the devices of the rollout's mesh. Nothing is copied that is there.

    They stay split as they are if they can, as `device_put` would split them anew through the host.
    """

    def target(weight: jax.Array) -> NamedSharding:
        if not isinstance(source := weight.sharding, NamedSharding):
            return NamedSharding(mesh, jax.P())
        like = source.mesh if source.mesh.size == mesh.size else mesh
        grid = Mesh(mesh.devices.reshape(like.axis_sizes), like.axis_names)
        return NamedSharding(grid, spec_on_mesh(source.spec, grid))

    return reshard_pytree(weights, jax.tree.map(target, weights))


@functools.partial(jax.jit, static_argnums=(0, 1))
def converted(conversion: Conversion, mesh: Mesh, weights: Weights) -> Decoder:
    """A model on a mesh of replicas. Refuses weights that it has no place for."""
    unused = dict(weights)
    changes: list[QuantizedWeight | Adapter] = [*conversion.quantized, *conversion.adapters]
    for each in changes:
        if not each.weight.startswith(_FOR_OTHER_INPUTS):
            each.merge(unused)
    ours = dict(Renamer(conversion.architecture, conversion.norm_offset, unused))
    if unused:
        raise ValueError(f"the actor has weights that are not supported, such as {min(unused)}")
    like = nnx.eval_shape(
        lambda: Decoder(conversion.architecture, rngs=nnx.Rngs(0), dtype=conversion.dtype)
    )
    model = jax.tree.map_with_path(lambda keys, leaf: ours[_path(keys)].astype(leaf.dtype), like)
    return jax.lax.with_sharding_constraint(model, weight_shardings(model, mesh, HEAD_AXIS))


def _by_path(state: Any) -> Weights:
    return {_path(keys): leaf for keys, leaf in jax.tree.leaves_with_path(state)}


def _path(keys: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(keys, simple=True, separator="/").removesuffix("/value")
