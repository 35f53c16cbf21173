"""Writes, reads and attends over one layer, on one device or many."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxkv._xla.loops import iota
from jaxkv._xla.masked import gather_clipped, wait_for
from jaxkv.attention.backends import Backend
from jaxkv.attention.options import AttentionCall, AttentionOptions
from jaxkv.attention.storage.codec import decode_both, encode
from jaxkv.attention.storage.pages import (
    Pages,
    copies_of_heads,
    distinct_heads,
    head_axis_of,
    repeat_heads,
)
from jaxkv.attention.storage.view import LayerView
from jaxkv.batch import Batch
from jaxkv.config import is_quantized, table_width
from jaxkv.placement import replicated


def write_layer(
    pages: Pages, view: LayerView, batch: Batch, k: jax.Array, v: jax.Array | None
) -> Pages:
    """Stores the accepted tokens of `k` and `v`, both `[N, H, D]`. A latent layer has no `v`."""

    def write(pages: Pages, view: LayerView, batch: Batch, parts: list[jax.Array]) -> Pages:
        logical_block, offset = jnp.divmod(batch.positions, pages.config.block_size)
        block = view.blocks(gather_clipped(batch.seqs, batch.rows), logical_block)
        mask = batch.mask & view.exists & (block >= 0)
        key_part, value_part = encode(parts[0], parts[1], pages.config.dtype)
        return pages.put(view.first_page + block, offset, mask, key_part, value_part)

    parts = [part.astype(jnp.float32) for part in view.spec.to_page(k, v)]
    parts = repeat_heads(parts, 1, view.spec, pages.placement)
    return pages.update(write, view, batch, parts, heads=(None, None, head_axis_of(view.spec, 1)))


def read_layer(
    pages: Pages, view: LayerView, seqs: jax.Array, is_written: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """K and V `[B, max_seq_len, H, D]` of `seqs[B]`, and which written tokens are still held."""
    config = pages.config
    dtype = jnp.float32 if is_quantized(config) else config.dtype

    def read(
        pages: Pages, view: LayerView, seqs: jax.Array, is_written: jax.Array
    ) -> tuple[jax.Array, ...]:
        position = iota(config.max_seq_len)[None, :]
        held = view.blocks(seqs[:, None], position // config.block_size) >= 0
        valid = held & is_written & view.exists
        page = view.pages(seqs[:, None], iota(table_width(config))[None, :])
        kv = view.spec.from_page(*decode_both(*pages.take_tokens(page, view.spec)))
        k, v = (jnp.where(valid[:, :, None, None], x[:, : config.max_seq_len], 0) for x in kv)
        return k.astype(dtype), v.astype(dtype), valid

    axis = head_axis_of(view.spec, 2)
    arguments, result = (view, seqs, is_written), (axis, axis, None)
    k, v, valid = pages.compute(read, *arguments, heads=(None,) * 3, result=result)
    return *distinct_heads((k, v), 2, view.spec, pages.placement), valid


def attend_layer(
    backend: Backend,
    pages: Pages,
    view: LayerView,
    batch: Batch,
    plan: Any,
    q: jax.Array,
    options: AttentionOptions,
) -> tuple[Pages, jax.Array, jax.Array | None]:
    """`Backend.attend` on each device, with 0 and -inf for the tokens of no row.

    The pages come back, for later writes to wait on.
    """

    def attend(pages: Pages, view: LayerView, batch: Batch, plan: Any, *rest: Any) -> Any:
        out, lse = backend.attend(AttentionCall(pages, view, batch, *rest), plan)
        pages, out = wait_for(pages, out, pages.placement.platform)
        return pages, out, lse

    # The copies of a KV head share out its query heads, which are padded if they do not divide.
    kv_heads, head = view.spec.page_shape.heads, iota(q.shape[1])[None]
    group = q.shape[1] // kv_heads
    if padding := -group % copies_of_heads(view.spec, pages.placement):
        q, head = (_resize_groups(x, kv_heads, group + padding) for x in (q, head))
    # Where every device holds the whole layer, each still takes its share of the query heads.
    axis = None if q.shape[1] % pages.placement.shards else 1
    arguments = view, batch, plan, q, head[0], options
    heads = None, None, None, axis, None if axis is None else 0, None
    result = pages.head_axes, axis, axis
    pages, out, lse = pages.compute(attend, *arguments, heads=heads, result=result)
    if padding:
        out, lse = jax.tree.map(lambda x: _resize_groups(x, kv_heads, group), (out, lse))
    out = jnp.where(batch.mask[:, None, None], out, jnp.zeros((), out.dtype))
    return pages, out, None if lse is None else jnp.where(batch.mask[:, None], lse, -jnp.inf)


def _resize_groups(x: jax.Array, kv_heads: int, size: int) -> jax.Array:
    """`x[N, heads, ...]`, with each KV head's query heads cut to `size`, or its last repeated."""
    groups = replicated(x).reshape(len(x), kv_heads, -1, *x.shape[2:])
    return jax.lax.collapse(jnp.take(groups, iota(size), axis=2, mode="clip"), 1, 3)
