"""PEFT's LoRA adapters: finding the base model, merging one into it, and skipping leftovers."""

import dataclasses
import math
import re
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from jax.sharding import Mesh

from jaxkv.checks import positive_number
from jaxkv.models.checkpoint import hub, names
from jaxkv.models.checkpoint.hub import CheckpointError
from jaxkv.models.checkpoint.tensors import (
    INDEX_FILE,
    SINGLE_FILE,
    Index,
    StoredTensor,
    Tensor,
    tensors_in,
)

CONFIG = hub.CONFIGS[1]
_SAFETENSORS, _PICKLE = "adapter_model.safetensors", "adapter_model.bin"
FILES = CONFIG, _SAFETENSORS, _PICKLE

_FACTOR = re.compile(r"(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(\.weight)?")
# With any other, training began from base weights that PEFT had changed.
_PLAIN_STARTS = True, False, "gaussian", "eva", "orthogonal"
_UNSUPPORTED = (
    *("alora_invocation_tokens", "layer_replication", "trainable_token_indices", "lora_bias"),
    *("target_parameters", "use_qalora", "use_bdlora", "arrow_config", "kasa_config"),
)
_REMEDY = "Merge the adapter with PEFT's merge_and_unload, and load what that saves"
_FLOAT32 = np.dtype(np.float32)


class Pinned(NamedTuple):
    """A folder, or a name on the hub and one of its commits."""

    source: hub.Source
    revision: str | None

    def fetch(self, patterns: Collection[str], progress: bool = False) -> Path:
        return hub.fetch(self.source, list(patterns), self.revision, progress=progress)


class Origin(NamedTuple):
    """Where a model comes from: a checkpoint, and perhaps an adapter that names it."""

    base: Pinned
    adapter: Pinned | None = None

    @classmethod
    def of(cls, source: hub.Source, revision: str | None, mesh: Mesh | None = None) -> Self:
        given = Pinned(source, hub.pin(source, revision, mesh))
        folder = given.fetch(hub.CONFIGS)
        if not (folder / CONFIG).exists() or _has_weights(given, folder):
            return cls(given)
        settings = _read_settings(folder)
        base = settings.get("base_model_name_or_path")
        try:
            if not base or not isinstance(base, str):
                raise CheckpointError(f"got {base!r}")
            return cls(Pinned(base, hub.pin(base, settings.get("revision"), mesh)), given)
        except CheckpointError as error:
            raise CheckpointError(
                f"{folder} holds an adapter, so base_model_name_or_path in its {CONFIG} must name "
                f"its base model: {error}"
            ) from error

    @property
    def of_tokenizer(self) -> Pinned:
        """A trainer saves the tokenizer with the adapter, as it may have a new template."""
        if self.adapter is None:
            return self.base
        has_own = hub.matching(self.adapter.fetch(hub.TOKENIZER_FILES), hub.VOCABULARIES)
        return self.adapter if has_own else self.base


@dataclasses.dataclass(frozen=True)
class _Merged(Tensor):
    """`base + scale * b @ a`. With magnitudes, as in DoRA, each output's row is given its own."""

    base: Tensor
    factors: Mapping[str, StoredTensor]
    scale: float
    is_transposed: bool

    def read(self, dtype: np.dtype, index: Index | None = None) -> np.ndarray:
        a, b = (self.factors[name].read(_FLOAT32) for name in "AB")
        values = self.base.read(_FLOAT32)
        by_output = values.T if self.is_transposed else values
        for start in range(0, len(b), 1024):
            by_output[start : start + 1024] += self.scale * b[start : start + 1024] @ a
        if magnitudes := self.factors.get("magnitude_vector"):
            by_output *= (magnitudes.read(_FLOAT32) / np.linalg.norm(by_output, axis=1))[:, None]
        return self.converted(values[index or ...], dtype)


