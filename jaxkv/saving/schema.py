"""What a saved cache holds, in terms that outlast the cache's private arrays.

Shapes: n saved blocks, r running sequences, G layer groups, S tokens in a block.
"""

import dataclasses
import json
import os
import reprlib
from typing import Any, NamedTuple

import numpy as np

from jaxkv.config import (
    SCALE_DTYPE,
    CacheConfig,
    FullAttention,
    SlidingWindow,
    groups_of,
    is_quantized,
)
from jaxkv.lines import parse_json
from jaxkv.saving.container import Reader, Tensor, damaged

Path = str | os.PathLike[str]

# A block's state. Idle blocks come first in the file, in the order that they will be evicted.
SPARE, CACHED, HELD, PRIVATE = range(4)
TOTALS = ("prompt_tokens", "hit_tokens", "evictions", "refusals")
RUN_BYTES = 4 * 2**20  # Of K and V that are moved at once.


class Contents(NamedTuple):
    """The tensors besides K and V, by their names in the file."""

    key: np.ndarray
    clock: np.ndarray
    totals: np.ndarray
    block_state: np.ndarray
    block_group: np.ndarray
    block_tokens: np.ndarray
    block_digest: np.ndarray
    block_last_used: np.ndarray
    seq_slot: np.ndarray
    seq_length: np.ndarray
    seq_first: np.ndarray
    seq_seed: np.ndarray
    seq_digest: np.ndarray
    seq_publishes: np.ndarray
    seq_resume: np.ndarray
    seq_blocks: np.ndarray


def contents_layout(config: CacheConfig, n: int, r: int, entries: int) -> dict[str, Tensor]:
    """The type of each field of `Contents`, where the block tables have `entries` in all."""
    layout: dict[str, tuple[Any, ...]] = {
        "key": ("uint32", 4),
        "clock": ("uint32", 1),
        "totals": ("uint64", len(TOTALS)),
        "block_state": ("uint8", n),
        "block_group": ("int32", n),
        "block_tokens": ("int32", n, config.block_size),
        "block_digest": ("uint32", n, 4),
        "block_last_used": ("uint32", n),
        "seq_slot": ("int32", r),
        "seq_length": ("int32", r),
        "seq_first": ("int32", r, len(groups_of(config))),
        "seq_seed": ("uint32", r, 4),
        "seq_digest": ("uint32", r, 4),
        "seq_publishes": ("uint8", r),
        "seq_resume": ("int32", r, 3),
        "seq_blocks": ("int32", entries),
    }
    return {name: Tensor(np.dtype(dtype), tuple(shape)) for name, (dtype, *shape) in layout.items()}


def pages_layout(config: CacheConfig, group: int, n: int) -> dict[str, Tensor]:
    """The K and V of a group's `n` blocks, then their scales if they have any."""
    groups = groups_of(config)
    spec = groups.specs[group]
    heads = n, groups.size, 2, config.block_size, spec.num_kv_heads
    layout = {f"kv_{group}": Tensor(np.dtype(config.dtype), (*heads, spec.head_dim))}
    if is_quantized(config):
        layout[f"scales_{group}"] = Tensor(SCALE_DTYPE, heads)
    return layout


def run_length(config: CacheConfig) -> int:
    """The blocks that are moved at once. A scatter of a single one may copy the pool."""
    return max(min(RUN_BYTES // config.block_bytes, config.num_blocks), 2)


def first_alike(config: CacheConfig, group: int) -> int:
    """The first group whose blocks have the same shape, and so move by the same program."""
    shapes = [(spec.num_kv_heads, spec.head_dim) for spec in groups_of(config).specs]
    return shapes.index(shapes[group])


def checked_fingerprint(fingerprint: Any) -> str:
    if not isinstance(fingerprint, str):
        raise TypeError(f"fingerprint must be a str, got {reprlib.repr(fingerprint)}")
    return fingerprint


def config_text(config: CacheConfig) -> str:
    """The config as JSON, with each layer's group."""
    layers = [
        {"window": None, **dataclasses.asdict(spec), "group": group}
        for spec, group in zip(config.layers, groups_of(config).group_of, strict=True)
    ]
    sizes = ("num_blocks", "max_seqs", "max_seq_len", "block_size")
    fields = {name: getattr(config, name) for name in sizes}
    return json.dumps({**fields, "dtype": np.dtype(config.dtype).name, "layers": layers})


def saved_config(reader: Reader) -> CacheConfig:
    try:
        fields = parse_json(reader.metadata["config"], "config")
        layers = fields.pop("layers")
        specs = [
            FullAttention(layer["num_kv_heads"], layer["head_dim"])
            if layer["window"] is None
            else SlidingWindow(layer["num_kv_heads"], layer["head_dim"], layer["window"])
            for layer in layers
        ]
        config, groups = CacheConfig(specs, **fields), tuple(layer["group"] for layer in layers)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise damaged(f"its config is not valid ({type(error).__name__}: {error})") from None
    if groups != groups_of(config).group_of:
        raise damaged(f"its layers must be in groups {groups_of(config).group_of}, got {groups}")
    return config


def saved_contents(reader: Reader, config: CacheConfig) -> Contents:
    """The contents, if every tensor has its type and every index is in range."""
    counts = (
        reader.tensors[name].shape[0] if name in reader.tensors else 0
        for name in ("block_state", "seq_slot", "seq_blocks")
    )
    for name, tensor in contents_layout(config, *counts).items():
        reader.expect(name, tensor)
    saved = Contents(*map(reader.whole, Contents._fields))
    groups, ends = len(groups_of(config)), -(-saved.seq_length // config.block_size)
    idle = np.count_nonzero(saved.block_state < HELD)
    for name, low, high in (
        ("block_state", SPARE, PRIVATE),
        ("block_group", 0, groups - 1),
        ("seq_slot", 0, config.max_seqs - 1),
        ("seq_length", 0, config.max_seq_len),
        ("seq_first", 0, ends[:, None]),
        ("seq_blocks", idle, len(saved.block_state) - 1),
    ):
        if ((getattr(saved, name) < low) | (getattr(saved, name) > high)).any():
            raise damaged(f"{name} holds a value that is out of range")
    if (np.diff(np.minimum(saved.block_state, HELD).astype(int)) < 0).any():
        raise damaged("its blocks are not in the order of eviction")
    if len(saved.seq_blocks) != (ends[:, None] - saved.seq_first).sum():
        raise damaged("seq_blocks does not match the lengths of the sequences")
    for group, count in enumerate(np.bincount(saved.block_group, minlength=groups).tolist()):
        for name, tensor in pages_layout(config, group, count).items():
            reader.expect(name, tensor)
    return saved


def table_mask(config: CacheConfig, first: np.ndarray, length: np.ndarray) -> np.ndarray:
    """`bool[r, G, numbers]`: the entries of the block tables that `seq_blocks` lists, in order."""
    number = np.arange(-(-length.max(initial=0) // config.block_size))
    return (number >= first[..., None]) & (number * config.block_size < length[:, None, None])
