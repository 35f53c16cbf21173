"""Turns and tools in the spellings of ShareGPT and OpenAI, as chat templates take them."""

import reprlib
from typing import Any

from jaxkv.lines import parse_json
from jaxkv.request_files.request import Messages

_SHAREGPT_ROLES = {
    "system": "system",
    **dict.fromkeys(["human", "user"], "user"),
    **dict.fromkeys(["gpt", "assistant", "chatgpt", "bing", "bard", "model"], "assistant"),
    **dict.fromkeys(["observation", "tool", "tool_response", "function_response"], "tool"),
}
_SHAREGPT_CALLS = ("function_call", "tool_call")


def from_turns(turns: Any, name: str) -> Messages:
    """Messages from a list of them, or of ShareGPT's turns."""
    return [
        _from_sharegpt(turn) if "from" in turn and turn.get("role") is None else turn
        for turn in objects(turns, name)
    ]


def from_responses(items: Any) -> Messages:
    """Messages from the `input` of a request to OpenAI's Responses API."""
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    messages: Messages = []
    for item in objects(items, '"input"'):
        kind = item.get("type") or "message"
        if kind == "message":
            rest = {name: value for name, value in item.items() if name != "type"}
            messages.append({"role": None} | rest)
        elif kind == "function_call":
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            call = _call(item) | {"id": item.get("call_id")}
            messages[-1].setdefault("tool_calls", []).append(call)
        elif kind == "function_call_output":
            output, id = item.get("output"), item.get("call_id")
            messages.append({"role": "tool", "content": output, "tool_call_id": id})
        else:
            raise ValueError(
                '"input" must hold messages, function calls and their outputs, '
                f"got an item of type {reprlib.repr(kind)}"
            )
    return messages


def as_tool(schema: dict[str, Any]) -> dict[str, Any]:
    """A function's schema inside the wrapper that templates expect, if it lacks that."""
    if "function" in schema:
        return schema
    if (kind := schema.get("type", "function")) != "function":
        raise ValueError(f'"tools" must hold functions, got one of type {reprlib.repr(kind)}')
    return {"type": "function", "function": {k: v for k, v in schema.items() if k != "type"}}


def decoded(value: Any, name: str) -> Any:
    """Data sets store JSON as a string where its shape differs from row to row."""
    return parse_json(value, f'"{name}"') if isinstance(value, str) else value


def objects(value: Any, name: str) -> list[dict[str, Any]]:
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise ValueError(f"{name} must be a list of objects, got {reprlib.repr(value)}")
    return value


def _from_sharegpt(turn: dict[str, Any]) -> dict[str, Any]:
    speaker, value = str(turn["from"]).lower(), turn.get("value")
    if speaker in _SHAREGPT_CALLS:
        calls = decoded(value, speaker)
        calls = calls if isinstance(calls, list) else [calls]
        return {"role": "assistant", "content": "", "tool_calls": list(map(_call, calls))}
    if speaker not in _SHAREGPT_ROLES:
        raise ValueError(
            '"from" must be system, human, gpt, function_call or observation, '
            f"got {reprlib.repr(turn['from'])}"
        )
    if not isinstance(value, str | list):
        raise ValueError(f'a turn\'s "value" must be a string, got {reprlib.repr(value)}')
    rest = {name: value for name, value in turn.items() if name not in ("from", "value")}
    return rest | {"role": _SHAREGPT_ROLES[speaker], "content": value}


def _call(call: Any) -> dict[str, Any]:
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        raise ValueError(f'a function call must have a "name", got {reprlib.repr(call)}')
    arguments = call.get("arguments") or call.get("parameters") or {}  # Llama writes the second.
    return {"type": "function", "function": {"name": call["name"], "arguments": arguments}}
