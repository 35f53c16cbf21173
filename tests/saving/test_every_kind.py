"""Saving and restoring the kinds of layer that came with version 2 of the format."""

import dataclasses
import json
import weakref
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxkv
from jaxkv.host import chunks
from jaxkv.saving import configs, container, restoring
from jaxkv.saving.writing import save_together
from tests.saving import full_scene
from tests.saving import hybrid_scene as scene
from tests.saving.hybrid_scene import CONFIG, OLD, RUNNING, STALE, STATE, UNPUBLISHED
from tests.saving.scene import FINGERPRINT, hit, rewrite
from tests.saving.test_bad_files import assert_refused
from tests.saving.test_round_trip import saved_bytes


@pytest.fixture(scope="module")
def cache():
    return scene.build()


def assert_holds(cache, slot, tokens):
    for layer, state in zip((0, 2), scene.written(cache, slot, [1])[2], strict=False):
        assert state["sum"].tolist() == [sum(tokens) + layer * len(tokens), len(tokens)]
        assert state["last"][0] == (tokens[-1] + layer if tokens else 0)
    for layer in set(range(len(cache.config.layers))) - {0, 2}:
        k, _, valid = jax.device_get(jaxkv.read(cache, [slot], layer))
        held = np.flatnonzero(valid[0])
        assert held.tolist() == list(range(len(tokens) - len(held), len(tokens)))
        assert len(held) == (len(tokens) % 8 if layer == 4 else len(tokens))
        np.testing.assert_array_equal(k[0, held], scene.heads(np.float32(tokens)[held], layer))


def assert_holds_the_scene(cache):
    """By what the scene was fed, so that this also pins the committed file."""
    jaxkv.check(cache)
    prompts = OLD, OLD[:9], OLD[:5], RUNNING, UNPUBLISHED, STALE
    assert [hit(cache, tokens) for tokens in prompts] == [12, 8, 4, 12, 0, 0]
    cache, _ = scene.start(cache, 0, OLD)
    for slot, tokens in enumerate([OLD, RUNNING, [], UNPUBLISHED]):
        assert_holds(cache, slot, tokens)
    cache, status = jaxkv.rollback(cache, [1, 3], [12, 4])
    assert not status.any()
    assert_holds(cache, 1, RUNNING[:12])
    assert_holds(cache, 3, UNPUBLISHED[:4])


def test_a_restored_cache_is_the_saved_one(cache, path, tmp_path):
    restored = jaxkv.restore(path)
    assert restored.config == CONFIG
    assert_holds_the_scene(restored)
    assert saved_bytes(restored, tmp_path) == path.read_bytes()


@pytest.mark.parametrize("version", [2, 3])
def test_the_files_of_released_versions_open(version):
    path = Path(__file__).with_name(f"version{version}.safetensors")
    assert_holds_the_scene(jaxkv.restore(path, fingerprint=FINGERPRINT))


@pytest.mark.parametrize("is_fixture", [True, False])
def test_version_4_has_kept_prefixes_priorities_and_compactions(is_fixture, path):
    if is_fixture:
        path = Path(__file__).with_name("version4.safetensors")
    else:
        jaxkv.save(path, full_scene.build(), fingerprint=FINGERPRINT)
    cache = jaxkv.restore(path, fingerprint=FINGERPRINT)
    stats = jaxkv.stats(cache)
    assert (stats.kept_blocks, stats.kept_checkpoints) == (4, 1)
    assert (stats.checkpoint_evictions, stats.stateless_tokens) == (3, 4)
    k, _, valid = jaxkv.read(cache, [1], 3)
    assert k[0, valid[0], 0, 0].tolist() == [full_scene.COMPACTED[p] for p in full_scene.PLACES]
    assert scene.written(cache, 1, [7])[1].positions[0, 0] == len(full_scene.COMPACTED)

    # The long prompt's checkpoint is older than the short one's, and outlasts it.
    cache = jaxkv.release(cache, [1])
    for first in range(100, 106):
        cache = jaxkv.release(scene.start(cache, 0, [first] * 5)[0], [0])
    prompts = full_scene.KEPT, full_scene.LONG, full_scene.SHORT
    assert [hit(cache, tokens) for tokens in prompts] == [8, 20, 0]


def test_a_slot_with_no_token_is_saved_without_its_last_owners_state(path):
    sums = load_file(path)["states_0_1"].view(np.float32)
    assert sums[:3, 0].tolist() == [[sum(RUNNING), 14], [0, 0], [sum(UNPUBLISHED), 6]]
    assert len(sums) == 3 + 5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("checkpoints", "hits"), [(20, [12, 4, 12]), (4, [12, 0, 12]), (0, [0] * 3)]
)
def test_fewer_checkpoints_keep_those_that_would_be_evicted_last(path, checkpoints, hits):
    restored = jaxkv.restore(path, dataclasses.replace(CONFIG, num_checkpoints=checkpoints))
    assert [hit(restored, tokens) for tokens in (OLD, OLD[:5], RUNNING)] == hits
    assert_holds(restored, 1, RUNNING)


@pytest.mark.slow
def test_running_sequences_may_hold_more_checkpoints_than_the_new_pool_has(path):
    restored = jaxkv.restore(path, dataclasses.replace(CONFIG, num_checkpoints=1))
    jaxkv.check(jaxkv.release(restored, [1, 2, 3]))
    assert_holds(restored, 3, UNPUBLISHED)


