"""The `DecoderConfig` that computes what one of Tunix's models computes."""

from collections.abc import Callable
from typing import Any

import numpy as np
from tunix.models.gemma.model import Gemma
from tunix.models.gemma3.model import Gemma3
from tunix.models.llama3.model import Llama3
from tunix.models.qwen2.model import Qwen2
from tunix.models.qwen3.model import Qwen3

from jaxkv import FullAttention, SlidingWindow
from jaxkv.models import DecoderConfig
from jaxkv.nnx import Rope

# Tunix's Llama never reads its `config.rope_theta`, and rollouts must follow the model that trains.
_LLAMA_ROPE = Rope(1_000_000)


def architecture_of(actor: Any) -> DecoderConfig:
    """Refuses an actor of an unknown class, even a subclass, as that may compute anything."""
    family = getattr(actor, "_unquantized_type", type(actor))  # Qwix makes a subclass for LoRA.
    if family not in _FAMILIES:
        known = ", ".join(each.__name__ for each in _FAMILIES)
        raise TypeError(
            f"the actor must be one of Tunix's {known}, got {family.__module__}.{family.__name__}"
        )
    config = actor.config
    if experts := getattr(config, "num_experts", None):
        raise ValueError(f"mixtures of experts are not supported, got num_experts={experts}")
    heads = config.num_kv_heads, config.head_dim
    windows = [getattr(layer.attn, "sliding_window_size", None) for layer in actor.layers]
    return DecoderConfig(
        vocab_size=actor.embedder.input_embedding.shape[0],
        hidden_size=config.embed_dim,
        mlp_size=config.hidden_dim,
        num_heads=config.num_heads,
        layers=[SlidingWindow(*heads, size) if size else FullAttention(*heads) for size in windows],
        tie_embeddings=not hasattr(actor, "lm_head"),
        **_FAMILIES[family](actor),
    )


def is_gemma(actor: Any) -> bool:
    return isinstance(actor, Gemma | Gemma3)


def _llama(actor: Llama3) -> dict[str, Any]:
    return {"rope": _LLAMA_ROPE, "norm_eps": actor.config.norm_eps}


def _qwen(actor: Qwen2 | Qwen3) -> dict[str, Any]:
    return {
        "rope": Rope(actor.config.rope_theta),
        "norm_eps": actor.config.norm_eps,
        "qkv_bias": isinstance(actor, Qwen2),
        "qk_norm": isinstance(actor, Qwen3),
    }


def _any_gemma(actor: Gemma | Gemma3) -> dict[str, Any]:
    scale = np.sqrt(actor.config.embed_dim).astype(actor.embedder.input_embedding.dtype)
    return {"activation": "gelu_tanh", "embedding_scale": float(scale)}


def _gemma(actor: Gemma) -> dict[str, Any]:
    config = actor.config
    if config.use_post_attn_norm != config.use_post_ffw_norm:
        raise ValueError("a Gemma must have both use_post_attn_norm and use_post_ffw_norm, or none")
    return _any_gemma(actor) | {
        "post_norms": config.use_post_attn_norm,
        "attention_soft_cap": config.attn_logits_soft_cap,
        "logit_soft_cap": config.final_logit_softcap,
    }


def _gemma3(actor: Gemma3) -> dict[str, Any]:
    config = actor.config
    return _any_gemma(actor) | {
        "rope": Rope(config.global_base_frequency, config.global_scale_factor),
        "window_rope": Rope(config.local_base_frequency, config.local_scale_factor),
        "qk_norm": True,
        "post_norms": True,
        "attention_scale": actor.layers[0].attn.query_pre_attn_scalar,
    }


_FAMILIES: dict[type, Callable[[Any], dict[str, Any]]] = {
    Llama3: _llama,
    Qwen2: _qwen,
    Qwen3: _qwen,
    Gemma: _gemma,
    Gemma3: _gemma3,
}
