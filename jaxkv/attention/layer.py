"""Writes, reads and attends over one layer, on one device or many."""

import jax
import jax.numpy as jnp

from jaxkv.attention import pallas, portable
from jaxkv.attention.codec import decode, encode
from jaxkv.attention.pages import Pages
from jaxkv.attention.scoring import Scoring
from jaxkv.attention.view import LayerView
from jaxkv.batch import Batch
from jaxkv.config import is_quantized, table_width
from jaxkv.loops import iota
from jaxkv.masked import at, peek


def write_layer(pages: Pages, view: LayerView, batch: Batch, k: jax.Array, v: jax.Array) -> Pages:
    """Stores the accepted tokens of `k` and `v`, both `[N, H, D]`."""
    size = pages.config.block_size

    def write(pages: Pages, view: LayerView, batch: Batch, kv: jax.Array) -> Pages:
        page = view.pages(peek(batch.seqs, batch.rows), batch.positions // size)
        mask = batch.mask & view.exists
        return pages.put(page, batch.positions % size, mask, encode(kv, pages.config.dtype))

    kv = jnp.stack([k.astype(jnp.float32), v.astype(jnp.float32)], axis=1)
    return pages.update(write, view, batch, kv, heads=(None, None, 2))


def read_layer(
    pages: Pages, view: LayerView, seqs: jax.Array, lengths: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """K and V `[B, max_seq_len, H, D]` of `seqs[B]`, and which of their tokens are held."""
    config = pages.config
    dtype = jnp.float32 if is_quantized(config) else config.dtype

    def read(
        pages: Pages, view: LayerView, seqs: jax.Array, lengths: jax.Array
    ) -> tuple[jax.Array, ...]:
        position = iota(config.max_seq_len)[None, :]
        held = view.blocks(seqs[:, None], position // config.block_size) >= 0
        valid = held & (position < lengths[:, None]) & view.exists
        page = view.pages(seqs[:, None], iota(table_width(config))[None, :])
        kv = decode(pages.take_tokens(page, view.spec))
        k, v = jnp.unstack(kv[:, :, : config.max_seq_len], axis=1)
        v = jnp.where(jnp.isnan(k), k, v)  # K alone carries the mark of a head that is not finite.
        return *(jnp.where(valid[:, :, None, None], x, 0).astype(dtype) for x in (k, v)), valid

    return pages.compute(read, view, seqs, lengths, heads=(None,) * 3, result=(2, 2, None))


def attend_layer(
    pages: Pages, view: LayerView, batch: Batch, q: jax.Array, scoring: Scoring, backend: str
) -> tuple[Pages, jax.Array]:
    """Causal attention of `q[N, H * G, D]` over what is written. Tokens of no row give 0."""
    attention = pallas.attention if backend == "pallas" else portable.attention

    def attend(
        pages: Pages, view: LayerView, batch: Batch, q: jax.Array
    ) -> tuple[Pages, jax.Array]:
        return _after(pages, attention(pages, view, batch, q, scoring).astype(q.dtype))

    return pages.compute(attend, view, batch, q, heads=(None, None, 1), result=(pages.head_axes, 1))


def _after(pages: Pages, y: jax.Array) -> tuple[Pages, jax.Array]:
    """Makes later writes wait for `y`. For one that might overtake it, XLA copies the pool."""
    if pages.platform != "cpu":
        return jax.lax.optimization_barrier((pages, y))
    # The CPU compiler of JAX 0.10 drops that barrier, but not a write to nowhere that needs `y`.
    nowhere = -1 - iota(2) - jnp.isnan(y[0, 0, 0]).astype(jnp.int32)

    def touched(pool: jax.Array) -> jax.Array:
        return at(pool, (nowhere, *[0] * (pool.ndim - 1)), True).set(0)

    return jax.tree.map(touched, pages), y
