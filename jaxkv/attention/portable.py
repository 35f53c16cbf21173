"""Paged attention in plain JAX, for every backend: a running softmax over pieces of the pool.

L pieces are taken at a time, each with Q queries and T keys. Pieces of different rows meet only
in a `where` or a scatter, never in a product, so one row's NaN cannot reach another.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxkv.attention.pages import Pages
from jaxkv.attention.schedule import Pieces, Schedule
from jaxkv.attention.scoring import Scoring
from jaxkv.attention.tiling import Tiling, tilings
from jaxkv.attention.view import LayerView
from jaxkv.batch import Batch
from jaxkv.loops import fori_loop, iota
from jaxkv.masked import NONE, at, peek

_LOWEST = float(jnp.finfo(jnp.float32).min)  # Not -inf, whose difference from itself is NaN.


class _Partial(NamedTuple):
    """The softmax of the one tile that a turn may leave unfinished."""

    tile: jax.Array  # int32[]
    top: jax.Array  # float32[H, Q, G, 1] The highest score, which weights are relative to.
    total: jax.Array  # float32[H, Q, G, 1] The sum of the weights.
    mixed: jax.Array  # float32[H, Q, G, D] The sum of the weighted values.


_State = tuple[jax.Array, _Partial]  # With the output so far, float32[N, H, G, D].


def attention(
    pages: Pages, view: LayerView, batch: Batch, q: jax.Array, scoring: Scoring
) -> jax.Array:
    """Attention of `q[N, H * G, D]`, in float32. Tokens of no row give 0."""
    return tiled(pages, view, batch, q, scoring, tilings(pages, view, batch, q.shape[1]))


def tiled(
    pages: Pages,
    view: LayerView,
    batch: Batch,
    q: jax.Array,
    scoring: Scoring,
    loops: Sequence[Tiling],
) -> jax.Array:
    """The same with one loop for each tiling. A row goes to the first that can take it."""
    tokens, _, dim = q.shape
    heads = view.spec.num_kv_heads // pages.shards
    q = q.reshape(tokens, heads, -1, dim).astype(_operand_dtype(pages, q))
    y, waiting = jnp.zeros(q.shape, jnp.float32), batch.counts
    for tiling in loops:
        counts = jnp.where(waiting == 1, waiting, 0) if tiling.height == 1 else waiting
        waiting -= counts
        schedule = Schedule(tiling, batch, counts, view.window, pages.config.block_size)
        zeros = (jnp.zeros((heads, tiling.height, q.shape[2], n), y.dtype) for n in (1, 1, dim))
        start = y, _Partial(jnp.int32(NONE), *zeros)
        y, _ = _run(schedule, functools.partial(_absorb, pages, view, q, scoring), start)
    return jax.lax.collapse(y, 1, 3)


def _run(schedule: Schedule, absorb: Callable[[Pieces, _State], _State], start: _State) -> _State:
    def turn(index: jax.Array, state: _State) -> _State:
        return absorb(schedule.pieces(index), state)

    if schedule.fits_one_turn:  # On a GPU, even a loop of one turn waits for the host.
        return turn(jnp.int32(0), start)
    return fori_loop(schedule.turns, turn, start)


def _absorb(
    pages: Pages, view: LayerView, q: jax.Array, scoring: Scoring, pieces: Pieces, state: _State
) -> _State:
    y, carried = state
    k, v = pages.take(view.pages(pieces.seqs[:, None], pieces.blocks), view.spec)
    scores = _product(peek(q, pieces.tokens).swapaxes(1, 2), k.values.astype(q.dtype))
    if k.scales is not None:
        scores *= k.scales[:, :, None]
    scores = jnp.where(pieces.visible[:, None, :, None, :], scoring(scores), -jnp.inf)

    # Lanes of one tile share their top and their total, with each other and with the turn before.
    together = _per_lane(pieces.tiles[:, None] == pieces.tiles[None, :])
    resumed = _per_lane(pieces.tiles == carried.tile)
    top = jnp.where(together, scores.max(-1, keepdims=True)[None], _LOWEST).max(1)
    top = jnp.maximum(top, jnp.where(resumed, carried.top[None], _LOWEST))
    weights, fade = jnp.exp(scores - top), jnp.exp(carried.top[None] - top)
    total = jnp.where(together, weights.sum(-1, keepdims=True)[None], 0).sum(1)
    total += jnp.where(resumed, fade * carried.total[None], 0)

    # A power of two, so it is exact, and so small that no sum of finite values overflows.
    shrink = 0.5 ** max(view.windows).bit_length()
    if v.scales is None:
        mixed = _product(weights, v.values.astype(q.dtype) * shrink)
    else:
        scales = (v.scales * shrink).swapaxes(2, 3)[:, :, None]
        mixed = _product(weights * scales, v.values.astype(q.dtype))
    first = _per_lane(iota(len(top)) == 0)
    mixed += jnp.where(first & resumed, fade * carried.mixed[None], 0)

    y = at(y, pieces.tokens, pieces.final).add((mixed / (total * shrink)).swapaxes(1, 2))
    unfinished = jnp.where(together[-1], mixed, 0).sum(0)
    return y, _Partial(pieces.tiles[-1], top[-1], total[-1], unfinished)


def _per_lane(flags: jax.Array) -> jax.Array:
    return flags[..., None, None, None, None]


def _product(rows: jax.Array, matrix: jax.Array) -> jax.Array:
    """`[L, H, Q, G, a]` times `[L, H, a, b]`, accumulated in float32."""
    flat = jax.lax.collapse(rows, 2, 4).astype(matrix.dtype)
    product = jnp.matmul(flat, matrix, preferred_element_type=jnp.float32)
    return product.reshape(*rows.shape[:4], -1)


def _operand_dtype(pages: Pages, q: jax.Array) -> jax.typing.DTypeLike:
    """bfloat16 where it is fast and holds q, K and V exactly."""
    exact = q.dtype == jnp.bfloat16 and pages.config.dtype not in (jnp.float32, jnp.float16)
    return jnp.bfloat16 if exact and pages.platform != "cpu" else jnp.float32
