"""Reads transformers' config.json into a `DecoderConfig`. A family is one entry of a table."""

import re
import warnings
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from jaxkv.models.checkpoint.quantized import METHODS
from jaxkv.models.config import DecoderConfig
from jaxkv.models.families import deepseek, gemma, gpt2, gpt_oss, lfm, llama, phi3, qwen, rope
from jaxkv.models.families.family import Family
from jaxkv.models.families.fields import Fields, completed

FAMILIES = {
    "llama": llama.LLAMA,
    "mistral": llama.MISTRAL,
    "ministral3": llama.MINISTRAL3,
    "granite": llama.GRANITE,
    "phi3": phi3.PHI3,
    "smollm3": llama.SMOLLM3,
    "olmo3": llama.OLMO3,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "qwen3_moe": qwen.QWEN3_MOE,
    "qwen3_5_text": qwen.QWEN3_5,
    "qwen3_5_moe_text": qwen.QWEN3_5_MOE,
    "qwen3_vl_text": qwen.QWEN3_VL,
    "qwen3_vl_moe_text": qwen.QWEN3_VL_MOE,
    "gemma2": gemma.GEMMA2,
    "gemma3_text": gemma.GEMMA3,
    "gemma4_text": gemma.GEMMA4,
    "gemma4_unified_text": gemma.GEMMA4_UNIFIED,
    "lfm2": lfm.LFM2,
    "lfm3": lfm.LFM3,
    "gpt_oss": gpt_oss.GPT_OSS,
    "deepseek_v3": deepseek.DEEPSEEK_V3,
    "gpt2": gpt2.GPT2,
}


class Multimodal(NamedTuple):
    """A model with towers round a text model, and how it begins the names of their tensors."""

    stem: str
    text_types: tuple[str, ...]  # The first, unless its text_config names another of them.
    body: str = "model.language_model."  # In place of a text model's "model.".
    head: str = ""
    towers: str = "model."

    def renamed(self, name: str) -> str:
        """Its name for the tensor that a text model stores under `name`."""
        is_body = name.startswith("model.")
        return self.body + name.removeprefix("model.") if is_body else self.head + name


_AS_LLAVA = "language_model.model.", "language_model.", ""
MULTIMODAL = {
    "mistral3": Multimodal("Mistral3", ("mistral", "ministral3"), *_AS_LLAVA),
    "qwen3_5": Multimodal("Qwen3_5", ("qwen3_5_text",)),
    "qwen3_5_moe": Multimodal("Qwen3_5Moe", ("qwen3_5_moe_text",)),
    "qwen3_vl": Multimodal("Qwen3VL", ("qwen3_vl_text",)),
    "qwen3_vl_moe": Multimodal("Qwen3VLMoe", ("qwen3_vl_moe_text",)),
    "gemma3": Multimodal("Gemma3", ("gemma3_text",), *_AS_LLAVA),
    "gemma4": Multimodal("Gemma4", ("gemma4_text",)),
    "gemma4_unified": Multimodal("Gemma4Unified", ("gemma4_unified_text",)),
}

QUANTIZATION_FIELDS = "quantization_config", "quantization", "compression_config"

# transformers goes by model_type alone, and a trainer records the class that it was given, which
# may be a wrapper. A class with another task's head, or with code of its own, is another model.
_STEM = "|".join([f.stem for f in FAMILIES.values()] + [m.stem for m in MULTIMODAL.values()])
_LANGUAGE_MODEL = re.compile(
    rf"\w*({_STEM}|AutoModel|PeftModel)"
    r"(ForCausalLM|ForConditionalGeneration|LMHeadModel)(WithValueHead)?"
    rf"|(FSDP)?(({_STEM})(Text)?|Peft|Lora)Model"
    r"|OptimizedModule|\w*DataParallel|DeepSpeedEngine",
    re.IGNORECASE,
)

