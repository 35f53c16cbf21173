"""Writes the fixtures with transformers, so that the tests need no torch.

Run it by path, in an environment with torch and transformers 5. Arguments name the only
checkpoints to write.
"""

import copy
import json
import shutil
import sys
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
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
YARN |= {"rope_theta": 20.0, "beta_fast": 2.0, "beta_slow": 0.5}  # The ramp lies within 4 pairs.
NO_TOKENS = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"])
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 6}
QWEN3_5 = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 4,
    "rope_parameters": {
        "rope_theta": 20.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [1, 1, 0],
    },
}
GEMMA4 = {
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention", *MIXED, "sliding_attention", *MIXED],
    "sliding_window": 6,
    "global_head_dim": 16,
    "num_kv_shared_layers": 3,
    "use_double_wide_mlp": True,
    "vocab_size_per_layer_input": 48,
    "hidden_size_per_layer_input": 4,
    "final_logit_softcapping": 3.0,
}
GEMMA4_LARGE = {  # As the 31B: K doubles as V, and nothing is shared.
    "layer_types": MIXED,
    "sliding_window": 6,
    "global_head_dim": 16,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "hidden_size_per_layer_input": 0,
    "use_bidirectional_attention": "vision",
}
LFM2 = {
    "num_hidden_layers": 5,
    "full_attn_idxs": [2, 4],
    "conv_bias": True,
    "norm_eps": 1e-2,
    "block_multiple_of": 8,
    "block_ffn_dim_multiplier": 1.3,
}
DEEPSEEK = EXPERTS | {
    "num_hidden_layers": 3,
    "num_key_value_heads": 4,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "n_shared_experts": 2,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "kv_lora_rank": 12,
    "q_lora_rank": 10,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 6,
    "v_head_dim": 5,
    "rope_scaling": YARN | {"mscale": 0.7, "mscale_all_dim": 1.3},
}
QWEN3_VL = {"rope_parameters": {"rope_theta": 20.0, "mrope_section": [2, 1, 1]}}
QWEN3_5_MOE = QWEN3_5 | EXPERTS | {"num_experts": 5, "shared_expert_intermediate_size": 10}
GEMMA4_MOE = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2}
LFM3 = NO_TOKENS | {
    "num_hidden_layers": 3,
    "layer_types": ["conv", *MIXED],
    "sliding_window": 6,
    "conv_L_cache": 4,
    "norm_eps": 1e-2,
}
PHI3 = NO_TOKENS | {  # The 24 tokens that are compared take the table for short sequences.
    "hidden_size": 32,
    "sliding_window": 6,
    "original_max_position_embeddings": 24,
    "partial_rotary_factor": 0.75,
    "rope_scaling": {"type": "longrope", "short_factor": [1, 2, 3], "long_factor": [2, 5, 9]},
}
GRANITE = {"embedding_multiplier": 3.0, "logits_scaling": 2.0, "residual_multiplier": 0.4}
MINISTRAL3 = {
    "rope_parameters": YARN | {"original_max_position_embeddings": 8, "llama_4_scaling_beta": 0.3},
    "max_position_embeddings": 32,
}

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
    "smollm3": (
        "smollm3",
        torch.bfloat16,
        NO_TOKENS | {"no_rope_layer_interval": 2, "rope_scaling": YARN},
    ),
    "olmo3": (
        "olmo3",
        torch.bfloat16,
        NO_TOKENS
        | {"layer_types": MIXED, "sliding_window": 6}
        | {"rope_scaling": YARN | {"attention_factor": 1.2}},
    ),
    "qwen3_moe": (
        "qwen3_moe",
        torch.bfloat16,
        EXPERTS | {"num_experts": 5, "num_hidden_layers": 3, "mlp_only_layers": [1]},
    ),
    "qwen3_5": ("qwen3_5_text", torch.bfloat16, QWEN3_5),
    "qwen3_5_vision": ("qwen3_5", torch.bfloat16, QWEN3_5),
    "gemma4": ("gemma4_text", torch.bfloat16, GEMMA4),
    "gemma4_vision": ("gemma4", torch.bfloat16, GEMMA4_LARGE),
    "lfm2": ("lfm2", torch.bfloat16, LFM2),
    "gpt_oss": (
        "gpt_oss",
        torch.bfloat16,
        {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 10}
        | {"sliding_window": 6, "swiglu_limit": 1.5, "rope_scaling": YARN | {"truncate": False}},
    ),
    "deepseek_v3": ("deepseek_v3", torch.bfloat16, DEEPSEEK),
    "gpt2": ("gpt2", torch.bfloat16, NO_TOKENS | {"layer_norm_epsilon": 1e-2}),
    "qwen3_5_moe": ("qwen3_5_moe_text", torch.bfloat16, QWEN3_5_MOE),
    "qwen3_5_moe_vision": ("qwen3_5_moe", torch.bfloat16, QWEN3_5_MOE),
    "qwen3_vl": ("qwen3_vl", torch.bfloat16, QWEN3_VL),
    "qwen3_vl_moe": ("qwen3_vl_moe", torch.bfloat16, QWEN3_VL | EXPERTS | {"num_experts": 5}),
    "gemma4_moe": (
        "gemma4_text",
        torch.bfloat16,
        GEMMA4_LARGE | GEMMA4_MOE | {"moe_intermediate_size": 6},
    ),
    "gemma4_unified": ("gemma4_unified", torch.bfloat16, GEMMA4_LARGE),
    "lfm3": ("lfm3", torch.bfloat16, LFM3),
    "phi3": ("phi3", torch.bfloat16, PHI3),
    "granite": ("granite", torch.bfloat16, GRANITE | {"attention_multiplier": 0.2}),
    "ministral3": ("ministral3", torch.bfloat16, MINISTRAL3),
    "ministral3_vision": ("mistral3", torch.bfloat16, MINISTRAL3 | {"model_type": "ministral3"}),
}
VISION = {
    "hidden_size": 4,
    "intermediate_size": 4,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 4,
    "patch_size": 2,
}
QWEN_VISION = VISION | {
    "depth": 1,
    "num_heads": 1,
    "out_hidden_size": 24,
    "num_position_embeddings": 4,
}
TOWERS = {
    "gemma3": {"vision_config": VISION, "mm_tokens_per_image": 4},
    "gemma4": {
        "vision_config": VISION
        | {"num_key_value_heads": 1, "head_dim": 4, "position_embedding_size": 4},
    },
    "gemma4_unified": {
        "vision_config": {"patch_size": 2, "pooling_kernel_size": 1, "mm_posemb_size": 4}
        | {"mm_embed_dim": 4, "output_proj_dims": 4}
    },
    "mistral3": {"vision_config": VISION | {"model_type": "pixtral", "head_dim": 4}},
    "qwen3_5": {"vision_config": QWEN_VISION},
    "qwen3_5_moe": {"vision_config": QWEN_VISION},
    "qwen3_vl": {"vision_config": QWEN_VISION | {"deepstack_visual_indexes": [0]}},
    "qwen3_vl_moe": {"vision_config": QWEN_VISION | {"deepstack_visual_indexes": [0]}},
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
    if model_type == "gpt2":  # It has none of these.
        del fields["head_dim"], fields["num_key_value_heads"], fields["intermediate_size"]
    kind = transformers.AutoModelForCausalLM
    if model_type in TOWERS:
        fields = {"text_config": fields, **TOWERS[model_type]}
        kind = transformers.AutoModelForImageTextToText
    model = kind.from_config(transformers.AutoConfig.for_model(model_type, **fields))
    weights = dict(model.named_parameters())
    stored = model.state_dict()  # It has some buffers too, such as a router's bias.
    weights |= {name: buffer for name, buffer in model.named_buffers() if name in stored}
    with torch.no_grad():
        for key, weight in weights.items():  # Norms and biases too: 1 and 0 would hide mistakes.
            weight += 0.25 * torch.randn_like(weight)
            if key.endswith("A_log"):  # So that a state lasts for many tokens.
                weight -= 4
            # Gemma 4 leaves the scores' scale to its norms. Without one, attention is so sharp that
            # transformers' own float32 is 8e-5 from its float64.
            if model_type in ("gemma4_text", "gemma4_unified") and key.endswith("q_norm.weight"):
                weight *= len(weight) ** -0.5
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


def read(folder, **options):
    has_towers = hasattr(transformers.AutoConfig.from_pretrained(folder), "vision_config")
    kind = "AutoModelForImageTextToText" if has_towers else "AutoModelForCausalLM"
    return getattr(transformers, kind).from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        **options,
        use_kernels=False,
    )


if __name__ == "__main__":
    for name in sys.argv[1:] or CHECKPOINTS:
        shutil.rmtree(FIXTURES / name, ignore_errors=True)
        write_checkpoint(name, *CHECKPOINTS[name])
    if not sys.argv[1:]:
        write_configs()
        write_smollm2_with_window()
