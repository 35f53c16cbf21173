"""The config in a saved cache's metadata."""

import json
from typing import Any

import numpy as np

from jaxkv.config import CacheConfig, groups_of
from jaxkv.layers import KINDS, LayerSpec
from jaxkv.layers.recurrent import UnknownNodeError
from jaxkv.lines import parse_json
from jaxkv.saving.container import Reader, damaged
from jaxkv.status import CacheError

_SIZES = ("num_blocks", "max_seqs", "max_seq_len", "block_size", "num_checkpoints")


def config_text(config: CacheConfig) -> str:
    """The config as JSON, with each layer's tag and group."""
    layers = [
        {**_tagged(spec), "group": group}
        for spec, group in zip(config.layers, groups_of(config).group_of, strict=True)
    ]
    sizes = {name: getattr(config, name) for name in _SIZES}
    return json.dumps({**sizes, "dtype": np.dtype(config.dtype).name, "layers": layers})


def saved_config(reader: Reader, given: CacheConfig | None) -> CacheConfig:
    """The file's config. Where a layer of `given` would be saved the same, that spec is used.

    This is how a recurrent state gets back a class of the user's, which a file cannot rebuild.
    """
    try:
        fields = parse_json(reader.metadata["config"], "config")
        layers = fields.pop("layers")
        groups = tuple(layer.pop("group") for layer in layers)
        if reader.metadata["version"] == "1":
            layers = [_from_version_1(layer) for layer in layers]
        known = dict(enumerate(given.layers if given else ()))
        specs = [_spec(layer, known.get(index)) for index, layer in enumerate(layers)]
        config = CacheConfig(specs, **fields)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise damaged(f"its config is not valid ({type(error).__name__}: {error})") from None
    if groups != groups_of(config).group_of:
        raise damaged(f"its layers must be in groups {groups_of(config).group_of}, got {groups}")
    return config


def check_compatible(saved: CacheConfig, given: CacheConfig) -> None:
    """Raises unless the two differ only in how much they hold."""
    layers = enumerate(zip(saved.layers, given.layers, strict=False))
    for what, theirs, ours in (
        ("block_size", saved.block_size, given.block_size),
        ("dtype", saved.dtype, given.dtype),
        ("number of layers", len(saved.layers), len(given.layers)),
        *((f"layer {index}", *specs) for index, specs in layers),
    ):
        if theirs != ours:
            raise CacheError(
                f"the config is incompatible: {what} was saved as {theirs}, got {ours}"
            )


def _tagged(spec: LayerSpec) -> dict[str, Any]:
    return {"kind": spec.tag, **spec.to_json()}


def _spec(layer: dict[str, Any], known: LayerSpec | None) -> LayerSpec:
    if known is not None and _tagged(known) == layer:
        return known
    if (tag := layer.pop("kind")) not in KINDS:
        raise CacheError(
            f"it has a layer of the kind {tag!r:.40}, and this release knows {', '.join(KINDS)}. "
            "If a newer jaxkv wrote it, upgrade"
        )
    try:
        return KINDS[tag].from_json(layer)
    except UnknownNodeError as error:
        raise CacheError(
            f"a recurrent state in it is a {error}, which a file cannot rebuild. Pass a config "
            "with the layers that it was saved with"
        ) from None


def _from_version_1(layer: dict[str, Any]) -> dict[str, Any]:
    """Version 1 has no tags. Its layers have a window, which is null for full attention."""
    window = layer.pop("window")
    return layer | ({"kind": "full"} if window is None else {"kind": "window", "window": window})
