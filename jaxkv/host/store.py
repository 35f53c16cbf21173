"""The bytes of a host tier, and how many blocks and checkpoints a budget holds."""

import collections
import dataclasses
import math
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from jaxkv.config import (
    CacheConfig,
    block_bytes,
    checkpoint_count,
    groups_of,
    most_blocks,
    state_bytes,
    table_width,
)
from jaxkv.host.chunks import Part, block_parts, state_parts
from jaxkv.layers import PagedLayer
from jaxkv.placement import host_bytes

# The device has some 200 bytes of bookkeeping for each block, and an eviction looks at every
# checkpoint. Only tiny ones reach these limits.
MOST_BLOCKS, MOST_CHECKPOINTS = 2**21, 2**14
_MOST_WRITES = 8  # So many chunks may wait to be written.
_LEAST_SHARE = 1 / 8  # Of the bytes, for checkpoints.


def tier_config(
    config: CacheConfig, bytes: Any, name: str = "bytes", tiers: int = 1
) -> CacheConfig:
    """The largest with which so many tiers fit in `bytes`. They divide it much as the pool does."""
    if isinstance(bytes, bool) or not isinstance(bytes, int | float | np.integer | np.floating):
        raise TypeError(f"{name} must be a number, got {bytes!r}")
    block, state = block_bytes(config, "cpu"), state_bytes(config) * bool(checkpoint_count(config))
    if not max(block + state, 1) * tiers <= bytes < math.inf:
        parts = [
            f"a {what} of {size:,} bytes"
            for what, size in [("block", block), ("checkpoint", state)]
            if size
        ]
        each = f" for each of {tiers} replicas" * (tiers > 1)
        raise ValueError(f"{name} must be finite and hold {' and '.join(parts)}{each}, got {bytes}")
    budget, checkpoints = int(bytes) // tiers, 0
    if state:
        states = checkpoint_count(config) * state
        as_in_pool = budget * states // (config.num_blocks * block + states) // state
        useful = budget // max(block * len(groups_of(config)), 1)
        wanted = max(as_in_pool, min(int(budget * _LEAST_SHARE) // state, useful), 1)
        checkpoints = min(wanted, (budget - block) // state, MOST_CHECKPOINTS)
    blocks = (budget - checkpoints * state) // block if block else checkpoints * table_width(config)
    blocks = min(max(blocks, 1), MOST_BLOCKS, most_blocks(config))
    if (blocks * block + checkpoints * state) * tiers > (ram := host_bytes()):
        raise ValueError(f"{name} must be at most this machine's {ram:,} bytes, got {bytes:,}")
    return dataclasses.replace(config, num_blocks=blocks, max_seqs=1, num_checkpoints=checkpoints)


class HostStore:
    """Each replica's blocks and checkpoints, in the order that a saved cache has their numbers in.

    The system gives the arrays their memory as they are first written, which can take ten times as
    long as the copy. So a thread writes while the model runs, and a read waits for it.
    """

    def __init__(self, config: CacheConfig, replicas: int) -> None:
        self.config, self.replicas = config, replicas
        self._blocks = np.empty((replicas, config.num_blocks, block_bytes(config, "cpu")), np.uint8)
        self._states = np.empty((replicas, checkpoint_count(config), state_bytes(config)), np.uint8)
        self._writer = ThreadPoolExecutor(1, "jaxkv-host-tier")
        self._writes: collections.deque[Future[None]] = collections.deque()

    @property
    def nbytes(self) -> int:
        return self._blocks.nbytes + self._states.nbytes

    def read_blocks(self, replica: int, spec: PagedLayer, ids: np.ndarray) -> list[np.ndarray]:
        """What `export_blocks` gave for them, without a None. -1 gives zeros."""
        self._await_writes()
        return _read(self._blocks[replica], ids, block_parts(self.config, spec).values())

    def write_blocks(self, replica: int, ids: np.ndarray, parts: Sequence[np.ndarray]) -> None:
        self._start_write(self._blocks[replica], ids, parts)

    def read_states(self, replica: int, ids: np.ndarray) -> list[np.ndarray]:
        """`uint8[n, layers, bytes]` for each array of a `StatePool`. -1 gives zeros."""
        self._await_writes()
        return _read(self._states[replica], ids, state_parts(self.config).values())

    def write_states(self, replica: int, ids: np.ndarray, parts: Sequence[np.ndarray]) -> None:
        self._start_write(self._states[replica], ids, parts)

    def _start_write(self, rows: np.ndarray, ids: np.ndarray, parts: Sequence[np.ndarray]) -> None:
        """The caller must not change `ids` or `parts` afterwards."""
        self._await_writes(but=_MOST_WRITES - 1)
        self._writes.append(self._writer.submit(_write, rows, ids, parts))

    def _await_writes(self, but: int = 0) -> None:
        while len(self._writes) > but:
            self._writes[0].result()
            self._writes.popleft()


def _read(rows: np.ndarray, ids: np.ndarray, parts: Iterable[Part]) -> list[np.ndarray]:
    arrays, start = [], 0
    for dtype, shape in parts:
        end = start + math.prod(shape) * dtype.itemsize
        taken = rows[ids, start:end]
        taken[ids < 0] = 0
        arrays.append(taken.view(dtype).reshape(len(ids), *shape))
        start = end
    return arrays


def _write(rows: np.ndarray, ids: np.ndarray, parts: Sequence[np.ndarray]) -> None:
    """Lays the `parts[n, ...]` of each id side by side in its row. It skips -1."""
    for nth in np.flatnonzero(ids >= 0):
        values = [np.ravel(part[nth]).view(np.uint8) for part in parts]
        np.concatenate(values, out=rows[ids[nth], : sum(map(len, values))])
