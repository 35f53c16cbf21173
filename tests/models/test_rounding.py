"""A pool of 8 bits is refused where it would spoil attention, and only there."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxkv
from jaxkv.attention.storage import codec
from jaxkv.models import rounding
from jaxkv.nnx import Attention, Rope, causal_attention
from tests.examples.pages import ROOT
from tests.models.checkpoints import copy_of, fixture_model, lora, no_warning

SIZES = {"num_blocks": 8, "max_seqs": 1, "max_seq_len": 24}
EIGHT_BITS = [jnp.int8, jnp.float8_e4m3fn]


@pytest.fixture(autouse=True)
def nothing_checked_yet(monkeypatch):
    monkeypatch.setattr(rounding, "_checked", set())


def with_large_bias():
    model = copy_of(fixture_model("qwen2"))
    model.blocks[1].attention.k_proj.bias.set_value(np.float32([0, 0, 0, 200] * 4))
    return model


def trace(model, config):
    def run(model):
        return model(*jaxkv.allocate(jaxkv.init(config), [0], [[1]], [1]))

    jax.eval_shape(run, model)


def row_of_the_manual(label):
    """The numbers in a row of the table of errors."""
    page = (ROOT / "docs/accelerators.md").read_text(encoding="utf-8")
    (cells,) = re.findall(rf"^\| {label} \|(.*)", page, re.MULTILINE)
    return [int(number) for number in re.findall(r"\d+", cells)]


@pytest.mark.parametrize(("dtype", "least"), [(jnp.int8, 0.7), (jnp.float8_e4m3fn, 0.1)])
def test_the_estimate_and_the_manual_follow_the_error_of_attention(dtype, least):
    attention = Attention(128, 4, 2, 64, rope=Rope(1e6), qkv_bias=True, rngs=nnx.Rngs(0))
    x = np.random.default_rng(0).standard_normal((256, 128), np.float32)

    @jax.jit
    def error(attention):
        q, k, v = attention._heads(x, np.arange(len(x)))
        exact = causal_attention(q, k, v)
        rounded = causal_attention(q, codec.as_stored(k, v, dtype)[0], v)
        return jnp.linalg.norm(rounded - exact) / jnp.linalg.norm(exact)

    sizes, percents = row_of_the_manual("Largest bias"), row_of_the_manual(dtype.__name__)
    assert sizes
    for size, percent in zip(sizes, percents, strict=True):
        bias = np.zeros((2, 64), np.float32)
        bias[:, [31, 29, 62, 59]] = size * np.array([1, -0.8, 0.5, 0.3])
        attention.k_proj.bias.set_value(bias.ravel())
        assert least < error(attention) / rounding.score_error(attention, dtype) < 1.3
        assert 100 * float(error(attention)) == pytest.approx(percent, abs=1)


def test_a_head_of_an_odd_size_is_estimated_too():
    attention = Attention(10, 2, rope=None, qkv_bias=True, rngs=nnx.Rngs(0))
    assert rounding.score_error(attention, jnp.int8) == pytest.approx(1 / 127 / 12**0.5)


@pytest.mark.parametrize("dtype", EIGHT_BITS)
def test_a_large_bias_is_refused_also_within_an_adapter(dtype):
    model = with_large_bias()
    attention = model.blocks[1].attention
    attention.k_proj = lora(attention.k_proj)
    with no_warning():
        fixture_model("qwen2").cache_config(**SIZES, dtype=dtype)
        model.cache_config(**SIZES, dtype=jnp.bfloat16)
    with pytest.raises(ValueError, match=r"KV cache in .* K's bias .* in layer 1"):
        model.cache_config(**SIZES, dtype=dtype)


def test_a_large_scale_of_ks_norm_is_refused():
    model = copy_of(fixture_model("qwen3"))
    with no_warning():
        model.cache_config(**SIZES, dtype=jnp.int8)
    model.blocks[0].attention.k_norm.scale.set_value(np.float32([1, 1, 1, 100] * 2))
    with pytest.raises(ValueError, match=r"K's norm's scale .* in layer 0"):
        model.cache_config(**SIZES, dtype=jnp.int8)


def test_a_config_made_by_hand_does_not_go_unchecked():
    model = with_large_bias()
    config = jaxkv.CacheConfig(model.config.layers, **SIZES, dtype=jnp.int8)
    with no_warning():
        assert jax.eval_shape(lambda: model).cache_config(**SIZES, dtype=jnp.int8) == config
    with pytest.warns(UserWarning, match=r"may be too coarse .* model\.cache_config"):
        trace(model, config)
    for _ in range(2):
        with pytest.raises(ValueError, match="is too coarse"):
            jax.eval_shape(lambda: model(*jaxkv.allocate(jaxkv.init(config), [0], [[1]], [1])))
    fixture_model("qwen2").cache_config(**SIZES, dtype=jnp.int8)
    with no_warning():
        trace(fixture_model("qwen2"), config)
