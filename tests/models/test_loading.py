"""Checkpoints as people save them load, and what cannot be run faithfully is refused by name."""

import json
import shutil
import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

from jaxkv import models
from jaxkv.models.checkpoint import tensors
from tests.models.checkpoints import (
    FIXTURES,
    TRAINERS,
    assert_refused,
    edit_config,
    edit_tensors,
    fixture_model,
    no_warning,
    rename_tensors,
)

EMBEDDING = "model.embed_tokens.weight"
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def folder(tmp_path):
    """A copy of a tied Qwen3 in one file."""
    return shutil.copytree(FIXTURES / "qwen3", tmp_path / "model")


@pytest.fixture
def sharded(tmp_path):
    return shutil.copytree(FIXTURES / "llama3", tmp_path / "sharded")


def assert_loads_as_qwen3(source, **options):
    chex.assert_trees_all_equal(models.load(source, **options), fixture_model("qwen3"))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "mamba"}, "model_type must be one of llama, .* got 'mamba'"),
        ({"model_type": None}, "model_type must be one of"),
        ({"architectures": ["Qwen3ForSequenceClassification"]}, "Qwen3ForSequenceClassification"),
        ({"architectures": ["Qwen3BidirectionalModel"]}, "must be Qwen3ForCausalLM, got"),
        ({"quantization_config": {"quant_method": "awq"}}, r"quantization_config.* \(awq\)"),
        ({"auto_map": {"AutoModelForCausalLM": "mine.Looped"}}, "Qwen3ForCausalLM, got 'Looped'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "'dynamic' depends on the total"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "a factor for each of 4 pairs, got 0"),
        ({"rope_parameters": {"rope_type": "mrope", "factor": 4}}, "RoPE type .* got 'mrope'"),
        ({"rope_parameters": {"rope_type": "linear"}}, "factor must be a number, got None"),
        ({"rope_scaling": {"factor": 2}}, "factor needs a rope_type"),
        ({"rope_parameters": {"full_attention": None}}, "rope_parameters .* full_attention"),
        ({"rope_scaling": "linear"}, "rope_scaling must be an object"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor must be 1, got 0.5"),
        ({"use_bidirectional_attention": True}, "needs causal attention"),
        ({"hidden_act": "mish"}, "hidden_act .* got 'mish'"),
        ({"layer_types": ["full_attention"]}, "num_hidden_layers=2 types, got 1"),
        ({"layer_types": ["linear_attention"] * 2}, "got 'linear_attention'"),
        ({"layer_types": ["sliding_attention"] * 2}, "no sliding_window in use"),
        ({"hidden_size": "24"}, "hidden_size must be an integer, got '24'"),
        ({"tie_word_embeddings": "false"}, "must be true or false, got 'false'"),
        ({"num_key_value_heads": 3}, "multiple of num_kv_heads=3, got 4"),
        ({"tie_word_embeddings": False}, "lacks the tensor lm_head.weight"),
        (
            {"num_hidden_layers": 1, "layer_types": None},
            "holds the tensors model.layers.1.* 8 more",
        ),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(folder, fields, message):
    edit_config(folder, **fields)
    assert_refused(folder, message)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: {UP: None}, f"lacks the tensor {UP}"),
        (lambda t: {UP: t[UP].T.copy()}, rf"{UP} must have shape \(40, 24\), got \(24, 40\)"),
        (lambda t: {UP: t[UP].astype(np.int8)}, f"{UP} .* got I8"),
        (lambda t: {"adapter.weight": t[UP]}, "holds the tensor adapter.weight"),
        (lambda t: {"lm_head.bias": t[UP][0]}, "holds the tensor lm_head.bias"),
        (lambda t: {UP.replace("weight", "lora_A.weight"): t[UP]}, "holds the tensor .*lora_A"),
        (lambda t: {f"module.{UP}": -t[UP]}, "name the same weight"),
        (lambda t: {"lm_head.weight": t[EMBEDDING].astype(np.int8)}, "lm_head.weight .* got I8"),
        (lambda t: {UP: np.full_like(t[UP], 1e6)}, f"{UP} overflows float16"),
    ],
)
def test_a_wrong_tensor_is_refused(folder, edit, message):
    edit_tensors(folder, edit)
    assert_refused(folder, message, dtype=jnp.float16)


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("model.safetensors", lambda data: data[:-1], "model.safetensors is truncated"),
        ("model.safetensors", lambda data: data[:100], "model.safetensors is truncated"),
        ("model.safetensors", lambda data: b"", "model.safetensors is truncated"),
        ("model.safetensors", lambda data: b"version https://git-lfs.github.com", "git lfs pull"),
        ("config.json", lambda data: data[:-9], "config.json is not valid JSON: .* line"),
        ("config.json", lambda data: b"[]", "must hold a JSON object, got list"),
    ],
)
def test_a_damaged_file_is_refused(folder, name, edit, message):
    (folder / name).write_bytes(edit((folder / name).read_bytes()))
    assert_refused(folder, message)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"is_causal": False}, "needs causal attention"),
        ({"transformers_weights": "other.safetensors"}, "must be in model.safetensors"),
        ({"rope_scaling": {"full_attention": {"rope_type": "dynamic"}}}, "nested by layer type"),
        ({"rope_scaling": {"rope_type": "default", "type": "dynamic"}}, "must agree"),
    ],
)
def test_a_field_that_would_change_the_model_is_not_ignored(folder, fields, message):
    edit_config(folder, **fields)
    assert_refused(folder, message)


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("gemma4", {"enable_moe_block": True}, "use_double_wide_mlp is not supported beside"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "needs causal attention"),
        ("gemma4", {"num_kv_shared_layers": 5}, "leaves a type of layer with none to share"),
        ("gemma4", {"num_kv_shared_layers": 9}, "leaves a type of layer with none to share"),
        ("gemma4", {"per_layer_config": {"2": {"hidden_size": 8}}}, "only the heads, got hidden"),
        ("gemma4", {"vocab_size_per_layer_input": 40}, "must equal vocab_size, got 40"),
        ("gemma4", {"rope_parameters": {"rope_theta": 9.0}}, "must be nested under"),
        ("qwen3_5", {"model_type": "qwen3_next"}, "got 'qwen3_next'"),
        ("qwen3_5", {"attn_output_gate": False}, "attn_output_gate=False is not supported"),
        ("qwen3_5", {"hidden_act": "gelu"}, "hidden_act must be silu"),
        ("gpt_oss", {"quantization_config": {"quant_method": "gptq"}}, r"quantised \(gptq\)"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func must be 'sigmoid'"),
        ("deepseek_v3", {"attention_bias": True}, "attention_bias=True is not supported"),
        ("qwen3_moe", {"num_experts_per_tok": 6}, "top_k"),
        ("qwen3_moe", {"num_local_experts": 10**8}, "num_experts must be at most 4096"),
        ("lfm2", {"block_ffn_dim_multiplier": 1e308}, "infinity"),
        ("qwen3_5", {"rope_parameters": {"partial_rotary_factor": 0.01}}, "must not be empty"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers must list 2 layers, got 1"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention=True is not supported"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"n_layer": 10**9}, "n_layer must be at most 4096"),
    ],
)
def test_a_variant_that_is_not_implemented_is_refused_by_name(name, fields, message, tmp_path):
    shutil.copy(FIXTURES / name / "config.json", tmp_path)
    edit_config(tmp_path, **fields)
    assert_refused(tmp_path, message)


