"""Paged attention against dense attention, on the default device.

Paged times include writing the new K and V. The dense peers get a cache that is already written, in
the layout that suits each best.
"""

import functools
import time
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jaxkv
from benchmarks.harness import ratio, seconds, table
from benchmarks.sequences import Work, attend, filled, ms, next_step, race, random_heads
from jaxkv.attention.portable import backend as portable
from jaxkv.doctor.scene import narrow_dtype
from jaxkv.doctor.speed import dense_implementation
from jaxkv.placement import Placement

ON_CPU = jax.default_backend() == "cpu"
DTYPE: Any = jnp.float32 if ON_CPU else narrow_dtype(Placement.of())
IMPLEMENTATION = dense_implementation(Placement.of())


class Shape(NamedTuple):
    heads: int
    kv_heads: int
    dim: int

    def __str__(self) -> str:
        return "/".join(map(str, self))

    def config(self, rows: int, length: int) -> jaxkv.CacheConfig:
        layers = [jaxkv.FullAttention(self.kv_heads, self.dim)]
        return jaxkv.CacheConfig(layers, rows * length // 16, rows, length, dtype=DTYPE)


SMOLLM2, LLAMA3 = Shape(9, 3, 64), Shape(32, 8, 128)
DECODES = [  # Heads, rows and tokens.
    (SMOLLM2, 16, 288),
    (SMOLLM2, 32, 1024),
    (Shape(12, 12, 64), 5, 400),
    (Shape(16, 2, 128), 12, 704),
    (Shape(16, 4, 128), 24, 1536),
    (LLAMA3, 16, 2048),
]


@functools.partial(jax.jit, static_argnums=(0, 1))
def dense_einsum(keys: str, scores: str, q: Any, k: Any, v: Any, lengths: Any) -> jax.Array:
    """Decode attention with the axes of K and of the scores in the given orders."""
    s = jnp.einsum(f"bhgd,{keys}->{scores}", q, k, preferred_element_type=jnp.float32)
    axis = scores.index("k")
    visible = jax.lax.broadcasted_iota(jnp.int32, s.shape, axis) < lengths[:, None, None, None]
    weights = jax.nn.softmax(s * q.shape[-1] ** -0.5, axis, where=visible)
    return jnp.einsum(f"{scores},bhkd->bhgd", weights.astype(v.dtype), v)


@functools.partial(jax.jit, static_argnames="is_causal")
def dense_library(q: Any, k: Any, v: Any, **options: Any) -> jax.Array:
    return jax.nn.dot_product_attention(q, k, v, implementation=IMPLEMENTATION, **options)


@jax.jit
def read_once(k: jax.Array, v: jax.Array) -> jax.Array:
    return k.sum(dtype=jnp.float32) + v.sum(dtype=jnp.float32)


def dense_decodes(shape: Shape, lengths: np.ndarray, longest: int) -> dict[Any, Work]:
    rows, held = len(lengths), jnp.asarray(lengths, jnp.int32)
    q = random_heads((rows, 1, shape.heads, shape.dim), DTYPE)
    k = random_heads((rows, longest, shape.kv_heads, shape.dim), DTYPE)
    grouped, v = q.reshape(rows, shape.kv_heads, -1, shape.dim), -k
    peers: dict[Any, Work] = {
        "library": functools.partial(dense_library, q, k, v, key_value_seq_lengths=held),
        "read": functools.partial(read_once, k, v),
    }
    values = v.swapaxes(1, 2)
    for keys in "bhkd", "bhdk":
        laid_out = jnp.einsum(f"bkhd->{keys}", k)
        for scores in "bhgk", "bhkg":
            arguments = keys, scores, grouped, laid_out, values, held
            peers[keys, scores] = functools.partial(dense_einsum, *arguments)
    return peers


def decode_rows() -> Iterator[list[str]]:
    for shape, rows, longest in DECODES:
        cases = {"full": np.full(rows, longest)}
        if longest >= 1024:
            cases["a quarter"] = np.linspace(16, longest // 2 - 16, rows).astype(int)
        for label, lengths in cases.items():
            cache = filled(shape.config(rows, longest), lengths - 1)
            paged = next_step(cache, shape.heads, dtype=DTYPE)
            times = race({"paged": paged, **dense_decodes(shape, lengths, longest)}, repeats=21)
            paged_time, library, read = (times.pop(name) for name in ("paged", "library", "read"))
            yield [
                f"{rows} x {longest:,}, {shape}",
                label,
                ms(paged_time),
                ratio(library, paged_time),
                ratio(min(times.values()), paged_time),
                ratio(paged_time, read * lengths.mean() / longest),
            ]


def decode() -> None:
    header = ["Rows x tokens, heads", "Lengths", "Paged", f"Speed-up on `{IMPLEMENTATION}`"]
    header += ["On the best einsum", "Time over reading K and V once"]
    table(f"Decode attention against dot_product_attention, {DTYPE.dtype}", header, decode_rows())


def sharing_rows() -> Iterator[list[str]]:
    rows, length = 32, 2048
    for shape in SMOLLM2, LLAMA3:
        config = shape.config(rows, length + 16)

        def groups_of(size: int, shape: Shape = shape, config: Any = config) -> Work:
            cache = filled(config, [length] * rows, prompts=np.arange(rows) // size)
            return next_step(cache, shape.heads, dtype=DTYPE)

        works = {size: groups_of(size) for size in (1, 32, 16, 8, 4)}
        # The same program, compiled without the loops over shared prefixes.
        with mock.patch.object(portable, "choose_shared_tilings", return_value=[]):
            jax.clear_caches()
            works[0] = groups_of(1)
        times = race(works, repeats=21)
        alone, without = times.pop(1), times.pop(0)
        speed_ups = [ratio(alone, each) for each in times.values()]
        yield [str(shape), ms(alone), f"{alone / without - 1:+.1%}", *speed_ups]


def sharing() -> None:
    header = ["Heads", "Nothing shared", "Cost of being ready to share"]
    header += [f"Speed-up in groups of {size}" for size in (32, 16, 8, 4)]
    table("Decode attention for 32 rows whose 2,048 tokens are shared", header, sharing_rows())


def temporaries(function: Any, *arguments: Any, **options: Any) -> str:
    memory = function.lower(*arguments, **options).compile().memory_analysis()
    return f"{memory.temp_size_in_bytes / 2**20:,.0f} MiB"


def prefill_rows() -> Iterator[list[str]]:
    for shape, length in (SMOLLM2, 2048), (SMOLLM2, 4096), (LLAMA3, 2048):
        cache, _ = jaxkv.admit(jaxkv.init(shape.config(1, length)), [0], [[0]], [1])
        q, k = (random_heads((1, length, count, shape.dim), DTYPE) for count in shape[:2])
        shapes = jax.eval_shape(jaxkv.allocate, cache, [0], np.zeros((1, length), int), [length])
        paged = next_step(cache, shape.heads, length, DTYPE)
        dense = functools.partial(dense_library, q, k, -k, is_causal=True)
        times = race({"paged": paged, "dense": dense}, repeats=3)
        yield [
            f"{length:,}, {shape}",
            ms(times["paged"]),
            ratio(times["dense"], times["paged"]),
            temporaries(jax.jit(attend, donate_argnums=0), *shapes, q, k, k),
            temporaries(dense_library, q, k, k, is_causal=True),
        ]


def prefill() -> None:
    header = ["Tokens, heads", "Paged", f"Speed-up on `{IMPLEMENTATION}`"]
    table("Prefill attention", [*header, "Temporaries", "Dense temporaries"], prefill_rows())


def call_rows() -> Iterator[list[str]]:
    for rows, length in (1, 32), (1, 2000), (32, 32):
        work = next_step(filled(SMOLLM2.config(rows, 2048), [length] * rows), 9, dtype=DTYPE)
        jax.clear_caches()
        start = time.perf_counter()
        jax.block_until_ready(work())
        first = time.perf_counter() - start
        yield [f"{rows} x {length:,}", ms(seconds(work, repeats=201)), f"{first:.2f} s"]


def calls() -> None:
    header = ["Rows x tokens", "One call", "The first, which compiles"]
    table(f"One layer's decode from Python, {SMOLLM2}", header, call_rows())


PARTS = decode, sharing, prefill, calls
