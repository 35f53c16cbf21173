"""Finds what a chat template leaves out of a conversation.

Each thing that the model must see gets a mark of its own, and the marks are looked for in what the
template writes. Thoughts get none, as templates drop old ones on purpose.
"""

import collections
import re
import reprlib
from collections.abc import Callable, Mapping
from typing import Any

from jaxkv.llm.messages import Message, holds_data, map_leaves

Render = Callable[[list[Message], Mapping[str, Any]], str]

_MARK = "7391528460"  # Digits can stand in for a number, and survive any quoting or change of case.
_MARKS = re.compile(_MARK + r"\d{7}")
_THOUGHTS = ("thinking", "reasoning", "redacted_thinking")
# Some templates read these from a message.
_FIELDS = ("tools", "functions", "function_calls", "tool_responses", "documents")


def find_lost(messages: list[Message], arguments: Mapping[str, Any], render: Render) -> str | None:
    """Names the first thing that does not reach the prompt, if there is any."""
    marker = _Marker(messages)
    marked, variables = list(map(marker.message, messages)), dict(arguments)
    for name, mark_item in ("tools", marker.tool), ("documents", marker.document):
        if isinstance(arguments.get(name), list):
            variables[name] = list(map(mark_item, arguments[name]))
    text = render(marked, variables)

    def needs(call: Message) -> bool:
        def without_call(message: Message) -> Message:
            calls = [other for other in message.get("tool_calls", []) if other is not call]
            return message | {"tool_calls": calls} if "tool_calls" in message else message

        return render(list(map(without_call, marked)), variables) != text

    shown = set(_MARKS.findall(text))
    for mark, what in marker.names.items():
        if mark not in shown and not (mark in marker.bare_calls and needs(marker.bare_calls[mark])):
            return what
    return None


class _Marker:
    """Makes marked copies.

    Attributes:
      names: What each mark stands for.
      bare_calls: By their marks, the calls with no argument to mark. Any sign of one will do.
    """

    def __init__(self, messages: list[Message]) -> None:
        self.names: dict[str, str] = {}
        self.bare_calls: dict[str, Message] = {}
        self._speakers = collections.defaultdict(set)
        for message in messages:
            self._speakers[message["role"]].add(str(message.get("name", "")))

    def message(self, message: Message) -> Message:
        role, content = message["role"], message["content"]
        fields = [name for name in _FIELDS if name in message]
        if role not in ("tool", "ipython") and len(self._speakers[role] - {""}) > 1:
            fields += message.keys() & {"name"}  # Only their names tell these speakers apart.
        marked = {name: self._mark(message[name], f'a message\'s "{name}"') for name in fields}
        if "tool_calls" in message:  # The text beside a call is a thought to gpt-oss's template.
            marked["tool_calls"] = list(map(self._call, message["tool_calls"]))
        elif isinstance(content, list) and not holds_data(message):
            marked["content"] = [self._part(part, role) for part in content]
        else:
            marked["content"] = self._mark(content, f"the {role} message")
        return message | marked

    def tool(self, tool: Any) -> Any:
        if not isinstance(tool, dict):
            return tool
        function = tool["function"] if isinstance(tool.get("function"), dict) else tool
        texts = {name: function[name] for name in ("name", "description") if name in function}
        marked = function | self._mark(texts or function, "the tool")
        return marked if function is tool else tool | {"function": marked}

    def document(self, document: Any) -> Any:
        return self._mark(document, "the document")

    def _part(self, part: Message, role: str) -> Message:
        if part["type"] in _THOUGHTS:
            return part
        fields = {"text"} if part["type"] == "text" else part.keys() - {"type"}
        return part | self._mark({name: part[name] for name in fields}, f"a {role} message's part")

    def _call(self, call: Message) -> Message:
        function = call.get("function", call)
        what = f"the call of {function.get('name')!r:.40}"
        field, mark = "arguments", self._next_mark
        value = self._mark(function.get(field), f"{what} with")
        if is_bare := mark not in self.names:
            field, value = "name", self._mark(function.get("name") or "?", "the call of")
        function = function | {field: value}
        marked = call | {"function": function} if "function" in call else function
        if is_bare:
            self.bare_calls[mark] = marked
        return marked

    def _mark(self, value: Any, what: str) -> Any:
        """Marks all texts and numbers in the value alike, so that any one of them proves it."""
        mark = self._next_mark

        def mark_leaf(leaf: Any) -> Any:
            is_text = isinstance(leaf, str)
            if not (leaf.strip() if is_text else type(leaf) in (int, float)):
                return leaf
            if mark not in self.names:
                self.names[mark] = f"{what} {reprlib.repr(value)}"
            # A template may cut a reply's thoughts off either end.
            return mark + leaf + mark if is_text else int(mark)

        return map_leaves(mark_leaf, value)

    @property
    def _next_mark(self) -> str:
        return f"{_MARK}{len(self.names):07}"
