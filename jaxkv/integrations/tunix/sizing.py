"""How the devices are arranged, and how large each replica's pool is."""

import math

from jax.sharding import Mesh
from tunix.rl.rollout.base_rollout import RolloutConfig

from jaxkv import CacheConfig
from jaxkv.attention import block_bytes_on
from jaxkv.engine.handle import Handle
from jaxkv.engine.thread import Worker
from jaxkv.placement import Placement
from jaxkv.scheduler.queue import usual_token_budget

REPLICA_AXIS, HEAD_AXIS = "replica", "model"


def arrange(mesh: Mesh, config: RolloutConfig) -> Mesh:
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
    """Tunix names no batch size beforehand, so the pool grows with the calls, and never shrinks.

    Args:
      config: Of the smallest one.
      max_seqs, memory: The most slots, and the most bytes of K and V, of each replica.
    """

    def __init__(
        self, config: CacheConfig, placement: Placement, max_seqs: int, memory: int | float | None
    ) -> None:
        self.config, self._max_seqs, self._memory = config, max_seqs, memory
        self._block_bytes = block_bytes_on(config, placement)
        self.check(config.max_seq_len)

    def check(self, max_seq_len: int) -> None:
        needed = self.config.peak_blocks(max_seq_len) * self._block_bytes
        if self._memory is not None and not self._memory >= needed:
            raise ValueError(
                f"a sequence of kv_cache_size={max_seq_len} tokens needs a memory of {needed:,} "
                f"bytes, got {self._memory:,}"
            )

    def grow(self, handle: Handle, max_seq_len: int, worker: Worker) -> None:
        """Gives each sample a slot. Slots at least double, as each size compiles."""
        config, group = self.config, max(map(len, handle.siblings))
        samples = sum(each.unfinished for each in (handle, *worker.runner.handles))
        # A group runs on one replica, so that three groups of 8 need 16 slots on each of two.
        wanted = math.ceil(samples / (worker.replicas.count * group)) * group
        slots = config.max_seqs
        if wanted > slots:
            slots = min(max(wanted, 2 * slots), self._max_seqs)
        max_seq_len = max(max_seq_len, config.max_seq_len)
        blocks = slots * config.peak_blocks(max_seq_len)
        if self._memory is not None:
            blocks = int(min(blocks, self._memory / self._block_bytes))
        self.config = CacheConfig(config.layers, blocks, slots, max_seq_len, dtype=config.dtype)
        # A batch's prompts come all at once and nobody waits for a first token, so steps are large.
        budget = max(usual_token_budget(worker.replicas.placement.platform, slots), 8 * slots)
        worker.resize(self.config, budget)
