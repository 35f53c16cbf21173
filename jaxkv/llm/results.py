"""What `LLM` gives back, and shows on the way."""

import dataclasses
import math
from typing import Any

from tqdm.auto import tqdm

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


@dataclasses.dataclass
class Usage:
    """What one call took. Calls that run together each count the time and blocks of the batch.

    Attributes:
      prompt_tokens: Of all prompts, each counted once.
      cached_tokens: Those of them that were reused.
      computed_tokens: All tokens that went through the model.
      new_tokens: Of all samples, or all that were scored.
      peak_blocks: The most blocks that were seen in use.
      compile_seconds: Spent on compiling, and not part of the two below.
      first_token_seconds: Until any sample had a token.
      seconds: Spent on generating.
    """

    prompt_tokens: int = 0
    cached_tokens: int = 0
    computed_tokens: int = 0
    new_tokens: int = 0
    peak_blocks: int = 0
    compile_seconds: float = 0.0
    first_token_seconds: float = 0.0
    seconds: float = 0.0

    @property
    def tokens_per_second(self) -> float:
        """New tokens over `seconds`, which include the time for the prompts."""
        return self.new_tokens / self.seconds if self.seconds else 0.0


class PromptError(ValueError):
    """A prompt that cannot be run. The commands turn its index into a line number."""

    def __init__(self, index: int, cause: str) -> None:
        super().__init__(index, cause)
        self.index, self.cause = index, cause

    def __str__(self) -> str:
        return f"prompt {self.index}: {self.cause}"


def progress_bar(shown: bool, **options: Any) -> tqdm:
    """A bar that leaves no trace. Even if it is `shown`, it needs a terminal or a notebook."""
    return tqdm(leave=False, disable=None if shown else True, **options)
