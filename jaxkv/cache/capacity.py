"""What a scheduler asks of a cache, in tokens, so that it need know nothing of blocks."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxkv._xla.loops import iota, sum_i32
from jaxkv._xla.masked import NONE, gather_clipped
from jaxkv.blocks.digest import scramble
from jaxkv.blocks.marks import seed_of
from jaxkv.blocks.steps import next_checkpoint_length
from jaxkv.cache.state import Cache
from jaxkv.cache.step import Step, allocation_of
from jaxkv.config import CacheConfig, checkpoint_count


def room(cache: Cache) -> jax.Array:
    """The blocks that no sequence holds. A scheduler only passes the number on to `fits`."""
    return cache.block_state.pool.idle


def fits(config: CacheConfig, length: jax.Array, room: jax.Array | None = None) -> jax.Array:
    """Whether a sequence could reach `length` tokens alone in `room`, or else in the whole pool."""
    return config.peak_blocks(length) <= (config.num_blocks if room is None else room)


def can_grow(
    cache: Cache, num_computed: jax.Array, num_tokens: jax.Array, final_length: jax.Array
) -> jax.Array:
    """Whether some sequences can all compute the tokens that they have, and a block's worth more.

    Args:
      num_computed: The tokens that each has computed.
      num_tokens: The tokens that each has, computed or not.
      final_length: The most that each will ever compute.
    """
    config = cache.config
    soon = jnp.minimum(num_tokens + config.block_size, final_length)
    wanted = jnp.maximum(config.peak_blocks(soon) - config.blocks_needed(num_computed), 0)
    return sum_i32(wanted) <= room(cache)


def shareable(config: CacheConfig, common: jax.Array) -> jax.Array:
    """How many of two prompts' `common` leading tokens the prefix cache can share."""
    return common // config.block_size * config.block_size


def grant(cache: Cache, slots: jax.Array, wanted: jax.Array, is_ahead: jax.Array) -> jax.Array:
    """`int32[B]`: as many of each row's `wanted` tokens as one `allocate` can take.

    `is_ahead[b, c]` says that row c is served before row b.
    """
    size, state = cache.config.block_size, cache.block_state
    in_last_block = -lengths_of(cache, slots) % size
    blocks = (wanted - in_last_block + size - 1) // size
    granted = serve_in_turn(blocks, state.pool.idle // state.groups, is_ahead)
    return jnp.minimum(wanted, in_last_block + size * granted)


def can_take(cache: Cache, slots: jax.Array, counts: jax.Array) -> jax.Array:
    """Whether one `allocate` can take so many tokens of each row."""
    state, lengths = cache.block_state, lengths_of(cache, slots)
    blocks = state.blocks_for(lengths + counts) - state.blocks_for(lengths)
    return sum_i32(blocks) <= state.pool.idle // state.groups


def serve_in_turn(wanted: jax.Array, supply: jax.Array | int, is_ahead: jax.Array) -> jax.Array:
    """What each row gets of `supply`, once the rows ahead of it have had all that they want."""
    return jnp.clip(supply - sum_i32(jnp.where(is_ahead, wanted[None], 0), axis=1), 0, wanted)


def next_checkpoint(cache: Cache, slots: jax.Array) -> jax.Array:
    """The length at which each sequence should next end a step, to leave a checkpoint there."""
    return gather_clipped(next_checkpoint_length(cache.block_state), slots)


def until_checkpoint(cache: Cache, lengths: jax.Array) -> jax.Array:
    """The most tokens that a step can add to `lengths`, and pass no place for a checkpoint."""
    config = cache.config
    if cache.block_state.checkpoints is None:
        return config.max_seq_len - lengths
    return config.block_size - lengths % config.block_size


def end_at_checkpoint(config: CacheConfig, lengths: jax.Array, counts: jax.Array) -> jax.Array:
    """`counts`, cut back by at most a quarter, to where a step leaves a checkpoint."""
    if not checkpoint_count(config):
        return counts
    past = (lengths + counts) % config.block_size
    return jnp.where(4 * past <= counts, counts - past, counts)


def empty_slots(cache: Cache) -> jax.Array:
    """`bool[max_seqs]`: the slots that hold no sequence."""
    return cache.block_state.seqs.length == NONE


def lengths_of(cache: Cache, slots: jax.Array) -> jax.Array:
    """The committed tokens in each slot. An empty slot, or NONE, has 0."""
    lengths = jnp.maximum(gather_clipped(cache.block_state.seqs.length, slots), 0)
    return jnp.where(slots == NONE, 0, lengths)


def lengths_after(cache: Cache, step: Step) -> jax.Array:
    """The tokens that each row's sequence would have, were the whole step committed."""
    return lengths_of(cache, step.seqs) + allocation_of(step).open_counts(cache.block_state)


def is_stale(cache: Cache, slots: jax.Array, salts: jax.Array, inputs: Any) -> jax.Array:
    """Whether each slot's sequence, admitted with these, is not the latest model's."""
    state = cache.block_state
    seed = seed_of(state, salts, inputs)
    has_other_seed = (gather_clipped(state.seqs.seed, slots) != seed).any(axis=1)
    return has_other_seed | ~gather_clipped(state.seqs.publishes, slots)


def fingerprints(cache: Cache, slots: jax.Array) -> jax.Array:
    """`uint32[B]`: a hash of the salt and the tokens of each slot's sequence."""
    state, size = cache.block_state, cache.config.block_size
    length = gather_clipped(state.seqs.length, slots)
    last = gather_clipped(state.tokens, state.blocks_at(slots, length // size).max(axis=1))
    last = jnp.where(iota(size)[None] < (length % size)[:, None], last, NONE)
    whole = gather_clipped(state.seqs.digest, slots).astype(jnp.int32)
    words = jnp.concatenate([length[:, None], whole, last], axis=1)
    return scramble(words, iota(words.shape[1])[None]).sum(axis=1, dtype=jnp.uint32)
