"""Differentiable attention that holds the scores of only a few queries at a time."""

import itertools
from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkv._xla.loops import iota
from jaxkv._xla.tuning import ATTENTION_BANDS
from jaxkv.attention.options import AttentionOptions
from jaxkv.nnx.tiles import map_tiles

AXIS = 3  # Of the tokens. Before it come B rows, H KV heads, and the n sequences of a row.


class Queries(NamedTuple):
    q: jax.Array  # [B, H, n, T, heads of a KV head, D]
    token: jax.Array  # int32[1, 1, 1, T] Its index along T.
    position: jax.Array  # int32[B, 1, n, T]
    first: jax.Array  # Likewise: the earliest position that each sees.
    last: jax.Array  # And the latest.


class Keys(NamedTuple):
    """With 1 for n, all sequences of a row share them."""

    k: jax.Array  # [B, H, n, T, D]
    v: jax.Array  # [B, H, n, T, any width]
    position: jax.Array  # int32[B, 1, n, T]
    is_finite: jax.Array  # bool[B, H, n, T] If not, its k and v are zeros.


class Attended(NamedTuple):
    y: jax.Array  # float32[B, H, n, T, heads of a KV head, width of v]
    lse: jax.Array  # float32[B, H, n, T, heads of a KV head]
    sees_only_finite: jax.Array  # Like `lse`.


def attend_in_tiles(
    options: AttentionOptions,
    queries: Queries,
    own: Keys,
    shared: Keys | None,
    *,
    size: int,
    reach: int | None,
    looks_ahead: bool,
) -> Attended:
    """Each sequence's queries attend to its `own` keys, and to any that its row has `shared`.

    A loop needs one shape, so the queries form a few *bands*. The tiles of an early band multiply
    fewer keys than those of a late one.

    Args:
      size: The most queries of a sequence in a tile.
      reach: No query sees more than so many tokens up to itself, or None.
      looks_ahead: Whether a query may see tokens after itself.
    """
    length = queries.q.shape[AXIS]
    tiles = -(-length // size)
    bands = 1 if looks_ahead or reach or shared is not None else min(tiles, ATTENTION_BANDS)

    def band(start: int, end: int) -> Attended:
        width = end if looks_ahead or reach is None else min(end, reach + size - 1)

        def tile(some: Queries) -> Attended:
            first = jnp.maximum(some.token.max() + 1 - width, 0) if width < end else 0
            keys = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, first, width, AXIS), own)
            return _attend(options, some, [keys] if shared is None else [keys, shared])

        some = jax.tree.map(lambda x: lax.slice_in_dim(x, start, end, axis=AXIS), queries)
        return map_tiles(tile, (some,), AXIS, size)

    edges = [min(tiles * nth // bands * size, length) for nth in range(bands + 1)]
    parts = itertools.starmap(band, itertools.pairwise(edges))
    return jax.tree.map(lambda *x: jnp.concatenate(x, AXIS), *parts)


def _attend(options: AttentionOptions, queries: Queries, parts: list[Keys]) -> Attended:
    """One softmax over the keys of all parts. A query that sees none gets 0, and an lse of -inf."""
    scores = [_scores(options, queries, keys) for keys in parts]
    highest = lax.stop_gradient(jnp.stack([each.max(axis=-1) for each in scores]).max(axis=0))
    is_blind = highest == -jnp.inf

    def sums(scores: jax.Array, keys: Keys) -> tuple[jax.Array, ...]:
        weights = jnp.exp(scores - jnp.where(is_blind, 0, highest)[..., None])
        y = _product("bhnqgk,bhnkd->bhnqgd", weights.astype(keys.v.dtype), keys.v)
        is_sound = (scores == -jnp.inf) | keys.is_finite[:, :, :, None, None]
        return y, weights.sum(axis=-1), is_sound.all(axis=-1)

    ys, totals, are_sound = zip(*map(sums, scores, parts), strict=True)
    total = jnp.where(is_blind, 1, reduce(jnp.add, totals))
    y = reduce(jnp.add, ys) / total[..., None]
    return Attended(y, highest + jnp.log(total), reduce(jnp.logical_and, are_sound))


def _scores(options: AttentionOptions, queries: Queries, keys: Keys) -> jax.Array:
    products = _product("bhnqgd,bhnkd->bhnqgk", queries.q, keys.k.astype(queries.q.dtype))
    _, kv_heads, _, _, group, _ = products.shape
    head = iota(kv_heads * group).reshape(1, kv_heads, 1, 1, group, 1)
    query, first, last = (x[..., None, None] for x in queries[2:])
    key = keys.position[:, :, :, None, None]
    # A score_mod need not be defined on hidden keys, where its NaN would reach the gradients.
    scores = options.to_scores(products, head, query, jnp.clip(key, first, last))
    return jnp.where((first <= key) & (key <= last), scores, -jnp.inf)


def _product(subscripts: str, x: jax.Array, of_keys: jax.Array) -> jax.Array:
    if of_keys.shape[2] < x.shape[2]:  # Shared keys meet the queries of all sequences at once.
        subscripts, of_keys = subscripts.replace(",bhn", ",bh"), of_keys[:, :, 0]
    return jnp.einsum(subscripts, x, of_keys, preferred_element_type=jnp.float32)
