"""Loads a Hugging Face checkpoint into a `Decoder`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh
from jax.typing import DTypeLike
from tqdm.auto import tqdm

from jaxkv.checks import checked_dtype, whole_number_or_none
from jaxkv.config import FLOAT_DTYPES
from jaxkv.layers import LayerSpec
from jaxkv.models import families
from jaxkv.models.checkpoint import adapters, hub, matching, names, reading
from jaxkv.models.checkpoint.adapters import Adapter, Origin, Pinned
from jaxkv.models.checkpoint.forms import StoredForm
from jaxkv.models.checkpoint.hub import CheckpointError
from jaxkv.models.checkpoint.quantized import join_scales
from jaxkv.models.checkpoint.tensors import INDEX_FILE, Tensor, file_names, list_tensors
from jaxkv.models.config import DecoderConfig
from jaxkv.models.decoder import Decoder, abstract_decoder
from jaxkv.models.sharding import sharding_of
from jaxkv.placement import Placement
from jaxkv.products.quantizing import checked_format
from jaxkv.products.weights import is_quantized


def load_config(
    name_or_folder: hub.Source, revision: str | None = None, *, max_seq_len: int | None = None
) -> DecoderConfig:
    """The architecture of a checkpoint, from its config.json alone. The arguments are `load`'s."""
    folder = Origin.of(name_or_folder, revision).base.fetch(hub.CONFIGS)
    return read_config(folder, whole_number_or_none("max_seq_len", max_seq_len))[0]


def load_layers(name_or_folder: hub.Source, revision: str | None = None) -> Sequence[LayerSpec]:
    """A checkpoint's layers, also where its quantised weights or its RoPE cannot be run."""
    irrelevant = *families.QUANTIZATION_FIELDS, "rope_scaling", "rope_parameters"
    folder = Origin.of(name_or_folder, revision).base.fetch(hub.CONFIGS)
    return read_config(folder, ignoring=irrelevant)[0].layers


