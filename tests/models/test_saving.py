"""`models.save`, read back by `load`. test_transformers.py has transformers read it."""

import itertools
import json
import os
import shutil
import tracemalloc

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

from jaxkv import models
from jaxkv.models.checkpoint import saving
from jaxkv.models.checkpoint.tensors import list_tensors
from jaxkv.nnx import Rope
from tests.models.checkpoints import (
    FIXTURES,
    MULTIMODAL_MODELS,
    TEXT_MODELS,
    assert_close,
    copy_of,
    edit_config,
    edit_tensors,
    expected,
    fixture_model,
    lora,
    no_warning,
)

QWEN3 = FIXTURES / "qwen3"


class Applied(nnx.Module):
    """An adapter of a user's own."""

    def __init__(self, base, function):
        self.base, self.update, self.function = base, lora(base), function

    def __call__(self, x):
        return self.base(x) + self.function(x @ self.update.lora_a[...]) @ self.update.lora_b[...]


@pytest.fixture
def like(tmp_path):
    folder = shutil.copytree(QWEN3, tmp_path / "like")
    (folder / "additional_chat_templates").mkdir()
    for name in "tokenizer.json", "generation_config.json", "additional_chat_templates/rag.jinja":
        (folder / name).write_text(name)
    return folder


def contents(folder):
    return {
        path.relative_to(folder).as_posix(): path.is_file() and path.read_bytes()
        for path in folder.rglob("*")
    }


def stored(folder):
    tensors = list_tensors(folder).items()
    return {name: (tensor.dtype, tensor.as_stored().tobytes()) for name, tensor in tensors}


@pytest.mark.filterwarnings("ignore:loading the text model")
@pytest.mark.parametrize("name", [*TEXT_MODELS, *MULTIMODAL_MODELS])
def test_a_checkpoint_comes_back_bit_for_bit(name, tmp_path):
    fields = json.loads((FIXTURES / name / "config.json").read_text())
    models.save(fixture_model(name), tmp_path, like=FIXTURES / name, dtype=fields["dtype"])
    assert stored(tmp_path) == stored(FIXTURES / name)
    assert models.load_config(tmp_path) == fixture_model(name).config


def test_the_folder_has_likes_files_and_a_config_that_tells_the_truth(like, tmp_path):
    edit_config(like, architectures=["FSDPQwen3ForCausalLM"], torch_dtype="bfloat16")
    edit_tensors(like, lambda t: {"lm_head.weight": -t["model.embed_tokens.weight"]})
    with pytest.warns(UserWarning, match="both are used"):
        model = models.load(like)
    out = tmp_path / "runs" / "out"
    with no_warning():
        models.save(model, out, like=like)
        chex.assert_trees_all_equal(models.load(out), model)
    assert set(contents(out)) == set(contents(like)) - {"expected.safetensors"}
    assert (out / "tokenizer.json").read_text() == "tokenizer.json"
    assert len({path.stat().st_mode for path in out.glob("*.*")}) == 1
    fields = json.loads((out / "config.json").read_text())
    assert fields["architectures"] == ["Qwen3ForCausalLM"]
    assert fields["dtype"] == fields["torch_dtype"] == "float32"


def test_adapters_of_every_kind_are_merged(tmp_path):
    model, (tokens, logits) = copy_of(fixture_model("llama3")), expected("llama3")
    attention, mlp = model.blocks[0].attention, model.blocks[0].mlp
    rngs, normal = nnx.Rngs(0), nnx.initializers.normal(0.2)
    attention.q_proj = lora(attention.q_proj)
    attention.k_proj = nnx.LoRA(24, 2, 16, b_initializer=normal, rngs=rngs)
    inner, attention.v_proj = lora(attention.v_proj), lora(attention.v_proj, rank=3)
    attention.v_proj.base_module = inner
    mlp.up_proj = nnx.LoRALinear(24, 40, lora_rank=2, b_initializer=normal, rngs=rngs)
    mlp.gate_proj = nnx.Linear(24, 40, bias_init=normal, rngs=rngs)
    mlp.down_proj = Applied(mlp.down_proj, lambda x: 4 * x)
    model.head = lora(model.head)
    with jax.numpy_rank_promotion("allow"):
        models.save(model, tmp_path, like=FIXTURES / "llama3")
        tuned = model.forward(tokens)
    assert np.abs(tuned - logits).max() > 1
    assert_close(models.load(tmp_path).forward(tokens), tuned)


