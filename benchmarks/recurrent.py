"""What checkpoints are worth on real traffic, and what a recurrent step costs as pools grow."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

import jaxkv
from benchmarks.harness import ratio, table, traces
from benchmarks.sequences import Work, race
from jaxkv.replay.engine import replay
from jaxkv.replay.trace import spooled
from jaxkv.request_files import read_requests

FULL = jaxkv.FullAttention(1, 16)
STATE = jaxkv.RecurrentState(jax.ShapeDtypeStruct((16, 16), jnp.float32))
HYBRID = [STATE, STATE, STATE, FULL]
POOLS, CHECKPOINTS = [1_000, 10_000, 50_000, 10**9], [16, 128, 1024, 8192, 10**9]
ROWS, STEPS = 16, 64


def hit_rows(path: str) -> Iterator[list[str]]:
    def size(count: int) -> str:
        return "unbounded" if count == 10**9 else f"{count:,}"

    with spooled(read_requests(path, is_trace=True)) as trace:
        full, hybrid = (
            np.reshape([outcome.hit_tokens // 512 * 16 for outcome in outcomes], (-1, len(POOLS)))
            for outcomes in (
                replay(trace, [FULL], POOLS),
                replay(trace, HYBRID, POOLS, CHECKPOINTS),
            )
        )
    yield ["Full layers alone", *(f"{hits:,}" for hits in full[0])]
    for count, row in zip(CHECKPOINTS, hybrid, strict=True):
        cells = (f"{hits:,} ({hits / most:.0%})" for hits, most in zip(row, full[0], strict=True))
        yield [f"Checkpoints: {size(count)}", *cells]


def hits() -> None:
    for name, path in traces():
        header = ["Layers", *(f"{size:,} blocks" for size in POOLS[:-1]), "Unbounded"]
        table(f"Hit tokens, at 16 for each id, on the {name} trace", header, hit_rows(path))


def cell(state: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    state = 0.9 * state + jnp.outer(x, x)
    return state, x @ state


@functools.partial(jax.jit, donate_argnums=0)
def serve(cache: jaxkv.Cache, tokens: jax.Array) -> tuple[jaxkv.Cache, jax.Array]:
    """The whole life of `ROWS` sequences, which decode `tokens[STEPS, ROWS, 1]`."""
    seqs, ones = np.arange(ROWS), np.ones(ROWS, np.int32)

    def decode(cache: jaxkv.Cache, tokens: jax.Array) -> tuple[jaxkv.Cache, jax.Array]:
        cache, step = jaxkv.allocate(cache, seqs, tokens, ones)
        x = jnp.sin(tokens[..., None] * jnp.arange(16.0))
        for layer in range(3):
            cache, x = jaxkv.recur(cache, step, layer, cell, jnp.tanh(x))
        cache, y = jaxkv.attend(cache, step, 3, *[x[..., None, :]] * 3)
        return jaxkv.commit(cache, step), y

    cache, y = jax.lax.scan(decode, jaxkv.admit(cache, seqs, tokens[0], ones)[0], tokens)
    return jaxkv.release(cache, seqs), y


def serving(blocks: int, checkpoints: int) -> Work:
    cache = jaxkv.init(jaxkv.CacheConfig(HYBRID, blocks, ROWS, STEPS, num_checkpoints=checkpoints))
    random = np.random.default_rng(0)

    def work() -> jax.Array:
        nonlocal cache
        cache, y = serve(cache, random.integers(32_000, size=(STEPS, ROWS, 1), dtype=np.int32))
        return y

    return work


def pool_size() -> None:
    sizes = (1024, 32), (262_144, 131_072)
    times = race({size: serving(*size) for size in sizes}, repeats=21)
    rows = [
        [f"{size[0]:,}", f"{size[1]:,}", f"{time / STEPS * 1e6:.0f}", ratio(time, times[sizes[0]])]
        for size, time in times.items()
    ]
    header = ["Blocks", "Checkpoints", "A step, µs", "Slower"]
    table(f"Decoding {ROWS} rows through three recurrent layers and a full one", header, rows)


PARTS = hits, pool_size
