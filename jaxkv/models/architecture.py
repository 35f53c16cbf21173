"""A decoder's config as text that every release writes alike, since saved caches hold its hash."""

import dataclasses
import json
from typing import Any

from jaxkv.layers import LayerSpec
from jaxkv.models.config import DecoderConfig

UNHASHED = ("max_positions", "vectors")


def architecture_text(config: DecoderConfig) -> str:
    """Canonical JSON of all that decides K and V of tokens.

    A field that has its default is left out, at any depth, so a new field changes no text. To
    rename one, or to change its default, takes a migration.
    """
    return _as_text({name: x for name, x in _as_json(config).items() if name not in UNHASHED})


def vectors_text(config: DecoderConfig) -> str:
    """The same for what else decides K and V of vectors."""
    return _as_text(_as_json(config.vectors))


def _as_text(fields: Any) -> str:
    return json.dumps(fields, sort_keys=True, separators=(",", ":"))


def _as_json(value: Any) -> Any:
    if isinstance(value, LayerSpec):
        return {"kind": value.tag, **value.to_json()}
    if dataclasses.is_dataclass(value):
        stated = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
        return {field.name: _as_json(own) for field, own in stated if own != field.default}
    if isinstance(value, tuple | list):
        return list(map(_as_json, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value
