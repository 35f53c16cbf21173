"""Grouped-query attention, with the paged cache and without it."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.lax import collapse
from jax.typing import ArrayLike, DTypeLike

from jaxkv import Cache, Step, attend
from jaxkv.checks import positive_number, whole_number
from jaxkv.layers import MultiHeadLayer
from jaxkv.nnx.alibi import alibi
from jaxkv.nnx.cache_free import causal_attention, spec_of
from jaxkv.nnx.groups import Groups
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
      joint_qk_norm: Whether that norm spans all heads at once, as in Olmo 3.
      v_norm: Whether each head of v is normalised, with no learned scale, as in Gemma 4.
      k_as_v: Whether v starts from k's projection, and has none of its own.
      shares_kv: Whether it has no K and V, and reads another layer's. With a cache, call it with
        that layer's number. Without one, hand that layer's `project_kv` to `attend_over`.
      gated: Whether a sigmoid of the input multiplies the heads' output, as in Qwen3.5.
      head_gates: In place of that: whether each head has one such gate, as in LFM3.
      query_growth: `(beta, span)` multiplies q by `1 + beta * log(1 + position // span)`, as in
        Ministral 3, so that a long context does not flatten attention.
      scale: Multiplies the scores. The default is `head_dim ** -0.5`.
      soft_cap: Bounds the scaled scores to `soft_cap * tanh(scores / soft_cap)`.
      sinks: Whether each head has a learned sink, in the attribute `sinks`. They start at 0.
      alibi: Whether scores get ALiBi's penalty for distance. Models with it use `rope=None`.
      bidirectional: Whether the vectors of a bidirectional run see each other in this layer.
      qkv_bias: Whether `q_proj`, `k_proj`, `v_proj` and `gate_proj` have a bias.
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
        joint_qk_norm: bool = False,
        v_norm: bool = False,
        k_as_v: bool = False,
        shares_kv: bool = False,
        gated: bool = False,
        head_gates: bool = False,
        query_growth: tuple[float, int] | None = None,
        norm_eps: float = 1e-6,
        scale: float | None = None,
        soft_cap: float | None = None,
        sinks: bool = False,
        alibi: bool = False,
        bidirectional: bool = True,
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
        self.alibi, self.joint_qk_norm = bool(alibi), bool(joint_qk_norm)
        self.bidirectional = bool(bidirectional)
        self.query_growth = query_growth and (
            positive_number("query_growth's beta", query_growth[0]),
            whole_number("query_growth's span", query_growth[1]),
        )

        def heads(count: int) -> Linear:
            return Linear(features, count * head_dim, bias=qkv_bias, dtype=dtype, rngs=rngs)

        def norm(count: int, use_scale: bool = True) -> nnx.RMSNorm:
            return nnx.RMSNorm(count * head_dim, epsilon=norm_eps, use_scale=use_scale, rngs=rngs)

        q_span, k_span = (num_heads, num_kv_heads) if joint_qk_norm else (1, 1)
        self.q_proj = heads(num_heads)
        self.k_proj = None if shares_kv else heads(num_kv_heads)
        self.v_proj = None if shares_kv or k_as_v else heads(num_kv_heads)
        self.o_proj = Linear(num_heads * head_dim, features, bias=out_bias, dtype=dtype, rngs=rngs)
        self.q_norm = norm(q_span) if qk_norm else None
        self.k_norm = norm(k_span) if qk_norm and not shares_kv else None
        self.v_norm = norm(1, use_scale=False) if v_norm and not shares_kv else None
        if head_gates:
            self.gate_proj: Any = Linear(features, num_heads, bias=False, dtype=dtype, rngs=rngs)
        else:
            self.gate_proj = heads(num_heads) if gated else None

    def project_kv(self, x: jax.Array, positions: ArrayLike | None = None) -> KeysAndValues:
        """K and V of `x[..., T, features]`, for layers that share them.

        `positions` are as for `forward`. For the tokens of `Groups`, pass `groups.positions`.
        """
        if self.k_proj is None:
            raise TypeError("this layer shares another's K and V: hand those to attend_over")
        raw = self._split(self.k_proj(x))
        k = self._finish_heads(raw, self.k_norm, self._locate_tokens(x, positions))
        v = raw if self.v_proj is None else self._split(self.v_proj(x))
        return k, (v if self.v_norm is None else self.v_norm(v)).astype(self.dtype)

    def attend_over(
        self,
        kv: KeysAndValues,
        x: jax.Array,
        positions: ArrayLike | None = None,
        *,
        runs: ArrayLike | None = None,
        groups: Groups | None = None,
    ) -> jax.Array:
        """`forward`, over the K and V that some layer's `project_kv` gave."""
        span = dataclasses.asdict(self.spec)  # Such as its window.
        del span["num_kv_heads"], span["head_dim"]
        q, (k, v) = self.project_q(x, self._locate_tokens(x, positions, groups)), kv
        y = causal_attention(q, k, v, **span, **self._options(), **self._layout(runs, groups))
        return self._project_out(x, y).astype(x.dtype)

    def _mix_with_cache(
        self, cache: Cache, step: Step, layer: int | jax.Array, x: jax.Array
    ) -> tuple[Cache, jax.Array]:
        q, k, v = self._heads(x, step.positions)
        options: Any = self._options() | {"spec": self.spec, "bidirectional": self.bidirectional}
        cache, y = attend(cache, step, layer, q, k, v, **options)
        return cache, self._project_out(x, y)

    def _mix_without_cache(self, x: jax.Array, positions: jax.Array, **layout: Any) -> jax.Array:
        return self.attend_over(self.project_kv(x, positions), x, positions, **layout)

    def _options(self) -> dict[str, Any]:
        """What both ways of attending are told."""
        return {
            "scale": self.scale,
            "soft_cap": self.soft_cap,
            "sinks": None if self.sinks is None else self.sinks[...],
            "score_mod": alibi(self.num_heads) if self.alibi else None,
        }

    def _heads(self, x: jax.Array, positions: jax.Array) -> tuple[jax.Array, Any, Any]:
        """q, k and v. With None for the last two, `attend` only reads the layer."""
        q = self.project_q(x, positions)
        return (q, None, None) if self.k_proj is None else (q, *self.project_kv(x, positions))

    def project_q(self, x: jax.Array, positions: jax.Array) -> jax.Array:
        """The rotated queries of `x[..., T, features]`, as `[..., T, heads, head_dim]`."""
        q = self._finish_heads(self._split(self.q_proj(x)), self.q_norm, positions)
        if self.query_growth is None:
            return q
        beta, span = self.query_growth
        growth = 1 + beta * jnp.log1p((positions // span).astype(jnp.float32))
        return q * growth[..., None, None].astype(q.dtype)

    def _split(self, projected: jax.Array) -> jax.Array:
        return projected.reshape(*projected.shape[:-1], -1, self.spec.head_dim)

    def _finish_heads(self, heads: jax.Array, norm: Any, positions: jax.Array) -> jax.Array:
        """Normalises and rotates q or k."""
        if norm is not None:
            heads = self._split(norm(collapse(heads, -2))) if self.joint_qk_norm else norm(heads)
        return (heads if self.rope is None else self.rope(heads, positions)).astype(self.dtype)

    def _project_out(self, x: jax.Array, y: jax.Array) -> jax.Array:
        """The layer's output for the input `x`, from its heads' outputs `y`."""
        if self.gate_proj is not None:
            gates = jax.nn.sigmoid(self.gate_proj(x))
            y = y.astype(jnp.float32) * gates.reshape(*y.shape[:-1], -1)
        return self._merge(y)

    def _merge(self, y: jax.Array) -> jax.Array:
        return self.o_proj(collapse(y, -2))


def check_heads(num_heads: int, spec: MultiHeadLayer, rope: Rope | None) -> None:
    """Refuses heads that cannot be grouped or rotated."""
    if num_heads % spec.num_kv_heads:
        raise ValueError(
            f"num_heads must be a multiple of num_kv_heads={spec.num_kv_heads}, got {num_heads}"
        )
    check_rope(rope, "head_dim", spec.head_dim)
