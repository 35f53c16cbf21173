"""The prefix cache: finding a prompt's blocks, and making full blocks findable."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxkv._xla.loops import Items, branch, for_items, iota, running_total, sum_i32
from jaxkv._xla.masked import NONE, at, gather_clipped
from jaxkv._xla.tuning import HASH_CHUNK
from jaxkv.blocks import digest, rows
from jaxkv.blocks.attachments import NOTHING, Attachments
from jaxkv.blocks.gaps import has_extra_gaps
from jaxkv.blocks.marks import BlockReader, mark_prompts, seed_of
from jaxkv.blocks.ranges import Ranges, TableEntries, share_ranges
from jaxkv.blocks.state import BlockState, Copies
from jaxkv.config import recurrent_layers, table_width
from jaxkv.status import Status


class PromptReader(NamedTuple):
    """B prompts, wherever they are kept. Only the blocks that are looked up get read."""

    read: BlockReader  # Of their tokens.
    width: int  # No prompt is longer.
    attached: Attachments

    @classmethod
    def padded(cls, tokens: jax.Array, block_size: int, attached: Attachments) -> Self:
        rows, width = tokens.shape
        blocks = jnp.pad(tokens, ((0, 0), (0, -width % block_size))).reshape(rows, -1, block_size)
        return cls(lambda *index: gather_clipped(blocks, index), width, attached)


class Lookups(NamedTuple):
    """The result of looking up each logical block of each prompt."""

    blocks: jax.Array  # int32[B, logical blocks, G] NONE for a miss.
    checkpoints: jax.Array | None  # int32[B, logical blocks] At each block's end, or NONE.


@jax.jit
def lookup(
    state: BlockState,
    tokens: jax.Array,
    lengths: jax.Array,
    salt: jax.Array,
    attached: Attachments = NOTHING,
) -> jax.Array:
    """`int32[B]`: the cached tokens that `admit` would reuse."""
    prompts = PromptReader.padded(tokens, state.config.block_size, attached)
    status = rows.first_error(jnp.zeros_like(lengths), *_prompt_errors(state, prompts, lengths))
    reusable = _count_reusable(state, lengths, status == int(Status.OK))
    found = _find(state, prompts, reusable, seed_of(state, salt, attached.inputs))
    return _hit_and_match(state, found, attached)[0] * state.config.block_size


@jax.jit
def admit(
    state: BlockState,
    slots: jax.Array,
    tokens: jax.Array,
    lengths: jax.Array,
    salt: jax.Array,
    attached: Attachments = NOTHING,
) -> tuple[BlockState, jax.Array, jax.Array, Copies]:
    """`admit_from`, for prompts that are padded to `tokens[B, T]`."""
    return admit_from(
        state, slots, PromptReader.padded(tokens, state.config.block_size, attached), lengths, salt
    )


def admit_from(
    state: BlockState, slots: jax.Array, prompts: PromptReader, lengths: jax.Array, salt: jax.Array
) -> tuple[BlockState, jax.Array, jax.Array, Copies]:
    """Starts sequences in empty slots, holding their cached prefixes.

    Returns the state, the cached tokens, the status, and the recurrent states to load.
    """
    errors = (
        (~rows.can_start(state, slots), Status.BAD_SEQ),
        *_prompt_errors(state, prompts, lengths),
    )
    status = rows.first_error(slots, *errors)
    ok = rows.is_accepted(slots, status)
    reusable = _count_reusable(state, lengths, ok)
    seed = seed_of(state, salt, prompts.attached.inputs)
    found = _find(state, prompts, reusable, seed)
    hit, match = _hit_and_match(state, found, prompts.attached)
    cached, last = hit * state.config.block_size, (iota(len(slots)), hit - 1)
    first = state.first_needed(cached)

    def found_blocks(_: BlockState, entries: TableEntries) -> jax.Array:
        return gather_clipped(found.blocks, (entries.row, entries.logical_block, entries.group))

    state = share_ranges(state, slots, Ranges(first, hit[:, None], ok), found_blocks)
    running, _ = state.digest_through(gather_clipped(found.blocks, last), hit - 1)
    state = state.with_seqs(
        slots,
        ok,
        first=first,
        length=cached,
        seed=seed,
        digest=jnp.where(hit[:, None] > 0, running, seed),
        publishes=True,
        resume=jnp.stack([hit, match, reusable], axis=1),
    )
    checkpoint = jnp.full_like(slots, NONE)
    if state.checkpoints is not None and found.checkpoints is not None:
        held, checkpoint = state.checkpoints.start(slots, found.checkpoints, hit, reusable)
        state = state.replace(checkpoints=held)
    loads = Copies.where(ok, state.checkpoint_rows(checkpoint), slots)
    prompt_tokens = sum_i32(jnp.where(ok, lengths, 0))
    state = state.tally(prompt_tokens=prompt_tokens, hit_tokens=sum_i32(cached))
    return rows.tally_refusals(state, status), cached, status, loads


def publish(
    state: BlockState,
    slots: jax.Array,
    low: jax.Array,
    counts: jax.Array,
    most: int,
    usual: int,
    vector_terms: BlockReader | None = None,
) -> BlockState:
    """Makes newly filled blocks findable, and merges each with its duplicate if one is cached.

    The blocks of a sequence that does not publish get their digests all the same.

    Args:
      slots: `int32[B]`, distinct where their count is not 0.
      low: `int32[B]`: each row's first newly filled logical block.
      counts: `int32[B]`: how many it has filled.
      most, usual: A bound on the sum of `counts`, and a sum that is seldom passed.
      vector_terms: What the step's vectors add to the digest of a row's block.
    """

    def visit(state: BlockState, items: Items) -> BlockState:
        slot = gather_clipped(slots, items.row)
        logical_block = gather_clipped(low, items.row) + items.nth
        blocks = state.blocks_at(slot, logical_block)
        terms = digest.term(state.key, logical_block, state.tokens_in(blocks[:, 0]))
        if vector_terms is not None:
            terms += vector_terms(items.row, logical_block)
        running, prefixes = _extend(state.seqs.digest, slot, terms, items)
        state = state.replace(seqs=state.seqs.replace(digest=running))

        digests = _in_each_group(state, prefixes, logical_block)
        entries = (x.ravel() for x in jnp.broadcast_arrays(*state.entries_at(slot, logical_block)))
        (slot, group, logical_block), blocks = entries, blocks.ravel()
        filled = jnp.repeat(items.mask, state.groups)
        public = filled & gather_clipped(state.seqs.publishes, slot)
        pool, owner = state.pool.publish(blocks, digests, filled, public)
        state = state.replace(pool=pool, group=at(state.group, blocks, filled).set(group))
        duplicate = (owner != NONE) & (owner != blocks)

        def merge(state: BlockState) -> BlockState:
            # Two prefixes with one digest would share every later digest too. Should that ever
            # happen, this chunk's sequences keep their blocks to themselves from here on.
            same_tokens = state.contains(owner, state.tokens_in(blocks))
            collides = (duplicate & ~same_tokens).any()
            merged = duplicate & ~collides & ~has_extra_gaps(state, owner, blocks)
            withdrawn = public & collides
            pool = state.pool.unpublish(blocks, withdrawn)
            state = state.replace(pool=pool.hold(owner, merged).drop(blocks, merged))
            state = state.with_seqs(slot, withdrawn, publishes=False)
            return state.with_entries((slot, group, logical_block), merged, owner)

        return branch(duplicate.any(), merge, state, pool.platform)

    usual = min(usual, HASH_CHUNK)
    return for_items(counts, visit, state, platform=state.pool.platform, most=most, usual=usual)


def _prompt_errors(
    state: BlockState, prompts: PromptReader, lengths: jax.Array
) -> list[rows.Error]:
    return [
        ((lengths < 1) | (lengths > prompts.width), Status.BAD_LENGTH),
        (lengths > state.config.max_seq_len, Status.TOO_LONG),
        *rows.attachment_errors(prompts.attached),
    ]


def _count_reusable(state: BlockState, lengths: jax.Array, mask: jax.Array) -> jax.Array:
    """The whole blocks before a prompt's last token, which must be computed for its logits."""
    return jnp.where(mask, (lengths - 1) // state.config.block_size, 0)


def _find(
    state: BlockState, prompts: PromptReader, reusable: jax.Array, seed: jax.Array
) -> Lookups:
    """Looks up the first `reusable[B]` blocks of each prompt. The rest count as misses."""
    size, groups = state.config.block_size, state.groups
    shape = len(reusable), min(-(-prompts.width // size), table_width(state.config))
    read, vector_terms = mark_prompts(state, prompts.read, prompts.attached, shape[1])

    def visit(carry: tuple[jax.Array, Lookups], items: Items) -> tuple[jax.Array, Lookups]:
        running, (blocks, checkpoints) = carry
        index = items.row, items.nth
        here = read(*index)
        terms = digest.term(state.key, items.nth, here)
        if vector_terms is not None:
            terms += gather_clipped(vector_terms, index)
        running, prefixes = _extend(running, items.row, terms, items)
        listed = state.pool.index.find(_in_each_group(state, prefixes, items.nth))
        listed = jnp.where(state.contains(listed, jnp.repeat(here, groups, axis=0)), listed, NONE)
        blocks = at(blocks, index, items.mask).set(listed.reshape(-1, groups))
        if state.checkpoints is not None and checkpoints is not None:
            ids = state.checkpoints.pool.index.find(prefixes)
            checkpoints = at(checkpoints, index, items.mask).set(ids)
        return running, Lookups(blocks, checkpoints)

    nothing = Lookups(
        blocks=jnp.full((*shape, groups), NONE, jnp.int32),
        checkpoints=None if state.checkpoints is None else jnp.full(shape, NONE, jnp.int32),
    )
    start, most, platform = (seed, nothing), shape[0] * shape[1], state.pool.platform
    return for_items(reusable, visit, start, platform=platform, most=most, usual=HASH_CHUNK)[1]


def _hit_and_match(
    state: BlockState, found: Lookups, attached: Attachments
) -> tuple[jax.Array, jax.Array]:
    """Each prompt's hit and its match, as `int32[B]` boundaries.

    The hit is the last boundary from which every layer can resume. The match is how far the
    prompt agrees with earlier requests, which may be further. For example, a second question
    about a document of 100 blocks matches all 100 in the full layers. It still hits none if the
    only checkpoint lies after the first question.
    """
    width, size = found.blocks.shape[1], state.config.block_size
    logical_block = iota(width)[None, :, None]
    boundary, missing = logical_block[..., 0] + 1, found.blocks == NONE

    def last(can_resume: jax.Array) -> jax.Array:
        return jnp.where(can_resume, boundary, 0).max(axis=1)

    match = jnp.where(missing & ~state.trims[None, None], logical_block, width).min(axis=(1, 2))
    if state.trims.any():
        # A group can resume at a boundary if its latest miss lies before all that it needs there.
        # Even where no group needs a block, a hit ends on one that was found.
        latest_miss = lax.cummax(jnp.where(missing, logical_block, NONE), axis=1)
        can_resume = (latest_miss < state.first_needed(boundary * size)).all(axis=2)
        can_resume &= ~missing.all(axis=2)
        match = last(can_resume) if state.trims.all() else match
    elif recurrent_layers(state.config) or attached.has_runs:
        can_resume = boundary <= match[:, None]
    else:
        return match, match
    if recurrent_layers(state.config):
        can_resume &= False if found.checkpoints is None else found.checkpoints != NONE
    if attached.has_runs:
        can_resume &= attached.can_cut(iota(len(match))[:, None], boundary * size)
    return last(can_resume), match


def _extend(
    running: jax.Array, owner: jax.Array, terms: jax.Array, items: Items
) -> tuple[jax.Array, jax.Array]:
    """Adds the `terms[C, LANES]` of a chunk of blocks to their owners' `running` digests.

    Returns those, and `uint32[C, LANES]`: the digest of the prefix that ends with each block.
    """
    terms = jnp.where(items.mask[:, None], terms, 0)
    running = at(running, owner, items.mask).add(terms)
    # To read the old totals would make XLA copy them. So a block's digest is its row's new total,
    # less the terms that follow it in the row.
    sums = running_total(terms, dtype=jnp.uint32)
    last_of_row = iota(len(terms)) + items.later
    return running, gather_clipped(running, owner) - (gather_clipped(sums, last_of_row) - sums)


def _in_each_group(state: BlockState, prefixes: jax.Array, logical_block: jax.Array) -> jax.Array:
    """`uint32[C * G, LANES]`: the digest of each group's last block of `prefixes[C]`."""
    offsets = digest.table_offset(logical_block[:, None], iota(state.groups)[None], state.groups)
    return (prefixes[:, None] + offsets).reshape(-1, digest.LANES)
