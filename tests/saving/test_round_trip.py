"""What comes back from a file, and what never goes into one."""

import dataclasses
import tracemalloc
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from safetensors.numpy import load_file

import jaxkv
from jaxkv.attention import export_blocks, import_blocks
from jaxkv.host import chunks
from jaxkv.saving import container, restoring, schema
from tests.marks import slow
from tests.saving import scene
from tests.saving.scene import CONFIG, OLD, RUNNING, SALT, SALTED, UNPUBLISHED, hit, read_all


def next_to_go(cache):
    """The tokens of the cached blocks, in the order of eviction."""
    order = np.asarray(jaxkv.eviction_order(cache, CONFIG.num_blocks))
    return np.asarray(cache.block_state.tokens)[order[order >= 0]].tolist()


def saved_bytes(cache, folder):
    jaxkv.save(folder / "again", cache)
    return (folder / "again").read_bytes()


def with_pages(cache, **changes):
    """The scene's bookkeeping over pages of another dtype or width."""
    config = dataclasses.replace(CONFIG, **changes)
    return jaxkv.init(config).replace(block_state=cache.block_state.replace(config=config))


def assert_holds_the_scene(cache):
    """By what the scene was fed, so that this also pins a file of any age, and its digests."""
    assert jaxkv.seq_lengths(cache).tolist() == [-1, 10, 10, 6]
    assert [hit(cache, tokens) for tokens in (OLD, RUNNING, SALTED, UNPUBLISHED)] == [16, 8, 0, 0]
    assert [hit(cache, tokens, SALT) for tokens in (SALTED, OLD)] == [8, 0]
    cache = scene.start(cache, 0, OLD)
    for layer, (k, v, valid) in enumerate(read_all(cache)):
        is_window = isinstance(CONFIG.layers[layer], jaxkv.SlidingWindow)
        for slot, tokens in enumerate([OLD, RUNNING, RUNNING, UNPUBLISHED]):
            first = max(len(tokens) - 3, 0) // 4 * 4 if is_window else 0
            assert np.flatnonzero(valid[slot]).tolist() == list(range(first, len(tokens)))
            stored = k[slot, valid[slot]], v[slot, valid[slot]]
            chex.assert_trees_all_equal(stored, scene.heads(tokens[first:], layer))
    cache = jaxkv.release(cache, [0])
    # Running sequences go on: one publishes under its digest so far, and one still does not.
    for slot in (1, 3):
        cache = jaxkv.commit(*scene.written(cache, slot, [7, 8]))
    assert [hit(cache, [*tokens, 7, 8, 9]) for tokens in (RUNNING, UNPUBLISHED)] == [12, 0]
    jaxkv.check(cache)


def test_a_restored_cache_is_the_saved_one(cache, path, tmp_path):
    restored = jaxkv.restore(path)
    assert restored.config == CONFIG
    assert_holds_the_scene(restored)
    assert repr(jaxkv.stats(restored)) == repr(jaxkv.stats(cache))
    assert next_to_go(restored) == next_to_go(cache)
    assert saved_bytes(restored, tmp_path) == path.read_bytes()


def test_both_go_on_alike(cache, path):
    """Spare blocks and resume points show only in what is evicted later."""

    def go_on(cache):
        cache = jaxkv.commit(*scene.written(cache, 2, list(range(500, 514))))
        return scene.serve(jaxkv.release(cache, [1]), list(range(600, 613)))

    original, restored = go_on(cache), go_on(jaxkv.restore(path))
    assert jaxkv.stats(original).evictions > jaxkv.stats(cache).evictions
    assert next_to_go(restored) == next_to_go(original)


def test_the_file_of_version_1_opens():
    path = Path(__file__).with_name("version1.safetensors")
    restored = jaxkv.restore(path, CONFIG, fingerprint=scene.FINGERPRINT)
    assert_holds_the_scene(restored)
    firsts = [tokens[0] for tokens in next_to_go(restored)]
    assert firsts == [108, 104, 200, 112, 112, 108, 104, 204, 204, 200, 100]
    assert (jaxkv.stats(restored).prompt_tokens, jaxkv.stats(restored).hit_tokens) == (116, 12)


