"""Paged attention in plain JAX, for every backend."""

import jax
import jax.numpy as jnp

from jaxkv.attention.codec import decode
from jaxkv.attention.pages import Pages
from jaxkv.attention.scoring import Scoring
from jaxkv.attention.view import LayerView
from jaxkv.batch import Batch
from jaxkv.config import first_visible
from jaxkv.masked import at, peek

LOWEST = float(jnp.finfo(jnp.float32).min)


def attention(
    pages: Pages, view: LayerView, batch: Batch, q: jax.Array, scoring: Scoring
) -> jax.Array:
    """Attention of `q[N, H * G, D]`, in float32. Tokens of no row give 0."""
    size = pages.config.block_size
    height, run = min(batch.width, 64), max(1, min(128, view.widest_window + size) // size)
    heads = view.spec.num_kv_heads // pages.shards
    q = q.astype(jnp.float32).reshape(len(q), heads, -1, q.shape[-1])
    tiles = -(-batch.counts // height)
    ends = jnp.cumsum(tiles)

    def one_tile(tile: jax.Array, y: jax.Array) -> jax.Array:
        row = jnp.sum(ends <= tile)
        nth = (tile - ends[row] + tiles[row]) * height + jnp.arange(height)
        real = nth < batch.counts[row]
        nth = jnp.minimum(nth, batch.counts[row] - 1)
        position, token = batch.starts[row] + nth, batch.offsets[row] + nth
        with jax.numpy_dtype_promotion("standard"):
            earliest = first_visible(position, view.window)
        first, last = earliest[0] // size, position[-1] // size
        queries = peek(q, token)

        def one_run(turn: jax.Array, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            top, total, out = state
            logical = first + turn * run + jnp.arange(run)
            page = view.pages(batch.seqs[row], jnp.minimum(logical, last))[None]
            k, v = (decode(pages.take(page, part, view.spec))[0] for part in range(2))
            key = (logical[0] * size + jnp.arange(run * size))[None, :]
            visible = (earliest[:, None] <= key) & (key <= position[:, None])
            scores = jnp.einsum("qhgd,hkd->hqgk", queries, k)
            scores = scoring(scores)
            scores = jnp.where(visible[None, :, None, :], scores, -jnp.inf)
            new_top = jnp.maximum(top, scores.max(-1, keepdims=True))
            weights, fade = jnp.exp(scores - new_top), jnp.exp(top - new_top)
            total = fade * total + weights.sum(-1, keepdims=True)
            return new_top, total, fade * out + jnp.einsum("hqgk,hkd->hqgd", weights, v)

        out = jnp.zeros_like(queries.swapaxes(0, 1))
        start = out[..., :1] + LOWEST, out[..., :1], out
        _, total, out = jax.lax.fori_loop(0, (last - first) // run + 1, one_run, start)
        return at(y, token, real).set((out / total).swapaxes(0, 1))

    return jax.lax.collapse(jax.lax.fori_loop(0, ends[-1], one_tile, jnp.zeros_like(q)), 1, 3)
