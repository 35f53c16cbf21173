"""The prefix cache: finding a prompt's blocks, and making full blocks findable."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkv.blocks import digest, rows
from jaxkv.blocks.books import Books
from jaxkv.blocks.spans import Spans, share
from jaxkv.config import groups_of, table_width
from jaxkv.loops import Items, chunk_size, count, for_items, iota, when
from jaxkv.masked import NONE, at, peek
from jaxkv.status import Status


class Match(NamedTuple):
    found: jax.Array  # int32[B, numbers, G] Blocks, or NONE.
    hit: jax.Array  # int32[B] The most blocks after which every group can resume.
    full_hit: jax.Array  # int32[B] The same for the full layers alone.


@jax.jit
def lookup(books: Books, tokens: jax.Array, lengths: jax.Array, salt: jax.Array) -> jax.Array:
    status = rows.judge(jnp.zeros_like(lengths), *_prompt_faults(books, tokens, lengths))
    reusable = _reusable(books, lengths, status == int(Status.OK))
    match = _match(books, tokens, reusable, digest.seed(books.key, salt))
    return match.hit * books.config.block_size


@jax.jit
def admit(
    books: Books, slots: jax.Array, tokens: jax.Array, lengths: jax.Array, salt: jax.Array
) -> tuple[Books, jax.Array, jax.Array]:
    """Returns the books, the cached tokens and the status."""
    usable = rows.is_empty(books, slots) & rows.is_first_mention(books, slots)
    status = rows.judge(slots, (~usable, Status.BAD_SEQ), *_prompt_faults(books, tokens, lengths))
    ok = rows.accepted(slots, status)
    reusable, seed = _reusable(books, lengths, ok), digest.seed(books.key, salt)
    match = _match(books, tokens, reusable, seed)
    cached = match.hit * books.config.block_size
    first = books.first_needed(cached)
    books = share(
        books,
        slots,
        Spans(first, match.hit[:, None], ok),
        lambda _, cells: peek(match.found, (cells.row, cells.number, cells.group)),
    )
    last_found = peek(match.found, (iota(len(slots)), match.hit - 1, 0))
    books = books.with_seqs(
        slots,
        ok,
        first=first,
        length=cached,
        seed=seed,
        digest=jnp.where(match.hit[:, None] > 0, digest_to(books, last_found, match.hit - 1), seed),
        publishes=True,
        resume=jnp.stack([match.hit, match.full_hit, reusable], axis=1),
    )
    books = books.tally(prompt_tokens=count(jnp.where(ok, lengths, 0)), hit_tokens=count(cached))
    return rows.tally_refusals(books, status), cached, status


def digest_to(books: Books, blocks: jax.Array, number: jax.Array) -> jax.Array:
    """The digest of the prefixes that end with these full blocks of group 0."""
    return peek(books.pool.index.digest, blocks) - digest.place(number, 0, books.groups)


def publish(books: Books, slots: jax.Array, low: jax.Array, counts: jax.Array, chunk: int) -> Books:
    """Makes each row's `counts` newly filled blocks from number `low` findable, and merges twins.

    The blocks of a sequence that does not publish get their digests all the same.
    """
    groups = books.groups

    def visit(books: Books, items: Items) -> Books:
        slot, number = peek(slots, items.row), peek(low, items.row) + items.nth
        cells = (slot[:, None], iota(groups)[None], number[:, None])
        blocks = peek(books.seqs.tables, cells)
        tokens = peek(books.pool.tokens, blocks[:, 0])
        running, digests = _extend(books, books.seqs.digest, slot, number, tokens, items)
        books = books.replace(seqs=books.seqs.replace(digest=running))

        slot, group, number = (x.ravel() for x in jnp.broadcast_arrays(*cells))
        blocks, filled = blocks.ravel(), jnp.repeat(items.mask, groups)
        pool, public = books.pool, filled & peek(books.seqs.publishes, slot)
        index, owner = pool.index.record(blocks, digests, filled).insert(blocks, digests, public)
        pool = pool.replace(index=index, group=at(pool.group, blocks, filled).set(group))
        twin = (owner != NONE) & (owner != blocks)

        def merge(books: Books) -> Books:
            # Two prefixes with one digest would share every later digest too. Should that ever
            # happen, this chunk's sequences keep their blocks to themselves from here on.
            pool = books.pool
            clash = (twin & ~pool.contains(owner, peek(pool.tokens, blocks))).any()
            merged, withdrawn = twin & ~clash, public & clash
            pool = pool.replace(index=pool.index.remove(blocks, withdrawn))
            books = books.replace(pool=pool.hold(owner, merged).drop(blocks, merged))
            books = books.with_seqs(slot, withdrawn, publishes=False)
            return books.with_entries((slot, group, number), merged, owner)

        return when(twin.any(), merge, books.replace(pool=pool))

    return for_items(counts, chunk, visit, books)


def _prompt_faults(books: Books, tokens: jax.Array, lengths: jax.Array) -> list[rows.Fault]:
    return [
        ((lengths < 1) | (lengths > tokens.shape[1]), Status.BAD_LENGTH),
        (lengths > books.config.max_seq_len, Status.TOO_LONG),
    ]


def _reusable(books: Books, lengths: jax.Array, mask: jax.Array) -> jax.Array:
    """The whole blocks before a prompt's last token, which must be computed for its logits."""
    return jnp.where(mask, (lengths - 1) // books.config.block_size, 0)


def _match(books: Books, tokens: jax.Array, reusable: jax.Array, seed: jax.Array) -> Match:
    size, groups = books.config.block_size, books.groups
    batch, numbers = len(tokens), min(-(-tokens.shape[1] // size), table_width(books.config))
    tokens = jnp.pad(tokens, ((0, 0), (0, -tokens.shape[1] % size))).reshape(batch, -1, size)

    def visit(state: tuple[jax.Array, jax.Array], items: Items) -> tuple[jax.Array, jax.Array]:
        running, found = state
        here = peek(tokens, (items.row, items.nth))
        running, digests = _extend(books, running, items.row, items.nth, here, items)
        blocks = books.pool.find(digests, jnp.repeat(here, groups, axis=0)).reshape(-1, groups)
        return running, at(found, (items.row, items.nth), items.mask).set(blocks)

    nothing = jnp.full((batch, numbers, groups), NONE, jnp.int32)
    _, found = for_items(reusable, chunk_size(batch * numbers), visit, (seed, nothing))

    number = iota(numbers)[None, :, None]
    misses = jnp.where(found == NONE, number, NONE)
    is_full = np.array(groups_of(books.config).windows) > books.config.max_seq_len
    full_hit = jnp.where((misses != NONE) & is_full[None, None], number, numbers).min(axis=(1, 2))
    full_hit = jnp.minimum(full_hit, reusable)
    if not books.has_windows:
        return Match(found, full_hit, full_hit)
    # A group can resume after a block if its latest miss lies before all that it needs there.
    resumes = lax.cummax(misses, axis=1) < books.first_needed((number[..., 0] + 1) * size)
    return Match(found, jnp.where(resumes.all(axis=2), number[..., 0] + 1, 0).max(axis=1), full_hit)


def _extend(
    books: Books,
    running: jax.Array,
    owner: jax.Array,
    number: jax.Array,
    tokens: jax.Array,
    items: Items,
) -> tuple[jax.Array, jax.Array]:
    """Adds a chunk of blocks to their owners' `running` digests.

    Returns those, and `uint32[C * G, LANES]`: each block's digest in each group.
    """
    terms = jnp.where(items.mask[:, None], digest.term(books.key, number, tokens), 0)
    running = at(running, owner, items.mask).add(terms)
    # Count back from the new totals: to read the old ones would make XLA copy them.
    sums = jnp.cumsum(terms, axis=0, dtype=jnp.uint32)
    last_of_row = count(items.row[None] <= items.row[:, None], axis=1) - 1
    prefix = peek(running, owner) - (peek(sums, last_of_row) - sums)
    places = digest.place(number[:, None], iota(books.groups)[None], books.groups)
    return running, (prefix[:, None] + places).reshape(-1, digest.LANES)
