"""Running each call's processor and constraint in programs of their own, before the draw.

They are given neither the cache nor the queue. So one that fails loses nothing but its call, any
number of them share a batch, and a new one compiles only itself.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv._xla.loops import iota
from jaxkv._xla.masked import NONE
from jaxkv.engine.compiler import Compiler
from jaxkv.engine.device_queue import structure
from jaxkv.engine.handle import Handle, HostSample
from jaxkv.placement import replicated
from jaxkv.sampling.penalties import Bans, ban
from jaxkv.sampling.processors import Processor, Sample
from jaxkv.scheduler.queue import Sizes
from jaxkv.scheduler.shapes import power_of_four

_KEPT_PROCESSORS = 8  # A compiled kernel takes some of the 65,530 mappings that Linux allows.


def shape_logits(
    logits: jax.Array,
    ready: Mapping[Handle, Mapping[int, HostSample]],
    processors: Mapping[Handle, "CallProcessor"],
    fail: Callable[[Handle, Exception], None],
) -> jax.Array:
    """A copy of the logits, whose `ready` rows have been through processor and constraint."""
    shaped, masks = jnp.copy(logits), dict[int, Any]()
    for handle, samples in ready.items():
        try:
            if handle.constraint is not None:
                masks |= {row: handle.constraint.allowed(own) for row, own in samples.items()}
            if handle.processor is None:
                continue
            result = processors[handle].apply(logits, [*samples], [*samples.values()])
        except Exception as error:
            fail(handle, error)
        else:
            shaped = _put_logits(shaped, *result)
    if not (masks := {row: mask for row, mask in masks.items() if mask is not None}):
        return shaped
    vocab = logits.shape[-1]
    allowed = np.full((logits.size // vocab, -(-vocab // 32)), 2**32 - 1, np.uint32)
    for row, mask in masks.items():
        allowed[row] = mask[: allowed.shape[1]]
    return _mask_logits(shaped, allowed)


class CallProcessor:
    """The processor of one handle. Each sample's state stays on the device while it runs."""

    def __init__(self, handle: Handle, compiler: Compiler, sizes: Sizes, replicas: int) -> None:
        assert handle.processor is not None
        self._processor, self._bans = handle.processor, handle.settings.bans
        self._compiler = compiler
        self._rows = min(power_of_four(len(handle.samples)), sizes.rows * replicas)
        self._longest = sizes.config.max_seq_len
        self._programs = _programs_for(structure(self._processor), self._rows, compiler.home)
        self._states: dict[HostSample, Any] = {}

    def apply(
        self, logits: jax.Array, rows: Sequence[int], samples: Sequence[HostSample]
    ) -> tuple[np.ndarray, jax.Array]:
        """The `rows` of the samples, padded, and what the processor makes of their logits."""
        padded = self._pad(samples)
        # The system gives no memory to zeros that are never touched.
        tokens: Any = np.zeros((self._rows, self._longest), np.int32)
        for row, sample in zip(tokens, padded, strict=True):
            row[: len(sample.tokens)] = sample.tokens
        numbers = np.array([(s.request, s.index, len(s.tokens)) for s in padded], np.int32).T
        request, index, length = numbers
        seen = Sample(request, index, tokens, length, self._states_of(samples))
        bans, places = Bans(*(x[request] for x in self._bans)), np.array(self._pad(rows), np.int32)
        return places, self._run(_apply, logits, places, bans, seen)

    def update(self, samples: Sequence[HostSample]) -> None:
        """Shows it the newest token of each sample."""
        if self._processor.update is not None and samples:
            tokens = np.array([sample.tokens[-1] for sample in self._pad(samples)], np.int32)
            states = self._run(_update, self._states_of(samples), tokens)
            self._states.update(zip(samples, states, strict=False))

    def finish(self, sample: HostSample) -> None:
        sample.processor_state = jax.device_get(self._states_of([sample])[0])
        self._states.pop(sample, None)

    def _states_of(self, samples: Sequence[HostSample]) -> list[Any]:
        new = [sample for sample in samples if sample not in self._states]
        if new and self._processor.init is not None:
            requests = np.array([sample.request for sample in self._pad(new)], np.int32)
            self._states.update(zip(new, self._run(_init, requests), strict=False))
        return self._pad([self._states.get(sample) for sample in samples])

    def _pad(self, items: Sequence[Any]) -> list[Any]:
        """With copies of the first, so that a callback never sees another call's logits."""
        return [*items, *[items[0]] * (self._rows - len(items))]

    def _run(self, program: Callable[..., Any], *arguments: Any) -> Any:
        is_new = program not in self._programs
        if is_new:  # JAX keeps a program for as long as the function that was jitted lives.
            self._programs[program] = jax.jit(
                functools.partial(program), out_shardings=self._compiler.home
            )
        with self._compiler.waiting() if is_new else contextlib.nullcontext():
            # A failure must show here, before its result goes into a program that has the cache.
            return jax.block_until_ready(self._programs[program](self._processor, *arguments))


@functools.lru_cache(maxsize=_KEPT_PROCESSORS)
def _programs_for(*_: Any) -> dict[Any, Any]:
    return {}


def _init(processor: Any, requests: jax.Array) -> list[Any]:
    return _unstack(jax.vmap(processor.init)(requests), len(requests))


def _update(processor: Any, states: list[Any], tokens: jax.Array) -> list[Any]:
    return _unstack(jax.vmap(processor.update)(_stack(states), tokens), len(tokens))


def _apply(
    processor: Processor, logits: jax.Array, rows: jax.Array, bans: Bans, seen: Sample
) -> jax.Array:
    own = replicated(logits).reshape(-1, logits.shape[-1])[rows]
    tokens = jnp.where(iota(seen.tokens.shape[1])[None] < seen.length[:, None], seen.tokens, NONE)
    seen = seen._replace(tokens=tokens, state=_stack(seen.state))
    return jax.vmap(processor.apply)(ban(own, bans, seen.length), seen)


def _put_logits(logits: jax.Array, rows: np.ndarray, values: jax.Array) -> jax.Array:
    """`logits`, which is consumed, with these rows replaced. They count through all replicas."""
    return _in_place(_put, logits)(logits, rows, values)


def _put(logits: jax.Array, rows: jax.Array, values: jax.Array) -> jax.Array:
    flat = replicated(logits).reshape(-1, logits.shape[-1])
    return flat.at[rows].set(values).reshape(logits.shape)


def _mask_logits(logits: jax.Array, allowed: np.ndarray) -> jax.Array:
    """`logits`, which is consumed, with -inf where a bit of `allowed[rows, words]` is not set."""
    return _in_place(_mask, logits)(logits, allowed)


def _mask(logits: jax.Array, allowed: jax.Array) -> jax.Array:
    bits = allowed[..., None] >> jnp.arange(32, dtype=jnp.uint32)[None, None] & 1
    is_allowed = bits.reshape(len(bits), -1)[:, : logits.shape[-1]] > 0
    return jnp.where(is_allowed.reshape(logits.shape), replicated(logits), -jnp.inf)


def _in_place(function: Callable[..., jax.Array], logits: jax.Array) -> Any:
    return _jit_in_place(function, logits.sharding if logits.committed else None)


@functools.lru_cache(maxsize=16)
def _jit_in_place(function: Callable[..., jax.Array], sharding: Any) -> Any:
    return jax.jit(function, donate_argnums=0, out_shardings=sharding)


def _stack(states: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *states)


def _unstack(states: Any, count: int) -> list[Any]:
    return [jax.tree.map(lambda x, row=row: x[row], states) for row in range(count)]
