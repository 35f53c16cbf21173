"""Feeds JAX's ragged paged attention kernel for TPU."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxkv.attention.layouts import Interleaved, Layout
from jaxkv.attention.options import Options
from jaxkv.attention.pages import Pages, shard_shape
from jaxkv.attention.portable import Portable
from jaxkv.attention.schedule import Schedule
from jaxkv.attention.tiling import max_pages_seen, tilings
from jaxkv.attention.view import LayerView
from jaxkv.batch import Batch
from jaxkv.config import CacheConfig, groups_of, table_width
from jaxkv.layers import FullAttention, MultiHeadLayer, PagedLayer, SlidingWindow
from jaxkv.loops import iota, locate, running_total, sum_i32
from jaxkv.masked import at, gather_clipped
from jaxkv.placement import Placement

_TABLE_ENTRIES = 3 * 2**16  # The kernel keeps its table in 1 MiB of scalar memory.
_BUFFER_BYTES = 2**21  # Of K and V that the kernel fetches at a time; it keeps two such buffers.
_MOST_PAGES = 32  # The kernel unrolls a copy for each.
_QUERY_HEADS = 1024  # Over all queries of a block of them.
_VMEM_BYTES = 2**26


class Packing(NamedTuple):
    """A step as the kernel wants it: rows back to back, none of them empty, and at least one."""

    num_rows: jax.Array  # int32[]
    seqs: jax.Array  # int32[B]
    starts: jax.Array  # int32[B]
    counts: jax.Array  # int32[B] 0 from `num_rows` on.
    to_packed: jax.Array  # int32[N] The step's token that stands at each packed place.
    from_packed: jax.Array  # int32[N] The packed place of each of the step's tokens.


class PallasTpu:
    """The backend for full and window layers of `head_dim` 128 on a TPU."""

    name = "pallas"

    def pool_obstacles(self, config: CacheConfig, placement: Placement) -> list[str]:
        specs, platform = groups_of(config).specs, placement.platform
        shapes = sorted({spec.page_shape[:2] for spec in specs})
        heads, dim, _ = shard_shape(specs[0], placement)
        dtype = jnp.dtype(config.dtype)
        entries = -(-config.max_seqs // 8) * 8 * -(-table_width(config) // 128) * 128
        needs = {
            f"it runs on a TPU, and the cache was made for a {platform.upper()}": platform == "tpu",
            "it needs separate K and V in all layers": all(
                isinstance(spec, MultiHeadLayer) for spec in specs
            ),
            f"it needs one (num_kv_heads, head_dim) in all layers, got {shapes}": len(shapes) == 1,
            f"it needs float32 or bfloat16, got {dtype}": dtype.name in ("float32", "bfloat16"),
            f"it needs a head_dim of 128, got {dim}": dim == 128,
            f"it needs 1, 2, 4 or a multiple of 8 KV heads on each device, got {heads}": (
                heads in (1, 2, 4) or heads % 8 == 0
            ),
            f"it holds tables of at most {_TABLE_ENTRIES} entries, got {entries}: raise "
            f"block_size, or lower max_seqs or max_seq_len": entries <= _TABLE_ENTRIES,
        }
        return [reason for reason, is_met in needs.items() if not is_met]

    def call_obstacles(self, specs: Sequence[PagedLayer], options: Options) -> list[str]:
        others = [spec for spec in specs if not isinstance(spec, FullAttention | SlidingWindow)]
        needs = {
            f"it serves full and window layers, got {others}": not others,
            "it takes no score_mod": options.score_mod is None,
            "it gives no log-sum-exp, which sinks and return_lse need": not options.needs_lse,
        }
        return [reason for reason, is_met in needs.items() if not is_met]

    def layout(self, config: CacheConfig, placement: Placement) -> Layout:
        heads, head_dim, _ = shard_shape(groups_of(config).specs[0], placement)
        return Interleaved(config.block_size, heads, head_dim)

    def plan(self, config: CacheConfig, placement: Placement, batch: Batch) -> Packing:
        live = jnp.minimum(batch.counts, 1)
        nth, token = iota(min(len(live), config.max_seqs)), iota(len(batch.rows))
        row, num_rows = locate(live, nth)[0], jnp.maximum(sum_i32(live), 1)
        seqs, offsets, starts, counts = (
            gather_clipped(x, row) for x in (batch.seqs, batch.offsets, batch.starts, batch.counts)
        )
        counts = jnp.where(nth < num_rows, jnp.maximum(counts, 1), 0)
        owner, within = locate(counts, token)
        shift = running_total(batch.counts) - batch.counts - batch.offsets
        return Packing(
            num_rows=num_rows,
            seqs=seqs,
            starts=jnp.where(nth < sum_i32(live), starts, 0),
            counts=counts,
            to_packed=gather_clipped(offsets, owner) + within,
            from_packed=token + gather_clipped(shift, batch.rows),
        )

    def attend(
        self,
        pages: Pages,
        view: LayerView,
        batch: Batch,
        plan: Packing,
        q: jax.Array,
        heads: jax.Array,
        options: Options,
    ) -> tuple[jax.Array, None]:
        out = _through_kernel(pages, view, plan, q, batch.width, options)
        out = jnp.where(batch.mask[:, None, None], out, jnp.zeros((), out.dtype))
        return _mended(pages, view, batch, q, heads, options, out), None


def _mended(
    pages: Pages,
    view: LayerView,
    batch: Batch,
    q: jax.Array,
    heads: jax.Array,
    options: Options,
    out: jax.Array,
) -> jax.Array:
    """`out`, with the rows that are not finite done again on the portable path.

    The kernel masks by adding, so a NaN spreads to queries of its row that must not see it.
    """
    nonfinite_tokens = ~jnp.isfinite(out).all(axis=(1, 2))
    nonfinite_rows = at(jnp.zeros_like(batch.counts), batch.rows, nonfinite_tokens).max(1) > 0

    def again() -> jax.Array:
        tiling = tilings(pages.config, pages.placement.platform, batch)[-1]
        plan = [
            Schedule.of(pages.config, tiling, batch, jnp.where(nonfinite_rows, batch.counts, 0))
        ]
        exact, _ = Portable().attend(pages, view, batch, plan, q, heads, options)
        is_redone = gather_clipped(nonfinite_rows, batch.rows)[:, None, None]
        return jnp.where(is_redone, exact.astype(out.dtype), out)

    return jax.lax.cond(nonfinite_rows.any(), again, lambda: out)


def _through_kernel(
    pages: Pages, view: LayerView, plan: Packing, q: jax.Array, width: int, options: Options
) -> jax.Array:
    # The kernel reads every page in its table, so the table starts where the window does.
    size, seen = pages.config.block_size, max_pages_seen(pages.config, view.specs, width)
    first = view.first_visible(plan.starts) // size
    last = jnp.maximum(plan.starts + plan.counts - 1, 0) // size
    logical_blocks = jnp.minimum(first[:, None] + iota(seen)[None, :], last[:, None])
    table = jnp.maximum(view.pages(plan.seqs[:, None], logical_blocks), 0)

    block_q = -(-min(max(_QUERY_HEADS // q.shape[1], 1), 128, width) // 8) * 8
    packed = gather_clipped(q, jnp.pad(plan.to_packed, (0, -len(q) % block_q)))
    packed = packed if q.dtype == jnp.bfloat16 else packed.astype(jnp.float32)
    # The kernel takes float32 KV heads four at a time, and needs eight query heads to go with them.
    is_narrow = pages.values.dtype == jnp.float32 and 2 * q.shape[1] == pages.values.shape[2]
    copies = 2 if is_narrow else 1
    page_bytes = math.prod(pages.values.shape[1:]) * pages.values.dtype.itemsize

    def call_for(spec: Any) -> Any:
        has_window = spec.first_visible(pages.config.max_seq_len) > 0
        return lambda: _kernel(
            jnp.repeat(packed, copies, axis=1),
            pages.values,
            plan.starts + plan.counts - first * size,
            table,
            jnp.pad(running_total(plan.counts), (1, 0)),
            plan.num_rows[None],
            sm_scale=options.scale,
            soft_cap=options.soft_cap,
            sliding_window=spec.window if has_window else None,
            num_kv_pages_per_block=min(max(_BUFFER_BYTES // page_bytes, 1), _MOST_PAGES, seen),
            num_queries_per_block=block_q,
            vmem_limit_bytes=_VMEM_BYTES,
        )

    out = jax.lax.switch(view.spec_index, [call_for(spec) for spec in view.specs])
    return gather_clipped(out[:, ::copies], plan.from_packed)


def _kernel(*arrays: jax.Array, **options: Any) -> jax.Array:
    # Imported here because Pallas takes a second to load.
    from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention

    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        return ragged_paged_attention(*arrays, **options)
