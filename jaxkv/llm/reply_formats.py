"""How families of models write their thoughts and their calls of tools.

These are tables. transformers' parser reads a reply by them, and a grammar makes one follow them.
A format is known by its `signs`, which all stand in the chat template or among the added tokens.
"""

import re
from typing import Any, NamedTuple, Self

THOUGHT_FIELDS = ("reasoning_content", "thinking", "reasoning")

Field = dict[str, Any]  # Of a response template of transformers.

_FUNCTION = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
_EACH_FUNCTION = {
    "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}},
    "transform_each": True,
}
_TEXT = {"content_args": {"strip": False}, "repeats": True, "join": ""}


class Thoughts(NamedTuple):
    """A reply is `opening`, thoughts, `closing`, `answer`, and then the answer itself."""

    opening: str
    closing: str
    answer: str = ""
    fields: dict[str, Field] | None = None  # Where the three above do not say it all.

    @property
    def signs(self) -> list[str]:
        return re.findall(r"<[^<>]+>|\[[^\[\]]+\]", self.opening + self.closing)


class Calls(NamedTuple):
    """A call is `opening`, the tool's name, `middle`, its arguments, and `closing`."""

    signs: tuple[str, ...]  # A call starts with the first.
    opening: str
    middle: str
    closing: str
    field: Field
    separator: str | None = None  # Between two calls. None if one is written at a time.
    is_json: bool = True  # Whether the arguments are.
    quote: str = ""  # A special token that the arguments may hold.


def _listed_in_json(sign: str, end: str) -> Calls:
    field = {"open": sign, "close": end, "content": "json", **_EACH_FUNCTION}
    return Calls((sign,), sign + '[{"name": "', '", "arguments": ', "}]", field)


def _bare_json(key: str) -> Calls:
    start = r'^\s*(?:<\|python_tag\|>)?\{"name": ?"(?P<name>[^"]+)", ?"(?:parameters|arguments)":'
    field = {"open_pattern": start, "close_pattern": r"\}\s*\Z", "content": "json"}
    return Calls((), '{"name": "', f'", "{key}": ', "}", field | _each(_FUNCTION))


def _each(transform: Any) -> Field:
    return {"repeats": True, "transform": transform}


_HARMONY = {
    "reasoning_content": {"open": "<|channel|>analysis<|message|>", "close": "<|end|>", **_TEXT},
    "content": {
        "open_pattern": r"<\|channel\|>(?:final|commentary) ?(?:<\|constrain\|>)?\w*<\|message\|>",
        "close": "<|end|>",
        **_TEXT,
    },
}
_THOUGHTS = (
    Thoughts(
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        "<|channel|>final<|message|>",
        _HARMONY,
    ),
    Thoughts("<|channel>thought\n", "<channel|>"),  # Gemma 4
    Thoughts("[THINK]", "[/THINK]"),  # Mistral
    Thoughts("<think>", "</think>"),
)
_CALLS = (
    Calls(  # gpt-oss names the tool before the channel or after it.
        ("<|channel|>", "<|message|>"),
        "<|channel|>commentary to=functions.",
        " json<|message|>",
        "",
        {
            "open_pattern": r"(?:<\|channel\|>\w+)? to=(?:functions\.)?(?P<name>[\w.-]+)"
            r".*?<\|message\|>",
            "close": ["<|call|>", "<|end|>"],
            "content": "json",
            **_each(_FUNCTION),
        },
    ),
    Calls(  # Gemma 4
        ("<|tool_call>",),
        "<|tool_call>call:",
        "{",
        "}<tool_call|>",
        {
            "open_pattern": r"<\|tool_call>call:(?P<name>[^{]+)(?=\{)",
            "close": "<tool_call|>",
            "content": "json",
            "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
            **_each(_FUNCTION),
        },
        separator="",
        is_json=False,
        quote='<|"|>',
    ),
    Calls(  # Qwen3.5 and LFM3
        ("<tool_call>", "<function="),
        "<tool_call>\n<function=",
        ">\n",
        "</function>\n</tool_call>",
        {
            "open_pattern": r"<tool_call>\s*<function=(?P<name>[^>]+)>",
            "close": "</tool_call>",
            "content": "xml-inline",
            "content_args": {
                "tag_pattern": r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>"
            },
            **_each(_FUNCTION),
        },
        separator="\n",
        is_json=False,
    ),
    Calls(  # LFM2
        ("<|tool_call_start|>",),
        "<|tool_call_start|>[",
        "(",
        ")]<|tool_call_end|>",
        {
            "open": "<|tool_call_start|>",
            "close": "<|tool_call_end|>",
            "content": "python-call-list",
            **_EACH_FUNCTION,
        },
        is_json=False,
    ),
    Calls(  # Ministral 3
        ("[TOOL_CALLS]", "[ARGS]"),
        "[TOOL_CALLS]",
        "[ARGS]",
        "",
        {
            "open_pattern": r"\[TOOL_CALLS\](?P<name>[^\[]+)(?:\[CALL_ID\]\w+)?\[ARGS\]",
            "close_pattern": r"(?=\[TOOL_CALLS\])",
            "content": "json",
            **_each(_FUNCTION),
        },
        separator="",
    ),
    _listed_in_json("[TOOL_CALLS]", "</s>"),  # Mistral 7B
    _listed_in_json("<|tool_call|>", "<|/tool_call|>"),  # Granite 3 and Phi-4
    Calls(  # Qwen3, SmolLM3 and many others
        ("<tool_call>",),
        '<tool_call>\n{"name": "',
        '", "arguments": ',
        "}\n</tool_call>",
        {
            "open": "<tool_call>",
            "close": "</tool_call>",
            "content": "json",
            **_each({"type": "function", "function": "{content}"}),
        },
        separator="\n",
    ),
)


