"""Loads a Hugging Face checkpoint into a `Decoder`."""

import dataclasses
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, Sharding
from jax.typing import DTypeLike
from tqdm.auto import tqdm

from jaxkv.checks import checked_dtype
from jaxkv.config import FLOAT_DTYPES
from jaxkv.layers import LayerSpec
from jaxkv.models import families
from jaxkv.models.checkpoint import adapters, hub, names
from jaxkv.models.checkpoint.forms import StoredForm
from jaxkv.models.checkpoint.hub import CheckpointError
from jaxkv.models.checkpoint.tensors import (
    INDEX_FILE,
    STORED_DTYPES,
    StoredTensor,
    file_names,
    list_tensors,
)
from jaxkv.models.config import DecoderConfig
from jaxkv.models.decoder import Decoder, abstract_decoder
from jaxkv.models.sharding import weight_names, weight_shardings
from jaxkv.placement import Placement

_CONFIGS = "config.json", adapters.CONFIG
_HEAD = "lm_head.weight"


def load_config(name_or_folder: hub.Source, revision: str | None = None) -> DecoderConfig:
    """The architecture of a checkpoint, from its config.json alone. No weight is fetched."""
    return read_config(hub.fetch(name_or_folder, _CONFIGS, revision))[0]


def load_layers(name_or_folder: hub.Source, revision: str | None = None) -> Sequence[LayerSpec]:
    """A checkpoint's layers, also where its quantised weights, RoPE or experts cannot be run."""
    rope = "rope_scaling", "rope_parameters"
    irrelevant = *families.QUANTIZATION_FIELDS, *rope, "enable_moe_block"
    folder = hub.fetch(name_or_folder, _CONFIGS, revision)
    return read_config(folder, ignoring=irrelevant)[0].layers