def test_sixteen_bits_round_a_merged_matrix_once_and_a_trained_norm_never(tmp_path):
    model = models.load(FIXTURES / "gemma3", jnp.bfloat16)
    model.norm.scale[...] += 1e-4
    up = model.blocks[0].mlp.up_proj = lora(model.blocks[0].mlp.up_proj)
    a, b, base = (np.float32(w[...]) for w in (up.lora_a, up.lora_b, up.base_module.weight))
    for asked, dtype in (jnp.bfloat16, jnp.bfloat16), (None, jnp.float32):
        models.save(model, tmp_path, like=FIXTURES / "gemma3", dtype=asked)
        loaded = models.load(tmp_path)
        merged = np.float32((base + (a @ b).T).astype(dtype))
        assert_close(loaded.blocks[0].mlp.up_proj.weight[...], merged, atol=1e-7)
        assert_close(loaded.norm.scale[...], model.norm.scale[...], atol=1e-7)


@pytest.mark.parametrize(
    ("path", "change", "message"),
    [
        ("mlp.up_proj", lambda m: Applied(m, jax.nn.relu), "no matrix computes .* Applied"),
        ("mlp.up_proj", lambda m: Applied(m, lambda x: x.cumsum(-2)), "no matrix computes"),
        (
            "mlp.up_proj",
            lambda m: nnx.Sequential(nnx.Dropout(0.1, rngs=nnx.Rngs(0)), m),
            "no matrix computes .* dropout",
        ),
        (
            "mlp.up_proj",
            lambda m: nnx.Linear(24, 40, bias_init=nnx.initializers.ones, rngs=nnx.Rngs(0)),
            "it adds a bias",
        ),
        ("mlp.up_proj", lambda m: nnx.Linear(24, 8, rngs=nnx.Rngs(0)), r"its weight .*\(40, 24\)"),
        ("mlp", nnx.Sequential, "only projections are merged: expected MLP, got Sequential"),
        ("attention.rope", lambda rope: Rope(7.0), r"by config.json .* got Rope\(theta=7.0"),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(tmp_path, path, change, message):
    model = copy_of(fixture_model("qwen3"))
    *parent, name = path.split(".")
    owner = getattr(model.blocks[1], *parent) if parent else model.blocks[1]
    setattr(owner, name, change(getattr(owner, name)))
    with pytest.raises(models.CheckpointError, match=f"blocks.1.{path} cannot be saved: {message}"):
        models.save(model, tmp_path / "new" / "folder", like=QWEN3)
    assert not contents(tmp_path)


def test_mistakes_are_named(like, tmp_path):
    model, out = copy_of(fixture_model("qwen3")), tmp_path / "out"
    with pytest.raises(models.CheckpointError, match="qk_norm is False there and True here"):
        models.save(model, out, like=FIXTURES / "mistral")
    with pytest.raises(TypeError, match="have no values"):
        models.save(jax.eval_shape(lambda: model), out, like=like)
    with pytest.raises(TypeError, match=r"must be a jaxkv\.models\.Decoder, got State"):
        models.save(nnx.state(model), out, like=like)
    with pytest.raises(OSError, match=r"cannot save the model to .*config\.json"):
        models.save(model, like / "config.json", like=like)
    model.embedding.weight.set_value(np.full((48, 24), 1e6, np.float32))
    with pytest.raises(models.CheckpointError, match=r"embed_tokens\.weight overflows float16"):
        models.save(model, out, like=like, dtype=jnp.float16)
    assert not out.exists()
    model.norm.scale.set_value(np.full(24, np.nan, np.float32))
    with pytest.warns(UserWarning, match=r"NaN .* model.norm.weight"):
        models.save(model, out, like=like)


def test_nothing_stale_is_read_and_nothing_else_is_lost(like, tmp_path, monkeypatch):
    out = shutil.copytree(FIXTURES / "llama3", tmp_path / "out")
    for name in "notes.txt", "chat_template.jinja", "adapter_config.json":
        (out / name).write_text(name)
    model = fixture_model("qwen3")
    with pytest.warns(UserWarning, match=r"moved adapter_config.json, chat_template.jinja to"):
        models.save(model, out, like=like)
    assert [path.name for path in out.glob("model*")] == ["model.safetensors"]
    assert (out / "notes.txt").exists() and not (out / "chat_template.jinja").exists()
    assert next(out.glob("replaced-*/chat_template.jinja")).read_text() == "chat_template.jinja"

    monkeypatch.setattr(saving, "_SHARD_BYTES", 20_000)
    with no_warning():
        models.save(model, out, like=like)
    assert len(list(out.glob("model-*"))) == 3 and not (out / "model.safetensors").exists()
    chex.assert_trees_all_equal(models.load(out), model)


def test_saving_over_like_keeps_its_value_head(like, tmp_path):
    edit_tensors(like, lambda t: {"v_head.summary.weight": np.float32([[1, 2]])})
    model = jax.tree.map(np.negative, fixture_model("qwen3"))
    models.save(model, tmp_path / "out", like=like)
    assert "v_head.summary.weight" not in stored(tmp_path / "out")
    names = set(contents(like))
    models.save(model, like, like=like)
    assert set(contents(like)) == names
    assert load_file(like / "model.safetensors")["v_head.summary.weight"].tolist() == [[1, 2]]
    with pytest.warns(UserWarning, match="v_head"):
        chex.assert_trees_all_equal(models.load(like), model)


@pytest.mark.parametrize(
    ("function", "error"), [("fsync", OSError(28, "No space")), ("replace", KeyboardInterrupt())]
)
def test_a_failure_at_any_point_leaves_the_old_files(like, tmp_path, monkeypatch, function, error):
    out = shutil.copytree(FIXTURES / "llama3", tmp_path / "out")
    (out / "additional_chat_templates").mkdir()
    before, real = contents(out), getattr(os, function)

    def failing(countdown):
        def call(*args):
            real(*args)
            if next(countdown) == 0:
                raise error

        return call

    for successes in itertools.count():
        monkeypatch.setattr(os, function, failing(itertools.count(successes, -1)))
        try:
            models.save(fixture_model("qwen3"), out, like=like)
            break
        except type(error):
            assert contents(out) == before
    assert successes >= 5


def test_a_model_on_a_mesh_is_gathered_a_shard_at_a_time(like, tmp_path, monkeypatch):
    edit_config(like, intermediate_size=2**15)
    size = {"up_proj": (2**15, 24), "gate_proj": (2**15, 24), "down_proj": (24, 2**15)}
    random = np.random.default_rng(0)
    wide = {
        f"model.layers.{layer}.mlp.{name}.weight": random.random(shape, np.float32)
        for layer in range(2)
        for name, shape in size.items()
    }
    edit_tensors(like, lambda t: wide)
    mesh = jax.make_mesh((2,), ("model",), devices=jax.devices("cpu")[:2])
    model = models.load(like, mesh=mesh)
    monkeypatch.setattr(saving, "_SHARD_BYTES", 2**20)
    models.save(models.load(like, mesh=mesh), tmp_path / "warm", like=like)
    tracemalloc.start()
    models.save(model, tmp_path / "out", like=like)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 0.5 * sum(weight.nbytes for weight in wide.values())
    chex.assert_trees_all_equal(models.load(tmp_path / "out"), models.load(like))
