"""Calls that are under way, and their results."""

import math
import warnings
import weakref
from collections.abc import Iterator, Sequence
from typing import Generic, TypeVar

import numpy as np

from jaxkv import Finish
from jaxkv.generation.host.calls import Call, HostSample
from jaxkv.llm.detokenizer import Detokenizer, TextOptions
from jaxkv.llm.engine import Engine, Ticket
from jaxkv.llm.results import Completion, Likelihood, Usage, progress_bar
from jaxkv.llm.tokenizer import Tokenizer

Result = TypeVar("Result")


class PendingCall:
    """A call that has joined the running batch. It is cancelled once nothing refers to it."""

    def __init__(self, engine: Engine, call: Call) -> None:
        self._engine, self._call = engine, call
        self.usage = Usage(prompt_tokens=sum(map(len, call.prompts)))
        self.ticket = Ticket(call, self.usage)
        self.cancel = weakref.finalize(self, engine.cancel, self.ticket)
        engine.submit(self.ticket)

    def wait(self) -> None:
        """Runs the batch until this call is over, with a progress bar. An interrupt cancels it."""
        call, ticket, shown = self._call, self.ticket, self._engine.shows_progress
        work = "Scoring" if call.scores else "Generating"
        try:
            with progress_bar(shown, desc=work, total=call.expected_tokens, unit=" tokens") as bar:
                while not (bar.disable or ticket.is_over):
                    self._engine.wait(ticket, lambda: self.usage.new_tokens > bar.n)
                    bar.total = call.expected_tokens
                    bar.update(self.usage.new_tokens - bar.n)
            self._engine.wait(ticket)
        finally:
            self.cancel()

    def _warn_of_errors(self) -> None:
        samples = self._call.samples
        if failed := sum(sample.finish == Finish.ERROR for sample in samples):
            cause = "the model gave NaN logits"
            if self._call.requests.may_ban_every_token:
                cause += ", or no token was allowed"
            outcome = (
                "pairs have NaN logprobs" if self._call.scores else "samples ended as Finish.ERROR"
            )
            if self._engine.weights.dtype == np.float16:
                outcome += ". It may overflow float16: try float32"
            warnings.warn(f"{cause}, so {failed} of {len(samples)} {outcome}", stacklevel=2)


class PendingScores(PendingCall):
    """Pairs of a context and a continuation that are being scored."""

    def results(self) -> list[Likelihood]:
        self._warn_of_errors()
        call = self._call
        return list(map(_likelihood, call.samples, call.prompts, call.requests.limits.tolist()))


class PendingTexts(PendingCall):
    """Samples that are being generated. Each prompt's `options` say how they become text."""

    def __init__(
        self, engine: Engine, call: Call, tokenizer: Tokenizer, options: Sequence[TextOptions]
    ) -> None:
        self._tokenizer, self._options = tokenizer, options
        super().__init__(engine, call)

    def results(self) -> list[list[Completion]]:
        """The samples of each prompt."""
        self._engine.wait(self.ticket)
        self._warn_of_errors()
        texts, n = list(map(self._completion, self._call.samples)), self._call.n
        return [texts[i : i + n] for i in range(0, len(texts), n)]

    def pieces(self) -> Iterator[str]:
        """The text of the only sample, as it is made."""
        call, (sample,) = self._call, self._call.samples
        call.is_streamed = True
        text, is_over = Detokenizer(self._tokenizer, self._options[0]), False
        while not is_over:
            self._engine.wait(self.ticket, lambda: self.usage.new_tokens > text.count)
            known, is_over = self.usage.new_tokens, self.ticket.is_over
            if is_over:
                self._warn_of_errors()  # First, as the reader may leave at the last piece.
            tokens = sample.tokens[text.count : None if is_over else known]
            for piece in self._decoded(text, sample, tokens, is_over):
                call.read = None if call.read is None else text.count
                if piece:
                    yield piece

    def _decoded(
        self, text: Detokenizer, sample: HostSample, tokens: list[int], are_last: bool
    ) -> Iterator[str]:
        """A piece for each token but a stop token, and then what was held back."""
        if are_last and tokens and _ends_in_stop_token(self._call, sample):
            tokens = tokens[:-1]
        yield from map(text.add, tokens)
        if are_last:
            yield text.finish(is_cut=sample.finish != Finish.STOP)

    def _completion(self, sample: HostSample) -> Completion:
        detokenizer = Detokenizer(self._tokenizer, self._options[sample.request])
        text = Completion("".join(self._decoded(detokenizer, sample, sample.tokens, are_last=True)))
        text.tokens, text.logprobs = list(sample.tokens), list(sample.logprobs)
        text.stop_string = detokenizer.stop_string
        text.finish = sample.finish if text.stop_string is None else Finish.STOP
        text.prompt_tokens = len(self._call.prompts[sample.request])
        text.cached_tokens = self._call.samples[sample.request * self._call.n].cached
        if self._call.requests.top_logprobs:
            text.top_tokens, text.top_logprobs = sample.top_tokens, sample.top_logprobs
        if sample.processor_state is not None:
            text.processor_state = sample.processor_state
        return text


