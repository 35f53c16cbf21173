"""From `schema`, `regex`, `choices` and `tool_choice` to a grammar, in llguidance's Lark."""

import contextlib
import json
import re
import reprlib
from collections.abc import Mapping
from typing import Any

import llguidance

from jaxkv.lines import parse_json
from jaxkv.llm.chat_template import describe_tool
from jaxkv.llm.messages import checked_data
from jaxkv.llm.replies import Reply

# Given free whitespace, a model can write it for ever. This is how `json.dumps` sets JSON out.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Otherwise a text with no alternative must come as the tokenizer would cut it. If that gives an
# added token, such as "<think>", which no text matches, the reply is stuck.
_OPTIONS = '%llguidance {"no_forcing": true}'
_ANY_TEXT = "/(?s:.*)/"
_NO_ARGUMENTS = {"additionalProperties": False}


def is_constrained(reply: Reply, *answer: Any) -> bool:
    if any(each is not None for each in answer):
        return True
    if reply.tool_choice == "none":
        return bool(reply.tools and reply.format.calls.signs)
    return bool(reply.tool_choice != "auto")


def write_grammar(
    reply: Reply, special: Mapping[str, int], schema: Any, regex: Any, choices: Any
) -> str:
    """That of a whole reply: any thoughts, and then an answer or calls.

    Args:
      special: The tokens that a grammar must name by their ids, since no text matches them.
    """
    rules, thoughts, calls = _Rules(special), reply.format.thoughts, reply.format.calls
    answer, starts_anew = _answer(rules, schema, regex, choices), reply.is_turn and not reply.lead
    endings = []
    if reply.tool_choice in ("auto", "none"):
        if answer is None:
            answer = rules.text_without(calls.signs[:1])
        is_marked = thoughts is not None and (starts_anew or reply.starts_in_thoughts)
        endings.append(
            f"{rules.literal(thoughts.answer) if thoughts and is_marked else ''} {answer}"
        )
    if reply.tool_choice != "none" and reply.tools and (calls.signs or not endings):
        endings.append(_calls(rules, reply, must_call=not endings))

    thinking = ""
    if thoughts is not None and (starts_anew or reply.starts_in_thoughts):
        rest = f"{rules.text_up_to(thoughts.closing)} {'' if thoughts.answer else rules.gap}"
        thinking = f"({rules.literal(thoughts.opening)} {rest})?" if starts_anew else rest
    return "\n".join([_OPTIONS, f"start: {thinking} ({' | '.join(endings)})", *rules.lines])


def checked_tool_choice(choice: Any, tools: list[Any]) -> Any:
    """A word, or the `function` of the one tool that OpenAI's form names."""
    if choice is None or choice in ("auto", "none"):
        return choice or "auto"
    name = None
    if isinstance(choice, Mapping) and choice.get("type", "function") == "function":
        with contextlib.suppress(KeyError, TypeError):
            name = choice.get("function", choice)["name"]
    if name is None and choice != "required":
        raise ValueError(
            'tool_choice must be "auto", "none", "required" or {"type": "function", "function": '
            f'{{"name": ...}}}}, got {reprlib.repr(choice)}'
        )
    if not (functions := _functions(tools)):
        raise ValueError("tool_choice asks for a call, but the conversation has no tools")
    if name is None:
        return choice
    for function in functions:
        if function["name"] == name:
            return function
    names = reprlib.repr([function["name"] for function in functions])
    raise ValueError(f"tool_choice must name one of the tools {names}, got {name!r}")


