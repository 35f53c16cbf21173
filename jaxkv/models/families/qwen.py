"""Qwen2, and Qwen3, Qwen3-VL and Qwen3.5 with and without experts."""

import dataclasses
import functools

from jaxkv.layers import MultiHeadLayer
from jaxkv.models.checkpoint.forms import StoredForm
from jaxkv.models.checkpoint.names import SEPARATE_EXPERTS, Names, any_of, fused_experts
from jaxkv.models.config import DecoderConfig
from jaxkv.models.families.family import Family, Options, activation_of, layers_of, like_llama
from jaxkv.models.families.fields import MAX_EXPERTS, Fields
from jaxkv.models.families.rope import SLIDING
from jaxkv.models.parts.attention import AttentionConfig
from jaxkv.models.parts.delta_net import DeltaNetConfig
from jaxkv.models.parts.experts import ExpertsConfig
from jaxkv.models.parts.routing import SoftmaxRouting


def _qwen2(fields: Fields) -> Options:
    return _like_qwen(fields) | {"qkv_bias": True, "out_bias": False}


def _qwen3(fields: Fields) -> Options:
    return _like_qwen(fields) | {"qk_norm": True}


def _like_qwen(fields: Fields) -> Options:
    layers = layers_of(fields, may_slide=fields.flag("use_sliding_window"), default=SLIDING)
    return like_llama(fields, layers)


def _qwen3_moe(fields: Fields) -> Options:
    if not fields.count("num_experts", least=0):
        return _qwen3(fields)
    period, dense = fields.count("decoder_sparse_step"), fields.items_of("mlp_only_layers")
    blocks = range(fields.count("num_hidden_layers"))
    experts = ExpertsConfig(
        **_expert_sizes(fields),
        routing=SoftmaxRouting(normalize=fields.flag("norm_topk_prob")),
        dense_blocks=tuple(block for block in blocks if block in dense or (block + 1) % period),
    )
    return _qwen3(fields) | {"experts": experts}


def _expert_sizes(fields: Fields) -> Options:
    return {
        "num_experts": fields.count("num_experts", most=MAX_EXPERTS),
        "top_k": fields.count("num_experts_per_tok"),
        "width": fields.count("moe_intermediate_size"),
    }


def _qwen3_5_moe(fields: Fields) -> Options:
    experts = ExpertsConfig(
        **_expert_sizes(fields),
        routing=SoftmaxRouting(),
        shared_width=fields.count("shared_expert_intermediate_size"),
        gates_shared=True,
    )
    return _qwen3_5(Fields(fields, intermediate_size=experts.width)) | {"experts": experts}


def _qwen3_5(fields: Fields) -> Options:
    if activation_of(fields, "hidden_act") != "silu":
        raise ValueError(f"hidden_act must be silu in Gated DeltaNet, got {fields['hidden_act']!r}")
    if not Fields({"attn_output_gate": True} | fields).flag("attn_output_gate"):
        raise ValueError("attn_output_gate=False is not supported: attention always has its gate")
    delta_net = DeltaNetConfig(
        key_heads=fields.count("linear_num_key_heads"),
        value_heads=fields.count("linear_num_value_heads"),
        key_dim=fields.count("linear_key_head_dim"),
        value_dim=fields.count("linear_value_head_dim"),
        kernel_size=fields.count("linear_conv_kernel_dim"),
    )
    layers = layers_of(fields, {"linear_attention": delta_net.spec}, may_slide=False)
    # Its RoPE has three axes, for images. A text's position is the same on all three.
    return like_llama(fields, layers, may_be_partial=True) | {
        "qk_norm": True,
        "attention": AttentionConfig(gated=True),
        "recurrent": delta_net,
    }


def _qwen3_5_names(config: DecoderConfig) -> Names:
    head_dim = next((s.head_dim for s in config.layers if isinstance(s, MultiHeadLayer)), None)
    q_and_gate = functools.partial(
        StoredForm, "self_attn.q_proj", shares=(1, 1), run_length=head_dim
    )
    return {
        "block.attention.q_proj": q_and_gate(part=0),
        "block.attention.gate_proj": q_and_gate(part=1),
        "block.recurrent.qkv_proj": "linear_attn.in_proj_qkv",
        "block.recurrent.gate_proj": "linear_attn.in_proj_z",
        "block.recurrent.beta_proj": "linear_attn.in_proj_b",
        "block.recurrent.decay_proj": "linear_attn.in_proj_a",
        "block.recurrent.o_proj": "linear_attn.out_proj",
        "block.recurrent.conv": StoredForm("linear_attn.conv1d", depthwise=True),
        "block.recurrent.a_log": "linear_attn.A_log",
        "block.recurrent.dt_bias": "linear_attn.dt_bias",
        # Unlike the other norms, this one is stored as it is.
        "block.recurrent.out_norm": StoredForm("linear_attn.norm", offset=0),
        "block.experts.shared": "mlp.shared_expert",
        "block.experts.shared_gate": "mlp.shared_expert_gate",
    }


QWEN2 = Family("Qwen2", _qwen2)
QWEN3 = Family("Qwen3", _qwen3)
QWEN3_MOE = Family("Qwen3Moe", _qwen3_moe, ignored=("mlp_bias", "layer_types"))
QWEN3_5 = Family("Qwen3_5", _qwen3_5, _qwen3_5_names, norm_offset=1, ignored=("mlp_bias",))
QWEN3_5_MOE = dataclasses.replace(QWEN3_5, stem="Qwen3_5Moe", parts=_qwen3_5_moe)

# Their RoPE too has three axes for images, and is plain for text.
_NOT_IN_VL = "mlp_bias", "layer_types", "use_sliding_window"
QWEN3_VL = Family("Qwen3VL", _qwen3, ignored=_NOT_IN_VL)
QWEN3_VL_MOE = Family(
    "Qwen3VLMoe",
    lambda fields: _qwen3_moe(Fields(fields, norm_topk_prob=True)),
    # The published stacks are transposed. transformers tells by their shapes, and so do we.
    lambda config: any_of(
        fused_experts("mlp.experts"),
        fused_experts("mlp.experts", transposed=True),
        SEPARATE_EXPERTS,
    ),
    ignored=_NOT_IN_VL,
)
