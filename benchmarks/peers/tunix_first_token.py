"""The seconds from the first call of Tunix's sampler to its first token, compiling included."""

import json
import sys
import time
from pathlib import Path

import huggingface_hub
import jax
import jax.numpy as jnp
import transformers
from tunix.generate.sampler import CacheConfig, Sampler
from tunix.models.llama3 import model as llama3
from tunix.models.llama3 import params


def main(name: str, prompt: list[int]) -> dict:
    jax.config.update("jax_enable_compilation_cache", False)
    folder = huggingface_hub.snapshot_download(name, allow_patterns=["*.json", "model.safetensors"])
    sizes = json.loads(Path(folder, "config.json").read_text())
    config = llama3.ModelConfig(
        num_layers=sizes["num_hidden_layers"],
        vocab_size=sizes["vocab_size"],
        embed_dim=sizes["hidden_size"],
        hidden_dim=sizes["intermediate_size"],
        num_heads=sizes["num_attention_heads"],
        head_dim=sizes["hidden_size"] // sizes["num_attention_heads"],
        num_kv_heads=sizes["num_key_value_heads"],
        rope_theta=sizes["rope_theta"],
        norm_eps=sizes["rms_norm_eps"],
        weight_tying=True,
    )
    model = params.create_model_from_safe_tensors(folder, config, None, jnp.float32)
    cache = CacheConfig(256, config.num_layers, config.num_kv_heads, config.head_dim)
    sampler = Sampler(model, transformers.AutoTokenizer.from_pretrained(folder), cache)
    start = time.perf_counter()
    out = sampler(prompt_token_ids=[prompt], max_generation_steps=1)
    return {"seconds": time.perf_counter() - start, "token": int(out.tokens[0][0])}


if __name__ == "__main__":
    print(json.dumps(main(**json.loads(sys.argv[1]))))