class _Rules:
    """Writes parts of a grammar, and keeps the named rules that those need in `lines`."""

    gap = r"/\n{0,2}/"

    def __init__(self, special: Mapping[str, int]) -> None:
        self._special, self.lines = special, list[str]()

    def define(self, body: str, name: str = "rule", options: str = "") -> str:
        """A name in capitals makes a terminal, which is matched as one regular expression."""
        name = f"{name}_{len(self.lines)}"
        self.lines.append(f"{name}{options}: {body}")
        return name

    def literal(self, text: str) -> str:
        return " ".join(map(self._piece, self._split(text)))

    def json(self, schema: Any) -> str:
        if hasattr(schema, "model_json_schema"):
            schema = schema.model_json_schema()
        elif isinstance(schema, str):
            schema = parse_json(schema, "schema")
        if not isinstance(schema := {} if schema is True else schema, Mapping):
            raise TypeError(
                "schema must be a JSON schema or a class with model_json_schema, got "
                f"{reprlib.repr(schema)}"
            )
        if schema.keys() & {"schema", "json_schema"} and not schema.keys() & {"type", "properties"}:
            raise ValueError(f"schema must be a JSON schema, got one inside {reprlib.repr(schema)}")
        styled = {"x-guidance": _JSON_STYLE} | checked_data(schema, "a schema")
        return self.define(f"%json {json.dumps(styled, allow_nan=False)}")

    def text_up_to(self, end: str, quote: str = "") -> str:
        """Any text, which may hold the special token `quote`, and then `end`."""
        pieces = self._split(end)
        words = "" if pieces[0] in self._special else pieces.pop(0)
        body = f"{_ANY_TEXT} {_quoted(words)}"
        # A terminal goes on as long as it can, which is up to a special token if there is one.
        last = self.define(body, "TEXT") if pieces else self.define(body, options="[lazy]")
        quoted = f"({_ANY_TEXT} {self._piece(quote)})*" if quote in self._special else ""
        return " ".join([quoted, last, *map(self._piece, pieces)])

    def text_without(self, signs: tuple[str, ...]) -> str:
        spelled = (sign for sign in signs if sign not in self._special)
        bans = (f"~({_ANY_TEXT} {_quoted(sign)} {_ANY_TEXT})" for sign in spelled)
        return self.define(" & ".join([_ANY_TEXT, *bans]), "TEXT")

    def _split(self, text: str) -> list[str]:
        """The text's special tokens, and what lies between them."""
        pieces: list[str] = []
        for part in filter(None, re.split(r"(<[^<>]+>|\[[^\[\]]+\])", text)):
            if pieces and self._special.keys().isdisjoint([pieces[-1], part]):
                part = pieces.pop() + part
            pieces.append(part)
        return pieces

    def _piece(self, piece: str) -> str:
        return f"<[{self._special[piece]}]>" if piece in self._special else _quoted(piece)


def _answer(rules: _Rules, schema: Any, regex: Any, choices: Any) -> str | None:
    if sum(each is not None for each in (schema, regex, choices)) > 1:
        raise ValueError("a reply can follow one of schema, regex and choices, got several")
    if schema is not None:
        return rules.json(schema)
    if regex is not None:
        if isinstance(regex, re.Pattern):
            if regex.flags & ~re.compile(regex.pattern).flags:
                raise ValueError(f'write the flags of {regex!r:.60} into its pattern, as "(?i)"')
            regex = regex.pattern
        if not isinstance(regex, str):
            raise TypeError(f"regex must be a string, got {reprlib.repr(regex)}")
        return rules.define(f"/{llguidance.regex_to_lark(regex)}/", "TEXT")
    if choices is None:
        return None
    if not (
        isinstance(choices, list | tuple) and choices and all(isinstance(x, str) for x in choices)
    ):
        raise TypeError(
            f"choices must be a list of one string or more, got {reprlib.repr(choices)}"
        )
    return rules.define(" | ".join(map(_quoted, choices)), "TEXT")


def _calls(rules: _Rules, reply: Reply, must_call: bool) -> str:
    form, is_named = reply.format.calls, isinstance(reply.tool_choice, Mapping)

    def call(function: Mapping[str, Any]) -> str:
        head = rules.literal(form.opening + function["name"] + form.middle)
        if form.is_json:
            arguments = rules.json(
                {"type": "object"} | (function.get("parameters") or _NO_ARGUMENTS)
            )
            return f"{head} {arguments} {rules.literal(form.closing)}"
        if function.get("strict") and must_call:
            raise ValueError(
                f"the arguments of the strict tool {function['name']!r} cannot be enforced, since "
                'this model does not write them as JSON. Without "strict", only its name is'
            )
        return f"{head} {rules.text_up_to(form.closing, form.quote)}"

    one = rules.define(
        " | ".join(map(call, [reply.tool_choice] if is_named else _functions(reply.tools)))
    )
    if is_named or form.separator is None:
        return one
    return f"{one} ({rules.literal(form.separator)} {one})*"


def _functions(tools: list[Any]) -> list[Any]:
    described = map(describe_tool, tools)
    functions = [
        tool.get("function", tool) if isinstance(tool, Mapping) else tool for tool in described
    ]
    for function in functions:
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise ValueError(f'a tool must have a "name", got {reprlib.repr(function)}')
    return functions


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
