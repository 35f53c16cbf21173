"""An allocator with reference counts, a prefix index and LRU eviction.

A block is *held* while its reference count is positive, and otherwise waits in a queue. It is
*findable* while the index lists it. The two are independent. The pool does not know what its
blocks contain: one pool hands out the blocks of K and V, and another the checkpoints.

A *kept* block is evicted after all others, whoever uses it in the meantime. It becomes an ordinary
one again when newer kept blocks crowd it out, or when nobody has used it between two *reviews*.
"""

import functools
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
from flax import struct

from jaxkv._xla.loops import (
    Carry,
    Items,
    branch,
    chunk_size,
    for_items,
    iota,
    loops_freely,
    sum_i32,
    while_loop,
)
from jaxkv._xla.masked import NONE, after_reading, at, gather_clipped
from jaxkv.blocks.index import Index
from jaxkv.blocks.queues import BLANK, CACHED, HELD_AND_KEPT, KEPT, SPARE, Popped, Queues


class Pool(struct.PyTreeNode):
    refcount: jax.Array  # int32[num_blocks]
    last_used: jax.Array  # uint32[num_blocks] The clock when it was last taken, shared or dropped.
    clock: jax.Array  # uint32[] Wraps round; the order of eviction does not rest on it.
    reviewed: jax.Array  # uint32[2] The cache's evictions and the clock, at the last review.
    index: Index
    queues: Queues
    platform: str = struct.field(pytree_node=False)  # What the loops are sized for.

    @classmethod
    def all_blank(cls, num_blocks: int, platform: str, usable: jax.Array | None = None) -> Self:
        """With `usable`, the pool acts as one of that size, so one program can try many sizes."""
        return cls(
            refcount=jnp.zeros(num_blocks, jnp.int32),
            last_used=jnp.zeros(num_blocks, jnp.uint32),
            clock=jnp.zeros((), jnp.uint32),
            reviewed=jnp.zeros(2, jnp.uint32),
            index=Index.empty(num_blocks),
            queues=Queues.all_blank(num_blocks, num_blocks if usable is None else usable),
            platform=platform,
        )

    @property
    def size(self) -> int:
        return len(self.refcount)

    @property
    def idle(self) -> jax.Array:
        """The blocks that nobody holds."""
        return sum_i32(self.queues.live)

    @property
    def blank(self) -> jax.Array:
        """The idle blocks that are not findable."""
        return self.queues.live[BLANK]

    @property
    def cached(self) -> jax.Array:
        """The idle blocks that are findable."""
        return sum_i32(self.queues.live[SPARE:])

    @property
    def spare(self) -> jax.Array:
        """The cached blocks that are evicted before all others."""
        return self.queues.live[SPARE]

    @property
    def kept(self) -> jax.Array:
        """The cached blocks that are evicted after all others."""
        return self.queues.live[KEPT]

    def is_findable(self, blocks: jax.Array) -> jax.Array:
        return gather_clipped(self.index.entry, blocks) != NONE

    def take(
        self, wanted: jax.Array, most: int, usual: int | None = None
    ) -> tuple[Self, jax.Array]:
        """Allocates the `wanted` idle blocks that are next in line, evicting what they cache.

        Returns the pool, and `int32[most]`: the blocks, padded with NONE. `most` bounds `wanted`,
        and `usual` is a number that it seldom passes.
        """

        def claim(carry: tuple[Self, jax.Array], popped: Popped) -> tuple[Self, jax.Array]:
            pool, taken = carry
            blocks, rank, mask = popped
            pool = pool.replace(
                refcount=at(pool.refcount, blocks, mask).set(1),
                index=pool.index.remove(blocks, mask),
                queues=pool.queues.replace(place=at(pool.queues.place, blocks, mask).set(NONE)),
            )
            return pool._touch(blocks, mask), at(taken, rank, mask).set(blocks)

        nothing = jnp.full(most, NONE, jnp.int32)
        return self._drain(BLANK, wanted, claim, nothing, most, usual)

    def hold(self, blocks: jax.Array, mask: jax.Array) -> Self:
        """Adds a reference to blocks, held or idle. They may repeat."""
        return self.replace(
            refcount=at(self.refcount, blocks, mask).add(1),
            queues=self.queues.remove(blocks, mask),
        )._touch(blocks, mask)

    def keep(self, blocks: jax.Array, mask: jax.Array) -> Self:
        """Marks held blocks as kept."""
        place = at(self.queues.place, blocks, mask).set(HELD_AND_KEPT)
        return self.replace(queues=self.queues.replace(place=place))

    def drop(self, blocks: jax.Array, mask: jax.Array, spare: jax.Array | bool = False) -> Self:
        """Removes a reference from blocks, in order, and queues those that lose their last.

        They may repeat. Findable ones under `spare` join the tier that is evicted first, if they
        are not kept. Unless all are unfindable, call `with_room` once beforehand.
        """
        refcount = at(self.refcount, blocks, mask).add(-1)
        freed = mask & (gather_clipped(refcount, blocks) == 0)
        # A block that is named twice must join its queue once, at its last mention. A held block
        # is in no queue, so its `place` serves as scratch space to find that mention.
        mention, marks = iota(len(blocks)), gather_clipped(self.queues.place, blocks)
        place = at(self.queues.place, blocks, after_reading(marks, freed)).max(mention)
        freed &= gather_clipped(place, blocks) == mention
        tier = jnp.where(marks == HELD_AND_KEPT, KEPT, jnp.where(spare, SPARE, CACHED))
        tier = jnp.where(self.is_findable(blocks), tier, BLANK)
        queues = self.queues.replace(place=place).push(blocks, tier, freed)
        return self.replace(refcount=refcount, queues=queues)._touch(blocks, mask)

    def with_room(self) -> Self:
        """The pool, with room in its queues for any number of calls of `drop`."""
        return self.replace(queues=self.queues.with_room(self.platform))

    def demote(self, blocks: jax.Array, mask: jax.Array) -> Self:
        """Makes distinct cached blocks spare. Call `with_room` once beforehand."""
        return self.replace(queues=self.queues.remove(blocks, mask).push(blocks, SPARE, mask))

    def limit_kept(self, evictions: jax.Array, period: int) -> Self:
        """Makes the oldest kept blocks ordinary ones, so that they leave a quarter of the pool.

        So it does with the unused ones, if the cache's `evictions` have grown by `period` since
        the last review. They join the newest of the others: with all kept, the order is LRU's.
        """
        is_due = evictions - self.reviewed[0] >= period
        excess = self.kept - (self.size - self.size // 4)

        def review(carry: tuple[Self, jax.Array]) -> tuple[Self, jax.Array]:
            pool, excess = carry

            def count(unused: jax.Array, items: Items) -> jax.Array:
                age = pool.clock - gather_clipped(pool.last_used, items.nth)
                is_kept = items.mask & (pool.queues.tier_of(items.nth) == KEPT)
                return unused + sum_i32(is_kept & (age >= pool.clock - pool.reviewed[1]))

            every = jnp.full(1, pool.size, jnp.int32)
            unused = for_items(every, count, jnp.int32(0), platform=pool.platform, most=pool.size)
            reviewed = jnp.stack([evictions, pool.clock])
            return pool.replace(reviewed=reviewed), jnp.maximum(excess, unused)

        def requeue(carry: tuple[Self, None], popped: Popped) -> tuple[Self, None]:
            queues = carry[0].queues.push(popped.blocks, CACHED, popped.mask)
            return carry[0].replace(queues=queues), None

        def limit(pool: Self) -> Self:
            start = pool.with_room(), jnp.maximum(excess, 0)
            pool, count = branch(is_due, review, start, pool.platform)
            return pool._drain(KEPT, count, requeue, None, pool.size)[0]

        return branch(is_due | (excess > 0), limit, self, self.platform)

    def publish(
        self, blocks: jax.Array, digests: jax.Array, filled: jax.Array, public: jax.Array
    ) -> tuple[Self, jax.Array]:
        """Gives the `filled` blocks their digests, and makes the `public` ones findable.

        Returns the block now found under each public digest. That is another block where the
        pool had a duplicate already, and NONE where the index had no room.
        """
        recorded = self.index.record(blocks, digests, filled)
        index, owner = recorded.insert(blocks, digests, public, self.platform)
        return self.replace(index=index), owner

    def unpublish(self, blocks: jax.Array, mask: jax.Array) -> Self:
        """Makes held blocks unfindable."""
        return self.replace(index=self.index.remove(blocks, mask))

    def evict(self, wanted: jax.Array) -> Self:
        """Makes the `wanted` cached blocks that are next in line blank."""

        def forget(carry: tuple[Self, None], popped: Popped) -> tuple[Self, None]:
            pool, (blocks, _, mask) = carry[0], popped
            index, queues = pool.index.remove(blocks, mask), pool.queues.push(blocks, BLANK, mask)
            return pool.replace(index=index, queues=queues), None

        return self._drain(SPARE, wanted, forget, None, self.size)[0]

    def invalidate(self) -> Self:
        """Blanks every cached block, and makes the held ones unfindable."""
        pool = self.evict(self.cached)
        return pool.replace(index=pool.index.cleared())

    @functools.partial(jax.jit, static_argnames=("most", "lowest_tier"))
    def eviction_order(self, most: int, lowest_tier: int = SPARE) -> jax.Array:
        """`int32[most]`: the blocks that are next in line from a tier on, padded with NONE."""

        def note(carry: tuple[Self, jax.Array], popped: Popped) -> tuple[Self, jax.Array]:
            return carry[0], at(carry[1], popped.rank, popped.mask).set(popped.blocks)

        wanted = jnp.minimum(sum_i32(self.queues.live[lowest_tier:]), most)
        order = jnp.full(most, NONE, jnp.int32)
        return self._drain(lowest_tier, wanted, note, order, min(most, self.size))[1]

    def _drain(
        self,
        lowest_tier: int,
        wanted: jax.Array,
        visit: Callable[[tuple[Self, Carry], Popped], tuple[Self, Carry]],
        result: Carry,
        most: int,
        usual: int | None = None,
    ) -> tuple[Self, Carry]:
        """Pops `wanted` blocks, a chunk of the rings at a time, and hands each chunk to `visit`.

        Args:
          lowest_tier: The tier to start from. It and the later ones must have enough blocks.
          wanted: `int32[]`.
          visit: Updates the pool and `result`. A block's `rank` counts from the very first one.
          result: What the caller collects.
          most, usual: A bound on `wanted`, and a number that it seldom passes.
        """
        if not loops_freely(self.platform):
            queues, popped = self.queues.pop_at_once(
                lowest_tier, wanted, max(most, 2), self.platform
            )
            return visit((self.replace(queues=queues), result), popped)
        chunk = chunk_size(self.platform, most, usual)

        def body(carry: tuple[jax.Array, Self, Carry]) -> tuple[jax.Array, Self, Carry]:
            got, pool, result = carry
            tier = pool.queues.next_tier(lowest_tier)
            queues, popped = pool.queues.pop(tier, wanted - got, chunk)
            popped = popped._replace(rank=got + popped.rank)
            return got + sum_i32(popped.mask), *visit((pool.replace(queues=queues), result), popped)

        start, pops = (jnp.int32(0), self, result), self.queues.max_pops(chunk)
        return while_loop(lambda carry: carry[0] < wanted, body, start, max_steps=pops)[1:]

    def _touch(self, blocks: jax.Array, mask: jax.Array) -> Self:
        """Advances the clock, and sets the blocks' LRU counters to it."""
        clock = self.clock + 1
        return self.replace(clock=clock, last_used=at(self.last_used, blocks, mask).set(clock))
