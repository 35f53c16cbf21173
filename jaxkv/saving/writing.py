"""From a cache to a file."""

import contextlib
import errno
import functools
import os
import tempfile
from collections.abc import Iterator
from typing import IO, Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxkv.attention import Pages, export_blocks
from jaxkv.blocks import queues
from jaxkv.blocks.books import Books, exact_total
from jaxkv.cache.audit import check
from jaxkv.cache.state import Cache, host_books
from jaxkv.masked import NONE
from jaxkv.saving import container, schema
from jaxkv.saving.schema import Contents, Path


def save(path: Path, cache: Cache, *, fingerprint: str = "") -> None:
    """Writes the cached prefixes and the running sequences to one safetensors file.

    The file holds prompts and the hash key, so only its owner may read it. It replaces an earlier
    one in a single step, once it is complete. A sequence with an open step is saved as it was
    before that step.

    Args:
      path: The file. Its folder must exist.
      cache: The cache, which stays usable.
      fingerprint: Names the weights that made K and V. `restore` must be given the same.

    Raises:
      OSError: The file cannot be written. An earlier one is left as it was.
    """
    books, fingerprint = host_books(cache, "save"), schema.checked_fingerprint(fingerprint)
    # A file that cannot be restored must not replace one that can.
    check(cache.replace(books=books))
    config = cache.config
    contents, blocks, filled = _contents(books)
    layout = schema.contents_layout(
        config, len(blocks), len(contents.seq_slot), len(contents.seq_blocks)
    )
    tensors: dict[str, Any] = {
        name: (tensor, [getattr(contents, name).astype(tensor.dtype, copy=False)])
        for name, tensor in layout.items()
    }
    for group in range(books.groups):
        its = contents.block_group == group
        for part, (name, tensor) in enumerate(
            schema.pages_layout(config, group, int(its.sum())).items()
        ):
            tensors[name] = tensor, _runs(cache.pages, group, part, blocks[its], filled[its])
    metadata = {"fingerprint": fingerprint, "config": schema.config_text(config)}
    with _replacing(path) as file:
        container.write(file, metadata, tensors)


def _contents(books: Books) -> tuple[Contents, np.ndarray, np.ndarray]:
    """From books on the host: the contents, and each saved block's id and count of tokens."""
    pool: Any = books.pool
    seqs: Any = books.seqs
    size, slots = books.config.block_size, np.flatnonzero(seqs.length != NONE)
    row, group, number = np.nonzero(
        schema.table_mask(books.config, seqs.first[slots], seqs.length[slots])
    )
    held, mention, entries = np.unique(
        seqs.tables[slots[row], group, number], return_index=True, return_inverse=True
    )
    spare, cached = (_in_line(pool.queues, tier) for tier in (queues.SPARE, queues.CACHED))
    idle = np.concatenate([spare, cached])
    blocks = np.concatenate([idle, held])
    held_tokens = np.minimum(seqs.length[slots[row]] - number * size, size)[mention]
    filled = np.concatenate([np.full(len(idle), size), held_tokens])
    states = [
        np.full(len(spare), schema.SPARE),
        np.full(len(cached), schema.CACHED),
        np.where(pool.index.entry[held] != NONE, schema.HELD, schema.PRIVATE),
    ]
    # What a part-filled block has not yet overwritten is left from its last owner.
    contents = Contents(
        key=np.asarray(books.key),
        clock=np.reshape(pool.clock, 1),
        totals=np.array([exact_total(books.totals, name) for name in schema.TOTALS]),
        block_state=np.concatenate(states),
        block_group=np.concatenate([pool.group[idle], group[mention]]),
        block_tokens=np.where(np.arange(size) < filled[:, None], pool.tokens[blocks], 0),
        block_digest=np.where(filled[:, None] == size, pool.index.digest[blocks], 0),
        block_last_used=pool.last_used[blocks],
        seq_slot=slots,
        seq_length=seqs.length[slots],
        seq_first=seqs.first[slots],
        seq_seed=seqs.seed[slots],
        seq_digest=seqs.digest[slots],
        seq_publishes=seqs.publishes[slots],
        seq_resume=seqs.resume[slots],
        seq_blocks=len(idle) + entries,
    )
    return contents, blocks.astype(np.int32), filled


def _in_line(line: Any, tier: int) -> np.ndarray:
    """One tier's blocks, from the next to be evicted on."""
    ring = (line.head[tier] + np.arange(line.span[tier])) % line.capacity
    blocks = line.rings[tier * line.capacity + ring]
    return blocks[blocks >= 0]


def _runs(
    pages: Pages, group: int, part: int, blocks: np.ndarray, filled: np.ndarray
) -> Iterator[np.ndarray]:
    """The values (`part` 0) or scales (1) of blocks, with zeros past their `filled` tokens."""
    most, group = schema.run_length(pages.config), schema.first_alike(pages.config, group)
    for start in range(0, len(blocks), most):
        run, tokens = blocks[start : start + most], filled[start : start + most]
        rows = np.asarray(_exporter(pages.mesh)(pages, np.resize(run, most), group, part))
        rows = rows[: len(run)]
        if len(part_filled := np.flatnonzero(tokens < pages.config.block_size)):
            rows = rows.copy()
            for row in part_filled:
                rows[row, :, :, tokens[row] :] = 0
        yield rows


@functools.cache
def _exporter(mesh: Mesh | None) -> Any:
    def export(pages: Pages, blocks: jax.Array, group: int, part: int) -> jax.Array | None:
        return export_blocks(pages, group, blocks)[part]

    whole = None if mesh is None else NamedSharding(mesh, PartitionSpec())
    return jax.jit(export, static_argnums=(2, 3), out_shardings=whole)


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file for its owner alone, which takes the place of `path` once it is safely on disk."""
    target = os.path.realpath(os.path.expanduser(path))
    folder, name = os.path.split(target)
    draft = None
    try:
        if os.path.isdir(target) or os.fspath(path).endswith(os.sep):
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        if os.path.exists(target) and not os.path.isfile(target):
            raise OSError(errno.EINVAL, "Not a regular file")
        descriptor, draft = tempfile.mkstemp(".tmp", f"{name[:50]}.", folder)
        with open(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(descriptor)
        os.replace(draft, target)
    except BaseException as error:
        if draft is not None:
            with contextlib.suppress(OSError):
                os.unlink(draft)
        if isinstance(error, OSError):
            message = f"cannot save the cache to {os.fspath(path)}: {error.strerror or error}"
            raise OSError(error.errno, message) from error
        raise
    with contextlib.suppress(OSError):  # Not every system can flush a folder.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
