"""From a file to a cache."""

import os
import stat
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxkv.attention import Pages, import_blocks
from jaxkv.blocks import queues
from jaxkv.blocks.books import TOTALS, Books
from jaxkv.cache.audit import check
from jaxkv.cache.state import Cache, init
from jaxkv.config import INDEX_WAYS, CacheConfig, groups_of
from jaxkv.masked import NONE
from jaxkv.saving import schema
from jaxkv.saving.container import Reader
from jaxkv.saving.schema import Contents, Path
from jaxkv.status import CacheError

_import_in_place = jax.jit(import_blocks, static_argnums=1, donate_argnums=0)


def restore(
    path: Path,
    config: CacheConfig | None = None,
    *,
    fingerprint: str = "",
    mesh: Mesh | None = None,
    head_axis: str | None = "model",
) -> Cache:
    """The cache that `save` wrote. Sequences keep their slots; physical block ids change.

    Args:
      path: The file.
      config: The saved one by default. It may differ in `num_blocks`, `max_seqs` and
        `max_seq_len`. A smaller pool keeps the blocks that would have been evicted last.
      fingerprint: Must be the one that the file was saved with.
      mesh, head_axis: As for `init`, whatever the saved cache was on.

    Raises:
      CacheError: The file is damaged, of a newer format, or made by other weights or layers, or
        its running sequences do not fit.
      OSError: The file cannot be read.
    """
    schema.checked_fingerprint(fingerprint)
    if not isinstance(config, CacheConfig | None):
        raise TypeError(f"config must be a CacheConfig or None, got {type(config).__name__}")
    name = os.path.expanduser(path)
    try:
        if not stat.S_ISREG(os.stat(name).st_mode):
            raise CacheError("it is not a regular file")
        with open(name, "rb") as file:
            return _restore(Reader(file), config, fingerprint, mesh, head_axis)
    except CacheError as error:
        raise CacheError(f"cannot restore {os.fspath(path)}: {error}") from None


def _restore(
    reader: Reader,
    config: CacheConfig | None,
    fingerprint: str,
    mesh: Mesh | None,
    head_axis: str | None,
) -> Cache:
    saved_config = schema.saved_config(reader)
    config = config or saved_config
    _check_compatible(saved_config, config)
    if (theirs := reader.metadata.get("fingerprint")) != fingerprint:
        raise CacheError(
            f"it was saved with the fingerprint {theirs!r}, got {fingerprint!r}. K and V are only "
            "of use to the weights that made them"
        )
    saved = schema.saved_contents(reader, saved_config)
    _check_sequences_fit(saved, config)

    cache = init(config, mesh=mesh, head_axis=head_axis)
    books = jax.tree.map(np.array, cache.books)
    blocks = _fill_pool(books.pool, saved)
    _fill_sequences(books, saved, blocks)
    check(cache.replace(books=books))
    pages = cache.pages
    for group in range(len(groups_of(config))):
        pages = _fill_pages(pages, reader, group, blocks[saved.block_group == group])
    if mesh is None:
        return Cache(jax.tree.map(jnp.array, books), pages)
    return Cache(jax.device_put(books, cache.books.key.sharding, may_alias=False), pages)


def _check_compatible(saved: CacheConfig, given: CacheConfig) -> None:
    for what, theirs, ours in (
        ("block_size", saved.block_size, given.block_size),
        ("dtype", saved.dtype, given.dtype),
        ("number of layers", len(saved.layers), len(given.layers)),
        *(
            (f"layer {index}", *specs)
            for index, specs in enumerate(zip(saved.layers, given.layers, strict=False))
        ),
    ):
        if theirs != ours:
            raise CacheError(
                f"the config is incompatible: {what} was saved as {theirs}, got {ours}"
            )


def _check_sequences_fit(saved: Contents, config: CacheConfig) -> None:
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


