"""The fixture checkpoints, which make_fixtures.py and make_variants.py wrote with transformers."""

import functools
import json
import re
import warnings
from pathlib import Path

import chex
import jax
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

from jaxkv import models

FIXTURES = Path(__file__).parent / "fixtures"
ADDED_SINCE_THE_RELEASE = "qwen3_5_moe", "gemma4_moe", "lfm3", "phi3", "granite", "ministral3"
TEXT_MODELS = [
    *("llama3", "llama_linear", "mistral", "smollm3", "olmo3", "gemma2", "gemma3", "gemma4"),
    *("qwen2", "qwen3", "qwen3_moe", "qwen3_5", "lfm2", "gpt_oss", "deepseek_v3", "gpt2"),
    *ADDED_SINCE_THE_RELEASE,
]
MULTIMODAL_MODELS = [
    *("gemma3_vision", "gemma4_vision", "gemma4_unified", "ministral3_vision"),
    *("qwen3_5_vision", "qwen3_5_moe_vision", "qwen3_vl", "qwen3_vl_moe"),
]
QUANTIZED_MODELS = ["gpt_oss_mxfp4", "qwen3_5_moe_fp8", "deepseek_v3_fp8", "ministral3_fp8"]


@functools.cache
def fixture_model(name):
    return models.load(FIXTURES / name)


def expected(name):
    """`tokens[2, 24]`, and transformers' logits for them."""
    tensors = load_file(FIXTURES / name / "expected.safetensors")
    return tensors["tokens"], tensors["logits"]


def assert_close(actual, desired, atol=1e-4):
    chex.assert_tree_all_finite(actual)
    chex.assert_trees_all_close(actual, desired, atol=atol, rtol=0)


def no_warning():
    return warnings.catch_warnings(action="error", category=UserWarning)


def edit_config(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def edit_tensors(folder, edit):
    path = folder / "model.safetensors"
    stored = load_file(path)
    save_file({k: v for k, v in (stored | edit(stored)).items() if v is not None}, path)


def assert_refused(source, message, **options):
    with pytest.raises(models.CheckpointError, match=message) as caught:
        models.load(source, **options)
    assert "\n" not in str(caught.value)


def rename_tensors(folder, pattern, replacement):
    def renamed(stored):
        return dict.fromkeys(stored) | {
            re.sub(pattern, replacement, k): v for k, v in stored.items()
        }

    edit_tensors(folder, renamed)


def copy_of(model):
    return jax.tree.map(lambda weight: weight, model)


def lora(base, rank=2):
    """Round a projection, with an update as large as a long training's."""
    outputs, inputs = base.weight.shape

    def normal(key, shape, dtype):
        return np.random.default_rng(shape).normal(0, 0.2, shape).astype(dtype)

    options = {"a_initializer": normal, "b_initializer": normal, "rngs": nnx.Rngs(0)}
    return nnx.LoRA(inputs, rank, outputs, base_module=base, **options)


def _named(architecture):
    return lambda folder: edit_config(folder, architectures=[architecture])


def _holding(*names):
    extra = dict.fromkeys(names, np.ones(4, np.float32))
    return lambda folder: edit_tensors(folder, lambda stored: extra)


def _base_model(folder):
    edit_config(folder, architectures=["Qwen3Model"])
    rename_tensors(folder, r"^model\.", "")


def _adapter_weights(folder, b=1):
    prefix = "base_model.model.model.layers.0.mlp.up_proj"
    weights = {
        f"{prefix}.lora_A.weight": np.ones((2, 24), np.float32),
        f"{prefix}.lora_B.weight": np.full((40, 2), b, np.float32),
    }
    save_file(weights, folder / "adapter_model.safetensors")


def _untrained_adapter(folder):
    config = {"peft_type": "LORA", "r": 2, "target_modules": r".*\.0\.mlp\.up_proj"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    _adapter_weights(folder, b=0)


# Changes to the qwen3 fixture that leave transformers' logits alone, and our warning of each.
TRAINERS = {
    "FSDP's class": (_named("FSDPQwen3ForCausalLM"), None),
    "TRL's class": (_named("AutoModelForCausalLMWithValueHead"), None),
    "torch.compile's class": (_named("OptimizedModule"), None),
    "the base model alone": (_base_model, None),
    "Lightning's prefix": (lambda folder: rename_tensors(folder, "^", "model."), None),
    "a value head": (_holding("v_head.summary.weight"), "another head .*v_head.summary.weight"),
    "rotary tables": (
        _holding("model.rotary_emb.inv_freq", "model.layers.0.self_attn.rotary_emb.cos_cached"),
        "skipping .*cos_cached.*inv_freq",
    ),
    "an adapter's weights alone": (_adapter_weights, "leftover adapter_model.safetensors"),
    "an untrained adapter": (_untrained_adapter, "leftover adapter_config.json"),
}
