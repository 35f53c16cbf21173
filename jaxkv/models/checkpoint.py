"""Loads a Hugging Face checkpoint into a `Decoder`."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, Sharding
from jax.typing import DTypeLike
from tqdm.auto import tqdm

from jaxkv.checks import checked_dtype
from jaxkv.config import FLOAT_DTYPES
from jaxkv.layers import LayerSpec
from jaxkv.models import families, hub
from jaxkv.models.config import DecoderConfig
from jaxkv.models.decoder import Decoder
from jaxkv.models.hub import CheckpointError
from jaxkv.models.sharding import weight_names, weight_shardings
from jaxkv.models.tensors import INDEX_FILE, STORED_DTYPES, Tensor, file_names, list_tensors

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_ADAPTER = "adapter_config.json"

# From the decoder's attributes to transformers', where they differ.
_NAMES = {
    "embedding": "model.embed_tokens",
    "blocks": "model.layers",
    "norm": "model.norm",
    "head": "lm_head",
    "attention": "self_attn",
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "scale": "weight",
}
_GEMMA_NAMES = _NAMES | {
    "attention_post_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_post_norm": "post_feedforward_layernorm",
}


def load_config(name_or_folder: hub.Source, revision: str | None = None) -> DecoderConfig:
    """The architecture of a checkpoint, from its config.json alone. No weight is fetched."""
    return _read_config(hub.fetch(name_or_folder, ["config.json"], revision))[0]


def load_layers(name_or_folder: hub.Source, revision: str | None = None) -> Sequence[LayerSpec]:
    """A checkpoint's layers, also where its quantised weights or its RoPE cannot be run."""
    beside_the_point = (*families.QUANTIZATION_FIELDS, "rope_scaling", "rope_parameters")
    folder = hub.fetch(name_or_folder, ["config.json"], revision)
    return _read_config(folder, ignoring=beside_the_point)[0].layers


def load(
    name_or_folder: hub.Source,
    dtype: DTypeLike = jnp.float32,
    *,
    revision: str | None = None,
    mesh: Mesh | None = None,
    head_axis: str | None = "model",
    progress: bool = True,
) -> Decoder:
    """Loads a Llama, Mistral, Qwen2, Qwen3, Gemma 2 or Gemma 3 checkpoint in safetensors.

    Args:
      name_or_folder: A Hugging Face hub name, or a folder that `save_pretrained` wrote.
      dtype: Of the weights, whatever the files hold. float16 is slow on a CPU.
      revision: A branch, tag or commit on the hub.
      mesh: Splits the weights over `head_axis`. Each process reads only its own share.
      head_axis: The axis of the mesh that `jaxkv.init` splits the KV heads over. With None, each
        device holds all weights.
      progress: Whether to show progress bars on a terminal or in a notebook.

    Raises:
      CheckpointError: The model cannot be had, or cannot be run as its makers meant.
    """
    dtype = checked_dtype(dtype, FLOAT_DTYPES)
    folder = hub.fetch(name_or_folder, ["config.json", INDEX_FILE, _ADAPTER], revision)
    if (folder / _ADAPTER).exists():
        raise CheckpointError(f"{folder} holds an adapter ({_ADAPTER}): merge it into the weights")
    config, family = _read_config(folder)
    model = jax.eval_shape(lambda: Decoder(config, rngs=nnx.Rngs(0), dtype=dtype))
    leaves, treedef = jax.tree.flatten_with_path(model)
    shardings = [None] * len(leaves)
    if mesh is not None:
        shardings = jax.tree.leaves(weight_shardings(model, mesh, head_axis))

    # The weights are fetched last, so that a refusal costs no download.
    files = file_names(folder)
    if not all((folder / name).exists() for name in files):
        folder = hub.fetch(name_or_folder, files, revision, progress=progress)
    renames = _GEMMA_NAMES if family.gemma else _NAMES
    wanted = {
        ".".join(renames.get(name, name) for name in weight_names(path)): leaf
        for path, leaf in leaves
    }
    tensors = _text_model(list_tensors(folder))
    _check_dtypes(tensors)
    if config.tie_embeddings:
        _tie(tensors)
    _check_shapes(folder, tensors, wanted)

    weights = []
    total = sum(leaf.size for leaf in wanted.values())
    hidden = None if progress else True  # To tqdm, None is "unless on a terminal".
    with tqdm(
        desc="Loading weights", total=total, unit="", unit_scale=True, leave=False, disable=hidden
    ) as bar:
        for (name, leaf), sharding in zip(wanted.items(), shardings, strict=True):
            plus_one = family.gemma and name.endswith("norm.weight")
            weights.append(_put(tensors[name], leaf.dtype, sharding, plus_one))
            bar.update(leaf.size)
    return jax.tree.unflatten(treedef, weights)


