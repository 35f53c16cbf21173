"""Quantised weights: made while loading, or published so."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType
from safetensors.numpy import load_file, save_file

import jaxkv
from jaxkv import models
from jaxkv.models.checkpoint.tensors import StoredTensor, tensors_in
from jaxkv.products.weights import dequantized, is_quantized
from tests.marks import exhaustive, exhaustive_but, slow, slow_but
from tests.models.checkpoints import (
    FIXTURES,
    QUANTIZED_MODELS,
    TEXT_MODELS,
    assert_close,
    assert_refused,
    edit_config,
    edit_tensors,
    expected,
    fixture_model,
    lora,
)


def widened(model):
    return jax.tree.map(dequantized, model, is_leaf=is_quantized)


def quantized_names(model):
    weights = jax.tree.leaves_with_path(model, is_leaf=is_quantized)
    return {path[-3].name: weight.format for path, weight in weights if is_quantized(weight)}


def nbytes(model):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(model))


def decoded_logits(model, tokens, **placement):
    """Of the last token, which is decoded after a prefill of the others."""
    cache = jaxkv.init(model.cache_config(num_blocks=32, max_seqs=2, max_seq_len=24), **placement)
    cache, _ = jaxkv.admit(cache, [0, 1], tokens, [24, 24])
    for part in tokens[:, :-1], tokens[:, -1:]:
        cache, step = jaxkv.allocate(cache, [0, 1], part, [part.shape[1]] * 2)
        cache, logits = model(cache, step)
        cache = jaxkv.commit(cache, step)
    return logits[:, 0]


@pytest.mark.parametrize("name", QUANTIZED_MODELS)
def test_a_published_format_gives_the_logits_of_transformers_and_keeps_its_size(name):
    model, (tokens, logits) = fixture_model(name), expected(name)
    assert_close(model.forward(tokens), logits)
    assert set(quantized_names(model).values()) == {name.rpartition("_")[2]}
    codes = model.blocks[1].mlp.down_proj.weight.get_value()
    assert codes.codes.nbytes == codes.size // (2 if "mxfp4" in name else 1)


@pytest.mark.parametrize("name", slow_but(["gpt_oss_mxfp4"], QUANTIZED_MODELS))
def test_a_published_format_decodes(name):
    tokens, logits = expected(name)
    assert_close(decoded_logits(fixture_model(name), tokens), logits[:, -1])


@pytest.mark.parametrize("name", exhaustive_but(["qwen3_moe", "gpt2"], TEXT_MODELS))
@pytest.mark.parametrize(("quantize", "error"), [("int8", 0.01), ("int4", 0.11)])
def test_each_matrix_is_rounded_from_its_own_tensors(name, quantize, error):
    exact, rounded = fixture_model(name), models.load(FIXTURES / name, quantize=quantize)
    for weight, close in zip(*map(jax.tree.leaves, (exact, widened(rounded))), strict=True):
        assert np.linalg.norm(weight - close) <= error * np.linalg.norm(weight)
    names = quantized_names(rounded)
    assert (names["embedding"], names["up_proj"]) == ("int8", quantize)
    assert not names.keys() & {"router", "position_embedding", "kv_up_proj", "conv"}


@pytest.mark.parametrize(
    ("name", "quantize"),
    [
        ("qwen3_moe", "int8"),
        slow("gemma4", "int4"),
        exhaustive("gemma4_moe", "int4"),
        exhaustive("lfm3", "int8"),
    ],
)
def test_a_quantised_model_computes_what_its_weights_stand_for(name, quantize):
    model, (tokens, _) = models.load(FIXTURES / name, quantize=quantize), expected(name)
    logits = widened(model).forward(tokens)
    assert_close(model.forward(tokens), logits)
    # A CPU rounds the inputs of a few rows to 16 bits.
    assert_close(decoded_logits(model, tokens), logits[:, -1], atol=1e-3)


def test_what_is_quantised_stays_so_and_the_rest_is_rounded():
    model = models.load(FIXTURES / "gpt_oss_mxfp4", jnp.bfloat16, quantize="int8")
    formats = quantized_names(model)
    assert (formats["up_proj"], formats["q_proj"], formats["head"]) == ("mxfp4", "int8", "int8")
    assert model.cache_config(8, 1, 16).dtype == jnp.bfloat16


def test_loading_holds_one_matrix_at_a_time_as_it_is_stored(monkeypatch):
    sizes, read = [], StoredTensor.read

    def noting(*arguments):
        sizes.append((values := read(*arguments)).nbytes)
        return values

    monkeypatch.setattr(StoredTensor, "read", noting)
    model = models.load(FIXTURES / "gpt_oss", quantize="int8")
    assert max(sizes) == 48 * 24 * 2  # The embedding, in bfloat16.
    assert nbytes(model) < 0.45 * nbytes(fixture_model("gpt_oss"))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_mesh_splits_codes_and_scales(kind):
    mesh = jax.make_mesh((4,), ("model",), (kind,), devices=jax.devices("cpu"))
    folder, (tokens, _) = FIXTURES / "gpt_oss_mxfp4", expected("gpt_oss_mxfp4")
    model = models.load(folder, quantize="int4", mesh=mesh)
    for weight in filter(is_quantized, jax.tree.leaves(model.blocks[0].mlp, is_leaf=is_quantized)):
        assert weight.codes.addressable_shards[0].data.size == weight.codes.size // 4
    logits = decoded_logits(models.load(folder, quantize="int4"), tokens)
    assert_close(decoded_logits(model, tokens, mesh=mesh), logits)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3", exhaustive("qwen3_5_moe_fp8"), "deepseek_v3_fp8"])
def test_a_mesh_replicates_a_matrix_whose_groups_do_not_divide(name):
    mesh, (tokens, _) = jax.make_mesh((4,), ("model",), devices=jax.devices("cpu")), expected(name)
    model, alone = (models.load(FIXTURES / name, quantize="int4", mesh=m) for m in (mesh, None))
    assert_close(decoded_logits(model, tokens, mesh=mesh), decoded_logits(alone, tokens), atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt_oss_mxfp4", "deepseek_v3_fp8"])
def test_lora_trains_on_top_and_is_saved_as_plain_weights(name, tmp_path):
    model, (tokens, _) = models.load(FIXTURES / name, quantize="int8"), expected(name)
    for block in model.blocks:
        block.attention.q_proj = lora(block.attention.q_proj)

    def loss(model):
        logits = model.forward(tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    gradient = nnx.jit(nnx.grad(loss, argnums=nnx.DiffState(0, nnx.LoRAParam)))
    slopes = gradient(model)
    jax.tree.map(assert_close, slopes, gradient(widened(model)))
    before = loss(model)
    nnx.Optimizer(model, optax.sgd(1e-4), wrt=nnx.LoRAParam).update(model, slopes)
    assert loss(model) < before

    models.save(model, tmp_path, like=FIXTURES / name)
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())
    assert_close(models.load(tmp_path).forward(tokens), model.forward(tokens))


def test_no_optimizer_takes_codes_for_parameters():
    model = models.load(FIXTURES / "qwen3", quantize="int8")
    assert {leaf.ndim for leaf in jax.tree.leaves(nnx.state(model, nnx.Param))} == {1}


def test_each_rounding_is_a_model_of_its_own_to_the_cache():
    options = [{}, {"quantize": "int8"}, {"quantize": "int8", "dtype": jnp.bfloat16}]
    texts = {models.load(FIXTURES / "qwen3", **each)._jaxkv_architecture() for each in options}
    assert len(texts - {None}) == 3


def test_fp8_with_short_last_tiles_and_transposed_experts(tmp_path):
    """As DeepSeek-V3's 576 latent features in tiles of 128, and as Qwen3-VL's stacks."""
    folder = shutil.copytree(FIXTURES / "qwen3_vl_moe", tmp_path / "fp8")
    plain, random, stored = load_file(folder / "model.safetensors"), np.random.default_rng(0), {}
    for name, weight in plain.items():
        stored[name] = weight
        if "language_model" in name and "proj" in name:
            if weight.ndim == 3 and weight.shape[1] != (24 if "gate_up" in name else 6):
                weight = weight.mT
            grid = *weight.shape[:-2], -(-weight.shape[-2] // 5), -(-weight.shape[-1] // 16)
            stored[name] = np.ascontiguousarray(weight).astype(jnp.float8_e4m3fn)
            stored[f"{name}_scale_inv"] = scales = random.uniform(0.5, 2, grid).astype(np.float32)
            scales = scales.repeat(5, -2).repeat(16, -1)[
                ..., : weight.shape[-2], : weight.shape[-1]
            ]
            plain[name] = stored[name].astype(np.float32) * scales
    save_file(plain, folder / "model.safetensors")
    with pytest.warns(UserWarning, match="text model only"):
        exact = models.load(folder)
        save_file(stored, folder / "model.safetensors")
        edit_config(
            folder, quantization_config={"quant_method": "fp8", "weight_block_size": [5, 16]}
        )
        model = models.load(folder)
    assert quantized_names(model)["gate_proj"] == "fp8"
    jax.tree.map(
        np.testing.assert_allclose, jax.tree.leaves(widened(model)), jax.tree.leaves(exact)
    )


def test_fp8_as_autofp8_names_its_scales(tmp_path):
    folder = shutil.copytree(FIXTURES / "ministral3_fp8", tmp_path / "fp8")
    stored = tensors_in(folder / "model.safetensors")
    renamed = {t.name.removesuffix("_inv"): t.read(t.stored_dtype) for t in stored}
    save_file(
        renamed | {"model.layers.0.self_attn.k_scale": np.ones(1)}, folder / "model.safetensors"
    )
    jax.tree.map(
        np.testing.assert_array_equal, models.load(folder), fixture_model("ministral3_fp8")
    )


def test_what_cannot_be_read_is_refused_by_name(tmp_path):
    with pytest.raises(ValueError, match=r"""quantize must be "int8", "int4" or None, got 'nf4'"""):
        models.load(FIXTURES / "qwen3", quantize="nf4")
    folder = shutil.copytree(FIXTURES / "qwen3_5_moe_fp8", tmp_path / "fp8")
    edit_config(
        folder, quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]}
    )
    assert_refused(folder, r"weight_scale_inv must have .* weight_block_size=\[128, 128\]")
    folder = shutil.copytree(FIXTURES / "gpt_oss_mxfp4", tmp_path / "mxfp4")
    scales = "model.layers.0.mlp.experts.down_proj_scales"
    edit_tensors(folder, lambda stored: {scales: stored[scales][..., :1].copy()})
    assert_refused(folder, r"down_proj_blocks must be U8\[experts, outputs, n, 16\]")
    edit_tensors(folder, lambda stored: {scales: None})
    assert_refused(folder, "down_proj_blocks must be one of .* beside its scales, got U8")
