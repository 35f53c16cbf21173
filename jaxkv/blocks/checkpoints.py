"""Checkpoints: who holds each snapshot of the recurrent layers' states, and under which digest.

A state is as large as a thousand tokens of K and V, so there are few checkpoints, in a pool of
their own. One is taken whenever a step ends on a block boundary. A sequence holds up to three: its
latest, the one at its prompt's end, and the one at its *junction*, where its prompt parts from
earlier ones. Those that it lets go stay findable until they are evicted.

For example, a prompt ends in logical block 10, and parts from earlier prompts at boundary 6. Its
prefill stops at boundaries 4, 6 and 10, and it then decodes past 11 and 12. It now holds 6 as its
junction, 10 as its prompt's end and 12 as its latest. Those at 4 and 11 were only passed, so they
are the first to be evicted. On release, 12 becomes a point where the next turn may resume.

The others go by what they save, as in GreedyDual. A checkpoint's *cost* is the blocks that a
request would compute again without it: 6, 4 and 2 in the example. When it is let go, its *priority*
becomes the *floor* plus its cost times its uses. The lowest priority is evicted and becomes the
floor, so that a costly checkpoint which nobody uses goes in the end.
"""

import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct

from jaxkv._xla.loops import branch, iota, running_total, sum_i32
from jaxkv._xla.masked import NONE, at, at_least_two, gather_clipped, put_rows, take_rows
from jaxkv.blocks.pool import Pool
from jaxkv.blocks.queues import CACHED, SPARE, TIERS

# A sequence has three holds, each on one checkpoint or none. It releases them in this order.
AT_PROMPT_END, AT_LATEST, AT_JUNCTION = range(3)
HOLDS = 3

# A checkpoint's role: what is known of its use. It only ever rises.
PASSED = 0  # A step happened to end there. Once nobody holds it, it is the first to be evicted.
RESUME_POINT = 1  # A prompt or a sequence has ended there, or a request has hit it.
JUNCTION = 2  # Prompts part there, so every request that starts from it keeps it held.

# Blocks that are added to every cost. Without them, the cheap checkpoints of recent requests give
# way to costly old ones whose blocks have been evicted since.
BASE_COST = 4
MOST_USES = 16  # More would let what was once popular crowd out what is popular now.
MOST_CREDIT = 2**23  # The most that a priority stands above the floor.


class Holds(NamedTuple):
    """The checkpoints of some sequences."""

    ids: jax.Array  # int32[B, HOLDS] NONE for none.
    boundaries: jax.Array  # int32[B, HOLDS] The blocks before each checkpoint.

    @classmethod
    def nothing(cls, rows: int) -> Self:
        return cls(jnp.full((rows, HOLDS), NONE, jnp.int32), jnp.zeros((rows, HOLDS), jnp.int32))

    def with_hold(self, ids: jax.Array, boundaries: jax.Array, hold: jax.Array | int) -> "Holds":
        """These holds, with one checkpoint of each row, `ids[B]`, put in its `hold`."""
        here = _one_hot(jnp.broadcast_to(hold, ids.shape))
        return Holds(
            jnp.where(here, ids[:, None], self.ids),
            jnp.where(here, boundaries[:, None], self.boundaries),
        )


def _one_hot(hold: jax.Array) -> jax.Array:
    """`bool[B, HOLDS]`: true at each row's `hold[B]`."""
    return iota(HOLDS)[None] == hold[:, None]


