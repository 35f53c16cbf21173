"""The scheduler, run some steps at a time on a cache that is kept and updated in place."""

import contextlib
import dataclasses
import functools
import hashlib
import os
import secrets
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

import jaxkv
from jaxkv import Cache, CacheConfig
from jaxkv.generation.requests import Requests
from jaxkv.generation.run import Run
from jaxkv.generation.scheduler import advance
from jaxkv.llm.sizing import agreed
from jaxkv.masked import NONE
from jaxkv.models import Decoder
from jaxkv.placement import Placement


class Progress(NamedTuple):
    """The little that the host needs to know after some steps."""

    done: Any
    lengths: Any  # int32[R, n]
    finish: Any  # int32[R, n]
    first_tokens: Any  # int32[max_new_tokens] Those of the first sample, for a stream.
    cached_tokens: Any
    computed_tokens: Any
    used_blocks: Any


@dataclasses.dataclass(eq=False)
class Call:
    """One batch of requests on its way through the scheduler."""

    requests: Requests
    run: Run
    program: Any
    compile_seconds: float


class Engine:
    """Owns the weights and the cache.

    One call at a time holds slots. When another advances, the holder is preempted, and it resumes
    through the prefix cache. So a stream that is paused or forgotten never starves a later call.
    A caller holds `lock` until it has made progress, or threads would evict each other for ever.
    """

    def __init__(self, model: Decoder, config: CacheConfig, placement: Placement) -> None:
        self.config, self.placement = config, placement
        self._architecture = model.config
        self._weights, self._treedef = jax.tree.flatten(model)  # Once: it is slow for a module.
        self._where: dict[str, Any] = {"mesh": placement.mesh, "head_axis": placement.head_axis}
        self._cache: Cache | None = None
        self._holder: Call | None = None
        self._programs: dict[Any, tuple[Any, Any]] = {}
        self.lock = threading.RLock()

    @property
    def cache(self) -> Cache:
        """Made when first needed, so that a restore at the start takes one pool's memory."""
        with self.lock:
            if self._cache is None:
                self._cache = jaxkv.init(self.config, key=self.secret_key(), **self._where)
            return self._cache

    def secret_key(self) -> jax.Array:
        bits = np.frombuffer(secrets.token_bytes(8), np.uint32)
        return jax.random.wrap_key_data(agreed(bits, self.placement.mesh), impl="threefry2x32")

    def is_compiled(self, requests: Requests) -> bool:
        return _signature(requests) in self._programs

    def begin(self, requests: Requests) -> Call:
        """Compiles for these shapes, unless that was done before. Takes no slot yet."""
        with self.lock:
            self._vacate()
            cache, start = self.cache, time.perf_counter()
            if is_new := not self.is_compiled(requests):
                self._programs[_signature(requests)] = self._compile(requests)
            seconds = time.perf_counter() - start if is_new else 0.0
            begin, program = self._programs[_signature(requests)]
            requests, run = begin(cache, requests)
            return Call(requests, run, program, seconds)

    def advance(self, call: Call, steps: int) -> Progress:
        """Runs at most `steps` steps of the model."""
        with self.lock:
            if self._holder is not call:
                self._vacate()
            with _interrupts_deferred():
                # The program consumes the cache. Should it fail, the next call makes a new one.
                cache, self._cache, self._holder = self.cache, None, None
                cache, call.run, progress = call.program(
                    self._weights, cache, call.requests, call.run, np.int32(steps)
                )
                progress = jax.device_get(progress)
                self._cache, self._holder = cache, None if progress.done else call
            return progress

    def end(self, call: Call) -> None:
        """Gives back whatever an unfinished call holds."""
        with self.lock:
            if self._holder is call:
                self._vacate()

    def save(self, path: str | os.PathLike[str]) -> None:
        with self.lock:
            self._vacate()
            jaxkv.save(path, self.cache, fingerprint=self._fingerprint)

    def restore(self, path: str | os.PathLike[str]) -> None:
        with self.lock:
            self._vacate()
            cache = jaxkv.restore(path, self.config, fingerprint=self._fingerprint, **self._where)
            self._cache = _emptied(cache)

    def _vacate(self) -> None:
        if (call := self._holder) is not None:
            with _interrupts_deferred():
                self._holder = None
                self._cache, call.run = _emptied(self.cache), _requeued(call.run)

    def _compile(self, requests: Requests) -> tuple[Any, Any]:
        """Ahead of time, so that it can be timed, and interrupted with nothing donated."""
        cache, small = self.cache, self.placement.sharding()
        pool = None if small is None else jax.tree.map(lambda leaf: leaf.sharding, cache)
        begin = jax.jit(_begin, out_shardings=small).lower(cache, requests).compile()
        program = jax.jit(
            _advance, static_argnums=0, donate_argnums=(2, 4), out_shardings=(pool, small, small)
        )
        arguments = self._weights, cache, *begin(cache, requests), np.int32(0)
        return begin, program.lower(self._treedef, *arguments).compile()

    @functools.cached_property
    def _fingerprint(self) -> str:
        """Of the architecture and of every bit of the weights, however they are sharded.

        Users' files hold it, so it must not change. Without the defaults, fields may be added.
        """
        config = {
            field.name: value
            for field in dataclasses.fields(self._architecture)
            if (value := getattr(self._architecture, field.name)) != field.default
            and field.name != "max_positions"  # It changes no K or V.
        }
        digest = hashlib.sha256(repr(sorted(config.items())).encode())
        for weight in self._weights:
            # Of a copy, as JAX would keep the host's view for as long as the array lives.
            values = multihost_utils.process_allgather(weight.copy(), tiled=True)
            digest.update(f"{weight.dtype}{weight.shape}".encode())
            digest.update(np.ascontiguousarray(values).view(np.uint8).data)
        return digest.hexdigest()


def _begin(cache: Cache, requests: Requests) -> tuple[Requests, Run]:
    return requests, Run.begin(cache, requests)  # The requests then stay on the device.


def _advance(
    treedef: Any, weights: list[jax.Array], cache: Cache, requests: Requests, run: Run, steps: Any
) -> tuple[Cache, Run, Progress]:
    cache, run = advance(jax.tree.unflatten(treedef, weights), cache, requests, run, steps)
    out, used = run.result(), jaxkv.stats(cache).used_blocks
    totals = out.cached.sum(), out.computed_tokens, used
    return cache, run, Progress(run.done, out.lengths, out.finish, out.tokens[0, 0], *totals)


@jax.jit
def _requeued(run: Run) -> Run:
    """The run with every unfinished job waiting again, as if preempted."""
    return run.replace(
        jobs=jnp.full_like(run.jobs, NONE),
        leaving=jnp.zeros_like(run.leaving),
        cursor=jnp.zeros_like(run.cursor),
        crowded=jnp.zeros_like(run.crowded),
    )


def _emptied(cache: Cache) -> Cache:
    return jaxkv.release(cache, np.arange(cache.config.max_seqs))


def _signature(requests: Requests) -> Any:
    leaves, treedef = jax.tree.flatten(requests)
    return treedef, tuple((leaf.shape, leaf.dtype) for leaf in leaves)


@contextlib.contextmanager
def _interrupts_deferred() -> Iterator[None]:
    """Holds Ctrl-C back until the block ends, so that it cannot strike while the cache is away."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    pending = []
    signal.signal(signal.SIGINT, lambda *arguments: pending.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if pending:
            handler(*pending[0])
