"""Reads rotary embeddings from config.json."""

import math

from jaxkv.models.families.fields import Fields
from jaxkv.nnx.rope import Rope

FULL, SLIDING = "full_attention", "sliding_attention"
MAX_SEQ_LEN = "jaxkv_max_seq_len"  # Under this name the fields carry what `load` was given.


def respelled(stated: Fields) -> Fields:
    """Settles or refuses the spellings of RoPE that transformers would silently misread."""
    scaling = stated.section("rope_scaling")
    stated.section("rope_parameters")  # This raises if it is no object.
    if _is_nested(scaling):
        raise ValueError(f"only rope_parameters may be nested by layer type, got {scaling}")
    if "type" not in scaling:
        return stated
    return Fields(stated, rope_scaling={"rope_type": scaling["type"], **scaling})


def parameters_of(fields: Fields, layer_type: str) -> Fields:
    """The part of `rope_parameters` that holds for one type of layer."""
    every = fields.section("rope_parameters")
    if not _is_nested(every):
        return every
    if every.get(layer_type) is None:  # To transformers: no rotation at all.
        raise ValueError(f"rope_parameters must have an entry for {layer_type}, got {every}")
    return Fields({"rope_theta": every.get("rope_theta")} | every.section(layer_type))


def read_rope(fields: Fields, layer_type: str, may_be_partial: bool = False) -> Rope:
    """The rotary embedding of one type of layer."""
    every, stated = fields.section("rope_parameters"), parameters_of(fields, layer_type)
    kind = stated.get("rope_type", stated.get("type", "default"))
    if stated.get("type", kind) != kind:
        raise ValueError(f"RoPE's type and rope_type must agree, got {stated}")
    theta, share = stated.number("rope_theta"), stated.number("partial_rotary_factor", 1)
    if share != 1 and kind != "proportional" and not may_be_partial:
        raise ValueError(f"partial_rotary_factor must be 1, got {share!r}")

    def ramp(turns: tuple[float, float]) -> tuple[float, float]:
        """The wavelengths that turn so often within the context that the model was trained on."""
        name = "original_max_position_embeddings"
        original = stated.number(name, fields["max_position_embeddings"])
        if kind != "yarn" or not _is_nested(every):
            original = fields.number(name, original)
        return original / turns[0], original / turns[1]

    match kind:
        case "default":
            if stated.get("factor") not in (None, 1):
                raise ValueError(f"a RoPE factor needs a rope_type that scales, got {stated}")
            return Rope(theta, head_fraction=share)
        case "linear":
            return Rope(theta, stated.number("factor"), head_fraction=share)
        case "proportional":
            return Rope(theta, stated.number("factor", 1), pair_fraction=share)
        case "llama3":
            turns = stated.number("high_freq_factor"), stated.number("low_freq_factor")
            return Rope(theta, stated.number("factor"), ramp(turns), head_fraction=share)
        case "yarn":
            original = ramp((1, 1))[0]
            factor = stated.number("factor", fields.count("max_position_embeddings") / original)
            # As in transformers, this one is not read from a layer type's entry.
            truncates = "truncate" not in every or every.flag("truncate")
            return Rope(
                theta,
                factor,
                ramp((stated.number("beta_fast", 32), stated.number("beta_slow", 1))),
                blend="yarn" if truncates else "yarn_untruncated",
                amplitude=stated.number("attention_factor", _yarn_amplitude(stated, factor)),
                head_fraction=share,
            )
        case "longrope":
            original = int(ramp((1, 1))[0])
            factor = stated.number("factor", fields.count("max_position_embeddings") / original)
            amplitude = math.sqrt(1 + math.log(max(factor, 1)) / math.log(original))
            is_long = (fields.get(MAX_SEQ_LEN) or 0) > original
            return Rope(
                theta,
                amplitude=stated.number("attention_factor", amplitude),
                head_fraction=share,
                pair_factors=tuple(stated.items_of("long_factor" if is_long else "short_factor")),
                max_positions=None if is_long else original,
            )
        case "dynamic":
            raise ValueError(
                f"the RoPE type {kind!r} depends on the total length, so cached keys would be wrong"
            )
    raise ValueError(
        "the RoPE type must be default, linear, llama3, yarn, longrope or proportional, "
        f"got {kind!r}"
    )


def yarn_temperature(factor: float, weight: float = 1.0) -> float:
    """What YaRN multiplies both q and k by, so that a longer context does not flatten attention."""
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _yarn_amplitude(stated: Fields, factor: float) -> float:
    if stated.get("mscale") and stated.get("mscale_all_dim"):
        # DeepSeek's attention scale has the second in it, so here it is divided out.
        own, shared = stated.number("mscale"), stated.number("mscale_all_dim")
        return yarn_temperature(factor, own) / yarn_temperature(factor, shared)
    return yarn_temperature(factor)


def _is_nested(parameters: Fields) -> bool:
    return FULL in parameters or SLIDING in parameters