class StopStrings:
    """Follows the text of each running sample, to end it at a stop string.

    It is a `Call`'s `ends_after`, and so returns how many tokens a sample keeps, or None.
    """

    def __init__(self, tokenizer: Tokenizer, options: Sequence[TextOptions]) -> None:
        self._tokenizer, self._options = tokenizer, options
        self._texts: dict[HostSample, Detokenizer] = {}

    def __call__(self, sample: HostSample) -> int | None:
        if not (options := self._options[sample.request]).stop:
            return None
        text = self._texts.pop(sample, None) or Detokenizer(self._tokenizer, options)
        for token in sample.tokens[text.count :]:
            text.add(token)
            if text.stop_string is not None:
                return text.count
        if sample.finish == Finish.RUNNING:
            self._texts[sample] = text
        return None


class Request(Generic[Result]):
    """A prompt that `LLM.submit` has put into the running batch. Dropping it cancels it.

    Iterate over it for its text in pieces, as they are made.
    """

    def __init__(self, pending: PendingTexts, has_n: bool) -> None:
        self._pending, self._has_n = pending, has_n

    def __iter__(self) -> Iterator[str]:
        if self._has_n:
            raise ValueError("a request with n cannot be iterated over: call its result()")
        return self._pending.pieces()

    @property
    def done(self) -> bool:
        """Whether `result` would return without running the model."""
        return self._pending.ticket.is_over or not self._pending.cancel.alive

    @property
    def usage(self) -> Usage:
        """What it has taken so far, as `LLM.usage` tells of a call."""
        return self._pending.usage

    def result(self) -> Result:
        """Runs the batch until this request has ended, and returns what `generate` would.

        After `cancel`, that is the text so far, and its `finish` is `Finish.RUNNING`.
        """
        (samples,) = self._pending.results()
        return samples if self._has_n else samples[0]  # type: ignore[return-value]

    def cancel(self) -> None:
        """Ends it before the next step. What it computed stays in the prefix cache."""
        self._pending.cancel()


def _ends_in_stop_token(call: Call, sample: HostSample) -> bool:
    assert call.requests.settings is not None
    stop_tokens = call.requests.settings.stop_tokens[sample.request]
    return sample.finish == Finish.STOP and sample.tokens[-1] in stop_tokens


def _likelihood(sample: HostSample, text: np.ndarray, count: int) -> Likelihood:
    logprobs = sample.logprobs + [math.nan] * (count - len(sample.logprobs))
    is_greedy = sample.is_greedy and sample.finish == Finish.LENGTH
    return Likelihood(text[len(text) - count :].tolist(), logprobs, is_greedy, sample.cached)
