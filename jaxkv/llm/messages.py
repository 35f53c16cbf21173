"""Conversations as clients and data sets write them, in one spelling."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

Message = dict[str, Any]
Messages = Sequence[Mapping[str, Any]]

_EXAMPLE = '{"role": "user", "content": "Hello"}'
_TEXT_TYPES = ("text", "input_text", "output_text")
_MEDIA = ("image", "audio", "video", "file")


def checked_messages(messages: Any) -> list[Message]:
    """A copy of a conversation, as plain dicts with no null fields. Each has a role and content."""
    if not isinstance(messages, list | tuple):
        raise TypeError(f"expected a list of messages such as {_EXAMPLE}, got {messages!r:.60}")
    if not messages:
        raise ValueError("a conversation must have at least one message, got none")
    return list(map(_checked_message, messages))


def holds_data(message: Message) -> bool:
    """Whether it is a tool's result as JSON values, rather than as a string or a list of parts."""
    content = message.get("content")
    if message.get("role") not in ("tool", "ipython") or isinstance(content, str | None):
        return False
    kinds = [_fields(item).get("type") for item in content] if isinstance(content, list) else []
    return not kinds or not all(kind in _TEXT_TYPES or _is_medium(kind) for kind in kinds)


def text_part(text: str) -> Message:
    return {"type": "text", "text": text}


def text_of(content: str | list[Message]) -> str:
    if isinstance(content, str):
        return content
    if other := next((part for part in content if part["type"] != "text"), None):
        raise _not_text(other)
    return "\n".join(part["text"] for part in content)


def _checked_message(given: Any) -> Message:
    message = _fields(given)
    # These two are OpenAI's older spelling of a call and its result.
    if "function_call" in message:
        call = {"type": "function", "function": message.pop("function_call")}
        message.setdefault("tool_calls", [call])
    if message.get("role") == "function":
        message["role"] = "tool"

    calls = message.pop("tool_calls", [])
    if not isinstance(calls, list | tuple) or not all(map(_fields, calls)):
        raise TypeError(f"tool_calls must be a list of objects, got {calls!r:.60}")
    if calls:
        message["tool_calls"] = list(map(_checked_call, calls))
    if holds_data(message):
        return message

    # An assistant's "content" may be null. It may be missing only beside a call or a refusal.
    is_silent = calls or (message.get("role") == "assistant" and "content" in _all_fields(given))
    content = message.get("content", message.get("refusal", "" if is_silent else None))
    if not isinstance(message.get("role"), str) or not isinstance(content, str | list | tuple):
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


def _all_fields(value: Any) -> Mapping[str, Any]:
    """The fields of a mapping, or of one of the OpenAI client's objects. Others have none."""
    value = value.model_dump() if hasattr(value, "model_dump") else value
    return value if isinstance(value, Mapping) else {}


def _fields(value: Any) -> Message:
    return {name: field for name, field in _all_fields(value).items() if field is not None}
