"""The bookkeeping of a host tier: which blocks and checkpoints go out to it, and which come back.

A tier has a `BlockState` of its own, in which no sequence runs. So it finds, compares and evicts as
the pool does. To *spill* and to *fetch* are one thing in two directions: one side makes findable,
as its newest, what the other side has. The other side keeps its copy.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxkv._xla.loops import branch, iota, running_total, sum_i32
from jaxkv._xla.masked import NONE, gather_clipped, put_rows, take_rows
from jaxkv.blocks.finding import Lookups, PromptReader, count_reusable, find, reach
from jaxkv.blocks.marks import seed_of
from jaxkv.blocks.pool import Pool
from jaxkv.blocks.queues import CACHED
from jaxkv.blocks.state import BlockState, Copies


class Transfer(NamedTuple):
    """What the storage must copy from one side to the other, before anything reads it there."""

    blocks: Copies
    groups: jax.Array  # int32[n] Of those blocks.
    checkpoints: Copies | None  # By their ids.


class Prompt(NamedTuple):
    """One prompt, as a batch of one row."""

    reader: PromptReader
    length: jax.Array  # int32[1] 0 for none.
    salt: jax.Array  # uint32[1, 4]


class Present(NamedTuple):
    """What one side has of a prompt, padded with NONE. The first block is the least needed."""

    blocks: jax.Array
    checkpoints: jax.Array


class Fetch(NamedTuple):
    transfer: Transfer
    present: Present  # In the pool, after it.
    missing: jax.Array  # int32[2] The blocks and checkpoints that the pool lacked before it.
    gained: jax.Array  # int32[] The tokens that it adds to the prompt's hit.


class _Wanted(NamedTuple):
    """Where each side has some blocks or checkpoints, or NONE. The last is the most needed."""

    in_target: jax.Array
    in_source: jax.Array

    @property
    def is_missing(self) -> jax.Array:
        return (self.in_target == NONE) & (self.in_source != NONE)


def spill(
    state: BlockState, host: BlockState, soon: jax.Array, ahead: int, most: tuple[int, int]
) -> tuple[BlockState, Transfer]:
    """Has the tier take what the pool would evict for its next `soon` blocks and checkpoints.

    If it lacks any of those blocks, it takes `ahead` more, which makes for few, large copies. Spare
    ones are not worth a copy. It takes no more than `most`.
    """
    blocks, checkpoints = _to_spill(state, host, soon, ahead, most)
    host, copies = _receive_blocks(host, state, blocks, len(blocks.in_source))
    groups = gather_clipped(state.group, copies.sources)
    if checkpoints is None:
        return host, Transfer(copies, groups, None)
    host, saves = _receive_checkpoints(host, state, checkpoints)
    return host, Transfer(copies, groups, saves)


def must_spill(state: BlockState, host: BlockState, soon: tuple[int, int]) -> jax.Array:
    """Whether a spill would copy anything."""
    blocks, checkpoints = _to_spill(state, host, soon, 0, soon)
    return blocks.is_missing.any() | (checkpoints is not None and checkpoints.is_missing.any())


def fetch(
    state: BlockState, host: BlockState, prompt: Prompt, most: jax.Array
) -> tuple[BlockState, BlockState, Fetch]:
    """Has the pool take the first `most` of the blocks that it lacks for a prompt.

    The checkpoint comes with the last of them. Whatever `most` is, what either side has of the
    prompt becomes its newest. So after a fetch of none, a spill does not evict it.
    """
    own, hit, blocks, checkpoint = _survey(state, host, prompt)
    missing = jnp.stack([sum_i32(each.is_missing) for each in (blocks, checkpoint)])
    state, copies = _receive_blocks(state, host, blocks, most)
    transfer = Transfer(copies, gather_clipped(host.group, copies.sources), None)
    on_host = Present(blocks.in_source, checkpoint.in_source)
    host = let_go(hold(host, on_host), on_host)
    new = copies.targets[::-1][: own.blocks.size].reshape(own.blocks.shape)
    now = own._replace(blocks=jnp.maximum(own.blocks, new))
    present = Present(jnp.maximum(blocks.in_target, copies.targets), checkpoint.in_target)

    if own.checkpoints is not None and host.checkpoints is not None:
        is_due = (most > 0) & (sum_i32(new != NONE) == missing[0])
        due = checkpoint._replace(in_source=jnp.where(is_due, checkpoint.in_source, NONE))
        state, loads = _receive_checkpoints(state, host, due)
        now = now._replace(checkpoints=own.checkpoints.at[0, hit - 1].max(loads.targets[0]))
        transfer = transfer._replace(checkpoints=loads)
        present = present._replace(checkpoints=jnp.maximum(checkpoint.in_target, loads.targets))

    before, after = (reach(state, found, prompt.reader.attached).hit[0] for found in (own, now))
    gained = (after - before) * state.config.block_size
    return state.tally(fetched_tokens=gained), host, Fetch(transfer, present, missing, gained)


def hold(state: BlockState, present: Present) -> BlockState:
    """Keeps these from being evicted, until `let_go`."""
    state = state.replace(pool=state.pool.hold(present.blocks, present.blocks != NONE))
    if (checkpoints := state.checkpoints) is None:
        return state
    pool = checkpoints.pool.hold(present.checkpoints, present.checkpoints != NONE)
    return state.replace(checkpoints=checkpoints.replace(pool=pool))


def let_go(state: BlockState, present: Present) -> BlockState:
    """Undoes `hold`. They become the newest of the cached ones."""
    state = state.replace(pool=state.pool.with_room().drop(present.blocks, present.blocks != NONE))
    if (checkpoints := state.checkpoints) is None:
        return state
    ids, ready = present.checkpoints, checkpoints.replace(pool=checkpoints.pool.with_room())
    return state.replace(checkpoints=ready.drop(ids, ids != NONE))


def has_more(state: BlockState, host: BlockState, prompt: Prompt) -> jax.Array:
    """Whether a fetch would bring anything."""
    _, _, blocks, checkpoint = _survey(state, host, prompt)
    return blocks.is_missing.any() | checkpoint.is_missing.any()


def occupancy(host: BlockState) -> jax.Array:
    """`int32[2]`: the tier's blocks and checkpoints."""
    checkpoints = jnp.int32(0) if host.checkpoints is None else host.checkpoints.pool.cached
    return jnp.stack([host.pool.cached, checkpoints])


