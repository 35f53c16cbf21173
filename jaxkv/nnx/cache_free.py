"""What `attend` and `recur` compute, over whole sequences and with no cache. Differentiable."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike

from jaxkv._xla.loops import iota, varying
from jaxkv._xla.shardings import typed_sharding
from jaxkv._xla.tuning import TILE_SAMPLES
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
from jaxkv.layers.base import MAX_POSITION
from jaxkv.nnx import fused_attention
from jaxkv.nnx.groups import Groups, runs_of
from jaxkv.nnx.tiled_attention import Keys, Queries, attend_in_tiles
from jaxkv.nnx.tiles import map_tiles
from jaxkv.nnx.visibility import is_finite, last_visible, places, sees_only
from jaxkv.placement import Placement, replicated
from jaxkv.recurrent import Cell, checked_cell

ATTENDED = "jaxkv_attended"  # Names an attention's output, for the policy of a `jax.checkpoint`.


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
    groups: Groups | None = None,
) -> Any:
    """What `jaxkv.attend` computes, over whole sequences and with no cache. Differentiable.

    Its memory is linear in T, in the backward pass too. On one NVIDIA GPU from capability 8.0, it
    is cuDNN's attention for 16-bit heads of up to 128 features and an even T, if there is no option
    but `window`, `scale` and `groups`.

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
      groups: If given, q, k and v are those of its tokens `[R, N]`. It knows its own runs.

    Returns:
      An array of `q`'s shape and dtype, but as wide as `v`. The softmax and the sums are in
      float32. With `return_lse`, a pair of that and the log-sum-exp. A K or V that is not finite
      gives NaN to the queries that see it, and leaves the others and their gradients alone.
    """
    if (
        q.ndim < 3
        or k.shape[:-1] != v.shape[:-1]
        or k.shape[:-2] + k.shape[-1:] != q.shape[:-2] + q.shape[-1:]
        or 0 in q.shape + k.shape
        or q.shape[-2] % k.shape[-2]
    ):
        raise ValueError(
            "expected q [..., T, heads, head_dim] and k and v [..., T, kv_heads, head_dim], with "
            "heads a multiple of kv_heads and no empty axis, "
            f"got q {q.shape}, k {k.shape} and v {v.shape}"
        )
    if groups is not None and runs is not None:
        raise ValueError("expected runs or groups, not both: groups know their own runs")
    *shape, heads, head_dim = q.shape
    options = AttentionOptions(
        scale=head_dim**-0.5 if scale is None else scale,
        soft_cap=None if soft_cap is None else positive_number("soft_cap", soft_cap),
        needs_lse=return_lse or sinks is not None,
        score_mod=None if score_mod is None else checked_score_mod(score_mod),
    )
    if groups is not None:
        groups.split(q)  # It checks the shape.
        runs = runs_of(groups)
    position = places(tuple(shape), groups)
    # A window of 1 keeps nothing, so it is no layer of a cache, but it is a valid mask.
    is_diagonal = window is not None and chunk is None and whole_number("window", window) == 1
    first = position if is_diagonal else spec_of(1, 1, window, chunk).first_visible(position)
    if jax.typeof(q).sharding.spec[-2] != jax.typeof(k).sharding.spec[-2]:
        q = replicated(q)  # There are more devices than KV heads.

    # A weight of zero does not hide a NaN, in the sums or in their gradients. So the sums run on
    # zeros in its place, and the NaN is put back for the queries that see it.
    finite_q, finite_key = is_finite(q), is_finite(k) & is_finite(v)
    q, k, v = jnp.where(finite_q, q, 0), jnp.where(finite_key, k, 0), jnp.where(finite_key, v, 0)
    attend = functools.partial(_attend, window=window, chunk=chunk, looks_ahead=runs is not None)
    if (sharding := typed_sharding(q, *jax.typeof(q).sharding.spec[:-1])) is not None:
        axes = sharding.mesh.explicit_axes
        attend = jax.sharding.auto_axes(attend, axes=axes, out_sharding=sharding)
    tokens = _Tokens(q, k, v, finite_key[..., 0], position, first, last_visible(position, runs))
    y, lse, is_defined = attend(options, tokens, groups)

    if sinks is not None:
        y, lse = add_sinks(y, lse, checked_sinks(sinks, heads))
    is_defined = checkpoint_name(is_defined, ATTENDED) & finite_q[..., 0]
    y = jnp.where(is_defined[..., None], checkpoint_name(y.astype(q.dtype), ATTENDED), jnp.nan)
    return (y, jnp.where(is_defined, lse, jnp.nan)) if return_lse else y


class _Tokens(NamedTuple):
    q: jax.Array  # [..., T, heads, D]
    k: jax.Array  # [..., T, H, D]
    v: jax.Array
    is_finite: jax.Array  # bool[..., T, H] Of k and v.
    position: jax.Array  # int32[..., T]
    first: jax.Array  # Likewise: the earliest position that each query sees.
    last: jax.Array  # And the latest.


def _attend(
    options: AttentionOptions,
    tokens: _Tokens,
    groups: Groups | None,
    *,
    window: int | None,
    chunk: int | None,
    looks_ahead: bool,
) -> tuple[jax.Array, ...]:
    """The output, its log-sum-exp, and whether each query's head sees only finite keys."""
    size = Placement.of().tuning.tile_queries

    def in_tiles(some: _Tokens, shared: Keys | None = None) -> tuple[jax.Array, ...]:
        """For tokens of `[B, n, T]`."""
        attended = attend_in_tiles(
            options,
            *_by_kv_head(some),
            shared,
            size=-(-size // some.q.shape[1]),
            reach=window or chunk,
            looks_ahead=looks_ahead and shared is None,
        )
        return tuple(jax.lax.collapse(jnp.moveaxis(x, 1, 3), 3, 5) for x in attended)

    def portable(some: _Tokens) -> tuple[jax.Array, ...]:
        return tuple(x[:, 0] for x in in_tiles(jax.tree.map(lambda x: x[:, None], some)))

    def fused(some: _Tokens) -> tuple[jax.Array, ...]:
        y = fused_attention.attend(*some[:3], options.scale, window).astype(jnp.float32)
        is_sound = sees_only(some.is_finite, some.position, some.first, None, None)
        unused_lse = jnp.zeros_like(y[..., 0])
        return y, unused_lse, is_sound.repeat(y.shape[2] // is_sound.shape[2], axis=2)

    def whole(some: _Tokens) -> tuple[jax.Array, ...]:
        """For tokens of `[B, T]`."""
        if chunk is None and not looks_ahead and fused_attention.serves(*some[:3], options):
            return jax.lax.platform_dependent(some, cuda=fused, default=portable)
        return portable(some)

    if groups is None:
        *rows, length = tokens.position.shape
        flat = jax.tree.map(lambda x: x.reshape(-1, length, *x.shape[len(rows) + 1 :]), tokens)
        return tuple(x.reshape(*rows, *x.shape[1:]) for x in whole(flat))
    prompt, own = (_Tokens(*parts) for parts in zip(*map(groups.split, tokens), strict=True))
    is_padding = prompt.position >= groups.lengths[:, None]
    seen = prompt._replace(position=jnp.where(is_padding, MAX_POSITION, prompt.position))
    _, shared = _by_kv_head(jax.tree.map(lambda x: x[:, None], seen))
    _, samples, width = groups.completions.shape
    if samples > (at_once := max(TILE_SAMPLES, size // width)):
        continued = map_tiles(lambda some: in_tiles(some, shared), (own,), 1, at_once)
    else:
        continued = in_tiles(own, shared)
    return tuple(map(groups.join, whole(prompt), continued))


def _by_kv_head(tokens: _Tokens) -> tuple[Queries, Keys]:
    """From tokens of `[B, n, T]`."""
    q = tokens.q.reshape(*tokens.k.shape[:4], -1, tokens.q.shape[4])
    q, k, v, finite = (jnp.moveaxis(x, 3, 1) for x in (q, *tokens[1:4]))
    position, first, last = (x[:, None] for x in tokens[4:])
    index = iota(q.shape[3])[None, None, None]
    return Queries(q, index, position, first, last), Keys(k, v, position, finite)


def recurrence(spec: RecurrentState, cell: Cell, x: Any, *, groups: Groups | None = None) -> Any:
    """What `jaxkv.recur` computes, over whole sequences and with no cache. Differentiable.

    Args:
      spec: The layer. Each sequence starts from zeros, and its state is rounded to these dtypes.
      cell: `cell(state, x_t) -> (state, y_t)`, written for one token of one sequence.
      x: A pytree of `[B, T, ...]`. Pad sequences on the right. A NaN there leaves earlier outputs
        alone, but not their gradients.
      groups: If given, x is that of its tokens `[R, N]`.

    Returns:
      y, a pytree of `[B, T, ...]`.
    """
    if not isinstance(spec, RecurrentState):
        raise TypeError(f"spec must be a jaxkv.RecurrentState, got {spec!r}")
    x, cell = jax.tree.map(lambda leaf: replicated(jnp.asarray(leaf)), x), checked_cell(cell, spec)
    leading = {leaf.shape[:2] for leaf in jax.tree.leaves(x)}
    if len(leading) != 1 or len(min(leading)) != 2:
        raise ValueError(f"x must hold arrays of one [B, T, ...], got {jax.tree.map(jnp.shape, x)}")

    def run(state: Any, row: Any, count: jax.Array | None = None) -> tuple[Any, Any]:
        def advance(state: Any, token: Any) -> tuple[Any, Any]:
            if count is None:
                return varying(cell(state, token[1]))
            # A cell need not be defined on padding, so there it gets the first token again.
            if_real = functools.partial(jnp.where, token[0] < count)
            new, y = cell(state, jax.tree.map(lambda x, xs: if_real(x, xs[0]), token[1], row))
            return varying((jax.tree.map(if_real, new, state), y))

        return jax.lax.scan(advance, varying(state), (iota(len(jax.tree.leaves(row)[0])), row))

    if groups is None:
        return jax.vmap(lambda row: run(spec.zeros(), row)[1])(x)
    return jax.tree.map(replicated, groups).continue_from(run, spec.zeros(), x)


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
