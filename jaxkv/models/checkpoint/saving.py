"""Writes a `Decoder` as a Hugging Face checkpoint."""

import collections
import dataclasses
import json
import os
import re
import shutil
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from jax.experimental import multihost_utils
from jax.typing import DTypeLike

from jaxkv.checks import checked_dtype
from jaxkv.config import FLOAT_DTYPES
from jaxkv.models import families
from jaxkv.models.checkpoint import adapters, folders, hub, matching, merging, names
from jaxkv.models.checkpoint.hub import CheckpointError
from jaxkv.models.checkpoint.loading import fetch_weights, read_config, read_tensors
from jaxkv.models.checkpoint.tensors import INDEX_FILE, SINGLE_FILE, Tensor
from jaxkv.models.config import DecoderConfig
from jaxkv.models.decoder import Decoder, abstract_decoder, summary

Tensors = Iterator[tuple[str, np.ndarray]]
Files = dict[str, Path]  # By their names in the new folder.

_SHARD_BYTES = 2**30  # The safetensors package needs all of a file's tensors in memory at once.
_WEIGHT_FILES = SINGLE_FILE, INDEX_FILE, "model-*-of-*.safetensors"
_OTHER_CONFIGS = "generation_config.json", "preprocessor_config.json", "processor_config.json"
_COPIED_FILES = *hub.TOKENIZER_FILES, *_OTHER_CONFIGS


def save(
    model: Decoder,
    folder: str | os.PathLike[str],
    like: hub.Source,
    *,
    dtype: DTypeLike | None = None,
    revision: str | None = None,
) -> None:
    """Writes a folder that transformers and `load` read to the same logits.

    Adapters are merged, and quantised weights are written as the floats that they stand for.
    The weights go into files of up to 1 GiB, or of one larger tensor, and the host holds one file
    at a time. Where the model spans several processes, all must call this, and the first writes.

    A checkpoint that is already in the folder is replaced once the new one is whole, so an error or
    an interrupt leaves it as it was. Its shards are deleted. Adapter files, and tokenizer files
    that `like` lacks, are moved into a subfolder `replaced-*`, with a warning. Other files stay.

    Args:
      model: Its projections may be wrapped in `nnx.LoRA`, or in any module that is linear and has
        no dropout on. No other part may have been replaced.
      folder: It is made if need be. It may be `like` itself, and only then is a value head kept.
      like: A hub name or a folder with the same architecture, usually what `load` was given. The
        configs, the tokenizer, the chat templates and any vision or audio tower come from it.
        A multimodal one also decides whether the experts are stored fused.
      dtype: Of the stored matrices. By default the model's, or float32 if it has adapters, as
        16 bits would round a small update away. Norms and routers stay in float32 where it would
        round them.
      revision: Of `like`: a branch, tag or commit on the hub.

    Raises:
      CheckpointError: `like` does not match the model, or a part cannot be merged faithfully.
      OSError: The folder cannot be written.
    """
    if not isinstance(model, Decoder):
        raise TypeError(f"model must be a jaxkv.models.Decoder, got {type(model).__name__}")
    leaves = jax.tree.leaves(model)
    if any(isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct) for leaf in leaves):
        raise TypeError("the model's weights have no values: save a real model, outside jit")
    target = Path(folder).expanduser()
    origin = adapters.Origin.of(like, revision)
    source = origin.base.fetch(["config.json", INDEX_FILE, *_COPIED_FILES])
    config, family = read_config(source, model.config.max_positions)
    copied = _copied_files(origin, source)
    config = dataclasses.replace(config, tie_embeddings=model.head is None)
    if origin.adapter is not None:  # It may have added tokens.
        config = dataclasses.replace(config, vocab_size=model.config.vocab_size)
    _check_match(model.config, config, like)
    # In 16 bits, the weights that every decoder keeps in float32 stand out.
    plain = abstract_decoder(config, jnp.bfloat16)
    parts = list(merging.find_parts(model, plain))
    exact = jnp.float32 if merging.has_adapters(parts) else model.embedding.weight.dtype
    dtype = checked_dtype(exact if dtype is None else dtype, FLOAT_DTYPES)
    fields = _restated(hub.read_json(source / "config.json"), config, dtype)

    multimodal = families.MULTIMODAL.get(fields["model_type"])
    theirs = {}  # A multimodal family is published in several forms, so it keeps that of `like`.
    if multimodal:
        source = fetch_weights(origin.base, source, progress=True)
        theirs = {names.unwrapped(name): each for name, each in read_tensors(source).items()}
    carried = _carried(source, target, multimodal, family.redundant(config))

    def tensors() -> Tensors:
        for name, values in _stored_weights(parts, config, family, dtype, theirs):
            yield multimodal.renamed(name) if multimodal else name, values
        for name, tensor in carried.items():
            yield name, tensor.as_stored()

    if all(getattr(leaf, "is_fully_addressable", True) for leaf in leaves):
        _write(target, copied, fields, tensors())
    else:
        _write_together(target, copied, fields, tensors())


