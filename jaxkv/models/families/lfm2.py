"""LFM2: short gated convolutions, with a few attention layers among them."""

from jaxkv.models.checkpoint.forms import StoredForm
from jaxkv.models.checkpoint.names import Names
from jaxkv.models.families.family import Family, Options, layers_of, like_llama
from jaxkv.models.families.fields import Fields
from jaxkv.models.parts.short_conv import ShortConvConfig

_NAMES: Names = {
    "norm": "model.embedding_norm",
    "block.attention.o_proj": "self_attn.out_proj",
    "block.attention.q_norm": "self_attn.q_layernorm",
    "block.attention.k_norm": "self_attn.k_layernorm",
    "block.recurrent.in_proj": "conv.in_proj",
    "block.recurrent.conv": StoredForm("conv.conv", depthwise=True),
    "block.recurrent.o_proj": "conv.out_proj",
    "block.attention_norm": "operator_norm",
    "block.mlp_norm": "ffn_norm",
    "block.mlp.gate_proj": "feed_forward.w1",
    "block.mlp.up_proj": "feed_forward.w3",
    "block.mlp.down_proj": "feed_forward.w2",
}


def _parts(fields: Fields) -> Options:
    conv = ShortConvConfig(
        fields.count("hidden_size"), fields.count("conv_L_cache"), fields.flag("conv_bias")
    )
    layers = layers_of(fields, {"conv": conv.spec}, may_slide=False)
    return like_llama(Fields(fields, hidden_act="silu"), layers, norm_eps="norm_eps") | {
        "mlp_size": _mlp_size(fields),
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


LFM2 = Family("Lfm2", _parts, lambda config: _NAMES, ignored=("attention_bias", "mlp_bias"))
