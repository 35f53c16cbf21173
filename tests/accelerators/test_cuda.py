"""Everything lowers for CUDA, with a GPU's layout and tiles, and without a call to the host."""

import jax
import jax.numpy as jnp
import pytest

import jaxkv
from tests.accelerators import tiny
from tests.accelerators.programs import PROGRAMS, abstract_model
from tests.platforms import pretend_to_be_on


@pytest.mark.parametrize(
    ("program", "dtype"),
    [
        ("functions", jnp.float8_e4m3fn),
        ("decode", jnp.int8),
        ("prefill", jnp.float16),
        ("generate", jnp.bfloat16),
    ],
)
def test_it_lowers(program, dtype, monkeypatch):
    pretend_to_be_on("gpu", monkeypatch)
    model = abstract_model(tiny.ARCHITECTURE, jnp.bfloat16)
    config = model.cache_config(num_blocks=4096, max_seqs=8, max_seq_len=4096, dtype=dtype)
    cache = jax.eval_shape(lambda: jaxkv.init(config))
    assert cache.placement.platform == "gpu"
    function, arguments = PROGRAMS[program]
    exported = jax.export.export(jax.jit(function), platforms=["cuda"])(cache, model, *arguments)
    assert exported.platforms == ("cuda",)
    assert "callback" not in exported.mlir_module()
