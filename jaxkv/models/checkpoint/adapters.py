"""Tells the files that a PEFT adapter left behind from an adapter that is part of the model."""

import warnings
from pathlib import Path

import numpy as np

from jaxkv.models.checkpoint import hub
from jaxkv.models.checkpoint.hub import CheckpointError
from jaxkv.models.checkpoint.tensors import tensors_in

CONFIG = "adapter_config.json"
_SAFETENSORS, _PICKLE = "adapter_model.safetensors", "adapter_model.bin"
FILES = CONFIG, _SAFETENSORS, _PICKLE


def check_leftovers(folder: Path) -> None:
    """Refuses an adapter that transformers would add to the weights, and warns of any other."""
    files = hub.matching(folder, FILES)
    if CONFIG in files and _changes_the_model(folder):
        raise CheckpointError(
            f"{folder} holds an adapter, which transformers adds to the weights: merge it into "
            f"them, or if that has been done, remove {CONFIG}"
        )
    if files:
        warnings.warn(f"skipping the leftover {' and '.join(files)} in {folder}", stacklevel=3)


def _changes_the_model(folder: Path) -> bool:
    if "peft_type" not in hub.read_json(folder / CONFIG):
        return False
    if not (folder / _SAFETENSORS).exists():
        return (folder / _PICKLE).exists()
    # LoRA adds B @ A, which is nothing while B is zero.
    return any(
        ".lora_B." not in tensor.name or tensor.read(np.dtype(np.float32)).any()
        for tensor in tensors_in(folder / _SAFETENSORS)
        if ".lora_A." not in tensor.name
    )
