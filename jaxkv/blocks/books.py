"""The whole bookkeeping state: the pool, the sequences that use it, and the running totals."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import ArrayLike

from jaxkv.blocks.digest import LANES
from jaxkv.blocks.pool import Pool
from jaxkv.blocks.queues import BLANK
from jaxkv.config import CacheConfig, first_visible, groups_of, table_width
from jaxkv.masked import NONE, at

TOTALS = ("prompt_tokens", "hit_tokens", "evictions", "refusals")
RESUME_POINTS = 3


class Sequences(struct.PyTreeNode):
    """A part-filled block is always private and unfindable, so appending never has to copy."""

    tables: jax.Array  # int32[S, G, M] Number to block; NONE where trimmed or not yet reached.
    first: jax.Array  # int32[S, G] The lowest number that has not been trimmed.
    length: jax.Array  # int32[S] Committed tokens; NONE for an empty slot.
    pending: jax.Array  # int32[S] Tokens of the open step; 0 if there is none.
    serial: jax.Array  # uint32[S] Counts the slot's steps, so that an old step is known as such.
    seed: jax.Array  # uint32[S, LANES] The digest of the empty prefix, under the salt.
    digest: jax.Array  # uint32[S, LANES] The digest of the full blocks.
    publishes: jax.Array  # bool[S] Whether blocks become findable as they fill.
    resume: jax.Array  # int32[S, RESUME_POINTS] Numbers at which later requests may well resume.

    @classmethod
    def empty(cls, config: CacheConfig) -> Self:
        slots, groups = config.max_seqs, len(groups_of(config))
        return cls(
            tables=jnp.full((slots, groups, table_width(config)), NONE, jnp.int32),
            first=jnp.zeros((slots, groups), jnp.int32),
            length=jnp.full(slots, NONE, jnp.int32),
            pending=jnp.zeros(slots, jnp.int32),
            serial=jnp.zeros(slots, jnp.uint32),
            seed=jnp.zeros((slots, LANES), jnp.uint32),
            digest=jnp.zeros((slots, LANES), jnp.uint32),
            publishes=jnp.zeros(slots, bool),
            resume=jnp.zeros((slots, RESUME_POINTS), jnp.int32),
        )


class Books(struct.PyTreeNode):
    pool: Pool
    seqs: Sequences
    totals: jax.Array  # uint32[len(TOTALS), 2] The low and high words of each.
    key: jax.Array  # uint32[LANES] Of the digests.
    config: CacheConfig = struct.field(pytree_node=False)

    @classmethod
    def empty(cls, config: CacheConfig, key: jax.Array) -> Self:
        pool = Pool.all_blank(config.num_blocks, config.block_size)
        totals = jnp.zeros((len(TOTALS), 2), jnp.uint32)
        return cls(pool, Sequences.empty(config), totals, key, config)

    @property
    def groups(self) -> int:
        return len(groups_of(self.config))

    @property
    def has_windows(self) -> bool:
        return min(groups_of(self.config).windows) <= self.config.max_seq_len

    def blocks_for(self, length: jax.Array) -> jax.Array:
        """The numbers that `length` tokens touch. An empty slot's NONE gives 0."""
        return (jnp.maximum(length, 0) + self.config.block_size - 1) // self.config.block_size

    def first_needed(self, length: jax.Array) -> jax.Array:
        """`int32[..., G]`: the lowest number that each group needs to go on from `length`."""
        windows = np.array(groups_of(self.config).windows, np.int32)
        windows = windows.reshape((1,) * length.ndim + (-1,))
        return first_visible(length[..., None], windows) // self.config.block_size

    def with_seqs(self, slots: jax.Array, mask: jax.Array, **fields: ArrayLike) -> Self:
        """Sets fields of the distinct slots under the mask."""
        updated = {
            name: at(getattr(self.seqs, name), slots, mask).set(values)
            for name, values in fields.items()
        }
        return self.replace(seqs=self.seqs.replace(**updated))

    def with_entries(
        self, cells: tuple[jax.Array, jax.Array, jax.Array], mask: jax.Array, blocks: ArrayLike
    ) -> Self:
        """Sets the tables at each (slot, group, number) under the mask."""
        tables = at(self.seqs.tables, cells, mask).set(blocks)
        return self.replace(seqs=self.seqs.replace(tables=tables))

    def take(self, wanted: jax.Array, most: int, chunk: int) -> tuple[Self, jax.Array]:
        """`Pool.take`, with the evictions counted."""
        evicted = jnp.maximum(wanted - self.pool.queues.live[BLANK], 0)
        pool, blocks = self.pool.take(wanted, most, chunk)
        return self.replace(pool=pool).tally(evictions=evicted), blocks

    def tally(self, **amounts: jax.Array) -> Self:
        """Adds to the running totals, with a carry, as there is no int64."""
        added = jnp.stack([jnp.uint32(amounts.get(name, 0)) for name in TOTALS])
        low = self.totals[:, 0] + added
        high = self.totals[:, 1] + (low < added).astype(jnp.uint32)
        return self.replace(totals=jnp.stack([low, high], axis=1))


def exact_total(totals: ArrayLike, name: str) -> Any:
    """One of the running totals, on the host: an int, or int64 where they are stacked."""
    words = np.asarray(totals)[..., TOTALS.index(name), :].astype(np.int64)
    total = words[..., 1] << 32 | words[..., 0]
    return total if total.ndim else int(total)
