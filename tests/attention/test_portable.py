"""The portable attention under every platform's layout and tiles, in every dtype."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxkv import CacheConfig, ChunkedAttention, FullAttention, LatentAttention, SlidingWindow
from jaxkv.attention.plan.schedule import ChunkSchedule
from jaxkv.attention.plan.tiling import Tiling
from tests.attention.oracle import Bare

LONG = CacheConfig([FullAttention(2, 8), SlidingWindow(2, 8, 150)], 1600, 3, 1300, block_size=5)
SHORT = CacheConfig([FullAttention(2, 8), SlidingWindow(2, 8, 3)], 60, 3, 40, block_size=4)


@pytest.mark.parametrize("platform", ["cpu", "gpu", "tpu"])
def test_long_rows_span_tiles_chunks_and_passes(platform):
    bare = Bare(LONG, platform)
    bare.poison()
    for counts in [299, 0, 1], [290, 2, 8], [1, 1, 298], [300, 0, 0], [270, 29, 1]:
        bare.feed(counts, (300,))


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_chunks_that_are_longer_and_shorter_than_a_tile_in_one_traced_layer(platform):
    layers = [ChunkedAttention(2, 8, 203), SlidingWindow(2, 8, 9), ChunkedAttention(2, 8, 1)]
    bare = Bare(dataclasses.replace(LONG, layers=layers, num_blocks=2400), platform)
    bare.poison()
    for counts in [202, 0, 1], [1, 290, 8], [1, 1, 298], [299, 1, 0]:
        bare.feed(counts, (300,))


def test_padded_rows_of_several_tiles():
    bare = Bare(LONG, "cpu", group=3)
    for counts in [131, 0, 66], [1, 67, 131]:
        bare.feed(counts, (3, 131), soft_cap=2.0)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_a_nan_reaches_exactly_the_queries_that_see_it(platform):
    def spoil(q, k, v):
        q[0, 1, 0, 0], v[0, 4, 1, 2], k[1, 5, 0, 7], k[2, 0, 1] = np.nan, np.inf, -np.inf, np.nan
        return q, k, v

    bare = Bare(SHORT, platform)
    bare.poison()
    bare.feed([7, 6, 0], (3, 7), spoil)
    bare.feed([7, 0, 5], (3, 7))
    bare.feed([0, 0, 0], (3, 7))


def test_the_largest_values_do_not_overflow():
    def huge(q, k, v):
        return q * 0, k, np.full_like(v, 3e38)

    Bare(SHORT, "cpu").feed([7, 7, 7], (3, 7), huge, atol=3e33)


@pytest.mark.parametrize(
    ("dtype", "platform", "atol"),
    [
        (jnp.float16, "cpu", 4e-3),
        (jnp.bfloat16, "cpu", 3e-2),
        (jnp.int8, "cpu", 3e-2),
        (jnp.float8_e4m3fn, "cpu", 0.2),
        (jnp.bfloat16, "gpu", 4e-2),
        (jnp.int8, "tpu", 4e-2),
    ],
)
def test_narrow_pools(dtype, platform, atol):
    def narrow_on_accelerators(q, k, v):
        return q if platform == "cpu" else q.astype(jnp.bfloat16), k, v

    layers = [*SHORT.layers, ChunkedAttention(2, 8, 6)]
    bare = Bare(dataclasses.replace(SHORT, layers=layers, num_blocks=90, dtype=dtype), platform)
    bare.poison()
    for counts in [7, 2, 0], [7, 1, 6]:
        bare.feed(counts, (3, 7), narrow_on_accelerators, atol)


@pytest.mark.parametrize(("dtype", "atol"), [(jnp.float32, 2e-5), (jnp.int8, 4e-2)])
def test_layers_of_different_shapes_share_the_pool(dtype, atol):
    layers = [FullAttention(1, 16), SlidingWindow(3, 4, 2)]
    bare = Bare(dataclasses.replace(SHORT, layers=layers, dtype=dtype), "cpu")
    bare.poison()
    for counts in [7, 2, 0], [7, 1, 6]:
        bare.feed(counts, (3, 7), atol=atol)


def test_tokens_that_share_a_row_of_a_tpus_lanes():
    bare = Bare(dataclasses.replace(SHORT, layers=[LatentAttention(24, 8)]), "tpu")
    assert bare.pages.values.shape[1:] == (1, 128)
    bare.poison()
    for counts in [7, 2, 0], [7, 1, 6]:
        bare.feed(counts, (3, 7))


def test_a_window_reads_no_block_outside_it():
    bare = Bare(LONG, "cpu")
    bare.lengths[:] = 1000, 0, 152
    batch = jax.device_put(bare.batch([1, 0, 1], (3, 1)))
    schedule = ChunkSchedule.of(LONG, Tiling(1, 12), batch, batch.counts).for_spec(1)
    passes = [schedule.chunks(batch, jnp.int32(first), 4) for first in range(0, schedule.total, 4)]
    read = {
        (int(seq), int(block))
        for chunks in passes
        for seq, blocks in zip(chunks.seqs, chunks.logical_blocks, strict=True)
        for block in blocks
    }
    assert read == {(0, b) for b in range(170, 201)} | {(2, b) for b in range(31)}
    assert len(passes) == 2