# Fields that would change a model of any family in a way that the decoder does not follow.
_UNSUPPORTED = {
    "rope_interleaved": "rotary embeddings must pair the two halves of a head",
    "dual_chunk_attention_config": "dual chunk attention is not implemented",
    "transformers_weights": "the weights must be in model.safetensors or its shards",
}


def parse(
    config: Mapping[str, Any], max_seq_len: int | None = None, ignoring: Collection[str] = ()
) -> tuple[DecoderConfig, Family]:
    """The architecture that config.json states. Raises `ValueError` or `TypeError` by field."""
    stated = _omit(config, ignoring)
    _refuse_variants(stated)
    if (model_type := stated["model_type"]) in MULTIMODAL:
        outer = {name: stated[name] for name in ["tie_word_embeddings"] if name in stated}
        stated = _omit(stated.section("text_config") | outer, ignoring)
        first, *others = MULTIMODAL[model_type].text_types
        text_type = stated.get("model_type", first) if others else first
        if text_type not in (first, *others):
            known = " or ".join((first, *others))
            raise ValueError(f"text_config's model_type must be {known}, got {text_type!r}")
        stated["model_type"] = text_type
        _refuse_variants(stated)
    if model_type == "gemma3" and stated.pop("final_logit_softcapping", None):
        message = "final_logit_softcapping is not applied in this family, as in transformers"
        warnings.warn(message, stacklevel=4)
    family = FAMILIES[stated["model_type"]]
    fields = completed(family.respell(rope.respelled(_omit(stated, family.ignored))))
    fields[rope.MAX_SEQ_LEN] = max_seq_len
    return DecoderConfig(**family.parts(fields)), family


def class_name(model_type: str) -> str:
    """transformers' class for a language model of this type."""
    if model_type in MULTIMODAL:
        return f"{MULTIMODAL[model_type].stem}ForConditionalGeneration"
    return FAMILIES[model_type].stem + FAMILIES[model_type].head


def _omit(fields: Mapping[str, Any], names: Collection[str]) -> Fields:
    return Fields({name: value for name, value in fields.items() if name not in names})


def _refuse_variants(stated: Fields) -> None:
    model_type, known = stated.get("model_type"), (*FAMILIES, *MULTIMODAL)
    if model_type not in known:
        raise ValueError(f"model_type must be one of {', '.join(known)}, got {model_type!r}")
    names = stated.get("architectures") or []
    names = names if isinstance(names, list) else [names]
    if own_class := stated.section("auto_map").get("AutoModelForCausalLM"):
        names = [*names, str(own_class).rpartition(".")[2]]
    for name in names:
        if not _LANGUAGE_MODEL.fullmatch(str(name)):
            raise ValueError(f"the architecture must be {class_name(model_type)}, got {name!r}")
    for name in QUANTIZATION_FIELDS:
        if scheme := stated.get(name):
            method = scheme.get("quant_method", name) if isinstance(scheme, dict) else scheme
            if name != "quantization_config" or method not in METHODS or method is scheme:
                raise ValueError(
                    f"by {name}, the checkpoint is quantised ({method}), and only "
                    f"{' and '.join(METHODS)} are read. Load the model's plain checkpoint with "
                    "quantize=, or remove that field if a merge has left it beside plain weights"
                )
    if stated.get("is_causal") is False:
        raise ValueError("is_causal=False is not supported: a KV cache needs causal attention")
    if stated.get("use_bidirectional_attention") != "vision":  # That leaves text causal.
        stated.refuse("use_bidirectional_attention", "a KV cache needs causal attention")
    if not model_type.startswith("gemma4"):
        stated.refuse("per_layer_config", "layers may differ only by layer_types")
    for name, reason in _UNSUPPORTED.items():
        stated.refuse(name, reason)
    if stated.get("auto_map"):
        message = f"the checkpoint's own code (auto_map) is not run: it is read as a {model_type}"
        warnings.warn(message, stacklevel=5)
