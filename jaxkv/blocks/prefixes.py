"""The prefix cache: starting from a prompt's cached blocks, and making full blocks findable."""

import jax
import jax.numpy as jnp

from jaxkv._xla.loops import Items, branch, for_items, iota, sum_i32
from jaxkv._xla.masked import NONE, at, gather_clipped
from jaxkv._xla.tuning import HASH_CHUNK
from jaxkv.blocks import digest, rows
from jaxkv.blocks.attachments import Attachments
from jaxkv.blocks.finding import PromptReader, count_reusable, extend, find, reach
from jaxkv.blocks.gaps import has_extra_gaps
from jaxkv.blocks.marks import BlockReader, seed_of
from jaxkv.blocks.ranges import Ranges, TableEntries, share_ranges
from jaxkv.blocks.state import BlockState, Copies
from jaxkv.status import Status


@jax.jit
def lookup(
    state: BlockState, tokens: jax.Array, lengths: jax.Array, salt: jax.Array, attached: Attachments
) -> jax.Array:
    """`int32[B]`: the cached tokens that `admit` would reuse."""
    prompts = PromptReader.padded(tokens, state.config.block_size, attached)
    status = rows.first_error(jnp.zeros_like(lengths), *_prompt_errors(state, prompts, lengths))
    reusable = count_reusable(state, lengths, status == int(Status.OK))
    (found,) = find([state], prompts, reusable, seed_of(state, salt, attached.inputs))
    return reach(state, found, attached).hit * state.config.block_size


@jax.jit
def admit(
    state: BlockState,
    slots: jax.Array,
    tokens: jax.Array,
    lengths: jax.Array,
    salt: jax.Array,
    attached: Attachments,
) -> tuple[BlockState, jax.Array, jax.Array, Copies]:
    """`admit_from`, for prompts that are padded to `tokens[B, T]`."""
    prompts = PromptReader.padded(tokens, state.config.block_size, attached)
    return admit_from(state, slots, prompts, lengths, salt)[:4]


def admit_from(
    state: BlockState, slots: jax.Array, prompts: PromptReader, lengths: jax.Array, salt: jax.Array
) -> tuple[BlockState, jax.Array, jax.Array, Copies, jax.Array]:
    """Starts sequences in empty slots, holding their cached prefixes.

    Returns the state, the cached tokens, the status, the recurrent states to load, and the further
    tokens that each would have hit with a checkpoint.
    """
    errors = (
        (~rows.can_start(state, slots), Status.BAD_SEQ),
        *_prompt_errors(state, prompts, lengths),
    )
    status = rows.first_error(slots, *errors)
    ok = rows.is_accepted(slots, status)
    reusable = count_reusable(state, lengths, ok)
    seed = seed_of(state, salt, prompts.attached.inputs)
    (found,) = find([state], prompts, reusable, seed)
    hit, by_blocks, match = reach(state, found, prompts.attached)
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
        compaction=0,
    )
    checkpoint = jnp.full_like(slots, NONE)
    if state.checkpoints is not None and found.checkpoints is not None:
        held, checkpoint = state.checkpoints.start(slots, found.checkpoints, hit, reusable)
        state = state.replace(checkpoints=held)
    loads = Copies.where(ok, state.checkpoint_rows(checkpoint), slots)
    stateless = (by_blocks - hit) * state.config.block_size
    state = state.tally(
        prompt_tokens=sum_i32(jnp.where(ok, lengths, 0)),
        hit_tokens=sum_i32(cached),
        stateless_tokens=sum_i32(stateless),
    )
    return rows.tally_refusals(state, status), cached, status, loads, stateless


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
        running, prefixes = extend(state.seqs.digest, slot, terms, items)
        state = state.replace(seqs=state.seqs.replace(digest=running))

        digests = state.in_each_group(prefixes, logical_block)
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