def _copied_files(origin: adapters.Origin, base: Path) -> Files:
    tokenizer = origin.of_tokenizer.fetch(hub.TOKENIZER_FILES) if origin.adapter else base
    places = (base, _OTHER_CONFIGS), (tokenizer, hub.TOKENIZER_FILES)
    return {name: place / name for place, files in places for name in hub.matching(place, files)}


def _check_match(actual: DecoderConfig, stated: DecoderConfig, like: hub.Source) -> None:
    def show(config: DecoderConfig, name: str) -> str:
        value = getattr(config, name)
        return summary(value) if name == "layers" else repr(value)

    differences = [
        f"{field.name} is {show(stated, field.name)} there and {show(actual, field.name)} here"
        for field in dataclasses.fields(DecoderConfig)
        if field.name not in ("max_positions", "tie_embeddings")  # Neither needs to agree.
        and getattr(stated, field.name) != getattr(actual, field.name)
    ]
    if differences:
        raise CheckpointError(
            f"like={os.fspath(like)!r} is another model: {'; '.join(differences)}"
        )


def _restated(stated: dict[str, Any], config: DecoderConfig, dtype: np.dtype) -> dict[str, Any]:
    """config.json for what is written, which is plain, with no wrapper and no code of its own."""

    def section(fields: dict[str, Any]) -> dict[str, Any]:
        dropped = "auto_map", "_name_or_path", *families.QUANTIZATION_FIELDS
        kept = {name: value for name, value in fields.items() if name not in dropped}
        # Before version 4.56, transformers knew the second name alone.
        return kept | {
            "tie_word_embeddings": config.tie_embeddings,
            "dtype": dtype.name,
            "torch_dtype": dtype.name,
        }

    fields = section(stated) | {"architectures": [families.class_name(stated["model_type"])]}
    if stated["model_type"] in families.MULTIMODAL:
        fields["text_config"] = section(stated.get("text_config") or {})
    fields.get("text_config", fields)["vocab_size"] = config.vocab_size
    return fields


def _carried(
    source: Path, target: Path, multimodal: families.Multimodal | None, redundant: str
) -> dict[str, Tensor]:
    """The tensors of `like` that `load` skipped and that the new checkpoint keeps, by new name."""
    is_only_copy = (
        target.exists() and target.samefile(source) and hub.matching(source, _WEIGHT_FILES)
    )
    carried = {}
    for stored, tensor in read_tensors(source).items() if multimodal or is_only_copy else ():
        name, kind = names.unwrapped(stored), names.unused_kind(stored)
        if kind in (names.VISION, names.AUDIO):
            carried[multimodal.towers + name if multimodal else name] = tensor
        elif is_only_copy and kind == names.OTHER_HEAD:
            carried[name] = tensor
        elif is_only_copy and re.fullmatch(redundant, name):
            carried[stored] = tensor
    return carried


