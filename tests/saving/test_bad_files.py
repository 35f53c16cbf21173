"""Files that must be refused, and writes that must not harm the earlier file."""

import dataclasses
import errno
import json
import os
import stat

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxkv
from tests.saving import scene
from tests.saving.scene import CONFIG


def assert_refused(path, cause, *arguments, **options):
    with pytest.raises(jaxkv.CacheError, match=f"cannot restore .*{path.name}: .*({cause})"):
        jaxkv.restore(path, *arguments, **options)


def split(data):
    """A file's header, and the bytes after it."""
    end = 8 + int.from_bytes(data[:8], "little")
    return json.loads(data[8:end]), data[end:]


def framed(header):
    return len(header).to_bytes(8, "little") + header


def test_the_fingerprint_must_be_the_same(cache, path):
    assert_refused(path, "fingerprint '', got 'b'", fingerprint="b")
    jaxkv.save(path, cache, fingerprint="é")
    assert_refused(path, "fingerprint 'é', got ''")
    assert jaxkv.restore(path, fingerprint="é").config == CONFIG


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"block_size": 8}, "block_size was saved as 4, got 8"),
        ({"dtype": "int8"}, "dtype was saved as float32, got int8"),
        ({"layers": CONFIG.layers[:2]}, "number of layers was saved as 4, got 2"),
        ({"layers": CONFIG.layers[::-1]}, "layer 0 was saved as Full.* got Sliding"),
        ({"num_blocks": 10}, "do not fit: they need num_blocks of at least 11, got 10"),
        ({"max_seqs": 3}, "max_seqs of at least 4, got 3"),
        ({"max_seq_len": 9}, "max_seq_len of at least 10, got 9"),
    ],
)
def test_a_config_that_cannot_take_it(path, change, cause):
    assert_refused(path, cause, dataclasses.replace(CONFIG, **change))


def test_a_newer_format(path):
    scene.rewrite(path, version="5")
    assert_refused(path, "version '5'.*upgrade")


def test_files_of_other_kinds(path):
    save_file({"weight": np.zeros(3)}, path)
    assert_refused(path, "not a saved cache")
    for data, cause in [
        (b"", "empty"),
        (b"just some words", "not a safetensors file"),
        (framed(b'{"a":' * 10_000), "nested"),
        (framed(b"{" + b" " * 2**21), "header must have"),
        (b"\xff" * 8 + b"{}", "header alone claims"),
    ]:
        path.write_bytes(data)
        assert_refused(path, cause)
    assert_refused(path.parent, "not a regular file")
    with pytest.raises(FileNotFoundError):
        jaxkv.restore(path.with_name("missing"))


def test_a_truncated_or_extended_file(path):
    data = path.read_bytes()
    for size in (*range(1, len(data), 97), len(data) - 1):
        path.write_bytes(data[:size])
        assert_refused(path, "truncated")
    path.write_bytes(data + b"\0")
    assert_refused(path, "damaged")


def test_one_flipped_bit_anywhere(path):
    data = path.read_bytes()
    header, body = split(data)
    start, _ = len(data) - len(body), header.pop("__metadata__")
    edges = [start + at for e in header.values() for at in np.add(e["data_offsets"], (0, -1))]
    checksums = range(start + header["checksums"]["data_offsets"][0], len(data))
    with open(path, "r+b", buffering=0) as file:
        for place in (*range(start), *edges, *checksums):
            file.seek(place)
            file.write(bytes([data[place] ^ 1 << place % 8]))
            assert_refused(path, "damaged|truncated|it is not a|version")
            file.seek(place)
            file.write(data[place : place + 1])


def test_a_flipped_bit_in_a_block_that_a_smaller_pool_leaves_out(path):
    data = bytearray(path.read_bytes())
    header, body = split(data)
    data[len(data) - len(body) + header["kv_1"]["data_offsets"][0]] ^= 1
    path.write_bytes(data)
    assert_refused(path, "kv_1 does not match", dataclasses.replace(CONFIG, num_blocks=15))