@dataclasses.dataclass(frozen=True)
class Adapter:
    """A LoRA's tensors, by the unwrapped names of the tensors that they change.

    Attributes:
      whole: Those that were trained in full, as with `modules_to_save`.
    """

    settings: Mapping[str, Any]
    factors: Mapping[str, Mapping[str, StoredTensor]]
    whole: Mapping[str, StoredTensor]

    @classmethod
    def read(cls, pinned: Pinned, redundant: str, progress: bool) -> Self:
        """`redundant` is a pattern of the base model's tensors that nothing reads."""
        folder = pinned.fetch([CONFIG, _SAFETENSORS], progress)
        if not (folder / _SAFETENSORS).exists():
            raise CheckpointError(
                f"{folder} has no {_SAFETENSORS}. A pickle such as {_PICKLE} can run code, so "
                "convert it first"
            )
        factors: dict[str, dict[str, StoredTensor]] = {}
        whole = {}
        for tensor in tensors_in(folder / _SAFETENSORS):
            name = names.unwrapped(tensor.name)
            # Beside a module that it trains in full, PEFT may save the one that it replaces.
            if names.unused_kind(name) or re.fullmatch(
                rf"{redundant}|.*\.original_module\..*", name
            ):
                continue
            if match := _FACTOR.fullmatch(name):
                role = match[2].removeprefix("embedding_")
                factors.setdefault(f"{match[1]}.weight", {})[role] = tensor
            else:
                whole[name] = tensor
        return cls(_read_settings(folder), factors, whole)

    def changes(self, name: str) -> bool:
        return name in self.factors or name in self.whole

    def merge_into(self, tensors: dict[str, Tensor], transposed: Collection[str]) -> None:
        """Adds the factors' products. `transposed` names the matrices that have inputs first."""
        for name, factors in self.factors.items():
            base, first = tensors.get(name), next(iter(factors.values()))
            if base is None:
                raise CheckpointError(
                    f"{first.file}: the base model has no tensor for {first.name}"
                )
            is_transposed = name in transposed or ".lora_embedding_" in first.name
            outputs, *inputs = base.shape[::-1] if is_transposed else base.shape
            shapes = {role: factor.shape for role, factor in factors.items()}
            rank = (*shapes.get("A", ()), 0)[0]
            wanted = {"A": (rank, *inputs), "B": (outputs, rank)}
            if shapes not in (wanted, wanted | {"magnitude_vector": (outputs,)}) or not rank:
                raise CheckpointError(
                    f"{first.file}: the adapter is for another model, since {name} has shape "
                    f"{base.shape} and its factors {shapes}"
                )
            scale = self._scale(factors["A"], rank)
            merged = base, factors, scale, is_transposed
            tensors[name] = _Merged(base.file, base.name, base.shape, "F32", *merged)

    def _scale(self, factor: StoredTensor, rank: int) -> float:
        """Of `alpha_pattern`, the first that matches the end of the module's path counts."""
        module = factor.name.removeprefix("base_model.model.").rpartition(".lora_")[0]
        try:
            patterns = (self.settings.get("alpha_pattern") or {}).items()
            own = (alpha for end, alpha in patterns if re.fullmatch(rf"(.*\.)?({end})", module))
            alpha = positive_number("lora_alpha", next(own, self.settings.get("lora_alpha", 8)))
        except (AttributeError, TypeError, ValueError, re.error) as error:
            raise CheckpointError(f"{factor.file.with_name(CONFIG)}: {error}") from error
        return alpha / (math.sqrt(rank) if self.settings.get("use_rslora") else rank)


def check_leftovers(folder: Path) -> None:
    """Refuses an adapter that may or may not be in the weights beside it. Warns of any other."""
    files = hub.matching(folder, FILES)
    if CONFIG in files and _changes_the_model(folder):
        raise CheckpointError(
            f"{folder} holds an adapter, beside weights that it may have been merged into. If so, "
            f"remove {CONFIG}. If not, move the adapter's files to a folder of their own"
        )
    if files:
        warnings.warn(f"skipping the leftover {' and '.join(files)} in {folder}", stacklevel=3)


def _has_weights(pinned: Pinned, folder: Path) -> bool:
    """Trainers may copy the base model's config.json to an adapter, but not its weights."""
    if not (folder / "config.json").exists():
        return False
    return any((pinned.fetch([name], True) / name).exists() for name in (INDEX_FILE, SINGLE_FILE))


def _read_settings(folder: Path) -> dict[str, Any]:
    settings = hub.read_json(path := folder / CONFIG)
    if (kind := settings.get("peft_type")) != "LORA":
        raise CheckpointError(f"{path}: peft_type must be LORA, got {kind!r}. {_REMEDY}")
    refused = [name for name in _UNSUPPORTED if settings.get(name)]
    if settings.get("init_lora_weights", True) not in _PLAIN_STARTS:
        refused.append("init_lora_weights")
    if refused:
        raise CheckpointError(
            f"{path}: {refused[0]}={settings[refused[0]]!r:.60} is not supported. {_REMEDY}"
        )
    return settings


def _changes_the_model(folder: Path) -> bool:
    if "peft_type" not in hub.read_json(folder / CONFIG):
        return False
    if not (folder / _SAFETENSORS).exists():
        return (folder / _PICKLE).exists()
    # LoRA adds B @ A, which is nothing while B is zero.
    return any(
        ".lora_B." not in tensor.name or tensor.read(_FLOAT32).any()
        for tensor in tensors_in(folder / _SAFETENSORS)
        if ".lora_A." not in tensor.name
    )
