"""`HostTier` in a loop of one's own."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkv
from jaxkv.blocks.latest_model import Identity
from jaxkv.cache.state import with_model
from tests.generation import toy
from tests.marks import exhaustive, slow
from tests.platforms import pretend_to_be_on

WIDTH, SALT = 24, jaxkv.make_salt("tenant")
FULL = jaxkv.CacheConfig([jaxkv.FullAttention(2, 4)] * 2, 8, 1, WIDTH, 4)
EVERY_KIND = [jaxkv.FullAttention(2, 4), toy.STATE, jaxkv.LatentAttention(4, 2), toy.WINDOW]


def prompt(first):
    return np.arange(first, first + WIDTH, dtype=np.int32)[None]


def noise(step, layer, shape):
    """It depends on the token and on its position."""
    x = jnp.float32(step.tokens * 31 + step.positions * 7 + layer)
    return jnp.sin(
        x.reshape(*x.shape, 1) * jnp.arange(1.0, int(np.prod(shape)) + 1)[None, None]
    ).reshape(*x.shape, *shape)


@jax.jit
def _serve(cache, tokens, length, salt, inputs):
    """Also gives the hit, and all that the sequence holds at the prompt's last boundary."""
    cache, (cached, _) = jaxkv.admit(cache, [0], tokens, length, salt=salt, inputs=inputs)
    counts, rest = (length - 1) // 4 * 4 - cached, jnp.roll(tokens, -cached[0], 1)
    cache, step = jaxkv.allocate(cache, [0], rest, counts, inputs=inputs)
    for layer, spec in enumerate(cache.config.layers):
        if spec == toy.STATE:
            cache, _ = jaxkv.recur(cache, step, layer, toy.cell, noise(step, layer, (toy.DIM,)))
        else:
            k = noise(step, layer, (spec.page_shape.heads, spec.query_dim))
            cache = jaxkv.write(cache, step, layer, k, -k if spec.takes_values else None)
    cache = jaxkv.commit(cache, step)
    _, nothing = jaxkv.allocate(cache, [0], tokens, [0])
    held = [
        jaxkv.read_state(cache, nothing, n) if spec == toy.STATE else jaxkv.read(cache, [0], n)
        for n, spec in enumerate(cache.config.layers)
    ]
    return jaxkv.release(cache, [0]), cached[0], held


def serve(tier, cache, first, length=21, salt=SALT, inputs=None):
    cache = tier.fetch(cache, prompt(first), [length], salt, inputs=inputs)
    cache, hit, held = _serve(cache, prompt(first), np.array([length], np.int32), salt, inputs)
    tier.spill(cache)
    return cache, int(hit), [np.asarray(x).tobytes() for x in jax.tree.leaves(held)]


def spilled(config=FULL, room=100, **options):
    """A tier that has prompt 0, and a cache that has evicted it."""
    tier = jaxkv.HostTier(config, room * config.block_bytes)
    cache = serve(tier, jaxkv.init(config), 0, **options)[0]
    return tier, jaxkv.evict(cache, config.num_blocks)


