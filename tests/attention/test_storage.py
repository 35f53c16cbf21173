"""Encoding, sizes, and moving whole blocks."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkv
from jaxkv import CacheConfig, FullAttention, LatentAttention, SlidingWindow
from jaxkv.attention import block_shape, copy_blocks, export_blocks, import_blocks
from jaxkv.attention.storage.codec import decode, encode
from tests.attention.oracle import DTYPES, pages_for

ALIKE = CacheConfig([FullAttention(2, 128)] * 2, 5, 1, 8, block_size=3)
MIXED = dataclasses.replace(ALIKE, layers=[FullAttention(1, 16), SlidingWindow(3, 4, 2)] * 2)
LATENT = dataclasses.replace(ALIKE, layers=[FullAttention(2, 4), LatentAttention(12, 2)] * 2)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("config", [ALIKE, MIXED, LATENT])
@pytest.mark.parametrize("platform", ["cpu", "gpu", "tpu"])
def test_the_pool_is_as_large_as_its_config_says(platform, config, dtype):
    config = dataclasses.replace(config, dtype=dtype)
    arrays = jax.tree.leaves(jax.eval_shape(lambda: pages_for(platform, config)))
    assert sum(x.size * x.dtype.itemsize for x in arrays) == config.pool_bytes


@pytest.mark.parametrize("dtype", [jnp.int8, jnp.float8_e4m3fn])
def test_eight_bits_take_at_most_53_percent_of_bfloat16(dtype):
    narrow, wide = (dataclasses.replace(ALIKE, dtype=d).pool_bytes for d in (dtype, jnp.bfloat16))
    assert narrow <= 0.53 * wide


@pytest.mark.parametrize(
    ("dtype", "error"),
    [
        (jnp.bfloat16, 2**-8),
        (jnp.float16, 2**-11),
        (jnp.int8, 1 / 253),
        (jnp.float8_e4m3fn, 1 / 27),
    ],
)
def test_a_finite_value_stays_finite_and_close(dtype, error):
    sizes = np.float32([0, 1e-44, 1e-38, 1e-20, 1, 465, 7e4, 1e30, np.finfo(np.float32).max])
    heads = np.random.default_rng(0).uniform(-1, 1, (len(sizes), 2, 1, 16)).astype(np.float32)
    heads[..., :2] = -1, 1
    heads *= sizes[:, None, None, None]

    def round_trip(x):
        return jnp.stack([decode(part) for part in encode(x[:, 0], x[:, 1], dtype)], axis=1)

    back = np.asarray(jax.jit(round_trip)(heads))
    assert np.isfinite(back).all()
    in_range = slice(4, 6) if dtype == jnp.float16 else slice(3, None)
    assert (np.abs(back - heads).max((1, 2, 3)) <= error * sizes)[in_range].all()


def blocks_of(config, spec, count):
    """What `export_blocks` might give."""
    shape = count, *block_shape(config, spec)
    rng = np.random.default_rng(0)
    kv = (rng.standard_normal(shape) * 30).clip(-127, 127).astype(config.dtype)
    return kv, rng.random((*shape[:2], 2, *shape[3:5]), np.float32) if kv.itemsize == 1 else None


@pytest.mark.parametrize(
    ("platform", "config", "dtype"),
    [
        ("cpu", ALIKE, jnp.float8_e4m3fn),
        ("tpu", ALIKE, jnp.bfloat16),
        ("cpu", MIXED, jnp.int8),
        ("cpu", LATENT, jnp.int8),
        ("gpu", LATENT, jnp.bfloat16),
    ],
)
def test_blocks_move_bit_for_bit_with_their_scales(platform, config, dtype):
    config = dataclasses.replace(config, dtype=dtype)
    spec, given = config.layers[-1], blocks_of(config, config.layers[-1], 3)

    @jax.jit
    def move(pages, given):
        pages = import_blocks(pages, spec, jnp.array([2, -1, 0]), *given)
        pages = copy_blocks(pages, jnp.array([0, 2, 0, 2]), jnp.array([-1, 1, 3, -1]))
        return export_blocks(pages, spec, jnp.arange(5))

    want = jax.tree.map(lambda x: np.stack([x[2], x[0], x[0], x[2], np.zeros_like(x[0])]), given)
    chex.assert_trees_all_equal(move(pages_for(platform, config), given), want, strict=True)


def test_an_imported_nan_is_moved_to_k_where_a_mask_can_stop_it():
    kv, _ = blocks_of(ALIKE, ALIKE.layers[0], 1)
    kv[0, 1, 1, 2, 0, 5] = np.nan
    block = np.array([3], np.int32)
    pages = import_blocks(pages_for("cpu", ALIKE), ALIKE.layers[0], block, kv, None)
    back, _ = export_blocks(pages, ALIKE.layers[0], block)
    assert np.isfinite(back[:, :, 1]).all()
    assert np.isnan(back[0, 1, 0, 2, 0]).all()


def test_cold_warm_forked_and_rolled_back_runs_agree_in_int8():
    config = CacheConfig([FullAttention(2, 8)], 12, 3, 12, block_size=4, dtype=jnp.int8)
    tokens = np.arange(11)[None]
    qkv = np.random.default_rng(0).standard_normal((3, 1, 11, 2, 8), np.float32)
    qkv *= np.logspace(-1, 1, 11, dtype=np.float32)[:, None, None]  # Every token's scale differs.

    def run(cache, seq, start, end=11):
        cache, step = jaxkv.allocate(cache, [seq], np.roll(tokens, -start, 1), [end - start])
        cache, y = jaxkv.attend(cache, step, 0, *np.roll(qkv, -start, 2))
        return jaxkv.commit(cache, step), y[0, end - start - 1]

    cache, _ = jaxkv.admit(jaxkv.init(config), [0], tokens, [11])
    _, cold = run(cache, 0, 0)
    cache, _ = run(cache, 0, 0, 6)
    cache, _ = jaxkv.fork(cache, [0], [1])
    cache, forked = run(cache, 1, 6)
    cache, merged = run(cache, 0, 6)
    cache, admitted = jaxkv.admit(cache, [2], tokens, [11])
    cache, warm = run(cache, 2, 8)
    cache, _ = jaxkv.rollback(cache, [2], [7])
    _, rolled_back = run(cache, 2, 7)
    assert admitted.cached[0] == 8
    chex.assert_trees_all_close(cold, forked, merged, warm, rolled_back, atol=1e-6)
