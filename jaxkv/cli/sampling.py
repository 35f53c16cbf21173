"""How `generate` and `chat` sample: as their flags say, or else a file's line or the checkpoint."""

import argparse
import reprlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxkv import Sampling
from jaxkv.checks import MAX_SAMPLES, whole_number
from jaxkv.cli.options import positive
from jaxkv.sampling.parameters import GREEDY, NUMBERS, per_request

if TYPE_CHECKING:
    from jaxkv.llm.llm import LLM

# Keywords of `LLM.submit`, but with the fields of `Sampling` in place of `sampling`.
Keywords = dict[str, Any]

_MAX_NEW_TOKENS = 256
_IMPLY_SAMPLING = ("top_k", "top_p", "min_p", "seed")
_HELP = {
    "temperature": "default: 1 with --top-k, --top-p, --min-p, --seed or -n above 1, or else 0",
    "top_k": "keep the N likeliest tokens",
    "top_p": "keep the likeliest tokens that add up to X",
    "min_p": "keep those X times as likely as the likeliest",
    "repetition_penalty": "above 1, disfavours tokens seen",
    "presence_penalty": "taken from the logits of tokens made",
    "frequency_penalty": "the same, for each time they were",
    "min_tokens": "pick no stop token before so many",
}
# Odd and far from any small number, so that the lines of seed 0 are not those of seed 1, shifted.
_SEED_STRIDE = 0x9E3779B97F4A7C15


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("sampling", "Greedy, unless a flag asks for more.").add_argument
    add("--max-new-tokens", type=positive, metavar="N", help=f"default: {_MAX_NEW_TOKENS}")
    add(
        "--checkpoint-sampling",
        action="store_true",
        help="start from the settings in the model's generation_config.json; each flag "
        "overrides its own",
    )
    for name, field in NUMBERS.items():
        kind, metavar = (int, "N") if field.metadata["range"].dtype is np.int32 else (float, "X")
        add(f"--{name.replace('_', '-')}", type=kind, metavar=metavar, help=_HELP.get(name))
    add(
        "--seed",
        type=int,
        metavar="N",
        help="make the samples repeatable; each request draws by its place in the input",
    )
    add(
        "--stop",
        action="append",
        metavar="TEXT",
        help="end before TEXT, taken literally, so a newline is $'\\n' in Bash; may be repeated",
    )
    add("--keep-special-tokens", action="store_true", help="show them in the text")


def from_flags(arguments: argparse.Namespace) -> Keywords:
    """The settings that flags gave, checked before the model is waited for."""
    names = (*NUMBERS, "max_new_tokens", "n", "seed", "stop")
    flags = {name: v for name, v in vars(arguments).items() if name in names and v is not None}
    _check(flags)
    return flags | {"skip_special_tokens": not arguments.keep_special_tokens}


def for_line(own: Mapping[str, Any], flags: Keywords, index: int) -> Keywords:
    """A line's own settings, where no flag overrides them. Of two limits, the lower holds."""
    own = dict(own)
    if own.get("top_k") == -1:  # As vLLM writes "all".
        own["top_k"] = 0
    if type(own.get("seed")) is int:  # OpenAI's may be negative.
        own["seed"] %= 2**64
    _check(own)
    settings = own | flags
    if "max_new_tokens" in own:
        settings["max_new_tokens"] = min(own["max_new_tokens"], settings["max_new_tokens"])
    if "seed" in flags:  # A line's numbers depend on its place, and not on what else is run.
        settings["seed"] = (flags["seed"] + index * _SEED_STRIDE) % 2**64
    return settings


def choose_base(llm: "LLM", arguments: argparse.Namespace) -> Sampling:
    """What holds where neither a flag nor a line says otherwise."""
    return llm.checkpoint_sampling if arguments.checkpoint_sampling else GREEDY


def to_keywords(settings: Keywords, base: Sampling) -> Keywords:
    """The keywords of `LLM.submit` or `stream`."""
    keywords = {"max_new_tokens": _MAX_NEW_TOKENS} | settings
    fields = {name: keywords.pop(name) for name in (*NUMBERS, "logit_bias") if name in settings}
    asks = settings.get("n", 1) > 1 or any(name in settings for name in _IMPLY_SAMPLING)
    if asks and not base.temperature:
        fields.setdefault("temperature", 1.0)
    return keywords | {"sampling": base.replace(**fields)}


def _check(settings: Keywords) -> None:
    """Raises a `ValueError` for a bad value. `LLM` would take a list as one for each prompt."""
    try:
        for name, value in settings.items():
            if name == "stop":
                stops = value if isinstance(value, list) else [value]
                if not all(stop and isinstance(stop, str) for stop in stops):
                    got = reprlib.repr(value)
                    raise ValueError(f"stop must be strings that are not empty, got {got}")
            elif name not in NUMBERS:
                most = MAX_SAMPLES if name == "n" else 2**64 - 1
                whole_number(name, value, 0 if name == "seed" else 1, most)
            elif type(value) not in (int, float) or (type(value) is int and abs(value) >= 2**31):
                raise ValueError(f"{name} must be a number below 2**31, got {reprlib.repr(value)}")
        if fields := {name: settings[name] for name in NUMBERS if name in settings}:
            per_request(Sampling(**fields), 1)
    except TypeError as error:
        raise ValueError(str(error)) from None
