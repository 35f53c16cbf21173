"""How the devices are arranged, and how large each replica's pool is."""

import dataclasses
import math

from jax.sharding import Mesh
from tunix.rl.rollout.base_rollout import RolloutConfig

from jaxkv import CacheConfig
from jaxkv.integrations.tunix.replicas import HEAD_AXIS, REPLICA_AXIS, Layout


def arranged(mesh: Mesh, config: RolloutConfig) -> Mesh:
    """The devices as replicas of tensor-parallel shards. A size of -1 follows from the other."""
    replicas, shards = config.data_parallel_size, config.tensor_parallel_size
    if replicas == shards == -1:
        shards = mesh.shape.get("tp", 1)
    try:
        grid = mesh.devices.reshape(replicas, shards)
    except ValueError:
        raise ValueError(
            f"data_parallel_size={replicas} times tensor_parallel_size={shards} must be the "
            f"{mesh.size} devices of the rollout's mesh"
        ) from None
    return Mesh(grid, (REPLICA_AXIS, HEAD_AXIS))


class Sizer:
    """Tunix names no batch size beforehand, so the layout grows with the calls, and never shrinks.

    Args:
      layout: The smallest one.
      max_seqs, memory: The most slots, and the most bytes of K and V, of each replica.
    """

    def __init__(self, layout: Layout, max_seqs: int, memory: int | float | None) -> None:
        self._layout, self.max_seqs, self._memory = layout, max_seqs, memory
        self.check(layout.config.max_seq_len)

    def check(self, max_seq_len: int) -> None:
        config = self._layout.config
        needed = config.peak_blocks(max_seq_len) * config.block_bytes
        if self._memory is not None and not self._memory >= needed:
            raise ValueError(
                f"a sequence of kv_cache_size={max_seq_len} tokens needs a memory of {needed:,} "
                f"bytes, got {self._memory:,}"
            )

    def grown(self, samples: int, largest_group: int, max_seq_len: int) -> Layout:
        """The layout with a slot for each sample. Slots at least double, as each size compiles."""
        config = self._layout.config
        # A group runs on one replica, so that three groups of 8 need 16 slots on each of two.
        wanted = math.ceil(samples / (self._layout.replicas * largest_group)) * largest_group
        slots = config.max_seqs
        if wanted > slots:
            slots = min(max(wanted, 2 * slots), self.max_seqs)
        max_seq_len = max(max_seq_len, config.max_seq_len)
        blocks = slots * config.peak_blocks(max_seq_len)
        if self._memory is not None:
            blocks = int(min(blocks, self._memory / config.block_bytes))
        config = CacheConfig(config.layers, blocks, slots, max_seq_len, dtype=config.dtype)
        self._layout = dataclasses.replace(self._layout, config=config)
        return self._layout