def load(
    name_or_folder: hub.Source,
    dtype: DTypeLike = jnp.float32,
    *,
    quantize: Literal["int8", "int4"] | None = None,
    max_seq_len: int | None = None,
    revision: str | None = None,
    mesh: Mesh | None = None,
    head_axis: str | None = "model",
    progress: bool = True,
) -> Decoder:
    """Loads a checkpoint in safetensors, of one of the families in docs/models.md.

    It takes little more memory than the loaded weights. A model that was downloaded before, even a
    gated one, also loads offline, or once the hub has been silent for `HF_HUB_ETAG_TIMEOUT`.

    The checkpoint may be as a trainer saved it: inside a wrapper such as FSDP's, `torch.compile`'s
    or TRL's, with fused experts, or without its head if that is tied. A warning names what is
    skipped: a value head, a vision or audio tower, rotary tables, or adapter files that change
    nothing. A trained adapter beside full weights is refused, as they may hold it already.

    A LoRA adapter of PEFT is merged into the base model that `base_model_name_or_path` names in its
    adapter_config.json. That follows `lora_alpha`, `alpha_pattern`, `rank_pattern`, rsLoRA, DoRA,
    adapted embeddings and `modules_to_save`, which may enlarge the vocabulary. The sum is made in
    float32 and then takes `dtype` and `quantize`, so an adapted FP8 matrix is no longer FP8.

    Args:
      name_or_folder: A Hugging Face hub name, or a folder that `save_pretrained` wrote.
      dtype: Of the weights, whatever floats the files hold, and of the products with quantised
        ones. An accelerator wants bfloat16, or float16 below compute capability 8.0. float16 is
        slow on a CPU. The norms, the residual stream and the logits are always float32.
      quantize: Rounds the matrices to "int8" or "int4" while reading them. Those that the files
        hold in MXFP4 or FP8 stay so, with or without this. With "int4", the embeddings, the head
        and a matrix whose inputs are no multiple of 8 get int8. Norms, biases, routers and a few
        small matrices are never rounded. A quantised weight is no `nnx.Param` and has no gradient;
        its `dequantize()` gives it in float32.
      max_seq_len: The longest sequence to come. It matters only to LongRoPE, as in Phi-3, which
        rotates long sequences in another way. By default such a model refuses those. With a longer
        limit it rotates all in that way, so that the short ones differ from transformers'.
      revision: A branch, tag or commit on the hub. All files come from one commit.
      mesh: Splits attention by head, the MLP and each expert by width, and the embedding by token,
        over `head_axis`. What does not divide evenly is replicated, but quantised experts are then
        split by output. Each process reads only its own share of what is not quantised.
      head_axis: The axis of the mesh that `jaxkv.init` splits the KV heads over. With None, each
        device holds all weights.
      progress: Whether to show progress bars.

    Raises:
      CheckpointError: The model cannot be had, or cannot be run as its makers meant. The config is
        checked before any weight is downloaded. A pickle is never opened.
    """
    dtype, format = checked_dtype(dtype, FLOAT_DTYPES), checked_format(quantize)
    max_seq_len = whole_number_or_none("max_seq_len", max_seq_len)
    if mesh is not None:
        Placement.of(mesh, head_axis)  # This refuses a bad one before anything is downloaded.
    origin = Origin.of(name_or_folder, revision, mesh)
    folder = origin.base.fetch([*hub.CONFIGS, INDEX_FILE])
    config, family = read_config(folder, max_seq_len)
    if (folder / adapters.CONFIG).exists():
        folder = origin.base.fetch(adapters.FILES, progress)
    adapters.check_leftovers(folder)
    adapter = origin.adapter and Adapter.read(origin.adapter, family.redundant(config), progress)

    # The weights are fetched last, so that a refusal costs no download.
    folder = fetch_weights(origin.base, folder, progress)
    tensors = matching.text_model(read_tensors(folder), family.redundant(config))
    table = family.all_names(config)
    config = matching.settle_tables(config, tensors, f"{table['embedding']}.weight", adapter)
    plain = abstract_decoder(config, dtype)
    wanted = matching.find_weights(plain, tensors, table, family.norm_offset)
    if adapter is not None:
        adapter.merge_into(
            tensors, {names.unwrapped(w.form.name) for w in wanted if w.form.transposed}
        )
    tensors = matching.matched(folder, tensors, wanted)

    def read(attributes: list[str], form: StoredForm, like: Any) -> Any:
        codes = None
        if reading.may_be_quantized(attributes):
            codes = reading.read_codes(tensors, form, like, reading.format_for(attributes, format))
        sharding = mesh and sharding_of(config, attributes, codes or like, mesh, head_axis)
        if codes is None:
            return reading.read_plain(tensors, form, like, sharding)
        return reading.put_codes(codes, sharding)

    weights = []
    total = sum(each.like.size for each in wanted)
    hidden = None if progress else True  # To tqdm, None is "shown only on a terminal".
    with tqdm(
        desc="Loading weights", total=total, unit="", unit_scale=True, leave=False, disable=hidden
    ) as bar:
        for each in wanted:
            # Without the wait, the host's copies would pile up behind a slow transfer.
            weights.append(jax.block_until_ready(read(*each)))
            bar.update(weights[-1].size)
    model = jax.tree.unflatten(jax.tree.structure(plain), weights)
    return jax.tree.map(_freeze_codes, model, is_leaf=_is_parameter)


def _is_parameter(part: Any) -> bool:
    return isinstance(part, nnx.Param)


def _freeze_codes(part: Any) -> Any:
    """Codes have no gradient, so no optimizer may take them for a `Param`."""
    is_codes = _is_parameter(part) and is_quantized(part.get_value())
    return nnx.Variable(part.get_value()) if is_codes else part


def fetch_weights(pinned: Pinned, folder: Path, progress: bool) -> Path:
    """The folder with all files of weights. `folder` must have their index, if there is one."""
    files = file_names(folder)
    is_whole = all((folder / name).exists() for name in files)
    return folder if is_whole else pinned.fetch(files, progress)


def read_tensors(folder: Path) -> dict[str, Tensor]:
    return join_scales(list_tensors(folder), hub.read_json(folder / "config.json"))


def read_config(
    folder: Path, max_seq_len: int | None = None, ignoring: Sequence[str] = ()
) -> tuple[DecoderConfig, families.Family]:
    stated = hub.read_json(path := folder / "config.json")
    try:
        return families.parse(stated, max_seq_len, ignoring)
    except (ArithmeticError, TypeError, ValueError) as error:
        raise CheckpointError(f"{path}: {error}") from error
