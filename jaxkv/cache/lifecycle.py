"""The life of a sequence. The cache goes in first and comes out first.

`seqs` is `int32[B]`: slots that the caller picks, or -1 for a padding row.
"""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxkv.attention import copy_blocks
from jaxkv.blocks import branches, endings, prefixes, steps
from jaxkv.blocks.books import Books
from jaxkv.cache.arguments import checked_salt, int_array
from jaxkv.cache.state import Cache, books_of
from jaxkv.cache.step import Step, make_step, opened_of
from jaxkv.config import whole_number

Ints = Any  # A JAX array, a NumPy array, or nested lists of integers.


class Admission(NamedTuple):
    """What `admit` found.

    Attributes:
      cached: `int32[B]`: the prompt's leading tokens that need not be computed.
      status: `int32[B]`: each row's `Status`.
    """

    cached: jax.Array
    status: jax.Array


def lookup(cache: Cache, tokens: Ints, lengths: Ints, *, salt: Ints | None = None) -> jax.Array:
    """`int32[B]`: the cached tokens that `admit` would reuse. Changes nothing.

    Args:
      cache: The cache.
      tokens: `int32[B, T]` prompts, padded on the right.
      lengths: `int32[B]`. A length that `admit` would refuse gives 0.
      salt: `uint32[4]` or `uint32[B, 4]`, from `make_salt`.
    """
    tokens = int_array("tokens", tokens, ("B", "T"))
    lengths = int_array("lengths", lengths, (len(tokens),))
    return prefixes.lookup(books_of(cache), tokens, lengths, checked_salt(salt, len(tokens)))


def admit(
    cache: Cache, seqs: Ints, tokens: Ints, lengths: Ints, *, salt: Ints | None = None
) -> tuple[Cache, Admission]:
    """Starts sequences in empty slots, holding their cached prefixes and no other block.

    Feed each prompt from `admission.cached` on. At least its last token is always left.

    Args:
      cache: The cache.
      seqs: `int32[B]` empty slots.
      tokens: `int32[B, T]` prompts, padded on the right.
      lengths: `int32[B]`.
      salt: `uint32[4]` or `uint32[B, 4]`, from `make_salt`. Only equal salts share prefixes.
    """
    seqs = int_array("seqs", seqs, ("B",))
    tokens = int_array("tokens", tokens, (len(seqs), "T"))
    lengths = int_array("lengths", lengths, seqs.shape)
    salt = checked_salt(salt, len(seqs))
    books, cached, status = prefixes.admit(books_of(cache), seqs, tokens, lengths, salt)
    return cache.replace(books=books), Admission(cached, status)


def allocate(
    cache: Cache, seqs: Ints, tokens: Ints, counts: Ints, *, num_logits: int = 1
) -> tuple[Cache, Step]:
    """Makes room for each row's next tokens, evicting idle blocks as needed, and opens a step.

    Rows are served in order: after the first that does not fit, later rows that need a block are
    refused too. Look at `step.status`.

    Args:
      cache: The cache.
      seqs: `int32[B]` live slots.
      tokens: Padded `int32[B, T]`, or packed `int32[T]` with the rows back to back.
      counts: `int32[B]` tokens in each row. A row of 0 opens no step.
      num_logits: How many of each row's last tokens `step.last` picks.
    """
    seqs = int_array("seqs", seqs, ("B",))
    tokens = int_array("tokens", tokens, (len(seqs), "T"), ("T",))
    counts = int_array("counts", counts, seqs.shape)
    num_logits = whole_number("num_logits", num_logits)
    books, step = _allocate(books_of(cache), seqs, tokens, counts, num_logits)
    return cache.replace(books=books), step


def commit(cache: Cache, step: Step, *, trim: bool = True) -> Cache:
    """Declares a step written, in every layer.

    Lengths advance, full blocks become findable, and a block whose twin is cached is merged with
    it. A second commit of a step does nothing. Blocks are never erased, so a layer that was not
    written holds whatever the block's last owner left.

    Args:
      cache: The cache.
      step: From `allocate`.
      trim: Whether windows give up the blocks they have passed. Pass False before a `rollback`.
    """
    if not isinstance(trim, bool | np.bool_):
        raise TypeError(f"trim must be a Python bool, got {type(trim).__name__}")
    books = steps.commit(books_of(cache), opened_of(step), bool(trim))
    return cache.replace(books=books)


def trim(cache: Cache, seqs: Ints) -> Cache:
    """Releases the window blocks that `seqs: int32[B]` have passed. An empty slot is ignored."""
    books = endings.trim(books_of(cache), _any_slots(seqs))
    return cache.replace(books=books)


def fork(cache: Cache, parents: Ints, children: Ints) -> tuple[Cache, jax.Array]:
    """Starts sequences as copies of others, and returns `status: int32[B]`.

    A child shares its parent's full blocks, and gets its own copy of a part-filled one.

    Args:
      cache: The cache.
      parents: `int32[B]` live slots, which may repeat.
      children: `int32[B]` empty slots. A row with -1 on either side is padding.
    """
    parents = int_array("parents", parents, ("B",))
    children = int_array("children", children, parents.shape)
    books, status, copies = branches.fork(books_of(cache), parents, children)
    return Cache(books, copy_blocks(cache.pages, *copies)), status


def rollback(cache: Cache, seqs: Ints, lengths: Ints) -> tuple[Cache, jax.Array]:
    """Shortens `seqs: int32[B]` to `lengths: int32[B]`, and returns `status: int32[B]`.

    A cut inside a block that others hold takes a private copy of it, and so may need a block.
    """
    seqs = int_array("seqs", seqs, ("B",))
    lengths = int_array("lengths", lengths, seqs.shape)
    books, status, copies = branches.rollback(books_of(cache), seqs, lengths)
    return Cache(books, copy_blocks(cache.pages, *copies)), status


def release(cache: Cache, seqs: Ints) -> Cache:
    """Ends `seqs: int32[B]`, in mid-step too. An empty slot is ignored.

    Their full blocks stay cached. Earlier rows are evicted first, each from its last block.
    """
    books = endings.release(books_of(cache), _any_slots(seqs))
    return cache.replace(books=books)


def evict(cache: Cache, count: Ints) -> Cache:
    """Blanks the `count: int32[]` cached blocks that are next in line, or all if fewer."""
    books = endings.evict(books_of(cache), int_array("count", count, ()))
    return cache.replace(books=books)


def invalidate(cache: Cache) -> Cache:
    """Forgets every prefix, for new weights.

    Running sequences go on, but neither they nor their forks make any more blocks findable.
    """
    books = endings.invalidate(books_of(cache))
    return cache.replace(books=books)


@functools.partial(jax.jit, static_argnames="num_logits")
def _allocate(
    books: Books, seqs: jax.Array, tokens: jax.Array, counts: jax.Array, num_logits: int
) -> tuple[Books, Step]:
    books, opened = steps.allocate(books, seqs, tokens, counts)
    return books, make_step(tokens, opened, num_logits)


def _any_slots(seqs: Ints) -> jax.Array:
    """Slots of a call that has no result per row, where an empty list is no mistake."""
    is_empty = getattr(seqs, "shape", None) == (0,) or (isinstance(seqs, list | tuple) and not seqs)
    return int_array("seqs", [-1] if is_empty else seqs, ("B",))