def load(
    name_or_folder: hub.Source,
    dtype: DTypeLike = jnp.float32,
    *,
    revision: str | None = None,
    mesh: Mesh | None = None,
    head_axis: str | None = "model",
    progress: bool = True,
) -> Decoder:
    """Loads a checkpoint in safetensors, of one of the families in docs/models.md.

    A warning names whatever is skipped, such as a value head.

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
    if mesh is not None:
        Placement.of(mesh, head_axis)  # This refuses a bad one before anything is downloaded.
    revision = hub.pin(name_or_folder, revision, mesh)
    folder = hub.fetch(name_or_folder, [*_CONFIGS, INDEX_FILE], revision)
    config, family = read_config(folder)
    if (folder / adapters.CONFIG).exists():
        folder = hub.fetch(name_or_folder, adapters.FILES, revision, progress=progress)
    adapters.check_leftovers(folder)

    # The weights are fetched last, so that a refusal costs no download.
    folder = fetch_weights(name_or_folder, folder, revision, progress)
    tensors = _text_model(list_tensors(folder), family.redundant(config))
    table = family.all_names(config)
    if any(name.endswith("experts.gate_up_proj") for name in tensors):
        table = {**table, **names.FUSED_EXPERTS, **family.names(config)}
    if config.tie_embeddings and not _tie(tensors, f"{table['embedding']}.weight"):
        config = dataclasses.replace(config, tie_embeddings=False)
    model = abstract_decoder(config, dtype)
    paths, treedef = jax.tree.flatten_with_path(model)
    leaves = [
        (names.form_of(weight_names(path), config, table, family.norm_offset), leaf)
        for path, leaf in paths
    ]
    shapes = {n: s for form, leaf in leaves for n, s in form.stored_shapes(leaf.shape).items()}
    tensors = _matched(folder, tensors, shapes)
    shardings = [None] * len(leaves)
    if mesh is not None:
        shardings = jax.tree.leaves(weight_shardings(model, mesh, head_axis))

    weights = []
    total = sum(leaf.size for _, leaf in leaves)
    hidden = None if progress else True  # To tqdm, None is "shown only on a terminal".
    with tqdm(
        desc="Loading weights", total=total, unit="", unit_scale=True, leave=False, disable=hidden
    ) as bar:
        for (form, leaf), sharding in zip(leaves, shardings, strict=True):
            weights.append(_to_device(tensors, form, leaf, sharding))
            bar.update(leaf.size)
    return jax.tree.unflatten(treedef, weights)


def fetch_weights(source: hub.Source, folder: Path, revision: str | None, progress: bool) -> Path:
    """The folder with all files of weights. `folder` must have their index, if there is one."""
    files = file_names(folder)
    if all((folder / name).exists() for name in files):
        return folder
    return hub.fetch(source, files, revision, progress=progress)


def read_config(
    folder: Path, ignoring: Sequence[str] = ()
) -> tuple[DecoderConfig, families.Family]:
    path = folder / "config.json"
    if not path.exists() and (folder / adapters.CONFIG).exists():
        raise CheckpointError(f"{folder} holds an adapter alone: merge it into its base model")
    stated = hub.read_json(path)
    try:
        return families.parse(stated, ignoring)
    except (ArithmeticError, TypeError, ValueError) as error:
        raise CheckpointError(f"{path}: {error}") from error


def _text_model(tensors: dict[str, StoredTensor], redundant: str) -> dict[str, StoredTensor]:
    """The tensors by their unwrapped names, without those that a text model has no use for."""
    kept: dict[str, StoredTensor] = {}
    skipped: dict[str, list[str]] = {}
    for name, tensor in tensors.items():
        if re.fullmatch(redundant, names.unwrapped(name)):
            continue
        if kind := names.unused_kind(name):
            skipped.setdefault(kind, []).append(name)
        elif tensor.dtype not in STORED_DTYPES:
            raise CheckpointError(
                f"{tensor.file}: {name} must be one of {', '.join(STORED_DTYPES)}, got "
                f"{tensor.dtype}. Quantised checkpoints are not supported"
            )
        elif (first := kept.setdefault(names.unwrapped(name), tensor)) is not tensor:
            raise CheckpointError(f"{tensor.file}: {first.name} and {name} name the same weight")
    if skipped:
        parts = " and ".join(f"{kind} ({_first_few(found)})" for kind, found in skipped.items())
        warnings.warn(f"loading the text model only, and skipping {parts}", stacklevel=3)
    return kept


def _tie(tensors: dict[str, StoredTensor], embedding_name: str) -> bool:
    """Whether the embedding can be the head too. If so, `tensors` is left with it alone."""
    if _HEAD not in tensors:
        return True
    head = tensors[_HEAD]
    embedding = tensors.setdefault(names.unwrapped(embedding_name), head)
    if embedding is head or embedding.equals(head):
        del tensors[_HEAD]
        return True
    warnings.warn(
        f"{_HEAD} differs from {embedding_name}, so both are used, as in transformers, although "
        "config.json ties them. Set its tie_word_embeddings to false",
        stacklevel=3,
    )
    return False


def _matched(
    folder: Path, tensors: dict[str, StoredTensor], shapes: dict[str, tuple[int, ...]]
) -> dict[str, StoredTensor]:
    """The tensors under the names in `shapes`, if they are exactly those and have those shapes."""
    wanted = {names.unwrapped(name): name for name in shapes}
    if missing := [name for key, name in wanted.items() if key not in tensors]:
        raise CheckpointError(f"{folder} lacks {_first_few(missing)}, which config.json calls for")
    if extra := [tensor.name for key, tensor in tensors.items() if key not in wanted]:
        raise CheckpointError(
            f"{folder} holds {_first_few(extra)}, for which config.json has no place"
        )
    for key, name in wanted.items():
        if (tensor := tensors[key]).shape != shapes[name]:
            raise CheckpointError(
                f"{tensor.file}: by config.json, {name} must have shape {shapes[name]}, "
                f"got {tensor.shape}"
            )
    return {name: tensors[key] for key, name in wanted.items()}


def _first_few(found: list[str]) -> str:
    more = f" and {len(found) - 3} more" if len(found) > 3 else ""
    return f"the tensor{'s' * (len(found) > 1)} {', '.join(found[:3])}{more}"


def _to_device(
    tensors: dict[str, StoredTensor], form: StoredForm, leaf: Any, sharding: Sharding | None
) -> jax.Array:
    def read(index: tuple[slice, ...] | None = None) -> np.ndarray:
        return form.read(tensors, leaf.shape, leaf.dtype, index or (slice(None),) * leaf.ndim)

    if sharding is None:
        array = jax.device_put(read(), may_alias=True)
    else:
        array = jax.make_array_from_callback(leaf.shape, sharding, read)
    return array.block_until_ready()  # Or host copies would pile up behind a slow transfer.
