"""An audit on the host: every block is accounted for, and all the records of it agree."""

import jax
import numpy as np

from jaxkv._xla.masked import NONE
from jaxkv.blocks.checkpoints import Checkpoints
from jaxkv.blocks.pool import Pool
from jaxkv.blocks.queues import BLANK, HELD_AND_KEPT, TIERS
from jaxkv.blocks.state import BlockState
from jaxkv.cache.state import Cache, host_block_state
from jaxkv.config import INDEX_WAYS, groups_of
from jaxkv.status import CacheError


def check(cache: Cache) -> None:
    """Raises `CacheError` unless counts, tables, index and queues agree, checkpoints included.

    It runs on the host and reads all the bookkeeping, so it is for tests and debugging.
    """
    state = host_block_state(cache, "check")
    _check_tables(state)
    _check_references(state)
    _check_index(state.pool, "block")
    _check_queues(state.pool, "block")
    if state.checkpoints is not None:
        _check_holds(state, state.checkpoints)
        _check_index(state.checkpoints.pool, "checkpoint")
        _check_queues(state.checkpoints.pool, "checkpoint")


def _require(holds: np.ndarray | jax.Array, subject: str, fault: str) -> None:
    """Names the first `subject`, along the first axis, for which a rule does not hold."""
    if not holds.all():
        raise CacheError(f"the cache is corrupt: {subject} {np.argwhere(~holds)[0][0]} {fault}")


def _check_tables(state: BlockState) -> None:
    config, seqs = state.config, state.seqs
    end, live = seqs.length + seqs.pending, seqs.length != NONE
    possible = (seqs.length >= NONE) & (seqs.pending >= 0) & (end <= config.max_seq_len)
    _require(possible & (live | (seqs.pending == 0)), "slot", "has an impossible length")
    first_visible = [spec.first_visible(seqs.length.clip(0)) for spec in groups_of(config).specs]
    needed = np.stack(first_visible, axis=1) // config.block_size
    kept = ~live[:, None] | ((seqs.first >= 0) & (seqs.first <= needed))
    _require(kept, "slot", "has trimmed a block that a layer still sees")
    logical_block = np.arange(seqs.tables.shape[2])
    held = (logical_block >= seqs.first[..., None]) & (
        logical_block * config.block_size < end[:, None, None]
    )
    is_block = (seqs.tables >= 0) & (seqs.tables < config.num_blocks)
    agrees = np.where(held, is_block, seqs.tables == NONE)
    _require(agrees, "slot", "has a block table that does not match its length")


def _check_references(state: BlockState) -> None:
    pool, seqs, size = state.pool, state.seqs, state.config.block_size
    slot, group, logical_block = np.nonzero(seqs.tables != NONE)
    blocks = seqs.tables[slot, group, logical_block]
    holders = np.bincount(blocks, minlength=len(pool.refcount))
    _require(pool.refcount == holders, "block", "has a count unlike the tables that hold it")

    is_full, agrees = (logical_block + 1) * size <= seqs.length[slot], np.ones(len(holders), bool)
    private = (holders == 1) & (pool.index.entry == NONE)
    agrees[blocks[~is_full]] = private[blocks[~is_full]]
    _require(agrees, "block", "is still being written, but is shared or findable")
    agrees[blocks[is_full & (state.group[blocks] != group)]] = False
    _require(agrees, "block", "is held by a layer group that did not write it")


def _check_holds(state: BlockState, checkpoints: Checkpoints) -> None:
    (ids, boundaries), pool = checkpoints.holds, checkpoints.pool
    _require((ids >= NONE) & (ids < pool.size), "slot", "holds a checkpoint that does not exist")
    is_passed = (boundaries > 0) & (
        boundaries <= state.seqs.length[:, None] // state.config.block_size
    )
    _require((ids == NONE) | is_passed, "slot", "holds a checkpoint of tokens that it lacks")
    holders = np.bincount(ids[ids != NONE], minlength=pool.size)
    _require(pool.refcount == holders, "checkpoint", "has a count unlike the slots that hold it")


def _check_index(pool: Pool, unit: str) -> None:
    index = pool.index
    entries, block = index.buckets.ravel(), np.arange(len(index.entry))
    listed = np.flatnonzero(entries != NONE)
    _require((index.buckets >= NONE) & (index.buckets < len(block)), "bucket", f"lists no {unit}")
    agrees = np.ones(len(entries), bool)
    agrees[listed] = index.entry[entries[listed]] == listed
    _require(agrees.reshape(-1, INDEX_WAYS), "bucket", f"lists a {unit} that is not findable there")
    unlisted = index.entry == NONE
    is_listed = entries.take(index.entry, mode="clip") == block
    _require(unlisted | is_listed, unit, "is missing from the index")
    in_bucket = index.entry // INDEX_WAYS == index.bucket_of(index.digest)
    _require(unlisted | in_bucket, unit, "is listed under another digest than its own")


def _check_queues(pool: Pool, unit: str) -> None:
    queues = pool.queues
    fits = (queues.head >= 0) & (queues.span >= 0) & (queues.span <= queues.capacity)
    _require(fits, "queue", "overflows its ring")
    place, live = np.full(len(pool.refcount), NONE), np.zeros(TIERS, int)
    for tier in range(TIERS):
        ring = (queues.head[tier] + np.arange(int(queues.span[tier]))) % queues.capacity
        places = tier * queues.capacity + ring
        places = places[(queues.rings[places] >= 0) & (queues.rings[places] < len(place))]
        place[queues.rings[places]] = places
        live[tier] = len(places)
    distinct = np.bincount(place[place != NONE] // queues.capacity, minlength=TIERS)
    _require((live == queues.live) & (live == distinct), "queue", f"has miscounted its {unit}s")
    is_marked = (place == NONE) & (queues.place == HELD_AND_KEPT)
    _require((place == queues.place) | is_marked, unit, "is not at its place in the queue")
    _require((place == NONE) == (pool.refcount > 0), unit, "must be either held or queued")
    rightly_blank = (place // queues.capacity == BLANK) == (pool.index.entry == NONE)
    _require((place == NONE) | rightly_blank, unit, "is in the wrong queue for what it holds")