@pytest.mark.parametrize(
    "entry",
    [
        {"shape": [2**30, 2**30]},
        {"shape": [-1]},
        {"shape": "all"},
        {"dtype": "F128"},
        {"data_offsets": [0, 2**60]},
    ],
)
def test_a_header_that_claims_more_than_is_there(path, entry):
    header, body = split(path.read_bytes())
    header["kv_0"] |= entry
    path.write_bytes(framed(json.dumps(header).encode()) + body)
    assert_refused(path, "damaged.*kv_0")


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("seq_blocks", lambda x: x + 1, "seq_blocks holds a value that is out of range"),
        ("seq_blocks", lambda x: x[1:], "does not match the lengths"),
        ("seq_blocks", lambda x: x[::-1], "corrupt"),
        ("seq_slot", lambda x: x * 0, "corrupt"),
        ("seq_length", lambda x: -x, "seq_length holds"),
        ("seq_first", lambda x: x + 1, "does not match the lengths"),
        ("block_state", lambda x: x[::-1], "order of eviction"),
        ("block_group", lambda x: x * 0, "kv_0 must be"),
        ("block_tokens", lambda x: x[:, :2], r"must be int32\[22, 4\], got int32\[22, 2\]"),
    ],
)
def test_sound_checksums_over_unsound_contents(path, name, change, cause):
    tensors = load_file(path)
    scene.rewrite(path, tensors | {name: change(tensors[name])})
    assert_refused(path, cause)


@pytest.mark.parametrize("config", ["", "[]", "{}", '{"layers": [3]}', '{"layers": []}'])
def test_an_unsound_config(path, config):
    scene.rewrite(path, config=config)
    assert_refused(path, "config is not valid")


def test_only_the_owner_may_read_it(cache, path):
    path.chmod(0o666)
    jaxkv.save(path, cache)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_a_link_keeps_pointing_at_the_file(cache, path):
    (link := path.with_name("link")).symlink_to(path)
    jaxkv.save(link, cache, fingerprint="new")
    assert link.is_symlink()
    assert jaxkv.restore(path, fingerprint="new").config == CONFIG


def test_a_write_that_runs_out_of_room(cache, path):
    resource, before = pytest.importorskip("resource"), path.read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
    try:
        with pytest.raises(OSError, match=f"cannot save .*{path.name}: File too large") as raised:
            jaxkv.save(path, cache, fingerprint="new")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert raised.value.errno == errno.EFBIG
    assert (path.read_bytes(), os.listdir(path.parent)) == (before, [path.name])


def test_the_earlier_file_stands_until_the_new_one_is_on_disk(cache, path, monkeypatch):
    before = path.read_bytes()

    def interrupt(_):
        assert path.read_bytes() == before  # All that a kill at this point would leave.
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        jaxkv.save(path, cache, fingerprint="new")
    assert (path.read_bytes(), os.listdir(path.parent)) == (before, [path.name])


def test_places_that_cannot_take_a_file(cache, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"cannot save .*missing.file: No such"):
        jaxkv.save(tmp_path / "missing" / "file", cache)
    with pytest.raises(IsADirectoryError):
        jaxkv.save(tmp_path, cache)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="Not a regular file"):
        jaxkv.save(tmp_path / "pipe", cache)


def test_wrong_arguments(cache, path):
    with pytest.raises(TypeError, match="cache must be a Cache"):
        jaxkv.save(cache, path)
    with pytest.raises(TypeError, match="fingerprint must be a str, got 3"):
        jaxkv.save(path, cache, fingerprint=3)
    with pytest.raises(ValueError, match="must fit in a header"):
        jaxkv.save(path, cache, fingerprint="x" * 2**20)
    with pytest.raises(TypeError, match="outside jit"):
        jax.eval_shape(lambda cache: jaxkv.save(path, cache), cache)
    with pytest.raises(ValueError, match="one cache"):
        jaxkv.save(path, jax.tree.map(lambda x: np.stack([x, x]), cache))
    with pytest.raises(TypeError, match="config must be a CacheConfig or None, got Cache"):
        jaxkv.restore(path, cache)
    assert jaxkv.restore(path).config == CONFIG


def test_save_names_a_donated_cache_and_a_folder(cache, tmp_path):
    with pytest.raises(OSError, match="Is a directory"):
        jaxkv.save(f"{tmp_path}/new/", cache)
    donated = jax.tree.map(jax.numpy.copy, cache)
    donated.pages.values.delete()
    with pytest.raises(ValueError, match="save got a cache that was donated"):
        jaxkv.save(tmp_path / "file", donated)
    assert not list(tmp_path.iterdir())