def _survey(
    state: BlockState, host: BlockState, prompt: Prompt
) -> tuple[Lookups, jax.Array, _Wanted, _Wanted]:
    """What the pool has, and the hit, blocks and checkpoint of one that also had all the tier's.

    The blocks include those between the hit and the match, which show where prompts part.
    """
    reader, size = prompt.reader, state.config.block_size
    reusable = count_reusable(state, prompt.length, prompt.length > 0)
    seed = seed_of(state, prompt.salt, reader.attached.inputs)
    own, theirs = find([state, host], reader, reusable, seed)
    either = jax.tree.map(jnp.maximum, own, theirs)
    hit, _, match = reach(state, either, reader.attached)
    logical_block = iota(own.blocks.shape[1])[:, None]
    end = jnp.where(state.trims, hit[0], match[0])[None]
    is_used = (state.first_needed(hit * size) <= logical_block) & (logical_block < end)
    is_used |= logical_block == hit[0] - 1  # Even where no group needs a block, a hit ends on one.

    # Both lists have at least two items, as XLA would copy an array to scatter one into it.
    def in_order(found: Lookups) -> jax.Array:
        return jnp.append(jnp.where(is_used, found.blocks[0], NONE), jnp.int32(NONE))[::-1]

    def at_hit(found: Lookups) -> jax.Array:
        last = NONE if found.checkpoints is None else found.checkpoints[0, hit[0] - 1]
        return jnp.where((iota(2) == 0) & (hit > 0), last, jnp.int32(NONE))

    return (
        own,
        hit[0],
        _Wanted(in_order(own), in_order(theirs)),
        _Wanted(at_hit(own), at_hit(theirs)),
    )


def _to_spill(
    state: BlockState, host: BlockState, soon: Any, ahead: int, most: tuple[int, int]
) -> tuple[_Wanted, _Wanted | None]:
    order = state.pool.eviction_order(max(most[0], 2), CACHED)
    blocks = _next_in_line(state.pool, host.pool, order, soon[0], ahead)
    if state.checkpoints is None or host.checkpoints is None:
        return blocks, None
    order = state.checkpoints.eviction_order(max(most[1], 2), CACHED)
    return blocks, _next_in_line(state.checkpoints.pool, host.checkpoints.pool, order, soon[1], 0)


