"""Gemma 2, 3 and 4."""

import dataclasses
import warnings
from collections.abc import Sequence

from jaxkv.layers import LayerSpec
from jaxkv.models.checkpoint.names import Names, fused_experts
from jaxkv.models.config import DecoderConfig
from jaxkv.models.families.family import Family, Options, layers_of, like_llama
from jaxkv.models.families.fields import MAX_EXPERTS, Fields
from jaxkv.models.families.rope import FULL, SLIDING
from jaxkv.models.parts.attention import AttentionConfig
from jaxkv.models.parts.embeddings import VectorsConfig
from jaxkv.models.parts.experts import ExpertsConfig
from jaxkv.models.parts.routing import SoftmaxRouting

_NAMES: Names = {
    "block.attention_post_norm": "post_attention_layernorm",
    "block.mlp_norm": "pre_feedforward_layernorm",
    "block.mlp_post_norm": "post_feedforward_layernorm",
    "block.input_gate.gate_proj": "per_layer_input_gate",
    "block.input_gate.down_proj": "per_layer_projection",
    "block.input_gate.norm": "post_per_layer_input_norm",
    "block.output_scale": "layer_scalar",
    "block_inputs.embedding": "model.embed_tokens_per_layer",
    "block_inputs.proj": "model.per_layer_model_projection",
    "block_inputs.norm": "model.per_layer_projection_norm",
    **fused_experts("experts"),
    "block.experts.shared": "mlp",
    "block.experts.router": "router.proj",
    "block.experts.router_norm.scale": "router.scale",
    "block.experts.expert_scales": "router.per_expert_scale",
    "block.experts.routed_norm": "pre_feedforward_layernorm_2",
    "block.experts.routed_post_norm": "post_feedforward_layernorm_2",
    "block.experts.shared_norm": "pre_feedforward_layernorm",
    "block.experts.shared_post_norm": "post_feedforward_layernorm_1",
}


def _like_gemma(fields: Fields, layers: Sequence[LayerSpec]) -> Options:
    return like_llama(fields, layers, activation="hidden_activation") | {
        "post_norms": True,
        "embedding_scale": fields.count("hidden_size") ** 0.5,
        "logit_soft_cap": fields.optional_number("final_logit_softcapping"),
    }


def _gemma2(fields: Fields) -> Options:
    if fields.get("sliding_window") is None:  # Then no layer slides, whatever its type.
        fields = Fields(fields, layer_types=None)
    return _like_gemma(fields, layers_of(fields)) | {
        "attention_scale": fields.number("query_pre_attn_scalar") ** -0.5,
        "attention_soft_cap": fields.optional_number("attn_logit_softcapping"),
    }


def _gemma3(fields: Fields) -> Options:
    if fields.get("attn_logit_softcapping"):
        message = "attn_logit_softcapping is not applied in this family, as in transformers"
        warnings.warn(message, stacklevel=5)
    return _gemma2(fields) | {"qk_norm": True, "attention_soft_cap": None}


def _pad_token(fields: Fields) -> int:
    """A text needs none, so an id such as -1 must not keep a checkpoint from loading."""
    token = fields["pad_token_id"]
    return token if type(token) is int and 0 <= token < fields.count("vocab_size") else 0


