"""A decoder's config as text that every release writes alike, since saved caches hold its hash."""

import dataclasses
import json
from typing import Any

from jaxkv.layers import LayerSpec
from jaxkv.models.config import DecoderConfig


def architecture_text(config: DecoderConfig) -> str:
    """Canonical JSON of all that decides K and V.

    A field that has its default is left out, at any depth, so a new field changes no text. To
    rename one, or to change its default, takes a migration.
    """
    fields = _as_json(config)
    fields.pop("max_positions", None)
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
