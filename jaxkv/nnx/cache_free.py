"""What `attend` and `recur` compute, over whole sequences and with no cache. Differentiable."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxkv._xla.loops import iota, varying
from jaxkv.attention.options import AttentionOptions, add_sinks
from jaxkv.cache.arguments import ScoreMod, checked_score_mod, checked_sinks
from jaxkv.checks import positive_number, whole_number
from jaxkv.layers import (
    ChunkedAttention,
    FullAttention,
    MultiHeadLayer,
    RecurrentState,
    SlidingWindow,
)
from jaxkv.placement import replicated
from jaxkv.recurrent import Cell, checked_cell


def causal_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    *,
    window: int | None = None,
    chunk: int | None = None,
    scale: float | None = None,
    soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    score_mod: ScoreMod | None = None,
    return_lse: bool = False,
    runs: ArrayLike | None = None,
) -> Any:
    """What `jaxkv.attend` computes, over whole sequences and with no cache. Differentiable.

    Args:
      q: `[..., T, heads, head_dim]`. Pad sequences on the right.
      k: `[..., T, kv_heads, head_dim]`. Query head h uses KV head `h // (heads // kv_heads)`.
      v: Like `k`, but of any width. For a latent layer it is `k[..., :latent_dim]`.
      window: The query at position p sees p-window+1 .. p. None sees every earlier token.
      chunk: In place of a window: the query at position p sees `p // chunk * chunk` .. p.
      scale: Multiplies the scores. The default is `head_dim ** -0.5`.
      soft_cap: Bounds the scaled scores to `soft_cap * tanh(scores / soft_cap)`.
      sinks, score_mod, return_lse: As for `jaxkv.attend`.
      runs: `bool[..., T]`. Consecutive tokens for which it is true see each other, as bidirectional
        `Embeddings` do.

    Returns:
      An array of `q`'s shape and dtype, but as wide as `v`. The softmax and the sums are in
      float32. With `return_lse`, a pair of that and the log-sum-exp. A K or V that is not finite
      gives NaN to the queries that see it, and leaves the others and their gradients alone.
    """
    if (
        q.ndim < 3
        or k.shape[:-1] != v.shape[:-1]
        or k.shape[:-2] + k.shape[-1:] != q.shape[:-2] + q.shape[-1:]
        or q.shape[-2] % k.shape[-2]
    ):
        raise ValueError(
            "expected q [..., T, heads, head_dim] and k and v [..., T, kv_heads, head_dim], with "
            f"heads a multiple of kv_heads, got q {q.shape}, k {k.shape} and v {v.shape}"
        )
    (*_, length, heads, head_dim), kv_heads = q.shape, k.shape[-2]
    options = AttentionOptions(
        scale=head_dim**-0.5 if scale is None else scale,
        soft_cap=None if soft_cap is None else positive_number("soft_cap", soft_cap),
        score_mod=None if score_mod is None else checked_score_mod(score_mod),
    )
    # A weight of zero does not hide a NaN, in the sums or in their gradients. So the sums run on
    # zeros in its place, and the NaN is put back for the queries that see it.
    finite_q, finite_key = is_finite(q), is_finite(k) & is_finite(v)
    q, k, v = jnp.where(finite_q, q, 0), jnp.where(finite_key, k, 0), jnp.where(finite_key, v, 0)
    if jax.typeof(q).sharding.spec[-2] != jax.typeof(k).sharding.spec[-2]:
        q, finite_q = replicated(q), replicated(finite_q)  # There are more devices than KV heads.
    groups = q.reshape(*k.shape[:-1], heads // kv_heads, head_dim)
    products = jnp.einsum(
        "...qhgd,...khd->...hgqk", groups, k.astype(q.dtype), preferred_element_type=jnp.float32
    )
    head, position = iota(heads).reshape(kv_heads, -1, 1, 1), iota(length)
    head, query, key = (
        jnp.expand_dims(x, range(products.ndim - x.ndim))
        for x in (head, position[:, None], position)
    )
    # A window of 1 keeps nothing, so it is no layer of a cache, but it is a valid mask.
    is_diagonal = window is not None and chunk is None and whole_number("window", window) == 1
    first = (
        query if is_diagonal else spec_of(kv_heads, head_dim, window, chunk).first_visible(query)
    )
    last = query if runs is None else last_visible(runs, q.shape[:-2])[..., None, None, :, None]
    # A score_mod need not be defined on hidden keys, where its NaN would reach the gradients.
    scores = options.to_scores(products, head, query, jnp.clip(key, first, last))
    scores = jnp.where((first <= key) & (key <= last), scores, -jnp.inf)
    weights, lse = _softmax(scores)
    hidden_or_finite = (scores == -jnp.inf) | jnp.moveaxis(finite_key, -3, -1)[..., None, :]
    is_defined = jnp.moveaxis(hidden_or_finite.all(-1), -1, -3).reshape(q.shape[:-1])
    is_defined &= finite_q[..., 0]

    y = jnp.einsum(
        "...hgqk,...khd->...qhgd", weights.astype(v.dtype), v, preferred_element_type=jnp.float32
    )
    y, lse = y.reshape(*q.shape[:-1], -1), jnp.moveaxis(lse, -1, -3).reshape(q.shape[:-1])
    if sinks is not None:
        y, lse = add_sinks(y, lse, checked_sinks(sinks, heads))
    y = jnp.where(is_defined[..., None], y, jnp.nan).astype(q.dtype)
    return (y, jnp.where(is_defined, lse, jnp.nan)) if return_lse else y


def recurrence(spec: RecurrentState, cell: Cell, x: Any) -> Any:
    """What `jaxkv.recur` computes, over whole sequences and with no cache. Differentiable.

    Args:
      spec: The layer. Each sequence starts from zeros, and its state is rounded to these dtypes.
      cell: `cell(state, x_t) -> (state, y_t)`, written for one token of one sequence.
      x: A pytree of `[B, T, ...]`. Pad sequences on the right. A NaN there leaves earlier outputs
        alone, but not their gradients.

    Returns:
      y, a pytree of `[B, T, ...]`.
    """
    if not isinstance(spec, RecurrentState):
        raise TypeError(f"spec must be a jaxkv.RecurrentState, got {spec!r}")
    x, cell = jax.tree.map(lambda leaf: replicated(jnp.asarray(leaf)), x), checked_cell(cell, spec)
    leading = {leaf.shape[:2] for leaf in jax.tree.leaves(x)}
    if len(leading) != 1 or len(min(leading)) != 2:
        raise ValueError(f"x must hold arrays of one [B, T, ...], got {jax.tree.map(jnp.shape, x)}")

    def run(row: Any) -> Any:
        return jax.lax.scan(lambda *xs: varying(cell(*xs)), varying(spec.zeros()), row)[1]

    return jax.vmap(run)(x)


def spec_of(
    num_kv_heads: int, head_dim: int, window: int | None, chunk: int | None
) -> MultiHeadLayer:
    """The layer that these options of an attention describe."""
    if window is not None and chunk is not None:
        raise ValueError(f"expected a window or a chunk, not both, got {window} and {chunk}")
    if chunk is not None:
        return ChunkedAttention(num_kv_heads, head_dim, chunk)
    if window is None:
        return FullAttention(num_kv_heads, head_dim)
    return SlidingWindow(num_kv_heads, head_dim, window)


def last_visible(runs: ArrayLike, shape: tuple[int, ...]) -> jax.Array:
    """For tokens of this shape `[..., T]`: the end of each one's run, or its own position."""
    runs = jnp.asarray(runs)
    if runs.dtype != bool or runs.shape != shape:
        raise ValueError(f"runs must be bool{list(shape)}, got {runs.dtype}{list(runs.shape)}")
    position, length = jnp.broadcast_to(iota(shape[-1]), shape), shape[-1]
    goes_on = runs & jnp.roll(runs, -1, axis=-1) & (position < length - 1)
    return jax.lax.cummin(jnp.where(goes_on, length, position), len(shape) - 1, reverse=True)


def is_finite(x: jax.Array) -> jax.Array:
    """`bool[..., 1]`: whether all features are finite."""
    return jnp.isfinite(x).all(axis=-1, keepdims=True)


def _softmax(scores: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The weights along the last axis, and their log-sum-exp. All of -inf give 0 and -inf."""
    row_max = jax.lax.stop_gradient(scores.max(axis=-1, keepdims=True))
    is_hidden = row_max == -jnp.inf
    weights = jnp.exp(scores - jnp.where(is_hidden, 0, row_max))
    denominator = jnp.where(is_hidden, 1, weights.sum(axis=-1, keepdims=True))
    return weights / denominator, (row_max + jnp.log(denominator))[..., 0]