def _stored_weights(
    parts: list[merging.Part],
    config: DecoderConfig,
    family: families.Family,
    dtype: np.dtype,
    theirs: dict[str, Tensor],
) -> Tensors:
    table, nonfinite = family.all_names(config), []
    waiting: dict[str, dict[int, np.ndarray]] = {}  # The parts so far of each fused tensor.
    for part in parts:
        is_float32 = jax.tree.leaves(part.plain)[0].dtype == np.float32
        for attributes, values in merging.weights_of(part):
            forms = names.forms_of(attributes, config, table, family.norm_offset)
            form = matching.choose_form(forms, values.shape, theirs)
            with np.errstate(over="ignore"):
                if is_float32:
                    stored = _narrowed_if_exact(values, form.offset, dtype)
                else:
                    stored = np.ascontiguousarray(values, dtype)
            if not _is_finite(stored):
                if _is_finite(values):
                    raise CheckpointError(f"{form.name} overflows {dtype}: use bfloat16 or float32")
                nonfinite.append(form.name)
            fused = waiting.setdefault(form.name, {})
            fused[form.part] = stored
            if len(fused) == len(form.shares):
                yield from form.encode([fused.pop(n) for n in sorted(fused)]).items()
    if nonfinite:
        message = (
            f"saving NaN or infinite weights in {len(nonfinite)} tensors, first {nonfinite[0]}"
        )
        warnings.warn(message, stacklevel=2)


def _narrowed_if_exact(values: np.ndarray, offset: int, dtype: np.dtype) -> np.ndarray:
    """A weight that is always float32, as a norm is, stays so if `dtype` would round it."""
    values = values.astype(np.float32)
    narrow = (values - offset).astype(dtype)
    return narrow if np.array_equal(narrow.astype(np.float32) + offset, values) else values - offset


def _is_finite(values: np.ndarray) -> bool:
    return all(np.isfinite(rows).all() for rows in np.array_split(values, 16))


def _write(target: Path, copied: Files, fields: dict[str, Any], tensors: Tensors) -> None:
    # transformers would apply an old adapter, and mix an old tokenizer's files with the new one's.
    misleading = (*adapters.FILES, *(_COPIED_FILES if copied else ()))
    try:
        with folders.replacing(target, _WEIGHT_FILES, misleading) as draft:
            _write_json(draft / "config.json", fields)
            for name, path in copied.items():
                (draft / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(path, draft / name)
            _write_shards(draft, tensors)
    except (OSError, safetensors.SafetensorError) as error:
        raise OSError(f"cannot save the model to {target}: {error}") from error


def _write_together(target: Path, copied: Files, fields: dict[str, Any], tensors: Tensors) -> None:
    """Every process helps to gather every tensor, even after the one that writes has failed."""
    written = False
    try:
        if jax.process_index() == 0:
            _write(target, copied, fields, tensors)
            written = True
    finally:
        collections.deque(tensors, maxlen=0)
        written = bool(multihost_utils.broadcast_one_to_all(np.int32(written)))
    if not written:
        raise OSError(f"process 0 could not save the model to {target}")


def _write_shards(draft: Path, tensors: Tensors) -> None:
    contents, total = [], 0
    for number, shard in enumerate(_shards(tensors)):
        safetensors.numpy.save_file(shard, draft / str(number), {"format": "pt"})
        shutil.copymode(draft / "config.json", draft / str(number))  # Or only its owner reads it.
        contents.append(list(shard))
        total += sum(values.nbytes for values in shard.values())
    if len(contents) == 1:
        (draft / "0").rename(draft / SINGLE_FILE)
        return
    places: dict[str, str] = {}
    for number, content in enumerate(contents):
        file_name = f"model-{number + 1:05}-of-{len(contents):05}.safetensors"
        (draft / str(number)).rename(draft / file_name)
        places |= dict.fromkeys(content, file_name)
    _write_json(draft / INDEX_FILE, {"metadata": {"total_size": total}, "weight_map": places})


def _shards(tensors: Iterable[tuple[str, np.ndarray]]) -> Iterator[dict[str, np.ndarray]]:
    """One dictionary, which is emptied and filled anew so that only one shard is ever held."""
    shard: dict[str, np.ndarray] = {}
    for name, values in tensors:
        if shard and sum(held.nbytes for held in shard.values()) + values.nbytes > _SHARD_BYTES:
            yield shard
            shard.clear()
        shard[name] = values
    yield shard


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", encoding="utf-8")
