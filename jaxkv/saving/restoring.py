"""From a file to a cache."""

import contextlib
import os
import stat
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxkv._xla.masked import NONE
from jaxkv.attention import Pages, import_blocks
from jaxkv.blocks.loading import Loaded, load
from jaxkv.blocks.pool import Pool
from jaxkv.blocks.state import TOTALS, BlockState
from jaxkv.cache.audit import check
from jaxkv.cache.state import Cache, empty_cache
from jaxkv.config import CacheConfig, checkpoint_count, groups_of, state_bytes
from jaxkv.host.chunks import pad_rows, rows_per_chunk, storage_spec
from jaxkv.host.store import HostStore
from jaxkv.placement import Placement
from jaxkv.recurrent import StatePool
from jaxkv.saving import schema
from jaxkv.saving.configs import check_compatible, saved_config
from jaxkv.saving.container import Reader
from jaxkv.saving.schema import Path
from jaxkv.status import CacheError

_empty_state = jax.jit(BlockState.empty, static_argnums=(0, 1))
_import_in_place = jax.jit(import_blocks, static_argnums=1, donate_argnums=0)
_put_in_place = jax.jit(StatePool.put_rows, donate_argnums=0)


def restore(
    path: Path,
    config: CacheConfig | None = None,
    *,
    fingerprint: str = "",
    mesh: Mesh | None = None,
    head_axis: str | None = "model",
) -> Cache:
    """The cache that `save` wrote. Sequences keep their slots; physical block ids change.

    K, V, recurrent states and checkpoints come back bit for bit. So do the order of eviction, what
    is kept, the hash key and the totals of `stats`. With several processes, each calls this.

    The pool is allocated only once the header and the bookkeeping have matched their checksums.
    Those detect accidents, not forgery: trust the file as you would weights.

    Args:
      path: The file.
      config: The saved one by default. It may differ in `num_blocks`, `max_seqs`, `max_seq_len`
        and `num_checkpoints`. With too little room, idle blocks and checkpoints are left out in the
        order of eviction, and then the checkpoints that sequences hold. It is needed if a recurrent
        state contains a class other than dict, list and tuple.
      fingerprint: Must be the one that the file was saved with. Whatever it is, `generate`, `score`
        and the scheduler use only the prefixes that their model made. A file of format 1 or 2
        names no model, so there the first one that runs takes them all for its own.
      mesh, head_axis: As for `init`, whatever mesh or backend the saved cache was on.

    Raises:
      CacheError: The file is damaged or of a newer format, it has another fingerprint or an
        incompatible config, or its running sequences do not fit.
      OSError: The file cannot be read.
    """
    with _open_contents(path, config, fingerprint) as (reader, config, saved):
        _check_sequences_fit(saved, config)
        return _fill(empty_cache(config, Placement.of(mesh, head_axis), saved.key), saved, reader)


@contextlib.contextmanager
def _open_contents(
    path: Path, config: CacheConfig | None, fingerprint: str
) -> Iterator[tuple[Reader, CacheConfig, SimpleNamespace]]:
    """The file, the config to restore it onto, and its bookkeeping."""
    schema.checked_fingerprint(fingerprint)
    if not isinstance(config, CacheConfig | None):
        raise TypeError(f"config must be a CacheConfig or None, got {type(config).__name__}")
    with _open(path) as reader:
        file_config = saved_config(reader, config)
        check_compatible(file_config, config or file_config)
        if (theirs := reader.metadata.get("fingerprint")) != fingerprint:
            raise CacheError(
                f"it was saved with the fingerprint {theirs!r}, got {fingerprint!r}. K and V are "
                "only of use to the weights that made them"
            )
        yield reader, config or file_config, schema.saved_contents(reader, file_config)


def read_fingerprint(path: Path) -> str:
    with _open(path) as reader:
        return str(reader.metadata.get("fingerprint"))


@contextlib.contextmanager
def _open(path: Path) -> Iterator[Reader]:
    """Adds the file's name to any `CacheError` that reading it raises."""
    name = os.path.expanduser(path)
    try:
        if not stat.S_ISREG(os.stat(name).st_mode):
            raise CacheError("it is not a regular file")
        with open(name, "rb") as file:
            yield Reader(file)
    except CacheError as error:
        raise CacheError(f"cannot restore {os.fspath(path)}: {error}") from None


