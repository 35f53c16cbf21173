"""How a checkpoint's makers want it to be run.

Its *rules* say where a text ends and what it never holds, and apply to every sample. Its *style*
says how to pick among the rest, and applies on request. A field that would change transformers'
output, and that the sampler has no stage for, is refused where it would apply.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from jaxkv.models.checkpoint import hub
from jaxkv.models.checkpoint.hub import CheckpointError
from jaxkv.sampling.parameters import GREEDY, Sampling, per_request
from jaxkv.sampling.penalties import FOREVER

_FILES = ("config.json", "generation_config.json")
_DRAWS = ("temperature", "top_k", "top_p", "min_p")
_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty", "min_tokens")

# The fields that have no stage, each with the value at which it does nothing.
_OTHER_RULES = dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id", "sequence_bias"])
_OTHER_DRAWS = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}
_OTHER_STYLES = {
    **dict.fromkeys(["num_beams", "guidance_scale", "encoder_repetition_penalty"], 1),
    **dict.fromkeys(["min_length", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"], 0),
    **dict.fromkeys(["penalty_alpha", "token_healing"], 0),
    **dict.fromkeys(["exponential_decay_length_penalty", "watermarking_config", "dola_layers"]),
}


@dataclasses.dataclass(frozen=True)
class GenerationConfig:
    """A checkpoint's stop tokens, and in `settings` the fields of its generation_config.json.

    The settings are checked when they are used, so that a bad one keeps no model from loading.
    """

    stop_tokens: frozenset[int] = frozenset()
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def load(cls, name_or_folder: hub.Source, revision: str | None = None) -> Self:
        folder = hub.fetch(name_or_folder, _FILES, revision)
        model, own = (hub.optional_json(folder / name) for name in _FILES)
        text = model["text_config"] if isinstance(model.get("text_config"), dict) else {}
        stops = [
            _listed(section.get("eos_token_id"), int, f"{folder / name}: eos_token_id")
            for name, section in zip((*_FILES, _FILES[0]), (model, own, text), strict=True)
        ]
        # Older checkpoints keep their settings in config.json, where transformers finds them too.
        return cls(frozenset().union(*stops), own or text | model)

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return tuple(filter(None, self._list("stop_strings", str)))

    @property
    def bans(self) -> dict[int, int]:
        """For each token that is ruled out, how many tokens of an output it is ruled out for."""
        self._refuse(_OTHER_RULES)
        words = self._list("bad_words_ids", list)
        if any(len(word) != 1 for word in words):
            self._refuse({"bad_words_ids": None})
        bad = _listed([id for (id,) in words], int, "generation_config.json: bad_words_ids")
        # As in transformers, a bad word does not keep a text from ending.
        always = [*self._list("suppress_tokens", int), *set(bad) - self.stop_tokens]
        first = self._list("begin_suppress_tokens", int)
        return dict.fromkeys(first, 1) | dict.fromkeys(always, FOREVER)

    @property
    def sampling(self) -> Sampling:
        samples = self.settings.get("do_sample")
        self._refuse(_OTHER_STYLES | (_OTHER_DRAWS if samples else {}))
        names = _DRAWS + _PENALTIES if samples else _PENALTIES
        settings = {"min_tokens": self.settings.get("min_new_tokens"), **self.settings}
        stated = {name: value for name in names if (value := settings.get(name)) is not None}
        if stated.get("top_k") == -1:  # This is how vLLM says that all tokens are kept.
            stated["top_k"] = 0
        sampling = (Sampling() if samples else GREEDY).replace(**stated)
        try:
            per_request(sampling, 1)
        except (TypeError, ValueError) as error:
            raise CheckpointError(f"generation_config.json: {error}") from None
        return sampling

    def _list(self, name: str, kind: type) -> list[Any]:
        return _listed(self.settings.get(name), kind, f"generation_config.json: {name}")

    def _refuse(self, neutral: Mapping[str, Any]) -> None:
        for name, nothing in neutral.items():
            if (value := self.settings.get(name)) not in (None, [], {}, nothing):
                raise CheckpointError(
                    f"generation_config.json sets {name}={value!r:.60}, which jaxkv cannot apply: "
                    "to do without it, remove it from a copy of the checkpoint"
                )


def _listed(stated: Any, kind: type, where: str) -> list[Any]:
    values = [] if stated is None else stated if isinstance(stated, list) else [stated]
    if any(type(value) is not kind for value in values):
        raise CheckpointError(
            f"{where} must be one {kind.__name__}, a list of them or null, got {stated!r:.60}"
        )
    return values
