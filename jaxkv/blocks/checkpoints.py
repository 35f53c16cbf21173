"""Checkpoints: who holds each snapshot of the recurrent layers' states, and under which digest.

A state is as large as a thousand tokens of K and V, so there are few checkpoints, in a pool of
their own. One is taken whenever a step ends on a block boundary. A sequence holds two, and lets
go of the others, which stay findable until they are evicted.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct

from jaxkv.blocks.pool import Pool
from jaxkv.loops import iota, running_total, sum_i32
from jaxkv.masked import NONE, at, gather_clipped

# The two checkpoints that a sequence holds.
SHARED = 0  # At the end of the prefix that it has in common with earlier requests.
LATEST = 1  # At the last boundary on which one of its steps has ended since.
HOLDS = 2


class Holds(NamedTuple):
    """The checkpoints of some sequences."""

    ids: jax.Array  # int32[B, HOLDS] NONE for none.
    boundaries: jax.Array  # int32[B, HOLDS] The blocks before each checkpoint.

    @classmethod
    def nothing(cls, rows: int) -> Self:
        return cls(jnp.full((rows, HOLDS), NONE, jnp.int32), jnp.zeros((rows, HOLDS), jnp.int32))

    @classmethod
    def of(cls, ids: jax.Array, boundaries: jax.Array) -> Self:
        """The same checkpoint in both places, for a mask to pick from."""
        return cls(jnp.stack([ids] * HOLDS, axis=1), jnp.stack([boundaries] * HOLDS, axis=1))


def only(which: jax.Array | int, mask: jax.Array) -> jax.Array:
    """`bool[B, HOLDS]`: SHARED or LATEST alone, in the rows under `mask[B]`."""
    return mask[:, None] & (iota(HOLDS)[None] == jnp.broadcast_to(which, mask.shape)[:, None])


class Checkpoints(struct.PyTreeNode):
    pool: Pool
    holds: Holds  # By slot.

    @classmethod
    def empty(cls, pool: Pool, max_seqs: int) -> Self:
        return cls(pool, Holds.nothing(max_seqs))

    def held_by(self, slots: jax.Array) -> Holds:
        return Holds(*(gather_clipped(field, slots) for field in self.holds))

    def exchange(
        self, slots: jax.Array, new: Holds, mask: jax.Array, spare: jax.Array | bool = False
    ) -> Self:
        """Under `mask[B, HOLDS]`, distinct slots hold `new` in place of what they held.

        A checkpoint that is let go is evicted before the others if it is `spare[B, HOLDS]`.
        """
        old = self.held_by(slots).ids
        mask, spare = (jnp.broadcast_to(flags, old.shape) for flags in (mask, spare))
        pool = self.pool.hold(new.ids.ravel(), (mask & (new.ids != NONE)).ravel())
        pool = pool.with_room().drop(old.ravel(), (mask & (old != NONE)).ravel(), spare.ravel())
        return self.replace(pool=pool)._with_holds(slots, new, mask)

    def record(
        self,
        slots: jax.Array,
        mask: jax.Array,
        boundaries: jax.Array,
        digests: jax.Array,
        public: jax.Array,
        spare: jax.Array,
    ) -> tuple[Self, jax.Array]:
        """Gives sequences a checkpoint where they stand now, as far as the pool has any.

        Args:
          slots: `int32[B]`, distinct under the mask.
          mask: `bool[B, HOLDS]`: the one hold that a row replaces, or none.
          boundaries: `int32[B]`: where the sequences stand.
          digests: `uint32[B, LANES]` of their tokens.
          public: `bool[B]`: whether a row may find other checkpoints, and let others find its own.
          spare: `bool[B, HOLDS]`: whether the checkpoint that is replaced is of little use.

        Returns:
          The checkpoints, and `int32[B]`: the one that each row's state must be copied to, or NONE.
        """
        wanted, rows = mask.any(axis=1), iota(len(slots))
        public &= wanted
        found = jnp.where(public, self.pool.index.find(digests), NONE)
        # Letting go comes first, so that a sequence can reuse its previous checkpoint.
        pool = (exchanged := self.exchange(slots, Holds.of(found, boundaries), mask, spare)).pool

        # Rows with equal tokens, such as greedy samples, share what the first of them takes.
        equal = (digests[:, None] == digests[None]).all(axis=2) & public[:, None] & public[None]
        leader = jnp.where(equal, rows[None], rows[:, None]).min(axis=1)
        is_new = wanted & (found == NONE)
        takes = is_new & (leader == rows)
        pool, taken = pool.take(jnp.minimum(sum_i32(takes), pool.idle), len(slots))
        targets = jnp.where(takes, gather_clipped(taken, running_total(takes) - 1), NONE)
        pool, _ = pool.publish(targets, digests, targets != NONE, public & (targets != NONE))
        ids = jnp.where(is_new, gather_clipped(targets, leader), NONE)
        pool = pool.hold(ids, (ids != NONE) & ~takes)
        holds = Holds.of(ids, boundaries), mask & is_new[:, None]
        return exchanged.replace(pool=pool)._with_holds(slots, *holds), targets

    def _with_holds(self, slots: jax.Array, new: Holds, mask: jax.Array) -> Self:
        index = slots[:, None], iota(HOLDS)[None]
        fields = (at(old, index, mask).set(x) for old, x in zip(self.holds, new, strict=True))
        return self.replace(holds=Holds(*fields))
