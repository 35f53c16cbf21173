"""The fields by which OpenAI's and vLLM's requests shape a reply, as the options of `LLM`."""

import contextlib
import reprlib
from collections.abc import Mapping
from typing import Any

from jaxkv.request_files.conversations import decoded
from jaxkv.request_files.request import Fields

FIELDS = (
    *("response_format", "text.format", "structured_outputs", "guided_json", "guided_regex"),
    *("guided_choice", "tool_choice", "function_call", "logit_bias"),
)
_VLLM = {"json": "schema", "regex": "regex", "choice": "choices"}


def is_empty_one(name: str, value: Any) -> bool:
    """Whether an empty value is a constraint all the same: the schema {} asks for any JSON."""
    return name in ("guided_json", "guided_choice") and value not in (None, "")


def options_of(fields: Mapping[str, Any]) -> Fields:
    """Those that some of the `FIELDS` ask for."""
    options: Fields = {}
    for name, value in fields.items():
        for option, own in _translate(name, value).items():
            if options.setdefault(option, own) != own:
                raise ValueError(f'"{name}" asks for another {option} than an earlier field does')
    for option, value in options.items():  # `LLM` would take a list as one for each prompt.
        is_list = isinstance(value, list)
        if is_list != (option == "choices") or (
            is_list and not all(isinstance(x, str) for x in value)
        ):
            raise ValueError(f"{reprlib.repr(value)} cannot be a request's {option}")
    return options


def _translate(name: str, value: Any) -> Fields:
    if name in ("tool_choice", "function_call"):
        return {"tool_choice": value}
    if name.startswith("guided_"):
        return {_VLLM[name.removeprefix("guided_")]: value}
    if not isinstance(value := decoded(value, name), dict):
        raise ValueError(f'"{name}" must be an object, got {reprlib.repr(value)}')
    value = {key: own for key, own in value.items() if own is not None}
    if name == "logit_bias":
        with contextlib.suppress(ValueError):
            return {name: {int(token): amount for token, amount in value.items()}}
        raise ValueError(f'the keys of "{name}" must be token ids, got {reprlib.repr(list(value))}')
    if name == "response_format":
        return _from_format(name, value)
    known = {"format"} if name == "text.format" else _VLLM.keys()
    if other := next((key for key in value if key not in known and value[key]), None):
        raise ValueError(f'"{other}" in "{name.removesuffix(".format")}" is not supported')
    if name == "text.format":
        return _translate("response_format", value.get("format", {"type": "text"}))
    return {_VLLM[key]: own for key, own in value.items() if key in known}


def _from_format(name: str, format: Fields) -> Fields:
    kind, details = format.get("type"), format.get("json_schema", format)
    if kind == "text":
        return {}
    if kind == "json_object":  # llama.cpp's server takes a schema here too.
        return {"schema": format.get("schema", {"type": "object"})}
    if kind == "json_schema" and isinstance(details, dict) and details.get("schema") is not None:
        return {"schema": details["schema"]}
    raise ValueError(
        f'"{name}" must have the type text, json_object, or json_schema with a "schema", got '
        f"{reprlib.repr(format)}"
    )
