"""The cost of managing blocks, against vLLM's KVCacheManager and against the size of the pool.

Every pool starts full of cached blocks, so that each new block is an eviction. Tokens are random
and rows are out of step, as they are in use.
"""

import functools
import itertools
import statistics
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

import jaxkv
from benchmarks.harness import once, ratio, run_peer, seconds, table

SMALL, LARGE = 16_384, 1_048_576
PROMPT, STEPS = 2048, 64
_random = np.random.default_rng(0)
_donating = functools.partial(jax.jit, donate_argnums=0)


def random_tokens(*shape: int) -> jax.Array:
    return jax.block_until_ready(jnp.asarray(_random.integers(32000, size=shape, dtype=np.int32)))


@_donating
def start(cache: jaxkv.Cache, prompts: jax.Array, lengths: jax.Array) -> jaxkv.Cache:
    seqs = jnp.arange(len(prompts))
    cache, admitted = jaxkv.admit(cache, seqs, prompts, lengths)
    twice = jnp.concatenate([prompts, prompts], axis=1)
    rest = jax.vmap(lambda row, at: jax.lax.dynamic_slice(row, (at,), prompts.shape[1:]))
    cache, step = jaxkv.allocate(
        cache, seqs, rest(twice, admitted.cached), lengths - admitted.cached
    )
    return jaxkv.commit(cache, step)


@_donating
def serve(cache: jaxkv.Cache, prompts: jax.Array) -> jaxkv.Cache:
    """Admits, allocates, commits and releases `prompts[steps, batch, T]`."""

    def one(cache: jaxkv.Cache, prompts: jax.Array) -> tuple[jaxkv.Cache, None]:
        cache = start(cache, prompts, jnp.full(len(prompts), prompts.shape[1]))
        return jaxkv.release(cache, jnp.arange(len(prompts))), None

    return jax.lax.scan(one, cache, prompts)[0]


@_donating
def decode(cache: jaxkv.Cache, tokens: jax.Array) -> jaxkv.Cache:
    """Allocates and commits `tokens[steps, batch, 1]`."""

    def one(cache: jaxkv.Cache, tokens: jax.Array) -> tuple[jaxkv.Cache, None]:
        seqs = jnp.arange(len(tokens))
        return jaxkv.commit(*jaxkv.allocate(cache, seqs, tokens, jnp.ones_like(seqs))), None

    return jax.lax.scan(one, cache, tokens)[0]


class Bench:
    """A full pool, and timings on it in seconds a step."""

    def __init__(self, num_blocks: int) -> None:
        layers = [jaxkv.FullAttention(1, 1)]
        self.cache = jaxkv.init(jaxkv.CacheConfig(layers, num_blocks, 256, PROMPT))
        while jaxkv.stats(self.cache).blank_blocks:
            self.cache = serve(self.cache, random_tokens(STEPS, 1, PROMPT))

    def time(self, work: str, batch: int) -> float:
        run = {"decode": self._decode, "hit": self._hit, "miss": self._miss}[work]
        times = [run(batch) for _ in range(12)]
        assert jaxkv.stats(self.cache).refusals == 0
        return statistics.median(times[1:])

    def _decode(self, batch: int) -> float:
        self.cache = start(self.cache, random_tokens(batch, 32), 17 + np.arange(batch) % 16)
        time = self._per_step(decode, random_tokens(STEPS, batch, 1))
        self.cache = _donating(jaxkv.release)(self.cache, np.arange(batch))
        return time

    def _hit(self, batch: int) -> float:
        prompt = random_tokens(PROMPT)
        self.cache = serve(self.cache, jnp.tile(prompt, (STEPS, 1, 1)))
        return self._per_step(serve, jnp.tile(prompt, (max(STEPS // batch, 2), batch, 1)))

    def _miss(self, batch: int) -> float:
        length = min(PROMPT, SMALL * 16 // batch)  # What the small pool can hold at once.
        return self._per_step(serve, random_tokens(max(STEPS // batch, 2), batch, length))

    def _per_step(self, loop: Callable[..., jaxkv.Cache], tokens: jax.Array) -> float:
        def run() -> jaxkv.Cache:
            self.cache = loop(self.cache, tokens)
            return self.cache

        jax.block_until_ready((self.cache, tokens))
        return once(run) / len(tokens)


def micros(time: float | None) -> str:
    return "-" if time is None else f"{time * 1e6:,.1f}"


def against_vllm(bench: Bench) -> Iterator[tuple[object, ...]]:
    peer = run_peer("vllm_bookkeeping", num_blocks=SMALL, steps=STEPS) or {}
    for work, batch in ("decode", 256), ("decode", 32), ("hit", 1), ("miss", 1):
        ours, theirs = bench.time(work, batch), peer.get(f"{work} {batch}")
        yield work, batch, micros(ours), micros(theirs), ratio(theirs, ours)


def against_pool_size(small: Bench, large: Bench) -> Iterator[tuple[object, ...]]:
    for work, batch in itertools.product(("decode", "hit", "miss"), (1, 256)):
        quick, slow = small.time(work, batch), large.time(work, batch)
        yield work, batch, micros(quick), micros(slow), ratio(slow, quick)


def from_python(cache: jaxkv.Cache) -> Iterator[tuple[object, ...]]:
    """Each function alone at batch 32: its compile time, and one call, eager and donated."""
    seqs, ones, prompts = jnp.arange(32), jnp.ones(32, jnp.int32), random_tokens(32, 256)
    running = start(jax.tree.map(jnp.copy, cache), prompts, 200 * ones)
    opened, step = jaxkv.allocate(running, seqs, prompts[:, :1], ones)
    calls = [
        (jaxkv.admit, cache, seqs, prompts, 200 * ones),
        (jaxkv.allocate, running, seqs, prompts[:, :1], ones),
        (jaxkv.commit, opened, step),
        (jaxkv.fork, running, seqs, seqs + 32),
        (jaxkv.rollback, running, seqs, 190 * ones),
        (jaxkv.release, running, seqs),
    ]
    jax.clear_caches()
    for function, before, *arguments in calls:
        donated = _donating(function)
        copies = [jax.tree.map(jnp.copy, before) for _ in range(12)]
        first, *rest = (once(functools.partial(donated, copy, *arguments)) for copy in copies)
        eager = seconds(functools.partial(function, before, *arguments))
        yield function.__name__, f"{first:.2f}", micros(statistics.median(rest)), micros(eager)


def vllm() -> None:
    header = ("Work", "Batch", "jaxkv, µs", "vLLM, µs", "Faster")
    table("Bookkeeping in a compiled loop", header, list(against_vllm(Bench(SMALL))))


def pool_size() -> None:
    header = ("Work", "Batch", f"{SMALL:,} blocks, µs", f"{LARGE:,} blocks, µs", "Slower")
    table("Bookkeeping on a larger pool", header, against_pool_size(Bench(SMALL), Bench(LARGE)))


def calls() -> None:
    header = ("Function", "Compile, s", "Jitted and donated, µs", "Eager, µs")
    table(f"One call from Python, {SMALL:,} blocks", header, from_python(Bench(SMALL).cache))


PARTS = vllm, pool_size, calls
