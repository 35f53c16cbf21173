"""Blocks and states pass between a device and the host in chunks of one shape."""

import jax
import numpy as np

from jaxkv.attention import block_shape
from jaxkv.config import SCALE_DTYPE, CacheConfig, groups_of, is_quantized
from jaxkv.layers import PagedLayer
from jaxkv.recurrent.pool import layers_by_spec

CHUNK_BYTES = 4 * 2**20

Part = tuple[np.dtype, tuple[int, ...]]  # One array of a chunk, without its first axis.


def block_parts(config: CacheConfig, spec: PagedLayer) -> dict[str, Part]:
    """What `export_blocks` gives for a block: its K and V, and then any scales."""
    layers, _, size, heads, _ = shape = block_shape(config, spec)
    scales = {"scales": (SCALE_DTYPE, (layers, 2, size, heads))} if is_quantized(config) else {}
    return {"kv": (np.dtype(config.dtype), shape), **scales}


def state_parts(config: CacheConfig) -> dict[str, Part]:
    """A row's bytes in each array of a `StatePool`, named by its first layer and its leaf."""
    return {
        f"{layers[0]}_{nth}": (np.dtype(np.uint8), (len(layers), leaf.size * leaf.dtype.itemsize))
        for spec, layers in layers_by_spec(config).items()
        for nth, leaf in enumerate(jax.tree.leaves(spec.state))
    }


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
