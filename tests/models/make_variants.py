"""Writes the quantised checkpoints and the adapters, with the logits that transformers gives them.

Run it by path, as make_fixtures.py, in an environment that also has peft and accelerate.
"""

import json
import shutil

import peft
import torch
import transformers
from make_fixtures import CHECKPOINTS, FIXTURES, read, write_checkpoint
from safetensors.torch import load_file, save_file

TILE = [4, 8]
# name: (the checkpoint that it is like, other fields, quantization_config)
QUANTIZED = {
    "gpt_oss_mxfp4": (
        "gpt_oss",
        {"hidden_size": 32, "intermediate_size": 64},
        {"quant_method": "mxfp4"},
    ),
    "qwen3_5_moe_fp8": (
        "qwen3_5_moe",
        {"moe_intermediate_size": 8, "shared_expert_intermediate_size": 16},
        {"quant_method": "fp8", "weight_block_size": TILE},
    ),
    "deepseek_v3_fp8": (
        "deepseek_v3",
        {"moe_intermediate_size": 8, "q_lora_rank": 16, "kv_lora_rank": 16, "v_head_dim": 6},
        {"quant_method": "fp8", "weight_block_size": TILE},
    ),
    "ministral3_fp8": (
        "ministral3",
        {},
        {"quant_method": "fp8", "weight_block_size": None, "activation_scheme": "static"},
    ),
}
# name: (the base, the options of LoraConfig)
ADAPTERS = {
    "qwen3_lora": (
        "qwen3",
        {
            "target_modules": ["q_proj", "down_proj", "embed_tokens"],
            "rank_pattern": {"1.mlp.down_proj": 3},
            "alpha_pattern": {"q_proj": 7},
            "modules_to_save": ["model.norm"],
        },
    ),
    "phi3_dora": ("phi3", {"target_modules": "all-linear", "use_dora": True, "use_rslora": True}),
    "gpt2_lora": ("gpt2", {"target_modules": ["c_attn", "c_proj", "lm_head"]}),
}


def to_mxfp4(name, weight):
    """Random codes, so that every one of them is met."""
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return {name: weight}
    experts, inputs, outputs = weight.shape
    groups = experts, outputs, inputs // 32
    return {
        f"{name}_blocks": torch.randint(256, (*groups, 16), dtype=torch.uint8),
        f"{name}_scales": torch.randint(121, 125, groups, dtype=torch.uint8),
    }


def to_fp8(name, weight, tile):
    if "proj" not in name or weight.ndim != 2 or "in_proj_a" in name or "in_proj_b" in name:
        return {name: weight}
    rows, columns = tile or weight.shape
    tiles = weight.float().reshape(len(weight) // rows, rows, -1, columns)
    scales = tiles.abs().amax((1, 3), keepdim=True) / 448
    codes = (tiles / scales).reshape(weight.shape).to(torch.float8_e4m3fn)
    if tile:
        return {name: codes, f"{name}_scale_inv": scales[:, 0, :, 0].contiguous()}
    activations = name.replace("weight", "activation_scale")
    return {name: codes, f"{name}_scale_inv": scales.squeeze(), activations: torch.tensor(0.1)}


def write_quantized(name, like, fields, scheme):
    model_type, dtype, usual = CHECKPOINTS[like]
    write_checkpoint(name, model_type, dtype, usual | fields)
    folder, stored = FIXTURES / name, {}
    for key, weight in load_file(folder / "model.safetensors").items():
        is_fp8 = scheme["quant_method"] == "fp8"
        stored |= (
            to_fp8(key, weight, scheme["weight_block_size"]) if is_fp8 else to_mxfp4(key, weight)
        )
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": scheme}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    kind = transformers.FineGrainedFP8Config if is_fp8 else transformers.Mxfp4Config
    model = read(folder, quantization_config=kind(dequantize=True))
    write_logits(folder, model.float(), folder)


def write_adapter(name, base, options):
    torch.manual_seed(0)
    model = peft.get_peft_model(
        read(FIXTURES / base), peft.LoraConfig(r=2, lora_alpha=3, **options)
    )
    with torch.no_grad():
        for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
            weight += 0.2 * torch.randn_like(weight)
    model.peft_config["default"].base_model_name_or_path = base  # The tests give it a whole path.
    model.save_pretrained(folder := FIXTURES / name, save_embedding_layers=False)
    (folder / "README.md").unlink()
    write_logits(
        folder, peft.PeftModel.from_pretrained(read(FIXTURES / base), folder), FIXTURES / base
    )


def write_logits(folder, model, tokens_from):
    tokens = load_file(tokens_from / "expected.safetensors")["tokens"].clone()
    logits = model(tokens.long()).logits.detach()
    save_file({"tokens": tokens, "logits": logits}, folder / "expected.safetensors")


if __name__ == "__main__":
    for write, cases in (write_quantized, QUANTIZED), (write_adapter, ADAPTERS):
        for name, case in cases.items():
            shutil.rmtree(FIXTURES / name, ignore_errors=True)
            write(name, *case)
    tokens = torch.randint(48, (1, 30))  # Past the 24 that Phi-3's first table is for.
    logits = read(FIXTURES / "phi3")(tokens).logits.detach()
    save_file({"tokens": tokens.int(), "logits": logits}, FIXTURES / "phi3/long.safetensors")
