"""DeepSeek-V3: latent attention, and experts of which one serves every token."""

import dataclasses

from jaxkv.layers import LatentAttention
from jaxkv.models.checkpoint.names import Names
from jaxkv.models.config import DecoderConfig
from jaxkv.models.families.family import Family, Options, like_llama
from jaxkv.models.families.fields import MAX_EXPERTS, Fields
from jaxkv.models.families.rope import FULL, parameters_of, yarn_temperature
from jaxkv.models.parts.experts import ExpertsConfig
from jaxkv.models.parts.latent import LatentConfig
from jaxkv.models.parts.routing import SigmoidRouting

# DeepSeek's own code reads these. transformers assumes the values here, and so do we.
_ASSUMED = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}


def _parts(fields: Fields) -> Options:
    fields.refuse("attention_bias", "latent attention has no biases")
    for name, value in _ASSUMED.items():
        if fields.get(name, value) != value:
            raise ValueError(f"{name} must be {value!r}, got {fields[name]!r}")
    spec = LatentAttention(fields.count("kv_lora_rank"), fields.count("qk_rope_head_dim"))
    latent = LatentConfig(
        head_dim=fields.count("qk_nope_head_dim"),
        value_dim=fields.count("v_head_dim"),
        query_rank=None if fields["q_lora_rank"] is None else fields.count("q_lora_rank"),
    )
    options = like_llama(fields, [spec] * fields.count("num_hidden_layers"))
    rope, stated = options["rope"], parameters_of(fields, FULL)
    weight = stated.number("mscale_all_dim") if stated.get("mscale_all_dim") else 0.0
    scale = (latent.head_dim + spec.rope_dim) ** -0.5 * yarn_temperature(rope.factor, weight) ** 2
    return options | {
        "rope": dataclasses.replace(rope, interleaved=fields.flag("rope_interleave")),
        "attention_scale": scale,
        "latent": latent,
        "experts": _experts(fields),
    }


def _experts(fields: Fields) -> ExpertsConfig | None:
    dense = fields.count("first_k_dense_replace", least=0)
    if dense >= fields.count("num_hidden_layers"):
        return None
    width = fields.count("moe_intermediate_size")
    return ExpertsConfig(
        num_experts=fields.count("n_routed_experts", most=MAX_EXPERTS),
        top_k=fields.count("num_experts_per_tok"),
        width=width,
        routing=SigmoidRouting(
            num_groups=fields.count("n_group"),
            top_groups=fields.count("topk_group"),
            normalize=fields.flag("norm_topk_prob"),
            scale=fields.number("routed_scaling_factor"),
        ),
        shared_width=width * fields.count("n_shared_experts", least=0),
        dense_blocks=tuple(range(dense)),
    )


def _names(config: DecoderConfig) -> Names:
    has_bottleneck = config.latent is not None and config.latent.query_rank is not None
    return {
        "block.attention.q_down_proj": "self_attn.q_a_proj",
        "block.attention.q_norm": "self_attn.q_a_layernorm",
        "block.attention.q_proj": "self_attn.q_b_proj" if has_bottleneck else "self_attn.q_proj",
        "block.attention.kv_down_proj": "self_attn.kv_a_proj_with_mqa",
        "block.attention.kv_norm": "self_attn.kv_a_layernorm",
        "block.attention.kv_up_proj": "self_attn.kv_b_proj",
        "block.experts.selection_bias": "mlp.gate.e_score_correction_bias",
        "block.experts.shared": "mlp.shared_experts",
    }


def _redundant(config: DecoderConfig) -> str:
    """One more layer may follow the last. It drafts the token after the next."""
    drafting = rf"layers\.{len(config.layers)}\..*"
    is_empty = config.experts is not None and not config.experts.shared_width
    return rf"{drafting}|.*\.shared_experts\..*" if is_empty else drafting


DEEPSEEK_V3 = Family("DeepseekV3", _parts, _names, redundant=_redundant, ignored=("mlp_bias",))