def fused_experts(stored):
    def stack(prefix, name):
        return np.stack([stored[f"{prefix}.{n}.{name}.weight"] for n in range(8)])

    edits = dict.fromkeys(name for name in stored if ".experts." in name)
    for prefix in "model.layers.1.mlp.experts", "model.layers.2.mlp.experts":
        halves = stack(prefix, "gate_proj"), stack(prefix, "up_proj")
        edits[f"{prefix}.gate_up_proj"] = np.concatenate(halves, axis=1)
        edits[f"{prefix}.down_proj"] = stack(prefix, "down_proj")
    return edits


def holding(name):
    return lambda stored: {name: np.ones(4, np.float32)}


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("deepseek_v3", fused_experts),
        ("deepseek_v3", holding("model.layers.3.eh_proj.weight")),
        ("gemma4", holding("model.layers.3.self_attn.k_proj.weight")),
        ("gpt2", holding("h.0.attn.bias")),
    ],
    ids=["fused experts", "a drafting layer", "a sharing layer's K", "a causal mask"],
)
def test_other_forms_of_a_familys_tensors_load_alike(name, edit, tmp_path):
    folder = shutil.copytree(FIXTURES / name, tmp_path / "model")
    edit_tensors(folder, edit)
    with no_warning():
        chex.assert_trees_all_equal(models.load(folder), fixture_model(name))


def test_custom_code_is_not_ignored(folder):
    edit_config(folder, auto_map={"AutoModel": "mine.Model"})
    with pytest.warns(UserWarning, match="own code"):
        models.load_config(folder)


@pytest.mark.parametrize("name", TRAINERS)
def test_a_checkpoint_as_a_trainer_saves_it(folder, name):
    change, warning = TRAINERS[name]
    change(folder)
    with pytest.warns(UserWarning, match=warning) if warning else no_warning():
        assert_loads_as_qwen3(folder)


