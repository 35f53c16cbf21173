"""Where a decoder's weights lie on a mesh."""

from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding

from jaxkv.layers import MultiHeadLayer, RecurrentState
from jaxkv.models.config import DecoderConfig, block_layers
from jaxkv.models.decoder import Decoder
from jaxkv.products.ragged import split_axis, split_spec
from jaxkv.products.weights import is_quantized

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
    """A tree like `model`, which may be abstract, of tensor-parallel shardings."""

    def sharding(path: jax.tree_util.KeyPath, weight: Any) -> Any:
        return sharding_of(model.config, weight_names(path), weight, mesh, head_axis)

    return jax.tree.map_with_path(sharding, model, is_leaf=is_quantized)


def sharding_of(
    config: DecoderConfig, names: list[str], weight: Any, mesh: Mesh, head_axis: str | None
) -> Any:
    """The sharding of each array of one weight.

    Attention is split by head, and each expert by its width. What does not divide evenly is
    replicated. So are the projections of K and V where several devices hold each KV head.
    """
    axis = _wanted_axis(names, weight.ndim)
    if axis is None or head_axis is None or (_heads(config, names) or 0) % mesh.shape[head_axis]:
        axis = None
    else:
        axis = split_axis(weight, axis, mesh.shape[head_axis])
    return jax.tree.map(lambda x: NamedSharding(mesh, split_spec(x, axis, head_axis)), weight)


def _wanted_axis(names: list[str], rank: int) -> int | None:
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
    if isinstance(spec, MultiHeadLayer) and names[-2] in ("k_proj", "v_proj"):
        return spec.num_kv_heads
    return None if isinstance(spec, RecurrentState) else config.num_heads
