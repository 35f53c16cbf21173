"""`Request`: a caller's end of a handle, by which it waits, reads along and cancels."""

import asyncio
import contextlib
import functools
import time
import weakref
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from typing import Any, Generic, TypeVar

from tqdm.auto import tqdm

from jaxkv.engine.handle import Handle, Usage
from jaxkv.engine.thread import EngineClosedError
from jaxkv.llm.served import ServedModel
from jaxkv.llm.texts import Pieces

Result = TypeVar("Result")

_POLL = 0.1  # Seconds between two looks at the compiler and at donated weights.
_PATIENCE = 10  # Seconds that donated weights may go unreplaced before a wait raises.


class Request(Generic[Result]):
    """A prompt that `LLM.submit` has put into the running batch. Dropping it cancels it.

    Wait for it with `result()` or `await`, or iterate over it, with `for` or `async for`, for its
    text in pieces, from the start. One with `n` has no pieces. Cancelling the task that awaits it
    cancels it too.
    """

    def __init__(
        self,
        served: ServedModel,
        handle: Handle,
        result: Callable[[], Result],
        pieces: Callable[[bool], Pieces] | None,
        shows_progress: bool,
    ) -> None:
        self._handle, self._result, self._pieces = handle, result, pieces
        self._worker, self._shows_progress = served.engine.worker, shows_progress
        # The engine must not be kept alive by a request that has ended, or its pool would be.
        self._cancel = weakref.finalize(self, self._worker.cancel, handle)
        self._cancel.atexit, handle.owner = False, served
        served.follow_model()
        served.engine.add(handle)

    @property
    def done(self) -> bool:
        """Whether it has ended or was cancelled, so that `result` would not wait for the model."""
        with contextlib.suppress(ValueError):  # Only a wait gives up.
            self._follow_donation()
        return self._handle.is_over or not self._cancel.alive

    @property
    def usage(self) -> Usage:
        """What it has taken so far, as `LLM.usage` tells of a call."""
        return self._handle.usage

    def result(self) -> Result:
        """Waits until it has ended, and returns what `generate` would.

        After `cancel` or `LLM.close`, that is the text so far, and its `finish` is `RUNNING`.
        """
        self._wait()
        return self._result()

    def cancel(self) -> None:
        """Ends it before the next step. What it computed stays in the prefix cache."""
        self._cancel()

    def __iter__(self) -> Iterator[str]:
        return self._read_pieces(self._start_streaming())

    def __await__(self) -> Generator[Any, None, Result]:
        async def result() -> Result:
            await self._wait_async()
            return self._result()

        return result().__await__()

    async def __aiter__(self) -> AsyncIterator[str]:
        pieces = self._start_streaming()
        while not pieces.is_whole:
            await self._wait_async(pieces.has_more)
            for piece in pieces.take():
                yield piece

    def _run(self, work: str) -> Result:
        """`result`, with a progress bar. An interrupt cancels it, and `LLM.close` is an error."""
        handle = self._handle
        try:
            with _progress_bar(self._shows_progress, desc=work, unit=" tokens") as bar:
                while not (bar.disable or handle.is_over):
                    self._wait(lambda: handle.usage.new_tokens > bar.n)
                    bar.total = handle.count_expected_tokens()
                    bar.update(handle.usage.new_tokens - bar.n)
            self._wait()
        finally:
            self.cancel()
            # The error's traceback holds the handle, and that cycle would keep the pool.
            handle.error = None
        if handle.unfinished:
            raise EngineClosedError
        return self._result()

    def _notify_when_done(self, callback: Callable[[], Any]) -> None:
        """Calls it once, on any thread. It must neither wait nor raise."""
        handle, uncalled = weakref.proxy(self._handle), [callback]  # A cycle would outlive it.

        def listen() -> None:
            with contextlib.suppress(IndexError):
                if handle.is_over:
                    uncalled.pop()()

        handle.listeners.append(listen)
        listen()

    def _split(self) -> Iterator[tuple[bool, str]]:
        """Its text in pieces, each with whether it is of the model's thoughts."""
        texts = self._read_pieces(pieces := self._start_streaming(splits=True))
        return pieces.reply.split(texts) if pieces.splits else ((False, text) for text in texts)

    def _start_streaming(self, splits: bool = False) -> Pieces:
        if self._pieces is None:
            raise ValueError("a request with n cannot be iterated over: call its result()")
        self._handle.is_streamed = True
        return self._pieces(splits)

    def _read_pieces(self, pieces: Pieces) -> Iterator[str]:
        while not pieces.is_whole:
            if self._handle.read is not None and not pieces.has_more():
                self._worker.wake()
            self._wait(pieces.has_more)
            yield from pieces.take()

    def _wait(self, is_enough: Callable[[], bool] = lambda: False) -> None:
        handle, worker, bar = self._handle, self._worker, None
        try:
            while not (handle.is_over or is_enough()):
                self._follow_donation()
                handle.wait(is_enough, _POLL)
                if bar is None and self._shows_progress and worker.compiler.is_waiting:
                    bar = _progress_bar(True, bar_format="Compiling ...")
        finally:
            if bar is not None:
                bar.close()
        if handle.error is not None:
            raise handle.error

    async def _wait_async(self, is_enough: Callable[[], bool] = lambda: False) -> None:
        handle, loop, news = self._handle, asyncio.get_running_loop(), asyncio.Event()
        listen = functools.partial(_set_soon, loop, news)
        handle.listeners.append(listen)
        try:
            while not (handle.is_over or is_enough()):
                self._follow_donation()
                await (news.wait() if self._worker.stalled_at is None else asyncio.sleep(_POLL))
                news.clear()
        except asyncio.CancelledError:
            self.cancel()
            raise
        finally:
            handle.listeners.remove(listen)
        if handle.error is not None:
            raise handle.error

    def _follow_donation(self) -> None:
        """If a training step has consumed the engine's weights, the model soon has the new ones."""
        since, served = self._worker.stalled_at, self._handle.owner
        if since is None or served is None or not self._cancel.alive:
            return
        try:
            served.follow_model()
            served.weights.check_alive()
        except ValueError:
            if time.monotonic() - since > _PATIENCE:
                raise


def _set_soon(loop: asyncio.AbstractEventLoop, event: asyncio.Event) -> None:
    with contextlib.suppress(RuntimeError):  # The loop has been closed.
        loop.call_soon_threadsafe(event.set)


def _progress_bar(shown: bool, **options: Any) -> tqdm:
    """A bar that leaves no trace. Even if it is `shown`, it needs a terminal or a notebook."""
    return tqdm(leave=False, disable=None if shown else True, **options)
