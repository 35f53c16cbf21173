"""gpt-oss: sinks, windows in every other layer, and experts with biases."""

import functools

from jaxkv.models.checkpoint.forms import StoredForm
from jaxkv.models.checkpoint.names import Names
from jaxkv.models.families.family import Family, Options, layers_of, like_llama
from jaxkv.models.families.fields import MAX_EXPERTS, Fields
from jaxkv.models.parts.attention import AttentionConfig
from jaxkv.models.parts.experts import ExpertsConfig
from jaxkv.models.parts.routing import SoftmaxRouting

_SWIGLU_ALPHA = 1.702  # Older versions of transformers have no field for this, or for the limit.
_SWIGLU_LIMIT = 7.0

_alternating = functools.partial(StoredForm, transposed=True, shares=(1, 1), run_length=1)
_NAMES: Names = {
    "block.experts.router": "mlp.router",
    "block.experts.gate_proj.weight": _alternating("mlp.experts.gate_up_proj", part=0),
    "block.experts.gate_proj.bias": _alternating("mlp.experts.gate_up_proj_bias", part=0),
    "block.experts.up_proj.weight": _alternating("mlp.experts.gate_up_proj", part=1),
    "block.experts.up_proj.bias": _alternating("mlp.experts.gate_up_proj_bias", part=1),
    "block.experts.down_proj.weight": StoredForm("mlp.experts.down_proj", transposed=True),
    "block.experts.down_proj.bias": "mlp.experts.down_proj_bias",
}


def _parts(fields: Fields) -> Options:
    experts = ExpertsConfig(
        num_experts=fields.count("num_local_experts", most=MAX_EXPERTS),
        top_k=fields.count("num_experts_per_tok"),
        width=fields.count("intermediate_size"),
        routing=SoftmaxRouting(normalize=True),
        bias=True,
        clamped_swiglu=(
            fields.number("swiglu_alpha", _SWIGLU_ALPHA),
            fields.number("swiglu_limit", _SWIGLU_LIMIT),
        ),
    )
    return like_llama(fields, layers_of(fields)) | {
        "attention": AttentionConfig(sinks=True),
        "experts": experts,
    }


GPT_OSS = Family("GptOss", _parts, lambda config: _NAMES)
