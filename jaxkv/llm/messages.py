"""Conversations as clients and data sets write them, in one spelling."""

import dataclasses
import json
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxkv.lines import MAX_NESTING
from jaxkv.llm.results import Completion

Message = dict[str, Any]
Messages = Sequence[Mapping[str, Any]]

MAX_VALUES = 2**20  # The strings, numbers, lists and objects of one conversation.
MAX_TEXT = 2**25  # Their characters.

_EXAMPLE = '{"role": "user", "content": "Hello"}'
_TEXT_TYPES = ("text", "input_text", "output_text")
_MEDIA = ("image", "audio", "video", "file")
_MEDIA_FIELDS = ("image", "images", "audio", "audios", "video", "videos", "attachments")


def checked_messages(messages: Any) -> list[Message]:
    """A copy of a conversation, as plain dicts with no null fields. Each has a role and content."""
    if not isinstance(messages, list | tuple):
        raise TypeError(
            f"expected a list of messages such as {_EXAMPLE}, got {reprlib.repr(messages)}"
        )
    if not messages:
        raise ValueError("a conversation must have at least one message, got none")
    return list(map(_checked_message, checked_data(messages, "a conversation")))


def checked_data(data: Any, name: str) -> Any:
    """A copy that is made of JSON values alone, and is small enough to be walked and rendered."""
    values = characters = 0

    def copy(value: Any, depth: int) -> Any:
        nonlocal values, characters
        value = _as_builtin(value, name)
        values, characters = values + 1, characters + (len(value) if isinstance(value, str) else 0)
        if values > MAX_VALUES or characters > MAX_TEXT:
            raise ValueError(
                f"{name} must have at most {MAX_VALUES:,} values and {MAX_TEXT:,} characters, "
                "got more"
            )
        if not isinstance(value, Mapping | list | tuple):
            return value
        if depth == MAX_NESTING:
            raise ValueError(f"{name} must be nested at most {MAX_NESTING} deep, got more")
        if isinstance(value, Mapping):
            return {copy(key, depth + 1): copy(item, depth + 1) for key, item in value.items()}
        return [copy(item, depth + 1) for item in value]

    return copy(data, 0)


def map_leaves(
    change: Callable[[Any], Any], data: Any, change_key: Callable[[Any], Any] = lambda key: key
) -> Any:
    if isinstance(data, dict):
        return {change_key(key): map_leaves(change, item, change_key) for key, item in data.items()}
    if isinstance(data, list):
        return [map_leaves(change, item, change_key) for item in data]
    return change(data)


def holds_data(message: Message) -> bool:
    """Whether it is a tool's result as JSON values, rather than as a string or a list of parts."""
    content = message.get("content")
    if message.get("role") not in ("tool", "ipython") or isinstance(content, str | None):
        return False
    kinds = [_fields(item).get("type") for item in content] if isinstance(content, list) else []
    return not kinds or not all(kind in _TEXT_TYPES or _is_medium(kind) for kind in kinds)


def parts_of(reply: Message) -> str:
    """A reply's thoughts and calls as text, by which a later change to them shows."""
    return json.dumps([reply.get("reasoning_content"), reply.get("tool_calls")], sort_keys=True)


def text_part(text: str) -> Message:
    return {"type": "text", "text": text}


def text_of(content: str | list[Message]) -> str:
    if isinstance(content, str):
        return content
    if other := next((part for part in content if part["type"] != "text"), None):
        raise _not_text(other)
    return "\n".join(part["text"] for part in content)


def _as_builtin(value: Any, name: str) -> Any:
    if isinstance(value, str | int | float | None | Mapping | list | tuple):
        return value
    if hasattr(value, "model_dump"):  # One of the OpenAI client's objects.
        return value.model_dump()
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, np.ndarray | np.generic):
        return _as_builtin(value.tolist(), name)
    if not isinstance(value, bytes) and type(value).__str__ is not object.__str__:
        return str(value)  # Such as a date or a UUID.
    raise TypeError(f"{name} must hold JSON values, got {reprlib.repr(value)}")


def _checked_message(given: Any) -> Message:
    message = _fields(given)
    reply = message.get("content")
    if (
        message.get("role") == "assistant"
        and isinstance(reply, Completion)
        and reply._has_lost_signs
    ):
        message = reply.message | message | {"content": reply.message["content"]}
    if medium := next((name for name in _MEDIA_FIELDS if message.get(name)), None):
        raise ValueError(f'a message must be text, got one with "{medium}"')
    calls = message.pop("tool_calls", [])
    if not isinstance(calls, list) or not all(map(_fields, calls)):
        raise TypeError(f"tool_calls must be a list of objects, got {calls!r:.60}")
    # These two are OpenAI's older spelling of a call and its result.
    if "function_call" in message:
        function = message.pop("function_call")
        if function not in [call.get("function") for call in calls]:
            calls = [*calls, {"type": "function", "function": function}]
    if message.get("role") == "function":
        message["role"] = "tool"
    if calls:
        message["tool_calls"] = list(map(_checked_call, calls))
    if holds_data(message):
        return message

    # An assistant's "content" may be null. It may be missing only beside a call or a refusal.
    is_silent = calls or (message.get("role") == "assistant" and "content" in given)
    content = message.get("content", "" if is_silent else None)
    if not content and "refusal" in message:
        content = message["refusal"]
    if not isinstance(message.get("role"), str) or not isinstance(content, str | list):
        raise TypeError(f"a message must be like {_EXAMPLE}, got {given!r:.60}")
    message["content"] = content if isinstance(content, str) else list(map(_checked_part, content))
    return message


def _checked_call(given: Any) -> Message:
    call = _fields(given)
    return call | {"function": _fields(call["function"])} if "function" in call else call


def _checked_part(given: Any) -> Message:
    part = text_part(given) if isinstance(given, str) else _fields(given)
    kind = part.get("type", "text")
    if kind in _TEXT_TYPES and isinstance(part.get("text"), str):
        return part | {"type": "text"}
    if kind in _TEXT_TYPES or _is_medium(kind):
        raise _not_text(given)
    return part


def _is_medium(kind: Any) -> bool:
    return any(word in _MEDIA for word in str(kind).split("_"))


def _not_text(part: Any) -> ValueError:
    example = json.dumps(text_part("Hello"))
    return ValueError(f"a part of a message must be text, like {example}, got {part!r:.60}")


def _fields(value: Any) -> Message:
    """The fields of an object that are not null. Other values have none."""
    fields = value if isinstance(value, dict) else {}
    return {name: field for name, field in fields.items() if field is not None}
