"""Looking inside a cache. Nothing here changes it, and all of it works under `jit`."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxkv._xla.loops import iota
from jaxkv._xla.masked import NONE, gather_clipped
from jaxkv.blocks import rows
from jaxkv.blocks.state import TOTALS, BlockState, exact_total
from jaxkv.cache.arguments import checked_layer, int_array
from jaxkv.cache.state import Cache, block_state_of
from jaxkv.checks import whole_number
from jaxkv.config import groups_of


def _total_property(name: str) -> Any:
    def get(stats: "Stats") -> Any:
        words = stats._totals
        if isinstance(words, jax.core.Tracer):
            low, high = jnp.unstack(words[..., TOTALS.index(name), :].astype(jnp.float32), axis=-1)
            return high * 2.0**32 + low
        return exact_total(words, name)

    return property(get)


class Stats(struct.PyTreeNode, repr=False):
    """What `stats` gives. A pytree."""

    used_blocks: jax.Array
    cached_blocks: jax.Array
    blank_blocks: jax.Array
    kept_blocks: jax.Array
    held_checkpoints: jax.Array
    cached_checkpoints: jax.Array
    kept_checkpoints: jax.Array
    host_blocks: jax.Array
    host_checkpoints: jax.Array
    _totals: jax.Array

    prompt_tokens = _total_property("prompt_tokens")
    hit_tokens = _total_property("hit_tokens")
    evictions = _total_property("evictions")
    refusals = _total_property("refusals")
    checkpoint_evictions = _total_property("checkpoint_evictions")
    stateless_tokens = _total_property("stateless_tokens")
    fetched_tokens = _total_property("fetched_tokens")

    def __repr__(self) -> str:
        names = tuple(field.name for field in dataclasses.fields(self) if field.name != "_totals")
        if isinstance(self._totals, jax.Array | np.ndarray):  # `tree.map` can make it anything.
            return f"Stats({', '.join(f'{n}={getattr(self, n)}' for n in names + TOTALS)})"
        return f"Stats({', '.join(f'{n}={getattr(self, n)}' for n in names)})"


class SlotInfo(NamedTuple):
    """What `slot_info` gives."""

    position: jax.Array
    token_id: jax.Array
    block: jax.Array
    offset: jax.Array
    valid: jax.Array
    last_used: jax.Array


def stats(cache: Cache) -> Stats:
    """How the pool is used, and the running totals of what has happened to it. A pytree.

    The totals outgrow int32. On the host they are exact: Python ints, or NumPy int64 where
    stacked. Read inside a traced function they are float32, so return the whole result instead.

    Returns:
      used_blocks: `int32[]`: held by a sequence.
      cached_blocks: `int32[]`: idle, but findable.
      blank_blocks: `int32[]`: neither. The three add up to `num_blocks`.
      kept_blocks: `int32[]`: those of the cached ones that are evicted last, as `keep` asked.
      held_checkpoints, cached_checkpoints, kept_checkpoints: `int32[]`: likewise.
      host_blocks, host_checkpoints: `int32[]`: what a `HostTier` had at its last `fetch`. In the
        cache of an `LLM`, they are up to date.
      prompt_tokens, hit_tokens: The totals of all admitted prompts, and of what they found cached.
      fetched_tokens: The total that fetching from a `HostTier` has added to the hits of prompts.
      stateless_tokens: The total whose blocks were found, but no checkpoint after them.
      evictions: The total of cached blocks that were taken for new tokens, or by `evict`.
      checkpoint_evictions: The total of cached checkpoints that were taken for new ones.
      refusals: The total of rows that got a status other than `OK`.
    """
    return _stats(block_state_of(cache))


def seq_lengths(cache: Cache) -> jax.Array:
    """`int32[max_seqs]`: the committed tokens that each slot holds, or -1 if it is empty."""
    return jnp.copy(block_state_of(cache).seqs.length)  # A copy outlives the cache's donation.


def free_tokens(cache: Cache) -> jax.Array:
    """`int32[max_seqs]`: the tokens that each sequence can add without a new block."""
    return _free_tokens(block_state_of(cache))


def block_table(cache: Cache, layer: int | jax.Array) -> jax.Array:
    """`int32[max_seqs, max_blocks]`: a layer's physical blocks; -1 for none or trimmed.

    A recurrent layer has none.
    """
    return _block_table(block_state_of(cache), checked_layer(cache.config, layer))


def slot_info(cache: Cache, seq: int | jax.Array, layer: int | jax.Array) -> SlotInfo:
    """Where a layer stores each position of the sequence in one slot, as arrays of `[max_seq_len]`.

    Returns:
      position: 0, 1, 2, ...
      token_id: The token there, plus a hash of any inputs or vector that it had.
      block, offset: The physical block, and the place within it.
      valid: Whether the position is stored: committed or in the open step, and not trimmed. Where
        it is not, the three above are -1.
      last_used: The block's uint32 LRU counter, or 0 where not valid: the pool's clock when a
        sequence last took, reused or released it.
    """
    state = block_state_of(cache)
    return _slot_info(state, int_array("seq", seq, ()), checked_layer(state.config, layer))


def eviction_order(cache: Cache, count: int) -> jax.Array:
    """`int32[count]`: the cached blocks that are next in line, padded with -1."""
    return _eviction_order(block_state_of(cache), whole_number("count", count, least=0))


@jax.jit
def _stats(state: BlockState) -> Stats:
    pool, checkpoints = state.pool, jnp.zeros(3, jnp.int32)
    blocks = pool.size - pool.idle, pool.cached, pool.blank, pool.kept
    if state.checkpoints is not None:
        pool = state.checkpoints.pool
        checkpoints = jnp.stack([pool.size - pool.idle, pool.cached, pool.kept])
    fields = [*blocks, *checkpoints, *state.on_host, jnp.copy(state.totals)]
    return Stats(*fields)


@jax.jit
def _free_tokens(state: BlockState) -> jax.Array:
    end, config = state.seqs.length + state.seqs.pending, state.config
    return jnp.where(end < 0, 0, jnp.minimum(-end % config.block_size, config.max_seq_len - end))


@jax.jit
def _block_table(state: BlockState, layer: jax.Array) -> jax.Array:
    groups = [NONE if group is None else group for group in groups_of(state.config).group_of]
    group = gather_clipped(jnp.array(groups, jnp.int32), layer)
    exists = (layer >= 0) & (layer < len(groups)) & (group != NONE)
    return jnp.where(exists, state.seqs.tables[:, group], NONE)


@jax.jit
def _slot_info(state: BlockState, slot: jax.Array, layer: jax.Array) -> SlotInfo:
    position = iota(state.config.max_seq_len)
    logical_block, offset = jnp.divmod(position, state.config.block_size)
    block = gather_clipped(_block_table(state, layer), (slot, logical_block))
    end = gather_clipped(state.seqs.length + state.seqs.pending, slot)
    valid = rows.in_range(state, slot) & (position < end) & (block != NONE)
    return SlotInfo(
        position=position,
        token_id=jnp.where(valid, gather_clipped(state.tokens, (block, offset)), NONE),
        block=jnp.where(valid, block, NONE),
        offset=jnp.where(valid, offset, NONE),
        valid=valid,
        last_used=jnp.where(valid, gather_clipped(state.pool.last_used, block), 0),
    )


@functools.partial(jax.jit, static_argnames="count")
def _eviction_order(state: BlockState, count: int) -> jax.Array:
    return state.pool.eviction_order(max(count, 1))[:count]