@pytest.mark.parametrize(
    ("plain", "wrapped"),
    [
        ("^", "_orig_mod."),
        ("^", "module._orig_mod."),
        ("^", "pretrained_model."),
        ("^", "base_model.model."),
        (r"(?=mlp\.|self_attn\.)", "_fsdp_wrapped_module._checkpoint_wrapped_module."),
    ],
)
def test_the_names_of_wrappers_are_dropped(folder, plain, wrapped):
    rename_tensors(folder, plain, wrapped)
    assert_loads_as_qwen3(folder)


def test_a_head_that_differs_is_untied_whatever_the_config_says(folder):
    edit_tensors(folder, lambda t: {"lm_head.weight": -t[EMBEDDING]})
    with pytest.warns(UserWarning, match="both are used"):
        model = models.load(folder)
    assert not model.config.tie_embeddings
    np.testing.assert_array_equal(model.head.weight[...], -model.embedding.weight[...])


def test_an_adapter_that_would_change_the_logits_is_refused(folder):
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    (folder / "adapter_model.bin").touch()
    assert_refused(folder, "holds an adapter, .* remove adapter_config.json")
    update = {"base_model.model.lm_head.lora_B.weight": np.ones((48, 2), np.float32)}
    save_file(update, folder / "adapter_model.safetensors")
    assert_refused(folder, "holds an adapter, .* remove adapter_config.json")
    (folder / "config.json").unlink()
    assert_refused(folder, "must name its base model: got None")


def test_a_pickle_is_never_loaded(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert_refused(folder, "Only safetensors are read")


def test_a_missing_shard_is_named(sharded):
    shard = sorted(sharded.glob("model-*"))[1]
    shard.unlink()
    assert_refused(sharded, f"lacks {shard.name}")


def test_shards_must_not_overlap_or_leave_the_folder(sharded):
    first, second, *_ = sorted(sharded.glob("model-*"))
    shutil.copy(first, second)
    assert_refused(sharded, "is in both")
    (sharded / tensors.INDEX_FILE).write_text(json.dumps({"weight_map": {UP: "../other"}}))
    assert_refused(sharded, "must name files beside it, got '../other'")


def test_a_wrong_path_or_argument_is_explained(folder):
    assert_refused(folder / "typo", "there is no folder .*typo")
    assert_refused("./typo", r"there is no folder \./typo")
    assert_refused("a/mistyped/folder", "neither a folder nor a hub name")
    assert_refused(folder / "config.json", "is a file: pass the folder")
    assert_refused(folder.parent, "has no config.json")
    assert_refused(folder, "revision='v2' needs a hub name", revision="v2")
    with pytest.raises(ValueError, match="float32, bfloat16, float16, got int8"):
        models.load(folder, jnp.int8)


@pytest.mark.parametrize(
    "edit",
    [
        lambda t: {"lm_head.weight": t[EMBEDDING].copy()},
        lambda t: {"lm_head.weight": t[EMBEDDING], EMBEDDING: None},
        lambda t: {UP: t[UP].astype(np.float64)},
    ],
    ids=["head and embedding", "head alone", "mixed dtypes"],
)
def test_other_ways_to_store_the_same_weights(folder, edit):
    edit_tensors(folder, edit)
    assert_loads_as_qwen3(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(folder, encoding):
    path = folder / "config.json"
    path.write_text(path.read_text(), encoding, newline="\r\n")
    assert_loads_as_qwen3(str(folder))


def test_tensors_larger_than_a_chunk(monkeypatch):
    whole = fixture_model("qwen3")
    monkeypatch.setattr(tensors, "_CHUNK", 170)
    chex.assert_trees_all_equal(models.load(FIXTURES / "qwen3"), whole)


@pytest.mark.parametrize("progress", [True, False])
def test_progress_shows_on_a_terminal(folder, capsys, monkeypatch, progress):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    models.load(folder, progress=progress)
    assert ("Loading weights" in capsys.readouterr().err) == progress


PEAK = """
import re, sys, jax, jaxkv.models

def resident(field):
    return 1024 * int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1])

jaxkv.models.load(sys.argv[1], "bfloat16")
before = resident("VmRSS")
model = jaxkv.models.load(sys.argv[2], "bfloat16")
print((resident("VmHWM") - before) / sum(weight.nbytes for weight in jax.tree.leaves(model)))
"""


@pytest.mark.slow
@pytest.mark.skipif(
    sys.platform != "linux" or jax.default_backend() != "cpu", reason="reads host memory in /proc"
)
def test_loading_peaks_near_the_loaded_size(folder):
    """The worst case: nearly all is in one tensor, which the file holds at twice the size."""
    edit_config(folder, vocab_size=2**21)
    edit_tensors(folder, lambda t: {EMBEDDING: np.ones((2**21, 24), np.float32)})
    command = [sys.executable, "-c", PEAK, FIXTURES / "qwen3", folder]
    assert 0.9 < float(subprocess.check_output(command)) < 1.5
