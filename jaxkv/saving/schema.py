"""The tensors of a saved cache, in terms that outlast the cache's private arrays."""

import os
import reprlib
from types import SimpleNamespace
from typing import Any

import numpy as np

from jaxkv._xla.masked import NONE
from jaxkv.config import CacheConfig, gaps_shape, groups_of, recurrent_layers
from jaxkv.host.chunks import block_parts, state_parts
from jaxkv.layers.base import MAX_POSITION
from jaxkv.saving.container import Reader, Tensor, damaged

Path = str | os.PathLike[str]

# The state of a block or a checkpoint. Idle ones come first in the file, in the order of eviction.
# A HELD one is findable, and a PRIVATE one is held but unfindable.
SPARE, CACHED, HELD, PRIVATE = range(4)
# The file's order, which must stay as it is if the bookkeeping's own changes.
TOTALS = (
    *("prompt_tokens", "hit_tokens", "evictions", "refusals"),
    *("checkpoint_evictions", "stateless_tokens", "fetched_tokens"),
)
# The lengths of these are the sizes that `contents_layout` takes.
COUNTED = ("block_state", "seq_slot", "seq_blocks", "checkpoint_state")


def contents_layout(
    config: CacheConfig, blocks: int, seqs: int, entries: int, checkpoints: int
) -> dict[str, Tensor]:
    """The tensors of the bookkeeping. The block tables have `entries` in all."""
    of_blocks = _tensors(
        key=("uint32", 4),
        model=("uint32", 4),
        adopter=("uint32", 4),
        awaits_adoption=("uint8", 1),
        model_of_inputs=("uint32", 4),
        model_of_vectors=("uint32", 4),
        clock=("uint32", 1),
        totals=("uint64", 4),
        more_totals=("uint64", len(TOTALS) - 4),
        block_state=("uint8", blocks),
        block_kept=("uint8", blocks),
        block_group=("int32", blocks),
        block_tokens=("int32", blocks, config.block_size),
        block_gaps=("uint8", blocks, *gaps_shape(config)),
        block_digest=("uint32", blocks, 4),
        block_last_used=("uint32", blocks),
        seq_slot=("int32", seqs),
        seq_length=("int32", seqs),
        seq_first=("int32", seqs, len(groups_of(config))),
        seq_seed=("uint32", seqs, 4),
        seq_digest=("uint32", seqs, 4),
        seq_publishes=("uint8", seqs),
        seq_resume=("int32", seqs, 3),
        seq_compaction=("int32", seqs, 2),
        seq_blocks=("int32", entries),
    )
    of_checkpoints = _tensors(
        checkpoint_state=("uint8", checkpoints),
        checkpoint_kept=("uint8", checkpoints),
        checkpoint_role=("uint8", checkpoints),
        checkpoint_cost=("int32", checkpoints),
        checkpoint_uses=("int32", checkpoints),
        checkpoint_credit=("int32", checkpoints),
        checkpoint_digest=("uint32", checkpoints, 4),
        seq_checkpoints=("int32", seqs, 3),
        seq_boundaries=("int32", seqs, 3),
    )
    return of_blocks | of_checkpoints if recurrent_layers(config) else of_blocks


def pages_layout(config: CacheConfig, group: int, blocks: int) -> dict[str, Tensor]:
    """The K and V of a group's blocks, then their scales if they have any."""
    groups = groups_of(config)
    parts = block_parts(config, groups.specs[group]).items() if groups.size else ()
    return {f"{name}_{group}": Tensor(dtype, (blocks, *shape)) for name, (dtype, shape) in parts}


def states_layout(config: CacheConfig, rows: int) -> dict[str, Tensor]:
    """The bytes of the live states and then the checkpoints, in the order of the pool's arrays."""
    parts = state_parts(config).items()
    return {f"states_{name}": Tensor(dtype, (rows, *shape)) for name, (dtype, shape) in parts}


def checked_fingerprint(fingerprint: Any) -> str:
    if not isinstance(fingerprint, str):
        raise TypeError(f"fingerprint must be a str, got {reprlib.repr(fingerprint)}")
    return fingerprint


