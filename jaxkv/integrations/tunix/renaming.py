"""An actor's weights under a `Decoder`'s paths, with each matrix as `[outputs, inputs]`."""

import dataclasses
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from jaxkv.layers import RecurrentState
from jaxkv.models import DecoderConfig
from jaxkv.models.config import block_layers

Weights = dict[str, jax.Array]  # By their paths, such as "layers/0/attn/q_proj/w".
Renamed = Iterator[tuple[str, jax.Array]]

# A block's norms: our name, and those that Tunix's models have for it.
_NORMS = {
    "attention_norm": ["input_layernorm", "pre_attention_norm"],
    "mlp_norm": ["post_attention_layernorm", "pre_ffw_norm"],
    "attention_post_norm": ["post_attn_norm", "post_attention_norm"],
    "mlp_post_norm": ["post_ffw_norm"],
    "attention/q_norm": ["attn/q_norm", "attn/_query_norm"],
    "attention/k_norm": ["attn/k_norm", "attn/_key_norm"],
    "input_gate/norm": ["post_per_layer_input_norm"],
    "mlp/shared_post_norm": ["dense_post_ffw_norm"],
    "mlp/routed_norm": ["moe_pre_ffw_norm"],
    "mlp/routed_post_norm": ["moe_post_ffw_norm"],
}
_DELTA_NET = {
    "qkv_proj": "in_proj_qkv",
    "gate_proj": "in_proj_z",
    "o_proj": "out_proj",
    "beta_proj": "in_proj_b",
    "decay_proj": "in_proj_a",
}


@dataclasses.dataclass
class Renamer:
    """Takes each weight out of `left`, which ends with those that have no place."""

    architecture: DecoderConfig
    norm_offset: int
    left: Weights

    def __iter__(self) -> Renamed:
        take = self.left.pop
        yield "embedding/weight", take("embedder/input_embedding")
        yield from self._norm("norm", "final_norm")
        if not self.architecture.tie_embeddings:
            yield "head/weight", take("lm_head/w").T
        if self.architecture.block_input_size:
            yield "block_inputs/embedding/weight", take("embedder/per_layer_input_embedding")
            yield "block_inputs/proj/weight", take("embedder/per_layer_model_projection/w").T
            yield from self._norm("block_inputs/norm", "embedder/per_layer_projection_norm")
        for index, layer in enumerate(block_layers(self.architecture)):
            for name, weight in self._block(f"layers/{index}", self.architecture.layers[layer]):
                yield f"blocks/{index}/{name}", weight

    def _block(self, layer: str, spec: object) -> Renamed:
        take, has_experts = self.left.pop, self.architecture.experts is not None
        if isinstance(spec, RecurrentState):
            yield from self._delta_net(f"{layer}/linear_attn")
        else:
            yield from self._attention(f"{layer}/attn")
        mlp = "mlp/shared" if has_experts else "mlp"
        for name in ("gate_proj", "up_proj", "down_proj"):
            yield f"{mlp}/{name}/weight", take(f"{layer}/mlp/{name}/kernel").T
        if has_experts:
            yield from self._norm("mlp/shared_norm", f"{layer}/pre_ffw_norm")
            yield from self._experts(f"{layer}/moe")
        if self.architecture.block_input_size:
            yield "input_gate/gate_proj/weight", take(f"{layer}/per_layer_input_gate/w").T
            yield "input_gate/down_proj/weight", take(f"{layer}/per_layer_projection/w").T
        if self.architecture.block_scales:
            yield "output_scale", take(f"{layer}/skip_scale")
        for name, aliases in _NORMS.items():
            for alias in aliases:
                yield from self._norm(name, f"{layer}/{alias}")

    def _attention(self, module: str) -> Renamed:
        take, width = self.left.pop, self.architecture.hidden_size
        heads: Weights = {}  # Each is `[heads, head_dim, width]`.
        for name in "q", "k", "v":
            if f"{module}/{name}_proj/w" in self.left:
                heads[name] = take(f"{module}/{name}_proj/w").transpose(1, 2, 0)
            if self.architecture.qkv_bias:
                yield f"attention/{name}_proj/bias", take(f"{module}/{name}_bias")
        for names in "qkv", "kv", "q", "k":  # Gemma stacks those of one shape.
            if f"{module}/{names}_einsum/w" in self.left:
                stack = take(f"{module}/{names}_einsum/w").mT
                heads |= zip(names, stack if len(names) > 1 else [stack], strict=True)
        if self.architecture.attention.gated:
            heads["q"], heads["gate"] = jnp.split(heads["q"], 2, axis=1)
        for name, weight in heads.items():
            yield f"attention/{name}_proj/weight", weight.reshape(-1, width)
        output = "o_proj" if f"{module}/o_proj/w" in self.left else "attn_vec_einsum"
        yield "attention/o_proj/weight", take(f"{module}/{output}/w").reshape(-1, width).T

    def _delta_net(self, module: str) -> Renamed:
        take = self.left.pop
        for name, theirs in _DELTA_NET.items():
            yield f"attention/{name}/weight", take(f"{module}/{theirs}/kernel").T
        yield "attention/conv/weight", take(f"{module}/conv1d/kernel")[:, 0]
        yield "attention/a_log", take(f"{module}/A_log")
        yield "attention/dt_bias", take(f"{module}/dt_bias")
        yield "attention/out_norm/scale", take(f"{module}/norm/w")  # It never has the offset.

    def _experts(self, module: str) -> Renamed:
        take = self.left.pop
        gate, up = jnp.unstack(take(f"{module}/gating_einsum"), axis=1)
        yield from {"mlp/gate_proj/weight": gate, "mlp/up_proj/weight": up}.items()
        yield "mlp/down_proj/weight", take(f"{module}/linear").mT
        yield "mlp/router/weight", take(f"{module}/router_logits").T
        yield "mlp/router_norm/scale", take(f"{module}/router_scale")
        yield "mlp/expert_scales", take(f"{module}/per_expert_scale")

    def _norm(self, name: str, module: str) -> Renamed:
        """Nothing, if the actor has no such norm."""
        for path in self.left.keys() & {f"{module}/scale", f"{module}/w"}:
            yield f"{name}/scale", self.left.pop(path).astype(jnp.float32) + self.norm_offset