def test_the_file_holds_content_and_nothing_stale(cache, path):
    assert (np.asarray(cache.block_state.tokens)[jaxkv.block_table(cache, 0)[3, 1]] >= 900).any()
    tensors, stats = load_file(path), jaxkv.stats(cache)
    tokens = tensors["block_tokens"]
    assert len(tokens) == stats.used_blocks + stats.cached_blocks < CONFIG.num_blocks
    assert set(tokens.flat) == {0, *OLD[:16], *SALTED[:8], *RUNNING, *UNPUBLISHED}
    assert not tensors["block_digest"][(tokens == 0).any(axis=1)].any()
    for group, layers in enumerate([(0, 2), (1, 3)]):
        its = tokens[tensors["block_group"] == group]
        expected = np.stack([np.stack(scene.heads(its, layer), 1) for layer in layers], 1)
        expected *= (its != 0)[:, None, None, :, None, None]
        np.testing.assert_array_equal(tensors[f"kv_{group}"], expected)


def test_an_open_step_is_left_out(cache, tmp_path):
    opened, _ = scene.written(cache, 1, [777] * 7)
    jaxkv.save(tmp_path / "open", opened)
    tensors = load_file(tmp_path / "open")
    assert max(tensors["block_tokens"].max(), tensors["kv_0"].max(), tensors["kv_1"].max()) < 777
    assert_holds_the_scene(jaxkv.restore(tmp_path / "open"))


def test_an_empty_cache(tmp_path):
    jaxkv.save(tmp_path / "empty", empty := jaxkv.init(CONFIG))
    chex.assert_trees_all_equal(jaxkv.restore(tmp_path / "empty"), empty)


@pytest.mark.parametrize(
    "dtype", ["bfloat16", "int8", slow("float32"), slow("float16"), slow("float8_e4m3fn")]
)
def test_every_dtype_comes_back_bit_for_bit(cache, tmp_path, dtype):
    cache, random = with_pages(cache, dtype=dtype), np.random.default_rng(0)
    blocks, pages = np.arange(CONFIG.num_blocks, dtype=np.int32), cache.pages
    kv, scales = export_blocks(pages, CONFIG.layers[0], blocks)
    kv = np.frombuffer(random.bytes(kv.nbytes), kv.dtype).reshape(kv.shape).copy()
    kv[~np.isfinite(kv.astype(np.float32))] = 0
    kv[:, :, 0, 0, 0] = np.array([1, 2**7, 2**15, 2**31]).astype(f"u{kv.itemsize}").view(kv.dtype)
    scales = None if scales is None else random.random(scales.shape, np.float32)
    cache = cache.replace(pages=import_blocks(pages, CONFIG.layers[0], blocks, kv, scales))

    before = saved_bytes(cache, tmp_path)
    restored = jaxkv.restore(tmp_path / "again")
    assert saved_bytes(restored, tmp_path) == before
    old, new = (np.asarray(c.block_state.seqs.tables)[1, 0, :2] for c in (cache, restored))
    got = jax.device_get(export_blocks(restored.pages, CONFIG.layers[0], blocks))
    assert (got[0].dtype, got[0][new].tobytes()) == (kv.dtype, kv[old].tobytes())
    assert scales is None or got[1][new].tobytes() == scales[old].tobytes()


def test_a_larger_pool(cache, path):
    larger = dataclasses.replace(CONFIG, num_blocks=50, max_seqs=5, max_seq_len=40)
    restored = jaxkv.restore(path, larger)
    assert jaxkv.stats(restored).blank_blocks == jaxkv.stats(cache).blank_blocks + 18
    assert next_to_go(restored) == next_to_go(cache)
    chex.assert_trees_all_equal(
        jax.tree.map(lambda x: x[:4, :32], read_all(restored)), read_all(cache)
    )


