"""`Engine`: a runner on a thread of its own, which any other thread may give work.

Python delivers signals to the main thread alone, so no signal can strike in the middle of a step.
Callers share nothing with the thread but a `SimpleQueue`, which takes no lock of Python's. So a
caller may be interrupted anywhere, and a signal's handler or a finalizer may call the engine.
"""

import atexit
import contextlib
import dataclasses
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from jaxkv.config import CacheConfig
from jaxkv.engine.agreement import agree, name_call
from jaxkv.engine.compiler import Compiler
from jaxkv.engine.core import Core
from jaxkv.engine.device_queue import STEPS_AT_ONCE, DeviceQueue
from jaxkv.engine.handle import Handle
from jaxkv.host.offloading import Offloader
from jaxkv.identity.flat import FlatModel
from jaxkv.placement import ThreadSettings, draw_secret
from jaxkv.replicas import Replicas

T = TypeVar("T")

_LINGER = 0.001  # Seconds. An idle engine waits so long for the rest of a burst of calls.
_MOST_LINGERS = 64
_FREEING = 10  # Seconds that dropping an engine waits for its pool to be freed.

_running: weakref.WeakSet["Worker"] = weakref.WeakSet()


class EngineClosedError(RuntimeError):
    def __init__(self) -> None:
        super().__init__("the LLM has been closed")


@dataclasses.dataclass(eq=False)
class _Command:
    """Something for the thread to do between two turns."""

    verb: str
    work: Callable[["Worker"], Any]
    handle: Handle | None = None
    settings: ThreadSettings | None = None
    reply: queue.SimpleQueue[tuple[Any, BaseException | None]] | None = None
    name: int = 0  # What it is known by on a mesh of several processes.


class Engine:
    """Runs one model on caches that it keeps. Dropping it closes it, once its handles are over.

    Args:
      config: Of each replica's cache, which is made when it is first needed.
      identifies: Whether to hash the model. If not, no other model or file may meet its caches.
      drafter: A checked one, or None.
      host_config: That of each replica's host tier, or None.
    """

    def __init__(
        self,
        model: FlatModel,
        config: CacheConfig,
        replicas: Replicas,
        token_budget: int | None = None,
        identifies: bool = True,
        drafter: Any = None,
        host_config: CacheConfig | None = None,
    ) -> None:
        tiers = None if host_config is None else Offloader(host_config, replicas.count)
        compiler = Compiler(replicas, model)
        device = DeviceQueue(model, replicas, compiler, token_budget, drafter, tiers)
        self.worker = Worker(device, config, identifies)
        self.speculates = drafter is not None
        weakref.finalize(self, self.worker.close, _FREEING).atexit = False

    def add(self, handle: Handle, before: Callable[["Worker"], Any] | None = None) -> None:
        """Returns at once. The thread calls `before` just before the handle joins the batch."""

        def work(worker: Worker) -> None:
            if before is not None:
                before(worker)
            worker.add(handle)

        handle.owner = handle.owner or self
        self.worker.send(_Command("add", work, handle, self.worker.callers_settings()))

    def call(self, verb: str, work: Callable[["Worker"], T]) -> T:
        """Has the thread do `work` between two turns. An interrupt of the wait does not stop it."""
        reply: Any = queue.SimpleQueue()
        self.worker.send(_Command(verb, work, None, self.worker.callers_settings(), reply))
        result, error = reply.get()
        if error is None:
            return result
        try:
            raise error
        finally:
            del error  # Its traceback holds this frame, and the cycle would keep the pool.

    def close(self) -> None:
        """Ends all handles where they stand, and frees the pool."""
        self.worker.close()


