"""Writes the fixtures with transformers, so that the tests need no torch.

Run it by path, in an environment with torch and transformers 5.
"""

import copy
import json
import shutil
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

HERE = Path(__file__).parent
FIXTURES = HERE / "fixtures"

SMALL = {
    "vocab_size": 48,
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,  # Not hidden_size / heads, so that mixing them up fails.
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-2,  # Large enough to be missed.
}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3_ROPE = {"rope_type": "llama3", "original_max_position_embeddings": 32, **LLAMA3}
LINEAR_ROPE = {"rope_type": "linear", "factor": 4.0}
MIXED = ["sliding_attention", "full_attention"]  # As in Gemma, so that tests share compiled code.
GEMMA = {"sliding_window": 6, "query_pre_attn_scalar": 5}
GEMMA3 = GEMMA | {"sliding_window_pattern": 2, "rope_scaling": LINEAR_ROPE}

# name: (model_type, the files' dtype, fields)
CHECKPOINTS = {
    "llama3": (
        "llama",
        torch.float32,
        {
            "rope_theta": 100.0,
            "rope_scaling": LLAMA3_ROPE,
            "attention_bias": True,
            "mlp_bias": True,
        },
    ),
    "llama_linear": (
        "llama",
        torch.float16,
        {"rope_scaling": LINEAR_ROPE, "tie_word_embeddings": True, "hidden_act": "gelu"},
    ),
    "mistral": ("mistral", torch.bfloat16, {"sliding_window": 6}),
    "qwen2": (
        "qwen2",
        torch.bfloat16,
        {"use_sliding_window": True, "sliding_window": 6, "layer_types": MIXED},
    ),
    "qwen3": ("qwen3", torch.bfloat16, {"rope_theta": 1e6, "tie_word_embeddings": True}),
    "gemma2": (
        "gemma2",
        torch.bfloat16,
        GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    ),
    "gemma3": ("gemma3_text", torch.bfloat16, GEMMA3),
    "gemma3_vision": ("gemma3", torch.bfloat16, GEMMA3),
}
VISION = {
    "hidden_size": 4,
    "intermediate_size": 4,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 4,
    "patch_size": 2,
}

# Terse and old-style configs. Each is stored beside what transformers makes of it.
TERSE_CONFIGS = [
    *({"model_type": name} for name in ("llama", "mistral", "qwen2", "qwen3", "gemma2")),
    {"model_type": "gemma3_text"},
    {"model_type": "gemma3", "text_config": {"num_hidden_layers": 7, "sliding_window": 1024}},
    {"model_type": "llama", "rope_theta": 500_000, "rope_scaling": None, "sliding_window": 8},
    {"model_type": "llama", "rope_scaling": {"type": "linear", "factor": 2.0}},
    {"model_type": "llama", "rope_scaling": LLAMA3_ROPE, "rope_theta": 5e5},
    {"model_type": "llama", "rope_scaling": {"rope_type": "llama3", **LLAMA3}},
    {"model_type": "llama", "rope_scaling": LLAMA3_ROPE, "original_max_position_embeddings": 99},
    {"model_type": "llama", "rope_theta": 7.0, "rope_parameters": {"rope_theta": 9.0}},
    {"model_type": "llama", "rope_scaling": LINEAR_ROPE, "rope_parameters": {"rope_theta": 9.0}},
    {"model_type": "llama", "num_key_value_heads": None, "head_dim": None, "hidden_size": 64},
    {"model_type": "mistral", "sliding_window": None},
    {
        "model_type": "mistral",
        "num_hidden_layers": 2,
        "layer_types": ["full_attention", "sliding_attention"],
    },
    {"model_type": "qwen2", "sliding_window": 32, "max_window_layers": 0},
    {"model_type": "qwen2", "use_sliding_window": True},
    {"model_type": "qwen3", "use_sliding_window": True, "max_window_layers": 3, "hidden_size": 64},
    {"model_type": "gemma2", "hidden_act": "gelu", "attn_logit_softcapping": None},
    {"model_type": "gemma3_text", "rope_theta": 7.0, "rope_local_base_freq": 9.0, **GEMMA3},
]


def write_checkpoint(name, model_type, dtype, fields):
    torch.manual_seed(0)
    fields = copy.deepcopy(SMALL | fields)
    if model_type == "gemma3":
        fields = {"text_config": fields, "vision_config": VISION, "mm_tokens_per_image": 4}
    config = transformers.AutoConfig.for_model(model_type, **fields)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for weight in model.parameters():  # Norms and biases too: 1 and 0 would hide mistakes.
            weight += 0.25 * torch.randn_like(weight)
    folder = FIXTURES / name
    model.to(dtype).save_pretrained(folder, max_shard_size="20KB" if name == "llama3" else "1GB")
    (folder / "generation_config.json").unlink()

    tokens = torch.randint(SMALL["vocab_size"], (2, 24))
    logits = read(folder)(tokens).logits.detach()
    save_file({"tokens": tokens.int(), "logits": logits}, folder / "expected.safetensors")


def write_configs():
    lines = []
    for terse in TERSE_CONFIGS:
        scratch = FIXTURES / "config.json"
        scratch.write_text(json.dumps(terse))
        full = transformers.AutoConfig.from_pretrained(FIXTURES).to_dict()
        full["model_type"] = terse["model_type"]  # A Mistral with layer_types gets renamed.
        del full["_name_or_path"]
        lines.append(json.dumps({"terse": terse, "full": full}))
        scratch.unlink()
    (FIXTURES / "configs.jsonl").write_text("\n".join(lines) + "\n")


def write_smollm2_with_window(window=32):
    golden = json.loads((HERE / "smollm2.json").read_text())
    model = transformers.MistralForCausalLM.from_pretrained(
        golden["model"],
        revision=golden["revision"],
        sliding_window=window,
        dtype=torch.float32,
        attn_implementation="eager",
        use_kernels=False,
    )
    prompt = max((case["prompt_ids"] for case in golden["cases"]), key=len)[:100]
    tokens, logprobs = list(prompt), []
    with torch.no_grad():
        for _ in range(40):
            logits = model(torch.tensor([tokens]), use_cache=False, logits_to_keep=1).logits
            best = logits[0, -1].log_softmax(-1).max(-1)
            tokens.append(best.indices.item())
            logprobs.append(best.values.item())
    case = {"prompt_ids": prompt, "greedy_ids": tokens[len(prompt) :], "logprobs": logprobs}
    (FIXTURES / "smollm2_window.json").write_text(json.dumps({"window": window, **case}) + "\n")


def read(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", use_kernels=False
    )


if __name__ == "__main__":
    shutil.rmtree(FIXTURES, ignore_errors=True)
    for name, recipe in CHECKPOINTS.items():
        write_checkpoint(name, *recipe)
    write_configs()
    write_smollm2_with_window()
