"""The architecture of a decoder."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax

from jaxkv.checks import positive_number, whole_number
from jaxkv.config import checked_layers
from jaxkv.layers import MultiHeadLayer, SlidingWindow
from jaxkv.nnx.attention import check_heads
from jaxkv.nnx.rope import Rope

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    """The architecture of a `Decoder`. Frozen and hashable. The defaults make a Llama.

    Attributes:
      vocab_size: Token ids run from 0 to `vocab_size - 1`.
      hidden_size: The width of the residual stream.
      mlp_size: The width inside the gated MLP.
      num_heads: Query heads, a multiple of every layer's KV heads.
      layers: A spec with K and V for each layer, such as `FullAttention` or `SlidingWindow`.
      max_positions: The longest sequence that the model was made for.
      rope: The rotary embedding.
      window_rope: That of the window layers, where it differs.
      activation: "silu", "gelu", "gelu_tanh" or "relu".
      norm_eps: Of every RMS norm.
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
    """

    vocab_size: int
    hidden_size: int
    mlp_size: int
    num_heads: int
    layers: Sequence[MultiHeadLayer]
    max_positions: int = 131_072
    rope: Rope = Rope()  # noqa: RUF009 (frozen)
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

    def __post_init__(self) -> None:
        settle = functools.partial(object.__setattr__, self)
        for name in ("vocab_size", "hidden_size", "mlp_size", "num_heads", "max_positions"):
            settle(name, whole_number(name, getattr(self, name)))
        for name in ("norm_eps", "embedding_scale"):
            settle(name, positive_number(name, getattr(self, name)))
        for name in ("attention_scale", "attention_soft_cap", "logit_soft_cap"):
            if getattr(self, name) is not None:
                settle(name, positive_number(name, getattr(self, name)))
        settle("layers", checked_layers(self.layers))
        for spec in self.layers:
            if not isinstance(spec, MultiHeadLayer):
                raise TypeError(
                    f"a Decoder's layers must have K and V, got {spec}. Build a model with such "
                    "layers from jaxkv.nnx"
                )
            check_heads(self.num_heads, spec, rope_of(self, spec))
        if self.activation not in ACTIVATIONS:
            raise ValueError(
                f"activation must be one of {', '.join(ACTIVATIONS)}, got {self.activation!r}"
            )


def rope_of(config: DecoderConfig, spec: MultiHeadLayer) -> Rope:
    """The rotary embedding of a layer of this kind."""
    return (isinstance(spec, SlidingWindow) and config.window_rope) or config.rope
