"""From a cache to a file."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jaxkv._xla.masked import NONE
from jaxkv.attention import Pages, export_blocks
from jaxkv.blocks.checkpoints import Holds
from jaxkv.blocks.state import BlockState, exact_total
from jaxkv.cache.audit import check
from jaxkv.cache.state import Cache, host_block_state
from jaxkv.config import recurrent_layers, state_bytes
from jaxkv.layers import PagedLayer
from jaxkv.placement import Placement
from jaxkv.recurrent import StatePool
from jaxkv.saving import container, schema
from jaxkv.saving.configs import config_text
from jaxkv.saving.container import Tensor
from jaxkv.saving.files import replacing
from jaxkv.saving.schema import CheckpointContents, Contents, Path

Tensors = dict[str, tuple[Tensor, Iterable[np.ndarray]]]  # Each with its chunks of rows.


def save(path: Path, cache: Cache, *, fingerprint: str = "") -> None:
    """Writes the cached prefixes and the running sequences to one safetensors file.

    The file holds prompts and the hash key, so only its owner may read it. It replaces an earlier
    one in a single step, once it is complete. A sequence with an open step is saved as it was
    before that step.

    Args:
      path: The file. Its folder must exist.
      cache: The cache, which stays usable.
      fingerprint: Any text, which `restore` must be given too. With a loop of one's own, let it
        name the weights that made K and V.

    Raises:
      ValueError: An open step has already replaced a recurrent state. Commit it first.
      OSError: The file cannot be written. An earlier one is left as it was.
    """
    state, fingerprint = host_block_state(cache, "save"), schema.checked_fingerprint(fingerprint)
    # A file that cannot be restored must not replace one that can.
    check(cache.replace(block_state=state))
    slots = np.flatnonzero(state.seqs.length != NONE)
    tensors = _block_tensors(state, cache.pages, slots)
    if cache.states is not None:
        tensors |= _state_tensors(state, cache.states, slots)
    metadata = {"fingerprint": fingerprint, "config": config_text(cache.config)}
    with replacing(path) as file:
        container.write(file, metadata, tensors)


def _block_tensors(state: Any, pages: Pages | None, slots: np.ndarray) -> Tensors:
    """The tensors of the blocks and of the sequences in `slots`, from bookkeeping on the host."""
    config, pool, seqs, size = state.config, state.pool, state.seqs, state.config.block_size
    row, group, logical_block = np.nonzero(
        schema.table_mask(config, seqs.first[slots], seqs.length[slots])
    )
    held, first_entry, entries = np.unique(
        seqs.tables[slots[row], group, logical_block], return_index=True, return_inverse=True
    )
    blocks, block_state = _in_file_order(pool, held)
    idle = len(blocks) - len(held)
    held_tokens = np.minimum(seqs.length[slots[row]] - logical_block * size, size)[first_entry]
    # The end of a part-filled block, like a gap, is left from the block's last owner.
    is_token = np.arange(size) < np.concatenate([np.full(idle, size), held_tokens])[:, None]
    gaps = np.zeros((len(blocks), size, 0), np.uint8) if state.gaps is None else state.gaps[blocks]
    contents = Contents(
        key=state.key,
        model=state.model.identity,
        adopter=state.model.adopter,
        awaits_adoption=np.reshape(state.model.awaits_adoption, 1),
        clock=np.reshape(pool.clock, 1),
        totals=np.array([exact_total(state.totals, name) for name in schema.TOTALS]),
        block_state=block_state,
        block_group=np.concatenate([state.group[blocks[:idle]], group[first_entry]]),
        block_tokens=np.where(is_token, state.tokens[blocks], 0),
        block_gaps=np.where(is_token[..., None], gaps, 0),
        block_digest=np.where(is_token[:, -1:], pool.index.digest[blocks], 0),
        block_last_used=pool.last_used[blocks],
        seq_slot=slots,
        seq_length=seqs.length[slots],
        seq_first=seqs.first[slots],
        seq_seed=seqs.seed[slots],
        seq_digest=seqs.digest[slots],
        seq_publishes=seqs.publishes[slots],
        seq_resume=seqs.resume[slots],
        seq_blocks=idle + entries,
    )
    tensors = _whole(
        contents, schema.contents_layout(config, len(blocks), len(slots), len(entries))
    )
    unwritten = np.where(is_token[..., None], gaps, 0xFF)
    for nth_group in range(state.groups):
        in_group = contents.block_group == nth_group
        layout = schema.pages_layout(config, nth_group, int(in_group.sum()))
        for part, (name, tensor) in enumerate(layout.items()):
            chunks = _page_chunks(pages, nth_group, part, blocks[in_group], unwritten[in_group])
            tensors[name] = tensor, chunks
    return tensors


def _state_tensors(state: Any, states: StatePool, slots: np.ndarray) -> Tensors:
    """The tensors of the checkpoints, and of the live states in `slots`."""
    _check_states_are_intact(state)
    ids = statuses = roles = np.zeros(0, np.int32)
    digests = np.zeros((0, 4))
    holds: Any = jax.device_get(Holds.nothing(len(slots)))
    if state.checkpoints is not None:
        pool, holds = state.checkpoints.pool, Holds(*(x[slots] for x in state.checkpoints.holds))
        ids, statuses = _in_file_order(pool, np.flatnonzero(pool.refcount))
        roles, digests = state.checkpoints.role[ids], pool.index.digest[ids]
        place = np.empty(pool.size, np.int32)
        place[ids] = np.arange(len(ids))
        holds = holds._replace(ids=np.where(holds.ids == NONE, NONE, place[holds.ids]))
    contents = CheckpointContents(statuses, roles, digests, *holds)
    tensors = _whole(contents, schema.checkpoints_layout(len(ids), len(slots)))
    # An open first step may have replaced a new sequence's zeros.
    live = np.where(state.seqs.length[slots] > 0, slots, NONE)
    rows = np.concatenate([live, state.checkpoint_rows(ids)]).astype(np.int32)
    for nth, (name, tensor) in enumerate(schema.states_layout(state.config, len(rows)).items()):
        tensors[name] = tensor, _state_chunks(states, nth, rows)
    return tensors


def _check_states_are_intact(state: BlockState) -> None:
    """Raises if an open step has overwritten a state, as the file needs the one before it."""
    seqs = state.seqs
    written = state.written[:, list(recurrent_layers(state.config))]
    is_replaced = (written == seqs.stamp[:, :1]).any(axis=1)
    if len(lost := np.flatnonzero(is_replaced & (seqs.pending > 0) & (seqs.length > 0))):
        raise ValueError(
            f"cannot save slot {lost[0]}: its open step has already replaced a recurrent state. "
            "Commit the step, or release the slot, and then save"
        )


def _in_file_order(pool: Any, held: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A pool's cached blocks in the order of eviction and then `held`, and the state of each."""
    idle = np.asarray(pool.eviction_order(pool.size))[: int(pool.cached)]
    idle_states = np.where(np.arange(len(idle)) < pool.spare, schema.SPARE, schema.CACHED)
    held_states = np.where(pool.index.entry[held] != NONE, schema.HELD, schema.PRIVATE)
    return np.concatenate([idle, held]).astype(np.int32), np.concatenate([idle_states, held_states])


