"""One call of `generate` or `score` from outside `jit`. It runs on the caller's own thread."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxkv._xla.closures import is_tracing
from jaxkv._xla.masked import NONE
from jaxkv.blocks.attachments import Vectors
from jaxkv.cache.arguments import is_key
from jaxkv.cache.attachments import Form
from jaxkv.cache.state import Cache, copy_arrays
from jaxkv.engine.compiler import Compiler
from jaxkv.engine.device_queue import DeviceQueue
from jaxkv.engine.handle import Handle
from jaxkv.engine.probing import has_extras, outputs_of
from jaxkv.engine.runner import Runner
from jaxkv.identity.flat import FlatModel
from jaxkv.replicas import Replicas
from jaxkv.scheduler.requests import Requests
from jaxkv.scheduler.results import Samples
from jaxkv.scheduler.shapes import power_of_four
from jaxkv.scheduler.vectors import split_vectors

_USUAL_ROWS = 64  # Calls of up to so many samples share their programs.


def can_run_on_host(cache: Cache, model: FlatModel, arguments: Any) -> bool:
    """Whether no transformation is under way, and this process can read and place all it needs."""
    if is_tracing() or jax.config.values["jax_disable_jit"] or not model.skeleton.keeps_programs:
        return False
    arrays = [x for x in jax.tree.leaves((cache, model)) if isinstance(x, jax.Array)]
    is_readable = all(getattr(x, "is_fully_addressable", True) for x in jax.tree.leaves(arguments))
    has_one_home = all(len(x.sharding.device_set) == 1 for x in arrays)
    return is_readable and (cache.placement.mesh is not None or has_one_home)


def make_handle(
    cache: Cache,
    prompts: Any,
    requests: Requests,
    vectors: Vectors | None,
    order: str,
    **options: Any,
) -> Handle:
    """That of the requests for the padded `prompts[R, T]`."""
    lengths, own = requests.length.tolist(), split_vectors(vectors, *prompts.shape)
    rows = [row[:length] for row, length in zip(np.asarray(prompts), lengths, strict=True)]
    form = Form.of(requests.inputs, vectors)  # The model sees the same step as under `jit`.
    handle = Handle(rows, requests, vectors=own, form=form, **options)
    handle.sort(order, cache.config.block_size)
    return handle


def run_handle(
    model: FlatModel,
    cache: Cache,
    handle: Handle,
    result: Callable[[], Any],
    token_budget: int | None,
    drafter: Any = None,
) -> tuple[Cache, Any, Any]:
    """Runs it on a copy of the cache, so that an interrupt loses nothing.

    Returns that copy, `result()` on the device, and the drafter as it then is.
    """
    cache = jax.tree.map(lambda x: x if isinstance(x, jax.Array) else jax.device_put(x), cache)
    replicas = Replicas(cache.placement)
    compiler = Compiler(replicas, (cache, model))
    runner = Runner(DeviceQueue(model, replicas, compiler, token_budget, drafter))
    rows = min(cache.config.max_seqs, max(power_of_four(len(handle.samples)), _USUAL_ROWS))
    runner.use_cache(copy_arrays(cache), rows)
    runner.device.forks = True  # Each call has a new runner, and all are to share their programs.
    runner.add(handle)
    while not handle.is_over:
        runner.turn()
    if handle.error is not None:
        raise handle.error
    runner.settle()
    if not handle.usage.steps and has_extras(model, cache, handle.form):
        handle.extras = outputs_of(model, cache, handle.form).extras
    return runner.device.cache, jax.device_put(result(), compiler.home), runner.device.drafter


def gather_samples(handle: Handle, width: int) -> Samples:
    """What a handle has generated, as NumPy arrays `[R, n, ...]`."""
    samples, k = handle.samples, handle.settings.stages.top_logprobs
    shape = len(handle.siblings), len(handle.siblings[0])

    def per_token(name: str, padding: int, dtype: Any, *more: int) -> Any:
        column = np.full((len(samples), width, *more), padding, dtype)
        for row, sample in zip(column, samples, strict=True):
            if values := getattr(sample, name):
                row[: len(values)] = values
        return column.reshape(*shape, width, *more)

    def per_sample(*values: Any) -> Any:
        if is_key(values[0]):
            bits = per_sample(*map(jax.random.key_data, values))
            return jax.random.wrap_key_data(bits, impl=jax.random.key_impl(values[0]))
        return np.stack(values).reshape(*shape, *np.shape(values[0]))

    numbers = [
        (len(s.tokens), s.finish, s.cached, s.computed, s.drafted, s.accepted) for s in samples
    ]
    columns: Any = np.array(numbers, np.int32).T.reshape(-1, *shape)
    lengths, finish, cached, computed, drafted, accepted = columns
    return Samples(
        tokens=per_token("tokens", NONE, np.int32),
        logprobs=per_token("logprobs", 0, np.float32),
        lengths=lengths,
        finish=finish,
        cached=cached,
        computed=computed,
        drafted=drafted,
        accepted=accepted,
        top_tokens=per_token("top_tokens", NONE, np.int32, k) if k else None,
        top_logprobs=per_token("top_logprobs", 0, np.float32, k) if k else None,
        processor_state=jax.tree.map(per_sample, *(s.processor_state for s in samples)),
        extras=jax.tree.map(
            lambda x: x.reshape(*shape, *x.shape[1:]), gather_extras(handle, width)
        ),
    )


def gather_extras(handle: Handle, width: int, starts: Any = 0) -> Any:
    """A pytree of `[samples, width, ...]`, with each sample's extras from its start on."""

    def place(like: Any, *own: np.ndarray) -> np.ndarray:
        column = np.zeros((len(own), width, *like.shape), like.dtype)
        for row, start, values in zip(column, np.broadcast_to(starts, len(own)), own, strict=True):
            row[start:][: len(values)] = values
        return column

    if handle.extras is None:
        return None
    return jax.tree.map(place, handle.extras, *map(handle.extras_of, handle.samples))
