"""Phi-3 and Phi-4: a Llama with fused projections, and often with LongRoPE."""

import functools

from jaxkv.models.checkpoint.forms import StoredForm
from jaxkv.models.checkpoint.names import Names
from jaxkv.models.config import DecoderConfig
from jaxkv.models.families.family import Family, Options, layers_of, like_llama
from jaxkv.models.families.fields import Fields
from jaxkv.models.families.rope import SLIDING


def _parts(fields: Fields) -> Options:
    is_narrow = fields.count("sliding_window", 2**31) < fields.count("max_position_embeddings")
    layers = layers_of(fields, may_slide=is_narrow, default=SLIDING)
    return like_llama(fields, layers, may_be_partial=True)


def _names(config: DecoderConfig) -> Names:
    group = config.num_heads // getattr(config.layers[0], "num_kv_heads", 1)
    qkv = functools.partial(StoredForm, "self_attn.qkv_proj", shares=(group, 1, 1))
    gate_up = functools.partial(StoredForm, "mlp.gate_up_proj", shares=(1, 1))
    return {
        **{f"block.attention.{name}_proj": qkv(part=n) for n, name in enumerate("qkv")},
        "block.mlp.gate_proj": gate_up(part=0),
        "block.mlp.up_proj": gate_up(part=1),
    }


def _respell(stated: Fields) -> Fields:
    """The first checkpoints called LongRoPE "su" or "yarn"."""
    for name in "rope_scaling", "rope_parameters":
        if (rope := stated.section(name)).get("type") in ("su", "yarn"):
            stated = Fields(stated, **{name: rope | {"type": "longrope", "rope_type": "longrope"}})
    return stated


PHI3 = Family(
    "Phi3", _parts, _names, respell=_respell, ignored=("attention_bias", "mlp_bias", "layer_types")
)
