"""Letting go: of sequences, of what a window has passed, and of cached prefixes."""

import jax
import jax.numpy as jnp

from jaxkv.blocks import rows
from jaxkv.blocks.books import Books
from jaxkv.blocks.spans import Cells, Spans, give_up
from jaxkv.loops import iota
from jaxkv.masked import NONE, peek


@jax.jit
def release(books: Books, slots: jax.Array) -> Books:
    live, seqs = rows.is_live(books, slots) & rows.is_first_mention(books, slots), books.seqs
    held = books.blocks_for(peek(seqs.length + seqs.pending, slots))
    books = give_up(books, slots, Spans(peek(seqs.first, slots), held[:, None], live))
    return books.with_seqs(slots, live, length=NONE, pending=0)


@jax.jit
def trim(books: Books, slots: jax.Array) -> Books:
    live = rows.is_live(books, slots) & rows.is_first_mention(books, slots)
    return trim_live(books, slots, live)


def trim_live(books: Books, slots: jax.Array, mask: jax.Array, usual: int | None = None) -> Books:
    """Gives up the blocks that the windows of distinct, live sequences have passed.

    A window block is only of use to a request that resumes less than a window after it. So it
    stays in line with the other cached blocks if it lies before a likely point to resume: where
    this sequence's own hit ended, where its full layers' match ended, and where its prompt did.
    The rest are spare: still findable, but the first to be evicted.
    """
    if not books.has_windows:
        return books
    resume = peek(books.seqs.resume, slots)
    needed_from = books.first_needed(resume * books.config.block_size)  # [B, points, G]

    def is_spare(cells: Cells) -> jax.Array:
        row, group, number = cells.row[:, None], cells.group[:, None], cells.number[:, None]
        low = peek(needed_from, (row, iota(resume.shape[1])[None], group))
        return ~((low <= number) & (number < peek(resume, cells.row))).any(axis=1)

    first = peek(books.seqs.first, slots)
    needed = jnp.maximum(books.first_needed(peek(books.seqs.length, slots)), first)
    books = give_up(books, slots, Spans(first, needed, mask), is_spare, usual)
    return books.with_seqs(slots, mask, first=needed)


@jax.jit
def evict(books: Books, wanted: jax.Array) -> Books:
    wanted = jnp.clip(wanted, 0, books.pool.cached)
    return books.replace(pool=books.pool.blank(wanted)).tally(evictions=wanted)


@jax.jit
def invalidate(books: Books) -> Books:
    pool = books.pool.blank(books.pool.cached)
    seqs = books.seqs.replace(publishes=jnp.zeros_like(books.seqs.publishes))
    return books.replace(pool=pool.replace(index=pool.index.cleared()), seqs=seqs)
