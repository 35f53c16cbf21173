"""Calls that are under way, and their results as text."""

import warnings
import weakref
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from jaxkv import Finish
from jaxkv.generation.host.calls import Call, Job
from jaxkv.llm.engine import Engine, Ticket
from jaxkv.llm.results import Completion, Usage, progress_bar
from jaxkv.llm.tokenizer import Tokenizer


class Batch:
    """The prompts of one call. It is cancelled when nothing refers to it any more.

    Args:
      continues: For each prompt, whether the output goes on from its text, or starts a reply.
      has_lists: Whether each prompt's result is a list of samples.
      dtype: Of the weights.
    """

    def __init__(
        self,
        engine: Engine,
        tokenizer: Tokenizer,
        call: Call,
        continues: list[bool],
        has_lists: bool,
        dtype: np.dtype,
    ) -> None:
        self._engine, self._tokenizer, self._call = engine, tokenizer, call
        self._continues, self._has_lists, self._dtype = continues, has_lists, dtype
        self.usage = Usage(prompt_tokens=sum(map(len, call.prompts)))
        self.ticket = Ticket(call, self.usage)
        self.cancel = weakref.finalize(self, engine.cancel, self.ticket)

    def start(self, as_read: bool = False) -> Self:
        """Joins the running batch: to run to its end, or else only `as_read` by `pieces`."""
        self._call.read = 0 if as_read else None
        self._engine.submit(self.ticket)
        return self

    def finish(self, progress: bool) -> list[Any]:
        """Waits for the results, with a progress bar. If that is interrupted, it cancels."""
        call, ticket = self._call, self.ticket
        try:
            with progress_bar(
                progress, desc="Generating", total=call.expected_tokens, unit=" tokens"
            ) as bar:
                while not (bar.disable or ticket.is_over):
                    self._engine.wait(ticket, lambda: self.usage.new_tokens > bar.n)
                    bar.total = call.expected_tokens
                    bar.update(self.usage.new_tokens - bar.n)
            return self.results()
        finally:
            self.cancel()

    def results(self) -> list[Any]:
        self._engine.wait(self.ticket)
        self._warn_of_errors()
        texts, n = list(map(self._completion, self._call.jobs)), self._call.n
        return [texts[i : i + n] for i in range(0, len(texts), n)] if self._has_lists else texts

    def pieces(self) -> Iterator[str]:
        if self._has_lists:
            raise ValueError("a request with n cannot be iterated over: call its result()")
        self._call.is_streamed = True
        return self._tokenizer.pieces(self._tokens(), self._continues[0])

    def _tokens(self) -> Iterator[int]:
        """Those of the only sample as they come, but for a stop token."""
        call, (job,), sent = self._call, self._call.jobs, 0

        def has_news() -> bool:
            return self.usage.new_tokens > sent

        while True:
            self._engine.wait(self.ticket, has_news)
            known, is_over = self.usage.new_tokens, self.ticket.is_over
            for token in _shown(job)[sent:] if is_over else job.tokens[sent:known]:
                sent += 1
                call.read = None if call.read is None else sent
                yield token
            if is_over:
                return self._warn_of_errors()

    def _completion(self, job: Job) -> Completion:
        pieces = self._tokenizer.pieces(_shown(job), self._continues[job.request])
        text = Completion("".join(pieces))
        text.tokens, text.logprobs, text.finish = list(job.tokens), list(job.logprobs), job.finish
        text.prompt_tokens = len(self._call.prompts[job.request])
        text.cached_tokens = self._call.jobs[job.request * self._call.n].cached
        if self._call.requests.top_logprobs:
            text.top_tokens, text.top_logprobs = job.top_tokens, job.top_logprobs
        if job.processor_state is not None:
            text.processor_state = job.processor_state
        return text

    def _warn_of_errors(self) -> None:
        if failed := sum(job.finish == Finish.ERROR for job in self._call.jobs):
            cause = "the model gave NaN logits"
            if self._call.requests.may_ban_every_token:
                cause += ", or no token was allowed"
            hint = ". It may overflow float16: try float32" if self._dtype == np.float16 else ""
            samples = f"{failed} of {len(self._call.jobs)} samples ended as Finish.ERROR"
            warnings.warn(f"{cause}, so {samples}{hint}", stacklevel=2)


class Request:
    """A prompt that `LLM.submit` has put into the running batch. Dropping it cancels it.

    Iterate over it for its text in pieces, as they are made.
    """

    def __init__(self, batch: Batch) -> None:
        self._batch = batch

    def __iter__(self) -> Iterator[str]:
        return self._batch.pieces()

    @property
    def done(self) -> bool:
        """Whether `result` would return without running the model."""
        return self._batch.ticket.is_over or not self._batch.cancel.alive

    @property
    def usage(self) -> Usage:
        """What it has taken so far, as `LLM.usage` tells of a call."""
        return self._batch.usage

    def result(self) -> Any:
        """Runs the batch until this request has ended, and returns what `generate` would.

        After `cancel`, that is the text so far, and its `finish` is `Finish.RUNNING`.
        """
        return self._batch.results()[0]

    def cancel(self) -> None:
        """Ends it before the next step. What it computed stays in the prefix cache."""
        self._batch.cancel()


def _shown(job: Job) -> list[int]:
    return job.tokens[:-1] if job.finish == Finish.STOP else job.tokens
