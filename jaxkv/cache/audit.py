"""An audit on the host: every block is accounted for, and all the records of it agree."""

import jax
import numpy as np

from jaxkv.blocks.books import Books
from jaxkv.blocks.queues import BLANK, TIERS
from jaxkv.cache.state import Cache, host_books
from jaxkv.config import INDEX_WAYS, first_visible, groups_of
from jaxkv.masked import NONE
from jaxkv.status import CacheError


def check(cache: Cache) -> None:
    """Raises `CacheError` unless counts, tables, index and queues agree, block by block.

    It runs on the host and reads all the bookkeeping, so it is for tests and debugging.
    """
    books = host_books(cache, "check")
    _check_tables(books)
    _check_references(books)
    _check_index(books)
    _check_queues(books)


def _require(holds: np.ndarray | jax.Array, subject: str, fault: str) -> None:
    """Names the first `subject`, along the first axis, for which a rule does not hold."""
    if not holds.all():
        raise CacheError(f"the cache is corrupt: {subject} {np.argwhere(~holds)[0][0]} {fault}")


def _check_tables(books: Books) -> None:
    config, seqs = books.config, books.seqs
    end, live = seqs.length + seqs.pending, seqs.length != NONE
    possible = (seqs.length >= NONE) & (seqs.pending >= 0) & (end <= config.max_seq_len)
    _require(possible & (live | (seqs.pending == 0)), "slot", "has an impossible length")
    windows = np.array(groups_of(config).windows)
    needed = first_visible(seqs.length[:, None], windows[None]) // config.block_size
    kept = ~live[:, None] | ((seqs.first >= 0) & (seqs.first <= needed))
    _require(kept, "slot", "has trimmed a block that its window needs")
    number = np.arange(seqs.tables.shape[2])
    held = (number >= seqs.first[..., None]) & (number * config.block_size < end[:, None, None])
    is_block = (seqs.tables >= 0) & (seqs.tables < config.num_blocks)
    agrees = np.where(held, is_block, seqs.tables == NONE)
    _require(agrees, "slot", "has a block table that does not match its length")


def _check_references(books: Books) -> None:
    pool, seqs, size = books.pool, books.seqs, books.config.block_size
    slot, group, number = np.nonzero(seqs.tables != NONE)
    blocks = seqs.tables[slot, group, number]
    holders = np.bincount(blocks, minlength=len(pool.refcount))
    _require(pool.refcount == holders, "block", "has a count unlike the tables that hold it")

    is_full, agrees = (number + 1) * size <= seqs.length[slot], np.ones(len(holders), bool)
    private = (holders == 1) & (pool.index.entry == NONE)
    agrees[blocks[~is_full]] = private[blocks[~is_full]]
    _require(agrees, "block", "is still being written, but is shared or findable")
    agrees[blocks[is_full & (pool.group[blocks] != group)]] = False
    _require(agrees, "block", "is held by a layer group that did not write it")


def _check_index(books: Books) -> None:
    index = books.pool.index
    entries, block = index.buckets.ravel(), np.arange(len(index.entry))
    listed = np.flatnonzero(entries != NONE)
    _require((index.buckets >= NONE) & (index.buckets < len(block)), "bucket", "lists no block")
    agrees = np.ones(len(entries), bool)
    agrees[listed] = index.entry[entries[listed]] == listed
    _require(agrees.reshape(-1, INDEX_WAYS), "bucket", "lists a block that is not findable there")
    unlisted = index.entry == NONE
    is_listed = entries.take(index.entry, mode="clip") == block
    _require(unlisted | is_listed, "block", "is missing from the index")
    in_bucket = index.entry // INDEX_WAYS == index.bucket_of(index.digest)
    _require(unlisted | in_bucket, "block", "is listed under another digest than its own")


def _check_queues(books: Books) -> None:
    pool, queues = books.pool, books.pool.queues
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
    _require((live == queues.live) & (live == distinct), "queue", "has miscounted its blocks")
    _require(place == queues.place, "block", "is not at its place in the queue")
    _require((place == NONE) == (pool.refcount > 0), "block", "must be either held or queued")
    rightly_blank = (place // queues.capacity == BLANK) == (pool.index.entry == NONE)
    _require((place == NONE) | rightly_blank, "block", "is in the wrong queue for what it holds")
