"""The sizes and habits that suit each platform. Other files read them here, by name.

The CPU's figures and the kernel's sizes on an H100 come from measurements. The others are reasoned.
"""

import dataclasses
import math
from typing import NamedTuple


@dataclasses.dataclass(frozen=True)
class Tuning:
    """What is fastest on one platform. None of it changes a result by more than rounding.

    The defaults are a GPU's.
    """

    # Generation.
    max_seqs: int = 64  # The samples that an `LLM` runs at once.
    token_budget: int = 1024  # About the fewest tokens at which a prefill is bound by arithmetic.
    short_step: tuple[int, int] = (128, 3)  # Its fewest tokens in all, and for each row.
    pays_for_padding: bool = False  # Whether each padded item costs as much as a real one.
    # Whether a step outlasts a return to Python by far. Its phases are then programs of their own,
    # which compile side by side.
    runs_steps_in_phases: bool = False
    compiles_kernels_slowly: bool = False  # Whether the bookkeeping is better left unoptimised.

    # Speculation.
    draft_tokens: int = 256  # The most in a step that checks guesses.
    break_even_tokens: int = 1024  # A step of so many tokens takes twice as long as a step of none.
    # From so many weights on, `LLM` speculates by default: guessing in vain then costs under 3%.
    speculating_weights: float = math.inf

    # Loops and branches. A CPU pays for every masked-out item, an accelerator for every pass.
    loops_freely: bool = False  # Whether a loop of unknown count runs with no wait for the host.
    branches_cheaply: bool = False  # Whether a branch costs nothing beside the work it skips.
    items_per_pass: int = 2048  # Of the bookkeeping.
    copies_per_pass: int = 8  # Of blocks or states. A scatter of only one may copy the pool.

    # What the compiler does.
    drops_barriers: bool = False  # Whether it may ignore `optimization_barrier`.
    repeats_fused_work: bool = False  # Whether each user of a cheap result computes it anew.
    reduces_slowly: bool = False  # Whether a sum of integers is neither vectorised nor split.
    repacks_operands: bool = False  # Whether a product copies operands into its own order.
    overcounts_memory: bool = True  # Whether a large pool makes it compute some results twice.
    needs_full_lanes: bool = False  # Whether a scatter copies a pool unless rows fill 128 lanes.

    # The portable attention. `attention/plan/tiling.py` explains tiles, KV chunks and passes.
    tile_queries: int = 256
    decode_keys: int = 256  # In a KV chunk. More waste work, and fewer make small products.
    short_prefill_keys: int = 512  # For a tile of up to 64 queries.
    prefill_keys: int = 512
    shared_tile_queries: tuple[int, int] = (32, 128)  # The two sizes of a tile that rows share.
    shared_keys: int = 512
    least_pass_keys: int = 1024  # So that the fixed cost of a pass is worth paying.
    # A CPU's pass stays in its caches, and a TPU's in its vector memory. A GPU's is large, since it
    # waits for the host after each.
    most_pass_features: int = 2**26  # Numbers of K and V.
    most_pass_scores: int = 2**25

    # Recurrent layers.
    caches_one_state: bool = False  # Whether one row of one layer at a time is fastest.
    long_rows_per_pass: int = 8  # The rows of many tokens that a packed step runs side by side.
    span_tokens: int = 128  # That a cell takes at once.


_CPU = Tuning(
    max_seqs=16,
    token_budget=128,
    short_step=(16, 2),  # It takes about twice as long as a step of one token.
    pays_for_padding=True,
    runs_steps_in_phases=True,
    compiles_kernels_slowly=True,
    draft_tokens=16,
    break_even_tokens=22,
    speculating_weights=2**28,
    loops_freely=True,
    branches_cheaply=True,
    items_per_pass=128,
    copies_per_pass=2,
    drops_barriers=True,
    repeats_fused_work=True,
    reduces_slowly=True,
    repacks_operands=True,
    overcounts_memory=False,
    tile_queries=128,
    decode_keys=64,
    short_prefill_keys=128,
    prefill_keys=256,
    shared_tile_queries=(8, 32),
    shared_keys=256,
    least_pass_keys=128,
    most_pass_features=2**20,
    most_pass_scores=2**18,
    caches_one_state=True,
    long_rows_per_pass=1,
    span_tokens=64,
)
_GPU = Tuning()
_TPU = dataclasses.replace(
    _GPU,
    loops_freely=True,
    overcounts_memory=False,
    needs_full_lanes=True,
    most_pass_features=2**22,
    most_pass_scores=2**21,
)


def tuning_for(platform: str) -> Tuning:
    """A platform that is not known is taken for a GPU."""
    return {"cpu": _CPU, "tpu": _TPU}.get(platform, _GPU)


