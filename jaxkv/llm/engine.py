"""One running batch on a cache that is kept, shared by all threads and streams."""

import collections
import contextlib
import dataclasses
import os
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import jaxkv
from jaxkv import Cache, CacheConfig
from jaxkv.cache.state import abstract_cache, with_model
from jaxkv.generation.host.calls import Call
from jaxkv.generation.host.compiler import Compiler
from jaxkv.generation.host.runner import Runner
from jaxkv.identity.hashing import COMPILES_ANEW
from jaxkv.llm.interrupts import Interrupts
from jaxkv.llm.results import Usage, progress_bar
from jaxkv.llm.weights import Weights
from jaxkv.placement import Placement, draw_secret
from jaxkv.saving.restoring import read_fingerprint


@dataclasses.dataclass(eq=False)
class Ticket:
    """A submitted call and its progress, which the thread that runs the batch keeps up to date.

    Other threads watch `usage` and `is_over`. Once it `is_over`, the call no longer changes.
    """

    call: Call
    usage: Usage
    is_over: bool = False
    error: Exception | None = None


class Engine:
    """Owns the weights and the cache.

    It has no thread of its own. Whoever waits for a result takes a turn at running the batch, for
    everybody, unless another thread is doing so. So a call that nobody waits for costs nothing.

    Attributes:
      has_computed: Whether the present cache has had tokens through the model.
    """

    def __init__(
        self,
        weights: Weights,
        config: CacheConfig,
        placement: Placement,
        progress: bool,
        token_budget: int | None,
    ) -> None:
        self.config, self.placement, self.shows_progress = config, placement, progress
        self.weights, self._token_budget = weights, token_budget
        self._where: dict[str, Any] = {"mesh": placement.mesh, "head_axis": placement.head_axis}
        self._abstract_cache = abstract_cache(config, placement)
        self.vocab_size = weights.vocab_size(self._abstract_cache)
        self._identity: Any = None  # Of the weights. It is found when first needed.
        self._model_lock = threading.RLock()
        self.has_computed = False
        self._runner: Runner | None = None
        self._compiler: Compiler | None = None
        self._tickets: list[Ticket] = []
        # These two take no lock, as the garbage collector may cancel a stream at any moment.
        self._submitted: collections.deque[Ticket] = collections.deque()
        self._cancelled: collections.deque[Ticket] = collections.deque()
        self._changed = threading.Condition()
        self._owner: int | None = None  # The thread whose turn it is.
        self._exclusive_waiters = 0  # Threads that want the cache itself go before further steps.
        self._interrupts = Interrupts()
        self._compiling_bar: Any = None  # Tells the user of a wait for the compiler.

    @property
    def cache(self) -> Cache:
        with self._exclusively(Runner.settle) as runner:
            return runner.cache

    def secret_key(self) -> jax.Array:
        """A key from the system's randomness, which is the same in all processes of the mesh."""
        bits: Any = draw_secret(2, self.placement.mesh)
        return jax.random.wrap_key_data(bits, impl="threefry2x32")

    def submit(self, ticket: Ticket) -> None:
        self._follow_model()
        self._submitted.append(ticket)

    def cancel(self, ticket: Ticket) -> None:
        """Takes effect before the next step, or the next look at the cache."""
        if not ticket.is_over:
            self._cancelled.append(ticket)

    def wait(self, ticket: Ticket, is_enough: Callable[[], bool] = lambda: False) -> None:
        """Runs the batch, or lets another thread run it, until the call is over or `is_enough`."""

        def is_ready() -> bool:
            return ticket.is_over or is_enough()

        if self.weights.is_donated:
            self._follow_model()
        while not is_ready():
            with self._turn(lambda: not self._exclusive_waiters, unless=is_ready) as has_turn:
                if has_turn:
                    self._step(is_ready)
        if ticket.error is not None:
            raise ticket.error

    def use_model(self, model: Any) -> None:
        """Runs this model, as it is now, from the next step on. One that is unfit is refused."""
        with self._model_lock:
            old = self.weights
            new = Weights(model, self.config.layers, self.placement, old)
            if (vocab_size := new.vocab_size(self._abstract_cache)) != self.vocab_size:
                raise ValueError(
                    f"the model must have a vocabulary of {self.vocab_size}, got {vocab_size}"
                )
            identity = new.identify(self._abstract_cache)
            is_same = np.array_equal(identity, self._identity)
            if not new.flat.skeleton.keeps_programs and self._runner is not None:
                if is_same and model is old.model and not old.is_donated:
                    return  # Nothing that it closes over has changed, so its programs still serve.
                warnings.warn(COMPILES_ANEW, stacklevel=3)

            def replace(runner: Runner | None) -> None:
                if runner is not None:
                    runner.replace_model(new.flat, None if is_same else identity)
                self.weights, self._identity = new, identity

            # All is replaced within the guard, as a Ctrl-C that was held back strikes at its end.
            with self._exclusively(replace, makes_cache=False):
                replace(None)

    def save(self, path: str | os.PathLike[str]) -> None:
        self._follow_model()
        with self._exclusively(Runner.vacate) as runner:
            jaxkv.save(path, runner.cache, fingerprint=self.weights.fingerprint())

    def restore(self, path: str | os.PathLike[str]) -> None:
        self._follow_model()
        with self._exclusively(Runner.vacate, makes_cache=False):
            fingerprint = self.weights.fingerprint(like=read_fingerprint(path))
            cache = jaxkv.restore(path, self.config, fingerprint=fingerprint, **self._where)
            cache = jaxkv.release(cache, np.arange(self.config.max_seqs))
            if self._runner is None:
                self._ensure_runner(cache)
            else:
                self._runner.cache, self.has_computed = self._for_the_model(cache), False

    def _follow_model(self) -> None:
        """Takes up what has changed in place, as under an optimizer of NNX."""
        with self._model_lock:
            if not self.weights.is_current:
                self.use_model(self.weights.model)

    def _for_the_model(self, cache: Cache) -> Cache:
        if self._identity is None:
            self._identity = self.weights.identify(self._abstract_cache)
        return with_model(cache, self._identity)

    def _ensure_runner(self, cache: Cache | None = None) -> Runner:
        """The cache is made when first needed, so an early restore takes one pool's memory."""
        if self._runner is None:
            cache = cache or jaxkv.init(self.config, **self._where)
            self._compiler = Compiler(cache, self.weights.flat)
            # It is put at home first, so that a later change of model finds its program compiled.
            cache = self._for_the_model(self._compiler.at_home(cache))
            self._runner = Runner(
                self.weights.flat, cache, self._compiler, self.config.max_seqs, self._token_budget
            )
            self._compiler.while_compiling = self._compiling
        return self._runner

    def _step(self, is_ready: Callable[[], bool]) -> None:
        self.weights.check_alive()  # Before anything runs, so that the calls can go on later.
        runner = self._ensure_runner()
        assert self._compiler is not None
        with self._guarded():
            start, compiled = time.perf_counter(), self._compiler.seconds
            try:
                self._apply_pending(runner)
                if not is_ready():  # It may just have been cancelled.
                    runner.turn()
            finally:
                compiling = self._compiler.seconds - compiled
                self._update_usage(runner, time.perf_counter() - start - compiling, compiling)

    def _apply_pending(self, runner: Runner) -> None:
        """Tells the runner of the calls that were submitted or cancelled since the last turn."""
        while self._submitted:
            if not (ticket := self._submitted.popleft()).is_over:
                self._tickets.append(ticket)
                runner.add(ticket.call)
        while self._cancelled:
            runner.cancel((ticket := self._cancelled.popleft()).call)
            ticket.is_over = True
        self._tickets = [ticket for ticket in self._tickets if not ticket.is_over]

    def _update_usage(self, runner: Runner, seconds: float, compile_seconds: float) -> None:
        for ticket in self._tickets:
            call, usage = ticket.call, ticket.usage
            if not call.is_paused:
                usage.seconds += seconds
                usage.compile_seconds += compile_seconds
                usage.peak_blocks = max(usage.peak_blocks, runner.used_blocks)
            if not usage.new_tokens:
                usage.first_token_seconds = usage.seconds
            usage.cached_tokens, usage.computed_tokens = call.cached_tokens, call.computed_tokens
            self.has_computed |= call.computed_tokens > 0
            ticket.is_over = call.done  # First, so that a stream never shows its stop token.
            usage.new_tokens = call.new_tokens

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        """For programs that consume the cache. Should one fail, the next call makes a new cache."""
        with self._interrupts.deferred():
            try:
                yield
            except Exception as error:
                for ticket in self._tickets:
                    if not ticket.is_over:
                        ticket.error, ticket.is_over = error, True
                self._runner, self._tickets, self.has_computed = None, [], False
                raise
            finally:
                if self._compiling_bar is not None:
                    self._compiling_bar.close()
                    self._compiling_bar = None

    @contextlib.contextmanager
    def _compiling(self) -> Iterator[None]:
        if self._compiling_bar is None:
            self._compiling_bar = progress_bar(self.shows_progress, bar_format="Compiling ...")
        with self._interrupts.allowed():
            yield

    @contextlib.contextmanager
    def _exclusively(
        self, prepare: Callable[[Runner], None], makes_cache: bool = True
    ) -> Iterator[Any]:
        """Keeps other threads from running steps, and gives the runner once `prepare` has run.

        Without `makes_cache`, it gives None if no cache has been made yet.
        """
        with self._changed:
            self._exclusive_waiters += 1
        try:
            with self._turn(lambda: True, unless=lambda: False):
                runner = self._ensure_runner() if makes_cache else self._runner
                if runner is not None:
                    with self._guarded():
                        self._apply_pending(runner)
                        prepare(runner)
                yield runner
        finally:
            with self._changed:
                self._exclusive_waiters -= 1
                self._changed.notify_all()

    @contextlib.contextmanager
    def _turn(self, may_start: Callable[[], bool], unless: Callable[[], bool]) -> Iterator[bool]:
        """Waits for this thread's turn, `unless` that is no longer needed. Says if it got one."""
        thread = threading.get_ident()
        try:
            with self._changed:
                self._changed.wait_for(lambda: unless() or (self._owner is None and may_start()))
                if not unless():
                    self._owner = thread
            yield self._owner == thread
        finally:
            with self._changed:
                if self._owner == thread:
                    self._owner = None
                    self._changed.notify_all()
