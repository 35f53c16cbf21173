"""`Handle`: one call's requests on the host, and what has come of them so far."""

import dataclasses
import queue
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import numpy as np

from jaxkv.blocks.attachments import Vectors
from jaxkv.cache.attachments import PLAIN, Form
from jaxkv.sampling.processors import Processor
from jaxkv.scheduler.order import likeness, ragged_order
from jaxkv.scheduler.requests import Requests
from jaxkv.scheduler.results import Finish

_MOST_UNREAD = 32  # A stream that is this many tokens ahead of its reader stops.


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
      steps: The calls of the model. Replicas take theirs side by side, which counts once.
      drafted_tokens: The guesses that the model checked. `computed_tokens` has them too.
      accepted_tokens: Those that were kept.
      stateless_tokens: Prompt tokens whose blocks were found, but no checkpoint after them.
      fetched_tokens: Those that were reused only thanks to the host tier.
      cached_checkpoints, kept_blocks, host_blocks: What `stats` gave at its last step.
    """

    prompt_tokens: int = 0
    cached_tokens: int = 0
    computed_tokens: int = 0
    new_tokens: int = 0
    peak_blocks: int = 0
    compile_seconds: float = 0.0
    first_token_seconds: float = 0.0
    seconds: float = 0.0
    steps: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    stateless_tokens: int = 0
    fetched_tokens: int = 0
    cached_checkpoints: int = 0
    kept_blocks: int = 0
    host_blocks: int = 0

    @property
    def tokens_per_second(self) -> float:
        """New tokens over `seconds`, which include the time for the prompts."""
        return self.new_tokens / self.seconds if self.seconds else 0.0


@dataclasses.dataclass(eq=False, slots=True)
class HostSample:
    """What the host knows of one sample: the fields of `Samples`, with lists that grow."""

    request: int
    index: int
    finish: Finish = Finish.RUNNING
    cached: int = 0
    computed: int = 0
    drafted: int = 0
    accepted: int = 0
    tokens: list[int] = dataclasses.field(default_factory=list)
    logprobs: list[float] = dataclasses.field(default_factory=list)
    top_tokens: list[list[int]] = dataclasses.field(default_factory=list)
    top_logprobs: list[list[float]] = dataclasses.field(default_factory=list)
    processor_state: Any = None
    is_greedy: bool = True
    extras: list[Any] = dataclasses.field(default_factory=list)  # It may run ahead of `tokens`.


class Constraint(Protocol):
    """Says on the host which tokens each sample of a handle may get next."""

    @property
    def name(self) -> str:
        """Equal constraints have the same in every process."""

    def allowed(self, sample: HostSample) -> np.ndarray | None:
        """A bit for each token, in `uint32` words from the lowest bit on. None allows all."""

    def forget(self, sample: HostSample) -> None:
        """Is called when a sample has ended."""


class Handle:
    """The runner's thread alone changes it, apart from `read`, `is_streamed` and `listeners`.

    No lock guards it, since a signal may strike a caller at any point, and its handler may call
    the engine again. Once it `is_over`, it no longer changes.

    Args:
      prompts: The tokens of each of the `requests`.
      n: The samples of each request, or a list with a number for each.
      vectors: Those of each request, with positions for places, or None.
      form: That of its inputs and vectors.
      processor: A `snapshot` of the one that all its samples go through.
      constraint: It has the last word, after the processor.
      ends_after: Is shown each sample that has new tokens. If the sample is to end, as at a stop
        string, it returns how many tokens that keeps, and otherwise None.
      stop_strings: Those that `ends_after` looks for, by which processes tell calls apart.
      unseeded: The requests whose keys the engine is to draw.

    Attributes:
      samples: Those of one request side by side, in the order of the prompts.
      order: The requests in the order in which they are to start.
      extras: The shapes of the model's extras for one token, once it has given any.
      owner: Whatever must live until it is over.
      listeners: Are called on the runner's thread at its end, and at each token if it is streamed.
      shown: How many tokens of a stream's sample may be read while it runs. None is a stop token.
      read: How many of them its reader has taken, if it is to run only as far as it is read.
      serial: Its place among all the handles that the runner has taken.
    """

    def __init__(
        self,
        prompts: Sequence[np.ndarray],
        requests: Requests,
        n: int | Sequence[int] = 1,
        *,
        vectors: Sequence[Vectors | None] | None = None,
        form: Form = PLAIN,
        constraint: Constraint | None = None,
        processor: Processor | None = None,
        ends_after: Callable[[HostSample], int | None] | None = None,
        stop_strings: Sequence[Sequence[str]] = (),
        unseeded: Sequence[int] = (),
    ) -> None:
        assert requests.settings is not None
        self.prompts, self.requests, self.settings = prompts, requests, requests.settings
        self.processor, self.ends_after, self.unseeded = processor, ends_after, unseeded
        self.stop_strings, self.constraint = stop_strings, constraint
        self.vectors, self.form = vectors or [None] * len(prompts), form
        self.most_vectors = max(len(own or ()) for own in self.vectors)
        self.kin, self.priority = requests.kin, int(requests.priority.min())
        self.order: Sequence[int] = range(len(prompts))
        self.extras: Any = None
        counts = [n] * len(prompts) if isinstance(n, int) else n
        self.siblings = [[HostSample(r, i) for i in range(n)] for r, n in enumerate(counts)]
        self.samples = [sample for siblings in self.siblings for sample in siblings]
        self.scores, self.unfinished = bool(requests.scores[0]), len(self.samples)
        self.usage = Usage(prompt_tokens=sum(map(len, prompts)))
        self.owner: Any = None
        self.listeners: list[Callable[[], Any]] = []
        self.error: BaseException | None = None
        self.is_over = self.is_streamed = self.is_paused = False
        self.shown = 0
        self.read: int | None = None
        self.serial: int | None = None

    @property
    def is_ahead_of_its_reader(self) -> bool:
        """Once it is paused, it stays ahead until the reader has caught up."""
        unread = 0 if self.read is None else self.shown - self.read
        return unread >= (1 if self.is_paused else _MOST_UNREAD)

    @property
    def shapes_logits(self) -> bool:
        """Whether the host must see each token before the next can be drawn."""
        return self.processor is not None or self.constraint is not None

    def likeness(self, request: int) -> np.ndarray:
        return likeness(self.prompts[request], self.vectors[request])

    def sort(self, order: str, block_size: int) -> None:
        prompts = list(map(self.likeness, range(len(self.prompts))))
        self.order = ragged_order(order, prompts, self.kin, block_size)

    def extras_of(self, sample: HostSample) -> Any:
        """A pytree of `[tokens, ...]`, or None unless the model gave extras for each token."""
        own = sample.extras[: len(sample.tokens)]
        if self.extras is None or len(own) < len(sample.tokens):
            return None
        return jax.tree.map(
            lambda like, *rows: np.array(rows, like.dtype).reshape(len(rows), *like.shape),
            self.extras,
            *own,
        )

    def count_expected_tokens(self) -> int:
        """The most new tokens that it can have in the end."""
        limits, running = self.requests.limit.tolist(), Finish.RUNNING
        return sum(
            limits[s.request] if s.finish == running else len(s.tokens) for s in self.samples
        )

    def wait(self, is_enough: Callable[[], bool] = bool, timeout: float | None = None) -> None:
        """Returns at the next news or after `timeout` seconds, unless it is over or `is_enough`."""
        news: queue.SimpleQueue[None] = queue.SimpleQueue()

        def listen() -> None:
            news.put(None)

        self.listeners.append(listen)
        try:
            if not (self.is_over or is_enough()):
                news.get(timeout=timeout)
        except queue.Empty:
            pass
        finally:
            self.listeners.remove(listen)

    def notify(self) -> None:
        for listener in self.listeners.copy():
            listener()

    def end(self, error: BaseException | None = None) -> None:
        if not self.is_over:
            self.error, self.owner, self.is_over = error, None, True
            self.notify()