def saved_contents(reader: Reader, config: CacheConfig) -> SimpleNamespace:
    """The bookkeeping by name, if every tensor has its type and every index is in range."""
    rows = {name: tensor.shape[0] for name, tensor in reader.tensors.items()}
    blocks, seqs, entries, checkpoints = (rows.get(name, 0) for name in COUNTED)
    layout = contents_layout(config, blocks, seqs, entries, checkpoints)
    lacking = _stand_ins(reader, layout)
    stored = {name: tensor for name, tensor in layout.items() if name not in lacking}
    reader.expect(stored)
    saved = SimpleNamespace(**{name: reader.whole(name) for name in stored}, **lacking)
    groups, ends = len(groups_of(config)), -(-saved.seq_length // config.block_size)
    _check_ranges(
        saved,
        block_state=(SPARE, PRIVATE),
        block_group=(0, groups - 1),
        seq_slot=(0, config.max_seqs - 1),
        seq_length=(0, config.max_seq_len),
        seq_first=(0, ends[:, None]),
        seq_compaction=(0, np.column_stack([MAX_POSITION - saved.seq_length, saved.seq_length])),
        seq_blocks=(np.count_nonzero(saved.block_state < HELD), blocks - 1),
    )
    _check_order(saved.block_state, "blocks")
    if entries != (ends[:, None] - saved.seq_first).sum():
        raise damaged("seq_blocks does not match the lengths of the sequences")
    for group, count in enumerate(np.bincount(saved.block_group, minlength=groups).tolist()):
        reader.expect(pages_layout(config, group, count))
    if recurrent_layers(config):
        reader.expect(states_layout(config, seqs + checkpoints))
        _check_ranges(
            saved,
            checkpoint_state=(SPARE, PRIVATE),
            checkpoint_role=(0, 2),
            checkpoint_cost=(0, MAX_POSITION),
            seq_checkpoints=(NONE, checkpoints - 1),
        )
        _check_order(saved.checkpoint_state, "checkpoints")
    return saved


def table_mask(config: CacheConfig, first: np.ndarray, length: np.ndarray) -> np.ndarray:
    """`bool[seqs, G, logical blocks]`: the table entries that `seq_blocks` lists, in order."""
    logical_block = np.arange(-(-length.max(initial=0) // config.block_size))
    is_reached = logical_block * config.block_size < length[:, None, None]
    return (logical_block >= first[..., None]) & is_reached


def _stand_ins(reader: Reader, layout: dict[str, Tensor]) -> dict[str, np.ndarray]:
    """What stands in for the tensors that a file may lack."""
    fills = {n: 0 for n in ("model_of_inputs", "model_of_vectors") if n not in reader.tensors}
    if int(reader.metadata["version"]) < 3:  # It names no model and no gaps.
        fills |= {"model": 0, "adopter": 0, "awaits_adoption": 1, "block_gaps": 0}
    if int(reader.metadata["version"]) < 4:  # With no credit, its checkpoints go by their age.
        fills |= {"more_totals": 0, "block_kept": 0, "seq_compaction": 0, "checkpoint_kept": 0}
        fills |= {"checkpoint_cost": 0, "checkpoint_uses": 1, "checkpoint_credit": 0}
    return {
        name: np.full(x.shape, fills[name], x.dtype) for name, x in layout.items() if name in fills
    }


def _tensors(**types: tuple[Any, ...]) -> dict[str, Tensor]:
    return {name: Tensor(np.dtype(dtype), tuple(shape)) for name, (dtype, *shape) in types.items()}


def _check_ranges(saved: Any, **ranges: tuple[Any, Any]) -> None:
    for name, (low, high) in ranges.items():
        if ((getattr(saved, name) < low) | (getattr(saved, name) > high)).any():
            raise damaged(f"{name} holds a value that is out of range")


def _check_order(states: np.ndarray, what: str) -> None:
    if (np.diff(np.minimum(states, HELD).astype(int)) < 0).any():
        raise damaged(f"its {what} are not in the order of eviction")
