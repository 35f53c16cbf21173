"""Growing sequences: opening a step, and committing it."""

import functools

import jax
import jax.numpy as jnp
from flax import struct

from jaxkv.batch import Batch
from jaxkv.blocks import rows
from jaxkv.blocks.books import Books
from jaxkv.blocks.endings import trim_live
from jaxkv.blocks.prefixes import publish
from jaxkv.loops import chunk_size, count, iota, row_of, running_total
from jaxkv.masked import at, peek
from jaxkv.status import Status


class Opened(struct.PyTreeNode):
    """What the books know of a step."""

    batch: Batch
    status: jax.Array  # int32[B]
    asked: jax.Array  # int32[B] Tokens that belong to the row, accepted or not; 0 for padding.
    serial: jax.Array  # uint32[B] The slot's serial while this step is open.

    def counts_now(self, books: Books) -> jax.Array:
        """The accepted tokens of the rows that have been neither committed nor released since."""
        slots, counts = self.batch.seqs, self.batch.counts
        is_open = peek(books.seqs.serial, slots) == self.serial
        return jnp.where(is_open & (peek(books.seqs.pending, slots) == counts), counts, 0)


@jax.jit
def allocate(
    books: Books, slots: jax.Array, tokens: jax.Array, counts: jax.Array
) -> tuple[Books, Opened]:
    config, width, packed = books.config, tokens.shape[-1], tokens.ndim == 1
    if packed:
        ends = running_total(jnp.clip(counts, 0, width))
        offsets = jnp.minimum(ends - jnp.clip(counts, 0, width), width)
        token_rows, room = row_of(iota(width), ends), width - offsets
    else:
        offsets, room = iota(len(slots)) * width, jnp.int32(width)
        token_rows = iota(tokens.size) // width

    starts = jnp.maximum(peek(books.seqs.length, slots), 0)
    status = rows.judge(
        slots,
        *rows.can_change(books, slots),
        ((counts < 0) | (counts > room), Status.BAD_LENGTH),
        (counts > config.max_seq_len - starts, Status.TOO_LONG),
    )
    fresh = books.blocks_for(starts + counts) - books.blocks_for(starts)
    fresh = jnp.where(rows.accepted(slots, status), fresh, 0)
    fresh_ends = running_total(fresh)
    status = rows.serve_in_order(status, fresh > 0, fresh_ends > books.pool.idle // books.groups)
    ok = rows.accepted(slots, status)
    asked, counts = jnp.where(slots == -1, 0, jnp.clip(counts, 0, room)), jnp.where(ok, counts, 0)

    nth = iota(tokens.size) - peek(offsets, token_rows)
    mask = nth < peek(counts, token_rows)
    positions = jnp.where(mask, peek(starts, token_rows) + nth, 0)
    slots = jnp.where(ok, slots, 0)
    batch = Batch(slots, offsets, starts, counts, token_rows, positions, mask, width, packed)

    books = _append(books, batch, tokens.ravel(), jnp.where(ok, fresh, 0), fresh_ends - fresh)
    serial = at(books.seqs.serial, slots, counts > 0).add(jnp.uint32(1))
    books = books.replace(seqs=books.seqs.replace(serial=serial))
    books = books.with_seqs(slots, counts > 0, pending=counts)
    return rows.tally_refusals(books, status), Opened(batch, status, asked, peek(serial, slots))


@functools.partial(jax.jit, static_argnames="trim")
def commit(books: Books, step: Opened, trim: bool) -> Books:
    batch, size = step.batch, books.config.block_size
    counts = step.counts_now(books)
    ends, is_open = batch.starts + counts, counts > 0
    books = books.with_seqs(batch.seqs, is_open, length=ends, pending=0)
    most, usual = _block_bounds(batch, size)
    low = batch.starts // size
    books = publish(books, batch.seqs, low, ends // size - low, chunk_size(most, usual))
    return trim_live(books, batch.seqs, is_open, usual * books.groups) if trim else books


def _append(
    books: Books, batch: Batch, tokens: jax.Array, fresh: jax.Array, fresh_before: jax.Array
) -> Books:
    """Adds `fresh` numbers to each row's tables, and writes its tokens into their blocks."""
    size, groups = books.config.block_size, books.groups
    most, usual = (bound * groups for bound in _block_bounds(batch, size))
    books, taken = books.take(count(fresh) * groups, most, chunk_size(most, usual))

    number, offset = jnp.divmod(batch.positions[:, None], size)
    cells = (peek(batch.seqs, batch.rows)[:, None], iota(groups)[None], number)
    nth_fresh = peek(fresh_before - books.blocks_for(batch.starts), batch.rows)[:, None] + number
    mask = batch.mask[:, None]
    new_blocks = peek(taken, nth_fresh * groups + iota(groups)[None])
    books = books.with_entries(cells, mask & (offset == 0), new_blocks)
    stored = at(books.pool.tokens, (peek(books.seqs.tables, cells), offset), mask)
    return books.replace(pool=books.pool.replace(tokens=stored.set(tokens[:, None])))


def _block_bounds(batch: Batch, block_size: int) -> tuple[int, int]:
    """The most numbers that a step can start or fill, and a count that it seldom passes."""
    tokens = len(batch.mask)
    most = min(tokens, len(batch.seqs) * -(-batch.width // block_size))
    return min(most, tokens // block_size + len(batch.seqs)), -(-2 * tokens // block_size)
