"""Calls JAX's ragged paged attention kernel within the limits of a TPU's small memories."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxkv._xla.loops import fori_loop, iota, running_total, sum_i32
from jaxkv._xla.masked import gather_clipped
from jaxkv._xla.tuning import TpuKernelSizes
from jaxkv.attention.options import AttentionCall
from jaxkv.attention.plan.tiling import max_pages_seen
from jaxkv.attention.storage.layouts import Interleaved
from jaxkv.layers.lanes import LANES

TABLE_ENTRIES = 3 * 2**16  # The kernel keeps its table in 1 MiB of scalar memory.
_MOST_PAGES = 32  # That the kernel fetches at a time. It unrolls a copy for each.
_ONE_PASS = (None, "default", "bfloat16", "BF16_BF16_F32")  # Names of the lowest precision.


class Packing(NamedTuple):
    """A step as the kernel wants it: rows back to back, none of them empty, and at least one."""

    num_rows: jax.Array  # int32[]
    seqs: jax.Array  # int32[B]
    starts: jax.Array  # int32[B]
    counts: jax.Array  # int32[B] 0 from `num_rows` on.
    to_packed: jax.Array  # int32[N] The step's token that stands at each packed place.
    from_packed: jax.Array  # int32[N] The packed place of each of the step's tokens.


def run_kernel(call: AttentionCall, plan: Packing) -> jax.Array:
    """The call's output, `[N, heads, D]`.

    Tokens of no row give any value, and a NaN may reach queries of its row that do not see it.
    """
    pages, view, q, layout = call.pages, call.view, call.q, call.pages.layout
    assert isinstance(layout, Interleaved)
    # As on the portable path, operands that are all bfloat16 gain nothing from more precision.
    is_narrow = q.dtype == jnp.bfloat16 and pages.values.dtype == jnp.bfloat16
    is_precise = not is_narrow and jax.default_matmul_precision.value not in _ONE_PASS
    by_row = layout.fold_queries(q if is_narrow else q.astype(jnp.float32))
    group = by_row.shape[2]
    extra = _padded_group(group, layout.rows_per_slab, pages.values.dtype) - group
    by_row = jnp.pad(by_row, ((0, 0), (0, 0), (0, extra), (0, 0)))
    queries = by_row.reshape(len(q), layout.slabs, -1, layout.lanes.width)

    def for_spec(spec: Any) -> jax.Array:
        seen = max_pages_seen(pages.config, [spec], call.batch.width)
        rows = min(_rows_per_call(seen), len(plan.seqs))
        run = functools.partial(_run_rows, call, spec, queries, is_precise)
        if rows == len(plan.seqs):
            return run(plan)

        def next_rows(nth: jax.Array, out: jax.Array) -> jax.Array:
            # The tokens of later rows get any value here, and their own in a later call.
            part = _part_of(plan, nth * rows, rows)
            return jnp.where((part.from_packed >= 0)[:, None, None, None], run(part), out)

        calls, most = -(-plan.num_rows // rows), -(-len(plan.seqs) // rows)
        return fori_loop(calls, next_rows, jnp.zeros_like(queries), max_steps=most)

    branches = [functools.partial(for_spec, spec) for spec in view.specs]
    out = jax.lax.switch(view.spec_index, branches)
    return layout.unfold_outputs(out.reshape(by_row.shape)[:, :, :group])


def _padded_group(group: int, rows: int, dtype: DTypeLike) -> int:
    """The query heads that the kernel gets for each of a slab's `rows` rows, if `group` are real.

    JAX tests its kernel on powers of two alone, and its tests note that 12 query heads on 2 rows do
    not work. The kernel takes the rows of a large float32 slab four at a time, with at least eight
    query heads.
    """
    least = 2 if rows == 1 or (rows > 4 and dtype == jnp.float32) else 1
    return max(1 << (group - 1).bit_length(), least)


def _rows_per_call(pages_seen: int) -> int:
    """How many rows' tables fit. Scalar memory pads them to 1, 2, 4 or a multiple of 8."""
    rows = TABLE_ENTRIES // (-(-pages_seen // LANES) * LANES)
    return rows // 8 * 8 or 2 ** (rows.bit_length() - 1)