# The rest are the sizes of paths that only one platform takes.

# A CPU's bookkeeping. With larger ones, XLA would split the kernel, or launch each turn by itself.
HASH_CHUNK = 64  # Blocks that are hashed at once.
WIDEST_SLICE = 64  # Of a row that a loop of slices reads.

# A CPU's attention.
UNROLLED_QUERIES = 4  # The most of one KV head. With more, a matrix product repays its copy.
ACCUMULATORS = 4  # Sums that run side by side, since each addition waits for the one before.

# A CPU's checksum of the weights.
PANELS = 128  # An array is cut up if it has more than this part of all the numbers.
SMALLEST_PANEL = 2**18  # Numbers. So many are summed in under a millisecond, however badly.
STREAMS = 8  # The panels that are read at once. More would evict each other from the cache.
NUMPY_RUN = 2**15  # Numbers. So many stay in a core's cache through all steps of the hash.

# Products with weights.
FEW_ROWS = 128  # Up to here a CPU's is bound by reading the weight, not by arithmetic.
WIDE_WEIGHT = 1024  # One with fewer inputs is so quickly read that half as many rows are few.
EXPERT_TILE_ROWS = 128  # The most rows of one expert in a tile.

# Products with quantised weights.
CPU_INTEGER_ROWS = 32  # With more, widening the weight costs less than two int8s for each input.
GPU_SUMMED_ROWS = 4  # The most for which a GPU without kernels reads the codes once for each row.
KERNEL_DENSE_ROWS = 256  # With more, a widened copy is repaid by the speed of a library's product.
# The most numbers that are widened at once. A CPU's then stay in its cache.
CPU_WIDENED_NUMBERS, GPU_WIDENED_NUMBERS = 2**22, 2**26

# A GPU's attention kernel. `attention/gpu/blocking.py` derives its blocks from these.
_SHARED_KIB: dict[tuple[int, ...], int] = {(8, 0): 163, (9, 0): 227}  # The others have an L4's 99.
# Pallas indexes an array of up to 4 GiB with signed 32-bit offsets. In an 8-bit array of one of
# these sizes, they do not reach the end.
UNREACHABLE_BYTES = range(2**31 + 1, 2**32 + 1)
KERNEL_TILE_QUERIES = 128
KERNEL_CHUNK_KEYS = 128  # A tile is split into pieces only between KV chunks of this size.
KERNEL_MERGED_NUMBERS = 2**12  # That one turn of a merge reads.


def round_to_block(size: int) -> int:
    """A size that a kernel's block can have: a power of two, and the 16 that a product needs."""
    return 1 << (max(size, 16) - 1).bit_length()


class GpuKernelSizes(NamedTuple):
    """What a GPU's attention kernel may hold in a multiprocessor's shared memory."""

    block_bytes: int  # Of the queries, and of the K and V that one turn of a prefill reads.
    decode_bytes: int  # Of the K and V that one turn reads for few queries.
    keys: tuple[int, int]  # The fewest and the most in one turn.
    shared_bytes: int  # That one program may have.

    @classmethod
    def of(cls, capability: tuple[int, ...], itemsize: int) -> "GpuKernelSizes":
        shared = _SHARED_KIB.get(capability, 99) * 1024
        if itemsize == 4:  # With larger blocks, exact products run out of registers.
            return cls(2**14, 2**14, (16, 16), shared)
        if capability == (9, 0):  # Measured.
            return cls(2**16, 2**15, (32, 128), shared)
        # Three programs of an L4 that decode then share a multiprocessor, as on an H100.
        return cls(2**15, 2**15 if capability == (8, 0) else 2**14, (16, 64), shared)


class TpuKernelSizes(NamedTuple):
    """What a TPU's attention kernel may hold in the chip's vector memory."""

    vmem_bytes: int
    keys: int  # Fetched at a time, unless one block is longer.
    query_rows: int  # Queries times query heads, in a block of queries.
    most_block_size: int

    @classmethod
    def of(cls, device_kind: str) -> "TpuKernelSizes":
        if device_kind.startswith("TPU v4"):  # It has 16 MiB, and later chips at least 64.
            return cls(2**24, keys=256, query_rows=512, most_block_size=256)
        return cls(2**26, keys=512, query_rows=1024, most_block_size=2048)


# Training, with no cache.
ATTENTION_BANDS = 4  # Each is compiled apart. With four, 5/8 of all scores are computed.
TILE_SAMPLES = 8  # The completions whose queries share a tile, unless more fit it whole.
STACKED_BYTES = 2**30  # A CPU copies up to so many weights, to compile like blocks once.
LOGIT_ROWS = 512  # The tokens whose logits are held at once.
