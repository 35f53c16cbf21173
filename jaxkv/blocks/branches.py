"""Forks and rollbacks: the two calls that leave a sequence inside a block that others hold."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxkv.blocks import digest, rows
from jaxkv.blocks.books import Books
from jaxkv.blocks.prefixes import digest_to
from jaxkv.blocks.spans import Cells, Spans, give_up, share
from jaxkv.loops import chunk_size, count, iota, running_total
from jaxkv.masked import NONE, after_reading, at, peek
from jaxkv.status import Status


class Copies(NamedTuple):
    """The blocks whose K and V the caller must copy."""

    sources: jax.Array  # int32[B * G]
    targets: jax.Array  # int32[B * G] NONE where there is nothing to copy.


@jax.jit
def fork(books: Books, parents: jax.Array, children: jax.Array) -> tuple[Books, jax.Array, Copies]:
    children = jnp.where(parents == NONE, NONE, children)
    usable = rows.is_empty(books, children) & rows.is_first_mention(books, children)
    status = rows.judge(
        children,
        (~(usable & rows.is_live(books, parents)), Status.BAD_SEQ),
        (peek(books.seqs.pending, parents) > 0, Status.UNCOMMITTED),
    )
    inherited = {
        name: peek(getattr(books.seqs, name), parents)
        for name in ("first", "length", "seed", "digest", "publishes", "resume")
    }
    full, rest = jnp.divmod(inherited["length"], books.config.block_size)
    part_filled = rows.accepted(children, status) & (rest > 0)
    short = running_total(part_filled) > books.pool.idle // books.groups
    status = rows.serve_in_order(status, part_filled, short)
    ok = rows.accepted(children, status)

    def parent_blocks(books: Books, cells: Cells) -> jax.Array:
        return peek(books.seqs.tables, (peek(parents, cells.row), cells.group, cells.number))

    books = share(books, children, Spans(inherited["first"], full[:, None], ok), parent_blocks)
    sources = _blocks_at(books, parents, full)
    books, copies = _copy(books, children, full, sources, (ok & part_filled)[:, None])
    return rows.tally_refusals(books.with_seqs(children, ok, **inherited), status), status, copies


@jax.jit
def rollback(books: Books, slots: jax.Array, lengths: jax.Array) -> tuple[Books, jax.Array, Copies]:
    old, first = peek(books.seqs.length, slots), peek(books.seqs.first, slots)
    status = rows.judge(
        slots,
        *rows.can_change(books, slots),
        ((lengths < 0) | (lengths > old), Status.BAD_LENGTH),
        ((lengths > 0) & (books.first_needed(lengths) < first).any(axis=1), Status.TRIMMED),
    )
    ok = rows.accepted(slots, status)
    kept = books.blocks_for(lengths)
    last, last_blocks = kept - 1, _blocks_at(books, slots, kept - 1)
    last_was_full = (last >= 0) & (last < old // books.config.block_size)
    cuts = last_was_full & (lengths % books.config.block_size > 0)
    tail = Spans(jnp.maximum(first, kept[:, None]), books.blocks_for(old)[:, None], ok)

    # A row may pay for its copies with the blocks that it and earlier rows give up.
    needed = count(_held_by_others(books, last_blocks, ok & cuts), axis=1)
    short = running_total(needed - _count_private(books, slots, tail)) > books.pool.idle
    status = rows.serve_in_order(status, needed > 0, short)
    ok = rows.accepted(slots, status)

    books = give_up(books, slots, tail._replace(mask=ok))
    books, copies = _make_private(books, slots, last, last_blocks, ok & cuts)

    source = last_blocks[:, 0]
    cut_term = digest.term(books.key, last, peek(books.pool.tokens, source))
    running = digest_to(books, source, last) - jnp.where(cuts[:, None], cut_term, 0)
    running = jnp.where(last_was_full[:, None], running, peek(books.seqs.digest, slots))
    running = jnp.where(lengths[:, None] > 0, running, peek(books.seqs.seed, slots))
    first = jnp.where(lengths[:, None] > 0, first, 0)
    books = books.with_seqs(slots, ok, length=lengths, digest=running, first=first)
    return rows.tally_refusals(books, status), status, copies


def _blocks_at(books: Books, slots: jax.Array, number: jax.Array) -> jax.Array:
    """`int32[B, G]`: each row's block at one number, in every group."""
    return peek(books.seqs.tables, (slots[:, None], iota(books.groups)[None], number[:, None]))


def _held_by_others(books: Books, blocks: jax.Array, mask: jax.Array) -> jax.Array:
    """`bool[B, G]`: whether a block has another holder once the earlier rows have left it."""
    order = iota(len(blocks))
    earlier = (order[None] < order[:, None]) & mask[None]
    left = count((blocks[:, None] == blocks[None]) & earlier[..., None], axis=1)
    return mask[:, None] & (peek(books.pool.refcount, blocks) - left > 1)


def _count_private(books: Books, slots: jax.Array, spans: Spans) -> jax.Array:
    """`int32[B]`: the blocks in each row's spans that no other sequence holds."""

    def visit(private: jax.Array, cells: Cells) -> jax.Array:
        blocks = peek(books.seqs.tables, (peek(slots, cells.row), cells.group, cells.number))
        return at(private, cells.row, cells.mask & (peek(books.pool.refcount, blocks) == 1)).add(1)

    return spans.walk(spans.chunk(books), visit, jnp.zeros_like(slots))


def _make_private(
    books: Books, slots: jax.Array, number: jax.Array, blocks: jax.Array, mask: jax.Array
) -> tuple[Books, Copies]:
    """Readies full `blocks[B, G]` to be written: unlists those held alone, and copies the rest."""
    shared, pool = _held_by_others(books, blocks, mask), books.pool
    pool = pool.replace(
        index=pool.index.remove(blocks, mask[:, None] & ~shared),
        refcount=at(pool.refcount, blocks, shared).add(-1),  # Others hold it, so it stays held.
    )
    return _copy(books.replace(pool=pool), slots, number, blocks, shared)


def _copy(
    books: Books, slots: jax.Array, number: jax.Array, sources: jax.Array, mask: jax.Array
) -> tuple[Books, Copies]:
    """Puts a new block with the tokens of `sources[B, G]` at one number of each row's tables."""
    mask = jnp.broadcast_to(mask, sources.shape)
    books, taken = books.take(count(mask), mask.size, chunk_size(mask.size))
    targets = peek(taken, running_total(mask.ravel()) - 1).reshape(mask.shape)
    cells = (slots[:, None], iota(books.groups)[None], number[:, None])
    books = books.with_entries(cells, after_reading(sources, mask), targets)
    tokens = at(books.pool.tokens, targets, mask).set(peek(books.pool.tokens, sources))
    copies = Copies(sources.ravel(), jnp.where(mask, targets, NONE).ravel())
    return books.replace(pool=books.pool.replace(tokens=tokens)), copies