def _fill(cache: Cache, saved: SimpleNamespace, reader: Reader) -> Cache:
    state, blocks = _load_blocks(cache.config, cache.placement.platform, saved)
    _fill_sequences(state, saved, blocks)
    if cache.states is not None:
        state, ids = _load_checkpoints(state, saved)
        rows = np.where(ids == NONE, NONE, cache.config.max_seqs + ids)
    check(cache.replace(block_state=state))

    pages, states = cache.pages, cache.states
    if pages is not None:
        for group in range(len(groups_of(cache.config))):
            pages = _read_pages(pages, reader, group, blocks[saved.block_group == group])
    if states is not None:
        states = _read_states(states, reader, np.concatenate([saved.seq_slot, rows]))
    if cache.placement.mesh is None:
        state = jax.tree.map(jnp.array, state)
    else:
        state = jax.device_put(state, cache.placement.sharding(), may_alias=False)
    return cache.replace(block_state=state, pages=pages, states=states)


def restore_left_out(path: Path, cache: Cache, fingerprint: str, store: HostStore) -> BlockState:
    """Fills a host tier's store with what `restore` had no room for, and gives its bookkeeping."""
    with _open_contents(path, cache.config, fingerprint) as (reader, config, saved):
        rest = _left_out(
            saved, {"block": config.num_blocks, "checkpoint": checkpoint_count(config)}
        )
        state, blocks = _load_blocks(store.config, cache.placement.platform, rest)
        blocks = pad_rows(blocks, len(saved.block_state), NONE)

        def fill(write: Any, names: Iterable[str], targets: np.ndarray, row_bytes: int) -> None:
            size = rows_per_chunk(row_bytes, len(targets))
            for ids, *parts in _read_chunks(reader, names, targets, size):
                copies = [part.copy() for part in parts]  # The store's thread writes them later.
                for replica in range(store.replicas):
                    write(replica, ids, copies)

        for group in range(len(groups_of(config))) if cache.pages is not None else ():
            names = schema.pages_layout(config, group, 0)
            fill(store.write_blocks, names, blocks[saved.block_group == group], config.block_bytes)
        if state.checkpoints is not None:
            state, ids = _load_checkpoints(state, rest)
            ids = pad_rows(ids, len(saved.checkpoint_state), NONE)
            targets = np.concatenate([np.full_like(saved.seq_slot, NONE), ids])
            fill(store.write_states, schema.states_layout(config, 0), targets, state_bytes(config))
        return state


def _left_out(saved: SimpleNamespace, room: dict[str, int]) -> SimpleNamespace:
    """A file's contents, cut to the idle blocks and checkpoints that a pool has no `room` for."""
    counts = {"seq": 0}
    for kind, size in room.items():
        states = getattr(saved, f"{kind}_state", np.zeros(0))
        counts[kind] = min(max(len(states) - size, 0), int((states < schema.HELD).sum()))
    columns = {name: x[: counts.get(name.split("_")[0])] for name, x in vars(saved).items()}
    return SimpleNamespace(**columns)


def _check_sequences_fit(saved: SimpleNamespace, config: CacheConfig) -> None:
    for name, needed in (
        ("num_blocks", np.count_nonzero(saved.block_state >= schema.HELD)),
        ("max_seqs", saved.seq_slot.max(initial=NONE) + 1),
        ("max_seq_len", saved.seq_length.max(initial=0)),
    ):
        if getattr(config, name) < needed:
            raise CacheError(
                f"its running sequences do not fit: they need {name} of at least {needed}, got "
                f"{getattr(config, name)}. Raise it, or release them before saving"
            )


def _load_pool(
    pool: Pool, saved: SimpleNamespace, kind: str, references: np.ndarray
) -> tuple[Any, np.ndarray]:
    """An empty pool on the host, filled with as many of a file's last blocks as it has room for.

    `references` has a saved block's index for each sequence that holds it. Also returns each saved
    block's id, or NONE if it is left out.
    """
    states, digests, kept = (getattr(saved, f"{kind}_{x}") for x in ("state", "digest", "kept"))
    left_out = max(len(states) - pool.size, 0)
    holders = np.bincount(references, minlength=len(states)).astype(np.int32)
    fields: Any = digests, states != schema.PRIVATE, states == schema.SPARE, kept > 0, holders
    blocks = Loaded(*jax.tree.map(lambda field: pad_rows(field[left_out:], pool.size), fields))
    pool, ids = jax.tree.map(np.array, load(pool, blocks, np.int32(len(states) - left_out)))
    pool.reviewed[:] = saved.totals[schema.TOTALS.index("evictions")] % 2**32, pool.clock
    return pool, np.concatenate([np.full(left_out, NONE, np.int32), ids[: len(states) - left_out]])


