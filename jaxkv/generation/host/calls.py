"""One caller's requests, and what has come of them so far."""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxkv._xla.masked import NONE
from jaxkv.cache.arguments import is_key
from jaxkv.checks import check_samples
from jaxkv.config import CacheConfig
from jaxkv.generation.order import batch_order, ragged_prefix_order
from jaxkv.generation.queue.arrivals import Arrivals
from jaxkv.generation.queue.table import NEVER
from jaxkv.generation.requests import Requests
from jaxkv.generation.results import Finish, Samples
from jaxkv.sampling.processors import Rules, snapshot

_SAMPLES_PER_CHUNK, _TOKENS_PER_CHUNK = 64, 4096
_MOST_UNREAD = 32  # A stream that is this many tokens ahead of its reader gives its row up.
_MOST_STEPS_PAST_AN_END = 3  # Of a sample that the host ends.


@dataclasses.dataclass(eq=False, slots=True)
class HostSample:
    """What the host knows of one sample: the fields of `Samples`, with lists that grow."""

    request: int
    index: int
    finish: Finish = Finish.RUNNING
    cached: int = 0
    computed: int = 0
    tokens: list[int] = dataclasses.field(default_factory=list)
    logprobs: list[float] = dataclasses.field(default_factory=list)
    top_tokens: list[list[int]] = dataclasses.field(default_factory=list)
    top_logprobs: list[list[float]] = dataclasses.field(default_factory=list)
    processor_state: Any = None
    is_greedy: bool = False