class Checkpoints(struct.PyTreeNode):
    pool: Pool
    role: jax.Array  # int32[num_checkpoints] PASSED, RESUME_POINT or JUNCTION.
    cost: jax.Array  # int32[num_checkpoints]
    uses: jax.Array  # int32[num_checkpoints] One for taking it, or two at a junction, and its hits.
    priority: jax.Array  # int32[num_checkpoints] Wraps round, as the floor does.
    floor: jax.Array  # int32[]
    holds: Holds  # By slot.

    @classmethod
    def empty(cls, pool: Pool, max_seqs: int) -> Self:
        role, cost, uses, priority = (jnp.zeros(pool.size, jnp.int32) for _ in range(4))
        return cls(pool, role, cost, uses, priority, jnp.int32(0), Holds.nothing(max_seqs))

    def held_by(self, slots: jax.Array) -> Holds:
        return take_rows(self.holds, slots)

    def credit(self, ids: jax.Array) -> jax.Array:
        """How far the priorities of idle checkpoints stand above the floor."""
        return jnp.clip(gather_clipped(self.priority, ids) - self.floor, 0, MOST_CREDIT)

    @functools.partial(jax.jit, static_argnames=("most", "lowest_tier"))
    def eviction_order(self, most: int, lowest_tier: int = SPARE) -> jax.Array:
        """As the pool's, but the ordinary ones go by priority, and by age only among equals."""
        ids = self.pool.eviction_order(max(self.pool.size, most), lowest_tier)
        tier = jnp.where(ids == NONE, TIERS, self.pool.queues.tier_of(ids))
        rank = jnp.where(tier == CACHED, self.credit(ids), (tier - CACHED) * 2 * MOST_CREDIT)
        # A CPU has a quick `top_k` only for floats. Positive ones are in the order of their bits.
        return ids[jax.lax.top_k((2**30 - rank).view(jnp.float32), most)[1]]

    def take(self, wanted: jax.Array, most: int) -> tuple[Self, jax.Array]:
        """As `Pool.take`, in this `eviction_order`. Call the pool's `with_room` beforehand."""
        pool = self.pool
        short = jnp.minimum(wanted - pool.blank - pool.spare, pool.queues.live[CACHED])

        def demote(before: Self) -> Self:
            ids, mask = before.eviction_order(max(most, 2), CACHED), iota(max(most, 2)) < short
            floor = before.floor + jnp.where(mask, before.credit(ids), 0).max()
            return before.replace(pool=before.pool.demote(ids, mask), floor=floor)

        # This looks at every checkpoint. A decoding row seldom needs it, as it reuses a spare one.
        ready = branch(short > 0, demote, self, pool.platform)
        pool, taken = ready.pool.take(wanted, most)
        return ready.replace(pool=pool), taken

    def drop(self, ids: jax.Array, mask: jax.Array) -> Self:
        """As `Pool.drop`, which also gives the checkpoints their priorities."""
        role, cost, uses = take_rows((self.role, self.cost, self.uses), ids)
        saving = jnp.minimum(cost + BASE_COST, MOST_CREDIT // MOST_USES) * uses.clip(1, MOST_USES)
        return self.replace(
            pool=self.pool.drop(ids, mask, spare=role == PASSED),
            priority=at(self.priority, ids, mask).set(self.floor + saving),
        )

    def start(
        self, slots: jax.Array, found: jax.Array, hit: jax.Array, prompt_end: jax.Array
    ) -> tuple[Self, jax.Array]:
        """Lets new sequences hold the checkpoints that they hit. Also returns those, or NONE.

        Args:
          slots: `int32[B]`, distinct where there is a hit.
          found: `int32[B, logical blocks]`: the checkpoint at the end of each block of the prompt.
          hit, prompt_end: `int32[B]` boundaries.
        """

        def ending_at(boundary: jax.Array) -> jax.Array:
            ids = gather_clipped(found, (iota(len(found)), boundary - 1))
            return jnp.where(boundary > 0, ids, NONE)

        ids, boundary = ending_at(hit), iota(found.shape[1])[None] + 1
        is_hit, hits = at_least_two(ids != NONE, ids)
        promoted = self._promote(ids, RESUME_POINT).replace(uses=at(self.uses, hits, is_hit).add(1))
        is_junction = (found != NONE) & (gather_clipped(promoted.role, found) == JUNCTION)
        junction = jnp.where(is_junction & (boundary <= hit[:, None]), boundary, 0).max(axis=1)
        # A repeated prompt, such as a sample that waited for a slot, keeps its junction held as the
        # first did. A conversation's next turn has moved on from it.
        junction = jnp.where((junction == hit) | (hit == prompt_end), junction, 0)
        new = Holds.nothing(len(slots)).with_hold(ending_at(junction), junction, AT_JUNCTION)
        new = new.with_hold(ids, hit, jnp.where(hit == prompt_end, AT_PROMPT_END, AT_LATEST))
        return promoted.exchange(slots, new, hit[:, None] > 0), ids

    def record(
        self,
        slots: jax.Array,
        mask: jax.Array,
        boundaries: jax.Array,
        hit: jax.Array,
        hold: jax.Array,
        digests: jax.Array,
        public: jax.Array,
    ) -> tuple[Self, jax.Array, jax.Array]:
        """Gives sequences a checkpoint where they stand now, as far as the pool has any.

        Args:
          slots: `int32[B]`, distinct under `mask[B]`.
          boundaries, hit: `int32[B]`: where the sequences stand, and where they started.
          hold: `int32[B]`: the hold that gets the new checkpoint. The latest is let go in any case.
          digests: `uint32[B, LANES]` of their tokens.
          public: `bool[B]`: whether a row may find other checkpoints, and let others find its own.

        Returns:
          The checkpoints; `int32[B]`: the one that each row's state must be copied to, or NONE; and
          how many were evicted.
        """
        rows, nothing, public = iota(len(slots)), Holds.nothing(len(slots)), public & mask
        found = jnp.where(public, self.pool.index.find(digests), NONE)
        # Letting go comes first, so that a sequence can reuse its previous checkpoint.
        replaced = mask[:, None] & (_one_hot(hold) | _one_hot(jnp.full_like(hold, AT_LATEST)))
        exchanged = self.exchange(slots, nothing.with_hold(found, boundaries, hold), replaced)

        # Rows with equal tokens, such as greedy samples, share what the first of them takes.
        equal = (digests[:, None] == digests[None]).all(axis=2) & public[:, None] & public[None]
        leader = jnp.where(equal, rows[None], rows[:, None]).min(axis=1)
        is_new = mask & (found == NONE)
        takes = is_new & (leader == rows)
        wanted = jnp.minimum(sum_i32(takes), exchanged.pool.idle)
        evicted = jnp.maximum(wanted - exchanged.pool.blank, 0)
        exchanged, taken = exchanged.take(wanted, len(slots))
        targets = jnp.where(takes, gather_clipped(taken, running_total(takes) - 1), NONE)
        pool, _ = exchanged.pool.publish(
            targets, digests, targets != NONE, public & (targets != NONE)
        )
        ids = jnp.where(is_new, gather_clipped(targets, leader), found)
        pool = pool.hold(ids, is_new & ~takes & (ids != NONE))

        held = exchanged.held_by(slots)
        earlier = jnp.column_stack([jnp.where(held.ids == NONE, 0, held.boundaries), hit])
        previous = jnp.where(earlier < boundaries[:, None], earlier, 0).max(axis=1)
        fresh = PASSED, boundaries - previous, jnp.where(hold == AT_JUNCTION, jnp.int32(2), 1)
        before = exchanged.role, exchanged.cost, exchanged.uses
        role, cost, uses = put_rows(before, targets, targets != NONE, fresh)
        earned = jnp.select([hold == AT_JUNCTION, hold == AT_PROMPT_END], [JUNCTION, RESUME_POINT])
        recorded = exchanged.replace(pool=pool, role=role, cost=cost, uses=uses)
        recorded = recorded._promote(ids, earned.astype(jnp.int32))
        new = nothing.with_hold(ids, boundaries, hold)
        return recorded._with_holds(slots, new, replaced), targets, evicted

    def rewind(
        self, slots: jax.Array, mask: jax.Array, ids: jax.Array, boundaries: jax.Array
    ) -> Self:
        """Makes `ids[B]` the sequences' latest checkpoints, and lets go of any past them."""
        is_past = self.held_by(slots).boundaries > boundaries[:, None]
        replaced = mask[:, None] & (is_past | _one_hot(jnp.full_like(ids, AT_LATEST)))
        new = Holds.nothing(len(slots)).with_hold(ids, boundaries, AT_LATEST)
        return self.exchange(slots, new, replaced)

    def release(self, slots: jax.Array, mask: jax.Array, keep: jax.Array | None = None) -> Self:
        """Lets go of all that ending sequences hold. Their next turns resume at their latest."""
        held = jnp.where(mask[:, None], self.held_by(slots).ids, NONE).ravel()
        promoted = self._promote(held, RESUME_POINT)
        if keep is not None:
            is_kept = jnp.repeat(keep, HOLDS) & (held != NONE)
            promoted = promoted.replace(pool=promoted.pool.keep(held, is_kept))
        return promoted.exchange(slots, Holds.nothing(len(slots)), mask[:, None])

    def exchange(self, slots: jax.Array, new: Holds, mask: jax.Array) -> Self:
        """Under `mask[B, HOLDS]`, distinct slots hold `new` in place of what they held."""
        mask = jnp.broadcast_to(mask, new.ids.shape)

        def swap(before: Self) -> Self:
            old, ids = before.held_by(slots).ids.ravel(), new.ids.ravel()
            pool = before.pool.hold(ids, mask.ravel() & (ids != NONE)).with_room()
            dropped = before.replace(pool=pool).drop(old, mask.ravel() & (old != NONE))
            return dropped._with_holds(slots, new, mask)

        # The branch also keeps XLA from moving these reads past a later call's writes.
        return branch(mask.any(), swap, self, self.pool.platform)

    def _promote(self, ids: jax.Array, role: jax.Array | int) -> Self:
        """Raises the roles of checkpoints to at least `role`. Skips NONE."""
        mask, (ids, role) = at_least_two(ids != NONE, (ids, jnp.full_like(ids, role)))
        return self.replace(role=at(self.role, ids, mask).max(role))

    def _with_holds(self, slots: jax.Array, new: Holds, mask: jax.Array) -> Self:
        """Sets holds under `mask[B, HOLDS]`, and leaves the reference counts to the caller."""
        index = slots[:, None], iota(HOLDS)[None]
        fields = (at(old, index, mask).set(x) for old, x in zip(self.holds, new, strict=True))
        return self.replace(holds=Holds(*fields))
