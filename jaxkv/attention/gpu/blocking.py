"""How large the GPU kernel's blocks are."""

import math
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxkv._xla.tuning import KERNEL_MERGED_NUMBERS, GpuKernelSizes, round_to_block
from jaxkv.attention.plan.schedule import ChunkSchedule
from jaxkv.attention.plan.tiling import max_pages_seen, sum_shrink
from jaxkv.attention.storage.pages import Pages, shard_shape
from jaxkv.config import groups_of
from jaxkv.layers import PagedLayer

MAX_DIM = 512  # Of a key part or a value part. Larger blocks do not fit in shared memory.
_SPARE_BYTES = 4096  # Of shared memory, for the block table and for changes of layout.


class Blocking(NamedTuple):
    """The static sizes of one schedule's two launches."""

    dtype: DTypeLike  # Of the products' operands.
    shrink: float  # Multiplies the weights, so that no sum of finite values overflows.
    group: int  # The query heads of one KV head.
    block_m: int  # The pairs of a query and a query head in a program.
    block_k: int  # The keys in one turn of its loop.
    warps: int
    stages: int  # How many turns are in flight at once.
    extra_pieces: int  # Beyond one for each tile.
    merged_rows: int  # In a program that merges.
    merged_pieces: int  # In one turn of its loop.

    @property
    def skips_masks(self) -> bool:
        """Whether masking costs enough to repay a second loop, for the keys that need none."""
        return self.block_m >= 64

    @classmethod
    def of(
        cls, pages: Pages, spec: PagedLayer, schedule: ChunkSchedule, heads: int, q: DTypeLike
    ) -> Self:
        """For `heads` query heads of dtype `q` on this device."""
        shape, chip = shard_shape(spec, pages.placement), pages.placement.chip
        dtype, group = _operand_dtype(q, pages.config.dtype), heads // shape.heads
        itemsize = jnp.dtype(dtype).itemsize
        key_bytes, value_bytes = (round_to_block(dim) * itemsize for dim in shape[1:])
        block_q, pages_per_chunk = schedule.tiling
        rows = block_q * group
        sizes = GpuKernelSizes.of(chip.capability, itemsize)
        value_dim = round_to_block(shape.value_dim)
        widest, (fewest_keys, most_keys) = max(key_bytes, value_bytes), sizes.keys
        if not spec.takes_values and key_bytes == value_bytes:  # A latent's query has both parts.
            widest *= 2
        block_m = min(
            round_to_block(rows), max(sizes.block_bytes // widest, 16), max(value_dim, 64), 128
        )
        turn_bytes = sizes.decode_bytes if block_m < 64 else sizes.block_bytes
        block_k = min(max(turn_bytes // (2 * widest), fewest_keys), most_keys)

        def holds_two_turns(keys: int) -> bool:
            queries = block_m * (key_bytes + (0 if spec.takes_values else value_bytes))
            turn, weights = keys * (key_bytes + value_bytes), block_m * keys * itemsize
            return queries + 2 * turn + weights + _SPARE_BYTES <= sizes.shared_bytes

        if block_k > fewest_keys and not holds_two_turns(block_k):
            block_k //= 2
        # The next turn's K and V are loaded during the products only with five stages, since the
        # load of the block table takes two. An H100's large products have a buffer of their own.
        is_buffered = chip.capability == (9, 0) and block_k * (key_bytes + value_bytes) > 2**15
        stages = 3 if is_buffered and itemsize == 2 else 5 if holds_two_turns(block_k) else 2

        # Few rows are bound by memory, and want many small programs to even out the load. With
        # many, a split costs a large write and read, so it is only done to fill the card.
        is_large = block_m * value_dim > 2**14  # Such a program has a multiprocessor to itself.
        programs = chip.multiprocessors * (4 if block_m == 16 else 1 if is_large else 2)
        extra_pieces = math.ceil(programs / (shape.heads * math.ceil(rows / block_m)))
        # A piece has at least one KV chunk, so short rows need few pieces and little room for them.
        seen = max_pages_seen(pages.config, groups_of(pages.config).specs, block_q)
        most_chunks = schedule.ends.shape[1] * math.ceil(seen / pages_per_chunk)
        merged = KERNEL_MERGED_NUMBERS // value_dim
        merged_rows = 1 if block_q == 1 else min(block_m, merged)
        return cls(
            dtype=dtype,
            shrink=1 if dtype == jnp.float16 else sum_shrink(pages.config),
            group=group,
            block_m=block_m,
            block_k=block_k,
            # Four warps multiply 64 rows, and their registers hold 2**14 sums.
            warps=8 if block_m > (64 if itemsize == 2 else 16) or is_large else 4,
            stages=stages,
            extra_pieces=min(extra_pieces, 2 * chip.multiprocessors, most_chunks),
            merged_rows=merged_rows,
            merged_pieces=min(merged // merged_rows, 32),
        )


def _operand_dtype(q: DTypeLike, pool: DTypeLike) -> DTypeLike:
    """A 16-bit dtype where it holds q, K and V exactly. float16 lacks the range for scales."""
    if q == pool or (q == jnp.bfloat16 and jnp.dtype(pool).itemsize == 1):
        return q
    return jnp.float32
