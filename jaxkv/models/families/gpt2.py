"""GPT-2: learned positions, layer norms, and an MLP without a gate."""

import functools

from jaxkv.models.checkpoint.forms import StoredForm
from jaxkv.models.checkpoint.names import Names
from jaxkv.models.families.family import Family, Options, activation_of, layers_of, sizes
from jaxkv.models.families.fields import Fields

_conv1d = functools.partial(StoredForm, transposed=True)
_NAMES: Names = {
    "embedding": "transformer.wte",
    "position_embedding": "transformer.wpe",
    "blocks": "transformer.h",
    "norm": "transformer.ln_f",
    "block.attention_norm": "ln_1",
    "block.attention.q_proj": _conv1d("attn.c_attn", part=0, shares=(1, 1, 1)),
    "block.attention.k_proj": _conv1d("attn.c_attn", part=1, shares=(1, 1, 1)),
    "block.attention.v_proj": _conv1d("attn.c_attn", part=2, shares=(1, 1, 1)),
    "block.attention.o_proj": _conv1d("attn.c_proj"),
    "block.mlp_norm": "ln_2",
    "block.mlp.up_proj": _conv1d("mlp.c_fc"),
    "block.mlp.down_proj": _conv1d("mlp.c_proj"),
}


def _parts(fields: Fields) -> Options:
    fields.refuse("add_cross_attention", "the decoder attends to its own tokens alone")
    fields.refuse("scale_attn_by_inverse_layer_idx", "all layers must scale their scores alike")
    return sizes(fields) | {
        "mlp_size": fields.count("n_inner", 4 * fields.count("hidden_size")),
        "layers": layers_of(fields, may_slide=False),
        "rope": None,
        "learned_positions": True,
        "activation": activation_of(fields, "activation_function"),
        "gated_mlp": False,
        "norm": "layer",
        "norm_eps": fields.number("layer_norm_epsilon"),
        "qkv_bias": True,
        "out_bias": True,
        "mlp_bias": True,
        "attention_scale": None if fields.flag("scale_attn_weights") else 1.0,
    }


GPT2 = Family(
    "GPT2",
    _parts,
    lambda config: _NAMES,
    redundant=lambda config: r"h\.\d+\.attn\.(masked_)?bias",  # The causal mask.
    ignored=("num_key_value_heads", "head_dim", "layer_types"),
    head="LMHeadModel",
)
