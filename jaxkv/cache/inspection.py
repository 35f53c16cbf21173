"""Looking inside a cache. Nothing here changes it, and all of it works under `jit`."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxkv.blocks import rows
from jaxkv.blocks.books import TOTALS, Books, exact_total
from jaxkv.cache.arguments import checked_layer, int_array
from jaxkv.cache.state import Cache, books_of
from jaxkv.config import groups_of, whole_number
from jaxkv.loops import iota
from jaxkv.masked import NONE, peek


def _running_total(name: str, doc: str) -> Any:
    def get(stats: "Stats") -> Any:
        words = stats._totals
        if isinstance(words, jax.core.Tracer):
            low, high = jnp.unstack(words[..., TOTALS.index(name), :].astype(jnp.float32), axis=-1)
            return high * 2.0**32 + low
        return exact_total(words, name)

    return property(get, doc=doc)


class Stats(struct.PyTreeNode, repr=False):
    """How the pool is used, and what has happened to it. A pytree.

    The running totals outgrow int32. On the host they are exact: Python ints, or NumPy int64
    where stacked. Read inside a traced function they are float32; return the `Stats` instead
    to keep them exact.

    Attributes:
      used_blocks: `int32[]`: held by a sequence.
      cached_blocks: `int32[]`: idle, but findable.
      blank_blocks: `int32[]`: neither. The three add up to `num_blocks`.
    """

    used_blocks: jax.Array
    cached_blocks: jax.Array
    blank_blocks: jax.Array
    _totals: jax.Array

    prompt_tokens = _running_total("prompt_tokens", "The tokens of all admitted prompts.")
    hit_tokens = _running_total("hit_tokens", "Those of them that were found in the cache.")
    evictions = _running_total("evictions", "Cached blocks taken for new tokens, or by `evict`.")
    refusals = _running_total("refusals", "Rows that got a status other than `OK`.")

    def __repr__(self) -> str:
        names = ("used_blocks", "cached_blocks", "blank_blocks")
        if isinstance(self._totals, jax.Array | np.ndarray):  # Pytrees get other leaves too.
            return f"Stats({', '.join(f'{n}={getattr(self, n)}' for n in names + TOTALS)})"
        return f"Stats({', '.join(f'{n}={getattr(self, n)}' for n in names)})"


class SlotInfo(NamedTuple):
    """Where each position of one sequence is stored. Every field is `[max_seq_len]`.

    Attributes:
      position: 0, 1, 2, ...
      token_id: The token there, or -1 where not valid.
      block: The physical block, or -1 where not valid.
      offset: The place within that block, or -1 where not valid.
      valid: Whether the position is stored: committed or in the open step, and not trimmed.
      last_used: The block's uint32 LRU counter, or 0 where not valid: the pool's clock when a
        sequence last took, reused or released it.
    """

    position: jax.Array
    token_id: jax.Array
    block: jax.Array
    offset: jax.Array
    valid: jax.Array
    last_used: jax.Array


def stats(cache: Cache) -> Stats:
    """The pool's use, and the running totals."""
    return _stats(books_of(cache))


def seq_lengths(cache: Cache) -> jax.Array:
    """`int32[max_seqs]`: each slot's committed tokens, or -1 if it is empty."""
    return jnp.copy(books_of(cache).seqs.length)  # A copy outlives the cache's donation.


def free_tokens(cache: Cache) -> jax.Array:
    """`int32[max_seqs]`: the tokens that each sequence can add without a new block."""
    return _free_tokens(books_of(cache))


def block_table(cache: Cache, layer: int | jax.Array) -> jax.Array:
    """`int32[max_seqs, max_blocks]`: a layer's physical blocks; -1 for none or trimmed."""
    return _block_table(books_of(cache), checked_layer(cache.config, layer))


def slot_info(cache: Cache, seq: int | jax.Array, layer: int | jax.Array) -> SlotInfo:
    """Where a layer stores each of the `max_seq_len` positions of the sequence in one slot."""
    books = books_of(cache)
    return _slot_info(books, int_array("seq", seq, ()), checked_layer(books.config, layer))


def eviction_order(cache: Cache, count: int) -> jax.Array:
    """`int32[count]`: the cached blocks that are next in line, padded with -1."""
    return _eviction_order(books_of(cache), whole_number("count", count, least=0))


@jax.jit
def _stats(books: Books) -> Stats:
    pool = books.pool
    used, blank = books.config.num_blocks - pool.idle, pool.idle - pool.cached
    return Stats(used, pool.cached, blank, jnp.copy(books.totals))


@jax.jit
def _free_tokens(books: Books) -> jax.Array:
    end, config = books.seqs.length + books.seqs.pending, books.config
    return jnp.where(end < 0, 0, jnp.minimum(-end % config.block_size, config.max_seq_len - end))


@jax.jit
def _block_table(books: Books, layer: jax.Array) -> jax.Array:
    group = peek(jnp.array(groups_of(books.config).group_of, jnp.int32), layer)
    exists = (layer >= 0) & (layer < len(books.config.layers))
    return jnp.where(exists, books.seqs.tables[:, group], NONE)


@jax.jit
def _slot_info(books: Books, slot: jax.Array, layer: jax.Array) -> SlotInfo:
    position = iota(books.config.max_seq_len)
    number, offset = jnp.divmod(position, books.config.block_size)
    block = peek(_block_table(books, layer), (slot, number))
    end = peek(books.seqs.length + books.seqs.pending, slot)
    valid = rows.in_range(books, slot) & (position < end) & (block != NONE)
    return SlotInfo(
        position=position,
        token_id=jnp.where(valid, peek(books.pool.tokens, (block, offset)), NONE),
        block=jnp.where(valid, block, NONE),
        offset=jnp.where(valid, offset, NONE),
        valid=valid,
        last_used=jnp.where(valid, peek(books.pool.last_used, block), 0),
    )


@functools.partial(jax.jit, static_argnames="count")
def _eviction_order(books: Books, count: int) -> jax.Array:
    return books.pool.next_to_blank(max(count, 1))[:count]
