"""What `LLM` gives back."""

import dataclasses
import math
from typing import Any

from jaxkv import Finish


class Completion(str):
    """Generated text. It is a string, which also tells how it came about.

    Attributes:
      tokens: The new token ids, a stop token included, or up to the one that ends a stop string.
      logprobs: One for each. By default the model's own, before temperature.
      finish: `Finish.STOP` at a stop token or a stop string, `LENGTH` if a limit cut it short,
        `ERROR` if the logits were NaN, or `RUNNING` if it was cancelled.
      stop_string: The stop string that ended it, or None.
      prompt_tokens: The length of the prompt.
      cached_tokens: How many of those were reused, and not computed.
      top_tokens: For each token, the `top_logprobs` likeliest ones. None unless asked for.
      top_logprobs: Their logprobs.
      processor_state: The processor's last state, or None.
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


@dataclasses.dataclass(frozen=True)
class Likelihood:
    """How likely the model finds a continuation, given its context.

    Attributes:
      tokens: The ids that were scored.
      logprobs: One for each. They are NaN from where the model's logits were.
      is_greedy: Whether greedy decoding would have given every one of them.
      cached_tokens: How many tokens of the context were reused, and not computed.
    """

    tokens: list[int]
    logprobs: list[float]
    is_greedy: bool
    cached_tokens: int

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
