"""PEFT's LoRA folders, against the logits that PEFT gives them."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxkv import models
from tests.models.checkpoints import FIXTURES, assert_close, assert_refused, expected, no_warning

WEIGHTS = "adapter_model.safetensors"


def adapter_of(name, tmp_path, **changes):
    folder = shutil.copytree(FIXTURES / name, tmp_path / name)
    settings = json.loads((folder / "adapter_config.json").read_text())
    settings["base_model_name_or_path"] = str(FIXTURES / settings["base_model_name_or_path"])
    (folder / "adapter_config.json").write_text(json.dumps(settings | changes))
    return folder


@pytest.mark.parametrize("name", ["qwen3_lora", "phi3_dora", "gpt2_lora"])
def test_an_adapter_is_merged_with_its_scales(name, tmp_path):
    folder, (tokens, logits) = adapter_of(name, tmp_path), expected(name)
    with no_warning():
        model = models.load(folder)
    assert_close(model.forward(tokens), logits)
    assert np.abs(logits - expected(name.partition("_")[0])[1]).max() > 0.1
    models.save(model, tmp_path / "merged", like=folder)
    assert_close(models.load(tmp_path / "merged").forward(tokens), logits)


def test_an_adapter_is_merged_before_the_weights_are_rounded(tmp_path):
    folder = adapter_of("qwen3_lora", tmp_path)
    shutil.copy(FIXTURES / "qwen3/config.json", folder)  # As some trainers do.
    exact, rounded = (
        models.load(folder, quantize=each).blocks[0].attention.q_proj.weight.get_value()
        for each in (None, "int8")
    )
    assert_close(rounded.dequantize(), exact, atol=np.abs(exact).max() / 250)
    assert models.load_config(folder) == models.load_config(FIXTURES / "qwen3")


def test_an_adapter_may_bring_a_larger_vocabulary(tmp_path):
    """PEFT saves each table three times then, and one of them is the untrained one."""
    folder, table = adapter_of("phi3_dora", tmp_path), np.ones((50, 32), np.float32)
    copies = {"": table, ".modules_to_save": table, ".original_module": 0 * table}
    tables = {
        f"base_model.model.{name}{copy}.weight": values
        for name in ("model.embed_tokens", "lm_head")
        for copy, values in copies.items()
    }
    save_file(load_file(folder / WEIGHTS) | tables, folder / WEIGHTS)
    models.save(models.load(folder), tmp_path / "merged", like=folder)
    np.testing.assert_array_equal(models.load(tmp_path / "merged").head.weight[...], table)


def test_factors_of_what_the_base_model_never_reads_are_skipped(tmp_path):
    settings = {"peft_type": "LORA", "base_model_name_or_path": str(FIXTURES / "gemma4")}
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings))
    name = "base_model.model.model.layers.5.self_attn.k_proj.lora_{}.weight"
    save_file({name.format(role): np.ones((2, 2)) for role in "AB"}, tmp_path / WEIGHTS)
    tokens, logits = expected("gemma4")
    assert_close(models.load(tmp_path).forward(tokens), logits)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type must be LORA, got 'IA3'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa' is not supported"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens=.* merge_and_unload"),
        ({"lora_alpha": "big"}, "adapter_config.json: lora_alpha"),
        ({"alpha_pattern": {"(": 1}}, "adapter_config.json: missing"),
        (
            {"base_model_name_or_path": "/gone"},
            "must name its base model: there is no folder /gone",
        ),
        ({"base_model_name_or_path": str(FIXTURES / "phi3")}, "adapter_model.safetensors: the"),
    ],
)
def test_an_adapter_that_cannot_be_followed_is_refused(changes, message, tmp_path):
    assert_refused(adapter_of("qwen3_lora", tmp_path, **changes), message)


def test_weights_that_are_lacking_or_left_over_are_refused(tmp_path):
    folder = adapter_of("qwen3_lora", tmp_path)
    stored, prefix = load_file(folder / WEIGHTS), "base_model.model.model.layers.0.self_attn.q_proj"
    save_file(stored | {f"{prefix}.lora_E": np.ones(2, np.float32)}, folder / WEIGHTS)
    assert_refused(folder, "holds the tensor .*lora_E")
    del stored[f"{prefix}.lora_B.weight"]
    save_file(stored, folder / WEIGHTS)
    assert_refused(folder, "is for another model, since layers.0.self_attn.q_proj.weight")
    (folder / WEIGHTS).rename(folder / "adapter_model.bin")
    assert_refused(folder, "has no adapter_model.safetensors. A pickle")