def _whole(contents: Any, layout: dict[str, Tensor]) -> Tensors:
    """The fields of `contents` as tensors that are each written in one chunk."""
    return {
        name: (tensor, [getattr(contents, name).astype(tensor.dtype, copy=False)])
        for name, tensor in layout.items()
    }


def _page_chunks(
    pages: Any, group: int, part: int, blocks: np.ndarray, unwritten: np.ndarray
) -> Iterator[np.ndarray]:
    """The values (`part` 0) or scales (1) of blocks, with zeros at the bits of `unwritten`."""
    config, export = pages.config, _to_every_device(_export_part, pages.placement)
    chunk_rows = schema.rows_per_chunk(config.block_bytes, config.num_blocks)
    spec = schema.storage_spec(config, group)
    for start in range(0, len(blocks), chunk_rows):
        chunk, marks = blocks[start : start + chunk_rows], unwritten[start : start + chunk_rows]
        rows = np.asarray(export(pages, np.resize(chunk, chunk_rows), (spec, part)))[: len(chunk)]
        row, token, layer = np.nonzero(np.unpackbits(marks, axis=2, count=rows.shape[1]))
        if len(row):
            rows = rows.copy()
            rows[row, layer, :, token] = 0
        yield rows


def _state_chunks(states: StatePool, nth: int, rows: np.ndarray) -> Iterator[np.ndarray]:
    """`rows` of the pool's `nth` array, with zeros for a row of NONE."""
    chunk_rows = schema.rows_per_chunk(state_bytes(states.config), states.rows)
    export = _to_every_device(_export_leaf, states.placement)
    for start in range(0, len(rows), chunk_rows):
        chunk = rows[start : start + chunk_rows]
        yield np.asarray(export(states, np.resize(chunk, chunk_rows), nth))[: len(chunk)]


def _export_part(pages: Pages, blocks: jax.Array, which: tuple[PagedLayer, int]) -> Any:
    spec, part = which
    return export_blocks(pages, spec, blocks)[part]


def _export_leaf(states: StatePool, rows: jax.Array, nth: int) -> jax.Array:
    return jax.tree.leaves(states.take_rows(rows))[nth]


@functools.cache
def _to_every_device(export: Any, placement: Placement) -> Any:
    """`export`, jitted so that each process of a mesh gets the whole result."""
    return jax.jit(export, static_argnums=2, out_shardings=placement.sharding())
