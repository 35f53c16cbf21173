"""Grouped-query attention, with the paged cache and without it."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxkv import Cache, Step, attend
from jaxkv.cache.attention import LayerOfSpec
from jaxkv.checks import positive_number, whole_number
from jaxkv.layers import MultiHeadLayer
from jaxkv.nnx.alibi import alibi
from jaxkv.nnx.cache_free import causal_attention, spec_of
from jaxkv.nnx.linear import Linear
from jaxkv.nnx.mixer import TokenMixer
from jaxkv.nnx.rope import Rope, check_rope

KeysAndValues = tuple[jax.Array, jax.Array]


class Attention(TokenMixer):
    """Causal grouped-query self-attention that trains without a cache and samples with one.

    Args:
      features: The width of the input and the output.
      num_heads: Query heads.
      num_kv_heads: A divisor of `num_heads`, which is the default.
      head_dim: The default is `features // num_heads`.
      window: The query at position p sees p-window+1 .. p. None sees every earlier token.
      chunk: In place of a window: the query at position p sees `p // chunk * chunk` .. p.
      rope: The rotary embedding, or None for none.
      qk_norm: Whether each head of q and k is RMS-normalised, with `norm_eps`, before rotating.
      scale: Multiplies the scores. The default is `head_dim ** -0.5`.
      soft_cap: Bounds the scaled scores to `soft_cap * tanh(scores / soft_cap)`.
      sinks: Whether each head has a learned sink, in the attribute `sinks`. They start at 0.
      alibi: Whether scores get ALiBi's penalty for distance. Models with it use `rope=None`.
      qkv_bias: Whether `q_proj`, `k_proj` and `v_proj` have a bias.
      out_bias: Whether `o_proj` has one.
      dtype: Of the projections' weights, which are `[outputs, inputs]`, and of q, k and v.

    Attributes:
      spec: This layer's entry for `CacheConfig.layers`.
    """

    def __init__(
        self,
        features: int,
        num_heads: int,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        *,
        window: int | None = None,
        chunk: int | None = None,
        rope: Rope | None = Rope(),  # noqa: B008 (frozen)
        qk_norm: bool = False,
        norm_eps: float = 1e-6,
        scale: float | None = None,
        soft_cap: float | None = None,
        sinks: bool = False,
        alibi: bool = False,
        qkv_bias: bool = False,
        out_bias: bool = False,
        dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        self.features = whole_number("features", features)
        self.num_heads = whole_number("num_heads", num_heads)
        num_kv_heads = num_heads if num_kv_heads is None else num_kv_heads
        head_dim = features // num_heads if head_dim is None else head_dim
        self.spec: MultiHeadLayer = spec_of(num_kv_heads, head_dim, window, chunk)
        check_heads(num_heads, self.spec, rope)
        self.rope = rope
        self.dtype = jnp.dtype(dtype)
        self.scale = None if scale is None else positive_number("scale", scale)
        self.soft_cap = None if soft_cap is None else positive_number("soft_cap", soft_cap)
        self.sinks = nnx.Param(jnp.zeros(num_heads, jnp.float32)) if sinks else None
        self.alibi = bool(alibi)

        def heads(count: int) -> Linear:
            return Linear(features, count * head_dim, bias=qkv_bias, dtype=dtype, rngs=rngs)

        self.q_proj = heads(num_heads)
        self.k_proj = heads(num_kv_heads)
        self.v_proj = heads(num_kv_heads)
        self.o_proj = Linear(num_heads * head_dim, features, bias=out_bias, dtype=dtype, rngs=rngs)
        self.q_norm = nnx.RMSNorm(head_dim, epsilon=norm_eps, rngs=rngs) if qk_norm else None
        self.k_norm = nnx.RMSNorm(head_dim, epsilon=norm_eps, rngs=rngs) if qk_norm else None

    def _paged(
        self, cache: Cache, step: Step, layer: int | jax.Array, x: jax.Array
    ) -> tuple[Cache, jax.Array]:
        own: Any = LayerOfSpec(layer, self.spec)
        cache, y = attend(cache, step, own, *self._heads(x, step.positions), **self._options())
        return cache, self._output(x, y)

    def _cache_free(self, x: jax.Array, positions: jax.Array) -> jax.Array:
        return self._attend_over(self._keys_and_values(x, positions), x, positions)

    def _attend_over(self, kv: KeysAndValues, x: jax.Array, positions: jax.Array) -> jax.Array:
        span = dataclasses.asdict(self.spec)  # Such as its window.
        del span["num_kv_heads"], span["head_dim"]
        q, (k, v) = self._queries(x, positions), kv
        return self._output(x, causal_attention(q, k, v, **span, **self._options()))

    def _options(self) -> dict[str, Any]:
        """What both ways of attending are told."""
        return {
            "scale": self.scale,
            "soft_cap": self.soft_cap,
            "sinks": None if self.sinks is None else self.sinks[...],
            "score_mod": alibi(self.num_heads) if self.alibi else None,
        }

    def _heads(self, x: jax.Array, positions: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        return self._queries(x, positions), *self._keys_and_values(x, positions)

    def _queries(self, x: jax.Array, positions: jax.Array) -> jax.Array:
        return self._normalized_and_rotated(self._split(self.q_proj(x)), self.q_norm, positions)

    def _keys_and_values(self, x: jax.Array, positions: jax.Array) -> KeysAndValues:
        k = self._split(self.k_proj(x))
        return self._normalized_and_rotated(k, self.k_norm, positions), self._values(x, k).astype(
            self.dtype
        )

    def _values(self, x: jax.Array, raw_keys: jax.Array) -> jax.Array:
        return self._split(self.v_proj(x))

    def _split(self, projected: jax.Array) -> jax.Array:
        return projected.reshape(*projected.shape[:-1], -1, self.spec.head_dim)

    def _normalized_and_rotated(
        self, heads: jax.Array, norm: Any, positions: jax.Array
    ) -> jax.Array:
        heads = heads if norm is None else self._normalized(norm, heads)
        return (heads if self.rope is None else self.rope(heads, positions)).astype(self.dtype)

    def _normalized(self, norm: nnx.RMSNorm, heads: jax.Array) -> jax.Array:
        return norm(heads)

    def _output(self, x: jax.Array, y: jax.Array) -> jax.Array:
        """The layer's output for the input `x`, from its heads' outputs `y`."""
        return self._merge(y)

    def _merge(self, y: jax.Array) -> jax.Array:
        return self.o_proj(y.reshape(*y.shape[:-2], -1))


def check_heads(num_heads: int, spec: MultiHeadLayer, rope: Rope | None) -> None:
    """Refuses heads that cannot be grouped or rotated."""
    if num_heads % spec.num_kv_heads:
        raise ValueError(
            f"num_heads must be a multiple of num_kv_heads={spec.num_kv_heads}, got {num_heads}"
        )
    check_rope(rope, "head_dim", spec.head_dim)