class ReplyFormat(NamedTuple):
    """A model's. One with no sign for a call writes that as bare JSON, as Llama 3 does.

    Attributes:
      own: The tokenizer's response template. If it has one, replies are read by that.
    """

    thoughts: Thoughts | None
    calls: Calls
    own: dict[str, Any] | None

    @classmethod
    def of(cls, source: str, added_tokens: set[str], own: dict[str, Any] | None) -> Self:
        def first(formats: Any) -> Any:
            # A family's vocabulary may have the signs of its other members, so they count less.
            for known in source, added_tokens:
                for each in formats:
                    if all(sign in known for sign in each.signs):
                        return each
            return None

        bare = _bare_json("parameters" if '"parameters": ' in source else "arguments")
        return cls(_thoughts_in(own) or first(_THOUGHTS), first(_CALLS) or bare, own)

    @property
    def signs(self) -> list[str]:
        return [*(self.thoughts.signs if self.thoughts else ()), *self.calls.signs[:1]]

    def template(self, has_calls: bool) -> dict[str, Any]:
        """What transformers' parser takes."""
        if self.own is not None:
            fields = self.own["fields"].items()
            return self.own | {
                "fields": {n: x for n, x in fields if has_calls or n != "tool_calls"}
            }
        own: dict[str, Field] = {"content": _TEXT}
        if (thoughts := self.thoughts) is not None:
            start = rf"^\s*{re.escape(thoughts.opening.strip())}"
            own |= thoughts.fields or {
                THOUGHT_FIELDS[0]: {"open_pattern": start, "close": thoughts.closing}
            }
        # The parser is shown no more of the prompt than the reply's start, so no anchor is needed.
        return {
            "start_anchor": "\0",
            "fields": own | ({"tool_calls": self.calls.field} if has_calls else {}),
        }


def _thoughts_in(template: dict[str, Any] | None) -> Thoughts | None:
    """Those that a response template states in so many words, unless a table above says more."""
    for name in THOUGHT_FIELDS:
        opening, closing = map(
            (template or {}).get("fields", {}).get(name, {}).get, ("open", "close")
        )
        if isinstance(opening, str) and isinstance(closing, str):
            known = (each for each in _THOUGHTS if each.opening == opening)
            return next(known, Thoughts(opening, closing))
    return None