@pytest.mark.slow
def test_a_model_that_is_recurrent_alone(tmp_path):
    cache = scene.build(dataclasses.replace(CONFIG, layers=[STATE], num_blocks=1))
    before = saved_bytes(cache, tmp_path)
    restored = jaxkv.restore(tmp_path / "again")
    assert_holds_the_scene(restored)
    assert saved_bytes(restored, tmp_path) == before


@pytest.mark.slow
def test_replicas_are_saved_together(cache, tmp_path):
    forked, other, newest = [*OLD[:8], 1, 2, 3, 4, 5], list(range(50, 63)), list(range(30, 39))
    made = []

    def serve(*prompts):
        assert [pages() for pages in made] == [None] * len(made)
        replica = jaxkv.init(CONFIG, key=jax.random.key(5))
        for tokens in prompts:
            replica = jaxkv.release(scene.start(replica, 0, tokens)[0], [0])
        made.append(weakref.ref(replica.pages))
        return replica

    path, prompts = tmp_path / "both", (OLD, other, forked, newest)
    save_together(path, [lambda: serve(OLD, newest), lambda: serve(other, forked)], "")
    tensors = load_file(path)
    assert (len(tensors["block_state"]), len(tensors["checkpoint_state"])) == (3 * 9, 9)
    restored = jaxkv.restore(path)
    save_together(tmp_path / "again", [lambda: restored] * 2, "")
    assert load_file(tmp_path / "again")["totals"][0] == tensors["totals"][0] == 2 * 13
    assert [hit(restored, tokens) for tokens in prompts] == [12, 12, 12, 8]
    for tokens in prompts:
        assert_holds(scene.start(restored, 0, tokens)[0], 0, tokens)
    small = jaxkv.restore(path, dataclasses.replace(CONFIG, num_blocks=18, num_checkpoints=2))
    assert [hit(small, tokens) for tokens in prompts] == [12, 0, 12, 0]  # Those two save most.
    with pytest.raises(ValueError, match="running sequences"):
        save_together(path, [lambda: cache] * 2, "")


def test_a_mesh(path, tmp_path):
    restored = jaxkv.restore(path, mesh=jax.make_mesh((2,), ("model",), devices=jax.devices("cpu")))
    assert saved_bytes(restored, tmp_path) == path.read_bytes()


def test_an_open_step_is_left_out_unless_it_has_replaced_a_state(cache, path, tmp_path):
    jaxkv.save(tmp_path / "open", jaxkv.allocate(cache, [1], [[7]], [1])[0])
    assert_holds_the_scene(jaxkv.restore(tmp_path / "open"))
    before = path.read_bytes()
    with pytest.raises(ValueError, match=r"slot 1: its open step .* Commit the step"):
        jaxkv.save(path, scene.written(cache, 1, [7])[0])
    assert path.read_bytes() == before


def test_a_state_of_the_users_own_class_needs_the_config(path):
    class Memory(NamedTuple):
        cell: object

    spec = jaxkv.RecurrentState((Memory(jax.ShapeDtypeStruct((2,), jnp.complex64)),))
    config = dataclasses.replace(CONFIG, layers=[spec])
    jaxkv.save(path, jaxkv.init(config))
    assert_refused(path, "is a Memory, which a file cannot rebuild. Pass a config")
    assert jaxkv.restore(path, config).config == config


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("seq_checkpoints", lambda x: x + 5, "seq_checkpoints holds a value that is out of range"),
        ("seq_boundaries", lambda x: x + 9, "corrupt"),
        ("checkpoint_state", lambda x: x[::-1], "checkpoints are not in the order of eviction"),
        ("states_0_1", lambda x: x[1:], "states_0_1 must be"),
    ],
)
def test_sound_checksums_over_unsound_contents(path, name, change, cause):
    tensors = load_file(path)
    rewrite(path, tensors | {name: change(tensors[name])})
    assert_refused(path, cause)


def test_layers_that_this_release_or_this_config_lacks(path):
    other = jaxkv.RecurrentState(jax.ShapeDtypeStruct((2,), jnp.float32))
    layers = [other, *CONFIG.layers[1:]]
    assert_refused(
        path, "layer 0 was saved as Recurrent", dataclasses.replace(CONFIG, layers=layers)
    )
    rewrite(path, config=configs.config_text(CONFIG).replace('"latent"', '"sparse"'))
    assert_refused(path, "kind 'sparse'.*upgrade")


def test_the_docs_name_every_tensor_and_tag(path):
    page = (Path(__file__).parents[2] / "docs" / "saved-caches.md").read_text()
    tags = [layer["kind"] for layer in json.loads(configs.config_text(CONFIG))["layers"]]
    names = [name.rstrip("_0123456789") for name in load_file(path)]
    assert [name for name in names + tags if f"`{name}" not in page] == []


@pytest.mark.parametrize("name", ["_import_in_place", "_put_in_place"])
def test_no_chunk_is_overwritten_while_a_device_may_read_it(path, name, monkeypatch):
    """A device is nearly always done in time, so wrong values would seldom show a missing wait."""
    put, wait, read = getattr(restoring, name), jax.block_until_ready, container.Reader.chunks
    started, awaited = [], []

    def start(*args):
        started.append(put(*args))
        return started[-1]

    def checked(*args):
        for chunk in read(*args):
            assert all(any(result is other for other in awaited) for result in started)
            yield chunk

    monkeypatch.setattr(chunks, "CHUNK_BYTES", 1)
    monkeypatch.setattr(restoring, name, start)
    monkeypatch.setattr(jax, "block_until_ready", lambda x: awaited.append(x) or wait(x))
    monkeypatch.setattr(container.Reader, "chunks", checked)
    restored = jaxkv.restore(path)
    assert len(started) > 1
    assert_holds_the_scene(restored)
