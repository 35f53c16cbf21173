"""The fields of config.json, completed by transformers' class for them, and read by type."""

import copy
import dataclasses
import functools
import math
import re
from collections.abc import Mapping
from typing import Any

from jaxkv.checks import positive_number, whole_number
from jaxkv.models.checkpoint.library import import_transformers

_MAX_LAYERS = MAX_EXPERTS = 4096  # A damaged count must not keep a loop over them going.

# What transformers would act on or object to, although it does not change the model's logits.
_INERT = re.compile(
    r"\w+_token_id|(torch_)?dtype|id2label|label2id|num_labels|problem_type|output_\w+|use_cache"
    r"|pretraining_tp|use_return_dict|sub_configs|_.*"
)


class Fields(dict[str, Any]):
    """A JSON object whose getters raise errors that name the field."""

    def count(
        self, name: str, fallback: int | None = None, least: int = 1, most: float = math.inf
    ) -> int:
        value = whole_number(name, fallback if self.get(name) is None else self[name], least)
        if value > most:
            raise ValueError(f"{name} must be at most {most}, got {value}")
        return value

    def number(self, name: str, fallback: float | None = None) -> float:
        return positive_number(name, fallback if self.get(name) is None else self[name])

    def optional_number(self, name: str) -> float | None:
        return None if self.get(name) is None else self.number(name)

    def flag(self, name: str) -> bool:
        if self.get(name) not in (None, True, False):
            raise TypeError(f"{name} must be true or false, got {self[name]!r}")
        return bool(self.get(name))

    def section(self, name: str) -> "Fields":
        if not isinstance(self.get(name), dict | None):
            raise TypeError(f"{name} must be an object or null, got {self[name]!r}")
        return Fields(self.get(name) or {})

    def items_of(self, name: str) -> list[Any]:
        if not isinstance(self.get(name), list | None):
            raise TypeError(f"{name} must be a list or null, got {self[name]!r}")
        return self.get(name) or []

    def refuse(self, name: str, reason: str) -> None:
        """Raises if this field is set, as it changes the model in a way that is not implemented."""
        if self.get(name):
            raise ValueError(f"{name}={self[name]!r:.60} is not supported: {reason}")


def completed(stated: Mapping[str, Any]) -> Fields:
    """The fields with transformers' defaults, and with old spellings turned into today's."""
    kind = _config_class(stated["model_type"])
    given = Fields(copy.deepcopy(dict(stated)))
    for name in filter(_INERT.fullmatch, stated):
        del given[name]
    depth = kind.attribute_map.get("num_hidden_layers", "num_hidden_layers")
    for name in given.keys() & {"num_hidden_layers", depth}:
        given.count(name, most=_MAX_LAYERS)
    try:
        config = kind(**given)
        aliases = {name for pair in kind.attribute_map.items() for name in pair}
        fields = config.to_dict() | {n: getattr(config, n) for n in aliases if hasattr(config, n)}
    except Exception as error:  # Whatever a field of the wrong kind leads to.
        _check_sizes(given, kind)
        cause = " ".join(str(error).split())
        raise ValueError(
            f"transformers cannot read it ({type(error).__name__}: {cause})"
        ) from error
    return Fields(fields, model_type=stated["model_type"], pad_token_id=stated.get("pad_token_id"))


@functools.cache
def _config_class(model_type: str) -> Any:
    """transformers' class, without its checks: they refuse a soft cap of 30 for not being 30.0."""
    strict = import_transformers().CONFIG_MAPPING[model_type]
    return type(strict.__name__, (strict,), {"__validators__": {}})


def _check_sizes(given: Fields, kind: Any) -> None:
    """Names the field if a bad size is why transformers failed, as its own error would not."""
    for field in dataclasses.fields(kind):
        if type(field.default) is int and given.get(field.name) is not None:
            given.count(field.name, least=min(field.default, 1))
