"""A request as a file gives it, and as it goes to the tokenizer."""

import array
import dataclasses
import enum
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

Fields = dict[str, Any]  # A JSON object.
Messages = list[dict[str, Any]]  # The tokenizer checks their fields.


class Hashes(NamedTuple):
    """A prompt of which only a hash of each block is known."""

    ids: array.array  # uint64
    length: int  # The prompt's tokens.


class FinalTurn(enum.Enum):
    """What it means if a conversation ends in the assistant's turn."""

    REPLY = enum.auto()  # A data set's answer, which is no part of the prompt.
    PREFILL = enum.auto()  # The start of the answer, which the model continues.
    HISTORY = enum.auto()  # A turn like any other, which a new one follows.
    UNKNOWN = enum.auto()  # It could be any of these, so the line or a flag must say.


class Defaults(NamedTuple):
    """What a command's flags add to each request. Any of them makes a text a user's message."""

    chat: bool = False
    system: str | None = None
    template_args: Mapping[str, Any] | None = None


class BadLine(NamedTuple):
    """A line that cannot be run."""

    error: str  # It starts with the file's name and the line's number.
    custom_id: Any = None


@dataclasses.dataclass(frozen=True)
class RequestLine:
    """One line of a file.

    Attributes:
      prompt: A text, a conversation, an array of token ids, or block hashes.
      where: What messages call it, such as "trace.jsonl, line 3".
      template_args: Variables of the chat template, such as `tools`.
      salt: Requests share prefixes only if their salts are equal.
      custom_id: Its name in a batch.
      settings: How the line asks to be sampled, under the names of `LLM.generate`'s options
        and `Sampling`'s fields. The values are not checked.
      unsupported: Its other fields that would change the output. Only a replay can do without.
      shaping: Its fields for `constraints.options_of`, unchecked too.
    """

    prompt: str | Messages | array.array | Hashes
    where: str
    template_args: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    final_turn: FinalTurn = FinalTurn.UNKNOWN
    salt: str | None = None
    custom_id: Any = None
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    unsupported: tuple[str, ...] = ()
    shaping: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def apply_defaults(self, defaults: Defaults, is_trace: bool = False) -> tuple[Any, Fields]:
        """Exactly the prompt and the template arguments to be tokenized.

        A trace holds what a server was sent, so there an unknown final turn is history.
        """
        prompt = self.prompt
        if isinstance(prompt, str) and defaults != Defaults():
            prompt = [{"role": "user", "content": prompt}]
        if isinstance(prompt, str) and self.template_args:
            raise ValueError(
                f'"{next(iter(self.template_args))}" is for the chat template, but the prompt is '
                "plain text. Pass --chat to send it as a user's message"
            )
        if not isinstance(prompt, list):
            return prompt, {}
        args = {**(defaults.template_args or {}), **self.template_args}
        says_how_to_end = args.get("continue_final_message") or "add_generation_prompt" in args
        if prompt[-1].get("role") == "assistant" and not says_how_to_end:
            if self.final_turn is FinalTurn.REPLY:
                prompt = _drop_reply(prompt)
            elif self.final_turn is FinalTurn.PREFILL:
                args.setdefault("continue_final_message", True)
            elif self.final_turn is FinalTurn.UNKNOWN and not is_trace:
                raise ValueError(
                    "the messages end in the assistant's turn. To have it answered anew, remove "
                    "it, as with `jq -c 'del(.messages[-1])'`. To go on from it, pass "
                    "--template-args '{\"continue_final_message\": true}', and for a new turn "
                    "after it, '{\"add_generation_prompt\": true}'"
                )
        if defaults.system is not None and not has_system(prompt):
            prompt = [{"role": "system", "content": defaults.system}, *prompt]
        return prompt, args


def has_system(messages: Messages) -> bool:
    return messages[0].get("role") in ("system", "developer")


def _drop_reply(messages: Messages) -> Messages:
    asking = [index for index, turn in enumerate(messages) if turn.get("role") != "assistant"]
    if not asking:
        raise ValueError("expected a turn before the assistant's, got none")
    # The text names no line, so that Python shows it once.
    warnings.warn(
        "where a data set's conversation ends in the assistant's turn, that turn is taken as the "
        "answer and left out",
        stacklevel=3,
    )
    return messages[: asking[-1] + 1]
