"""Judging the rows of a call."""

import jax
import jax.numpy as jnp

from jaxkv.blocks.books import Books
from jaxkv.loops import count, iota
from jaxkv.masked import NONE, at, peek
from jaxkv.status import Status

Fault = tuple[jax.Array, Status]


def in_range(books: Books, slots: jax.Array) -> jax.Array:
    return (slots >= 0) & (slots < books.config.max_seqs)


def is_live(books: Books, slots: jax.Array) -> jax.Array:
    return in_range(books, slots) & (peek(books.seqs.length, slots) != NONE)


def is_empty(books: Books, slots: jax.Array) -> jax.Array:
    return in_range(books, slots) & (peek(books.seqs.length, slots) == NONE)


def is_first_mention(books: Books, slots: jax.Array) -> jax.Array:
    """Whether no earlier row names the row's slot."""
    rows = iota(len(slots))
    if len(slots) == 1:
        return rows == 0
    unnamed = jnp.full(books.config.max_seqs, len(slots), jnp.int32)
    return peek(at(unnamed, slots, in_range(books, slots)).min(rows), slots) == rows


def can_change(books: Books, slots: jax.Array) -> list[Fault]:
    """The faults of rows that would grow or cut a sequence."""
    return [
        (~(is_live(books, slots) & is_first_mention(books, slots)), Status.BAD_SEQ),
        (peek(books.seqs.pending, slots) > 0, Status.UNCOMMITTED),
    ]


def judge(slots: jax.Array, *faults: Fault) -> jax.Array:
    """`int32[B]`: each row's first fault. A padding row has none."""
    status = jnp.zeros_like(slots)
    for found, cause in reversed(faults):
        status = jnp.where(found, int(cause), status)
    return jnp.where(slots == NONE, int(Status.OK), status)


def accepted(slots: jax.Array, status: jax.Array) -> jax.Array:
    return (slots != NONE) & (status == int(Status.OK))


def serve_in_order(status: jax.Array, needs_block: jax.Array, short: jax.Array) -> jax.Array:
    """Refuses the rows that need a block, from the first that the pool is `short` for."""
    rows = iota(len(status))
    first_short = jnp.where(needs_block & short, rows, len(status)).min()
    return jnp.where(needs_block & (rows >= first_short), int(Status.OUT_OF_BLOCKS), status)


def tally_refusals(books: Books, status: jax.Array) -> Books:
    return books.tally(refusals=count(status != int(Status.OK)))
