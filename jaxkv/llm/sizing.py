"""The defaults of an `LLM`: the dtype of its weights, and the size of its pool."""

import bisect
import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxkv.attention import block_bytes_on
from jaxkv.config import (
    CacheConfig,
    block_bytes,
    checkpoint_count,
    groups_of,
    largest_within,
    recurrent_layers,
    state_bytes,
    table_width,
)
from jaxkv.layers import LayerSpec
from jaxkv.llm.memory import advise_fraction, free_memory, unclaimed_bytes
from jaxkv.models import Decoder, DecoderConfig
from jaxkv.placement import Placement, from_first_process

# A roomy device keeps the rest for other work, such as training. On a tight one the pool takes all
# that a step leaves, until each slot has room for so many tokens.
_SHARE_OF_DEVICE, _USUAL_TOKENS = 0.45, 2048
_TURNS = 4  # By default the pool holds no more than so many of the longest sequences for each slot.
_FALLBACK_BUDGET = 2**30  # For each accelerator that does not say how much memory it has.
# Checkpoints get at least this share of the budget, up to so many. An eviction looks at them all.
_SHARE_FOR_CHECKPOINTS, _MOST_CHECKPOINTS = 1 / 8, 4096
_DEFAULT_MAX_SEQ_LEN = 4096  # For a model that does not say how many positions it was made for.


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
    reserved: int = 0,
) -> CacheConfig:
    """A replica's largest pool within the budget. Any one sequence of its `max_seq_len` fits.

    Args:
      reserved: The bytes that a step needs on each device.
    """
    limit = model.config.max_positions if isinstance(model, Decoder) else _DEFAULT_MAX_SEQ_LEN
    longest = limit if max_seq_len is None else max_seq_len
    slots = placement.tuning.max_seqs if max_seqs is None else max_seqs
    minimal = CacheConfig(layers, 1, slots, longest, block_size, dtype, num_checkpoints)
    free, per_block = free_memory(placement, replicas), block_bytes_on(minimal, placement)
    own = None if memory is None else memory / replicas
    # A `max_seq_len` that was given must fit. The default one shrinks to what the pool holds.
    wanted = block_size if max_seq_len is None else longest
    if replicas > 1 and free is not None:  # To save their caches, each is copied out in turn.
        reserved = max(reserved, int(free * (1 - _SHARE_OF_DEVICE)) // placement.shards)
    limits = free, reserved, wanted
    budget = _default_budget(model, minimal, placement, *limits) if own is None else own
    given = f"{budget:,.0f}" + (f" for each of {replicas} replicas" if replicas > 1 else "")
    advice = advise_fraction(placement)
    if memory is None and free is not None and not placement.is_host:
        given += f", which is what the weights and a step leave{advice}"
    if budget < per_block:
        raise ValueError(
            f"memory must hold a block of {per_block:,} bytes, got {given}. Give a unit, as in 2GiB"
        )

    needed = minimal.peak_blocks(wanted) * per_block
    if recurrent_layers(minimal):
        share = min(budget / 2, budget - needed) if per_block else budget
        more = _affordable_checkpoints(minimal, budget, per_block, placement)
        minimal = _fit_states(minimal, share, max_seqs, num_checkpoints, more, placement)
    states = _states_bytes(minimal, placement)
    if states and budget < needed + states:
        raise ValueError(
            f"a sequence of {wanted:,} tokens, max_seqs={minimal.max_seqs} recurrent states and "
            f"num_checkpoints={minimal.num_checkpoints} need a memory of {needed + states:,} "
            f"bytes, got {given}. Each state or checkpoint takes "
            f"{state_bytes(minimal) * placement.shards:,}"
        )
    # `largest_within` knows no mesh, on which states and some KV heads are held several times.
    share = block_bytes(minimal, placement.platform) / per_block if per_block else 1
    config_budget = (budget - states) * share + states // placement.shards
    blocks = largest_within(config_budget, minimal, placement.platform).num_blocks
    # A small model has no use for all of it. Nor do many checkpoints need a longest sequence each.
    if memory is None or (not per_block and num_checkpoints is None):
        blocks = min(blocks, _TURNS * minimal.max_seqs * minimal.peak_blocks(longest))
    if memory is not None and free is not None and blocks * per_block + states > free:
        raise ValueError(
            f"memory must be at most the {free * replicas:,} bytes at hand, got {memory:,}{advice}"
        )
    blocks = int(from_first_process(np.int32(blocks), placement.mesh))

    # The length of the longest sequence that so many blocks hold.
    fitting = bisect.bisect_right(range(1, longest + 1), blocks, key=minimal.peak_blocks)
    if fitting < (2 if max_seq_len is None else longest):
        raise ValueError(
            f"a sequence of {wanted:,} tokens needs a memory of {needed:,} bytes, got {given}"
        )
    is_tight = per_block and blocks < _usual_blocks(minimal)
    # With the rest of the card, the pool would more than double.
    if memory is None and is_tight and advice and unclaimed_bytes(placement) > budget:
        tokens = blocks * block_size // len(groups_of(minimal))
        warnings.warn(f"the pool holds only {tokens:,} tokens{advice}", stacklevel=4)
    return dataclasses.replace(minimal, num_blocks=blocks, max_seq_len=fitting)


def _default_budget(
    model: Any,
    config: CacheConfig,
    placement: Placement,
    free: int | None,
    reserved: int,
    longest: int,
) -> int:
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
    blocks = max(_usual_blocks(config), config.peak_blocks(longest))
    wanted = blocks * block_bytes_on(config, placement) + _states_bytes(config, placement)
    wanted = max(wanted, int(free * _SHARE_OF_DEVICE))
    room = max(free - reserved * placement.shards, free // 8)
    # Rounded, so that the next run has the same shapes and finds its programs compiled.
    unit = 1 << max(min(wanted, room).bit_length() - 5, 0)
    return min(-(-wanted // unit), room // unit) * unit


def _usual_blocks(config: CacheConfig) -> int:
    return config.max_seqs * config.peak_blocks(min(config.max_seq_len, _USUAL_TOKENS))


def _affordable_checkpoints(
    config: CacheConfig, budget: float, per_block: int, placement: Placement
) -> float:
    """Those in their share of the budget, but no more than there are blocks for them to follow."""
    blocks: float = _TURNS * config.max_seqs * table_width(config)
    if per_block:
        blocks = min(blocks, budget / (per_block * len(groups_of(config))))
    in_share = budget * _SHARE_FOR_CHECKPOINTS / (state_bytes(config) * placement.shards)
    return min(in_share, blocks, _MOST_CHECKPOINTS)


def _fit_states(
    config: CacheConfig,
    share: float,
    max_seqs: int | None,
    num_checkpoints: int | None,
    more: float,
    placement: Placement,
) -> CacheConfig:
    """Sets the counts that the caller left open, so that the states take at most `share` bytes.

    A slot keeps two checkpoints, for its prompt and its reply, or one if `max_seqs` was given.
    There are `more` if they fit.
    """
    rows = int(np.nan_to_num(share) // (state_bytes(config) * placement.shards))
    if max_seqs is None:
        fitting = rows // 3 if num_checkpoints is None else rows - num_checkpoints
        max_seqs = min(max(fitting, 1), config.max_seqs)
    if num_checkpoints is None:
        num_checkpoints = min(
            max(rows - max_seqs, max_seqs, 2), max(2 * max_seqs, int(np.nan_to_num(more)))
        )
    counts = np.array([max_seqs, num_checkpoints], np.int32)
    slots, checkpoints = from_first_process(counts, placement.mesh).tolist()
    return dataclasses.replace(config, num_blocks=1, max_seqs=slots, num_checkpoints=checkpoints)


def _states_bytes(config: CacheConfig, placement: Placement) -> int:
    """Of the live states and the checkpoints on all shards, each of which holds them whole."""
    return (config.max_seqs + checkpoint_count(config)) * state_bytes(config) * placement.shards
