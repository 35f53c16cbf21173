"""From an actor's weights to a `Decoder`'s, in one compiled program."""

import dataclasses
import functools
from collections.abc import Iterator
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
from jaxkv.integrations.tunix.families import architecture_of, is_gemma
from jaxkv.integrations.tunix.lora import Adapter, adapters_of
from jaxkv.integrations.tunix.sizing import HEAD_AXIS
from jaxkv.models import Decoder, DecoderConfig
from jaxkv.models.sharding import weight_shardings

Weights = dict[str, jax.Array]  # By their paths, such as "layers/0/attn/q_proj/w".

_FOR_IMAGES = "vision_encoder/", "embedder/mm_"  # Gemma 3's. A rollout is given no images.

# A block's norms: our name, and those that Tunix's models have for it.
_NORMS = {
    "attention_norm": ["input_layernorm", "pre_attention_norm"],
    "mlp_norm": ["post_attention_layernorm", "pre_ffw_norm"],
    "attention_post_norm": ["post_attn_norm", "post_attention_norm"],
    "mlp_post_norm": ["post_ffw_norm"],
    "attention/q_norm": ["attn/q_norm", "attn/_query_norm"],
    "attention/k_norm": ["attn/k_norm", "attn/_key_norm"],
}


@dataclasses.dataclass(frozen=True)
class Conversion:
    """All that is needed of an actor, but for the values of its weights. Hashable."""

    architecture: DecoderConfig
    dtype: np.dtype
    is_gemma: bool
    adapters: tuple[Adapter, ...]

    @classmethod
    def of(cls, actor: Any, dtype: DTypeLike | None) -> Self:
        """`dtype` is by default the one that the actor multiplies in."""
        adapters, architecture = adapters_of(actor), architecture_of(actor)
        if dtype is None:
            dtype = getattr(actor.config, "dtype", actor.embedder.input_embedding.dtype)
        return cls(architecture, checked_dtype(dtype, FLOAT_DTYPES), is_gemma(actor), adapters)


def weights_of(actor: nnx.Module, updates: Any = ()) -> Weights:
    """The actor's weights, with those of the state `updates` in their place. Nothing is copied."""
    weights = _by_path(nnx.state(actor, nnx.Param))
    for path, update in _by_path(updates).items():
        if path not in weights:
            raise ValueError(f"params has {path}, which is no weight of the actor")
        if update.shape != weights[path].shape:
            raise ValueError(f"{path} must be {weights[path].shape}, got {update.shape}")
        weights[path] = jnp.asarray(update)
    return {path: weight for path, weight in weights.items() if not path.startswith(_FOR_IMAGES)}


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
    for adapter in conversion.adapters:
        adapter.merge(unused)
    ours = dict(_renamed(conversion, unused))
    if unused:
        raise ValueError(f"the actor has weights that are not supported, such as {min(unused)}")
    like = nnx.eval_shape(
        lambda: Decoder(conversion.architecture, rngs=nnx.Rngs(0), dtype=conversion.dtype)
    )
    model = jax.tree.map_with_path(lambda keys, leaf: ours[_path(keys)].astype(leaf.dtype), like)
    return jax.lax.with_sharding_constraint(model, weight_shardings(model, mesh, HEAD_AXIS))


def _renamed(conversion: Conversion, weights: Weights) -> Iterator[tuple[str, jax.Array]]:
    """Takes each weight out, and gives it our path. Our matrices are `[outputs, inputs]`."""
    architecture, take = conversion.architecture, weights.pop
    width, scale = architecture.hidden_size, "scale" if conversion.is_gemma else "w"

    def norm(path: str) -> jax.Array:
        stored = take(f"{path}/{scale}").astype(jnp.float32)
        return stored + 1 if conversion.is_gemma else stored

    def qkv(attention: str) -> list[jax.Array]:
        """The three weights as `[heads, head_dim, width]`. Gemma stacks those of one shape."""
        if not conversion.is_gemma:
            return [take(f"{attention}/{each}_proj/w").transpose(1, 2, 0) for each in "qkv"]
        if f"{attention}/qkv_einsum/w" in weights:
            return list(take(f"{attention}/qkv_einsum/w").mT)
        return [take(f"{attention}/q_einsum/w").mT, *take(f"{attention}/kv_einsum/w").mT]

    yield "embedding/weight", take("embedder/input_embedding")
    yield "norm/scale", norm("final_norm")
    if not architecture.tie_embeddings:
        yield "head/weight", take("lm_head/w").T
    for index in range(len(architecture.layers)):
        layer, block = f"layers/{index}", f"blocks/{index}"
        for each, weight in zip("qkv", qkv(f"{layer}/attn"), strict=True):
            yield f"{block}/attention/{each}_proj/weight", weight.reshape(-1, width)
            if architecture.qkv_bias:
                yield f"{block}/attention/{each}_proj/bias", take(f"{layer}/attn/{each}_bias")
        output = take(f"{layer}/attn/{'attn_vec_einsum' if conversion.is_gemma else 'o_proj'}/w")
        yield f"{block}/attention/o_proj/weight", output.reshape(-1, width).T
        for name in ("gate_proj", "up_proj", "down_proj"):
            yield f"{block}/mlp/{name}/weight", take(f"{layer}/mlp/{name}/kernel").T
        for name, aliases in _NORMS.items():
            for alias in aliases:
                if f"{layer}/{alias}/{scale}" in weights:
                    yield f"{block}/{name}/scale", norm(f"{layer}/{alias}")


def _by_path(state: Any) -> Weights:
    return {_path(keys): leaf for keys, leaf in jax.tree.leaves_with_path(state)}


def _path(keys: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(keys, simple=True, separator="/").removesuffix("/value")
