"""The architecture of a decoder."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from jaxkv.checks import positive_number, set_whole_numbers, whole_number
from jaxkv.config import checked_layers
from jaxkv.layers import LatentAttention, LayerSpec, MultiHeadLayer, SlidingWindow
from jaxkv.models.parts.attention import AttentionConfig
from jaxkv.models.parts.delta_net import DeltaNetConfig
from jaxkv.models.parts.embeddings import VectorsConfig
from jaxkv.models.parts.experts import ExpertsConfig
from jaxkv.models.parts.latent import LatentConfig
from jaxkv.models.parts.mlp import ACTIVATIONS
from jaxkv.models.parts.norms import NORMS
from jaxkv.models.parts.short_conv import ShortConvConfig
from jaxkv.nnx.attention import check_heads
from jaxkv.nnx.rope import Rope, check_rope


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    """The architecture of a `Decoder`. Frozen and hashable. The defaults make a Llama.

    `load_config` gives that of any family, and `dataclasses.replace` changes it. The parts in
    `attention`, `latent`, `recurrent`, `experts` and `vectors` come from there, and their classes
    are not public.

    Attributes:
      vocab_size: Token ids run from 0 to `vocab_size - 1`.
      hidden_size: The width of the residual stream.
      mlp_size: The width inside the MLP.
      num_heads: Query heads, a multiple of every layer's KV heads.
      layers: The cache's layers: a spec for each block that stores something, such as
        `FullAttention`. Its kind decides the block's token mixer.
      max_positions: The longest sequence that the model was made for.
      rope: The rotary embedding, or None for none.
      window_rope: That of the window layers, where it differs.
      activation: "silu", "gelu", "gelu_tanh" or "relu".
      norm_eps: Of every norm.
      tie_embeddings: Whether the embedding is the output head too.
      qkv_bias: Whether the q, k and v projections have a bias.
      out_bias: Whether attention's output projection has one.
      mlp_bias: Whether the MLP's projections have one.
      qk_norm: Whether each head of q and k is normalised.
      post_norms: Whether the outputs of attention and the MLP are normalised, as in Gemma.
      embedding_scale: Multiplies the embedded tokens.
      attention_scale: Multiplies attention's scores. The default is `head_dim ** -0.5`.
      attention_soft_cap: Bounds attention's scores with a tanh.
      logit_soft_cap: Bounds the logits with a tanh.
      attention: How the layers with K and V differ from Llama's in other ways.
      latent: The token mixer of `LatentAttention` layers.
      recurrent: That of `RecurrentState` layers.
      shared_layers: Adds a block at the end for each of these layers, which reads that layer's K
        and V and stores nothing.
      sharing_mlp_size: The width inside those blocks' MLP, where it differs.
      gated_mlp: Whether the MLP has a gate.
      experts: A mixture of experts in the MLP's place.
      norm: "rms" or "layer", for the norms of the residual stream.
      pre_norms: Whether the inputs of attention and the MLP are normalised.
      no_rope_blocks: The blocks that rotate nothing.
      learned_positions: Whether a table of `max_positions` rows is added to the embedded tokens.
      block_input_size: The width of each block's own embedding of the token, or 0 for none.
      block_scales: Whether each block ends by multiplying the stream by a number of its own.
      residual_scale: Multiplies what attention and the MLP add to the stream.
      logit_scale: Multiplies the logits, before any soft cap.
      vectors: How it treats `Embeddings`. Nothing else depends on this.
    """

    vocab_size: int
    hidden_size: int
    mlp_size: int
    num_heads: int
    layers: Sequence[LayerSpec]
    max_positions: int = 131_072
    rope: Rope | None = Rope()  # noqa: RUF009 (frozen)
    window_rope: Rope | None = None
    activation: str = "silu"
    norm_eps: float = 1e-6
    tie_embeddings: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    post_norms: bool = False
    embedding_scale: float = 1.0
    attention_scale: float | None = None
    attention_soft_cap: float | None = None
    logit_soft_cap: float | None = None
    attention: AttentionConfig = AttentionConfig()  # noqa: RUF009 (frozen)
    latent: LatentConfig | None = None
    recurrent: DeltaNetConfig | ShortConvConfig | None = None
    shared_layers: Sequence[int] = ()
    sharing_mlp_size: int | None = None
    gated_mlp: bool = True
    experts: ExpertsConfig | None = None
    norm: str = "rms"
    pre_norms: bool = True
    no_rope_blocks: Sequence[int] = ()
    learned_positions: bool = False
    block_input_size: int = 0
    block_scales: bool = False
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    vectors: VectorsConfig = VectorsConfig()  # noqa: RUF009 (frozen)

    def __post_init__(self) -> None:
        settle = functools.partial(object.__setattr__, self)
        set_whole_numbers(self, vocab_size=1, hidden_size=1, mlp_size=1, num_heads=1)
        set_whole_numbers(self, max_positions=1, block_input_size=0)
        for name in ("norm_eps", "embedding_scale", "residual_scale", "logit_scale"):
            settle(name, positive_number(name, getattr(self, name)))
        for name in ("attention_scale", "attention_soft_cap", "logit_soft_cap"):
            if getattr(self, name) is not None:
                settle(name, positive_number(name, getattr(self, name)))
        if self.sharing_mlp_size is not None:
            set_whole_numbers(self, sharing_mlp_size=1)
        for name, known in ("activation", ACTIVATIONS), ("norm", NORMS):
            if (value := getattr(self, name)) not in known:
                raise ValueError(f"{name} must be one of {', '.join(known)}, got {value!r}")

        settle("layers", checked_layers(self.layers))
        for spec in dict.fromkeys(self.layers):
            _check_mixer(self, spec)
        settle("shared_layers", _indices("shared_layers", self.shared_layers, len(self.layers)))
        for layer in self.shared_layers:
            if not isinstance(self.layers[layer], MultiHeadLayer):
                raise ValueError(f"shared_layers must have K and V, got {self.layers[layer]}")
        blocks = len(block_layers(self))
        settle("no_rope_blocks", _indices("no_rope_blocks", self.no_rope_blocks, blocks))


def block_layers(config: DecoderConfig) -> tuple[int, ...]:
    """For each block, the layer of the cache that it uses."""
    return (*range(len(config.layers)), *config.shared_layers)


def has_experts(config: DecoderConfig, block: int) -> bool:
    return config.experts is not None and block not in config.experts.dense_blocks


def rope_of(config: DecoderConfig, spec: LayerSpec) -> Rope | None:
    """The rotary embedding of a layer of this kind."""
    return (isinstance(spec, SlidingWindow) and config.window_rope) or config.rope


def _check_mixer(config: DecoderConfig, spec: LayerSpec) -> None:
    if isinstance(spec, MultiHeadLayer):
        check_heads(config.num_heads, spec, rope_of(config, spec))
    elif isinstance(spec, LatentAttention) and config.latent is not None:
        check_rope(config.rope, "rope_dim", spec.rope_dim)
    elif config.recurrent is None or spec != config.recurrent.spec:
        raise TypeError(
            f"a Decoder's layers must have K and V, got {spec}, which neither `latent` nor "
            "`recurrent` describes. Start from load_config, or build a model from jaxkv.nnx"
        )


def _indices(name: str, values: Any, count: int) -> tuple[int, ...]:
    indices = tuple(whole_number(f"each of {name}", value, least=0) for value in values)
    if any(index >= count for index in indices):
        raise ValueError(f"{name} must be in 0 .. {count - 1}, got {indices}")
    return indices
