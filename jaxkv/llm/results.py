"""What `LLM` gives back."""

import dataclasses
import functools
import math
from typing import Any

from jaxkv import Finish


class Completion(str):
    """Generated text. It is a string, which also tells how it came about.

    It lacks the stop token. Bytes that are no character become U+FFFD, but a character that the
    token limit cuts short is left out.

    Attributes:
      tokens: The new token ids, a stop token included, or up to the one that ends a stop string.
      logprobs: One for each. By default the model's own, before temperature.
      finish: `Finish.STOP` at a stop token or a stop string, `LENGTH` if a limit cut it short,
        `ERROR`, with a warning, if the logits were NaN, or `RUNNING` if it was cancelled.
      stop_string: The stop string that ended it, or None.
      prompt_tokens: The length of the prompt.
      cached_tokens: How many of those were reused, and not computed.
      top_tokens: For each token, the `top_logprobs` likeliest ones. None unless asked for.
      top_logprobs: Their logprobs.
      processor_state: The processor's last state, or None.
      extras: The model's, as a pytree of `[len(tokens), ...]`, or None.
    """

    tokens: list[int]
    logprobs: list[float]
    finish: Finish
    prompt_tokens: int
    cached_tokens: int
    top_tokens: list[list[int]] | None = None
    top_logprobs: list[list[float]] | None = None
    processor_state: Any = None
    stop_string: str | None = None
    extras: Any = None
    _reply: Any = None  # What reads its message, and the tokens to read.
    _written: Any = None  # In a message's content: the whole reply, and its other fields as JSON.

    @functools.cached_property
    def message(self) -> dict[str, Any]:
        """The reply as a message, to append to its conversation.

        It has a `role` and the answer as `content`. Any thoughts are in `reasoning_content`, and
        any calls in `tool_calls`, as `{"type": "function", "function": {"name": ..., "arguments":
        {...}}}`. A call that is malformed or cut short is not among those.

        transformers reads the reply, by the tokenizer's `response_template` or else by the markers
        in its chat template. Before transformers 5.25 all stays in `content`, with a warning. Calls
        in a notation that it cannot read, such as OLMo 3's and DeepSeek's, stay there with none.
        """
        if self._reply is None:
            return {"role": "assistant", "content": str(self)}
        return self._reply[0].read(self, self._reply[1])

    @functools.cached_property
    def _has_lost_signs(self) -> bool:
        return self._reply is not None and self._reply[0].has_lost_signs(self, self._reply[1])

    def _with_text(self, text: str) -> "Completion":
        """A part of it. The tokens show a chat template which of its markers are mere text."""
        part = Completion(text)
        part.tokens, part.finish = self.tokens, self.finish
        return part

    def __getstate__(self) -> dict[str, Any]:
        """A copy has its message ready, and so needs no tokenizer."""
        ready = {"message": self.message, "_has_lost_signs": self._has_lost_signs}
        return vars(self) | (ready | {"_reply": None} if self._reply else {})


@dataclasses.dataclass(frozen=True)
class Likelihood:
    """How likely the model finds a continuation, given its context.

    Attributes:
      tokens: The ids that were scored.
      logprobs: One for each. They are NaN, with a warning, from where the model's logits were.
      is_greedy: Whether greedy decoding would have given every one of them.
      cached_tokens: How many tokens of the context were reused, and not computed.
      extras: The model's, with a row for each token that was scored, or None.
    """

    tokens: list[int]
    logprobs: list[float]
    is_greedy: bool
    cached_tokens: int
    extras: Any = dataclasses.field(default=None, compare=False)

    @property
    def total(self) -> float:
        """The logprob of the whole continuation."""
        return math.fsum(self.logprobs)


class PromptError(ValueError):
    """A prompt that cannot be run. The commands turn its index into a line number."""

    def __init__(self, index: int, cause: str) -> None:
        super().__init__(index, cause)
        self.index, self.cause = index, cause

    def __str__(self) -> str:
        return f"prompt {self.index}: {self.cause}"
