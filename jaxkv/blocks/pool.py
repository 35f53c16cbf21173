"""The pool of blocks: who may take one, share one, and find one.

A block is *held* while its reference count is positive, and otherwise waits in a queue. It is
*findable* while the index lists it. The two are independent.
"""

from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
from flax import struct

from jaxkv.blocks.index import Index
from jaxkv.blocks.queues import BLANK, CACHED, SPARE, Popped, Queues
from jaxkv.loops import State, chunk_size, count, iota, while_loop
from jaxkv.masked import NONE, at, peek


class Pool(struct.PyTreeNode):
    refcount: jax.Array  # int32[N]
    tokens: jax.Array  # int32[N, block_size]
    group: jax.Array  # int32[N] The layer group of a findable block.
    last_used: jax.Array  # uint32[N] The clock when a sequence last took, shared or dropped it.
    clock: jax.Array  # uint32[] Wraps round; the order of eviction does not rest on it.
    index: Index
    queues: Queues

    @classmethod
    def all_blank(cls, num_blocks: int, block_size: int) -> Self:
        return cls(
            refcount=jnp.zeros(num_blocks, jnp.int32),
            tokens=jnp.zeros((num_blocks, block_size), jnp.int32),
            group=jnp.zeros(num_blocks, jnp.int32),
            last_used=jnp.zeros(num_blocks, jnp.uint32),
            clock=jnp.zeros((), jnp.uint32),
            index=Index.empty(num_blocks),
            queues=Queues.all_blank(num_blocks),
        )

    @property
    def idle(self) -> jax.Array:
        """The blocks that nobody holds."""
        return count(self.queues.live)

    @property
    def cached(self) -> jax.Array:
        """The idle blocks that are findable."""
        return count(self.queues.live[SPARE:])

    def find(self, digests: jax.Array, tokens: jax.Array) -> jax.Array:
        """The block with each digest and exactly those `tokens[C, block_size]`, or NONE."""
        blocks = self.index.find(digests)
        return jnp.where(self.contains(blocks, tokens), blocks, NONE)

    def contains(self, blocks: jax.Array, tokens: jax.Array) -> jax.Array:
        return (peek(self.tokens, blocks) == tokens).all(axis=-1)

    def take(self, wanted: jax.Array, most: int, chunk: int) -> tuple[Self, jax.Array]:
        """Holds the `wanted` idle blocks that are next in line: the first of `int32[most]`."""

        def claim(state: tuple[Self, jax.Array], popped: Popped) -> tuple[Self, jax.Array]:
            pool, taken = state
            blocks, rank, mask = popped
            pool = pool.replace(
                refcount=at(pool.refcount, blocks, mask).set(1),
                index=pool.index.remove(blocks, mask),
                queues=pool.queues.replace(place=at(pool.queues.place, blocks, mask).set(NONE)),
            )
            return pool._touched(blocks, mask), at(taken, rank, mask).set(blocks)

        return self._drain(BLANK, wanted, chunk, claim, jnp.full(most, NONE, jnp.int32))

    def hold(self, blocks: jax.Array, mask: jax.Array) -> Self:
        """Adds a reference to blocks, held or idle. They may repeat."""
        return self.replace(
            refcount=at(self.refcount, blocks, mask).add(1),
            queues=self.queues.remove(blocks, mask),
        )._touched(blocks, mask)

    def drop(self, blocks: jax.Array, mask: jax.Array, spare: jax.Array | bool = False) -> Self:
        """Removes a reference from blocks, in order, and queues those that lose their last.

        They may repeat. Unless all are unfindable, the queues must be `with_room`.
        """
        refcount = at(self.refcount, blocks, mask).add(-1)
        freed = mask & (peek(refcount, blocks) == 0)
        # A repeated block is freed at its last mention. Its unused place serves to find that.
        order = iota(len(blocks))
        place = at(self.queues.place, blocks, freed).max(order)
        freed &= peek(place, blocks) == order
        findable = peek(self.index.entry, blocks) != NONE
        tier = jnp.where(findable, jnp.where(spare, SPARE, CACHED), BLANK)
        queues = self.queues.replace(place=place).push(blocks, tier, freed)
        return self.replace(refcount=refcount, queues=queues)._touched(blocks, mask)

    def blank(self, wanted: jax.Array) -> Self:
        """Blanks the `wanted` cached blocks that are next in line."""

        def forget(state: tuple[Self, None], popped: Popped) -> tuple[Self, None]:
            pool, (blocks, _, mask) = state[0], popped
            index, queues = pool.index.remove(blocks, mask), pool.queues.push(blocks, BLANK, mask)
            return pool.replace(index=index, queues=queues), None

        return self._drain(SPARE, wanted, chunk_size(len(self.refcount)), forget, None)[0]

    def next_to_blank(self, most: int) -> jax.Array:
        """`int32[most]`: the cached blocks that are next in line, then NONE."""

        def note(state: tuple[Self, jax.Array], popped: Popped) -> tuple[Self, jax.Array]:
            return state[0], at(state[1], popped.rank, popped.mask).set(popped.blocks)

        wanted, order = jnp.minimum(self.cached, most), jnp.full(most, NONE, jnp.int32)
        return self._drain(SPARE, wanted, chunk_size(len(self.refcount)), note, order)[1]

    def _drain(
        self,
        lowest: int,
        wanted: jax.Array,
        chunk: int,
        visit: Callable[[tuple[Self, State], Popped], tuple[Self, State]],
        result: State,
    ) -> tuple[Self, State]:
        """Pops and visits `wanted` blocks, which the tiers from `lowest` on must have."""

        def turn(carry: tuple[jax.Array, Self, State]) -> tuple[jax.Array, Self, State]:
            got, pool, result = carry
            queues, popped = pool.queues.pop(pool.queues.next_tier(lowest), wanted - got, chunk)
            popped = popped._replace(rank=got + popped.rank)
            return got + count(popped.mask), *visit((pool.replace(queues=queues), result), popped)

        return while_loop(lambda c: c[0] < wanted, turn, (jnp.int32(0), self, result))[1:]

    def _touched(self, blocks: jax.Array, mask: jax.Array) -> Self:
        clock = self.clock + 1
        return self.replace(clock=clock, last_used=at(self.last_used, blocks, mask).set(clock))
