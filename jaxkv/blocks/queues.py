"""Idle blocks in the order that they will be taken: exact LRU, at a cost independent of the pool.

Each tier is a ring. Release appends to it, allocation pops from its head, and a hit leaves a hole
where its block stood. Order is place in the ring, so no counter can overflow and upset it.
"""

import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct

from jaxkv._xla.loops import (
    branch,
    chunk_size,
    iota,
    loops_freely,
    running_total,
    short_loop,
    sum_i32,
    while_loop,
)
from jaxkv._xla.masked import NONE, at, gather_clipped

# The tiers, in the order that they are served.
BLANK = 0  # Nothing findable inside.
SPARE = 1  # Findable, but far from any point where requests resume, so seldom hit.
CACHED = 2  # Any other findable block.
KEPT = 3  # Findable, and part of a prefix that a request asked to keep.
TIERS = 4

# The place of a held block that will join the kept tier. Any other held block has NONE.
HELD_AND_KEPT = -2


class Popped(NamedTuple):
    """A chunk of a ring. The blocks under the mask have left it."""

    blocks: jax.Array  # int32[C]
    rank: jax.Array  # int32[C] Numbers the blocks under the mask 0, 1, 2, ...
    mask: jax.Array  # bool[C]


class Queues(struct.PyTreeNode):
    rings: jax.Array  # int32[TIERS * capacity] Blocks, and negative holes.
    place: jax.Array  # int32[num_blocks] Where in `rings` the block stands; negative if it is held.
    head: jax.Array  # int32[TIERS] Where in its ring each tier's oldest entry is.
    span: jax.Array  # int32[TIERS] The entries from the head to the tail, holes included.
    live: jax.Array  # int32[TIERS] The blocks among those entries.

    @classmethod
    def all_blank(cls, num_blocks: int, usable: jax.Array | int) -> Self:
        """The first `usable` blocks wait in the blank tier. No call will ever take the others."""
        places = iota(TIERS * (num_blocks + (num_blocks + 1) // 2))
        return cls(
            rings=jnp.where(places < num_blocks, places, NONE),
            place=iota(num_blocks),
            head=jnp.zeros(TIERS, jnp.int32),
            span=_only(BLANK, usable),
            live=_only(BLANK, usable),
        )

    @property
    def capacity(self) -> int:
        """Room in one ring: for every block, and half as many holes."""
        return self.rings.shape[-1] // TIERS

    def next_tier(self, lowest: int) -> jax.Array:
        """The first tier from `lowest` on that has a block."""
        return jnp.where((self.live > 0) & (iota(TIERS) >= lowest), iota(TIERS), KEPT).min()

    def tier_of(self, blocks: jax.Array) -> jax.Array:
        """The tier in which each block waits. It is negative for a held one."""
        return gather_clipped(self.place, blocks) // self.capacity

    def push(self, blocks: jax.Array, tier: jax.Array | int, mask: jax.Array) -> Self:
        """Appends distinct blocks to their tiers, in order. Call `with_room` once beforehand."""
        tier = jnp.broadcast_to(jnp.int32(tier), blocks.shape)
        joins = (tier[:, None] == iota(TIERS)[None]) & mask[:, None]
        arrived = running_total(joins)
        tail = gather_clipped(self.head + self.span, tier)
        rank_in_tier = sum_i32(jnp.where(joins, arrived - 1, 0), axis=1)
        place = tier * self.capacity + (tail + rank_in_tier) % self.capacity
        return self.replace(
            rings=at(self.rings, place, mask).set(blocks),
            place=at(self.place, blocks, mask).set(place),
            span=self.span + arrived[-1],
            live=self.live + arrived[-1],
        )

    def pop(self, tier: jax.Array, most: jax.Array, chunk: int) -> tuple[Self, Popped]:
        """Takes up to `most` blocks from the first `chunk` places of a tier, holes included.

        The blocks' `place` is left for the caller to set.
        """
        popped, passed = self._front(tier, most, chunk)
        return self._advance(_only(tier, passed), _only(tier, sum_i32(popped.mask))), popped

    def pop_at_once(
        self, lowest: int, wanted: jax.Array, most: int, platform: str
    ) -> tuple[Self, Popped]:
        """Takes `wanted` blocks from tier `lowest` on, as a chunk of `most`, with no loop.

        It looks at the front of each ring, and at whole rings only if holes leave too few there.
        """
        available = jnp.where(iota(TIERS) >= lowest, self.live, 0)
        earlier = running_total(available) - available
        quota = jnp.clip(wanted - earlier, 0, available)

        def collect(chunk: int) -> tuple[jax.Array, jax.Array]:
            found, passed = jax.vmap(self._front, (0, 0, None))(iota(TIERS), quota, chunk)
            rank, nothing = earlier[:, None] + found.rank, jnp.full(most, NONE, jnp.int32)
            return at(nothing, rank, found.mask).set(found.blocks), passed

        near = min(chunk_size(platform, self.capacity) + most, self.capacity)
        blocks, passed = collect(near)
        if near < self.capacity:
            is_short, found = sum_i32(blocks != NONE) < wanted, (blocks, passed)
            blocks, passed = branch(is_short, lambda _: collect(self.capacity), found, platform)
        return self._advance(passed, quota), Popped(blocks, iota(most), blocks != NONE)

    def remove(self, blocks: jax.Array, mask: jax.Array) -> Self:
        """Takes blocks out of the middle. They may repeat, or be in no queue."""
        place = gather_clipped(self.place, blocks)
        queued = mask & (place >= 0)
        # A block that is named twice must be counted once. So each mention writes a different
        # negative number over it, and only the mention whose number stays is counted.
        hole = NONE - iota(len(blocks))
        rings = at(self.rings, place, queued).min(hole)
        counted = queued & (gather_clipped(rings, place) == hole)
        leaves = ((place // self.capacity)[:, None] == iota(TIERS)[None]) & counted[:, None]
        held = jnp.where(place >= KEPT * self.capacity, jnp.int32(HELD_AND_KEPT), NONE)
        return self.replace(
            rings=rings,
            place=at(self.place, blocks, counted).set(held),
            live=self.live - sum_i32(leaves, 0),
        )

    def with_room(self, platform: str) -> "Queues":
        """Queues in which any ring can take every block.

        Rings are compacted once they hold more holes than half the pool's blocks. Each hole comes
        from a hit, so the cost of compacting is a constant for each hit.
        """
        has_many_holes = self.span - self.live > self.capacity - len(self.place)
        compact = functools.partial(_compact, platform=platform)
        return branch(has_many_holes.any(), compact, self, platform)

    def max_pops(self, chunk: int) -> int:
        """The most calls of `pop` that it takes to pass over all the rings."""
        return TIERS * -(-self.capacity // chunk)

    def _front(self, tier: jax.Array, most: jax.Array, chunk: int) -> tuple[Popped, jax.Array]:
        """Up to `most` blocks in a tier's first `chunk` places, and how far the head may move."""
        ahead = iota(chunk)
        blocks = gather_clipped(
            self.rings, tier * self.capacity + (self.head[tier] + ahead) % self.capacity
        )
        inside = ahead < self.span[tier]
        live = inside & (blocks >= 0)
        rank = running_total(live) - live.astype(jnp.int32)
        return Popped(blocks, rank, live & (rank < most)), sum_i32(inside & (rank < most))

    def _advance(self, places: jax.Array, blocks: jax.Array) -> Self:
        """The queues once each tier has lost its first `places`, with so many `blocks` in them."""
        head = (self.head + places) % self.capacity
        return self.replace(head=head, span=self.span - places, live=self.live - blocks)


def _compact(queues: Queues, platform: str) -> Queues:
    """Closes the holes, by popping each findable tier whole and pushing its blocks back."""
    chunk = chunk_size(platform, queues.capacity) if loops_freely(platform) else queues.capacity

    def requeue(carry: tuple[Queues, jax.Array]) -> tuple[Queues, jax.Array]:
        queues, unvisited = carry
        tier = queues.replace(live=unvisited).next_tier(SPARE)
        # With the span cut short, `pop` does not reach the blocks that were already pushed back.
        rest, popped = queues.replace(span=unvisited).pop(tier, jnp.int32(chunk), chunk)
        queues = rest.replace(span=queues.span - (unvisited - rest.span))
        return queues.push(popped.blocks, tier, popped.mask), rest.span

    def is_unfinished(carry: tuple[Queues, jax.Array]) -> jax.Array:
        return carry[1][SPARE:].any()

    start = queues, queues.span
    if not loops_freely(platform):  # A chunk is a whole tier.
        return short_loop(TIERS - SPARE, lambda _, c: requeue(c), start, TIERS - SPARE, platform)[0]
    return while_loop(is_unfinished, requeue, start, max_steps=queues.max_pops(chunk))[0]


def _only(tier: jax.Array | int, value: jax.Array | int) -> jax.Array:
    """`int32[TIERS]`: `value` for one tier, and 0 for the others."""
    return jnp.where(iota(TIERS) == tier, jnp.int32(value), 0)
