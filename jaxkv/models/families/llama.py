"""Llama, and the families that differ from it only in windows, RoPE, norms and scales."""

from jaxkv.models.families.family import Family, Options, layers_of, like_llama
from jaxkv.models.families.fields import Fields
from jaxkv.models.families.rope import FULL, SLIDING, parameters_of
from jaxkv.models.parts.attention import AttentionConfig


def _llama(fields: Fields) -> Options:
    return like_llama(fields, layers_of(fields, may_slide=False))


def _mistral(fields: Fields) -> Options:
    return like_llama(fields, layers_of(fields, default=SLIDING))


def _ministral3(fields: Fields) -> Options:
    rope = parameters_of(fields, FULL)
    if not rope.get("llama_4_scaling_beta"):
        return _mistral(fields)
    growth = rope.number("llama_4_scaling_beta"), rope.count("original_max_position_embeddings")
    return _mistral(fields) | {"attention": AttentionConfig(query_growth=growth)}


def _granite(fields: Fields) -> Options:
    return _llama(fields) | {
        "embedding_scale": fields.number("embedding_multiplier"),
        "attention_scale": fields.number("attention_multiplier"),
        "residual_scale": fields.number("residual_multiplier"),
        "logit_scale": 1 / fields.number("logits_scaling"),
    }


def _smollm3(fields: Fields) -> Options:
    layers = layers_of(fields, may_slide=fields.flag("use_sliding_window"))
    # Despite the field's name, a 1 there marks a layer that has RoPE.
    rotates = fields.items_of("no_rope_layers")[: len(layers)]
    if len(rotates) < len(layers):
        raise ValueError(f"no_rope_layers must list {len(layers)} layers, got {len(rotates)}")
    unrotated = [block for block, has_rope in enumerate(rotates) if not has_rope]
    return like_llama(fields, layers) | {"no_rope_blocks": unrotated}


def _olmo3(fields: Fields) -> Options:
    return like_llama(fields, layers_of(fields)) | {
        "qk_norm": True,
        "attention": AttentionConfig(joint_qk_norm=True),
        "pre_norms": False,
        "post_norms": True,
    }


def _scale_full_layers_alone(stated: Fields) -> Fields:
    """Olmo 3 scales the RoPE of its full layers alone, even where config.json has one for all."""
    flat = stated.section("rope_scaling") or stated.section("rope_parameters")
    if FULL in flat or SLIDING in flat:
        return stated
    theta = flat.get("rope_theta", stated.get("rope_theta"))
    plain = {"rope_theta": theta} if theta else {}
    nested = {FULL: plain | flat, SLIDING: plain}
    return Fields(stated, rope_parameters=nested, rope_scaling=None)


LLAMA = Family("Llama", _llama)
MISTRAL = Family("Mistral", _mistral)
MINISTRAL3 = Family(
    "Ministral3", _ministral3, ignored=("attention_bias", "mlp_bias", "layer_types")
)
GRANITE = Family("Granite", _granite, ignored=("layer_types",))
SMOLLM3 = Family("SmolLM3", _smollm3)
OLMO3 = Family(
    "Olmo3",
    _olmo3,
    lambda config: {
        "block.attention_post_norm": "post_attention_layernorm",
        "block.mlp_post_norm": "post_feedforward_layernorm",
    },
    respell=_scale_full_layers_alone,
    ignored=("mlp_bias",),
)