def _next_in_line(pool: Pool, host: Pool, order: jax.Array, soon: jax.Array, ahead: int) -> _Wanted:
    """Those of a pool's `order` of eviction that are to be spilled.

    A copy of what the pool still has is of no use yet. So such copies get half of a full tier.
    """
    found = host.index.find(gather_clipped(pool.index.digest, order))
    is_missing, rank = (order != NONE) & (found == NONE), iota(len(order))
    due = soon - pool.blank - pool.spare
    is_due = (is_missing & (rank < due)).any() & (rank - ahead < due)
    has_room = is_missing & (running_total(is_missing) <= host.blank)
    is_wanted = is_due & (order != NONE) & ((2 * rank < host.idle) | has_room)
    return _Wanted(jnp.where(is_wanted, found, NONE), jnp.where(is_wanted, order, NONE))


def _receive_blocks(
    target: BlockState, source: BlockState, wanted: _Wanted, most: jax.Array | int
) -> tuple[BlockState, Copies]:
    def receive(carry: tuple[BlockState, jax.Array]) -> tuple[BlockState, jax.Array]:
        target, (own, theirs) = carry[0], wanted
        pool, nth = _make_way(target.pool, wanted, most)
        is_new = nth != NONE
        target, taken = target.replace(pool=pool).take(sum_i32(is_new), len(own))
        new = jnp.where(is_new, gather_clipped(taken, nth), NONE)
        digests, *contents = take_rows((source.pool.index.digest, *_contents(source)), theirs)
        tokens, group, gaps = put_rows(_contents(target), new, is_new, tuple(contents))
        pool, ids = target.pool.publish(new, digests, is_new, is_new)[0], jnp.maximum(own, new)
        return target.replace(
            pool=pool.drop(ids, ids != NONE),
            tokens=tokens,
            group=group,
            gaps=gaps,
            has_gaps=target.has_gaps | source.has_gaps,
        ), new

    unchanged = target, jnp.full_like(wanted.in_source, NONE)
    target, new = branch(
        jnp.maximum(*wanted).max() != NONE, receive, unchanged, target.pool.platform
    )
    return target, Copies(wanted.in_source, new)


def _receive_checkpoints(
    target: BlockState, source: BlockState, wanted: _Wanted
) -> tuple[BlockState, Copies]:
    assert target.checkpoints is not None and source.checkpoints is not None
    (own, theirs), given = wanted, source.checkpoints
    pool, nth = _make_way(target.checkpoints.pool, wanted, len(own))
    is_new = nth != NONE
    evicted = jnp.maximum(sum_i32(is_new) - pool.blank, 0)
    held, taken = target.checkpoints.replace(pool=pool).take(sum_i32(is_new), len(own))
    new = jnp.where(is_new, gather_clipped(taken, nth), NONE)
    digests, *worth = take_rows(
        (given.pool.index.digest, given.role, given.cost, given.uses), theirs
    )
    role, cost, uses = put_rows([held.role, held.cost, held.uses], new, is_new, worth)
    pool, ids = held.pool.publish(new, digests, is_new, is_new)[0], jnp.maximum(own, new)
    pool = pool.with_room()  # Taking by priority has left holes in a ring.
    dropped = held.replace(pool=pool, role=role, cost=cost, uses=uses).drop(ids, ids != NONE)
    target = target.replace(checkpoints=dropped).tally(checkpoint_evictions=evicted)
    return target, Copies(theirs, new)


def _make_way(pool: Pool, wanted: _Wanted, most: jax.Array | int) -> tuple[Pool, jax.Array]:
    """Holds what the pool has, and numbers the missing ones that it has room for, or gives NONE."""
    pool = pool.hold(wanted.in_target, wanted.in_target != NONE).with_room()
    later = sum_i32(wanted.is_missing) - running_total(wanted.is_missing)
    return pool, jnp.where(wanted.is_missing & (later < jnp.minimum(most, pool.idle)), later, NONE)


def _contents(state: BlockState) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    return state.tokens, state.group, state.gaps