def _fill_pool(pool: Any, saved: Contents) -> np.ndarray:
    """Fills an empty pool on the host. Returns each saved block's id, or NONE if it is left out."""
    state, num_blocks = saved.block_state, len(pool.refcount)
    kept = np.arange(len(state)) >= len(state) - num_blocks
    listed = kept & (state != schema.PRIVATE)
    bucket = pool.index.bucket_of(saved.block_digest)
    way = _count_earlier(np.where(listed, bucket, NONE))
    listed &= way < INDEX_WAYS  # As in use, a full bucket costs a miss.
    kept &= listed | (state >= schema.HELD)
    count = np.count_nonzero(kept)
    blocks = np.where(kept, np.cumsum(kept) - 1, NONE).astype(np.int32)

    pool.tokens[:count] = saved.block_tokens[kept]
    pool.group[:count] = saved.block_group[kept]
    pool.last_used[:count] = saved.block_last_used[kept]
    pool.refcount[:] = np.bincount(blocks[saved.seq_blocks], minlength=num_blocks)
    pool.clock[()] = saved.clock[0]
    pool.index.digest[:count] = saved.block_digest[kept]
    pool.index.buckets[bucket[listed], way[listed]] = blocks[listed]
    pool.index.entry[blocks[listed]] = (bucket * INDEX_WAYS + way)[listed]

    line = pool.queues
    line.rings[:] = line.place[:] = NONE
    for tier, waiting in (
        (queues.BLANK, np.arange(count, num_blocks)),
        (queues.SPARE, blocks[kept & (state == schema.SPARE)]),
        (queues.CACHED, blocks[kept & (state == schema.CACHED)]),
    ):
        line.place[waiting] = tier * line.capacity + np.arange(len(waiting))
        line.rings[line.place[waiting]] = waiting
        line.span[tier] = line.live[tier] = len(waiting)
    return blocks


def _count_earlier(values: np.ndarray) -> np.ndarray:
    """For each value, how often it has occurred before."""
    order = np.argsort(values, kind="stable")
    counts = np.empty_like(order)
    counts[order] = np.arange(len(values)) - np.searchsorted(values[order], values[order])
    return counts


def _fill_sequences(books: Books, saved: Contents, blocks: np.ndarray) -> None:
    """Fills in the rest of empty books on the host."""
    host: Any = books
    for name in ("length", "first", "seed", "digest", "publishes", "resume"):
        getattr(host.seqs, name)[saved.seq_slot] = getattr(saved, f"seq_{name}")
    held = schema.table_mask(books.config, saved.seq_first, saved.seq_length)
    row, group, number = np.nonzero(held)
    host.seqs.tables[saved.seq_slot[row], group, number] = blocks[saved.seq_blocks]
    host.key[:] = saved.key
    for name, total in zip(schema.TOTALS, saved.totals.tolist(), strict=True):
        host.totals[TOTALS.index(name)] = total % 2**32, total >> 32


def _fill_pages(pages: Pages, reader: Reader, group: int, blocks: np.ndarray) -> Pages:
    """Reads a group's K and V into `blocks`. Those that are left out are only checked."""
    config, most = pages.config, schema.run_length(pages.config)
    runs = [reader.runs(name, most) for name in schema.pages_layout(config, group, len(blocks))]

    def padded(rows: np.ndarray, fill: int = 0) -> np.ndarray:
        missing = np.full((most - len(rows), *rows.shape[1:]), fill, rows.dtype)
        return np.concatenate([rows, missing]) if len(missing) else rows

    for nth, (kv, *scales) in enumerate(zip(*runs, strict=True)):
        targets = blocks[nth * most : (nth + 1) * most]
        if (targets != NONE).any():
            # Waiting only now lets the host read one run ahead, and no more.
            pages = _import_in_place(
                jax.block_until_ready(pages),
                schema.first_alike(config, group),
                padded(targets, NONE),
                padded(kv),
                padded(*scales) if scales else None,
            )
    return pages
