"""The platform is that of the cache, whatever JAX's default backend is."""

import re
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxkv
from jaxkv.placement import Placement
from tests.generation import toy

CONFIG = jaxkv.CacheConfig([toy.FULL], num_blocks=4096, max_seqs=2, max_seq_len=4096)


@pytest.mark.parametrize("device", ["cpu", jax.devices("cpu")[1]], ids=["name", "device"])
def test_the_default_device_decides(device):
    with jax.default_device(device):
        assert Placement.of() == jaxkv.init(CONFIG).placement == Placement("cpu")


def test_a_caches_program_does_not_depend_on_where_it_is_traced(monkeypatch):
    model, prompts = toy.model(toy.weights(0, 1)), np.ones((2, 2048), np.int32)
    cache = jax.eval_shape(lambda: jaxkv.init(CONFIG))

    def program():
        jax.clear_caches()
        return str(jax.make_jaxpr(lambda c: jaxkv.generate(model, c, prompts, [9, 9]))(cache))

    here = program()
    monkeypatch.setattr(jax, "default_backend", lambda: "elsewhere")
    monkeypatch.setattr("jaxkv.placement.device_of", None)
    assert re.sub("0x[0-9a-f]+", "", program()) == re.sub("0x[0-9a-f]+", "", here)


def test_one_file_asks_jax_for_the_platform_and_one_has_open_loops():
    def files_with(pattern):
        paths = Path(jaxkv.__file__).parent.rglob("*.py")
        return [path.name for path in paths if re.search(pattern, path.read_text("utf-8"))]

    assert files_with(r"jax\.(default_backend|default_device|local_devices|devices)") == [
        "placement.py"
    ]
    # A loop inside a GPU kernel runs on the card, and is bounded by the shape of an array.
    assert sorted(files_with(r"lax\.(while|fori)_loop")) == [
        "gpu_kernel.py",
        "kernels.py",
        "loops.py",
    ]
