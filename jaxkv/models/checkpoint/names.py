"""What a checkpoint calls each weight of a `Decoder`, and what else it may hold."""

import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence

from jaxkv.layers import RecurrentState
from jaxkv.models.checkpoint.forms import EXPERT, StoredForm
from jaxkv.models.config import DecoderConfig, block_layers, has_experts

# From the decoder's attributes to a tensor. The longest key that begins a weight's path counts, and
# what is left of the path is appended. "block." stands for any block, and within one, "recurrent"
# and "experts" stand for an `attention` and an `mlp` of that kind. Where a family's checkpoints
# differ, an entry lists their forms. `save` writes the first, unless it has the tensors of `like`.
Entry = str | StoredForm
Names = Mapping[str, Entry | tuple[Entry, ...]]


def fused_experts(module: str, transposed: bool = False) -> dict[str, StoredForm]:
    """Stacks of all experts, with gate and up in one, as transformers holds them in memory."""
    form = functools.partial(StoredForm, transposed=transposed)
    return {
        "block.experts.gate_proj.weight": form(f"{module}.gate_up_proj", part=0, shares=(1, 1)),
        "block.experts.up_proj.weight": form(f"{module}.gate_up_proj", part=1, shares=(1, 1)),
        "block.experts.down_proj.weight": form(f"{module}.down_proj"),
    }


def any_of(*tables: Mapping[str, Entry]) -> Names:
    """Tables of the same weights as one, in which each weight may have any of its forms."""
    return {key: tuple(table[key] for table in tables) for key in tables[0]}


SEPARATE_EXPERTS = {
    f"block.experts.{name}.weight": f"mlp.experts.{EXPERT}.{name}.weight"
    for name in ("gate_proj", "up_proj", "down_proj")
}
LLAMA_NAMES: Names = {
    "embedding": "model.embed_tokens",
    "blocks": "model.layers",
    "norm": "model.norm",
    "head": "lm_head",
    "block.attention": "self_attn",
    "block.attention_norm": "input_layernorm",
    "block.mlp": "mlp",
    "block.mlp_norm": "post_attention_layernorm",
    "block.experts.router": "mlp.gate",
    **any_of(SEPARATE_EXPERTS, fused_experts("mlp.experts")),
}

# The attributes in which one module holds another, and adds no weight to it.
_WRAPPERS = {
    "model",
    "language_model",  # A multimodal model.
    "module",  # DistributedDataParallel and DeepSpeed.
    "_orig_mod",  # torch.compile.
    "_fsdp_wrapped_module",
    "_checkpoint_wrapped_module",
    "pretrained_model",  # TRL's model with a value head.
    "base_model",  # PEFT, like the next two.
    "base_layer",
    "modules_to_save",
}

# The tensors that a text's logits do not depend on, by the pattern of their unwrapped names.
VISION, AUDIO = "the vision tower", "the audio tower"
OTHER_HEAD, BUFFER = "another head", "what config.json implies"
_UNUSED = {
    VISION: r"(vision_tower|multi_modal_projector|visual|embed_vision|vision_embedder)\..*",
    AUDIO: r"(audio_tower|embed_audio)\..*",
    OTHER_HEAD: r"(v_head|value_head|reward_head|score|classifier|medusa_head|mtp)\..*",
    BUFFER: r"(.*\.)?(rotary_emb\.\w*(inv_freq|cos|sin)\w*|position_ids|causal_mask)",
}


def forms_of(
    attributes: Sequence[str], config: DecoderConfig, names: Names, norm_offset: int
) -> list[StoredForm]:
    """How the weight that the attributes lead to may be stored, as in `blocks 0 mlp_norm scale`."""
    path, prefix = list(attributes), ""
    if path[0] == "blocks":
        block, part = int(path[1]), path[2]
        spec = config.layers[block_layers(config)[block]]
        if part == "attention" and isinstance(spec, RecurrentState):
            part = "recurrent"
        elif part == "mlp" and has_experts(config, block):
            part = "experts"
        path, prefix = ["block", part, *path[3:]], f"{names['blocks']}.{block}."
    length = next(n for n in range(len(path), 0, -1) if ".".join(path[:n]) in names)
    entries = names[".".join(path[:length])]
    rest = ["weight" if attribute == "scale" else attribute for attribute in path[length:]]

    def form_of(entry: Entry) -> StoredForm:
        if isinstance(entry, str):
            entry = StoredForm(entry, offset=norm_offset if path[-1] == "scale" else 0)
        name = ".".join([prefix + entry.name, *rest])
        return dataclasses.replace(entry, name=name, is_bias=path[-1] == "bias")

    return list(map(form_of, entries if isinstance(entries, tuple) else [entries]))


def unused_kind(stored: str) -> str | None:
    """What a tensor belongs to, if the decoder is right to do without it."""
    name = unwrapped(stored)
    return next((kind for kind, pattern in _UNUSED.items() if re.fullmatch(pattern, name)), None)


def unwrapped(stored: str) -> str:
    """What is left of a tensor's name whatever held the model: `layers.0.mlp.up_proj.weight`."""
    name = ".".join(part for part in stored.split(".") if part not in _WRAPPERS)
    return name.removeprefix("transformer.")  # GPT-2's wrapper. Within a tower, it is none.
