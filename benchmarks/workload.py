"""A compiled call of `generate`, and the model and prompts that the benchmarks give it."""

import functools
import time
from typing import Any

import jax
import numpy as np

import jaxkv
from benchmarks.harness import MODEL, once
from jaxkv.models import Decoder

_random = np.random.default_rng(0)
_invalidate = jax.jit(jaxkv.invalidate, donate_argnums=0)


def random_tokens(*shape: int) -> np.ndarray:
    return _random.integers(100, 30_000, shape, np.int32)


@functools.cache
def smollm2(dtype: str = "float32", quantize: Any = None) -> Decoder:
    return jaxkv.models.load(MODEL, dtype, quantize=quantize, progress=False)


class Workload:
    """One compiled, donated call of `generate`."""

    def __init__(
        self, model: Decoder, prompts: np.ndarray, new: int, blocks: int, slots: int, **options: Any
    ) -> None:
        def call(model: Decoder, cache: jaxkv.Cache, prompts: Any, limits: Any) -> Any:
            lengths = np.full(len(prompts), prompts.shape[1])
            return jaxkv.generate(
                model, cache, prompts, lengths, new, token_limits=limits, **options
            )

        self.model, self.prompts, self.new = model, prompts, new
        self.cache = jaxkv.init(model.cache_config(blocks, slots, prompts.shape[1] + new))
        start, limits = time.perf_counter(), np.full(len(prompts), new)
        lowered = jax.jit(call, donate_argnums=1).lower(model, self.cache, prompts, limits)
        self.call = lowered.compile()
        self.compile_time = time.perf_counter() - start
        self.time(new=min(new, 2))

    def time(self, new: int | None = None, cold: bool = False) -> float:
        limits = np.full(len(self.prompts), new or self.new)
        self.cache = jax.block_until_ready(_invalidate(self.cache) if cold else self.cache)

        def run() -> Any:
            self.cache, self.out = self.call(self.model, self.cache, self.prompts, limits)
            return self.cache, self.out

        elapsed = once(run)
        assert (np.asarray(self.out.lengths) == limits[:, None]).all()
        return elapsed

    def best(self, repeats: int, **options: Any) -> float:
        return min(self.time(**options) for _ in range(repeats))

    def costs(self) -> str:
        memory = self.call.memory_analysis()
        peak = memory.argument_size_in_bytes + memory.temp_size_in_bytes
        return f"{self.compile_time:.0f} s, {peak / 2**20:,.0f} MiB"
