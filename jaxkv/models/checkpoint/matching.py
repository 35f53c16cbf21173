"""Matches a checkpoint's tensors with the weights that its config calls for."""

import dataclasses
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jaxkv.models.checkpoint import names
from jaxkv.models.checkpoint.adapters import Adapter
from jaxkv.models.checkpoint.forms import Shape, StoredForm
from jaxkv.models.checkpoint.hub import CheckpointError
from jaxkv.models.checkpoint.tensors import STORED_DTYPES, Tensor
from jaxkv.models.config import DecoderConfig
from jaxkv.models.decoder import Decoder
from jaxkv.models.sharding import weight_names

_HEAD = "lm_head.weight"


class Wanted(NamedTuple):
    """A weight of a decoder, and how this checkpoint stores it."""

    attributes: list[str]  # The way to it from the model.
    form: StoredForm
    like: jax.ShapeDtypeStruct


def text_model(tensors: Mapping[str, Tensor], redundant: str) -> dict[str, Tensor]:
    """The tensors by their unwrapped names, without those that a text model has no use for."""
    kept: dict[str, Tensor] = {}
    skipped: dict[str, list[str]] = {}
    for name, tensor in tensors.items():
        if re.fullmatch(redundant, names.unwrapped(name)):
            continue
        if kind := names.unused_kind(name):
            skipped.setdefault(kind, []).append(name)
        elif tensor.dtype not in STORED_DTYPES:
            raise CheckpointError(
                f"{tensor.file}: {name} must be one of {', '.join(STORED_DTYPES)}, or be MXFP4 or "
                f"FP8 beside its scales, got {tensor.dtype}"
            )
        elif (first := kept.setdefault(names.unwrapped(name), tensor)) is not tensor:
            raise CheckpointError(f"{tensor.file}: {first.name} and {name} name the same weight")
    if skipped:
        parts = " and ".join(f"{kind} ({_first_few(found)})" for kind, found in skipped.items())
        warnings.warn(f"loading the text model only, and skipping {parts}", stacklevel=3)
    return kept


def settle_tables(
    config: DecoderConfig, tensors: dict[str, Tensor], embedding: str, adapter: Adapter | None
) -> DecoderConfig:
    """The config, with the vocabulary that the tensors have and a head if they need one.

    It leaves `tensors` with just those tables, and with what the adapter has trained in full.
    """
    is_tied, key = config.tie_embeddings and _tie(tensors, embedding), names.unwrapped(embedding)
    if adapter is None or key not in tensors:
        return dataclasses.replace(config, tie_embeddings=is_tied)
    if is_tied and (adapter.changes(key) or adapter.changes(_HEAD)):  # PEFT changes each by itself.
        is_tied, tensors[_HEAD] = False, tensors[key]
    tensors |= adapter.whole
    rows = tensors[key].shape[0] if key in adapter.whole else config.vocab_size  # With new tokens.
    return dataclasses.replace(config, tie_embeddings=is_tied, vocab_size=rows)


def find_weights(
    model: Decoder, tensors: Mapping[str, Tensor], table: names.Names, norm_offset: int
) -> list[Wanted]:
    """Each weight of an abstract model, in the order of its leaves."""

    def find(path: jax.tree_util.KeyPath, like: Any) -> Wanted:
        forms = names.forms_of(attributes := weight_names(path), model.config, table, norm_offset)
        return Wanted(attributes, choose_form(forms, like.shape, tensors), like)

    return [find(*each) for each in jax.tree.leaves_with_path(model)]


def choose_form(
    forms: Sequence[StoredForm], shape: Shape, tensors: Mapping[str, Tensor]
) -> StoredForm:
    """The first form that the tensors have a weight of this shape in, or else the nearest."""

    def faults(form: StoredForm) -> tuple[bool, bool]:
        name, stored = next(iter(form.stored_shapes(shape).items()))
        tensor = tensors.get(names.unwrapped(name))
        return tensor is None, tensor is None or tensor.shape != stored

    return min(forms, key=faults)


def matched(
    folder: Path, tensors: Mapping[str, Tensor], weights: Sequence[Wanted]
) -> dict[str, Tensor]:
    """The tensors by their forms' names, if they are exactly those and have the right shapes."""
    shapes = {n: s for w in weights for n, s in w.form.stored_shapes(w.like.shape).items()}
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


def _tie(tensors: dict[str, Tensor], embedding_name: str) -> bool:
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


def _first_few(found: list[str]) -> str:
    more = f" and {len(found) - 3} more" if len(found) > 3 else ""
    return f"the tensor{'s' * (len(found) > 1)} {', '.join(found[:3])}{more}"
