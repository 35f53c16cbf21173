"""A small checkpoint with random weights, for where no trained one can be had."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

_VOCAB_SIZE = 320

_WIDTH, _KV_WIDTH, _MLP_WIDTH, _LAYERS = 64, 32, 128, 2
_CONFIG = {
    "model_type": "llama",
    "vocab_size": _VOCAB_SIZE,
    "hidden_size": _WIDTH,
    "intermediate_size": _MLP_WIDTH,
    "num_hidden_layers": _LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "tie_word_embeddings": False,
}
_LAYER_SHAPES = {
    "input_layernorm": (_WIDTH,),
    "self_attn.q_proj": (_WIDTH, _WIDTH),
    "self_attn.k_proj": (_KV_WIDTH, _WIDTH),
    "self_attn.v_proj": (_KV_WIDTH, _WIDTH),
    "self_attn.o_proj": (_WIDTH, _WIDTH),
    "post_attention_layernorm": (_WIDTH,),
    "mlp.gate_proj": (_MLP_WIDTH, _WIDTH),
    "mlp.up_proj": (_MLP_WIDTH, _WIDTH),
    "mlp.down_proj": (_WIDTH, _MLP_WIDTH),
}


def write_weights(folder: Path, seed: int = 0) -> None:
    """config.json and model.safetensors of a two-layer Llama."""
    shapes = {
        "model.embed_tokens": (_VOCAB_SIZE, _WIDTH),
        **{f"model.layers.{i}.{n}": s for i in range(_LAYERS) for n, s in _LAYER_SHAPES.items()},
        "model.norm": (_WIDTH,),
        "lm_head": (_VOCAB_SIZE, _WIDTH),
    }
    random = np.random.default_rng(seed)

    def values(shape: tuple[int, ...]) -> np.ndarray:
        return random.normal(0, shape[1] ** -0.5, shape) if shape[1:] else np.ones(shape)

    weights = {f"{name}.weight": values(shape).astype(np.float32) for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors")
    _write_json(folder / "config.json", _CONFIG)


def write_tokenizer(folder: Path, text: str) -> None:
    """A tokenizer whose tokens are the words of `text`, and a plain chat template."""
    # Capitals fill up the vocabulary, so that whatever the model picks is a word.
    words = list(dict.fromkeys(["?", *text.split(), *text.upper().split()]))[:_VOCAB_SIZE]
    vocab = {word: id for id, word in enumerate(words)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": False},
        "model": {"type": "WordLevel", "vocab": vocab, "unk_token": "?"},
    }
    _write_json(folder / "tokenizer.json", tokenizer)
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    _write_json(folder / "tokenizer_config.json", {"chat_template": template})


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content))
