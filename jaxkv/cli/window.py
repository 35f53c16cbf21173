"""Keeps a bounded number of tasks under way, and writes their results on a thread of its own.

The caller's thread reads and submits. So results appear while it waits for a slow pipe, and a
signal, which only that thread gets, never cuts a record short.
"""

import functools
import queue
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

from jaxkv.cli.tasks import Task


class Window:
    """The tasks that are submitted and not yet written. Leaving its context waits for them.

    Args:
      write: Gets each task that has ended, and its request, which is None if it could not run.
      size: The most samples that it holds, but for those of the last two tasks.
      keeps_order: Whether a task waits for those before it. Their indices must then count from 0.
    """

    def __init__(self, write: Callable[[Task, Any], None], size: int, keeps_order: bool) -> None:
        self._write, self._size, self._keeps_order = write, size, keeps_order
        self._tasks: dict[int, tuple[Task, Any]] = {}
        self._samples = 0
        self._ended: queue.SimpleQueue[int | None] = queue.SimpleQueue()  # Indices, for the writer.
        self._freed: queue.SimpleQueue[int] = queue.SimpleQueue()  # Counts of samples, from it.

    def __enter__(self) -> Self:
        self._thread = ThreadPoolExecutor(1, "jaxkv-output")
        self._writer = self._thread.submit(self._write_all)
        self._writer.add_done_callback(lambda _: self._freed.put(0))
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        try:
            if kind is None or issubclass(kind, Exception):  # Only a signal cuts the others short.
                self._wait_for(0)
        finally:
            self._ended.put(None)
            self._thread.shutdown()
            for _task, request in self._tasks.values():
                if request is not None:
                    request.cancel()

    def add(self, task: Task, request: Any) -> None:
        """Returns once there is room for another."""
        self._tasks[task.index] = task, request
        self._samples += task.n
        if request is None:
            self._ended.put(task.index)
        else:
            request._notify_when_done(functools.partial(self._ended.put, task.index))
        self._wait_for(max(self._size, task.n))

    def _wait_for(self, most: int) -> None:
        while self._samples > most and not self._writer.done():
            self._samples -= self._freed.get()
        if self._writer.done():
            self._writer.result()  # It has failed, and this raises its error.

    def _write_all(self) -> None:
        held, due = set(), 0
        while (index := self._ended.get()) is not None:
            held.add(index)
            due = due if self._keeps_order else index
            while due in held:
                held.remove(due)
                self._write_one(due)
                due += 1
        for index in sorted(held):  # What has ended is not lost for the sake of the order.
            self._write_one(index)

    def _write_one(self, index: int) -> None:
        task, request = self._tasks.pop(index)
        self._write(task, request)
        self._freed.put(task.n)
