"""The cache itself, and how an empty one is made."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxkv.attention import Pages, empty_pages
from jaxkv.blocks.books import Books
from jaxkv.blocks.digest import LANES
from jaxkv.cache.arguments import checked_key
from jaxkv.config import CacheConfig


class Cache(struct.PyTreeNode, repr=False):
    """A paged KV cache: an immutable pytree of arrays, made by `init`.

    Only `config` is public. Look inside with `stats`, `block_table` and `slot_info`.
    """

    books: Books  # Apart from the pages, so that most calls never hand those to XLA.
    pages: Pages

    @property
    def config(self) -> CacheConfig:
        """The config that the cache was made with."""
        return self.books.config

    def __repr__(self) -> str:
        config, layers = self.config, len(self.config.layers)
        text = (
            f"Cache({layers} layer{'s' * (layers > 1)}, {config.num_blocks:,} blocks of "
            f"{config.block_size} tokens, {_size(config.pool_bytes)} of {config.dtype}"
        )
        return f"{text}{_usage(self.books)})"


def init(
    config: CacheConfig,
    *,
    key: jax.Array | None = None,
    mesh: Mesh | None = None,
    head_axis: str | None = "model",
) -> Cache:
    """An empty cache.

    Args:
      config: Its shape.
      key: A PRNG key for the prefix hash. Whoever knows the key can search for colliding prompts,
        so pass a secret one if strangers write them.
      mesh: If given, K and V are sharded by KV head, and the bookkeeping is replicated.
      head_axis: The axis of `mesh` that heads are sharded along. With None, each device holds
        the whole pool.
    """
    if not isinstance(config, CacheConfig):
        raise TypeError(f"config must be a CacheConfig, got {type(config).__name__}")
    pages = empty_pages(config, mesh, head_axis)
    return Cache(_make_books(mesh)(config, None if key is None else checked_key(key)), pages)


def checked_cache(cache: Cache) -> Cache:
    """The cache, or an error for the usual slip: passing on a `(cache, result)` pair."""
    if not isinstance(cache, Cache):
        raise TypeError(f"cache must be a Cache, got {type(cache).__name__}")
    return cache


def books_of(cache: Cache) -> Books:
    return checked_cache(cache).books


def host_books(cache: Cache, caller: str) -> Books:
    """The books of one concrete cache as NumPy arrays, for a `caller` that runs on the host."""
    books, leaves = books_of(cache), jax.tree.leaves(cache)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
        raise TypeError(f"{caller} runs on the host: call it outside jit, vmap and scan")
    if books.key.ndim != 1:
        raise ValueError(f"{caller} takes one cache, got a batch of shape {books.key.shape[:-1]}")
    if any(isinstance(leaf, jax.Array) and leaf.is_deleted() for leaf in leaves):
        raise ValueError(f"{caller} got a cache that was donated: use the one that came back")
    return jax.device_get(books)


@functools.cache
def _make_books(mesh: Mesh | None) -> Any:
    def empty_books(config: CacheConfig, key: jax.Array | None) -> Books:
        if key is None:
            return Books.empty(config, jnp.zeros(LANES, jnp.uint32))
        return Books.empty(config, jax.random.bits(key, (LANES,), jnp.uint32))

    replicated = None if mesh is None else NamedSharding(mesh, PartitionSpec())
    return jax.jit(empty_books, static_argnums=0, out_shardings=replicated)


def _size(nbytes: int) -> str:
    power = min(max(nbytes.bit_length() - 1, 0) // 10, 4)
    return f"{nbytes / 1024**power:.4g} {('bytes', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def _usage(books: Books) -> str:
    """What the cache holds, if that can be read: not while tracing, batched or once donated."""
    live, length = books.pool.queues.live, books.seqs.length
    if isinstance(live, jax.core.Tracer) or not isinstance(live, jax.Array) or live.ndim != 1:
        return ""
    if live.is_deleted():
        return "; donated"
    blank, *cached = live.tolist()
    used, running = books.config.num_blocks - blank - sum(cached), (jax.device_get(length) >= 0)
    return (
        f"; {used:,} used, {sum(cached):,} cached, {blank:,} blank; "
        f"{running.sum()} of {len(length)} slots live"
    )
