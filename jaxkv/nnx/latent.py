"""Multi-head latent attention, from DeepSeek-V2 (2024), with the paged cache and without it."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

import jaxkv
from jaxkv import Cache, Step, attend
from jaxkv._xla.shardings import typed_sharding
from jaxkv.checks import positive_number, whole_number
from jaxkv.nnx.cache_free import causal_attention
from jaxkv.nnx.linear import Linear
from jaxkv.nnx.mixer import TokenMixer
from jaxkv.nnx.rope import Rope, check_rope
from jaxkv.products.weights import dequantized, with_weight


class LatentAttention(TokenMixer):
    """Causal self-attention whose K and V are projections of one small latent a token.

    `forward` expands the latents into each head's K and V. With the cache, the two projections
    move to the queries and the output instead, so that only the latent and one rotary key are
    stored and read. Both give the same result.

    Args:
      features: The width of the input and the output.
      num_heads: Query heads.
      latent_dim: The width of the latent.
      rope_dim: The width of the rotary key that all heads share, and of its part of each query.
      head_dim: The rest of a head's query and key. The default is `features // num_heads`.
      value_dim: A head's value. The default is `head_dim`.
      query_rank: If given, queries pass through a normalised bottleneck of this width.
      rope: The rotary embedding, or None for none.
      norm_eps: Of the RMS norms of the latent and of the queries' bottleneck.
      scale: Multiplies the scores. The default is `(head_dim + rope_dim) ** -0.5`.
      dtype: Of the projections' weights, which are `[outputs, inputs]`, and of q and k.

    Attributes:
      spec: This layer's entry for `CacheConfig.layers`.
    """

    bidirectional = True

    def __init__(
        self,
        features: int,
        num_heads: int,
        latent_dim: int,
        rope_dim: int,
        head_dim: int | None = None,
        *,
        value_dim: int | None = None,
        query_rank: int | None = None,
        rope: Rope | None = Rope(),  # noqa: B008 (frozen)
        norm_eps: float = 1e-6,
        scale: float | None = None,
        dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        self.features = whole_number("features", features)
        self.num_heads = whole_number("num_heads", num_heads)
        self.spec: jaxkv.LatentAttention = jaxkv.LatentAttention(latent_dim, rope_dim)
        head_dim = features // num_heads if head_dim is None else head_dim
        self.head_dim = whole_number("head_dim", head_dim)
        value_dim = head_dim if value_dim is None else whole_number("value_dim", value_dim)
        check_rope(rope, "rope_dim", rope_dim)
        self.rope = rope if rope_dim else None
        self.dtype = jnp.dtype(dtype)
        self.scale = positive_number(
            "scale", (head_dim + rope_dim) ** -0.5 if scale is None else scale
        )

        def linear(inputs: int, outputs: int) -> Linear:
            return Linear(inputs, outputs, bias=False, dtype=dtype, rngs=rngs)

        def norm(width: int) -> nnx.RMSNorm:
            return nnx.RMSNorm(width, epsilon=norm_eps, rngs=rngs)

        rank = None if query_rank is None else whole_number("query_rank", query_rank)
        self.q_down_proj = None if rank is None else linear(features, rank)
        self.q_norm = None if rank is None else norm(rank)
        self.q_proj = linear(rank or features, num_heads * (head_dim + rope_dim))
        self.kv_down_proj = linear(features, latent_dim + rope_dim)
        self.kv_norm = norm(latent_dim)
        self.kv_up_proj = linear(latent_dim, num_heads * (head_dim + value_dim))
        self.o_proj = linear(num_heads * value_dim, features)

    def _mix_with_cache(
        self, cache: Cache, step: Step, layer: int | jax.Array, x: jax.Array
    ) -> tuple[Cache, jax.Array]:
        q, q_rotary, latent, k_rotary = self._project(x, step.positions)
        up = self._up_matrix()

        def by_head(subscripts: str, x: jax.Array, features: slice) -> jax.Array:
            def product(weight: jax.Array) -> jax.Array:
                matrix = dequantized(weight)
                part = matrix.reshape(self.num_heads, -1, self.spec.latent_dim)[:, features]
                return jnp.einsum(
                    subscripts, x.astype(part.dtype), part, preferred_element_type=jnp.float32
                )

            return with_weight(up, product)

        q = self._join(by_head("...hd,hdl->...hl", q, slice(self.head_dim)), q_rotary)
        k = self._join(latent[..., None, :], k_rotary)
        cache, y = attend(cache, step, layer, q, k, scale=self.scale, spec=self.spec)
        return cache, self._merge(by_head("...hl,hdl->...hd", y, slice(self.head_dim, None)))

    def _up_matrix(self) -> Any:
        """The weight of `kv_up_proj`. That of an adapter is read off its answers."""
        if type(self.kv_up_proj) is Linear:
            return self.kv_up_proj.weight.get_value()
        return self.kv_up_proj(jnp.eye(self.spec.latent_dim, dtype=jnp.float32)).T

    def _mix_without_cache(self, x: jax.Array, positions: jax.Array, **layout: Any) -> jax.Array:
        q, q_rotary, latent, k_rotary = self._project(x, positions)
        kv = self.kv_up_proj(latent).reshape(*positions.shape, self.num_heads, -1)
        k, v = jnp.split(kv, [self.head_dim], axis=-1)
        q = self._join(q, q_rotary)
        by_head = typed_sharding(k, *jax.typeof(k).sharding.spec)
        k = self._join(k, jnp.broadcast_to(k_rotary, q_rotary.shape, out_sharding=by_head))
        return self._merge(causal_attention(q, k, v.astype(self.dtype), scale=self.scale, **layout))

    def _project(self, x: jax.Array, positions: jax.Array) -> tuple[jax.Array, ...]:
        """The heads' queries without and with rotation, the latent, and the one rotary key."""
        down, norm = self.q_down_proj, self.q_norm
        q = self.q_proj(x if down is None or norm is None else norm(down(x)))
        q, q_rotary = jnp.split(
            q.reshape(*positions.shape, self.num_heads, -1), [self.head_dim], -1
        )
        latent, k_rotary = jnp.split(self.kv_down_proj(x), [self.spec.latent_dim], axis=-1)
        k_rotary = k_rotary[..., None, :]
        if self.rope is not None:
            q_rotary, k_rotary = self.rope(q_rotary, positions), self.rope(k_rotary, positions)
        return q, q_rotary, self.kv_norm(latent), k_rotary

    def _join(self, unrotated: jax.Array, rotary: jax.Array) -> jax.Array:
        return jnp.concatenate([unrotated, rotary], axis=-1).astype(self.dtype)

    def _merge(self, y: jax.Array) -> jax.Array:
        return self.o_proj(y.reshape(*y.shape[:-2], -1))
