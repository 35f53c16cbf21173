"""Where a decoder's weights lie on a mesh."""

from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxkv.layers import LatentAttention, MultiHeadLayer
from jaxkv.models.config import DecoderConfig, block_layers
from jaxkv.models.decoder import Decoder

# With these projections split by output and by input, each sublayer needs one all-reduce.
_BY_OUTPUT = {
    *("embedding", "head", "gate_proj", "up_proj"),
    *("q_proj", "k_proj", "v_proj", "kv_up_proj", "qkv_proj", "in_proj"),
}
_BY_INPUT = {"o_proj", "down_proj"}


def weight_names(path: jax.tree_util.KeyPath) -> list[str]:
    """The attributes that lead to a weight, such as `blocks 0 mlp up_proj weight`."""
    return jax.tree_util.keystr(path, simple=True, separator=" ").split()[:-1]


def weight_shardings(model: Decoder, mesh: Mesh, head_axis: str | None = "model") -> Any:
    """A tree like `model`, which may be abstract, of tensor-parallel shardings.

    Attention is split by KV head, as the cache is, and each expert by its width. What does not
    divide evenly is replicated.
    """

    def sharding(path: jax.tree_util.KeyPath, weight: jax.Array) -> NamedSharding:
        names = weight_names(path)
        axis = _split_axis(names, weight.ndim)
        if axis is not None and head_axis is not None:
            units = _heads(model.config, names) or weight.shape[axis]
            if units % mesh.shape[head_axis] == 0:
                return NamedSharding(mesh, PartitionSpec(*[None] * axis, head_axis))
        return NamedSharding(mesh, PartitionSpec())

    return jax.tree.map_with_path(sharding, model)


def _split_axis(names: list[str], rank: int) -> int | None:
    """The axis to split, if any. A matrix ends in `[outputs, inputs]`, a bias in `[outputs]`."""
    is_matrix = rank > 1 and names[-1] != "bias"
    if "input_gate" in names:  # It is too small to be worth an all-reduce.
        return None
    if names[-2] in _BY_OUTPUT:
        return rank - 1 - is_matrix
    return rank - 1 if names[-2] in _BY_INPUT and is_matrix else None


def _heads(config: DecoderConfig, names: list[str]) -> int | None:
    """How many heads an attention's weight has, which must stay whole."""
    if "attention" not in names:
        return None
    spec = config.layers[block_layers(config)[int(names[1])]]
    if isinstance(spec, MultiHeadLayer):
        return spec.num_kv_heads
    return config.num_heads if isinstance(spec, LatentAttention) else None
