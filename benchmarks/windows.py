"""What sliding windows save."""

from collections.abc import Iterator

import jax.numpy as jnp

import jaxkv
from benchmarks.harness import ratio, table
from benchmarks.sequences import filled, ms, next_step, race

LONGEST, WINDOW, CHUNK = 32_768, 1024, 512
LENGTHS = 2048, 8192, LONGEST


def memory_rows() -> Iterator[list[str]]:
    """One period of Gemma 3's layers, really filled. Each further period costs the same again."""
    full, window = jaxkv.FullAttention(1, 256), jaxkv.SlidingWindow(1, 256, WINDOW)
    all_full = None
    for name, layers in ("All full", [full] * 6), ("Five windows to one", [window] * 5 + [full]):
        sizes = {"max_seqs": 1, "max_seq_len": LONGEST, "dtype": jnp.bfloat16}
        peak = jaxkv.CacheConfig(layers, 1, **sizes).peak_blocks(LONGEST, CHUNK)
        config = jaxkv.CacheConfig(layers, peak, **sizes)
        held = int(jaxkv.stats(filled(config, [LONGEST], CHUNK)).used_blocks) * config.block_bytes
        all_full = all_full or held
        sizes_in_mib = (f"{size / 2**20:.1f} MiB" for size in (held, config.pool_bytes))
        yield [name, *sizes_in_mib, ratio(all_full, held)]


def decode_rows() -> Iterator[list[str]]:
    rows = 4
    for spec in jaxkv.SlidingWindow(4, 64, WINDOW), jaxkv.FullAttention(4, 64):
        config = jaxkv.CacheConfig([spec], rows * LONGEST // 16, rows, LONGEST)
        steps = {n: next_step(filled(config, [n - 1] * rows, CHUNK), heads=8) for n in LENGTHS}
        times = race(steps, repeats=31)
        growth = ratio(times[LONGEST], times[LENGTHS[0]])
        yield [type(spec).__name__, *map(ms, times.values()), growth]


def memory() -> None:
    table(
        f"K and V of {LONGEST:,} tokens in six layers of Gemma 3 1B's shape, bfloat16",
        ["Layers", "Held", f"Pool, for chunks of {CHUNK}", "Less than all full"],
        memory_rows(),
    )


def decode() -> None:
    table(
        f"One layer's decode, 4 rows, 8/4/64, window {WINDOW:,}",
        ["Layer", *(f"{length:,} tokens" for length in LENGTHS), "Growth"],
        decode_rows(),
    )


PARTS = memory, decode
