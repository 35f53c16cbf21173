"""The backend for NVIDIA GPUs: what its kernel serves, and how a step is handed to it."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxkv._xla.tuning import KERNEL_CHUNK_KEYS, KERNEL_TILE_QUERIES, UNREACHABLE_BYTES
from jaxkv.attention.gpu.blocking import MAX_DIM, Blocking
from jaxkv.attention.options import AttentionCall, AttentionOptions
from jaxkv.attention.plan.schedule import ChunkSchedule, schedule_rows
from jaxkv.attention.plan.tiling import Tiling
from jaxkv.attention.portable.backend import Portable
from jaxkv.attention.storage.layouts import PageLayout
from jaxkv.attention.storage.pages import Pages, shard_shape
from jaxkv.batch import Batch
from jaxkv.config import CacheConfig, groups_of, is_quantized
from jaxkv.layers import PagedLayer
from jaxkv.placement import Placement


class PallasGpu:
    """The backend for every kind of attention layer, from compute capability 8.0 on."""

    name = "pallas"

    def pool_obstacles(self, config: CacheConfig, placement: Placement) -> list[str]:
        chip = placement.chip
        if placement.platform != "gpu":
            made_for = placement.platform.upper()
            return [f"it runs on a TPU or an NVIDIA GPU, and the cache was made for a {made_for}"]
        if obstacle := chip.kernel_obstacle():
            return [obstacle]
        dims = {dim for spec in groups_of(config).specs for dim in spec.page_shape[1:]}
        if max(dims) > MAX_DIM:
            return [f"it serves heads of at most {MAX_DIM} features, got {max(dims)}"]
        if self._reads_pairs(config, placement) and any(dim % 2 for dim in dims):
            return [f"it needs even head sizes in an 8-bit pool of 2 to 4 GiB, got {sorted(dims)}"]
        return []

    def call_obstacles(self, specs: Sequence[PagedLayer], options: AttentionOptions) -> list[str]:
        return [] if options.score_mod is None else ["it takes no score_mod"]

    def layout(self, config: CacheConfig, placement: Placement) -> PageLayout:
        return Portable().layout(config, placement)

    def plan(
        self, config: CacheConfig, placement: Placement, tables: jax.Array, batch: Batch
    ) -> list[ChunkSchedule]:
        largest = min(batch.width, KERNEL_TILE_QUERIES)
        sizes = [1, largest] if batch.is_mixed else [largest]
        pages_per_chunk = max(KERNEL_CHUNK_KEYS // config.block_size, 1)
        return schedule_rows(config, [Tiling(block_q, pages_per_chunk) for block_q in sizes], batch)

    def attend(
        self, call: AttentionCall, plan: list[ChunkSchedule]
    ) -> tuple[jax.Array, jax.Array | None]:
        # Imported here because Pallas takes a second to load.
        from jaxkv.attention.gpu.kernels import KernelOutput, attend_tiles

        q, spec = call.q, call.view.spec
        pages = call.pages.replace(values=self._as_the_kernel_reads(call.pages))
        shape = *q.shape[:2], shard_shape(spec, pages.placement).value_dim
        if call.options.needs_lse:  # Sinks rescale the output, so it must not be rounded yet.
            result = KernelOutput(lax.empty(shape, jnp.float32), lax.empty(shape[:2], jnp.float32))
        else:
            result = KernelOutput(lax.empty(shape, q.dtype), None)
        for schedule in plan:
            blocking = Blocking.of(pages, spec, schedule, q.shape[1], q.dtype)
            result = attend_tiles(
                blocking, dataclasses.replace(call, pages=pages), schedule, result
            )
        return result.out, result.lse

    def _as_the_kernel_reads(self, pages: Pages) -> jax.Array:
        """The pool's array under another type, which costs nothing."""
        values = pages.values
        if self._reads_pairs(pages.config, pages.placement):
            return lax.bitcast_convert_type(values.reshape(*values.shape[:2], -1, 2), jnp.int16)
        dtype = jnp.int8 if is_quantized(pages.config) else pages.config.dtype
        return lax.bitcast_convert_type(values, dtype)

    def _reads_pairs(self, config: CacheConfig, placement: Placement) -> bool:
        """Whether the kernel must read the pool as pairs of bytes, to reach all of it."""
        page = math.prod(self.layout(config, placement).page_shape)
        numbers = groups_of(config).size * config.num_blocks * page
        return is_quantized(config) and numbers in UNREACHABLE_BYTES
