"""A device's memory: what is free, what a step needs of it, and what JAX has not claimed."""

import os
from collections.abc import Sequence
from typing import Any

from jaxkv._xla.tuning import GPU_WIDENED_NUMBERS
from jaxkv.placement import Placement, device_of, free_bytes, host_bytes
from jaxkv.products.weights import is_quantized

_FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"
_USUAL_FRACTION, _HIGHEST_FRACTION = 0.75, 0.95  # Of a GPU's memory, that JAX may take.
_LEAST_STEP_BYTES = 2**29  # For the passes of the portable attention.
_SPARE_BYTES = 2**27  # For the queue, the bookkeeping, and the gaps that an allocator leaves.


def free_memory(placement: Placement, replicas: int) -> int | None:
    """What a replica's devices have left, if they say; on a CPU, its share of the RAM."""
    if not placement.is_host:
        free = free_bytes(device_of(placement.mesh))
        return None if free is None else free * placement.shards
    return host_bytes() // replicas


def step_bytes(matrices: Sequence[Any], tokens: int) -> int:
    """About the most that a step of so many tokens needs beside the weights and the pool.

    A step that scores holds the logits of all its tokens, and the vocabulary is taken to be the
    longest side of any matrix. A step also holds a few results of the next widest product, and a
    widened piece of a quantised weight.
    """
    sides = {size for each in matrices for size in each.shape[-2:]}
    *_, widest, vocab_size = sorted({0, 1} | sides)
    needed = 4 * tokens * (vocab_size + 3 * widest)
    if quantized := list(filter(is_quantized, matrices)):
        needed += max(min(w.size, GPU_WIDENED_NUMBERS) * w.dtype.itemsize for w in quantized)
    return max(needed, _LEAST_STEP_BYTES) + _SPARE_BYTES


def advise_fraction(placement: Placement) -> str:
    """A sentence to end a message with, where JAX was left to take only a part of a GPU."""
    if placement.platform != "gpu" or not (unclaimed := unclaimed_bytes(placement)):
        return ""
    return (
        f". JAX takes {_USUAL_FRACTION:.0%} of a GPU: for {unclaimed / 2**30:.1f} GiB more, set "
        f"{_FRACTION}={_HIGHEST_FRACTION} before it starts"
    )


def unclaimed_bytes(placement: Placement) -> int:
    if _FRACTION in os.environ or "XLA_CLIENT_MEM_FRACTION" in os.environ:
        return 0
    limit = (device_of(placement.mesh).memory_stats() or {}).get("bytes_limit", 0)
    return int(limit * (_HIGHEST_FRACTION / _USUAL_FRACTION - 1)) * placement.shards
