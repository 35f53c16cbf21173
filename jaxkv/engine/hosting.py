"""A host tier behind the engine's caches: when to spill, and when to fetch.

The queue stops at an entry for which the tier has more than the pool. That happens only once the
entry could start, so the pool has room for what comes, and nothing evicts it before it is used.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxkv._xla.masked import NONE
from jaxkv.config import block_bytes, checkpoint_count
from jaxkv.engine import programs
from jaxkv.engine.device_queue import STEPS_AT_ONCE, DeviceQueue

_BYTES_A_TURN = 2**28  # So much is fetched between two steps of the rows that run.
_BYTES_AHEAD = 2**24  # A spill takes so much more than is due, so that few steps have one.


class Hosting:
    """Starts the entries of a device that has tiers.

    Args:
      credit: Is told a replica, an entry's id there, and the tokens that a fetch has gained it.
    """

    def __init__(self, device: DeviceQueue, credit: Callable[[int, int, int], None]) -> None:
        self._device, self._credit = device, credit
        self._last: Any = NONE, 0  # The ids of the unfinished fetches, and what each then lacked.

    def start(self, steps: int) -> programs.Planned:
        """The device's `start`, after which so many steps evict nothing that the tier lacks."""
        device = self._device
        if Hosting not in device.prepared:
            device.prepared.add(Hosting)
            with device.compiler.waiting():
                self._compile()
        planned, allowance = device.start(), self._blocks_in(_BYTES_A_TURN)
        # Each round ends an entry's wait, or brings it more blocks.
        while planned.awaited.max() != NONE and (allowance > 0 or not planned.tokens.any()):
            allowance -= self._fetch(planned.awaited)
            planned = device.start()
        if steps > 1 or planned.must_spill.any():
            self._spill([programs.most_taken(device.sizes, steps)] * device.replicas.count)
        return planned

    def _fetch(self, awaited: np.ndarray) -> int:
        """Returns the most blocks that any replica has fetched."""
        device, tiers = self._device, self._device.tiers
        source = programs.awaited_prompt, device.queue_with_vectors
        device.cache, found = tiers.survey(device.cache, *source)
        missing = found.missing
        most = missing[:, 0].clip(1, self._blocks_in(_BYTES_A_TURN))
        self._spill(np.stack([most, missing[:, 1]], axis=1))
        device.cache, fetched = tiers.fetch(device.cache, *source, most)
        count = (fetched.transfer.blocks.targets != NONE).sum(axis=1)
        # In a full pool, the rows that run may take what was fetched. The entry then waits no more.
        is_stalled = (awaited == self._last[0]) & (missing[:, 0] >= self._last[1])
        is_done = (count < most) | (count == missing[:, 0]) | is_stalled
        self._last = np.where(is_done, NONE, awaited), missing[:, 0]
        device.run(programs.end_fetch, device.replicas.to_each(is_done.astype(np.int32)))
        for replica, (id, tokens) in enumerate(zip(awaited, fetched.gained, strict=True)):
            self._credit(replica, int(id), int(tokens))
        return int(count.max())

    def _spill(self, soon: Any) -> None:
        device, config = self._device, self._device.sizes.config
        blocks, checkpoints = programs.most_taken(device.sizes, STEPS_AT_ONCE)
        blocks = max(blocks, self._blocks_in(_BYTES_A_TURN))
        most = (
            min(blocks + self._blocks_in(_BYTES_AHEAD), config.num_blocks),
            min(checkpoints, checkpoint_count(config)),
        )
        device.cache = device.tiers.spill(device.cache, soon, self._blocks_in(_BYTES_AHEAD), most)

    def _compile(self) -> None:
        """Runs each program on nothing, so that no request waits for the compiler later."""
        device = self._device
        device.prepare(programs.start, forks=device.forks)
        device.prepare(programs.end_fetch, device.to_all(0))
        self._spill(np.zeros((device.replicas.count, 2)))
        cache, _ = device.tiers.survey(
            device.cache, programs.awaited_prompt, device.queue_with_vectors
        )
        device.cache = device.tiers.compile_copies(cache)

    def _blocks_in(self, bytes: int) -> int:
        config = self._device.sizes.config
        return min(max(bytes // max(block_bytes(config, "cpu"), 1), 1), config.num_blocks)
