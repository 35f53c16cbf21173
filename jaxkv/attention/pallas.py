"""Feeds JAX's ragged paged attention kernel for TPU."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxkv.attention import portable
from jaxkv.attention.pages import Pages
from jaxkv.attention.schedule import locate
from jaxkv.attention.scoring import Scoring
from jaxkv.attention.tiling import most_blocks_seen, tilings
from jaxkv.attention.view import LayerView
from jaxkv.batch import Batch
from jaxkv.config import first_visible
from jaxkv.loops import count, iota, running_total
from jaxkv.masked import at, peek

_BUFFER_BYTES = 2**21  # Of K and V that the kernel fetches at a time; it keeps two such buffers.
_MOST_PAGES = 32  # The kernel unrolls a copy for each.
_QUERY_HEADS = 1024  # Over all queries of a block of them.
_VMEM_BYTES = 2**26


def attention(
    pages: Pages, view: LayerView, batch: Batch, q: jax.Array, scoring: Scoring
) -> jax.Array:
    """Attention of `q[N, H * G, D]`. Tokens of no row give 0."""
    y = _through_kernel(pages, view, batch, q, scoring)
    # The kernel masks by adding, so a NaN spreads to queries of its row that must not see it.
    # Such rows are rare, and are done again on the portable path.
    spoilt_tokens = ~jnp.isfinite(y).all(axis=(1, 2))
    spoilt = at(jnp.zeros_like(batch.counts), batch.rows, spoilt_tokens).max(1) > 0

    def mended() -> jax.Array:
        again = batch.replace(counts=jnp.where(spoilt, batch.counts, 0))
        tallest = tilings(pages, view, batch, q.shape[1])[-1:]
        exact = portable.tiled(pages, view, again, q, scoring, tallest)
        return jnp.where(peek(spoilt, batch.rows)[:, None, None], exact.astype(y.dtype), y)

    return jax.lax.cond(spoilt.any(), mended, lambda: y)


def _through_kernel(
    pages: Pages, view: LayerView, batch: Batch, q: jax.Array, scoring: Scoring
) -> jax.Array:
    # The kernel wants rows back to back, none of them empty, and at least one.
    live = jnp.minimum(batch.counts, 1)
    nth = iota(min(len(live), pages.config.max_seqs))
    row, num_rows = locate(live, nth)[0], jnp.maximum(count(live), 1)
    counts = jnp.where(nth < num_rows, jnp.maximum(peek(batch.counts, row), 1), 0)
    starts = jnp.where(nth < count(live), peek(batch.starts, row), 0)

    # It reads every page in its table, so the table starts where the window does.
    size, width = pages.config.block_size, most_blocks_seen(pages, view, batch.width)
    first = first_visible(starts, view.window) // size
    last = jnp.maximum(starts + counts - 1, 0) // size
    logical = jnp.minimum(first[:, None] + iota(width)[None, :], last[:, None])
    table = jnp.maximum(view.pages(peek(batch.seqs, row)[:, None], logical), 0)

    height = -(-min(max(_QUERY_HEADS // q.shape[1], 1), 128, batch.width) // 8) * 8
    owner, within = locate(counts, iota(-(-len(q) // height) * height))
    packed = peek(q, peek(peek(batch.offsets, row), owner) + within)
    packed = packed if q.dtype == jnp.bfloat16 else packed.astype(jnp.float32)
    # The kernel takes float32 KV heads four at a time, and needs eight query heads to go with them.
    copies = (
        2 if pages.values.dtype == jnp.float32 and 2 * q.shape[1] == pages.values.shape[2] else 1
    )
    page_bytes = math.prod(pages.values.shape[1:]) * pages.values.dtype.itemsize

    def with_window(window: int) -> Any:
        return lambda: _kernel(
            jnp.repeat(packed, copies, axis=1),
            pages.values,
            starts + counts - first * size,
            table,
            jnp.pad(running_total(counts), (1, 0)),
            num_rows[None],
            sm_scale=scoring.scale,
            soft_cap=scoring.soft_cap,
            sliding_window=window if window <= pages.config.max_seq_len else None,
            num_kv_pages_per_block=min(max(_BUFFER_BYTES // page_bytes, 1), _MOST_PAGES, width),
            num_queries_per_block=height,
            vmem_limit_bytes=_VMEM_BYTES,
        )

    y = jax.lax.switch(view.kind, [with_window(window) for window in view.windows])
    shift = running_total(batch.counts) - batch.counts - batch.offsets
    y = peek(y[:, ::copies], iota(len(q)) + peek(shift, batch.rows))
    return jnp.where(batch.mask[:, None, None], y, jnp.zeros((), y.dtype))


def _kernel(*arrays: jax.Array, **options: Any) -> jax.Array:
    # Imported here because Pallas takes a second to load.
    from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention

    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        return ragged_paged_attention(*arrays, **options)
