"""How `generate` and `chat` sample: as their flags say, or else a file's line or the checkpoint."""

import argparse
import dataclasses
import reprlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from jaxkv import Sampling
from jaxkv.checks import MAX_SAMPLES, whole_number
from jaxkv.cli.options import positive
from jaxkv.request_files import Request
from jaxkv.sampling.parameters import GREEDY, per_request

if TYPE_CHECKING:
    from jaxkv.llm.llm import LLM

Settings = dict[str, Any]  # Fields of `Sampling`, and "max_new_tokens", "n", "seed" and "stop".

_MAX_NEW_TOKENS = 256
_FIELDS = [field.name for field in dataclasses.fields(Sampling)]
_IMPLY_SAMPLING = ("top_k", "top_p", "min_p", "seed")


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("sampling", "Greedy, unless a flag asks for more.").add_argument
    add("--max-new-tokens", type=positive, metavar="N", help=f"default: {_MAX_NEW_TOKENS}")
    add(
        "--checkpoint-sampling",
        action="store_true",
        help="start from the settings in the model's generation_config.json",
    )
    add("--temperature", type=float, metavar="T", help="default: 1 with one of the next four, or 0")
    add("--top-k", type=int, metavar="K", help="keep the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="keep the likeliest tokens that add up to P")
    add("--min-p", type=float, metavar="P", help="keep those P times as likely as the likeliest")
    add("--seed", type=int, help="make the samples repeatable")
    add("--repetition-penalty", type=float, metavar="X", help="above 1, disfavours tokens seen")
    add("--presence-penalty", type=float, metavar="X", help="taken from the logits of tokens made")
    add("--frequency-penalty", type=float, metavar="X", help="the same, for each time they were")
    add("--min-tokens", type=int, metavar="N", help="pick no stop token before so many")
    add("--stop", action="append", metavar="TEXT", help="end before TEXT; may be repeated")
    add("--keep-special-tokens", action="store_true", help="show them in the text")


def from_flags(arguments: argparse.Namespace) -> Settings:
    """The settings that flags gave, checked before the model is waited for."""
    names = (*_FIELDS, "max_new_tokens", "n", "seed", "stop")
    return _checked({k: v for k, v in vars(arguments).items() if k in names and v is not None})


def for_request(request: Request, flags: Settings) -> Settings:
    """A line's own settings, where no flag overrides them. Of two limits, the lower holds."""
    own = dict(request.settings)
    if not own:
        return flags
    if own.get("top_k") == -1:  # As vLLM writes "all".
        own["top_k"] = 0
    if type(own.get("seed")) is int:  # OpenAI's may be negative.
        own["seed"] %= 2**64
    try:
        settings = _checked(own) | flags
    except ValueError as error:
        raise ValueError(f"{request.where}: {error}") from None
    if "max_new_tokens" in own:
        settings["max_new_tokens"] = min(own["max_new_tokens"], settings["max_new_tokens"])
    return settings


def keywords(llm: "LLM", arguments: argparse.Namespace, each: Sequence[Settings]) -> dict[str, Any]:
    """The keywords of `LLM.generate` or `stream`, for prompts that have `each` one's settings."""
    base = llm.checkpoint_sampling if arguments.checkpoint_sampling else GREEDY
    samplings = [_sampling(base, settings) for settings in each]
    fields = {name: _one_or_each([getattr(s, name) for s in samplings]) for name in _FIELDS}
    seeds = [settings.get("seed") for settings in each]
    has_own_seeds = len(seeds) > 1 and any(seed != arguments.seed for seed in seeds)
    return {
        "max_new_tokens": _one_or_each([s.get("max_new_tokens", _MAX_NEW_TOKENS) for s in each]),
        "sampling": Sampling(**fields),
        "seed": seeds if has_own_seeds else seeds[0],
        "stop": _one_or_each([settings.get("stop", []) for settings in each]) or None,
        "skip_special_tokens": not arguments.keep_special_tokens,
    }


def _sampling(base: Sampling, settings: Settings) -> Sampling:
    asks = settings.get("n", 1) > 1 or any(name in settings for name in _IMPLY_SAMPLING)
    if asks and not base.temperature:
        base = base.replace(temperature=1.0)
    return base.replace(**{name: settings[name] for name in _FIELDS if name in settings})


def _one_or_each(values: list[Any]) -> Any:
    return values[0] if all(value == values[0] for value in values) else values


def _checked(settings: Mapping[str, Any]) -> Settings:
    checked = dict(settings)
    try:
        for name, value in settings.items():
            if name == "stop":
                checked[name] = _stop_strings(value)
            elif name == "n":
                whole_number(name, value, most=MAX_SAMPLES)
            elif name not in _FIELDS:
                whole_number(name, value, least=0 if name == "seed" else 1)
            elif type(value) not in (int, float) or (type(value) is int and abs(value) >= 2**31):
                raise ValueError(f"{name} must be a number below 2**31, got {reprlib.repr(value)}")
        per_request(_sampling(GREEDY, checked), 1)
    except TypeError as error:
        raise ValueError(str(error)) from None
    return checked


def _stop_strings(value: Any) -> list[str]:
    stops = [value] if isinstance(value, str) else value
    if not isinstance(stops, list) or not all(stop and isinstance(stop, str) for stop in stops):
        raise ValueError(f"stop must be strings that are not empty, got {reprlib.repr(value)}")
    return stops
