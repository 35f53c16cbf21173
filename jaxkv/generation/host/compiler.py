"""Compiling the host's programs side by side, before they are needed."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax.sharding import Sharding

from jaxkv.cache.state import Cache
from jaxkv.config import state_bytes
from jaxkv.generation.host.programs import COMPUTE_HEAVY, COPYING_STATES

Program = Callable[..., tuple[Any, Any, Any]]

_MOST_VARIANTS = 16

# Programs are compiled side by side, so splitting each one among the cores only adds work.
_ON_A_CPU = (("xla_cpu_parallel_codegen_split_count", 1),)
# Bookkeeping is hundreds of tiny kernels, each of which a CPU takes some 10 ms to compile well and
# microseconds to run however it is compiled.
_UNOPTIMIZED = ("xla_backend_optimization_level", 0), ("xla_cpu_use_fusion_emitters", False)
_LARGE_STATE = 2**22  # Bytes. Unoptimised code takes some 10 ms to copy so many.

Options = tuple[tuple[str, Any], ...]


class Compiler:
    """Runs programs that update a cache and a queue in place, and keeps them where they are.

    Args:
      cache, model: The queue and all results are kept where these are.

    Attributes:
      home: Where the small arrays lie, or None if they may be anywhere.
      seconds: The time that callers have spent on tracing, or waiting for the compiler.
      while_compiling: Entered for each wait. Nothing has been donated to the program then.
    """

    def __init__(self, cache: Cache, model: Any) -> None:
        committed = (x.sharding for x in jax.tree.leaves((cache, model)) if x.committed)
        self.home = cache.placement.sharding() or next(committed, None)
        self.seconds = 0.0
        self.while_compiling: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext
        self._is_on_cpu = cache.placement.platform == "cpu"
        has_large_states = state_bytes(cache.config) >= _LARGE_STATE
        self._optimized = (*COMPUTE_HEAVY, *(COPYING_STATES if has_large_states else ()))
        self._variants: dict[Any, dict[Any, _Prepared]] = {}
        self._prepared: dict[Any, _Prepared] = {}

    def at_home(self, tree: Any) -> Any:
        """`tree`, with its loose arrays committed. A program is compiled anew if that changes."""
        if self.home is None:
            return tree
        return jax.tree.map(lambda x: x if x.committed else jax.device_put(x, self.home), tree)

    def expect(self, variant: Any) -> None:
        """Says that arguments have this structure from now on, and so may need new programs."""
        if variant not in self._variants and len(self._variants) == _MOST_VARIANTS:
            self._variants.clear()
        self._prepared = self._variants.setdefault(variant, {})

    def forget(self) -> None:
        """Says that the model has another structure, and so every program must be prepared anew."""
        self._variants, self._prepared = {}, {}

    def prepare(self, program: Program, cache: Any, *arguments: Any, **static: Any) -> Any:
        """Starts to compile, unless that was done before. Returns the shapes of the result."""
        key = program, *static.values()
        if key not in self._prepared:
            pool = None if self.home is None else tuple(x.sharding for x in jax.tree.leaves(cache))
            options = _ON_A_CPU if program in self._optimized else _ON_A_CPU + _UNOPTIMIZED
            layout = self.home, jax.tree.structure(cache), pool
            jitted = _jitted(program, tuple(static), options if self._is_on_cpu else (), *layout)
            with self._waiting():
                lowered = jitted.lower(cache, *arguments, **static)
            result = jax.tree.map(self._placed, lowered.out_info[2])
            self._prepared[key] = _Prepared(jitted, _in_background(lowered.compile), result)
        return self._prepared[key].result

    def wait_for(self, program: Program, **static: Any) -> None:
        prepared = self._prepared[program, *static.values()]
        if prepared.compiling is not None:
            with contextlib.nullcontext() if prepared.compiling.done() else self._waiting():
                prepared.compiling.result()
            prepared.compiling = None  # JAX keeps the program, until its caches are cleared.

    def run(self, program: Program, *arguments: Any, **static: Any) -> tuple[Any, Any, Any]:
        self.prepare(program, *arguments, **static)
        self.wait_for(program, **static)
        return self._prepared[program, *static.values()].jitted(*arguments, **static)

    def _placed(self, leaf: Any) -> jax.ShapeDtypeStruct:
        options = {"sharding": self.home, "weak_type": leaf.weak_type}
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, **options)

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        start = time.perf_counter()
        try:
            with self.while_compiling():
                yield
        finally:
            self.seconds += time.perf_counter() - start


@dataclasses.dataclass
class _Prepared:
    jitted: Any
    compiling: Future[Any] | None
    result: Any


@functools.lru_cache(maxsize=256)
def _jitted(
    program: Program,
    static: tuple[str, ...],
    options: Options,
    home: Sharding | None,
    treedef: Any,
    pool: Any,
) -> Any:
    more: dict[str, Any] = {"compiler_options": dict(filter(_is_known, options))}
    if home is not None:
        more["out_shardings"] = treedef.unflatten(pool), home, home
    return jax.jit(program, static_argnames=static, donate_argnums=(0, 1), **more)


@functools.cache
def _is_known(option: tuple[str, Any]) -> bool:
    """XLA's options come and go with its versions."""
    try:
        jax.jit(lambda: None).lower().compile(dict([option]))
    except jax.errors.JaxRuntimeError:
        return False
    return True


def _in_background(compile: Callable[[], Any]) -> Future[Any] | None:
    """None if the main thread has ended. The program then compiles when it is first run."""
    try:
        return _threads().submit(compile)
    except RuntimeError:
        return None


@functools.cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_name_prefix="jaxkv-compiler")
