"""Paged attention in plain JAX, for every backend: a running softmax over pieces of the pool."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxkv.attention.pages import Pages
from jaxkv.attention.scoring import Scoring
from jaxkv.attention.tiling import Pieces, Schedule, Tiling
from jaxkv.attention.view import LayerView
from jaxkv.batch import Batch
from jaxkv.masked import at, peek

TUNE = {}
LOWEST = float(jnp.finfo(jnp.float32).min)


class Partial(NamedTuple):
    """A softmax over some of the keys that a tile sees. Weights are relative to `top`."""

    tile: jax.Array  # int32[]
    top: jax.Array  # float32[H, Q, G, 1] The highest score.
    total: jax.Array  # float32[H, Q, G, 1] The sum of the weights.
    mixed: jax.Array  # float32[H, Q, G, D] The sum of the weighted values.


def attention(
    pages: Pages, view: LayerView, batch: Batch, q: jax.Array, scoring: Scoring
) -> jax.Array:
    """Attention of `q[N, H * G, D]`, in float32. Tokens of no row give 0."""
    tokens, _, dim = q.shape
    q = q.reshape(tokens, view.spec.num_kv_heads // pages.shards, -1, dim).astype(jnp.float32)
    y = jnp.zeros_like(q, jnp.float32)
    for tiling, counts in [
        (
            Tiling(*TUNE.get("t", (min(batch.width, 64), 4, 8 if batch.width == 1 else 1))),
            batch.counts,
        )
    ]:
        schedule = Schedule(tiling, batch, counts, view.window, pages.config.block_size)

        def turn(index: jax.Array, state: Any, schedule: Schedule = schedule) -> Any:
            return _absorb(*state, schedule.pieces(index), pages, view, q, scoring)

        shape = q.shape[1], tiling.height, q.shape[2]
        zeros = (jnp.zeros_like(y, shape=(*shape, width)) for width in (1, 1, dim))
        y, _ = jax.lax.fori_loop(0, schedule.turns, turn, (y, Partial(jnp.int32(-1), *zeros)))
    return jax.lax.collapse(y, 1, 3)


def _absorb(
    y: jax.Array,
    carried: Partial,
    pieces: Pieces,
    pages: Pages,
    view: LayerView,
    q: jax.Array,
    scoring: Scoring,
) -> tuple[jax.Array, Partial]:
    k, v = pages.take(view.pages(pieces.seqs[:, None], pieces.blocks), view.spec)
    scores = _product(peek(q, pieces.tokens).swapaxes(1, 2), k.values)  # [L, H, Q, G, T]
    if k.scales is not None:
        scores *= k.scales[:, :, None]
    scores = jnp.where(pieces.visible[:, None, :, None, :], scoring(scores), -jnp.inf)

    def lanewise(flags: jax.Array) -> jax.Array:
        return flags[..., None, None, None, None]

    together = lanewise(pieces.tiles[:, None] == pieces.tiles[None, :])
    resumed = lanewise(pieces.tiles == carried.tile)
    top = jnp.where(together, scores.max(-1, keepdims=True)[None], LOWEST).max(1)
    top = jnp.maximum(top, jnp.where(resumed, carried.top[None], LOWEST))
    # Scaled to add up to 1 at most, the weights cannot make finite values overflow.
    weights = jnp.exp(scores - top) * 0.5 ** max(view.windows).bit_length()
    fade = jnp.exp(carried.top[None] - top)
    total = jnp.where(together, weights.sum(-1, keepdims=True)[None], 0).sum(1)
    total += jnp.where(resumed, fade * carried.total[None], 0)
    if v.scales is not None:
        weights *= v.scales.swapaxes(2, 3)[:, :, None]
    first = lanewise(jnp.arange(len(top)) == 0)
    mixed = _product(weights, v.values) + jnp.where(first & resumed, fade * carried.mixed[None], 0)
    y = at(y, pieces.tokens, pieces.final).add((mixed / total).swapaxes(1, 2))
    return y, Partial(
        pieces.tiles[-1], top[-1], total[-1], jnp.where(together[-1], mixed, 0).sum(0)
    )


def _product(rows: jax.Array, matrix: jax.Array) -> jax.Array:
    """`[L, H, Q, G, a]` times `[L, H, a, b]`, accumulated in float32."""
    flat = jax.lax.collapse(rows, 2, 4)
    product = jnp.matmul(flat, matrix.astype(rows.dtype), preferred_element_type=jnp.float32)
    return product.reshape(*rows.shape[:4], -1)