def _read_config(
    folder: Path, ignoring: Sequence[str] = ()
) -> tuple[DecoderConfig, families.Family]:
    path = folder / "config.json"
    stated = {name: value for name, value in hub.read_json(path).items() if name not in ignoring}
    try:
        return families.parse(stated)
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"{path}: {error}") from error


def _text_model(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Names the tensors as a text-only model does, and drops those that it has no use for."""
    kept, vision = {}, 0
    for name, tensor in tensors.items():
        if name.removeprefix("model.").startswith(("vision_tower.", "multi_modal_projector.")):
            vision += 1
        elif not name.endswith("rotary_emb.inv_freq"):  # Old files store what the config implies.
            kept[name.replace("language_model.", "")] = tensor
    if vision:
        warnings.warn(f"loading the text model only, not {vision} vision tensors", stacklevel=3)
    return kept


def _tie(tensors: dict[str, Tensor]) -> None:
    """Leaves one of the embedding and the head; a tied checkpoint may store either, or both."""
    if _HEAD not in tensors:
        return
    head = tensors.pop(_HEAD)
    embedding = tensors.setdefault(_EMBEDDING, head)
    if embedding is not head and not embedding.equals(head):
        raise CheckpointError(
            f"{head.file}: {_HEAD} differs from {_EMBEDDING}, but config.json ties them. "
            "Set tie_word_embeddings to false to use both"
        )


def _check_dtypes(tensors: dict[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        if tensor.dtype not in STORED_DTYPES:
            raise CheckpointError(
                f"{tensor.file}: {name} must be one of {', '.join(STORED_DTYPES)}, got "
                f"{tensor.dtype}. Quantised checkpoints are not supported"
            )


def _check_shapes(folder: Path, tensors: dict[str, Tensor], wanted: dict[str, Any]) -> None:
    if missing := [name for name in wanted if name not in tensors]:
        raise CheckpointError(f"{folder} lacks {_some(missing)}, which config.json calls for")
    if extra := [name for name in tensors if name not in wanted]:
        raise CheckpointError(f"{folder} holds {_some(extra)}, for which config.json has no place")
    for name, leaf in wanted.items():
        if (tensor := tensors[name]).shape != leaf.shape:
            raise CheckpointError(
                f"{tensor.file}: by config.json, {name} must have shape {leaf.shape}, "
                f"got {tensor.shape}"
            )


def _some(names: list[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return f"the tensor{'s' * (len(names) > 1)} {', '.join(names[:3])}{more}"


def _put(tensor: Tensor, dtype: np.dtype, sharding: Sharding | None, plus_one: bool) -> jax.Array:
    def read(index: tuple[slice, ...] | None = None) -> np.ndarray:
        values = tensor.read(dtype, index)
        return values + 1 if plus_one else values

    if sharding is None:
        array = jax.device_put(read(), may_alias=True)
    else:
        array = jax.make_array_from_callback(tensor.shape, sharding, read)
    return array.block_until_ready()  # Or host copies would pile up behind a slow transfer.
