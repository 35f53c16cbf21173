"""What describes a family, and the parts of a description that most families have in common."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxkv.layers import FullAttention, LayerSpec, SlidingWindow
from jaxkv.models.checkpoint.names import LLAMA_NAMES, Names
from jaxkv.models.config import DecoderConfig
from jaxkv.models.families.fields import Fields
from jaxkv.models.families.rope import FULL, SLIDING, read_rope

Options = dict[str, Any]  # The arguments of `DecoderConfig`.

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


@dataclasses.dataclass(frozen=True)
class Family:
    """What a `model_type` implies.

    Attributes:
      stem: How the names of transformers' classes for it begin.
      parts: Gives the options of the `DecoderConfig`, from the completed config.json.
      names: Gives the tensors whose names or forms are not Llama's.
      norm_offset: 1 if a norm is stored as `scale - 1`.
      redundant: Gives a pattern of the unwrapped names that checkpoints hold and nothing reads.
      respell: Changes config.json before transformers completes it.
      ignored: The fields of other families that transformers does not read in this one.
      head: How the name of the class with a language model's head ends.
    """

    stem: str
    parts: Callable[[Fields], Options]
    names: Callable[[DecoderConfig], Names] = lambda config: {}
    norm_offset: int = 0
    redundant: Callable[[DecoderConfig], str] = lambda config: ""
    respell: Callable[[Fields], Fields] = lambda stated: stated
    ignored: tuple[str, ...] = ()
    head: str = "ForCausalLM"

    def all_names(self, config: DecoderConfig) -> Names:
        return {**LLAMA_NAMES, **self.names(config)}


def like_llama(
    fields: Fields,
    layers: Sequence[LayerSpec],
    *,
    activation: str = "hidden_act",
    norm_eps: str = "rms_norm_eps",
    may_be_partial: bool = False,
) -> Options:
    """The options of a Llama with these layers. The keywords name fields that a family renames."""
    slides = [isinstance(spec, SlidingWindow) for spec in layers]
    rope = read_rope(fields, SLIDING if all(slides) else FULL, may_be_partial)
    window_rope = read_rope(fields, SLIDING, may_be_partial) if any(slides) else rope
    return {
        **sizes(fields),
        "max_positions": rope.max_positions or fields.count("max_position_embeddings"),
        "mlp_size": fields.count("intermediate_size"),
        "layers": layers,
        "rope": rope,
        "window_rope": None if window_rope == rope else window_rope,
        "activation": activation_of(fields, activation),
        "norm_eps": fields.number(norm_eps),
        "qkv_bias": fields.flag("attention_bias"),
        "out_bias": fields.flag("attention_bias"),
        "mlp_bias": fields.flag("mlp_bias"),
    }


def sizes(fields: Fields) -> Options:
    return {
        "vocab_size": fields.count("vocab_size"),
        "hidden_size": fields.count("hidden_size"),
        "num_heads": fields.count("num_attention_heads"),
        "max_positions": fields.count("max_position_embeddings"),
        "tie_embeddings": fields.flag("tie_word_embeddings"),
    }


def _heads_of(fields: Fields) -> tuple[int, int]:
    """The `num_kv_heads` and `head_dim` of an attention layer."""
    heads = fields.count("num_attention_heads")
    head_dim = fields.count("head_dim", fields.count("hidden_size") // heads)
    return fields.count("num_key_value_heads", heads), head_dim


def layers_of(
    fields: Fields,
    others: Mapping[str, LayerSpec] | None = None,
    *,
    may_slide: bool = True,
    default: str = FULL,
) -> list[LayerSpec]:
    """The spec for each of `layer_types`, or for `default` in each layer if there is no such list.

    Args:
      others: The specs of the types that are neither plain full attention nor a plain window.
      may_slide: Whether the family heeds `sliding_window`.
    """
    specs: dict[str, LayerSpec] = {FULL: FullAttention(*_heads_of(fields))}
    if may_slide and fields.get("sliding_window") is not None:
        specs[SLIDING] = SlidingWindow(*_heads_of(fields), fields.count("sliding_window", least=2))
    specs |= others or {}
    count = fields.count("num_hidden_layers")
    if fields.get("layer_types") is None:
        return [specs.get(default, specs[FULL])] * count
    if len(types := fields.items_of("layer_types")) != count:
        raise ValueError(f"layer_types must list num_hidden_layers={count} types, got {len(types)}")
    if SLIDING in types and SLIDING not in specs:
        raise ValueError(
            f"layer_types holds {SLIDING}, but this {fields['model_type']} model has no "
            "sliding_window in use"
        )
    if unknown := [kind for kind in types if kind not in tuple(specs)]:
        raise ValueError(f"layer_types must hold {' or '.join(specs)}, got {unknown[0]!r}")
    return [specs[kind] for kind in types]


def activation_of(fields: Fields, name: str) -> str:
    if fields[name] not in tuple(_ACTIVATIONS):
        raise ValueError(f"{name} must be one of {', '.join(_ACTIVATIONS)}, got {fields[name]!r}")
    return _ACTIVATIONS[fields[name]]
