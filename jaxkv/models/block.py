"""One block of a decoder: a token mixer and a feed-forward, each between norms."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxkv import Step
from jaxkv.layers import FullAttention, MultiHeadLayer, RecurrentState
from jaxkv.models.config import DecoderConfig, block_layers, has_experts, rope_of
from jaxkv.models.parts.embeddings import BlockInputGate
from jaxkv.models.parts.experts import MixtureOfExperts, NormedExperts
from jaxkv.models.parts.mlp import MLP
from jaxkv.models.parts.norms import NORMS
from jaxkv.nnx.attention import Attention, KeysAndValues
from jaxkv.nnx.groups import Groups
from jaxkv.nnx.latent import LatentAttention


class Block(nnx.Module):
    """Block number `index` of a decoder. `attention` is its token mixer, of whatever kind."""

    def __init__(self, config: DecoderConfig, index: int, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        def norm(is_used: bool) -> Any:
            return build_stream_norm(config, rngs) if is_used else None

        def input_gate(width: int) -> BlockInputGate:
            options: Any = {"activation": config.activation, "norm_eps": config.norm_eps}
            return BlockInputGate(config.hidden_size, width, **options, dtype=dtype, rngs=rngs)

        self.attention = _build_token_mixer(config, index, dtype, rngs)
        self.mlp = _build_feed_forward(config, index, dtype, rngs)
        self.attention_norm = norm(config.pre_norms)
        self.mlp_norm = norm(config.pre_norms and not isinstance(self.mlp, NormedExperts))
        self.attention_post_norm = norm(config.post_norms)
        self.mlp_post_norm = norm(config.post_norms)
        self.residual_scale = config.residual_scale
        self.input_gate = input_gate(config.block_input_size) if config.block_input_size else None
        self.output_scale = nnx.Param(jnp.ones(1, jnp.float32)) if config.block_scales else None

    def __call__(
        self,
        cache: Any,
        step: Step | Groups | None,
        layer: int | jax.Array,
        x: jax.Array,
        *,
        block_input: jax.Array | None = None,
        kv: KeysAndValues | None = None,
        **runs: jax.Array,
    ) -> tuple[Any, jax.Array]:
        """Takes its token mixer's arguments, and its part of what `BlockInputs` makes.

        With no cache, blocks that share K and V are given them in `kv`. Any `runs` go to the mixer.
        """
        y = _normalize(self.attention_norm, x)
        if kv is None:
            cache, y = self.attention(cache, step, layer, y, **runs)
        else:
            y = self._sharing_attention.attend_over(kv, y, groups=step, **runs)
        x += _normalize(self.attention_post_norm, y) * self.residual_scale

        y = _normalize(self.mlp_norm, x)
        if step is not None and isinstance(self.mlp, MixtureOfExperts):
            y = self.mlp(y, step.mask)
        else:
            y = self.mlp(y)
        x += _normalize(self.mlp_post_norm, y) * self.residual_scale

        if self.input_gate is not None and block_input is not None:
            x += self.input_gate(x, block_input)
        return cache, x if self.output_scale is None else x * self.output_scale[0]

    def project_kv(self, x: jax.Array, positions: jax.Array | None = None) -> KeysAndValues:
        return self._sharing_attention.project_kv(_normalize(self.attention_norm, x), positions)

    @property
    def _sharing_attention(self) -> Any:
        if not all(hasattr(self.attention, name) for name in ("project_kv", "attend_over")):
            raise TypeError(
                "the token mixer of a block that shares K and V must have Attention's project_kv "
                f"and attend_over, got {type(self.attention).__name__}"
            )
        return self.attention


def build_stream_norm(config: DecoderConfig, rngs: nnx.Rngs) -> Any:
    return NORMS[config.norm](config.hidden_size, epsilon=config.norm_eps, rngs=rngs)


def _build_token_mixer(config: DecoderConfig, index: int, dtype: DTypeLike, rngs: nnx.Rngs) -> Any:
    spec: Any = config.layers[block_layers(config)[index]]
    if isinstance(spec, RecurrentState):
        assert config.recurrent is not None
        return config.recurrent.build(
            config.hidden_size, norm_eps=config.norm_eps, dtype=dtype, rngs=rngs
        )
    options: Any = dataclasses.asdict(spec) | {
        "features": config.hidden_size,
        "num_heads": config.num_heads,
        "rope": None if index in config.no_rope_blocks else rope_of(config, spec),
        "scale": config.attention_scale,
        "dtype": dtype,
        "rngs": rngs,
    }
    if not isinstance(spec, MultiHeadLayer):
        assert config.latent is not None
        return LatentAttention(**options, **dataclasses.asdict(config.latent))
    options |= dataclasses.asdict(config.attention)
    options["k_as_v"] &= isinstance(spec, FullAttention)
    return Attention(
        **options,
        bidirectional=not (config.vectors.causal_full_layers and isinstance(spec, FullAttention)),
        shares_kv=index >= len(config.layers),
        qk_norm=config.qk_norm,
        norm_eps=config.norm_eps,
        soft_cap=config.attention_soft_cap,
        qkv_bias=config.qkv_bias,
        out_bias=config.out_bias,
    )


def _build_feed_forward(config: DecoderConfig, index: int, dtype: DTypeLike, rngs: nnx.Rngs) -> Any:
    options: Any = {"activation": config.activation, "dtype": dtype, "rngs": rngs}
    if config.experts is not None and has_experts(config, index):
        return config.experts.build(config.hidden_size, norm_eps=config.norm_eps, **options)
    width = (index >= len(config.layers) and config.sharing_mlp_size) or config.mlp_size
    return MLP(config.hidden_size, width, gated=config.gated_mlp, bias=config.mlp_bias, **options)


def _normalize(norm: Any, x: jax.Array) -> jax.Array:
    return x if norm is None else norm(x)
