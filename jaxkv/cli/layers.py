"""Layers as the command line writes them: `window:1024*5,full`."""

import argparse
import dataclasses
import re
from typing import Any

import jax
import jax.numpy as jnp

from jaxkv.layers import KINDS, LayerSpec

_LAYERS = re.compile(r"\s*([a-z]+)(?::(\d{1,18}))?(?:\s*\*\s*(\d{1,4}))?\s*", re.ASCII)

# The fields that say how much a layer stores. They change no hit, so they are not asked for.
_ANY_SIZE: dict[str, Any] = {
    **dict.fromkeys(["num_kv_heads", "head_dim", "latent_dim", "rope_dim"], 1),
    "state": jax.ShapeDtypeStruct((), jnp.float32),
}


def layer_list(text: str) -> list[LayerSpec]:
    """An argument that lists kinds of layer, each with its span if it has one, and a count."""
    return [spec for word in text.split(",") for spec in _layers(word)]


def _layers(word: str) -> list[LayerSpec]:
    match = _LAYERS.fullmatch(word)
    if match is None or match[1] not in KINDS or bool(match[2]) != bool(_spans(match[1])):
        forms = ", ".join(tag + ":N" * len(_spans(tag)) for tag in KINDS)
        raise argparse.ArgumentTypeError(
            f"expected any of {forms}, each with an optional *COUNT, got {word!r}"
        )
    tag, span, count = match.groups("1")
    if not int(count):
        raise argparse.ArgumentTypeError(f"a count must be at least 1, got {word!r}")
    try:
        spec = KINDS[tag](**{name: _ANY_SIZE.get(name, int(span)) for name in _fields(tag)})
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return [spec] * int(count)


def _fields(tag: str) -> list[str]:
    kind: Any = KINDS[tag]
    return [field.name for field in dataclasses.fields(kind)]


def _spans(tag: str) -> list[str]:
    return [name for name in _fields(tag) if name not in _ANY_SIZE]
