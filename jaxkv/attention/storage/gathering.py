"""Moves chosen tokens of sequences to the front of other blocks, each head its own."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxkv._xla.loops import Items, for_items, fori_loop, iota
from jaxkv._xla.masked import NONE, after_reading, at, first_bit, gather_clipped
from jaxkv.attention.storage.codec import Encoded
from jaxkv.attention.storage.pages import Pages, head_axis_of, repeat_heads
from jaxkv.config import groups_of
from jaxkv.layers import PagedLayer

_PAGES_PER_PASS = 32


def gather_tokens(
    pages: Pages,
    kept: Sequence[jax.Array],
    sources: jax.Array,
    lengths: jax.Array,
    targets: jax.Array,
    counts: jax.Array,
) -> Pages:
    """Moves them bit for bit. A layer is read before it is written, so a source may be a target.

    Args:
      kept: For each group, `int32[B, layers or 1, heads or 1, K]`: ascending places.
      sources: `int32[B, G, table_width]`: the blocks that hold `lengths[B]` tokens.
      targets: `int32[B, G, K]`: the block for each of the first `counts[B]` kept tokens.
    """
    groups, size = groups_of(pages.config), pages.config.block_size

    def gather(pages: Pages, kept: list[jax.Array], moves: tuple[jax.Array, ...]) -> Pages:
        sources, lengths, targets, counts = moves
        is_token = iota(targets.shape[2])[None] < counts[:, None]
        offset = jnp.broadcast_to(iota(targets.shape[2])[None] % size, is_token.shape).ravel()

        def move_layer(rank: jax.Array, pages: Pages) -> Pages:
            parts = []
            for group, spec in enumerate(groups.specs):
                places = jax.lax.dynamic_index_in_dim(kept[group], rank, 1, keepdims=False)
                places = jnp.where(is_token[:, None], places, lengths[:, None, None])
                page = pages.page_of(rank, sources[:, group])
                parts.append(_read(pages, spec, page, lengths, places))
            mask = after_reading(first_bit(parts), is_token.ravel())
            for group, (k, v) in enumerate(parts):
                page = pages.page_of(rank, targets[:, group]).ravel()
                pages = pages.put(page, offset, mask, k, v)
            return pages

        return fori_loop(groups.size, move_layer, pages, max_steps=groups.size)

    def for_each_head(places: jax.Array, spec: PagedLayer) -> jax.Array:
        shape = *places.shape[:2], spec.page_shape.heads, places.shape[3]
        return repeat_heads(jnp.broadcast_to(places, shape), 2, spec, pages.placement)

    heads = [head_axis_of(spec, 2) for spec in groups.specs], None
    by_head = list(map(for_each_head, kept, groups.specs))
    return pages.update(gather, by_head, (sources, lengths, targets, counts), heads=heads)


def _read(
    pages: Pages, spec: PagedLayer, page: jax.Array, lengths: jax.Array, places: jax.Array
) -> tuple[Encoded, Encoded]:
    """Both parts, `[B * K, H, D]`, of the tokens at `places[B, H, K]` in `page[B, table_width]`.

    Layouts give whole pages. So it goes through those, and puts each token where it is wanted.
    """
    (rows, heads, width), size = places.shape, pages.config.block_size
    row, head, nth = jnp.indices(places.shape, jnp.int32, sparse=True)
    wanted_at = jnp.full((rows, heads, page.shape[1] * size), NONE, jnp.int32)
    index = jnp.broadcast_to(row, places.shape), head, places
    wanted_at = at(wanted_at, index, places < lengths[:, None, None]).set(row * width + nth)

    def take(page: jax.Array) -> tuple[Encoded, Encoded]:
        parts = pages.take_tokens(page[:, None], spec)
        return jax.tree.map(lambda x: x.view(pages.placement.storage_dtype(x.dtype)), parts)

    def visit(found: tuple[Encoded, Encoded], items: Items) -> tuple[Encoded, Encoded]:
        place = items.nth[:, None, None] * size + iota(size)[None, :, None]
        head = iota(heads)[None, None]
        to = gather_clipped(wanted_at, (items.row[:, None, None], head, place))
        mask = items.mask[:, None, None] & (to != NONE)
        tokens = take(gather_clipped(page, (items.row, items.nth)))
        return jax.tree.map(lambda old, new: at(old, (to, head), mask).set(new), found, tokens)

    like = jax.eval_shape(take, page[:, 0])
    zeros = jax.tree.map(lambda x: jnp.zeros((rows * width, *x.shape[2:]), x.dtype), like)
    blocks, platform = (lengths + size - 1) // size, pages.placement.platform
    return for_items(blocks, visit, zeros, platform=platform, most=page.size, usual=_PAGES_PER_PASS)
