"""The whole bookkeeping state: the pools, the sequences that use them, and the running totals."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import ArrayLike

from jaxkv._xla.cpu_threads import gather_rows
from jaxkv._xla.loops import iota
from jaxkv._xla.masked import NONE, at, gather_clipped
from jaxkv.blocks import digest
from jaxkv.blocks.checkpoints import Checkpoints
from jaxkv.blocks.digest import LANES
from jaxkv.blocks.latest_model import LatestModel
from jaxkv.blocks.pool import Pool
from jaxkv.config import CacheConfig, checkpoint_count, gaps_shape, groups_of, table_width

TOTALS = (
    *("prompt_tokens", "hit_tokens", "evictions", "refusals"),
    *("checkpoint_evictions", "stateless_tokens", "fetched_tokens"),
)

# A sequence's resume points: the boundaries at which later requests are likely to start.
# Windows and recurrent layers keep what is needed to resume there, in preference to the rest.
HIT = 0  # The end of the cached prefix that it reused.
MATCH = 1  # The end of what it shares with earlier requests, whether it could reuse that or not.
PROMPT = 2  # The last one before its prompt's last token, where the same prompt will hit.
RESUME_POINTS = 3

# What a sequence's last compaction left behind.
DROPPED = 0  # The tokens that it has lost in all. A new token's position is its place plus these.
COMPACTED = 1  # The tokens that it then held. Their positions are no longer known.


class Copies(NamedTuple):
    """Blocks, or rows of recurrent state, that the storage must copy."""

    sources: jax.Array  # int32[n]
    targets: jax.Array  # int32[n] NONE where there is nothing to copy.

    @classmethod
    def where(cls, mask: jax.Array, sources: jax.Array, targets: jax.Array) -> Self:
        return cls(sources.ravel(), jnp.where(mask, targets, NONE).ravel())


class Sequences(struct.PyTreeNode):
    """What is known of the sequence in each slot.

    A part-filled last block is always private and unfindable, so appending never has to copy.
    """

    tables: jax.Array  # int32[max_seqs, G, table_width] NONE where trimmed or not yet reached.
    first: jax.Array  # int32[max_seqs, G] The lowest logical block that has not been trimmed.
    length: jax.Array  # int32[max_seqs] Committed tokens; NONE for an empty slot.
    pending: jax.Array  # int32[max_seqs] Tokens of the open step; 0 if there is none.
    stamp: jax.Array  # uint32[max_seqs, 2] A count of the slot's steps, and a hash of their tokens.
    seed: jax.Array  # uint32[max_seqs, LANES] The digest of the empty prefix, under model and salt.
    digest: jax.Array  # uint32[max_seqs, LANES] Of the full blocks, and of all the vectors.
    publishes: jax.Array  # bool[max_seqs] Whether blocks become findable as they fill.
    resume: jax.Array  # int32[max_seqs, RESUME_POINTS] Its resume points, as boundaries.
    compaction: jax.Array  # int32[max_seqs, 2] DROPPED and COMPACTED. Zeros if there was none.

    @classmethod
    def empty(cls, config: CacheConfig, key: jax.Array) -> Self:
        slots, groups = config.max_seqs, len(groups_of(config))
        # The hash starts from the key, so caches with different keys refuse each other's steps.
        start = digest.scramble(key, iota(LANES)).sum(dtype=jnp.uint32)
        return cls(
            tables=jnp.full((slots, groups, table_width(config)), NONE, jnp.int32),
            first=jnp.zeros((slots, groups), jnp.int32),
            length=jnp.full(slots, NONE, jnp.int32),
            pending=jnp.zeros(slots, jnp.int32),
            stamp=jnp.zeros((slots, 2), jnp.uint32).at[:, 1].set(start),
            seed=jnp.zeros((slots, LANES), jnp.uint32),
            digest=jnp.zeros((slots, LANES), jnp.uint32),
            publishes=jnp.zeros(slots, bool),
            resume=jnp.zeros((slots, RESUME_POINTS), jnp.int32),
            compaction=jnp.zeros((slots, 2), jnp.int32),
        )


class BlockState(struct.PyTreeNode):
    pool: Pool
    tokens: jax.Array  # int32[num_blocks, block_size]
    group: jax.Array  # int32[num_blocks] The layer group of a full block.
    gaps: jax.Array | None  # uint8[num_blocks, *gaps_shape] None if no layer has pages.
    has_gaps: jax.Array  # bool[] Whether any step has ever left one.
    checkpoints: Checkpoints | None  # None if the cache keeps none.
    seqs: Sequences
    written: jax.Array  # uint32[max_seqs, layers] The slot's count of steps at the last write.
    model: LatestModel
    totals: jax.Array  # uint32[len(TOTALS), 2] The low and high words of each.
    on_host: jax.Array  # int32[2] The blocks and checkpoints that a host tier last said it has.
    key: jax.Array  # uint32[LANES] The secret key that digests are computed with.
    config: CacheConfig = struct.field(pytree_node=False)

    @classmethod
    def empty(cls, config: CacheConfig, platform: str, key: jax.Array) -> Self:
        checkpoints = None
        if count := checkpoint_count(config):
            checkpoints = Checkpoints.empty(Pool.all_blank(count, platform), config.max_seqs)
        gaps = jnp.zeros((config.num_blocks, *gaps_shape(config)), jnp.uint8)
        return cls(
            pool=Pool.all_blank(config.num_blocks, platform),
            tokens=jnp.zeros((config.num_blocks, config.block_size), jnp.int32),
            group=jnp.zeros(config.num_blocks, jnp.int32),
            gaps=gaps if gaps.size else None,
            has_gaps=jnp.zeros((), bool),
            checkpoints=checkpoints,
            seqs=Sequences.empty(config, key),
            written=jnp.zeros((config.max_seqs, len(config.layers)), jnp.uint32),
            model=LatestModel.unknown(),
            totals=jnp.zeros((len(TOTALS), 2), jnp.uint32),
            on_host=jnp.zeros(2, jnp.int32),
            key=key,
            config=config,
        )

    @property
    def groups(self) -> int:
        return len(groups_of(self.config))

    @property
    def trims(self) -> np.ndarray:
        """`bool[G]`: whether a group ever loses sight of a token, within `max_seq_len`."""
        longest = self.config.max_seq_len
        return np.array([spec.first_visible(longest) > 0 for spec in groups_of(self.config).specs])

    def blocks_for(self, length: jax.Array) -> jax.Array:
        """The logical blocks that `length` tokens touch. An empty slot's NONE gives 0."""
        return (jnp.maximum(length, 0) + self.config.block_size - 1) // self.config.block_size

    def first_needed(self, length: jax.Array) -> jax.Array:
        """`int32[..., G]`: the first logical block that each group sees from position `length`."""
        groups, size = groups_of(self.config), self.config.block_size
        first = {spec: spec.first_visible(length) // size for spec in groups.distinct_specs}
        return jnp.stack([first[spec] for spec in groups.specs], axis=-1)

    def blocks_at(self, slots: jax.Array, logical_block: jax.Array) -> jax.Array:
        """`int32[B, G]`: each slot's block at one logical block, in every group."""
        return gather_clipped(self.seqs.tables, self.entries_at(slots, logical_block))

    def entries_at(
        self, slots: jax.Array, logical_block: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The `[B, G]` index into the tables that `blocks_at` reads."""
        return slots[:, None], iota(self.groups)[None], logical_block[:, None]

    def tokens_in(self, blocks: jax.Array) -> jax.Array:
        """`int32[..., block_size]`: the tokens that each block holds."""
        return gather_rows(self.tokens, blocks)

    def contains(self, blocks: jax.Array, tokens: jax.Array) -> jax.Array:
        """Whether each block holds exactly its `tokens[..., block_size]`."""
        return (self.tokens_in(blocks) == tokens).all(axis=-1)

    def digest_through(
        self, blocks: jax.Array, logical_block: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """`uint32[B, LANES]`: the digest of the prefix that ends with the full `blocks[B, G]`.

        Any one group's block will do, so the others may be NONE. That one is also returned.
        """
        group, block = jax.lax.argmax(blocks, 1, jnp.int32), blocks.max(axis=1)
        recorded = gather_clipped(self.pool.index.digest, block)
        return recorded - digest.table_offset(logical_block, group, self.groups), block

    def digest_before(self, blocks: jax.Array, logical_block: jax.Array) -> jax.Array:
        """As `digest_through`, less those blocks' tokens. The terms of their vectors stay in it."""
        through, block = self.digest_through(blocks, logical_block)
        return through - digest.term(self.key, logical_block, gather_clipped(self.tokens, block))

    def in_each_group(self, prefixes: jax.Array, logical_block: jax.Array) -> jax.Array:
        """`uint32[C * G, LANES]`: the digest of each group's last block of `prefixes[C]`."""
        offsets = digest.table_offset(logical_block[:, None], iota(self.groups)[None], self.groups)
        return (prefixes[:, None] + offsets).reshape(-1, LANES)

    def checkpoint_rows(self, ids: jax.Array) -> jax.Array:
        """The rows of recurrent state that hold checkpoints. The slots' own rows come first.

        NONE stays NONE, which as the source of a copy stands for the zeros of a new sequence.
        """
        return jnp.where(ids == NONE, NONE, self.config.max_seqs + ids)

    def with_seqs(self, slots: jax.Array, mask: jax.Array, **fields: ArrayLike) -> Self:
        """Sets fields of the distinct slots under the mask."""
        updated = {
            name: at(getattr(self.seqs, name), slots, mask).set(values)
            for name, values in fields.items()
        }
        return self.replace(seqs=self.seqs.replace(**updated))

    def with_entries(
        self, index: tuple[jax.Array, jax.Array, jax.Array], mask: jax.Array, blocks: ArrayLike
    ) -> Self:
        """Sets the tables at each (slot, group, logical block) under the mask."""
        tables = at(self.seqs.tables, index, mask).set(blocks)
        return self.replace(seqs=self.seqs.replace(tables=tables))

    def take(
        self, wanted: jax.Array, most: int, usual: int | None = None
    ) -> tuple[Self, jax.Array]:
        """Takes idle blocks by `Pool.take` and adds those that were cached to the evictions."""
        evicted = jnp.maximum(wanted - self.pool.blank, 0)
        pool, blocks = self.pool.take(wanted, most, usual)
        return self.replace(pool=pool).tally(evictions=evicted), blocks

    def tally(self, **amounts: jax.Array) -> Self:
        """Adds to the running totals, with a carry, as there is no int64."""
        added = jnp.stack([jnp.uint32(amounts.get(name, 0)) for name in TOTALS])
        low = self.totals[:, 0] + added
        high = self.totals[:, 1] + (low < added).astype(jnp.uint32)
        return self.replace(totals=jnp.stack([low, high], axis=1))


def exact_total(totals: ArrayLike, name: str) -> Any:
    """One of the running totals, on the host: an int, or int64 for stacked `totals`."""
    words = np.asarray(totals)[..., TOTALS.index(name), :].astype(np.int64)
    total = words[..., 1] << 32 | words[..., 0]
    return total if total.ndim else int(total)