def _part_of(plan: Packing, first: jax.Array, rows: int) -> Packing:
    """So many rows from `first` on. The tokens of earlier rows get negative packed places."""
    row = first + iota(rows)
    skipped = sum_i32(jnp.where(iota(len(plan.counts)) < first, plan.counts, 0))
    return Packing(
        num_rows=jnp.minimum(plan.num_rows - first, rows),
        seqs=gather_clipped(plan.seqs, row),
        starts=gather_clipped(plan.starts, row),
        counts=jnp.where(row < plan.num_rows, gather_clipped(plan.counts, row), 0),
        to_packed=gather_clipped(plan.to_packed, skipped + iota(len(plan.to_packed))),
        from_packed=plan.from_packed - skipped,
    )


def _run_rows(
    call: AttentionCall, spec: Any, queries: jax.Array, is_precise: bool, plan: Packing
) -> jax.Array:
    """The kernel, once for each slab of `queries[N, slabs, heads, lanes]`, on rows that fit."""
    pages, view, width, options = call.pages, call.view, call.batch.width, call.options
    config, budget = pages.config, TpuKernelSizes.of(pages.placement.chip.kind)
    size, seen = config.block_size, max_pages_seen(config, [spec], width)
    lengths, has_window = plan.starts + plan.counts, spec.first_visible(config.max_seq_len) > 0
    if has_window:  # The kernel reads every page up to the length, so start where the window does.
        first = spec.first_visible(plan.starts) // size
        blocks = view.blocks(plan.seqs[:, None], first[:, None] + iota(seen)[None, :])
        lengths -= first * size
    else:  # A TPU gathers whole rows far faster than their entries.
        blocks = gather_clipped(view.tables, (plan.seqs, view.group))[:, :seen]
    table = view.first_page + jnp.maximum(blocks, 0)

    tokens, slabs, heads, lanes = queries.shape
    # Long blocks and wide rows leave less room for queries.
    query_rows = budget.query_rows * budget.keys // max(size, budget.keys) * LANES // lanes
    block_q = -(-min(max(query_rows // heads, 1), 128, width) // 8) * 8
    packed = gather_clipped(queries, jnp.pad(plan.to_packed, (0, -tokens % block_q)))
    # A scale makes the kernel widen K and V to q's dtype, which its precise products need.
    scale = 1.0 if is_precise and pages.values.dtype != queries.dtype else None

    def for_slab(slab: jax.Array | int, q: jax.Array) -> jax.Array:
        return _kernel(
            "highest" if is_precise else "default",  # JAX 0.10 lowers no other for a kernel.
            q,
            pages.values.reshape(-1, size, *pages.values.shape[2:]),
            lengths,
            table * slabs + slab,
            jnp.pad(running_total(plan.counts), (1, 0)),
            plan.num_rows[None],
            sm_scale=options.scale,
            soft_cap=options.soft_cap,
            sliding_window=spec.window if has_window else None,
            k_scale=scale,
            v_scale=scale,
            num_kv_pages_per_block=min(max(budget.keys // size, 1), _MOST_PAGES, seen),
            num_queries_per_block=block_q,
            vmem_limit_bytes=budget.vmem_bytes,
        )

    if slabs == 1:
        out = for_slab(0, packed[:, 0])[None]
    else:
        out = jax.lax.map(lambda each: for_slab(*each), (iota(slabs), packed.swapaxes(0, 1)))
    return gather_clipped(out.swapaxes(0, 1), plan.from_packed)


def _kernel(precision: str, *arrays: jax.Array, **options: Any) -> jax.Array:
    # Imported here because Pallas takes a second to load.
    from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention

    with (
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.default_matmul_precision(precision),
    ):
        return ragged_paged_attention(*arrays, **options)
