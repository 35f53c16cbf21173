"""Blocks and states pass between a device and the host in chunks of one shape."""

import numpy as np

from jaxkv.config import CacheConfig, groups_of
from jaxkv.layers import PagedLayer

CHUNK_BYTES = 4 * 2**20


def rows_per_chunk(row_bytes: int, rows: int) -> int:
    """The blocks or states that are moved at once. A scatter of a single one may copy the pool."""
    return max(min(CHUNK_BYTES // row_bytes, rows), 2)


def storage_spec(config: CacheConfig, group: int) -> PagedLayer:
    """The first spec with the same pages as a group's, so that such groups share one program."""
    specs = groups_of(config).specs
    stored = [(spec.page_shape, spec.splits_heads) for spec in specs]
    return specs[stored.index(stored[group])]


def pad_rows(rows: np.ndarray, size: int, fill: int = 0) -> np.ndarray:
    missing = np.full((size - len(rows), *rows.shape[1:]), fill, rows.dtype)
    return np.concatenate([rows, missing]) if len(missing) else rows
