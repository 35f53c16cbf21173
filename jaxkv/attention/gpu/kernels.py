"""Paged attention for NVIDIA GPUs: two kernels, in Pallas's Triton dialect.

`_attend_piece` is FlashAttention over one *piece* of a tile's KV chunks. Its rows are the pairs of
a query and a head in one KV head's group, so the group shares each read of K and V. A tile with
more than its share of the step's keys has several pieces, as in Flash-Decoding, and `_merge_pieces`
then joins their softmaxes in a fixed order. Any other tile writes its output directly.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxkv._xla import triton
from jaxkv._xla.loops import iota
from jaxkv._xla.triton import Ref
from jaxkv._xla.tuning import round_to_block
from jaxkv.attention.gpu.blocking import Blocking
from jaxkv.attention.options import LOWEST, AttentionCall, AttentionOptions
from jaxkv.attention.plan.schedule import ChunkSchedule
from jaxkv.attention.storage.pages import Pages, shard_shape
from jaxkv.attention.storage.view import LayerView
from jaxkv.layers import LatentAttention, PagedLayer

_KEYS, _VALUES = 0, 1


class KernelOutput(NamedTuple):
    out: Ref  # [N, heads, D]
    lse: Ref | None  # float32[N, heads]


class _Softmax(NamedTuple):
    """An unfinished softmax. In memory, each has the further leading axes `[slots, H]`."""

    row_max: Ref  # float32[rows] The highest score, which weights are relative to.
    denominator: Ref  # float32[rows] The sum of the weights.
    acc: Ref  # float32[rows, D] The sum of the weighted values, times `Blocking.shrink`.


class _Piece(NamedTuple):
    """Some consecutive KV chunks of one tile. Every field is an `int32[]`."""

    seq: jax.Array
    offset: jax.Array  # The index of the tile's first query among the step's N.
    start: jax.Array  # That query's position.
    queries: jax.Array
    low: jax.Array  # The position of the piece's first key.
    high: jax.Array  # That after its last.
    nth: jax.Array  # Its place among the tile's pieces. There is no such piece from `pieces` on.
    pieces: jax.Array
    slot: jax.Array  # Where it leaves its softmax. Those of a tile are consecutive.


class _QueryRows(NamedTuple):
    """The pairs of a query and a query head that one program works on."""

    row: jax.Array  # int32[M] Among those of the tile and the KV head.
    query: jax.Array  # int32[M] Among those of the tile.
    token: jax.Array  # int32[M] Among the step's N.
    head: jax.Array  # int32[M]
    is_real: jax.Array  # bool[M]

    @classmethod
    def of(cls, row: jax.Array, piece: _Piece, kv_head: jax.Array, group: int) -> "_QueryRows":
        query, member = triton.divide(row, group)
        head = kv_head * group + member
        return cls(row, query, piece.offset + query, head, query < piece.queries)


def attend_tiles(
    blocking: Blocking, call: AttentionCall, schedule: ChunkSchedule, result: KernelOutput
) -> KernelOutput:
    """Writes the queries of one schedule into `result`, and leaves the others as they are.

    `call.pages.values` must be in the pool's dtype, or be signed words if that has 8 bits.
    """
    pages, view = call.pages, call.view
    shape, tiles = shard_shape(view.spec, pages.placement), schedule.ends.shape[1]
    rows = schedule.tiling.block_q * blocking.group
    slots = 2 * blocking.extra_pieces, shape.heads, rows
    sizes = slots, slots, (*slots, shape.value_dim)
    last_visible = call.batch.last_visible if call.options.bidirectional else None
    partials = _Softmax(*(lax.empty(size, jnp.float32) for size in sizes))
    result, partials = triton.launch(
        functools.partial(_attend_piece, blocking, call.options),
        grid=(tiles + blocking.extra_pieces, shape.heads, pl.cdiv(rows, blocking.block_m)),
        updated=(result, partials),
        read=(schedule, view, pages, call.q, last_visible),
        warps=blocking.warps,
        stages=blocking.stages,
    )
    return triton.launch(
        functools.partial(_merge_pieces, blocking),
        grid=(blocking.extra_pieces, shape.heads, pl.cdiv(rows, blocking.merged_rows)),
        updated=result,
        read=(schedule, view, partials),
        warps=4,
        stages=1,
    )


def _attend_piece(
    blocking: Blocking,
    options: AttentionOptions,
    item: jax.Array,
    kv_head: jax.Array,
    row_block: jax.Array,
    outputs: tuple[KernelOutput, _Softmax],
    schedule: ChunkSchedule,
    view: LayerView,
    pages: Pages,
    q: Ref,
    last_visible: Ref | None,
) -> None:
    (result, partials), block_m, block_k = outputs, blocking.block_m, blocking.block_k
    view = view.replace(numbers=[view.numbers[n] for n in range(4)])  # Read once, not each turn.
    piece = _find_piece(schedule, view.spec_index, item, blocking.extra_pieces)
    first_query = lax.div(row_block * block_m, jnp.int32(blocking.group))
    last_query = lax.div(row_block * block_m + block_m - 1, jnp.int32(blocking.group))

    @pl.when((piece.nth < piece.pieces) & (first_query < piece.queries))
    def _() -> None:
        rows = _QueryRows.of(row_block * block_m + iota(block_m), piece, kv_head, blocking.group)
        q_for_keys, q_for_values = _read_queries(q, view.spec, rows, blocking.dtype)
        position = (piece.start + rows.query)[:, None]
        first_visible = view.first_visible(position)
        low = jnp.maximum(piece.low, view.first_visible(piece.start + first_query))
        queries = jnp.minimum(last_query + 1, piece.queries)
        last, end = position, piece.start + queries
        if last_visible is not None:
            last = triton.load(last_visible, (rows.token,), rows.is_real)[:, None]
            end = last_visible[piece.offset + queries - 1] + 1
        high = jnp.minimum(piece.high, end)

        def absorb(masks: bool, turn: jax.Array, softmax: _Softmax) -> _Softmax:
            key = low + turn * block_k + iota(block_k)
            stored = jnp.minimum(key, high - 1) if masks else key
            (k, k_scales), (v, v_scales) = _read_tokens(
                pages, view, piece.seq, stored, kv_head, blocking.dtype
            )
            products = _apply_scales(triton.dot(q_for_keys, k.T), k_scales)
            if q_for_values is not None:
                products += _apply_scales(triton.dot(q_for_values, v.T), v_scales)
            key, scores = key[None, :], options.scale_and_cap(products)
            if masks:
                visible = (first_visible <= key) & (key <= jnp.minimum(last, high - 1))
                scores = jnp.where(visible, scores, -jnp.inf)

            row_max = jnp.maximum(softmax.row_max, scores.max(axis=1))
            weights, correction = _exp(scores - row_max[:, None]), _exp(softmax.row_max - row_max)
            shares = _apply_scales(weights * blocking.shrink, v_scales).astype(v.dtype)
            return _Softmax(
                row_max,
                correction * softmax.denominator + weights.sum(axis=1),
                correction[:, None] * softmax.acc + triton.dot(shares, v),
            )

        clear, softmax = jnp.int32(0), _no_keys(block_m, result)
        if blocking.skips_masks:  # The first turns have only keys that every query sees.
            end = jnp.minimum(high, piece.start + first_query + 1)
            end = jnp.where(view.first_visible(piece.start + last_query) <= low, end, low)
            clear = lax.div(jnp.maximum(end - low, 0), jnp.int32(block_k))
            softmax = lax.fori_loop(jnp.int32(0), clear, functools.partial(absorb, False), softmax)
        turns = _ceil_div(jnp.maximum(high - low, 0), block_k)
        softmax = lax.fori_loop(clear, turns, functools.partial(absorb, True), softmax)

        @pl.when(piece.pieces == 1)
        def _() -> None:
            _finish(result, rows, softmax, blocking.shrink)

        @pl.when(piece.pieces > 1)
        def _() -> None:
            for ref, value in zip(partials, softmax, strict=True):
                triton.store(ref, (piece.slot, kv_head, rows.row), rows.is_real, value)


def _merge_pieces(
    blocking: Blocking,
    extra: jax.Array,
    kv_head: jax.Array,
    row_block: jax.Array,
    result: KernelOutput,
    schedule: ChunkSchedule,
    view: LayerView,
    partials: _Softmax,
) -> None:
    item, size = schedule.ends.shape[1] + extra, blocking.merged_rows
    piece = _find_piece(schedule, view.spec_index, item, blocking.extra_pieces)

    # Each tile that was split has exactly one second piece.
    @pl.when((piece.nth == 1) & (piece.pieces > 1))
    def _() -> None:
        rows = _QueryRows.of(row_block * size + iota(size), piece, kv_head, blocking.group)

        def absorb(turn: jax.Array, softmax: _Softmax) -> _Softmax:
            nth = (turn * blocking.merged_pieces + iota(blocking.merged_pieces))[:, None]
            index = piece.slot - 1 + nth, kv_head, rows.row[None, :]
            exists = (nth < piece.pieces) & rows.is_real[None, :]
            maxima, denominators, accs = (triton.load(ref, index, exists) for ref in partials)
            maxima = jnp.where(exists, maxima, LOWEST)
            row_max = jnp.maximum(softmax.row_max, maxima.max(axis=0))
            weights, correction = _exp(maxima - row_max[None, :]), _exp(softmax.row_max - row_max)
            return _Softmax(
                row_max,
                correction * softmax.denominator + (weights * denominators).sum(axis=0),
                correction[:, None] * softmax.acc + (weights[:, :, None] * accs).sum(axis=0),
            )

        turns = _ceil_div(piece.pieces, blocking.merged_pieces)
        softmax = lax.fori_loop(jnp.int32(0), turns, absorb, _no_keys(size, result))
        _finish(result, rows, softmax, blocking.shrink)


def _find_piece(
    schedule: ChunkSchedule, spec_index: jax.Array, item: jax.Array, extras: int
) -> _Piece:
    """The work of one item. The first items are the tiles' first pieces, and `extras` follow.

    Lay all KV chunks end to end, and mark the end of each of `extras` equal shares. A tile gets
    the extra items whose marks fall in it. That is enough to keep all its pieces within one share.
    For example, tiles of 2, 9 and 1 chunks with 4 extras have shares of 3. The second tile holds
    the marks at 3, 6 and 9, and uses two of those items for its three pieces.
    """
    tiles = schedule.ends.shape[1]

    def end_of(tile: jax.Array | int) -> jax.Array:
        return schedule.ends[spec_index, tile]

    extra, share = item - tiles, jnp.maximum(_ceil_div(end_of(tiles - 1), extras), 1)
    marked = jnp.int32(0)
    for bit in reversed(range((tiles - 1).bit_length())):  # A binary search for the extra's tile.
        later = jnp.minimum(marked + 2**bit, tiles - 1)
        marked = jnp.where(end_of(later - 1) < (extra + 1) * share, later, marked)
    tile = jnp.where(extra < 0, item, marked)

    begin, end = jnp.where(tile > 0, end_of(jnp.maximum(tile - 1, 0)), 0), end_of(tile)
    earlier_marks, count = lax.div(begin, share), _ceil_div(end - begin, share)
    nth = jnp.where(extra < 0, 0, 1 + extra - earlier_marks)
    chunks = _ceil_div(end - begin, jnp.maximum(count, 1))
    seq, offset, start, queries, base = (schedule.tile_info[spec_index, tile, n] for n in range(5))
    low, high = (
        (base + jnp.minimum(begin + n * chunks, end) * schedule.tiling.pages_per_chunk)
        * schedule.block_size
        for n in (nth, nth + 1)
    )
    # A tile that is split has a mark, and no more pieces than twice its marks.
    return _Piece(seq, offset, start, queries, low, high, nth, count, 2 * earlier_marks + nth)


def _read_queries(
    q: Ref, spec: PagedLayer, rows: _QueryRows, dtype: Any
) -> tuple[jax.Array, jax.Array | None]:
    """What multiplies the key part of a token, and in a latent layer its value part."""

    def read(first: int, dim: int) -> jax.Array:
        column = iota(round_to_block(dim))[None, :]
        index = rows.token[:, None], rows.head[:, None], first + column
        return triton.load(q, index, rows.is_real[:, None] & (column < dim)).astype(dtype)

    if isinstance(spec, LatentAttention):
        return read(spec.latent_dim, spec.rope_dim), read(0, spec.latent_dim)
    return read(0, spec.query_dim), None


def _read_tokens(
    pages: Pages,
    view: LayerView,
    seq: jax.Array,
    position: jax.Array,
    kv_head: jax.Array,
    dtype: Any,
) -> list[tuple[jax.Array, jax.Array | None]]:
    """The key part and the value part at `position[K]`, as `[K, D]`, each with its scales `[K]`."""
    size, shape = pages.config.block_size, shard_shape(view.spec, pages.placement)
    logical_block, offset = triton.divide(position, size)
    # A row that was released after `allocate` has no blocks. Its output is thrown away.
    page = view.first_page + jnp.maximum(
        triton.load(view.tables, (seq, view.group, logical_block)), 0
    )
    per_word = pages.values.dtype.itemsize // jnp.dtype(pages.config.dtype).itemsize

    def read(part: int, region: int, dim: int) -> tuple[jax.Array, jax.Array | None]:
        word = iota(round_to_block(dim) // per_word)[None, :]
        column = region // per_word + kv_head * (dim // per_word) + word
        inside = None if dim == round_to_block(dim) else word < dim // per_word
        words = triton.load(pages.values, (page[:, None], offset[:, None], column), inside)
        if pages.scales is None:
            return words.astype(dtype), None
        heads = pages.scales.shape[1] // (2 * size)
        scales = triton.load(pages.scales, (page, (part * heads + kv_head) * size + offset))
        return _from_8_bits(words, pages.config.dtype).astype(dtype), scales

    key_width = pages.layout.key_width  # type: ignore[attr-defined]  # The layout is TokenMajor.
    return [read(_KEYS, 0, shape.key_dim), read(_VALUES, key_width, shape.value_dim)]


def _from_8_bits(words: jax.Array, dtype: Any) -> jax.Array:
    """The float32 numbers that signed `words[K, n]` hold, one or two in each."""
    bits = words.astype(jnp.int16)
    if words.dtype.itemsize == 2:
        low, high = (bits << 8 >> 8)[:, :, None], (bits >> 8)[:, :, None]
        bits = jnp.concatenate([low, high], axis=2).reshape(len(bits), -1)
    return bits.astype(jnp.float32) if dtype == jnp.int8 else triton.from_float8_bits(bits)


def _no_keys(rows: int, result: KernelOutput) -> _Softmax:
    acc = jnp.zeros((rows, round_to_block(result.out.shape[2])), jnp.float32)
    return _Softmax(jnp.full(rows, LOWEST, jnp.float32), jnp.zeros(rows, jnp.float32), acc)


def _finish(result: KernelOutput, rows: _QueryRows, softmax: _Softmax, shrink: float) -> None:
    out = softmax.acc / (jnp.maximum(softmax.denominator, 1) * shrink)[:, None]
    triton.store(result.out, (rows.token, rows.head), rows.is_real, out)
    if result.lse is not None:
        lse = softmax.row_max + jnp.log(softmax.denominator)
        triton.store(result.lse, (rows.token, rows.head), rows.is_real, lse)


def _apply_scales(by_key: jax.Array, scales: jax.Array | None) -> jax.Array:
    return by_key if scales is None else by_key * scales[None, :]


def _exp(x: jax.Array) -> jax.Array:
    return jnp.exp2(x * math.log2(math.e))  # A GPU has an instruction for base 2.


def _ceil_div(a: jax.Array, b: jax.Array | int) -> jax.Array:
    return lax.div(a + b - 1, jnp.int32(b))
