"""From a cache to a file."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxkv._xla.masked import NONE
from jaxkv.attention import export_blocks
from jaxkv.blocks.checkpoints import Holds
from jaxkv.blocks.queues import HELD_AND_KEPT, KEPT
from jaxkv.blocks.state import DROPPED, BlockState, exact_total
from jaxkv.cache.audit import check
from jaxkv.cache.state import Cache, host_block_state
from jaxkv.config import CacheConfig, checkpoint_count, groups_of, recurrent_layers, state_bytes
from jaxkv.host.chunks import rows_per_chunk, storage_spec
from jaxkv.host.offloading import Offloader
from jaxkv.placement import Placement
from jaxkv.recurrent import StatePool
from jaxkv.saving import container, schema
from jaxkv.saving.configs import config_text
from jaxkv.saving.container import Piece
from jaxkv.saving.files import replacing
from jaxkv.saving.schema import Path

# The bookkeeping, by the tensors' names in the file. It also says where the rest is to be found:
# `block_source` and `checkpoint_source` count the caches, and the file gets no tensor for them,
# nor for `block_id`, `block_unwritten`, `checkpoint_row` and `seq_row`.
Tables = dict[str, np.ndarray]


def save(path: Path, cache: Cache, *, fingerprint: str = "") -> None:
    """Writes the cached prefixes and the running sequences to one safetensors file.

    A sequence with an open step is saved as it was before that step. Blank blocks are left out,
    and places that a layer never wrote are zeros. The file holds prompts and the hash key, so it
    gets mode 0600. It is not encrypted.

    It is written in a folder `<name>.<random>.tmp` beside `path`, flushed to disk and then renamed.
    So a kill leaves an earlier file whole, but may leave that folder behind. K, V and states pass
    through the host 4 MiB or two blocks or states at a time, whichever is more, and the bookkeeping
    all at once. With several processes, each calls this and writes the whole file.

    Args:
      path: The file. Its folder must exist.
      cache: The cache, which stays usable.
      fingerprint: Any text, which `restore` must be given too. With a loop of one's own, let it
        name the weights that made K and V.

    Raises:
      ValueError: An open step has already replaced a recurrent state. Commit it first.
      OSError: The file cannot be written. An earlier one is left as it was.
    """
    save_together(path, [lambda: cache], fingerprint)


def save_together(
    path: Path,
    caches: Sequence[Callable[[], Cache]],
    fingerprint: str,
    tiers: Offloader | None = None,
) -> None:
    """Writes one file with the prefixes of caches that share a config, a hash key and a model.

    Each cache is made twice, the same both times, and dropped before the next is made. If there
    are several, or `tiers` behind them, none may have a running sequence.
    """
    schema.checked_fingerprint(fingerprint)
    configs, parts = zip(*(_tabulate(make()) for make in caches), strict=True)
    on_host = [_tabulate_state(tiers.read_state(n)) for n in range(tiers.count)] if tiers else []
    config, tables = configs[0], _merge(parts, on_host) if len(parts) > 1 or on_host else parts[0]
    blocks, seqs, entries, checkpoints = (len(tables.get(name, ())) for name in schema.COUNTED)
    layout = schema.contents_layout(config, blocks, seqs, entries, checkpoints)
    for group in range(len(groups_of(config))):
        layout |= schema.pages_layout(config, group, int((tables["block_group"] == group).sum()))
    layout |= schema.states_layout(config, seqs + checkpoints)
    config = dataclasses.replace(config, num_blocks=max(config.num_blocks, blocks))
    if checkpoints > (config.num_checkpoints or 0):
        config = dataclasses.replace(config, num_checkpoints=checkpoints)

    def pieces() -> Iterator[Piece]:
        for name in layout.keys() & tables.keys():
            yield Piece(name, 0, tables[name].astype(layout[name].dtype, copy=False))
        for source, make in enumerate(caches):
            yield from _export(configs[0], tables, source, *_readers(make()))
        for nth in range(len(on_host)):
            yield from _export(config, tables, len(caches) + nth, *_host_readers(tiers, nth))

    metadata = {"fingerprint": fingerprint, "config": config_text(config)}
    with replacing(path) as file:
        container.write(file, metadata, layout, pieces())


def _tabulate(cache: Cache) -> tuple[CacheConfig, Tables]:
    state = host_block_state(cache, "save")
    # A file that cannot be restored must not replace one that can.
    check(cache.replace(block_state=state))
    return cache.config, _tabulate_state(state)


def _tabulate_state(state: BlockState) -> Tables:
    slots = np.flatnonzero(state.seqs.length != NONE)
    of_states = _tabulate_states(state, slots) if recurrent_layers(state.config) else {}
    return _tabulate_blocks(state, slots) | of_states


def _merge(pools: Sequence[Tables], tiers: Sequence[Tables]) -> Tables:
    """All the tables as one, in an order of eviction that takes from each of them in turn.

    What the tiers have goes before what the pools have.
    """
    parts = [*pools, *tiers]
    if any(len(part["seq_slot"]) for part in parts):
        raise ValueError("caches with running sequences cannot be saved together")
    # Each cache is restored from the whole file, so a sum would multiply at every save.
    counters = {
        n: np.max([part[n] for part in pools], axis=0) for n in ("clock", "totals", "more_totals")
    }
    merged = parts[0] | counters
    for kind in ("block", "checkpoint") if "checkpoint_state" in merged else ("block",):
        names = [name for name in merged if name.startswith(kind)]
        joined = {name: np.concatenate([part[name] for part in parts]) for name in names}
        counts = [len(part[f"{kind}_state"]) for part in parts]
        source = joined[f"{kind}_source"] = np.repeat(np.arange(len(parts)), counts)
        age = np.concatenate([np.arange(-count, 0) for count in counts])
        order = np.lexsort(
            (age, source < len(pools), joined[f"{kind}_kept"], joined[f"{kind}_state"])
        )
        # Of equal blocks the last stays, so that a prefix still outlasts all that follow it.
        _, last = np.unique(joined[f"{kind}_digest"][order[::-1]], axis=0, return_index=True)
        kept = order[::-1][np.sort(last)][::-1]
        merged |= {name: column[kept] for name, column in joined.items()}
    return merged


def _readers(cache: Cache) -> tuple[Any, Any]:
    """Functions that give the K and V of blocks, and the states in rows, as lists of arrays."""
    pages = _jit_for_every_process(export_blocks, cache.placement, 1)
    states = _jit_for_every_process(StatePool.take_rows, cache.placement)
    return functools.partial(pages, cache.pages), functools.partial(states, cache.states)


def _host_readers(tiers: Any, replica: int) -> tuple[Any, Any]:
    store = tiers.store
    return (
        functools.partial(store.read_blocks, replica),
        lambda rows: store.read_states(replica, rows - store.config.max_seqs),
    )


def _export(
    config: CacheConfig, tables: Tables, source: int, read_blocks: Any, read_states: Any
) -> Iterator[Piece]:
    for group in range(len(groups_of(config))) if groups_of(config).size else ():
        yield from _export_pages(config, read_blocks, group, source, tables)
    if recurrent_layers(config):
        yield from _export_states(config, read_states, source, tables)


def _export_pages(
    config: CacheConfig, read: Any, group: int, source: int, tables: Tables
) -> Iterator[Piece]:
    size = rows_per_chunk(config.block_bytes, config.num_blocks)
    in_group = np.flatnonzero(tables["block_group"] == group)
    for places in _split(np.flatnonzero(tables["block_source"][in_group] == source), size):
        blocks, unwritten = (tables[n][in_group[places]] for n in ("block_id", "block_unwritten"))
        parts = read(storage_spec(config, group), np.resize(blocks, size))
        row, token, layer = np.nonzero(np.unpackbits(unwritten, axis=2, count=parts[0].shape[1]))
        for name, part in zip(schema.pages_layout(config, group, 0), parts, strict=False):
            values = np.array(part)
            values[row, layer, :, token] = 0
            yield from map(Piece, itertools.repeat(name), places, values)


def _export_states(config: CacheConfig, read: Any, source: int, tables: Tables) -> Iterator[Piece]:
    size = rows_per_chunk(state_bytes(config), config.max_seqs + checkpoint_count(config))
    rows = np.concatenate([tables["seq_row"], tables["checkpoint_row"]]).astype(np.int32)
    sources = np.pad(tables["checkpoint_source"], (len(tables["seq_row"]), 0))
    for places in _split(np.flatnonzero(sources == source), size):
        leaves = jax.tree.leaves(read(np.resize(rows[places], size)))
        for name, leaf in zip(schema.states_layout(config, 0), leaves, strict=True):
            yield from map(Piece, itertools.repeat(name), places, np.asarray(leaf))


def _split(places: np.ndarray, size: int) -> Iterator[list[int]]:
    return (places[start : start + size].tolist() for start in range(0, len(places), size))


@functools.cache
def _jit_for_every_process(export: Any, placement: Placement, *static: int) -> Any:
    """`export`, jitted so that each process of a mesh gets the whole result."""
    return jax.jit(export, static_argnums=static, out_shardings=placement.sharding())


def _tabulate_blocks(state: Any, slots: np.ndarray) -> Tables:
    """The blocks, and the sequences in `slots`, from bookkeeping on the host."""
    config, pool, seqs, size = state.config, state.pool, state.seqs, state.config.block_size
    row, group, logical_block = np.nonzero(
        schema.table_mask(config, seqs.first[slots], seqs.length[slots])
    )
    held, first_entry, entries = np.unique(
        seqs.tables[slots[row], group, logical_block], return_index=True, return_inverse=True
    )
    blocks, block_state = _in_file_order(pool, pool.eviction_order(pool.size), held)
    idle = len(blocks) - len(held)
    held_tokens = np.minimum(seqs.length[slots[row]] - logical_block * size, size)[first_entry]
    # The end of a part-filled block, like a gap, is left from the block's last owner.
    is_token = np.arange(size) < np.concatenate([np.full(idle, size), held_tokens])[:, None]
    gaps = np.zeros((len(blocks), size, 0), np.uint8) if state.gaps is None else state.gaps[blocks]
    totals = np.array([exact_total(state.totals, name) for name in schema.TOTALS], "u8")
    return {
        "key": state.key,
        "model": state.model.identity,
        "adopter": state.model.adopter,
        "awaits_adoption": np.reshape(state.model.awaits_adoption, 1),
        "model_of_inputs": state.model.of_inputs,
        "model_of_vectors": state.model.of_vectors,
        "clock": np.reshape(pool.clock, 1),
        "totals": totals[:4],
        "more_totals": totals[4:],
        "block_state": block_state,
        "block_kept": _is_kept(pool, blocks),
        "block_group": np.concatenate([state.group[blocks[:idle]], group[first_entry]]),
        "block_tokens": np.where(is_token, state.tokens[blocks], 0),
        "block_gaps": np.where(is_token[..., None], gaps, 0),
        "block_digest": np.where(is_token[:, -1:], pool.index.digest[blocks], 0),
        "block_last_used": pool.last_used[blocks],
        "seq_slot": slots,
        "seq_length": seqs.length[slots],
        "seq_first": seqs.first[slots],
        "seq_seed": seqs.seed[slots],
        "seq_digest": seqs.digest[slots],
        "seq_publishes": seqs.publishes[slots],
        "seq_resume": seqs.resume[slots],
        "seq_compaction": seqs.compaction[slots],
        "seq_blocks": idle + entries,
        "block_source": np.zeros_like(blocks),
        "block_id": blocks,
        "block_unwritten": np.where(is_token[..., None], gaps, 0xFF),
    }


def _tabulate_states(state: Any, slots: np.ndarray) -> Tables:
    """The checkpoints, and the live states in `slots`."""
    _check_states_are_intact(state)
    ids = statuses = np.zeros(0, np.int32)
    columns: Any = dict.fromkeys(("kept", "role", "cost", "uses", "credit"), ids)
    columns["digest"] = np.zeros((0, 4))
    holds: Any = jax.device_get(Holds.nothing(len(slots)))
    if (own := state.checkpoints) is not None:
        pool, holds = own.pool, Holds(*(x[slots] for x in own.holds))
        order = own.eviction_order(pool.size)
        ids, statuses = _in_file_order(pool, order, np.flatnonzero(pool.refcount))
        columns = {name: getattr(own, name)[ids] for name in ("role", "cost", "uses")}
        credit = np.where(statuses == schema.CACHED, (own.priority[ids] - own.floor).clip(0), 0)
        columns |= {"kept": _is_kept(pool, ids), "credit": credit, "digest": pool.index.digest[ids]}
        place = np.empty(pool.size, np.int32)
        place[ids] = np.arange(len(ids))
        holds = holds._replace(ids=np.where(holds.ids == NONE, NONE, place[holds.ids]))
    return {
        "checkpoint_state": statuses,
        **{f"checkpoint_{name}": column for name, column in columns.items()},
        "checkpoint_source": np.zeros_like(ids),
        "checkpoint_row": np.asarray(state.checkpoint_rows(ids)),
        "seq_checkpoints": holds.ids,
        "seq_boundaries": holds.boundaries,
        # An open first step may have replaced a new sequence's zeros.
        "seq_row": np.where(_has_begun(state)[slots], slots, NONE),
    }


def _has_begun(state: BlockState) -> Any:
    """Whether each slot's sequence has committed a token, even one that it has dropped since."""
    return state.seqs.length + state.seqs.compaction[:, DROPPED] > 0


