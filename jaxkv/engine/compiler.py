"""Compiling the host's programs side by side, before they are needed."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
from jax.sharding import Sharding

from jaxkv._xla.compiling import compiler_options
from jaxkv.config import state_bytes
from jaxkv.engine import programs
from jaxkv.placement import ThreadSettings
from jaxkv.replicas import Replicas

Program = Callable[..., programs.Outputs]

_LARGE_STATE = 2**22  # Bytes. Unoptimised code takes some 10 ms to copy so many.


@dataclasses.dataclass
class _Prepared:
    jitted: Any
    compiling: Future[Any] | None
    result: Any  # Its shapes.


class Compiler:
    """Runs programs that update a cache and a queue in place, and keeps them where they are.

    Attributes:
      home: Where small arrays lie that all replicas share, or None if they may be anywhere.
      seconds: The time that has gone on tracing, or on waiting for the compiler.
      before_waiting: Is called before any of that.
    """

    def __init__(self, replicas: Replicas, arrays: Any) -> None:
        committed = (x.sharding for x in jax.tree.leaves(arrays) if x.committed)
        self.home = replicas.placement.sharding() or next(committed, None)
        self.seconds, self.is_waiting, self._replicas = 0.0, False, replicas
        self.before_waiting: Callable[[], None] | None = None
        self._prepared: dict[Any, _Prepared] = {}

    def at_home(self, tree: Any) -> Any:
        """`tree`, with its loose arrays committed. A program is compiled anew if that changes."""
        if self.home is None:
            return tree
        return jax.tree.map(lambda x: x if x.committed else jax.device_put(x, self.home), tree)

    def forget(self) -> None:
        """Says that the model, the cache or JAX's settings are of another kind from now on."""
        self._prepared = {}

    def prepare(self, program: Program, *arguments: Any, variant: Any = None, **static: Any) -> Any:
        """Starts to compile, unless that was done before. Returns the shapes of the result.

        `variant` must tell apart any two calls whose arguments differ in their structure.
        """
        return self._prepare(program, arguments, variant, static).result

    def run(
        self, program: Program, *arguments: Any, variant: Any = None, **static: Any
    ) -> programs.Outputs:
        prepared = self._prepare(program, arguments, variant, static)
        if prepared.compiling is not None:
            with contextlib.nullcontext() if prepared.compiling.done() else self.waiting():
                prepared.compiling.result()
            prepared.compiling = None  # JAX keeps the program, until its caches are cleared.
        return prepared.jitted(*arguments, **static)

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        if self.before_waiting is not None:
            self.before_waiting()
        start, self.is_waiting = time.perf_counter(), True
        try:
            yield
        finally:
            self.seconds += time.perf_counter() - start
            self.is_waiting = False

    def _prepare(self, program: Program, arguments: Any, variant: Any, static: Any) -> _Prepared:
        key = program, variant, *static.values()
        if key in self._prepared:
            return self._prepared[key]
        replicas, cache = self._replicas, arguments[0]
        optimizes = program in programs.COMPUTE_HEAVY or (
            program in programs.COPYING_STATES and state_bytes(cache.config) >= _LARGE_STATE
        )
        optimizes |= program in programs.HASHING_VECTORS and arguments[1].vectors is not None
        own = self.home if replicas.count == 1 else replicas.sharding()
        result = self.home if program in programs.READ_BY_THE_HOST else own
        leaves, treedef = jax.tree.flatten(cache)
        places = self.home and (treedef, tuple(x.sharding for x in leaves), own, result)
        jitted = _jit(program, replicas, tuple(static), optimizes, places)
        with self.waiting():
            lowered = jitted.lower(*arguments, **static)

        def placed(x: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=result, weak_type=x.weak_type)

        compiling = _in_background(lowered, ThreadSettings.now(replicas.placement.mesh))
        self._prepared[key] = _Prepared(
            jitted, compiling, jax.tree.map(placed, lowered.out_info[3])
        )
        return self._prepared[key]


@functools.lru_cache(maxsize=256)
def _jit(
    program: Program,
    replicas: Replicas,
    static: tuple[str, ...],
    optimizes: bool,
    places: tuple[Any, tuple[Sharding, ...], Sharding, Sharding] | None,
) -> Any:
    options: Any = {"compiler_options": compiler_options(replicas.placement.platform, optimizes)}
    if places is not None:
        treedef, pool, own, result = places
        options["out_shardings"] = treedef.unflatten(pool), own, own, result
    spread = replicas.spread(program)
    donated = () if program is programs.extend else (0, 1, 2)  # Its arrays change their shapes.
    return jax.jit(spread, static_argnames=static, donate_argnums=donated, **options)


def _in_background(lowered: Any, settings: ThreadSettings) -> Future[Any] | None:
    """None if the main thread has ended. The program then compiles when it is first run."""
    try:
        return _threads().submit(settings.applied()(lowered.compile))
    except RuntimeError:
        return None


@functools.cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_name_prefix="jaxkv-compiler")
