"""Grouped-query attention, with the paged cache and without it."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jaxkv import Step, attend
from jaxkv.config import FullAttention, LayerSpec, SlidingWindow, first_visible, whole_number
from jaxkv.nnx.linear import Linear
from jaxkv.nnx.rope import Rope, positive_number


def causal_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    *,
    window: int | None = None,
    scale: float | None = None,
    soft_cap: float | None = None,
) -> jax.Array:
    """What `jaxkv.attend` computes, over whole sequences and with no cache. Differentiable.

    Args:
      q: `[..., T, heads, head_dim]`. Pad sequences on the right.
      k: `[..., T, kv_heads, head_dim]`. Query head h uses KV head `h // (heads // kv_heads)`.
      v: Like `k`.
      window: The query at position p sees p-window+1 .. p. None sees every earlier token.
      scale: Multiplies the scores. The default is `head_dim ** -0.5`.
      soft_cap: Bounds the scaled scores to `soft_cap * tanh(scores / soft_cap)`.

    Returns:
      An array of `q`'s shape and dtype. The softmax and the sums are in float32.
    """
    if (
        q.ndim < 3
        or k.shape != v.shape
        or k.shape[:-2] + k.shape[-1:] != q.shape[:-2] + q.shape[-1:]
        or q.shape[-2] % k.shape[-2]
    ):
        raise ValueError(
            "expected q [..., T, heads, head_dim] and k and v [..., T, kv_heads, head_dim], with "
            f"heads a multiple of kv_heads, got q {q.shape}, k {k.shape} and v {v.shape}"
        )
    *_, length, heads, head_dim = q.shape
    groups = q.reshape(*k.shape[:-1], heads // k.shape[-2], head_dim)
    scores = jnp.einsum(
        "...qhgd,...khd->...hgqk", groups, k.astype(q.dtype), preferred_element_type=jnp.float32
    )
    scores *= head_dim**-0.5 if scale is None else scale
    if soft_cap is not None:
        scores = soft_cap * jnp.tanh(scores / positive_number("soft_cap", soft_cap))

    queries, keys = jnp.indices((length, length))
    visible = keys <= queries
    if window is not None:
        visible &= keys >= first_visible(queries, whole_number("window", window))
    weights = jax.nn.softmax(jnp.where(jnp.broadcast_to(visible, scores.shape), scores, -jnp.inf))
    y = jnp.einsum(
        "...hgqk,...khd->...qhgd", weights.astype(v.dtype), v, preferred_element_type=jnp.float32
    )
    return y.reshape(q.shape).astype(q.dtype)


class Attention(nnx.Module):
    """Causal grouped-query self-attention that trains without a cache and samples with one.

    Args:
      features: The width of the input and the output.
      num_heads: Query heads.
      num_kv_heads: A divisor of `num_heads`, which is the default.
      head_dim: The default is `features // num_heads`.
      window: The query at position p sees p-window+1 .. p. None sees every earlier token.
      rope: The rotary embedding, or None for none.
      qk_norm: Whether each head of q and k is RMS-normalised, with `norm_eps`, before rotating.
      scale: Multiplies the scores. The default is `head_dim ** -0.5`.
      soft_cap: Bounds the scaled scores to `soft_cap * tanh(scores / soft_cap)`.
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
        rope: Rope | None = Rope(),  # noqa: B008 (frozen)
        qk_norm: bool = False,
        norm_eps: float = 1e-6,
        scale: float | None = None,
        soft_cap: float | None = None,
        qkv_bias: bool = False,
        out_bias: bool = False,
        dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        self.features = whole_number("features", features)
        self.num_heads = whole_number("num_heads", num_heads)
        num_kv_heads = num_heads if num_kv_heads is None else num_kv_heads
        head_dim = features // num_heads if head_dim is None else head_dim
        self.spec: LayerSpec = (
            FullAttention(num_kv_heads, head_dim)
            if window is None
            else SlidingWindow(num_kv_heads, head_dim, window)
        )
        check_heads(num_heads, self.spec, rope)
        self.rope = rope
        self.dtype = jnp.dtype(dtype)
        self.scale = None if scale is None else positive_number("scale", scale)
        self.soft_cap = None if soft_cap is None else positive_number("soft_cap", soft_cap)

        def heads(count: int) -> Linear:
            return Linear(features, count * head_dim, bias=qkv_bias, dtype=dtype, rngs=rngs)

        self.q_proj = heads(num_heads)
        self.k_proj = heads(num_kv_heads)
        self.v_proj = heads(num_kv_heads)
        self.o_proj = Linear(num_heads * head_dim, features, bias=out_bias, dtype=dtype, rngs=rngs)
        self.q_norm = nnx.RMSNorm(head_dim, epsilon=norm_eps, rngs=rngs) if qk_norm else None
        self.k_norm = nnx.RMSNorm(head_dim, epsilon=norm_eps, rngs=rngs) if qk_norm else None

    def __call__(
        self, cache: Any, step: Step | None, layer: int | jax.Array, x: jax.Array
    ) -> tuple[Any, jax.Array]:
        """Attends through the cache, as its layer number `layer`. Returns `(cache, y)`.

        `x` and `y` are `step.tokens.shape + (features,)`. With None for both the cache and the
        step this is `(None, self.forward(x))`, so a model needs only one body. A traced `layer`
        whose spec is not this module's gives NaN.
        """
        if cache is None and step is None:
            return None, self.forward(x)
        if cache is None or step is None:
            missing = "cache" if cache is None else "step"
            raise TypeError(f"expected both a cache and a step, or neither, got no {missing}")
        self._check_spec(specs := cache.config.layers, layer)
        q, k, v = self._heads(x, step.positions)
        cache, y = attend(cache, step, layer, q, k, v, scale=self.scale, soft_cap=self.soft_cap)
        if isinstance(layer, jax.core.Tracer) and len(set(specs)) > 1:  # Too late to raise.
            y = jnp.where(jnp.array([spec == self.spec for spec in specs])[layer], y, jnp.nan)
        return cache, self._merge(y).astype(x.dtype)

    def forward(self, x: jax.Array, positions: ArrayLike | None = None) -> jax.Array:
        """Differentiable attention over whole sequences `x[..., T, features]`, with no cache.

        `positions[..., T]` feed the rotary embedding alone. The default is 0 .. T-1.
        """
        if x.ndim < 2:
            raise ValueError(f"x must be [..., T, {self.features}], got {x.shape}")
        positions = jnp.arange(x.shape[-2]) if positions is None else jnp.asarray(positions)
        q, k, v = self._heads(x, jnp.broadcast_to(positions, x.shape[:-1]))
        y = causal_attention(
            q, k, v, window=self.spec.window, scale=self.scale, soft_cap=self.soft_cap
        )
        return self._merge(y).astype(x.dtype)

    def _heads(self, x: jax.Array, positions: jax.Array) -> tuple[jax.Array, ...]:
        if x.shape != (expected := (*positions.shape, self.features)):
            raise ValueError(f"x must have shape {expected}, got {x.shape}")
        q, k, v = (
            projection(x).reshape(*positions.shape, -1, self.spec.head_dim)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        if self.rope is not None:
            q, k = self.rope(q, positions), self.rope(k, positions)
        return tuple(a.astype(self.dtype) for a in (q, k, v))

    def _merge(self, y: jax.Array) -> jax.Array:
        return self.o_proj(y.reshape(*y.shape[:-2], -1))

    def _check_spec(self, specs: tuple[LayerSpec, ...], layer: int | jax.Array) -> None:
        """The cache's window is the one applied: were it another, sampling would leave training."""
        if isinstance(layer, numbers.Integral) and 0 <= int(layer) < len(specs):
            specs = (specs[int(layer)],)
        if self.spec not in specs:
            found = " or ".join(str(spec) for spec in dict.fromkeys(specs))
            raise ValueError(f"the cache's layer must be {self.spec}, got {found}")


def check_heads(num_heads: int, spec: LayerSpec, rope: Rope | None) -> None:
    """Refuses heads that cannot be grouped or rotated."""
    if num_heads % spec.num_kv_heads:
        raise ValueError(
            f"num_heads must be a multiple of num_kv_heads={spec.num_kv_heads}, got {num_heads}"
        )
    if not isinstance(rope, Rope | None):
        raise TypeError(f"rope must be a jaxkv.nnx.Rope or None, got {rope!r}")
    if rope is not None and spec.head_dim % 2:
        raise ValueError(f"head_dim must be even for rotary embeddings, got {spec.head_dim}")
