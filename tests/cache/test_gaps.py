"""A place that a layer never wrote shows nobody the K and V of its block's last owner."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxkv
from tests.marks import slow
from tests.platforms import pretend_to_be_on

SECRET, WIDTH, WINDOW = 777.0, 8, 3
# Nine like layers need more than one byte of marks.
LAYERS = [jaxkv.FullAttention(1, 2)] * 9 + [jaxkv.SlidingWindow(1, 2, WINDOW)] * 9
CONFIG = jaxkv.CacheConfig(LAYERS, num_blocks=28, max_seqs=3, max_seq_len=24, block_size=4)
EVERY, FULL, LOCAL = range(len(LAYERS)), 8, 10


@jax.jit
def _step(cache, slot, tokens, count, is_written, value):
    cache, step = jaxkv.allocate(cache, slot[None], tokens[None], count[None])
    kv = jnp.full((1, WIDTH, 1, 2), value)

    def layer(cache, index):
        cache = jaxkv.write(cache, step, jnp.where(is_written[index], index, -1), kv, kv)
        cache, y = jaxkv.attend(cache, step, index, 0 * kv)
        return cache, y[0, :, 0, 0]

    cache, y = jax.lax.scan(layer, cache, jnp.arange(len(LAYERS)))
    return cache, step, y


def open_step(cache, slot, tokens, skips=(), value=1.0):
    """Also returns each layer's outputs, which are `value` wherever they are right."""
    row = np.pad(np.int32(tokens), (0, WIDTH - len(tokens)))
    is_written = ~np.isin(EVERY, skips)
    arguments = np.int32(slot), row, np.int32(len(tokens)), is_written, np.float32(value)
    cache, step, y = _step(cache, *arguments)
    jaxkv.raise_for_status(step)
    return cache, step, np.asarray(y)[:, : len(tokens)]


def feed(cache, slot, tokens, **options):
    cache, step, y = open_step(cache, slot, tokens, **options)
    return jaxkv.commit(cache, step, trim=False), y


def admit(cache, slot, tokens):
    row = np.pad(np.int32(tokens), (0, 24 - len(tokens)))
    cache, admitted = jaxkv.admit(cache, [slot], [row], [len(tokens)])
    return cache, int(admitted.cached[0])


def valid_places(cache, slot, layer):
    k, v, valid = jax.device_get(jaxkv.read(cache, [slot], layer))
    assert (k[valid] == 1).all() and not k[~valid].any() and (k == v).all()
    return np.flatnonzero(valid).tolist()


def used_cache():
    """Every block holds a secret, and slot 0 has a new sequence."""
    cache = jaxkv.init(CONFIG)
    for start in range(0, 56, 8):
        tokens = 100 + np.arange(start, start + 8)
        cache = feed(admit(cache, 0, tokens)[0], 0, tokens, value=SECRET)[0]
        cache = jaxkv.release(cache, [0])
    assert jaxkv.stats(cache).blank_blocks == 0
    return admit(cache, 0, [0])[0]


def with_gap():
    """Slot 0 has the tokens 0 to 9, and two layers lack those from 3 to 5."""
    cache = feed(used_cache(), 0, range(3))[0]
    cache = feed(cache, 0, range(3, 6), skips=[FULL, LOCAL])[0]
    return feed(cache, 0, range(6, 10))


def assert_has_the_gap(cache, slot, length):
    for layer in FULL, LOCAL:
        assert set(valid_places(cache, slot, layer)) & set(range(3, 8)) == {6, 7}
    assert valid_places(cache, slot, 0) == list(range(length))
    y = feed(cache, slot, [50, 51, 52])[1]
    assert np.isnan(y[FULL]).all() and (y[:FULL] == 1).all() and (y[LOCAL] == 1).all()


def test_a_layer_is_nan_and_invalid_until_the_step_has_written_it():
    cache = feed(used_cache(), 0, range(3))[0]
    cache, _, y = open_step(cache, 0, range(3, 9), skips=[FULL])
    assert np.isnan(y[FULL]).all() and (np.delete(y, FULL, axis=0) == 1).all()
    assert valid_places(cache, 0, FULL) == [0, 1, 2]
    assert valid_places(cache, 0, 0) == list(range(9))


@pytest.mark.parametrize("platform", [None, slow("gpu")])
def test_only_the_queries_that_see_a_gap_are_nan(platform, monkeypatch):
    if platform:
        pretend_to_be_on(platform, monkeypatch)
    cache, y = with_gap()
    assert np.isnan(y[FULL]).all()
    np.testing.assert_array_equal(y[LOCAL], [np.nan, np.nan, 1, 1])
    assert (np.delete(y, [FULL, LOCAL], axis=0) == 1).all()
    assert valid_places(cache, 0, FULL) == [0, 1, 2, 6, 7, 8, 9]


def test_a_gap_follows_a_hit_a_fork_and_a_file(tmp_path):
    cache, hit = admit(with_gap()[0], 1, range(10))
    cache, status = jaxkv.fork(cache, [0], [2])
    assert (hit, status[0]) == (8, 0)
    jaxkv.save(tmp_path / "cache", cache)
    for each in cache, jaxkv.restore(tmp_path / "cache"):
        for slot, length in (0, 10), (1, 8), (2, 10):
            assert_has_the_gap(each, slot, length)
    saved = load_file(tmp_path / "cache")
    for group in 0, 1:
        is_ours = saved["block_tokens"][saved["block_group"] == group].max(axis=1) < 100
        assert is_ours.any() and saved[f"kv_{group}"][is_ours].max() == 1


def test_a_copied_block_keeps_its_gap_and_a_rollback_removes_it():
    cache = jaxkv.fork(with_gap()[0], [0, 0], [1, 2])[0]
    cache, status = jaxkv.rollback(cache, [1, 2], [5, 3])
    assert not status.any()
    assert np.isnan(feed(cache, 1, [60])[1][FULL]).all()
    cache = feed(cache, 2, range(60, 64))[0]
    assert (feed(cache, 2, [64])[1] == 1).all()
    assert valid_places(cache, 2, FULL) == list(range(7))


def test_a_whole_block_is_not_merged_with_a_duplicate_that_has_a_gap():
    cache = admit(with_gap()[0], 1, [0])[0]
    cache = feed(cache, 1, range(8))[0]
    assert (feed(cache, 1, [8])[1] == 1).all()
    jaxkv.check(cache)
