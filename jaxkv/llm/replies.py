"""From a model's reply to a message, through transformers' parser."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from jaxkv.llm.messages import Message, parts_of
from jaxkv.llm.reply_formats import THOUGHT_FIELDS, ReplyFormat
from jaxkv.llm.results import Completion
from jaxkv.llm.tokenizer import Tokenizer
from jaxkv.models.checkpoint.library import import_transformers

_TAIL = 16  # The tokens at a prompt's end, in which a template may open or close the thoughts.
_LEAST_VERSION = (5, 25)  # Before it, transformers cannot tell a control token from its spelling.


@dataclasses.dataclass
class Reply:
    """What is known of the replies to one prompt before they are made.

    Attributes:
      is_turn: Whether they are a turn of a conversation, and do not just go on from a text.
      prefill: The start of the answer, if the conversation has that.
      tool_choice: "auto", "none", "required", or the one tool that must be called.
      is_exact: Whether the answer follows a grammar, so that the spaces at its ends count.
    """

    tokenizer: Tokenizer
    prompt: np.ndarray
    is_turn: bool
    template_args: Mapping[str, Any]
    prefill: str | None = None
    tool_choice: Any = "auto"
    is_exact: bool = False

    @functools.cached_property
    def format(self) -> ReplyFormat:
        return self.tokenizer.reply_format(self.template_args)

    @functools.cached_property
    def lead(self) -> str:
        """As much of the reply as the prompt has, such as the opening of its thoughts."""
        if (thoughts := self.format.thoughts) is None:
            return self.prefill or ""
        if self.prefill is not None:
            return thoughts.answer + self.prefill
        tail = self.tokenizer.decode(self.prompt[-_TAIL:].tolist(), skip_special_tokens=False)
        text, opening = tail.rstrip(), thoughts.opening.strip()
        if text.endswith(opening):
            return tail[len(text) - len(opening) :]
        is_over = text.endswith(thoughts.closing) and not thoughts.answer
        return tail[tail.rindex(opening) :] if is_over and opening in tail else ""

    @property
    def starts_in_thoughts(self) -> bool:
        if (thoughts := self.format.thoughts) is None:
            return False
        return self.lead.rfind(thoughts.opening.strip()) > self.lead.rfind(thoughts.closing)

    @property
    def tools(self) -> list[Any]:
        return list(self.template_args.get("tools") or ())

    def has_lost_signs(self, text: str, tokens: list[int]) -> bool:
        """Whether the reply's text lacks special tokens that set its parts apart."""
        skipped = {self.tokenizer.special.get(token) for token in tokens}
        return any(sign in skipped and sign not in text for sign in self.format.signs)

    def read(self, text: Completion, tokens: list[int]) -> Message:
        """The message of a completion, whose `tokens` lack the stop token."""
        tokens = [token for token in tokens if self._is_written(token)]
        written = self.lead + self.tokenizer.decode(tokens, skip_special_tokens=False)
        fields: Message = {"content": (self.prefill or "") + text}
        if self._may_have_parts(written):
            parsed = self._parse(tokens, text.stop_string, self._ends_in_a_call(written))
            if parsed is not None and parsed != {"content": fields["content"].strip()}:
                fields = parsed
        message: Message = {"role": "assistant"} | {
            name: text._with_text(value) if isinstance(value, str) else value
            for name, value in fields.items()
        }
        if len(fields) > 1:
            message["content"]._written = text._with_text(written), parts_of(fields)
        return message

    def split(self, pieces: Iterable[str]) -> Iterator[tuple[bool, str]]:
        """For a stream that keeps special tokens: whether each piece is a thought, and its text."""
        template, prefix = self.format.template(has_calls=False), self._prefix()
        parser = self.tokenizer.pretrained.get_response_parser(template, prefix=prefix)

        def events() -> Iterator[dict[str, Any]]:
            for piece in pieces:
                yield from parser.feed(piece)
            with contextlib.suppress(ValueError):
                yield from parser.finalize()[1]

        begun = set()
        for event in events():
            if event["type"] == "region_chunk":
                text = event["text"] if event["field"] in begun else event["text"].lstrip()
                if text and text not in self.tokenizer.special.values():
                    begun.add(event["field"])
                    yield event["field"] in THOUGHT_FIELDS, text

    @property
    def can_split(self) -> bool:
        return bool(self.format.thoughts or self.format.own) and _can_parse()

    def _may_have_parts(self, written: str) -> bool:
        may_be_call = not self.format.calls.signs and self._has_calls
        has_signs = any(sign in written for sign in self.format.signs)
        return self.format.own is not None or may_be_call or has_signs

    @property
    def _has_calls(self) -> bool:
        """Whether calls are looked for. Bare JSON is one only if there are tools to call."""
        is_marked = bool(self.format.calls.signs or self.format.own)
        return self.tool_choice != "none" and (is_marked or bool(self.tools))

    def _is_written(self, token: int) -> bool:
        """False for a special token that means nothing in the format, as in the reply's text."""
        special = self.tokenizer.special.get(token)
        return special is None or special in self._template_text

    @functools.cached_property
    def _template_text(self) -> str:
        parts = self.format.template(has_calls=True), self.format.thoughts, self.format.calls
        return repr(parts).replace("\\", "")

    def _prefix(self) -> Any:
        return self.prompt.tolist() if self.format.own and self.is_turn else self.lead

    def _ends_in_a_call(self, written: str) -> bool:
        """JSON shows that it is cut, but other arguments could pass for whole ones."""
        calls = self.format.calls
        return not calls.is_json and (
            written.rfind(calls.signs[0]) > written.rfind(calls.field["close"])
        )

    def _parse(self, tokens: list[int], stop_string: str | None, is_cut: bool) -> Message | None:
        """A call that is malformed or cut short stays in the text."""
        if not _can_parse():
            warnings.warn(
                "a reply's thoughts and calls stay in its content: splitting them off takes "
                "transformers 5.25 or later",
                stacklevel=5,
            )
            return None
        for has_calls in dict.fromkeys([self._has_calls and not is_cut, False]):
            with contextlib.suppress(Exception):  # The parser's errors have no narrower class.
                parsed = self.tokenizer.pretrained.parse_response(
                    tokens or "",
                    self.format.template(has_calls),
                    prefix=self._prefix(),
                    tools=self.tools,
                )
                return _as_fields(parsed, stop_string, self.is_exact)
        return None


def _as_fields(parsed: Message, stop_string: str | None, is_exact: bool) -> Message:
    def cut(*names: str) -> str:
        text = next((parsed[name] for name in names if name in parsed), "")
        return text.rsplit(stop_string, 1)[0] if stop_string else text

    fields = {"content": cut("content").lstrip("\n") if is_exact else cut("content").strip()}
    if thoughts := cut(*THOUGHT_FIELDS).strip():
        fields[THOUGHT_FIELDS[0]] = thoughts
    if not (calls := parsed.get("tool_calls")):
        return fields
    if not all(isinstance(call["function"]["name"], str) for call in calls):
        raise ValueError("a call must name its tool")
    return fields | {"tool_calls": calls}


def _can_parse() -> bool:
    return tuple(map(int, import_transformers().__version__.split(".")[:2])) >= _LEAST_VERSION
