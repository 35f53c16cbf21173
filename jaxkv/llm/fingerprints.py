"""The fingerprint by which `LLM` refuses a saved cache of another model.

It covers every bit of the weights, however they are sharded, and a `Decoder`'s config. Users' files
hold it, so each version must stay as it is. From the second on, a fingerprint starts with its own.
"""

import dataclasses
import hashlib
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxkv.cache.arguments import is_key
from jaxkv.identity.hashing import hash_model
from jaxkv.models import Decoder
from jaxkv.models.architecture import UNHASHED, architecture_text

# The fields that version 1 shows even where they have their defaults.
_ALWAYS_SHOWN = {
    "AttentionConfig": ("sinks", "gated", "joint_qk_norm", "v_norm", "k_as_v"),
    "ExpertsConfig": ("bias", "shared_width", "clamped_swiglu", "dense_blocks"),
    "LatentConfig": ("query_rank", "norm_eps"),
    "Rope": ("theta", "factor", "ramp"),
    "SoftmaxRouting": ("normalize",),
}


def fingerprint(model: Any, weights: list[jax.Array], like: str = "2:") -> str:
    """The model's fingerprint, in the version of the one that it is to be compared with."""
    if not (weights := [weight for weight in weights if not is_key(weight)]):
        raise ValueError(
            "a cache is saved with a fingerprint of the weights, but this model shows none. "
            "Give LLM jax.tree_util.Partial(apply, params), or a module of NNX or Equinox"
        )
    config = model.config if isinstance(model, Decoder) else None
    if ":" not in like:
        return _version_1(config, weights)
    lanes = hash_model(architecture_text(config) if config else "", weights)
    return "2:" + lanes.astype("<u4").tobytes().hex()


def _version_1(config: Any, weights: list[jax.Array]) -> str:
    fields = {} if config is None else _shown_fields(config)
    fields = {name: value for name, value in fields.items() if name not in UNHASHED}
    text = ", ".join(f"({name!r}, {value})" for name, value in sorted(fields.items()))
    digest = hashlib.sha256(f"[{text}]".encode())
    for weight in weights:
        # A copy is gathered, as JAX would keep the host's view for as long as the array lives.
        values = multihost_utils.process_allgather(weight.copy(), tiled=True)
        digest.update(f"{weight.dtype}{weight.shape}".encode())
        digest.update(np.ascontiguousarray(values).view(np.uint8).data)
    return digest.hexdigest()


def _shown_fields(part: Any) -> dict[str, str]:
    always = _ALWAYS_SHOWN.get(type(part).__name__, ())
    return {
        field.name: _as_version_1_text(value)
        for field in dataclasses.fields(part)
        if (value := getattr(part, field.name)) != field.default or field.name in always
    }


def _as_version_1_text(value: Any) -> str:
    """What `repr` gave when version 1 hashed it, whatever fields the classes have gained since."""
    if dataclasses.is_dataclass(value):
        fields = ", ".join(f"{name}={text}" for name, text in _shown_fields(value).items())
        return f"{type(value).__name__}({fields})"
    if isinstance(value, jax.ShapeDtypeStruct):
        return f"ShapeDtypeStruct(shape={value.shape}, dtype={value.dtype.name})"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{k!r}: {_as_version_1_text(v)}" for k, v in value.items()) + "}"
    if isinstance(value, tuple):
        return f"({', '.join(map(_as_version_1_text, value))}{',' * (len(value) == 1)})"
    return repr(value)