def _gemma4(fields: Fields) -> Options:
    specs, types = _gemma4_layers(fields), fields["layer_types"]
    own = len(specs) - fields.count("num_kv_shared_layers", 0, least=0)
    last_of_type = {kind: layer for layer, kind in enumerate(types[: max(own, 0)])}
    if any(kind not in last_of_type for kind in types):
        raise ValueError(
            f"num_kv_shared_layers={len(specs) - own} leaves a type of layer with none to share"
        )
    shared = [last_of_type[kind] for kind in types[own:]]
    if [specs[layer] for layer in shared] != specs[own:]:
        raise ValueError("per_layer_config must give a layer the heads of the one that it shares")
    input_size = fields.count("hidden_size_per_layer_input", 0, least=0)
    if input_size and (rows := fields["vocab_size_per_layer_input"]) != fields["vocab_size"]:
        raise ValueError(f"vocab_size_per_layer_input must equal vocab_size, got {rows!r}")
    is_wider = bool(shared) and fields.flag("use_double_wide_mlp")
    return _like_gemma(fields, specs[:own]) | {
        "qk_norm": True,
        "attention_scale": 1.0,
        "attention": AttentionConfig(v_norm=True, k_as_v=fields.flag("attention_k_eq_v")),
        "shared_layers": shared,
        "sharing_mlp_size": 2 * fields.count("intermediate_size") if is_wider else None,
        "block_input_size": input_size,
        "block_scales": True,
        "vectors": VectorsConfig(causal_full_layers=True, token=_pad_token(fields)),
        "experts": _gemma4_experts(fields, is_wider) if fields.flag("enable_moe_block") else None,
    }


def _gemma4_experts(fields: Fields, is_wider: bool) -> ExpertsConfig:
    if is_wider:
        raise ValueError("use_double_wide_mlp is not supported beside enable_moe_block")
    return ExpertsConfig(
        num_experts=fields.count("num_experts", most=MAX_EXPERTS),
        top_k=fields.count("top_k_experts"),
        width=fields.count("moe_intermediate_size"),
        routing=SoftmaxRouting(),
        shared_width=fields.count("intermediate_size"),
        own_norms=True,
    )


def _gemma4_layers(fields: Fields) -> list[LayerSpec]:
    """Full layers have heads of their own size. transformers has had two ways to say so."""
    specs, overrides = layers_of(fields), fields.section("per_layer_config")
    if not overrides and "global_head_dim" in fields:
        full = {"head_dim": fields["global_head_dim"]}
        if fields.flag("attention_k_eq_v") and fields.get("num_global_key_value_heads"):
            full["num_key_value_heads"] = fields["num_global_key_value_heads"]
        overrides = Fields({str(n): full for n, t in enumerate(fields["layer_types"]) if t == FULL})
    for layer in overrides:
        own = overrides.section(layer)
        if others := own.keys() - {"head_dim", "num_key_value_heads"}:
            raise ValueError(f"per_layer_config may set only the heads, got {min(others)}")
        specs[int(layer)] = layers_of(Fields(fields | own))[int(layer)]
    return specs


def _gemma4_redundant(config: DecoderConfig) -> str:
    sharing = range(len(config.layers), len(config.layers) + len(config.shared_layers))
    return rf"layers\.({'|'.join(map(str, sharing))})\.self_attn\.[kv]_(proj|norm)\..*"


def _rope_by_layer_type(stated: Fields) -> Fields:
    parameters = stated.section("rope_parameters")
    if parameters and FULL not in parameters and SLIDING not in parameters:
        raise ValueError(
            f"rope_parameters must be nested under {FULL} and {SLIDING}, got {parameters}"
        )
    if parameters and stated.get("rope_scaling"):  # transformers merges it into the full layers'.
        return Fields(stated, rope_parameters=parameters | {FULL: parameters.section(FULL)})
    return stated


GEMMA2 = Family("Gemma2", _gemma2, lambda config: _NAMES, norm_offset=1)
GEMMA3 = dataclasses.replace(GEMMA2, stem="Gemma3", parts=_gemma3, respell=_rope_by_layer_type)
GEMMA4 = Family(
    "Gemma4",
    _gemma4,
    lambda config: _NAMES,
    redundant=_gemma4_redundant,
    ignored=("mlp_bias",),
    respell=_rope_by_layer_type,
)
GEMMA4_UNIFIED = dataclasses.replace(
    GEMMA4,
    stem="Gemma4Unified",
    ignored=("mlp_bias", "enable_moe_block", "hidden_size_per_layer_input"),
)
