"""Puts messages into the forms that a chat template expects.

A template does not say whether it takes content as a string or as a list of parts, or a tool's
arguments as an object or as JSON text. Given the wrong one, it may print Python's `repr` or nothing
at all. So each form is tried on a made-up conversation, and a message is converted only if the
template mangles the form that it came in.
"""

import contextlib
import json
from collections.abc import Callable
from typing import Any

from jaxkv.llm.messages import Message, holds_data, text_of, text_part

Render = Callable[[list[Message]], str]

_MARKS = ("first-mark", "second-mark")
_CONTENTS = {
    "text": " ".join(_MARKS),
    "parts": list(map(text_part, _MARKS)),
    "data": [dict([_MARKS])],
}
# The signs of a `repr`, of JSON that is quoted twice, and of parts that are shown as JSON.
_MANGLED = f"'{_MARKS[0]}'", f'\\"{_MARKS[0]}', f'"text": "{_MARKS[0]}'
# transformers drops null fields, and DeepSeek's templates show a call only if the content is null.
_WITH_NULL_CONTENT = (
    "{% set kept = namespace(messages=[]) %}{% for message in messages %}"
    "{% set kept.messages = kept.messages + [dict({'content': none}, **message)] %}"
    "{% endfor %}{% set messages = kept.messages %}{{ '' }}"
)


def source_for(messages: list[Message], source: str) -> str:
    """The template to render these messages with."""
    return _WITH_NULL_CONTENT * any(message["content"] is None for message in messages) + source


class Forms:
    """What a template takes, as far as `render` has shown. `known` keeps that for later calls."""

    def __init__(self, source: str, render: Render, known: dict[Any, bool]) -> None:
        self._source, self._render, self._known = source, render, known
        self._failed: set[Any] = set()

    def fitted(self, messages: list[Message]) -> list[Message]:
        """The messages, which come from `checked_messages`, in forms that the template takes."""
        if "developer" not in self._source:
            messages = _without_developer(messages)
        return list(map(self._fitted, messages))

    def _fitted(self, message: Message) -> Message:
        content, role = message["content"], message["role"]
        form = "data" if holds_data(message) else "text" if isinstance(content, str) else "parts"
        if not self._takes_content(role, form):
            if form == "data":
                content = json.dumps(content, ensure_ascii=False)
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
        def takes(as_text: bool) -> bool:
            return self._takes_arguments(as_text, None if content is None else "")

        function = call.get("function", call)
        arguments = function.get("arguments")
        if isinstance(arguments, str) and not takes(as_text=True):
            with contextlib.suppress(ValueError):  # A model's broken JSON stays as it was written.
                arguments = json.loads(arguments or "{}")
        elif isinstance(arguments, dict) and not takes(as_text=False) and takes(as_text=True):
            arguments = json.dumps(arguments, ensure_ascii=False)
        else:
            return call
        function = function | {"arguments": arguments}
        return call | {"function": function} if "function" in call else function

    def _takes_content(self, role: str, form: str) -> bool:
        return self._shows((role, form), {"role": role, "content": _CONTENTS[form]})

    def _takes_calls(self, content: str | None) -> bool:
        return self._takes_arguments(False, content) or self._takes_arguments(True, content)

    def _takes_arguments(self, as_text: bool, content: str | None) -> bool:
        arguments = dict([_MARKS])
        function = {"name": "f", "arguments": json.dumps(arguments) if as_text else arguments}
        call = {"id": "123456789", "type": "function", "function": function}
        probe = {"role": "assistant", "content": content, "tool_calls": [call]}
        return self._shows((as_text, content), probe)

    def _shows(self, form: Any, probe: Message) -> bool:
        """Whether the template renders the marks in `probe` unmangled. `form` keys the answer."""
        if form not in self._known and form not in self._failed:
            question = {"role": "user", "content": "?"}
            orders = {"user": [probe], "system": [probe, question]}
            try:
                text = self._render(orders.get(probe["role"], [question, probe]))
            except ValueError:  # This is not kept, as the fault may lie with this call's arguments.
                self._failed.add(form)
            else:
                is_whole = all(mark in text for mark in _MARKS)
                self._known[form] = is_whole and not any(sign in text for sign in _MANGLED)
        return self._known.get(form, False)


def _without_developer(messages: list[Message]) -> list[Message]:
    """Makes each developer message a system message, or part of one that comes just before it."""
    kept: list[Message] = []
    for message in messages:
        if message["role"] == "developer":
            message = message | {"role": "system"}
            if kept and kept[-1]["role"] == "system":
                message["content"] = "\n".join(text_of(m["content"]) for m in (kept.pop(), message))
        kept.append(message)
    return kept