def _load_blocks(
    config: CacheConfig, platform: str, saved: SimpleNamespace
) -> tuple[Any, np.ndarray]:
    """New bookkeeping on the host with the saved blocks in it, and each one's id or NONE."""
    state = jax.tree.map(np.array, _empty_state(config, platform, saved.key))
    pool, blocks = _load_pool(state.pool, saved, "block", saved.seq_blocks)
    kept = blocks != NONE
    state.tokens[blocks[kept]] = saved.block_tokens[kept]
    if state.gaps is not None:
        state.gaps[blocks[kept]] = saved.block_gaps[kept]
        state.has_gaps[()] = saved.block_gaps.any()
    state.group[blocks[kept]] = saved.block_group[kept]
    pool.last_used[blocks[kept]] = saved.block_last_used[kept]
    pool.clock[()] = pool.reviewed[1] = saved.clock[0]
    state.model.identity[:], state.model.adopter[:] = saved.model, saved.adopter
    state.model.awaits_adoption[()] = saved.awaits_adoption[0]
    state.model.of_inputs[:] = saved.model_of_inputs
    state.model.of_vectors[:] = saved.model_of_vectors
    return state.replace(pool=pool), blocks


def _fill_sequences(state: Any, saved: SimpleNamespace, blocks: np.ndarray) -> None:
    """Puts the running sequences and the totals into bookkeeping on the host."""
    for name in ("length", "first", "seed", "digest", "publishes", "resume", "compaction"):
        getattr(state.seqs, name)[saved.seq_slot] = getattr(saved, f"seq_{name}")
    held = schema.table_mask(state.config, saved.seq_first, saved.seq_length)
    row, group, logical_block = np.nonzero(held)
    state.seqs.tables[saved.seq_slot[row], group, logical_block] = blocks[saved.seq_blocks]
    totals = saved.totals.tolist() + saved.more_totals.tolist()
    for name, total in zip(schema.TOTALS, totals, strict=True):
        state.totals[TOTALS.index(name)] = total % 2**32, total >> 32


def _load_checkpoints(state: Any, saved: SimpleNamespace) -> tuple[Any, np.ndarray]:
    """Bookkeeping on the host with the saved checkpoints in it, and each one's id or NONE."""
    if state.checkpoints is None:
        return state, np.full(len(saved.checkpoint_state), NONE, np.int32)
    holds, is_held = state.checkpoints.holds, saved.seq_checkpoints != NONE
    references = saved.seq_checkpoints[is_held]
    pool, ids = _load_pool(state.checkpoints.pool, saved, "checkpoint", references)
    for own, name in ("role", "role"), ("cost", "cost"), ("uses", "uses"), ("priority", "credit"):
        column = getattr(saved, f"checkpoint_{name}")
        getattr(state.checkpoints, own)[ids[ids != NONE]] = column[ids != NONE]
    slots, (row, which) = saved.seq_slot, np.nonzero(is_held)
    holds.ids[slots[row], which], holds.boundaries[slots] = ids[references], saved.seq_boundaries
    return state.replace(checkpoints=state.checkpoints.replace(pool=pool)), ids


def _read_pages(pages: Pages, reader: Reader, group: int, blocks: np.ndarray) -> Pages:
    """The pages, with a group's K and V read into `blocks`."""
    config, spec = pages.config, storage_spec(pages.config, group)
    size = rows_per_chunk(config.block_bytes, config.num_blocks)
    names = schema.pages_layout(config, group, 0)
    for chunk in _read_chunks(reader, names, blocks, size):
        # The next chunk overwrites this one, so the device must have finished with it.
        pages = jax.block_until_ready(_import_in_place(pages, spec, *chunk))
    return pages


def _read_states(states: StatePool, reader: Reader, rows: np.ndarray) -> StatePool:
    """The pool, with the live states and the checkpoints read into `rows`."""
    size = rows_per_chunk(state_bytes(states.config), states.rows)
    for ids, *chunks in _read_chunks(reader, schema.states_layout(states.config, 0), rows, size):
        values = states.from_bytes(chunks)
        # The next chunk overwrites this one, so the device must have finished with it.
        states = jax.block_until_ready(_put_in_place(states, ids, ids != NONE, values))
    return states


def _read_chunks(
    reader: Reader, names: Iterable[str], targets: np.ndarray, size: int
) -> Iterator[list[Any]]:
    """`size` of the targets at a time, and the named tensors' rows for them.

    The next rows overwrite these. A row whose target is NONE is read all the same, for the tensor's
    checksum. Rows past the last target get NONE too.
    """
    for nth, chunks in enumerate(zip(*(reader.chunks(name, size) for name in names), strict=True)):
        some = pad_rows(targets[nth * size : (nth + 1) * size], size, NONE)
        if (some != NONE).any():
            yield [some, *chunks]
