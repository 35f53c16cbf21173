"""The cache itself, and how an empty one is made."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jaxkv.attention import Pages, empty_pages
from jaxkv.blocks.digest import LANES
from jaxkv.blocks.latest_model import Identity
from jaxkv.blocks.state import BlockState
from jaxkv.cache.arguments import checked_key
from jaxkv.config import CacheConfig, block_bytes, checkpoint_count, state_bytes
from jaxkv.placement import Placement, draw_secret
from jaxkv.recurrent import StatePool, Survey, Tape


class Cache(struct.PyTreeNode, repr=False):
    """A paged KV cache: an immutable pytree of arrays, made by `init`.

    Only `config` is public. Look inside with `stats`, `block_table` and `slot_info`.

    Unless it is donated to `jit`, a call copies the arrays that it changes, and the old cache and
    the new one share the others. So donating the new one destroys the old one too. To keep a
    cache, copy it with `jax.tree.map(jnp.copy, cache)`.
    """

    block_state: BlockState  # Apart from the storage, so that most calls never hand that to XLA.
    pages: Pages | None  # None if every layer is recurrent.
    states: StatePool | None  # None if none is.
    placement: Placement = struct.field(pytree_node=False)
    tapes: tuple[Tape, ...] | Survey = ()  # Only while a step with tentative tokens is open.

    @property
    def config(self) -> CacheConfig:
        """The config that the cache was made with."""
        return self.block_state.config

    def __repr__(self) -> str:
        config, layers = self.config, len(self.config.layers)
        parts = [
            f"{layers} layer{'s' * (layers > 1)}",
            f"{config.num_blocks:,} blocks of {config.block_size} tokens",
        ]
        if block := block_bytes(config, self.placement.platform):
            parts.append(f"{_format_bytes(config.num_blocks * block)} of {config.dtype}")
        if size := state_bytes(config):
            counts = f"{config.max_seqs:,} live states and {checkpoint_count(config):,} checkpoints"
            parts.append(f"{counts} of {_format_bytes(size)}")
        return f"Cache({', '.join(parts)}{_usage(self.block_state)})"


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
      key: A PRNG key for the prefix hash, to make two caches equal bit for bit. By default a secret
        one is drawn, the same in all processes of the mesh. Under `jit` that happens once, while
        tracing, so all caches that one compiled program makes share their secret.
      mesh: If given, K and V are sharded by KV head. Each device holds all of the bookkeeping, and
        of latent and recurrent layers.
      head_axis: The axis of `mesh` that heads are sharded along. With None, each device holds
        the whole pool.
    """
    if not isinstance(config, CacheConfig):
        raise TypeError(f"config must be a CacheConfig, got {type(config).__name__}")
    placement = Placement.of(mesh, head_axis)
    if key is None:
        return empty_cache(config, placement, draw_secret(LANES, mesh))
    return empty_cache(config, placement, jax.random.bits(checked_key(key), (LANES,), jnp.uint32))


def empty_cache(config: CacheConfig, placement: Placement, key: ArrayLike) -> Cache:
    """A cache whose hash key is `uint32[LANES]`."""
    pages, states = empty_pages(config, placement), StatePool.empty(config, placement)
    state = placement.create(BlockState.empty, (config, placement.platform), key)
    return Cache(state, pages, states, placement)


def abstract_cache(config: CacheConfig, placement: Placement) -> Cache:
    """A cache of shapes alone, to trace a model on."""
    return jax.eval_shape(lambda: empty_cache(config, placement, jnp.zeros(LANES, jnp.uint32)))


def checked_cache(cache: Cache) -> Cache:
    """The cache, or an error for the usual slip: passing on a `(cache, result)` pair."""
    if not isinstance(cache, Cache):
        raise TypeError(f"cache must be a Cache, got {type(cache).__name__}")
    return cache


def with_written(cache: Cache, written: jax.Array, **storage: Pages | StatePool) -> Cache:
    """The cache after a layer's write, which changed the storage and stamped the layer."""
    return cache.replace(block_state=cache.block_state.replace(written=written), **storage)


def with_model(cache: Cache, identity: Identity) -> Cache:
    """The cache, finding and publishing prefixes for the model of that identity from now on."""
    state = cache.block_state
    return cache.replace(block_state=state.replace(model=state.model.switch_to(identity)))


def block_state_of(cache: Cache) -> BlockState:
    return checked_cache(cache).block_state


@jax.jit
def copy_arrays(tree: Any) -> Any:
    """The caller's arrays must outlive a program that they would be donated to."""
    return jax.tree.map(jnp.copy, tree)


def host_block_state(cache: Cache, caller: str) -> BlockState:
    """The bookkeeping as NumPy arrays, for a `caller` on the host."""
    return jax.device_get(checked_concrete(cache, caller).block_state)


def checked_concrete(cache: Cache, caller: str) -> Cache:
    """The cache, if it is a single one that a `caller` on the host can read."""
    state, leaves = block_state_of(cache), jax.tree.leaves(cache)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
        raise TypeError(f"{caller} runs on the host: call it outside jit, vmap and scan")
    if state.key.ndim != 1:
        raise ValueError(f"{caller} takes one cache, got a batch of shape {state.key.shape[:-1]}")
    if any(isinstance(leaf, jax.Array) and leaf.is_deleted() for leaf in leaves):
        raise ValueError(f"{caller} got a cache that was donated: use the one that came back")
    return cache


def _format_bytes(nbytes: int) -> str:
    power = min(max(nbytes.bit_length() - 1, 0) // 10, 4)
    return f"{nbytes / 1024**power:.4g} {('bytes', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def _usage(state: BlockState) -> str:
    """What the cache holds, if that can be read: not while tracing, batched or once donated."""
    live, length = state.pool.queues.live, state.seqs.length
    if isinstance(live, jax.core.Tracer) or not isinstance(live, jax.Array) or live.ndim != 1:
        return ""
    if live.is_deleted():
        return "; donated"
    blank, *cached = live.tolist()
    used, running = state.config.num_blocks - blank - sum(cached), (jax.device_get(length) >= 0)
    return (
        f"; {used:,} used, {sum(cached):,} cached, {blank:,} blank; "
        f"{running.sum()} of {len(length)} slots live"
    )
