"""What `LLM` makes of quantised weights, of an adapter, and of a device that is full."""

import json
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

import jaxkv
from jaxkv import models
from jaxkv.cli import main
from tests.llm import tiny

PROMPT = "a prompt that fills more than one block"


@pytest.mark.slow
def test_quantised_weights_generate_what_they_score_and_keep_their_own_files(
    checkpoint, llm, tmp_path, capsys
):
    small = jaxkv.LLM(checkpoint, quantize="int4", memory=tiny.MEMORY)
    completion, prompt = small.generate(PROMPT, 4, stop_tokens=[]), small.encode(PROMPT)
    logits = small.model.forward([prompt + completion.tokens])[0, len(prompt) - 1 : -1]
    assert logits.argmax(-1).tolist() == completion.tokens
    small.save_cache(tmp_path / "cache")
    with pytest.raises(jaxkv.CacheError, match="fingerprint"):
        llm.restore_cache(tmp_path / "cache")
    options = "--quantize", "int4", "--memory", tiny.MEMORY, "--cache", str(tmp_path / "cache")
    main(["generate", str(checkpoint), PROMPT, "--max-new-tokens", "1", "--json", *options])
    assert json.loads(capsys.readouterr().out)["cached_tokens"] >= 16


def test_the_pool_has_the_dtype_that_quantised_weights_are_multiplied_in(checkpoint):
    llm = jaxkv.LLM(checkpoint, jnp.bfloat16, quantize="int8", memory=tiny.MEMORY)
    assert llm._served.config.dtype == jnp.bfloat16
    with pytest.raises(ValueError, match="quantize is for a checkpoint"):
        jaxkv.LLM(llm.model, quantize="int8", tokenizer=checkpoint)


def test_an_adapter_gets_its_own_tokenizer_or_else_that_of_its_base(checkpoint, tmp_path):
    settings = {"peft_type": "LORA", "lora_alpha": 2, "base_model_name_or_path": str(checkpoint)}
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings))
    base = models.load(checkpoint).blocks[0].mlp.up_proj.weight[...]
    name, (outputs, inputs) = "base_model.model.model.layers.0.mlp.up_proj.lora", base.shape
    factors = {"A": np.ones((1, inputs), np.float32), "B": np.ones((outputs, 1), np.float32)}
    stored = {f"{name}_{role}.weight": factor for role, factor in factors.items()}
    save_file(stored, tmp_path / "adapter_model.safetensors")
    llm = jaxkv.LLM(tmp_path, memory=tiny.MEMORY)
    np.testing.assert_allclose(llm.model.blocks[0].mlp.up_proj.weight[...], base + 2)
    assert llm.tokenizer.chat_template == tiny.TEMPLATE
    for file in checkpoint.glob("tokenizer*"):
        shutil.copy(file, tmp_path)
    (tmp_path / "chat_template.jinja").write_text("tuned")
    assert jaxkv.LLM(tmp_path, memory=tiny.MEMORY).tokenizer.chat_template == "tuned"


def test_a_full_device_frees_its_pool_before_it_restores_another(llm, tmp_path, monkeypatch):
    llm.generate(PROMPT, 1)
    llm.save_cache(tmp_path / "cache")
    worker, restore, had_a_pool = llm._served.engine.worker, jaxkv.restore, []

    def noting(*arguments, **options):
        had_a_pool.append(worker.has_cache)
        return restore(*arguments, **options)

    monkeypatch.setattr(jaxkv, "restore", noting)
    for free in 2**30, 2**10:
        monkeypatch.setattr("jaxkv.llm.served.free_bytes", lambda _, free=free: free)
        llm.restore_cache(tmp_path / "cache")
        llm.generate(PROMPT, 1)
        assert llm.usage.cached_tokens >= 16
    assert had_a_pool == [True, False]