def test_a_smaller_pool_keeps_the_most_recent(cache, path):
    smaller = dataclasses.replace(CONFIG, num_blocks=int(jaxkv.stats(cache).used_blocks) + 4)
    restored = jaxkv.restore(path, smaller)
    assert next_to_go(restored) == next_to_go(cache)[-4:]
    assert hit(restored, SALTED, SALT) == 8
    chex.assert_trees_all_equal(read_all(restored), read_all(cache))


def test_a_full_bucket_costs_only_a_miss(cache, path, tmp_path):
    tensors = load_file(path)
    tensors["block_state"][-8:] = schema.HELD
    tensors["block_state"][(tensors["block_tokens"] == 0).any(axis=1)] = schema.PRIVATE
    tensors["block_digest"][:, 0] = 0
    for name in [name for name in tensors if name.startswith("block_")]:
        tensors[name] = np.concatenate([tensors[name][:1].repeat(8, axis=0), tensors[name]])
    group = f"kv_{tensors['block_group'][0]}"
    tensors[group] = np.concatenate([tensors[group][:1].repeat(8, axis=0), tensors[group]])
    tensors["block_digest"][:8, 1] = np.arange(8)
    tensors["seq_blocks"] += 8
    scene.rewrite(path, tensors)
    restored = jaxkv.restore(path)
    jaxkv.check(restored)
    assert (restored.block_state.pool.index.entry >= 0).sum() == 16
    chex.assert_trees_all_equal(read_all(restored), read_all(cache))


@pytest.mark.parametrize("kind", [slow(AxisType.Auto), AxisType.Explicit])
def test_another_mesh(cache, path, tmp_path, kind):
    mesh = jax.make_mesh((2, 2), ("data", "heads"), (kind, kind), devices=jax.devices("cpu"))
    restored = jaxkv.restore(path, mesh=mesh, head_axis="heads")
    fresh = jaxkv.init(CONFIG, mesh=mesh, head_axis="heads")
    for got, wanted in zip(jax.tree.leaves(restored), jax.tree.leaves(fresh), strict=True):
        assert got.sharding.is_equivalent_to(wanted.sharding, got.ndim)
    assert saved_bytes(restored, tmp_path) == path.read_bytes()


def test_a_restored_cache_can_be_donated(path):
    restored = jaxkv.restore(path)
    jax.jit(lambda cache: jax.tree.map(jnp.flip, cache), donate_argnums=0)(restored)
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(restored))


def test_k_and_v_pass_through_the_host_a_little_at_a_time(cache, tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 1)
    wide = [dataclasses.replace(spec, head_dim=8192) for spec in CONFIG.layers]
    cache = with_pages(cache, layers=wide)
    values = np.random.default_rng(0).random(cache.pages.values.shape, np.float32)
    cache = cache.replace(pages=cache.pages.replace(values=jnp.asarray(values)))
    before = saved_bytes(cache, tmp_path)
    jaxkv.restore(tmp_path / "again")

    # When JAX lets go of an argument depends on its threads. Here it is as late as can be.
    held, put = [], restoring._import_in_place
    monkeypatch.setattr(restoring, "_import_in_place", lambda *a: held.append(a[2:]) or put(*a))
    tracemalloc.start()
    try:
        jaxkv.save(tmp_path / "copy", jaxkv.restore(tmp_path / "again"))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 5 * 2 * cache.config.block_bytes < len(before) / 2
    assert (tmp_path / "copy").read_bytes() == before


def test_the_docs_name_every_tensor(path):
    page = (Path(__file__).parents[2] / "docs" / "saved-caches.md").read_text()
    with open(path, "rb") as file:
        names = {name.rstrip("01") for name in container.Reader(file).tensors}
    assert [name for name in names if f"`{name}" not in page] == []


def test_orbax_takes_the_cache_as_a_pytree(cache, tmp_path):
    orbax = pytest.importorskip("orbax.checkpoint")
    with orbax.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "orbax", cache)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "orbax", jaxkv.init(CONFIG))
    chex.assert_trees_all_equal(restored, cache)
    jaxkv.check(restored)