@pytest.mark.parametrize(
    ("dtype", "layers", "where"),
    [
        slow("int8", EVERY_KIND, "mesh"),
        ("float32", FULL.layers, None),
        slow("bfloat16", EVERY_KIND, "gpu"),
        slow("float32", [toy.STATE], None),
        exhaustive("float8_e4m3fn", [toy.CHUNKED, toy.WINDOW], None),
        exhaustive("float16", EVERY_KIND, None),
        exhaustive("bfloat16", [jaxkv.FullAttention(3, 64)] * 2, "tpu"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_small_pool_hits_as_a_large_one_would_bit_for_bit(dtype, layers, where, monkeypatch):
    mesh = jax.make_mesh((4,), ("model",), devices=jax.devices("cpu")) if where == "mesh" else None
    if where and not mesh:
        pretend_to_be_on(where, monkeypatch)
    config = dataclasses.replace(FULL, layers=layers, dtype=dtype, num_checkpoints=2)
    config = dataclasses.replace(config, num_blocks=max(config.peak_blocks(WIDTH, WIDTH), 8))
    tier, cache, seen = (
        jaxkv.HostTier(config, 20 * config.pool_bytes),
        jaxkv.init(config, mesh=mesh),
        {},
    )
    for first in np.random.default_rng(0).integers(6, size=24).tolist():
        cache, hit, held = serve(tier, cache, first)
        assert (hit, held) == (20 * (first in seen), seen.setdefault(first, held))
        jaxkv.check(cache)
    stats = jaxkv.stats(cache)
    assert 0 < stats.fetched_tokens <= stats.hit_tokens and stats.host_blocks > config.num_blocks


def test_another_salt_model_or_cache_finds_nothing():
    tier, cache = spilled()
    renamed = with_model(cache, Identity(np.arange(4, dtype=np.uint32)))
    assert serve(tier, cache, 0, salt=SALT + 1)[1] == serve(tier, renamed, 0)[1] == 0
    assert serve(tier, cache, 0)[1] == 20
    assert serve(tier, jaxkv.init(FULL), 0)[1] == 0


def test_only_equal_inputs_find_it():
    tier, cache = spilled(inputs=np.array([1.0], np.float32))
    hits = [serve(tier, cache, 0, inputs=np.array([x], np.float32))[1] for x in (2, 1)]
    assert hits == [0, 20]


def test_invalidate_reaches_it_through_a_file(tmp_path):
    tier, cache = spilled()
    jaxkv.save(tmp_path / "cache", jaxkv.invalidate(cache))
    assert serve(tier, jaxkv.restore(tmp_path / "cache"), 0)[1] == 0
    assert repr(tier) == "HostTier(5 of 100 blocks)"


def test_it_compares_tokens_and_not_only_digests():
    tier, cache = spilled()
    state = tier._offloader.state
    tier._offloader.state = state.replace(tokens=jnp.where(state.tokens == 9, 0, state.tokens))
    assert serve(tier, cache, 0)[1] == 8


def test_a_full_tier_gives_up_its_oldest_and_keeps_to_its_bytes():
    tier, cache = spilled(room=20.5)
    assert tier.nbytes == 20 * FULL.block_bytes
    for first in range(1, 12):
        cache = serve(tier, cache, first)[0]
    assert repr(tier) == "HostTier(20 of 20 blocks)"
    found = [
        jaxkv.lookup(tier.fetch(cache, prompt(n), [21], SALT), prompt(n), [21], salt=SALT)
        for n in (0, 9)
    ]
    assert np.ravel(found).tolist() == [0, 20]


def test_a_fetch_takes_prompts_in_order_and_leaves_the_given_cache_whole():
    tier, cache = spilled()
    cache = jaxkv.evict(serve(tier, cache, 1)[0], 8)
    prompts, lengths = (
        np.concatenate([prompt(9), prompt(0), prompt(0), prompt(1)]),
        [21, 99, 21, 21],
    )
    for donate in False, True:
        fetched = tier.fetch(cache, prompts, lengths, SALT, donate=donate)
        assert jaxkv.lookup(fetched, prompts, lengths, salt=SALT).tolist() == [0, 0, 20, 12]
        assert cache.pages.values.is_deleted() == donate


def test_a_later_prompt_does_not_evict_what_an_earlier_one_has():
    tier, cache = spilled()
    cache, prompts = serve(tier, cache, 1)[0], np.concatenate([prompt(1), prompt(0)])
    cache = tier.fetch(cache, prompts, [21, 21], SALT)
    assert jaxkv.lookup(cache, prompts, [21, 21], salt=SALT).tolist() == [20, 12]
    jaxkv.check(cache)


@pytest.mark.slow
def test_cheap_checkpoints_that_come_back_together_do_not_evict_each_other():
    config = dataclasses.replace(FULL, layers=[toy.STATE], num_blocks=40, num_checkpoints=3)
    tier, cache = jaxkv.HostTier(config, "4KiB"), jaxkv.init(config)
    for first in range(6):
        cache = serve(tier, cache, first, length=5 if first < 3 else 21)[0]
    prompts = np.concatenate([prompt(first) for first in range(3)])
    cache = tier.fetch(cache, prompts, [5] * 3, SALT)
    assert jaxkv.lookup(cache, prompts, [5] * 3, salt=SALT).tolist() == [4] * 3
    jaxkv.check(cache)


def test_wrong_arguments():
    tier, cache = spilled()
    for size, error, message in [
        (FULL.block_bytes - 1, ValueError, "hold a block of 512 bytes"),
        (float("inf"), ValueError, "finite"),
        ("lots", ValueError, "bytes must be a size such as"),
        (None, TypeError, "bytes must be a number"),
    ]:
        with pytest.raises(error, match=message):
            jaxkv.HostTier(FULL, size)
    with pytest.raises(ValueError, match="this machine's"):
        jaxkv.HostTier(dataclasses.replace(FULL, block_size=2**20), 2**50)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(tier.spill)(cache)
    with pytest.raises(ValueError, match="the tier's config"):
        tier.spill(jaxkv.init(dataclasses.replace(FULL, dtype="bfloat16")))
