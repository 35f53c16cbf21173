"""From digest to block: a bucketed hash table in arrays.

There is one bucket of 16 ways for each block, so a full one is all but unknown: about 2 in 10^14
insertions meet one. It leaves a block unfindable, which costs a miss and never a wrong hit.
"""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct

from jaxkv._xla.cpu_threads import gather_rows
from jaxkv._xla.loops import iota, loops_freely, running_total, sum_i32, while_loop
from jaxkv._xla.masked import NONE, at, gather_clipped
from jaxkv.blocks.digest import LANES
from jaxkv.config import INDEX_WAYS as WAYS

# What the lanes of a digest are used for. A search compares the tag of each way, and then the whole
# digest of just one.
_BUCKET, _TAG, _FIRST_WAY = 0, 1, 2


class Index(struct.PyTreeNode):
    buckets: jax.Array  # int32[num_blocks, WAYS] Blocks, or NONE.
    digest: jax.Array  # uint32[num_blocks, LANES] Kept for every full block, findable or not.
    entry: jax.Array  # int32[num_blocks] bucket * WAYS + way; NONE unless the block is findable.

    @classmethod
    def empty(cls, num_blocks: int) -> Self:
        return cls(
            buckets=jnp.full((num_blocks, WAYS), NONE, jnp.int32),
            digest=jnp.zeros((num_blocks, LANES), jnp.uint32),
            entry=jnp.full(num_blocks, NONE, jnp.int32),
        )

    def find(self, digests: jax.Array) -> jax.Array:
        """The block that has each of `digests[C, LANES]`, or NONE."""
        return self._confirm(self._match_tag(self._ways(digests), digests), digests)

    def record(self, blocks: jax.Array, digests: jax.Array, mask: jax.Array) -> Self:
        """Gives blocks their digests, without making them findable."""
        return self.replace(digest=at(self.digest, blocks, mask).set(digests))

    def insert(
        self, blocks: jax.Array, digests: jax.Array, mask: jax.Array, platform: str
    ) -> tuple[Self, jax.Array]:
        """Makes distinct blocks findable, under the digests that `record` has given them.

        Also returns each digest's owner: the block now found under it, or NONE if its bucket is
        full. A block that had the digest already keeps it. Of duplicates in one call, the highest
        block wins.
        """
        if loops_freely(platform):
            return self._insert_by_racing(blocks, digests, mask)
        index = self._insert_by_sorting(blocks, digests, mask)
        return index, jnp.where(mask, index.find(digests), NONE)

    def remove(self, blocks: jax.Array, mask: jax.Array) -> Self:
        """Makes blocks unfindable, if they are not already."""
        entry = gather_clipped(self.entry, blocks)
        listed = mask & (entry != NONE)
        buckets = at(self.buckets, (entry // WAYS, entry % WAYS), listed).set(NONE)
        return self.replace(buckets=buckets, entry=at(self.entry, blocks, listed).set(NONE))

    def cleared(self) -> Self:
        """Makes every block unfindable."""
        return self.replace(
            buckets=jnp.full_like(self.buckets, NONE), entry=jnp.full_like(self.entry, NONE)
        )

    def bucket_of(self, digests: jax.Array) -> jax.Array:
        return (digests[:, _BUCKET] % len(self.buckets)).astype(jnp.int32)

    def _insert_by_racing(
        self, blocks: jax.Array, digests: jax.Array, mask: jax.Array
    ) -> tuple[Self, jax.Array]:
        """All blocks write to a free way of their bucket at once, and read back who won.

        The losers try again. Each round fills a way of their bucket, so the rounds are few.
        """
        bucket = self.bucket_of(digests)
        # The digest picks the first way to try. Duplicates then race for the same way, so that the
        # loser sees the winner, while other blocks of the bucket seldom collide.
        first_way = (digests[:, _FIRST_WAY] % WAYS).astype(jnp.int32)
        distance = (iota(WAYS)[None] - first_way[:, None]) % WAYS

        def race(carry: tuple[Self, jax.Array, jax.Array]) -> tuple[Self, jax.Array, jax.Array]:
            index, owner, pending = carry
            ways = index._ways(digests)
            owner = jnp.where(pending, index._match_tag(ways, digests), owner)
            nearest = jnp.where(ways == NONE, distance, WAYS).min(axis=1)
            racing = pending & (owner == NONE) & (nearest < WAYS)
            way = (first_way + nearest) % WAYS
            # `max`, as `set` picks any winner, and replicas on other devices must pick the same.
            buckets = at(index.buckets, (bucket, way), racing).max(blocks)
            won = racing & (gather_rows(buckets, bucket) == blocks[:, None]).any(axis=1)
            entry = at(index.entry, blocks, won).set(bucket * WAYS + way)
            index = index.replace(buckets=buckets, entry=entry)
            return index, jnp.where(won, blocks, owner), racing & ~won

        start = (self, jnp.full_like(blocks, NONE), mask)
        index, owner, _ = while_loop(lambda carry: carry[2].any(), race, start, max_steps=WAYS + 1)
        return index, index._confirm(owner, digests)

    def _insert_by_sorting(self, blocks: jax.Array, digests: jax.Array, mask: jax.Array) -> Self:
        """Inserts with no loop: the nth new tag of a bucket takes the nth of its free ways."""
        is_new = mask & (self._match_tag(self._ways(digests), digests) == NONE)
        bucket = jnp.where(is_new, self.bucket_of(digests), NONE)
        bucket, tag, blocks = jax.lax.sort((bucket, digests[:, _TAG], ~blocks), num_keys=3)
        blocks = ~blocks  # Inverted, the highest block of a tag has sorted first.

        opens_bucket = (bucket != jnp.roll(bucket, 1)) | (iota(len(bucket)) == 0)
        opens_tag = opens_bucket | (tag != jnp.roll(tag, 1))
        tags = running_total(opens_tag)
        nth = tags - jax.lax.cummax(jnp.where(opens_bucket, tags, 0))
        free_so_far = running_total((gather_clipped(self.buckets, bucket) == NONE).T)
        way = sum_i32(free_so_far <= nth[None], axis=0)
        wins = opens_tag & (bucket != NONE) & (way < WAYS)
        return self.replace(
            buckets=at(self.buckets, (bucket, way), wins).set(blocks),
            entry=at(self.entry, blocks, wins).set(bucket * WAYS + way),
        )

    def _ways(self, digests: jax.Array) -> jax.Array:
        """`int32[C, WAYS]`: what each digest's bucket holds."""
        return gather_rows(self.buckets, self.bucket_of(digests))

    def _match_tag(self, ways: jax.Array, digests: jax.Array) -> jax.Array:
        """The block in `ways[C, WAYS]` whose digest agrees in the tag lane alone, or NONE."""
        matches = gather_clipped(self.digest, (ways, _TAG)) == digests[:, _TAG, None]
        return jnp.where(matches, ways, NONE).max(axis=1)

    def _confirm(self, blocks: jax.Array, digests: jax.Array) -> jax.Array:
        """`blocks`, with NONE for those whose digest differs in any lane."""
        return jnp.where((gather_clipped(self.digest, blocks) == digests).all(axis=1), blocks, NONE)
