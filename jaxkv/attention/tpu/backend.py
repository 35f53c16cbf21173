"""The TPU backend: what JAX's ragged paged attention kernel serves, and the plan that it reads."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxkv._xla.loops import iota, locate, running_total, sum_i32
from jaxkv._xla.masked import at, gather_clipped
from jaxkv._xla.tuning import TpuKernelSizes
from jaxkv.attention.options import AttentionCall, AttentionOptions
from jaxkv.attention.plan.schedule import ChunkSchedule
from jaxkv.attention.plan.tiling import choose_tilings
from jaxkv.attention.portable.backend import Portable, PortablePlan
from jaxkv.attention.storage.layouts import Interleaved, PageLayout
from jaxkv.attention.storage.pages import shard_shape
from jaxkv.attention.tpu.kernel import TABLE_ENTRIES, Packing, run_kernel
from jaxkv.batch import Batch
from jaxkv.config import CacheConfig, groups_of, table_width
from jaxkv.layers import FullAttention, MultiHeadLayer, PagedLayer, SlidingWindow
from jaxkv.layers.lanes import KERNEL_DTYPES, LANES, MOST_PADDING, Lanes, most_head_dim
from jaxkv.placement import Placement


class PallasTpu:
    """The backend for full and window layers on a TPU."""

    name = "pallas"

    def pool_obstacles(self, config: CacheConfig, placement: Placement) -> list[str]:
        specs, chip = groups_of(config).specs, placement.chip
        if not all(isinstance(spec, MultiHeadLayer) for spec in specs):
            return ["it needs separate K and V in all layers"]
        shapes = sorted({spec.page_shape[:2] for spec in specs})
        whole, share = Lanes(*shapes[0]), Lanes(*shard_shape(specs[0], placement)[:2])
        dtype, size = jnp.dtype(config.dtype), config.block_size
        # `pool_bytes` knows no mesh, so splitting the heads must add no padding to what it counts.
        most_padding = whole.padding if whole.padding <= MOST_PADDING else 0
        most_dim, most_size = most_head_dim(dtype), TpuKernelSizes.of(chip.kind).most_block_size
        blocks = table_width(config)
        needs = {
            f"it needs a TPU v4 or later, got a {chip.kind}": chip.kind not in ("TPU v2", "TPU v3"),
            f"it needs one (num_kv_heads, head_dim) in all layers, got {shapes}": len(shapes) == 1,
            f"it needs float32 or bfloat16, got {dtype}": dtype.name in KERNEL_DTYPES,
            f"it needs a head_dim of at most {most_dim} in {dtype}, got {share.head_dim}": (
                share.head_dim <= most_dim
            ),
            f"it would pad {share.heads} KV heads of {share.head_dim} on each device by "
            f"{share.padding:.0%} to fill rows of {LANES} lanes": share.padding <= most_padding,
            f"it needs a block_size of at most {most_size}, got {size}": size <= most_size,
            f"it holds at most {TABLE_ENTRIES} blocks of a sequence, got {blocks}: raise "
            "block_size, or lower max_seq_len": blocks <= TABLE_ENTRIES,
        }
        return [reason for reason, is_met in needs.items() if not is_met]

    def call_obstacles(self, specs: Sequence[PagedLayer], options: AttentionOptions) -> list[str]:
        others = [spec for spec in specs if not isinstance(spec, FullAttention | SlidingWindow)]
        needs = {
            f"it serves full and window layers, got {others}": not others,
            "it takes no score_mod": options.score_mod is None,
            "it is causal, and the step may have bidirectional runs": not options.bidirectional,
            "it gives no log-sum-exp, which sinks and return_lse need": not options.needs_lse,
        }
        return [reason for reason, is_met in needs.items() if not is_met]

    def layout(self, config: CacheConfig, placement: Placement) -> PageLayout:
        lanes = Lanes(*shard_shape(groups_of(config).specs[0], placement)[:2])
        # The kernel takes 1, 2, 4 or a multiple of 8 rows at once, and wide rows one by one.
        at_once = lanes.rows if lanes.rows % 8 == 0 else math.gcd(lanes.rows, 4)
        return Interleaved(config.block_size, lanes, 1 if lanes.width > LANES else at_once)

    def plan(
        self, config: CacheConfig, placement: Placement, tables: jax.Array, batch: Batch
    ) -> Packing:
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

    def attend(self, call: AttentionCall, plan: Packing) -> tuple[jax.Array, None]:
        out = run_kernel(call, plan)
        out = jnp.where(call.batch.mask[:, None, None], out, jnp.zeros((), out.dtype))
        return _redo_nonfinite_rows(call, out), None


def _redo_nonfinite_rows(call: AttentionCall, out: jax.Array) -> jax.Array:
    """`out`, with the rows that are not finite done again on the portable path.

    The kernel masks by adding, so a NaN spreads to queries of its row that must not see it. It
    also spreads to the heads that share its lanes, whose queries hide it with zeros.
    """
    pages, batch = call.pages, call.batch
    nonfinite_tokens = ~jnp.isfinite(out).all(axis=(1, 2))
    nonfinite_rows = at(jnp.zeros_like(batch.counts), batch.rows, nonfinite_tokens).max(1) > 0

    def again() -> jax.Array:
        tiling = choose_tilings(pages.config, pages.placement.tuning, batch)[-1]
        counts = jnp.where(nonfinite_rows, batch.counts, 0)
        plan = PortablePlan([ChunkSchedule.of(pages.config, tiling, batch, counts)])
        exact, _ = Portable().attend(call, plan)
        is_redone = gather_clipped(nonfinite_rows, batch.rows)[:, None, None]
        return jnp.where(is_redone, exact.astype(out.dtype), out)

    return jax.lax.cond(nonfinite_rows.any(), again, lambda: out)
