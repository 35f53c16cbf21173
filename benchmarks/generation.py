"""`generate` on SmolLM2-135M in float32, beside transformers and a dense cache."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from flax import nnx

import jaxkv
from benchmarks import dense_model
from benchmarks.harness import MODEL, once, ratio, run_peer, table
from jaxkv.models import Decoder, DecoderConfig

Rows = Iterator[tuple[object, ...]]
_random = np.random.default_rng(0)
_invalidate = jax.jit(jaxkv.invalidate, donate_argnums=0)


def random_tokens(*shape: int) -> np.ndarray:
    return _random.integers(100, 30_000, shape, np.int32)


@functools.cache
def smollm2() -> Decoder:
    return jaxkv.models.load(MODEL, progress=False)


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
        self.time(new=2)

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


def transformers(prompts: np.ndarray, new: int, repeats: int, *rows: int) -> dict[str, float]:
    arguments = {"prompts": prompts.tolist(), "new": new, "repeats": repeats, "rows": rows}
    return run_peer("transformers_generate", name=MODEL, **arguments) or {}


def row(work: str, ours: float, theirs: float | None, target: str, costs: str = "") -> tuple:
    peer = "-" if theirs is None else f"{theirs:.2f}"
    return work, f"{ours:.2f}", peer, ratio(theirs, ours), target, costs


def tabled(rows: Callable[[], Rows]) -> Callable[[], None]:
    header = ("Work", "jaxkv, s", "Peer, s", "Ratio", "Target", "Compile time, peak memory")
    return functools.wraps(rows)(lambda: table(f"Generation: {rows.__name__}", header, rows()))


@tabled
def decode() -> Rows:
    for batch, repeats, target in (1, 3, "1.5x"), (16, 2, "1.4x"):
        prompts = random_tokens(batch, 256)
        ours = Workload(smollm2(), prompts, 65, blocks=21 * batch, slots=batch)
        first, total = ours.best(repeats, new=1), ours.best(repeats)
        peer = transformers(prompts, 65, repeats)
        work = f"Decode 64 tokens at batch {batch}, prompt 256"
        yield row(work, total - first, peer.get("decode"), target, ours.costs())
        if batch == 1:
            cold = ours.best(repeats, new=1, cold=True)
            yield row("First token of that prompt, cold", cold, peer.get("first"), "")
            yield row("First token of that prompt, warm", first, peer.get("first"), "")


@tabled
def prefix() -> Rows:
    prompts = np.hstack([np.tile(random_tokens(1, 1024), (16, 1)), random_tokens(16, 32)])
    ours = Workload(smollm2(), prompts, 32, blocks=64 + 16 * 4, slots=16)
    cold, peer = ours.best(2, cold=True), transformers(prompts, 32, 1, 2, 4)
    work = "16 prompts that share 1,024 tokens, cold, against"
    yield row(f"{work} `generate`", cold, peer.get("total"), "4x", ours.costs())
    yield row(f"{work} `generate_batch`", cold, peer.get("batch"), "1.2x")


@tabled
def rollouts() -> Rows:
    model, prompts, n, new = smollm2(), random_tokens(8, 256), 8, 64
    sampling = {"n": n, "sampling": jaxkv.Sampling(), "key": jax.random.key(0)}
    ours = Workload(model, prompts, new, blocks=8 * 16 + 64 * 5, slots=64, **sampling)
    cold = ours.time(cold=True)
    assert ours.out.computed_tokens == 8 * 255 + 64 * new

    prefill = functools.partial(dense_model.prefill, model, prompts, n, new)
    jax.block_until_ready(dense_model.decode(model, prefill(once=True), 256, new))
    prefilled = jax.block_until_ready(prefill(once=True))
    dense_bytes = sum(x.nbytes for x in jax.tree.leaves(prefilled[0]))
    decoding = once(lambda: dense_model.decode(model, prefilled, 256, new))
    work = "8 prompts x 8 samples, against a dense cache"
    yield row(work, cold, once(lambda: prefill(once=False)) + decoding, "1.5x", ours.costs())
    copied = once(lambda: prefill(once=True)) + decoding
    yield row(f"{work} that copies one prefill", cold, copied, "")
    yield row(
        "Their KV memory, GiB", ours.cache.config.pool_bytes / 2**30, dense_bytes / 2**30, "2x"
    )


@tabled
def scaling() -> Rows:
    """On a model so small that any cost of the scheduler shows."""
    layers = [jaxkv.FullAttention(1, 16)]
    config = DecoderConfig(vocab_size=64, hidden_size=32, mlp_size=64, num_heads=2, layers=layers)
    model = Decoder(config, rngs=nnx.Rngs(0))
    cache = jaxkv.init(model.cache_config(64, 16, 64))

    def eager(prompts: np.ndarray) -> Callable[[], float]:
        lengths = np.full(len(prompts), 48)
        return lambda: once(lambda: jaxkv.generate(model, cache, prompts, lengths, 16))

    def traced(prompts: np.ndarray) -> Callable[[], float]:
        return functools.partial(Workload(model, prompts, 16, 64, 16).time, cold=True)

    for way, count in (traced, 1_000), (eager, 300):
        few, many = (way(random_tokens(times * count, 48) % 64) for times in (1, 10))
        few()
        # Ten short runs last as long as one long one, and so meet as much of a shared host's noise.
        runs = [(statistics.mean(few() for _ in range(10)), many()) for _ in range(3)]
        work = f"{count:,} requests on a tiny model, against {10 * count:,}, {way.__name__}"
        yield row(work, *map(statistics.median, zip(*runs, strict=True)), "at most 11x")


PARTS = decode, prefix, rollouts, scaling
