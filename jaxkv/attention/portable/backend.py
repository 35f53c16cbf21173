"""Paged attention in plain JAX, for every platform: an online softmax over KV chunks.

Each pass takes C chunks, with Q queries and K keys each. Chunks of different rows meet only in a
`where`, or in a product of finite numbers, so one row's NaN cannot reach another. In shapes,
`group` is the query heads of one KV head.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxkv._xla.cpu_threads import keep_threads
from jaxkv._xla.fusion import compute_once
from jaxkv._xla.loops import fori_loop, iota, when
from jaxkv._xla.masked import NONE, gather_clipped, put_rows
from jaxkv.attention.options import LOWEST, AttentionCall, AttentionOptions, Normalizer, merge
from jaxkv.attention.plan.schedule import Chunks, ChunkSchedule, schedule_prefixes, schedule_rows
from jaxkv.attention.plan.sharing import find_sharing
from jaxkv.attention.plan.tiling import (
    choose_shared_tilings,
    choose_tilings,
    chunks_per_pass,
    max_pages_seen,
    shared_chunks_per_pass,
    sum_shrink,
)
from jaxkv.attention.portable import unrolled
from jaxkv.attention.portable.products import ChunkKV
from jaxkv.attention.storage.layouts import HeadMajor, PageLayout, TokenMajor
from jaxkv.attention.storage.pages import Pages, shard_shape
from jaxkv.batch import Batch
from jaxkv.config import CacheConfig, groups_of
from jaxkv.layers import PagedLayer
from jaxkv.placement import Placement


class PortablePlan(NamedTuple):
    own: Sequence[ChunkSchedule]  # What each row reads for itself.
    prefixes: Sequence[ChunkSchedule] = ()  # What several rows read together.


class Portable:
    """The backend that serves every pool and every call."""

    name = "portable"

    def pool_obstacles(self, config: CacheConfig, placement: Placement) -> list[str]:
        return []

    def call_obstacles(self, specs: Sequence[PagedLayer], options: AttentionOptions) -> list[str]:
        return []

    def layout(self, config: CacheConfig, placement: Placement) -> PageLayout:
        shapes = {shard_shape(spec, placement) for spec in groups_of(config).specs}
        heads, key_dim, value_dim = min(shapes)
        if placement.tuning.repacks_operands and len(shapes) == 1 and key_dim == value_dim:
            return HeadMajor(config.block_size, heads, key_dim)
        key_width = max(shape.heads * shape.key_dim for shape in shapes)
        value_width = max(shape.heads * shape.value_dim for shape in shapes)
        make = TokenMajor.filling_lanes if placement.tuning.needs_full_lanes else TokenMajor
        return make(config.block_size, key_width, value_width)

    def plan(
        self, config: CacheConfig, placement: Placement, tables: jax.Array, batch: Batch
    ) -> PortablePlan:
        own = choose_tilings(config, placement.tuning, batch)
        if not (shared := choose_shared_tilings(config, placement.tuning, batch)):
            return PortablePlan(schedule_rows(config, own, batch))
        sharing = [
            find_sharing(config, placement.tuning, tables, batch, spec)
            for spec in groups_of(config).distinct_specs
        ]
        prefixes = schedule_prefixes(config, shared, batch, sharing)
        return PortablePlan(schedule_rows(config, own, batch, sharing), prefixes)

    def attend(self, call: AttentionCall, plan: PortablePlan) -> tuple[jax.Array, jax.Array | None]:
        pages, view, options, q = call.pages, call.view, call.options, call.q
        shape = shard_shape(view.spec, pages.placement)
        q = q.reshape(len(q), shape.heads, -1, q.shape[2]).astype(_operand_dtype(pages, q))
        for_keys, for_values = view.spec.to_page(q, None)
        layer = _Layer(**vars(call), q_for_keys=for_keys, q_for_values=for_values)
        result = _Output.empty(
            (*q.shape[:3], shape.value_dim), options.needs_lse or bool(plan.prefixes)
        )
        for schedule in plan.own:
            result = _run(layer, schedule.for_spec(view.spec_index), result)
        for schedule in plan.prefixes:
            result = _add_prefixes(layer, schedule.for_spec(view.spec_index), result)
        out, normalizer = jax.tree.map(lambda x: jax.lax.collapse(x, 1, 3), tuple(result))
        if unrolled.suits(pages, q.shape[2]):
            out = keep_threads(out)
        return out, normalizer.lse if options.needs_lse else None


@dataclasses.dataclass(frozen=True)
class _Layer(AttentionCall):
    """What stays the same from one pass to the next."""

    q_for_keys: jax.Array  # [N, H, group, D] What multiplies the key part of a token.
    q_for_values: jax.Array | None  # What multiplies its value part, in a latent layer.


class _Output(NamedTuple):
    out: jax.Array  # float32[N, H, group, D]
    normalizer: Normalizer | None  # Of float32[N, H, group]

    @classmethod
    def empty(cls, shape: tuple[int, ...], has_normalizer: bool) -> "_Output":
        """For queries that have seen no key."""
        normalizer = Normalizer(*(jnp.full(shape[:3], n, jnp.float32) for n in (LOWEST, 0)))
        return cls(jnp.zeros(shape, jnp.float32), normalizer if has_normalizer else None)


class _Partial(NamedTuple):
    """The softmax of the one tile that a pass may leave unfinished."""

    tile: jax.Array  # int32[]
    row_max: jax.Array  # float32[H, Q, group, 1] The highest score, which weights are relative to.
    denominator: jax.Array  # float32[H, Q, group, 1] The sum of the weights.
    acc: jax.Array  # float32[H, Q, group, D] The sum of the weighted values.


_Carry = tuple[_Output, _Partial]


def _add_prefixes(layer: _Layer, schedule: ChunkSchedule, own: _Output) -> _Output:
    """Merges in the attention over shared blocks. Where there are none, it costs one test."""

    def add_shared(own: _Output) -> _Output:
        shared = _run(layer, schedule, _Output.empty(own.out.shape, has_normalizer=True))
        assert own.normalizer is not None and shared.normalizer is not None
        return _Output(*merge(own.out, own.normalizer, shared.out, shared.normalizer))

    return when(schedule.total > 0, add_shared, own)


def _run(layer: _Layer, schedule: ChunkSchedule, result: _Output) -> _Output:
    """Adds to `result` the queries of one schedule."""
    pages, tiling, tiles = layer.pages, schedule.tiling, len(schedule.ends)
    # A tile in a bidirectional run sees as far as the rest of its row would.
    reach = tiling.block_q if layer.batch.last_visible is None else layer.batch.width
    seen = max_pages_seen(pages.config, layer.view.specs, reach)
    max_chunks = tiles * -(-seen // tiling.pages_per_chunk)
    if schedule.shared_tokens is not None:
        tiles = shared_chunks_per_pass(layer.batch, tiling)
    elif layer.batch.packed:  # Tiles are seldom less than half full on average.
        tiles = min(tiles, max(2 * len(layer.q) // tiling.block_q, 1))
    size = chunks_per_pass(
        pages.placement.tuning,
        tiling,
        keys=tiling.pages_per_chunk * schedule.block_size,
        tiles=tiles,
        chunks=max_chunks,
        shape=shard_shape(layer.view.spec, pages.placement),
        heads=len(layer.heads),
    )

    def visit(nth: jax.Array, carry: _Carry) -> _Carry:
        return _absorb(layer, schedule.chunks(layer.batch, nth * size, size), *carry)

    _, kv_heads, group, dim = result.out.shape
    zeros = (jnp.zeros((kv_heads, tiling.block_q, group, n), jnp.float32) for n in (1, 1, dim))
    start = result, _Partial(jnp.int32(NONE), *zeros)
    # A GPU waits for the host at each pass. Passes of several sizes behind branches would spare it
    # that, but each would be compiled for each layer.
    passes = jax.lax.div(schedule.total + size - 1, jnp.int32(size))
    return fori_loop(passes, visit, start, max_steps=-(-max_chunks // size))[0]


def _absorb(layer: _Layer, chunks: Chunks, result: _Output, carried: _Partial) -> _Carry:
    """One pass: adds some KV chunks to their tiles, and writes out the tiles that end.

    Chunks are in order of tile. So only the first tile can have begun in an earlier pass, and
    only the last can go on in a later one, and one `_Partial` carries all that is needed.
    """
    page = layer.view.pages(chunks.seqs[:, None], chunks.logical_blocks)
    kv = ChunkKV.at(layer.pages, page, layer.view.spec)
    scores, shrink = _compute_scores(layer, chunks, kv), sum_shrink(layer.pages.config)

    # A tile's chunks share one maximum and one denominator, with each other and with `carried`.
    pairs = chunks.tiles[:, None] == chunks.tiles[None, :]
    same_tile = _per_chunk(pairs)
    resumed = _per_chunk(chunks.tiles == carried.tile)
    row_max = jnp.where(same_tile, scores.max(-1, keepdims=True)[None], LOWEST).max(1)
    row_max = jnp.maximum(row_max, jnp.where(resumed, carried.row_max[None], LOWEST))
    # A CPU splits the first axis between threads. Flattened, it is long enough to split evenly.
    flat_scores, flat_max = (jax.lax.collapse(x, 0, 4) for x in (scores, row_max))
    weights = jnp.exp(flat_scores - flat_max).reshape(scores.shape)
    correction = jnp.exp(carried.row_max[None] - row_max)
    denominator = jnp.where(same_tile, weights.sum(-1, keepdims=True)[None], 0).sum(1)
    denominator += jnp.where(resumed, correction * carried.denominator[None], 0)

    acc = kv.weighted_values(weights, shrink, layer.q_for_keys.dtype)
    is_first = _per_chunk(iota(len(acc)) == 0)
    acc += jnp.where(is_first & resumed, correction * carried.acc[None], 0)
    acc = _sum_by_tile(pairs, acc)

    def finished(result: _Output) -> _Output:
        # The denominator is at least 1, from the highest score, unless `score_mod` hid every key.
        out = acc / (jnp.maximum(denominator, 1) * shrink)
        normalizer = result.normalizer and Normalizer(row_max[..., 0], denominator[..., 0])
        new = jax.tree.map(lambda x: x.swapaxes(1, 2), _Output(out, normalizer))
        return put_rows(result, chunks.tokens, chunks.is_final, new)

    # Most passes over a large tile do not end it, and laying out its result would take a while.
    if chunks.tokens.shape[1] >= 32 and layer.pages.placement.tuning.branches_cheaply:
        result = when(chunks.is_final.any(), finished, result)
    else:
        result = finished(result)
    return result, _Partial(chunks.tiles[-1], row_max[-1], denominator[-1], acc[-1])


def _sum_by_tile(same_tile: jax.Array, acc: jax.Array) -> jax.Array:
    """For each chunk, the sum of `acc[C, ...]` over its tile, given `same_tile[C, C]`.

    A scatter would add in an order that changes from run to run on a GPU, and so would the bits.
    """
    if len(acc) == 1:
        return acc
    # A NaN would spread to other tiles. Its query still ends as NaN, through its denominator.
    finite = jnp.where(jnp.isnan(acc), 0, acc)
    return jnp.tensordot(same_tile.astype(acc.dtype), finite, 1, precision="highest")


def _compute_scores(layer: _Layer, chunks: Chunks, kv: ChunkKV) -> jax.Array:
    """`float32[C, H, Q, group, K]`, with -inf where a query does not see a key."""

    def of_tiles(q: jax.Array) -> jax.Array:
        return gather_clipped(q, chunks.tokens).swapaxes(1, 2)

    q, q_for_values = jax.tree.map(of_tiles, (layer.q_for_keys, layer.q_for_values))
    total = kv.key_products(q, q_for_values)
    if not layer.pages.placement.tuning.repeats_fused_work:
        return _mask_scores(layer, chunks, kv.page, total)
    flat = jax.lax.collapse(total, 0, 4)

    def masked() -> jax.Array:
        return _mask_scores(layer, chunks, kv.page, flat.reshape(total.shape)).reshape(flat.shape)

    return compute_once(masked, flat.shape, kv.page).reshape(total.shape)


def _mask_scores(layer: _Layer, chunks: Chunks, page: jax.Array, products: jax.Array) -> jax.Array:
    """The scores, from the products of the queries with the keys in `page`."""
    head = layer.heads.reshape(1, products.shape[1], 1, -1, 1)
    query, key = chunks.q_positions[:, None, :, None, None], chunks.k_positions[:, None, None, None]
    last = query
    if layer.options.bidirectional and layer.batch.last_visible is not None:
        last = gather_clipped(layer.batch.last_visible, chunks.tokens)[:, None, :, None, None]
    visible = (layer.view.first_visible(query) <= key) & (key <= last)
    scores = layer.options.to_scores(products, head, query, key)
    if chunks.query_seqs is not None:
        # A step from another cache may claim that rows share what they do not. Those end as NaN.
        own = layer.view.pages(chunks.query_seqs[..., None], chunks.logical_blocks[:, None])
        is_own = (own == page[:, None]).all(axis=2)
        scores = jnp.where(is_own[:, None, :, None, None], scores, jnp.nan)
    return jnp.where(visible, scores, -jnp.inf)


def _per_chunk(flags: jax.Array) -> jax.Array:
    return flags[..., None, None, None, None]


def _operand_dtype(pages: Pages, q: jax.Array) -> jax.typing.DTypeLike:
    """bfloat16 where it is fast and holds q, K and V exactly."""
    exact = q.dtype == jnp.bfloat16 and pages.config.dtype not in (jnp.float32, jnp.float16)
    return jnp.bfloat16 if exact and pages.placement.multiplies_bfloat16 else jnp.float32
