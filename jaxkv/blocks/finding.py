"""Looking up each block of a prompt, and telling from that where a sequence can resume."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxkv._xla.loops import Items, for_items, iota, running_total
from jaxkv._xla.masked import NONE, at, gather_clipped, put_rows
from jaxkv._xla.tuning import HASH_CHUNK
from jaxkv.blocks import digest
from jaxkv.blocks.attachments import Attachments
from jaxkv.blocks.marks import BlockReader, mark_prompts
from jaxkv.blocks.state import BlockState
from jaxkv.config import recurrent_layers, table_width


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


class Reach(NamedTuple):
    """How far prompts get, as `int32[B]` boundaries.

    For example, a second question about a document of 100 blocks matches all 100 in the full
    layers. It still hits none if the only checkpoint lies after the first question.
    """

    hit: jax.Array  # The last from which every layer can resume.
    by_blocks: jax.Array  # The last from which every attention layer can.
    match: jax.Array  # How far the prompt agrees with earlier requests.


def count_reusable(state: BlockState, lengths: jax.Array, mask: jax.Array) -> jax.Array:
    """The whole blocks before a prompt's last token, which must be computed for its logits."""
    return jnp.where(mask, (lengths - 1) // state.config.block_size, 0)


def find(
    states: Sequence[BlockState], prompts: PromptReader, reusable: jax.Array, seed: jax.Array
) -> list[Lookups]:
    """Looks up the first `reusable[B]` blocks of each prompt. The rest count as misses.

    They are hashed once, as the first of the `states` hashes, and then looked up in each.
    """
    first, groups = states[0], states[0].groups
    width = min(-(-prompts.width // first.config.block_size), table_width(first.config))
    read, vector_terms = mark_prompts(first, prompts.read, prompts.attached, width)

    def visit(
        carry: tuple[jax.Array, list[Lookups]], items: Items
    ) -> tuple[jax.Array, list[Lookups]]:
        index = items.row, items.nth
        here = read(*index)
        terms = digest.term(first.key, items.nth, here)
        if vector_terms is not None:
            terms += gather_clipped(vector_terms, index)
        running, prefixes = extend(carry[0], items.row, terms, items)
        digests, tokens = first.in_each_group(prefixes, items.nth), jnp.repeat(here, groups, axis=0)

        def look_in(state: BlockState) -> Lookups:
            listed = state.pool.index.find(digests)
            return Lookups(
                jnp.where(state.contains(listed, tokens), listed, NONE).reshape(-1, groups),
                None if state.checkpoints is None else state.checkpoints.pool.index.find(prefixes),
            )

        return running, put_rows(carry[1], index, items.mask, list(map(look_in, states)))

    shape, platform = (len(reusable), width), first.pool.platform
    nothing = [
        Lookups(
            jnp.full((*shape, groups), NONE, jnp.int32),
            None if state.checkpoints is None else jnp.full(shape, NONE, jnp.int32),
        )
        for state in states
    ]
    start, most = (seed, nothing), len(reusable) * width
    return for_items(reusable, visit, start, platform=platform, most=most, usual=HASH_CHUNK)[1]


def reach(state: BlockState, found: Lookups, attached: Attachments) -> Reach:
    """How far each prompt gets with what was found."""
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
        return Reach(match, match, match)
    if attached.has_runs:
        can_resume &= attached.can_cut(iota(len(match))[:, None], boundary * size)
    by_blocks = last(can_resume)
    if not recurrent_layers(state.config):
        return Reach(by_blocks, by_blocks, match)
    can_resume &= False if found.checkpoints is None else found.checkpoints != NONE
    return Reach(last(can_resume), by_blocks, match)


def extend(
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
