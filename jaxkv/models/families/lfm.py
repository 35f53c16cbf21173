"""LFM2 and LFM3: short gated convolutions, with a few attention layers among them."""

from jaxkv.models.checkpoint.forms import StoredForm
from jaxkv.models.checkpoint.names import Names
from jaxkv.models.families.family import Family, Options, layers_of, like_llama
from jaxkv.models.families.fields import Fields
from jaxkv.models.parts.attention import AttentionConfig
from jaxkv.models.parts.short_conv import ShortConvConfig

_NAMES: Names = {
    "norm": "model.embedding_norm",
    "block.recurrent.in_proj": "conv.in_proj",
    "block.recurrent.conv": StoredForm("conv.conv", depthwise=True),
    "block.recurrent.o_proj": "conv.out_proj",
    "block.attention_norm": "operator_norm",
    "block.mlp_norm": "ffn_norm",
    "block.mlp.gate_proj": "feed_forward.w1",
    "block.mlp.up_proj": "feed_forward.w3",
    "block.mlp.down_proj": "feed_forward.w2",
}
_LFM2_NAMES: Names = {
    **_NAMES,
    "block.attention.o_proj": "self_attn.out_proj",
    "block.attention.q_norm": "self_attn.q_layernorm",
    "block.attention.k_norm": "self_attn.k_layernorm",
}
_LFM3_NAMES: Names = {
    **_NAMES,
    "block.attention.gate_proj": ("self_attn.gate_proj", "self_attn.g_proj"),
    "block.attention_post_norm": "post_operator_norm",
    "block.mlp_post_norm": "post_ffn_norm",
}


def _lfm2(fields: Fields) -> Options:
    return _like_lfm(fields, may_slide=False) | {"mlp_size": _mlp_size(fields)}


def _lfm3(fields: Fields) -> Options:
    return _like_lfm(fields, may_slide=True) | {
        "post_norms": fields.flag("use_sandwich_norm"),
        "attention": AttentionConfig(head_gates=fields.flag("use_attention_gate")),
    }


def _like_lfm(fields: Fields, may_slide: bool) -> Options:
    conv = ShortConvConfig(
        fields.count("hidden_size"), fields.count("conv_L_cache"), fields.flag("conv_bias")
    )
    layers = layers_of(fields, {"conv": conv.spec}, may_slide=may_slide)
    return like_llama(Fields(fields, hidden_act="silu"), layers, norm_eps="norm_eps") | {
        "qk_norm": True,
        "recurrent": conv,
    }


def _mlp_size(fields: Fields) -> int:
    """The config may state the width of an MLP without a gate that has as many weights."""
    width = fields.count("intermediate_size")
    if not fields.flag("block_auto_adjust_ff_dim"):
        return width
    width = 2 * width // 3
    if (multiplier := fields.optional_number("block_ffn_dim_multiplier")) is None:
        return width
    multiple = fields.count("block_multiple_of")
    return -(-int(multiplier * width) // multiple) * multiple


LFM2 = Family("Lfm2", _lfm2, lambda config: _LFM2_NAMES, ignored=("attention_bias", "mlp_bias"))
LFM3 = Family("Lfm3", _lfm3, lambda config: _LFM3_NAMES, ignored=("mlp_bias",))
