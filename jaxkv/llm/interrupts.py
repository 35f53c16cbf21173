"""Holding Ctrl-C back, so that it cannot strike while a program has the cache."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


class Interrupts:
    """For one thread at a time. Only the main thread gets signals, so the others need nothing."""

    def __init__(self) -> None:
        self._is_allowed = False

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """Ctrl-C takes effect when this block ends, or at once in an `allowed` part of it."""
        handler = signal.getsignal(signal.SIGINT)
        if threading.current_thread() is not threading.main_thread() or not callable(handler):
            yield
            return
        pending = []

        def handle(*arguments: Any) -> None:
            if self._is_allowed:
                handler(*arguments)
            else:
                pending.append(arguments)

        self._is_allowed = False
        signal.signal(signal.SIGINT, handle)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, handler)
            if pending:
                handler(*pending[0])

    @contextlib.contextmanager
    def allowed(self) -> Iterator[None]:
        self._is_allowed = True
        try:
            yield
        finally:
            self._is_allowed = False