def _check_states_are_intact(state: BlockState) -> None:
    """Raises if an open step has overwritten a state, as the file needs the one before it."""
    seqs = state.seqs
    written = state.written[:, list(recurrent_layers(state.config))]
    is_replaced = (written == seqs.stamp[:, :1]).any(axis=1)
    if len(lost := np.flatnonzero(is_replaced & (seqs.pending > 0) & _has_begun(state))):
        raise ValueError(
            f"cannot save slot {lost[0]}: its open step has already replaced a recurrent state. "
            "Commit the step, or release the slot, and then save"
        )


def _is_kept(pool: Any, ids: np.ndarray) -> np.ndarray:
    place = pool.queues.place[ids]
    return (place == HELD_AND_KEPT) | (place // pool.queues.capacity == KEPT)


def _in_file_order(pool: Any, order: Any, held: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The cached blocks in their `order` of eviction and then `held`, and the state of each."""
    idle = np.asarray(order)[: int(pool.cached)]
    idle_states = np.where(np.arange(len(idle)) < pool.spare, schema.SPARE, schema.CACHED)
    held_states = np.where(pool.index.entry[held] != NONE, schema.HELD, schema.PRIVATE)
    return np.concatenate([idle, held]).astype(np.int32), np.concatenate([idle_states, held_states])