class Call:
    """`n` samples of each of some prompts.

    Args:
      vocab: The size of the model's logits. Only a processor needs it.
      reserves: Whether rows are kept vacant for requests that wait for a prefix. A batch that is
        sorted by prefix then stays so, and has few prefixes in the pool at a time.
      ends_after: Is shown each sample that has new tokens. If the sample is to end, as at a stop
        string, it returns how many tokens that keeps, and otherwise None.

    Attributes:
      expected_tokens: The most `new_tokens` that there can be in the end.
      is_streamed: Whether somebody waits for each token, so that steps must not be run in bulk.
      read: How many tokens its reader has taken, if it is to run only as far as it is read.
    """

    def __init__(
        self,
        config: CacheConfig,
        prompts: Sequence[np.ndarray],
        requests: Requests,
        n: int = 1,
        *,
        order: str = "prefix",
        vocab: int = 0,
        reserves: bool = True,
        ends_after: Callable[[HostSample], int | None] | None = None,
    ) -> None:
        check_samples(len(prompts), n)
        self.prompts, self.requests, self.n = prompts, requests.with_usual_columns(), n
        self._ends_after, self.scores = ends_after, requests.settings is None
        self._longest, self._reserves = config.max_seq_len + self.scores, reserves
        self.samples = [
            HostSample(request, index) for request in range(len(prompts)) for index in range(n)
        ]
        if order == "prefix":
            starts = ragged_prefix_order(prompts, requests.salt, config.block_size)
        else:
            starts = batch_order(len(prompts), order).tolist()
        self.backlog = collections.deque(self.samples[r * n + i] for r in starts for i in range(n))
        self.unfinished = len(self.samples)
        self.new_tokens = self.cached_tokens = self.computed_tokens = 0
        room = self._longest if self.scores else self._longest - requests.lengths
        self._limits = np.minimum(requests.limits, room).tolist()
        self.expected_tokens = sum(self._limits) * n
        self.read: int | None = None
        self.is_streamed = self.is_paused = False
        self.rules: Rules | None = None
        if requests.processor is not None:
            processor = snapshot(requests.processor, vocab, self._longest)
            self.requests = dataclasses.replace(self.requests, processor=processor)
            self.rules = Rules.of(processor)

    @property
    def done(self) -> bool:
        return not self.unfinished

    @property
    def steps_at_once(self) -> int:
        """The most steps that may run before the host looks at their tokens."""
        if self._ends_after is None:
            return 1 if self.is_streamed else NEVER
        # A processor's state cannot be taken back to where a sample should have ended.
        return 1 if self.is_streamed or self.rules else _MOST_STEPS_PAST_AN_END + 1

    @property
    def is_ahead_of_its_reader(self) -> bool:
        """Once it is, it stays so until the reader has caught up."""
        unread = 0 if self.read is None else self.new_tokens - self.read
        return unread >= (1 if self.is_paused else _MOST_UNREAD)

    def next_chunk(self) -> tuple[Arrivals, np.ndarray]:
        """The first samples of the backlog and their prompts, in shapes that never change."""
        tokens = np.zeros(max(self._longest, _TOKENS_PER_CHUNK), np.int32)
        request, index, starts = np.full((3, _SAMPLES_PER_CHUNK), NONE)
        start = end = 0
        for nth, sample in zip(range(_SAMPLES_PER_CHUNK), self.backlog, strict=False):
            if nth == 0 or sample.request != request[nth - 1]:
                prompt = self.prompts[sample.request][: self._longest]
                if end + len(prompt) > len(tokens):
                    break
                start, end = end, end + len(prompt)
                tokens[start:end] = prompt
            request[nth], index[nth], starts[nth] = sample.request, sample.index, start
        return self.requests.arrivals(request, index, starts, self._reserves), tokens

    def update(self, sample: HostSample, report: Any, entry: int) -> None:
        """Updates a sample from an entry of NumPy `Samples`, which end with the newest tokens."""
        sample.finish, known = Finish(report.finish[entry]), len(sample.logprobs)
        if new := int(report.lengths[entry]) - known:
            assert new <= report.tokens.shape[1], "a step was not reported"
            sample.tokens += report.tokens[entry, -new:].tolist()
            sample.logprobs += report.logprobs[entry, -new:].tolist()
            if k := self.requests.top_logprobs:
                sample.top_tokens += report.top_tokens[entry, -new:, :k].tolist()
                sample.top_logprobs += report.top_logprobs[entry, -new:, :k].tolist()
            if self._ends_after and (kept := self._ends_after(sample)) is not None:
                del sample.tokens[kept:], sample.logprobs[kept:]
                del sample.top_tokens[kept:], sample.top_logprobs[kept:]
                sample.finish = Finish.STOP
        cached, computed = int(report.cached[entry]), int(report.computed[entry])
        self.new_tokens += len(sample.logprobs) - known
        self.cached_tokens += cached - sample.cached if sample.index == 0 else 0
        self.computed_tokens += computed - sample.computed
        sample.cached, sample.computed = cached, computed
        if sample.finish != Finish.RUNNING:
            self.unfinished -= 1
            self.expected_tokens -= self._limits[sample.request] - len(sample.tokens)

    def results(self, width: int) -> Samples:
        """The results as NumPy arrays `[R, n, ...]`."""
        shape, k = (len(self.prompts), self.n), self.requests.top_logprobs

        def per_token(name: str, padding: int, dtype: Any, *more: int) -> Any:
            column = np.full((len(self.samples), width, *more), padding, dtype)
            for row, sample in zip(column, self.samples, strict=True):
                if values := getattr(sample, name):
                    row[: len(values)] = values
            return column.reshape(*shape, width, *more)

        def per_sample(*values: Any) -> Any:
            if is_key(values[0]):
                bits = per_sample(*map(jax.random.key_data, values))
                return jax.random.wrap_key_data(bits, impl=jax.random.key_impl(values[0]))
            return np.stack(values).reshape(*shape, *np.shape(values[0]))

        numbers = [
            (len(sample.tokens), sample.finish, sample.cached, sample.computed)
            for sample in self.samples
        ]
        columns: Any = np.array(numbers, np.int32).T.reshape(4, *shape)
        lengths, finish, cached, computed = columns
        return Samples(
            tokens=per_token("tokens", NONE, np.int32),
            logprobs=per_token("logprobs", 0, np.float32),
            lengths=lengths,
            finish=finish,
            cached=cached,
            computed=computed,
            top_tokens=per_token("top_tokens", NONE, np.int32, k) if k else None,
            top_logprobs=per_token("top_logprobs", 0, np.float32, k) if k else None,
            processor_state=jax.tree.map(
                per_sample, *(sample.processor_state for sample in self.samples)
            ),
        )
