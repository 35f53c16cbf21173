"""How a checkpoint's makers want it to be run: its stop tokens and its sampling settings."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from jaxkv.generation.sampling import GREEDY, Sampling, per_request
from jaxkv.models import hub
from jaxkv.models.hub import CheckpointError

_FILES = ("config.json", "generation_config.json")
_DRAWS = ("temperature", "top_k", "top_p", "min_p")
_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")


@dataclasses.dataclass(frozen=True)
class GenerationConfig:
    """A checkpoint's stop tokens, and in `settings` the fields of its generation_config.json."""

    stop_tokens: frozenset[int] = frozenset()
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def load(cls, name_or_folder: hub.Source, revision: str | None = None) -> Self:
        folder = hub.fetch(name_or_folder, _FILES, revision)
        stops = frozenset(id for name in _FILES for id in _eos_ids(folder / name))
        return cls(stops, hub.optional_json(folder / "generation_config.json"))

    @property
    def sampling(self) -> Sampling:
        """The settings are checked only here, so that a bad one keeps no model from loading."""
        samples = self.settings.get("do_sample")
        names = _DRAWS + _PENALTIES if samples else _PENALTIES
        stated = {n: value for n in names if (value := self.settings.get(n)) is not None}
        if stated.get("top_k") == -1:  # This is how vLLM says that all tokens are kept.
            stated["top_k"] = 0
        sampling = (Sampling() if samples else GREEDY).replace(**stated)
        try:
            per_request(sampling, 1)
        except (TypeError, ValueError) as error:
            raise CheckpointError(f"generation_config.json: {error}") from None
        return sampling


def _eos_ids(path: Path) -> Iterator[int]:
    config = hub.optional_json(path)
    for section in (config, config.get("text_config")):
        stated = section.get("eos_token_id") if isinstance(section, dict) else None
        for id in stated if isinstance(stated, list) else [stated]:
            if type(id) is int:
                yield id
            elif id is not None:
                raise CheckpointError(
                    f"{path}: eos_token_id must be an integer, a list of them or null, "
                    f"got {stated!r}"
                )
