"""Caches that hold long sequences, and the time of one layer's attention over them."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxkv
from benchmarks.harness import once

Work = Callable[[], Any]

CHUNK = 64  # Tokens that a row takes in turn, so that its blocks lie apart as they do in service.


def random_heads(shape: Sequence[int], dtype: Any = np.float32) -> jax.Array:
    """Normal values. Timing does not depend on which."""
    return jnp.asarray(np.random.default_rng(0).standard_normal(shape, np.float32), dtype)


def filled(
    config: jaxkv.CacheConfig, lengths: Sequence[int], chunk: int = CHUNK, prompts: Any = None
) -> jaxkv.Cache:
    """A cache whose slot b holds `lengths[b]` tokens, with K and V written in every layer.

    Rows with equal `prompts[b]` have the same tokens, and so share their blocks.
    """
    rows, spec = len(lengths), config.layers[0]
    seqs = np.arange(rows)
    tokens = np.repeat((seqs if prompts is None else prompts)[:, None], chunk, axis=1)

    def fill(cache: jaxkv.Cache, lengths: jax.Array, kv: jax.Array) -> jaxkv.Cache:
        def one_chunk(turn: jax.Array, cache: jaxkv.Cache) -> jaxkv.Cache:
            counts = jnp.clip(lengths - turn * chunk, 0, chunk)
            cache, step = jaxkv.allocate(cache, seqs, tokens, counts)
            for layer in range(len(config.layers)):
                cache = jaxkv.write(cache, step, layer, kv, -kv)
            return jaxkv.commit(cache, step)

        cache, _ = jaxkv.admit(cache, seqs, tokens, np.ones_like(seqs))
        return jax.lax.fori_loop(0, -(-lengths.max() // chunk), one_chunk, cache)

    kv = random_heads((rows, chunk, spec.num_kv_heads, spec.head_dim))
    cache = jax.jit(fill, donate_argnums=0)(jaxkv.init(config), jnp.asarray(lengths), kv)
    assert jaxkv.seq_lengths(cache)[:rows].tolist() == list(lengths), "the pool is too small"
    return cache


def attend(cache: jaxkv.Cache, step: jaxkv.Step, *qkv: jax.Array) -> tuple[jaxkv.Cache, jax.Array]:
    """Layer 0's write and attention."""
    return jaxkv.attend(cache, step, 0, *qkv)


attend_in_place = jax.jit(attend, donate_argnums=0)


def next_step(cache: jaxkv.Cache, heads: int, width: int = 1, dtype: Any = np.float32) -> Work:
    """Layer 0's write and attention for `width` more tokens in every slot. Takes the cache over."""
    rows, spec = cache.config.max_seqs, cache.config.layers[0]
    tokens = np.zeros((rows, width), np.int32)
    cache, step = jaxkv.allocate(cache, np.arange(rows), tokens, np.full(rows, width))
    jaxkv.raise_for_status(step.status)
    qkv = [
        random_heads((rows, width, count, spec.head_dim), dtype)
        for count in (heads, spec.num_kv_heads, spec.num_kv_heads)
    ]
    step = jax.tree.map(jnp.copy, step)

    def work() -> jax.Array:
        nonlocal cache
        cache, y = attend_in_place(cache, step, *qkv)
        return y

    return work


def race(contenders: dict[Any, Work], repeats: int = 9) -> dict[Any, float]:
    """Median seconds. Contenders take turns, so that a busy moment slows them all."""
    times: dict[Any, list[float]] = {name: [] for name in contenders}
    for _ in range(repeats + 1):
        for name, work in contenders.items():
            times[name].append(once(work))
    return {name: statistics.median(taken[1:]) for name, taken in times.items()}


def ms(seconds: float) -> str:
    """For a table."""
    return f"{seconds * 1e3:,.0f} ms" if seconds >= 0.1 else f"{seconds * 1e3:.3g} ms"