class Worker(Core):
    """The engine's thread. Other threads may call only `send`, `cancel`, `wake` and `close`."""

    def __init__(self, device: DeviceQueue, config: CacheConfig, identifies: bool) -> None:
        super().__init__(device, config, identifies)
        self.is_closed, self._mesh = False, self.replicas.placement.mesh
        self._has_peers = self._mesh is not None and self._mesh.is_multi_process
        # No token waits for the compiler. But processes would then see it at different times.
        self.compiler.before_waiting = None if self._has_peers else self.runner.hand_out
        self._random = np.random.default_rng(draw_secret(8, self._mesh))
        self._settings = ThreadSettings.now(self._mesh)
        self._inbox: queue.SimpleQueue[_Command | None] = queue.SimpleQueue()
        self._pending: list[_Command] = []
        # It is a daemon so that it keeps no program from ending. `_close_all` then stops it.
        self._thread = threading.Thread(target=self._serve, name="jaxkv-engine", daemon=True)
        self._process = os.getpid()
        _running.add(self)
        self._thread.start()

    def callers_settings(self) -> ThreadSettings:
        """A call runs under its caller's settings, but on the engine's own device."""
        return ThreadSettings.now(self._mesh)._replace(device=self._settings.device)

    def send(self, command: _Command) -> None:
        if os.getpid() != self._process:
            raise RuntimeError("an LLM cannot be used after a fork: start processes with 'spawn'")
        if self.is_closed:
            raise EngineClosedError
        self._inbox.put(command)
        if self.is_closed:  # The thread may have ended just before the command came.
            self._refuse_commands()

    def cancel(self, handle: Handle) -> None:
        """Takes effect before the next turn."""
        if not handle.is_over:
            self._inbox.put(_Command("cancel", lambda worker: worker.runner.end(handle), handle))

    def wake(self) -> None:
        """Says that the reader of a stream has caught up."""
        self._inbox.put(None)

    def close(self, timeout: float | None = None) -> None:
        self._inbox.put(_Command("close", lambda worker: setattr(worker, "is_closed", True)))
        if threading.current_thread() is not self._thread:
            self._thread.join(timeout)

    def add(self, handle: Handle) -> None:
        if len(handle.unseeded):
            bits = self._random.integers(2**32, size=(len(handle.unseeded), 2), dtype=np.uint32)
            handle.settings.keys.bits[handle.unseeded] = bits
        if self._has_peers:
            handle.read = None  # How far it has been read differs between the processes.
        self.runner.add(handle)

    def _serve(self) -> None:
        failure: BaseException | None = None
        try:
            while not self.is_closed:
                self._serve_once()
        except BaseException as error:  # Nobody may be left waiting, whatever went wrong.
            failure = error
        self.is_closed, self.compiler.before_waiting, self.runner.before_steps = True, None, None
        self.runner.use_cache(None)
        device: Any = self.runner.device
        device.model = device.drafter = device.first_drafter = device.tiers = None
        for handle in list(self.runner.handles):
            self.runner.end(handle, failure)
        while self._pending:
            self._inbox.put(self._pending.pop())
        self._refuse_commands()

    def _serve_once(self) -> None:
        runner = self.runner
        runner.drop_dead_jobs()
        self._receive(waits=self.stalled_at is not None or not runner.has_work)
        steps = 1 if runner.is_streaming else STEPS_AT_ONCE
        if self._has_peers:
            commands, steps = self._agree(steps)
        else:
            commands, self._pending = self._pending, []
        for command in commands:
            self._obey(command)
        if self.is_closed or not runner.has_work:
            return
        if self._is_donated:
            if self.stalled_at is None:
                self.stalled_at = time.monotonic()
                for handle in list(runner.handles):
                    handle.notify()
            return
        with contextlib.suppress(Exception), self._settings.applied(), self.guarded():
            # Making the cache takes long enough for a burst of calls to arrive, so it is a turn.
            runner.turn(steps) if self.has_cache else self._ensure_cache()

    def _receive(self, waits: bool) -> None:
        """Moves commands from the inbox to `_pending`."""
        lingers, start = _MOST_LINGERS * waits, time.perf_counter()
        with contextlib.suppress(queue.Empty):
            command = self._inbox.get(waits, _LINGER if self._pending else None)
            while True:
                self._pending += filter(None, [command])
                is_burst = lingers > 0 and command is not None and command.verb == "add"
                command, lingers = self._inbox.get(is_burst, _LINGER), lingers - 1
        self.runner.idle_seconds += waits * (time.perf_counter() - start)

    def _agree(self, steps: int) -> tuple[list[_Command], int]:
        """The pending commands that all processes have, and the first process's number of steps."""
        assert self._mesh is not None
        pending = self._pending = [c for c in self._pending if not (c.handle and c.handle.is_over)]
        if not self.runner.has_work and all(command.verb == "close" for command in pending):
            return pending, steps  # The others are idle too, and would never answer.
        ready = [c for c in pending if c.verb != "cancel" or c.handle.serial is not None]  # type: ignore[union-attr]
        for command in ready:
            command.name = command.name or _name_command(command)
        places, steps = agree(self._mesh, [command.name for command in ready], steps)
        commands = [ready[place] for place in places]
        self._pending = [command for command in pending if command not in commands]
        return commands, steps

    def _obey(self, command: _Command) -> None:
        if command.settings is not None and command.settings != self._settings:
            self._settings = command.settings
            self.runner.device.forget_programs()
        try:
            if self.is_closed:
                raise EngineClosedError
            with self._settings.applied():
                _answer(command, command.work(self), None)
        except Exception as error:
            _answer(command, None, error)

    def _refuse_commands(self) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                if (command := self._inbox.get_nowait()) is not None:
                    _answer(command, None, EngineClosedError())


def _answer(command: _Command, result: Any, error: BaseException | None) -> None:
    if command.reply is not None:
        command.reply.put((result, error))
    elif error is not None and command.verb == "add":
        command.handle.end(error)  # type: ignore[union-attr]


def _name_command(command: _Command) -> int:
    if (handle := command.handle) is None or command.verb == "cancel":
        return name_call(command.verb, handle and handle.serial)
    sizes = len(handle.samples), handle.settings.stages.top_logprobs
    code = handle.stop_strings, handle.processor, jax.tree.structure(handle.processor)
    constraint = handle.constraint and handle.constraint.name
    return name_call(list(handle.prompts), handle.requests, handle.vectors, sizes, code, constraint)


@atexit.register
def _close_all() -> None:
    """A daemon thread that is inside XLA when the interpreter ends would abort the process."""
    for worker in list(_running):
        worker.close()
