"""Puts messages into the forms that a chat template expects.

A template does not say whether it takes content as a string or as a list of parts, or a tool's
arguments as an object or as JSON text. Given the wrong one, it may print Python's `repr` or nothing
at all. So each form is tried on a made-up conversation, and a message is converted only if the
template mangles the form that it came in.
"""

import contextlib
import json
import re
from collections.abc import Callable, Container
from typing import Any

from jaxkv.lines import parse_json
from jaxkv.llm.messages import Message, holds_data, parts_of, text_of, text_part
from jaxkv.llm.sandbox import TemplateRefusal

Render = Callable[[list[Message]], str]

_MARKS = ("first-mark", "second-mark")
_CONTENTS = {
    "text": " ".join(_MARKS),
    "parts": list(map(text_part, _MARKS)),
    "data": [dict([_MARKS])],
}
# The signs of a `repr`, of JSON that is quoted twice, and of parts that are shown as JSON.
_MANGLED = f"'{_MARKS[0]}'", f'\\"{_MARKS[0]}', f'"text": "{_MARKS[0]}'
_NEAR = 8  # Characters: enough for the quotes and brackets around a mark.
_INSTRUCTIONS = ("system", "developer")


def example_call(arguments: Any, content: str | None = "") -> Message:
    """An assistant's message with one call. Mistral's templates want an id of nine characters."""
    function = {"name": "f", "arguments": arguments}
    call = {"id": "123456789", "type": "function", "function": function}
    return {"role": "assistant", "content": content, "tool_calls": [call]}


def simplify(messages: list[Message]) -> list[Message]:
    """The same conversation for a template that has failed on it: with fewer forms and messages."""
    return [
        message | {"content": _as_json(message["content"])} if holds_data(message) else message
        for message in _join_instructions(messages, _INSTRUCTIONS)
    ]


class Forms:
    """What a template takes, as far as `render` has shown. `known` keeps that for later calls."""

    def __init__(self, source: str, render: Render, known: dict[Any, str]) -> None:
        self._source, self._render, self._known = source, render, known
        self._failed: set[Any] = set()

    def fitted(self, messages: list[Message]) -> list[Message]:
        """The messages, which come from `checked_messages`, in forms that the template takes."""
        if "developer" not in self._source:
            messages = [
                message | {"role": "system"} if message["role"] == "developer" else message
                for message in _join_instructions(messages, ["developer"])
            ]
        messages = [each for message in messages for each in self._place_parts(message)]
        return [self._fitted(each) for message in messages for each in self._split(message)]

    def _place_parts(self, message: Message) -> list[Message]:
        """A reply's thoughts and calls, where this template looks for them."""
        source, role, content = self._source, message["role"], message["content"]
        lacks_thoughts = "reasoning_content" in message and "reasoning_content" not in source
        if lacks_thoughts and "thinking" not in message and re.search(r"\.thinking\b", source):
            renamed = {"thinking" if n == "reasoning_content" else n: x for n, x in message.items()}
            if not (content and "tool_calls" in message):
                return [renamed]
            # gpt-oss's template has one place for both a call's thoughts and the text beside it.
            return [{"role": role, "content": content}, renamed | {"content": ""}]
        # One with no field for them, such as SmolLM3's, takes the reply as the model wrote it.
        lacks_field = "tool_calls" not in source if "tool_calls" in message else lacks_thoughts
        written, parts = getattr(content, "_written", None) or (None, None)
        if lacks_field and parts == parts_of(message):
            return [{"role": role, "content": written}]
        return [message]

    def _split(self, message: Message) -> list[Message]:
        """A text and the calls beside it, as two messages if the template would show only one."""
        if "tool_calls" not in message or not message["content"]:
            return [message]
        if self._shown("both", self._fitted(example_call({"key": _MARKS[1]}, _MARKS[0]))):
            return [message]
        return [{"role": message["role"], "content": message["content"]}, message | {"content": ""}]

    def _fitted(self, message: Message) -> Message:
        content, role = message["content"], message["role"]
        form = "data" if holds_data(message) else "text" if isinstance(content, str) else "parts"
        if not self._takes_content(role, form):
            if form == "data":
                content = _as_json(content)
            elif form == "parts":
                content = text_of(content)
            elif self._takes_content(role, "parts"):
                content = [text_part(content)]
        if "tool_calls" not in message:
            return message | {"content": content}
        if not content and not self._takes_calls("") and self._takes_calls(None):
            content = None
        calls = [self._fitted_call(call, content) for call in message["tool_calls"]]
        return message | {"content": content, "tool_calls": calls}

    def _fitted_call(self, call: Message, content: Any) -> Message:
        as_text, as_object = self._shown_arguments(None if content is None else "")
        function = call.get("function", call)
        arguments = function.get("arguments")
        # A template with a notation of its own, as Gemma 4's, prints JSON text inside that.
        if isinstance(arguments, str) and (not as_text or as_object not in ("", as_text)):
            with contextlib.suppress(ValueError):  # A model's broken JSON stays as it was written.
                arguments = parse_json(arguments or "{}", "arguments")
        elif isinstance(arguments, dict) and as_text and not as_object:
            arguments = _as_json(arguments)
        else:
            return call
        function = function | {"arguments": arguments}
        return call | {"function": function} if "function" in call else function

    def _takes_content(self, role: str, form: str) -> bool:
        return bool(self._shown((role, form), {"role": role, "content": _CONTENTS[form]}))

    def _takes_calls(self, content: str | None) -> bool:
        return any(self._shown_arguments(content))

    def _shown_arguments(self, content: str | None) -> tuple[str, str]:
        """What `_shown` gives for a call whose arguments are JSON text, and are an object."""
        arguments = dict([_MARKS])
        as_text = self._shown((str, content), example_call(json.dumps(arguments), content))
        return as_text, self._shown((dict, content), example_call(arguments, content))

    def _shown(self, form: Any, probe: Message) -> str:
        """What the template writes from just before the probe's marks to just after them.

        It is empty if they are missing or mangled. `form` keys the answer.
        """
        if form not in self._known and form not in self._failed:
            question = {"role": "user", "content": "?"}
            orders = {"user": [probe], "system": [probe, question]}
            try:
                text = self._render(orders.get(probe["role"], [question, probe]))
            except TemplateRefusal:  # This is not kept, as this call's arguments may be at fault.
                self._failed.add(form)
            else:
                start, end = sorted(map(text.find, _MARKS))
                is_whole = start >= 0 and not any(sign in text for sign in _MANGLED)
                near = text[max(start - _NEAR, 0) : end + len(_MARKS[1]) + _NEAR]
                self._known[form] = near if is_whole else ""
        return self._known.get(form, "")


def _as_json(data: Any) -> str:
    return json.dumps(data, ensure_ascii=False)


def _join_instructions(messages: list[Message], roles: Container[str]) -> list[Message]:
    """Makes each message of these roles part of a system or developer message just before it."""
    runs: list[list[Message]] = []
    for message in messages:
        if message["role"] in roles and runs and runs[-1][0]["role"] in _INSTRUCTIONS:
            runs[-1].append(message)
        else:
            runs.append([message])

    def join(run: list[Message]) -> Message:
        fields = {name: field for message in reversed(run) for name, field in message.items()}
        return fields | {"content": "\n".join(text_of(message["content"]) for message in run)}

    return [join(run) if len(run) > 1 else run[0] for run in runs]
