"""Walking a span of each row's table: to share its blocks, or to give them up."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxkv.blocks.books import Books
from jaxkv.config import table_width
from jaxkv.loops import Items, State, chunk_size, for_items
from jaxkv.masked import NONE, after_reading, peek


class Cells(NamedTuple):
    """One chunk of table entries."""

    row: jax.Array  # int32[C]
    group: jax.Array  # int32[C]
    number: jax.Array  # int32[C]
    mask: jax.Array  # bool[C]


class Spans(NamedTuple):
    """For each row and group, the numbers from `low` up to but not including `high`."""

    low: jax.Array  # int32[B, G]
    high: jax.Array  # int32[B, G], or [B, 1] for all groups alike.
    mask: jax.Array  # bool[B]

    def walk(self, chunk: int, visit: Callable[[State, Cells], State], state: State) -> State:
        """Visits the rows in order, each from its last number down, all groups abreast."""
        groups = self.low.shape[1]
        high = jnp.broadcast_to(self.high, self.low.shape)
        longest = jnp.where(self.mask, (high - self.low).max(axis=1, initial=0), 0)

        def visit_items(state: State, items: Items) -> State:
            back, group = jnp.divmod(items.nth, groups)
            number = peek(high, (items.row, group)) - 1 - back
            mask = items.mask & (number >= peek(self.low, (items.row, group)))
            return visit(state, Cells(items.row, group, number, mask))

        return for_items(longest * groups, chunk, visit_items, state)

    def chunk(self, books: Books, usual: int | None = None) -> int:
        return chunk_size(self.low.size * table_width(books.config), usual)


def share(
    books: Books, slots: jax.Array, spans: Spans, source: Callable[[Books, Cells], jax.Array]
) -> Books:
    """Fills spans of the slots' tables with the blocks that `source` names, and holds them."""

    def visit(books: Books, cells: Cells) -> Books:
        blocks = source(books, cells)
        entries = (peek(slots, cells.row), cells.group, cells.number)
        books = books.with_entries(entries, cells.mask, blocks)
        return books.replace(pool=books.pool.hold(blocks, cells.mask))

    return spans.walk(spans.chunk(books), visit, books)


def give_up(
    books: Books,
    slots: jax.Array,
    spans: Spans,
    is_spare: Callable[[Cells], jax.Array | bool] = lambda _: False,
    usual: int | None = None,
) -> Books:
    """Clears spans of the slots' tables and drops their blocks, so that tails are evicted first."""

    def visit(books: Books, cells: Cells) -> Books:
        entries = (peek(slots, cells.row), cells.group, cells.number)
        blocks = peek(books.seqs.tables, entries)
        books = books.with_entries(entries, after_reading(blocks, cells.mask), NONE)
        return books.replace(pool=books.pool.drop(blocks, cells.mask, is_spare(cells)))

    books = books.replace(pool=books.pool.replace(queues=books.pool.queues.with_room()))
    return spans.walk(spans.chunk(books, usual), visit, books)
