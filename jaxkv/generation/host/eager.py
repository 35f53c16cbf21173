"""One call of `generate` or `score` from outside `jit`."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxkv._xla.closures import is_tracing
from jaxkv.cache.batching import Shape
from jaxkv.cache.state import Cache
from jaxkv.generation.host.calls import Call
from jaxkv.generation.host.compiler import Compiler
from jaxkv.generation.host.device_queue import copied
from jaxkv.generation.host.runner import Runner, power_of_four
from jaxkv.generation.queue.state import Schedule
from jaxkv.generation.queue.steps import forward, open_step
from jaxkv.identity.flat import FlatModel

_USUAL_ROWS = 64  # Calls of up to so many samples share their programs.


def can_run_on_host(cache: Cache, model: FlatModel, arguments: Any) -> bool:
    """Whether no transformation is under way, and this process can read and place all it needs."""
    if is_tracing() or jax.config.values["jax_disable_jit"] or not model.skeleton.keeps_programs:
        return False
    arrays = [x for x in jax.tree.leaves((cache, model)) if isinstance(x, jax.Array)]
    is_readable = all(getattr(x, "is_fully_addressable", True) for x in jax.tree.leaves(arguments))
    has_one_home = all(len(x.sharding.device_set) == 1 for x in arrays)
    return is_readable and (cache.placement.mesh is not None or has_one_home)


def rows_of(prompts: Any, lengths: np.ndarray) -> list[np.ndarray]:
    """The real tokens of each row of `prompts[R, T]`."""
    return [row[:length] for row, length in zip(np.asarray(prompts), lengths.tolist(), strict=True)]


def vocab_of(model: FlatModel, cache: Cache) -> int:
    return jax.eval_shape(_logits_of_a_step, model, cache).shape[1]


def run_call(
    model: FlatModel,
    cache: Cache,
    call: Call,
    result: Callable[[], Any],
    token_budget: int | None,
) -> tuple[Cache, Any]:
    """Runs a call on a copy of the cache. Returns that, and its `result()` on the device."""
    cache = jax.tree.map(lambda x: x if isinstance(x, jax.Array) else jax.device_put(x), cache)
    compiler = Compiler(cache, model)
    cache = copied(cache)
    rows = min(cache.config.max_seqs, max(power_of_four(len(call.samples)), _USUAL_ROWS))
    runner = Runner(model, cache, compiler, rows, token_budget)
    runner.add(call)
    while not call.done:
        runner.turn()
    runner.settle()
    return runner.cache, jax.device_put(result(), compiler.home)


def _logits_of_a_step(model: FlatModel, cache: Cache) -> jax.Array:
    schedule = Schedule.empty(cache.config, 1, 1, 1, 1, scores=False)
    cache, step = open_step(cache, schedule)
    return forward(model, cache, schedule, step, Shape(1, packed=False))[1]
