"""The `DecoderConfig` that computes what one of Tunix's models computes."""

from collections.abc import Callable
from typing import Any

import numpy as np
from tunix.models.gemma.model import Gemma
from tunix.models.gemma3.model import Gemma3
from tunix.models.gemma4.model import Gemma4
from tunix.models.llama3.model import Llama3
from tunix.models.qwen2.model import Qwen2
from tunix.models.qwen3.model import Qwen3
from tunix.models.qwen3p5.model import Qwen3p5

from jaxkv import FullAttention, SlidingWindow
from jaxkv.layers import LayerSpec
from jaxkv.models import DecoderConfig
from jaxkv.models.parts.attention import AttentionConfig
from jaxkv.models.parts.delta_net import DeltaNetConfig
from jaxkv.models.parts.experts import ExpertsConfig
from jaxkv.models.parts.routing import SoftmaxRouting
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
    parts: Any = {"layers": [_spec_of(layer, config) for layer in actor.layers]}
    parts |= _FAMILIES[family](actor)
    return DecoderConfig(
        vocab_size=actor.embedder.input_embedding.shape[0],
        hidden_size=config.embed_dim,
        mlp_size=config.hidden_dim,
        num_heads=config.num_heads,
        tie_embeddings=not hasattr(actor, "lm_head"),
        **parts,
    )


def norm_offset_of(actor: Any) -> int:
    """1 if the actor stores a norm's scale less 1."""
    return int(isinstance(actor, Gemma | Gemma3) or getattr(actor.config, "use_norm_offset", False))


def _spec_of(layer: Any, config: Any) -> LayerSpec:
    if hasattr(layer, "linear_attn"):
        return _delta_net(config).spec
    heads = layer.attn.num_kv_heads, layer.attn.head_dim
    window = getattr(layer.attn, "sliding_window_size", None)
    return SlidingWindow(*heads, window) if window else FullAttention(*heads)


def _llama(actor: Llama3) -> dict[str, Any]:
    return {"rope": _LLAMA_ROPE, "norm_eps": actor.config.norm_eps}


def _qwen(actor: Qwen2 | Qwen3) -> dict[str, Any]:
    if experts := getattr(actor.config, "num_experts", None):
        raise ValueError(f"Qwen3's experts are not supported, got num_experts={experts}")
    return {
        "rope": Rope(actor.config.rope_theta),
        "norm_eps": actor.config.norm_eps,
        "qkv_bias": isinstance(actor, Qwen2),
        "qk_norm": isinstance(actor, Qwen3),
    }


def _qwen3_5(actor: Qwen3p5) -> dict[str, Any]:
    config = actor.config
    return {
        "rope": Rope(config.rope_theta, head_fraction=config.partial_rotary_factor),
        "norm_eps": config.norm_eps,
        "qk_norm": True,
        "attention": AttentionConfig(gated=config.attn_output_gate),
        "recurrent": _delta_net(config),
    }


def _delta_net(config: Any) -> DeltaNetConfig:
    heads = config.linear_num_key_heads, config.linear_num_value_heads
    dims = config.linear_key_head_dim, config.linear_value_head_dim
    return DeltaNetConfig(*heads, *dims, config.linear_conv_kernel_dim)


def _any_gemma(actor: Gemma | Gemma3 | Gemma4) -> dict[str, Any]:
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


def _gemma4(actor: Gemma4) -> dict[str, Any]:
    config, lenders = actor.config, actor.kv_cache_sharing_patterns
    own = sum(lender == block for block, lender in enumerate(lenders))
    sharing_size = config.override_kv_shared_ffw_hidden if own < len(lenders) else None
    if config.enable_moe and sharing_size:
        raise ValueError("override_kv_shared_ffw_hidden is not supported beside enable_moe")
    experts = config.enable_moe and ExpertsConfig(
        num_experts=config.num_experts,
        top_k=config.num_experts_per_tok,
        width=config.expert_dim,
        routing=SoftmaxRouting(),
        shared_width=config.hidden_dim,
        own_norms=True,
    )
    full = config.global_base_frequency, config.global_scale_factor
    local = config.local_base_frequency, config.local_scale_factor
    return _any_gemma(actor) | {
        "layers": [_spec_of(layer, config) for layer in actor.layers][:own],
        "shared_layers": lenders[own:],
        "sharing_mlp_size": sharing_size,
        "rope": Rope(*full, pair_fraction=config.global_rope_proportion),
        "window_rope": Rope(*local, pair_fraction=config.local_rope_proportion),
        "qk_norm": True,
        "post_norms": True,
        "attention_scale": 1.0,
        "attention": AttentionConfig(v_norm=True, k_as_v=config.k_eq_v_global),
        "logit_soft_cap": config.final_logit_softcap,
        "block_input_size": config.per_layer_input_dim,
        "block_scales": True,
        "experts": experts or None,
    }


_FAMILIES: dict[type, Callable[[Any], dict[str, Any]]] = {
    Llama3: _llama,
    Qwen2: _qwen,
    Qwen3: _qwen,
    Qwen3p5: _qwen3_5,
    Gemma: _gemma,
    Gemma3: _gemma3,
    Gemma4: _gemma4,
}
