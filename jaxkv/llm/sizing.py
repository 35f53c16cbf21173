"""The defaults of an `LLM`: the dtype of its weights, and the size of its pool."""

import bisect
import dataclasses
import os
import re
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxkv.config import (
    CacheConfig,
    block_bytes,
    checkpoint_count,
    largest_within,
    recurrent_layers,
    state_bytes,
)
from jaxkv.layers import LayerSpec
from jaxkv.models import Decoder, DecoderConfig
from jaxkv.placement import Placement, device_of, free_bytes, from_first_process

_BYTES = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)
_SHARE_OF_DEVICE = 0.45  # Leaves room for activations, or for a second pool during a restore.
_FALLBACK_BUDGET = 2**30  # For each accelerator that does not say how much memory it has.
_DEFAULT_MAX_SEQ_LEN = 4096  # For a model that does not say how many positions it was made for.


def parse_bytes(size: int | float | str) -> int | float:
    """A number of bytes, from itself or from text such as "512MiB" or "1.5 GB"."""
    if not isinstance(size, str):
        return size
    if not (match := _BYTES.fullmatch(size)):
        raise ValueError(f"memory must be a size such as 512MiB or 2GB, got {size!r}")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)


def default_dtype(architecture: DecoderConfig, placement: Placement) -> DTypeLike:
    """The narrowest dtype that the hardware multiplies fast, and that holds the model's values."""
    if placement.multiplies_bfloat16:
        return jnp.bfloat16
    # Where each branch ends in a norm, as in Gemma and OLMo, nothing bounds it for float16.
    return jnp.float32 if placement.is_host or architecture.post_norms else jnp.float16


def pool_config(
    model: Any,
    memory: int | float | None,
    max_seqs: int | None,
    max_seq_len: int | None,
    dtype: DTypeLike,
    placement: Placement,
    block_size: int,
    layers: Sequence[LayerSpec],
    num_checkpoints: int | None = None,
    replicas: int = 1,
) -> CacheConfig:
    """A replica's largest pool within the budget. Any one sequence of its `max_seq_len` fits."""
    limit = model.config.max_positions if isinstance(model, Decoder) else _DEFAULT_MAX_SEQ_LEN
    longest = limit if max_seq_len is None else max_seq_len
    slots = placement.tuning.max_seqs if max_seqs is None else max_seqs
    minimal = CacheConfig(layers, 1, slots, longest, block_size, dtype, num_checkpoints)
    free, per_block = _free_memory(placement, replicas), block_bytes(minimal, placement.platform)
    own = None if memory is None else memory / replicas
    budget = _default_budget(model, minimal, placement, free) if own is None else own
    given = f"{budget:,.0f}" + (f" for each of {replicas} replicas" if replicas > 1 else "")
    if budget < per_block:
        raise ValueError(
            f"memory must hold a block of {per_block:,} bytes, got {given}. Give a unit, as in 2GiB"
        )

    # A `max_seq_len` that was given must fit. The default one shrinks to what the pool holds.
    wanted = block_size if max_seq_len is None else longest
    needed = minimal.peak_blocks(wanted) * per_block
    if recurrent_layers(minimal):
        share = min(budget / 2, budget - needed) if per_block else budget
        minimal = _with_fewer_states(minimal, share, max_seqs, num_checkpoints, placement)
    states = _states_bytes(minimal, placement)
    if states and budget < needed + states:
        raise ValueError(
            f"a sequence of {wanted:,} tokens, max_seqs={minimal.max_seqs} recurrent states and "
            f"num_checkpoints={minimal.num_checkpoints} need a memory of {needed + states:,} "
            f"bytes, got {given}. Each state or checkpoint takes "
            f"{state_bytes(minimal) * placement.shards:,}"
        )
    # Every shard holds all the states, but `largest_within` counts them only once.
    config_budget = budget - states + states // placement.shards
    blocks = largest_within(config_budget, minimal, placement.platform).num_blocks
    if memory is None:  # A small model has no use for all of it.
        blocks = min(blocks, 4 * minimal.max_seqs * minimal.peak_blocks(longest))
    elif free is not None and blocks * per_block + states > free:
        raise ValueError(
            f"memory must be at most the {free * replicas:,} bytes at hand, got {memory:,}"
        )
    blocks = int(from_first_process(np.int32(blocks), placement.mesh))

    # The length of the longest sequence that so many blocks hold.
    fitting = bisect.bisect_right(range(1, longest + 1), blocks, key=minimal.peak_blocks)
    if fitting < (2 if max_seq_len is None else longest):
        raise ValueError(
            f"a sequence of {wanted:,} tokens needs a memory of {needed:,} bytes, got {given}"
        )
    return dataclasses.replace(minimal, num_blocks=blocks, max_seq_len=fitting)


def _default_budget(model: Any, config: CacheConfig, placement: Placement, free: int | None) -> int:
    if free is None:
        budget = _FALLBACK_BUDGET * placement.shards
        warnings.warn(
            f"this {placement.platform.upper()} does not report its free memory, so the cache gets "
            f"at most {budget >> 30} GiB. Set memory to choose its size",
            stacklevel=5,
        )
        return budget
    if placement.is_host:
        leaves = jax.tree.leaves(model)
        weight_bytes = sum(x.size * x.dtype.itemsize for x in leaves if hasattr(x, "dtype"))
        return min(max(2**30, weight_bytes // 2) + _states_bytes(config, placement), free // 2)
    # Rounded, so that the next run has the same shapes and finds its programs compiled.
    return max(int(free * _SHARE_OF_DEVICE) >> 28 << 28, free // 8)


def _with_fewer_states(
    config: CacheConfig,
    share: float,
    max_seqs: int | None,
    num_checkpoints: int | None,
    placement: Placement,
) -> CacheConfig:
    """Lowers the counts that the caller left open, until the states take at most `share` bytes.

    A slot keeps two checkpoints, for its prompt and its reply, or one if `max_seqs` was given.
    """
    rows = int(np.nan_to_num(share) // (state_bytes(config) * placement.shards))
    if max_seqs is None:
        fitting = rows // 3 if num_checkpoints is None else rows - num_checkpoints
        max_seqs = min(max(fitting, 1), config.max_seqs)
    if num_checkpoints is None:
        num_checkpoints = min(max(rows - max_seqs, max_seqs, 2), 2 * max_seqs)
    counts = np.array([max_seqs, num_checkpoints], np.int32)
    slots, checkpoints = from_first_process(counts, placement.mesh).tolist()
    return dataclasses.replace(config, num_blocks=1, max_seqs=slots, num_checkpoints=checkpoints)


def _states_bytes(config: CacheConfig, placement: Placement) -> int:
    """Of the live states and the checkpoints on all shards, each of which holds them whole."""
    return (config.max_seqs + checkpoint_count(config)) * state_bytes(config) * placement.shards


def _free_memory(placement: Placement, replicas: int) -> int | None:
    """What a replica's devices have left, if they say; on a CPU, its share of the RAM."""
    if not placement.is_host:
        free = free_bytes(device_of(placement.mesh))
        return None if free is None else free * placement.shards
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // replicas
    except (AttributeError, ValueError):  # Windows does not say.
        return 2**40
