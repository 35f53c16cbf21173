"""Finds the rows of a step whose tables begin with the same blocks, so that those are read once.

The tables form a trie, and each row picks the one node on its path that saves the most reading.
Say that 32 rows share a system prompt of 4 blocks, and each 8 of them 60 blocks more. Then there
are four groups of 8, with 64 shared blocks. Were it 60 blocks and then 4 for each pair, there would
be one group of 32, with 60.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxkv.batch import Batch
from jaxkv.config import CacheConfig, groups_of, table_width
from jaxkv.layers import PagedLayer
from jaxkv.loops import iota, sum_i32, while_loop
from jaxkv.masked import at, gather_clipped

# A tile of several rows' queries costs a little less than this many rows that read for themselves.
LEAST_ROWS = 4


class Sharing(NamedTuple):
    """Rows with equal `leader` and `blocks` are a group."""

    leader: jax.Array  # int32[B] The first row that has those blocks.
    blocks: jax.Array  # int32[B] How many of the row's first blocks its group reads. 0 for none.


class _Descent(NamedTuple):
    depth: jax.Array  # int32[] The blocks that have been compared.
    leader: jax.Array  # int32[B] The first row that agrees with this one so far.
    goes_on: jax.Array  # bool[B] Whether enough rows do.
    best: Sharing
    saving: jax.Array  # float32[B] The blocks that `best` spares the row.


def find_sharing(
    config: CacheConfig,
    tables: jax.Array,
    batch: Batch,
    spec: PagedLayer,
    block_q: int,
    stride: int,
) -> Sharing:
    """The groups for the layers of one spec. It stops at the depth where no rows agree any more.

    Args:
      block_q: The queries of a shared tile. A row with as many fills tiles of its own.
      stride: Blocks are compared, and so shared, in multiples of this.
    """
    own_groups = jnp.array([g for g, each in enumerate(groups_of(config).specs) if each == spec])
    rows, whole_blocks = iota(len(batch.seqs)), batch.starts // config.block_size

    def descend(state: _Descent) -> _Descent:
        depth = state.depth + stride
        places = own_groups[None, :, None], state.depth + iota(stride)[None, None]
        blocks = gather_clipped(tables, (batch.seqs[:, None, None], *places)).reshape(len(rows), -1)
        is_held = state.goes_on & (depth <= whole_blocks)
        agree = (state.leader[:, None] == state.leader[None]) & is_held[:, None] & is_held[None]
        agree &= (blocks[:, None] == blocks[None]).all(axis=2)
        leader, size = jnp.where(agree, rows[None], len(rows)).min(axis=1), sum_i32(agree, axis=1)
        tiles = -(-sum_i32(jnp.where(agree, batch.counts[None], 0), axis=1) // block_q)
        spared = (size - (LEAST_ROWS - 1) * tiles) * depth
        saving = spared.astype(jnp.float32) / jnp.maximum(size, 1).astype(jnp.float32)
        is_better = saving > state.saving
        best = Sharing(
            jnp.where(is_better, leader, state.best.leader),
            jnp.where(is_better, depth, state.best.blocks),
        )
        return _Descent(depth, leader, size >= LEAST_ROWS, best, jnp.maximum(saving, state.saving))

    sees_first_block = spec.first_visible(batch.starts) < config.block_size
    may_share = (batch.counts > 0) & (batch.counts < block_q) & sees_first_block
    zeros = jnp.zeros_like(rows)
    start = _Descent(
        jnp.int32(0), zeros, may_share, Sharing(rows, zeros), zeros.astype(jnp.float32)
    )
    most = table_width(config) // stride
    return while_loop(lambda state: state.goes_on.any(), descend, start, max_steps=most).best


class Grouped(NamedTuple):
    """The queries of each group, back to back. A group's first row stands for it."""

    tokens: jax.Array  # int32[N] Their indices among the step's N.
    offsets: jax.Array  # int32[B] Where in `tokens` the row's own begin.
    counts: jax.Array  # int32[B] The queries of the whole group, and 0 in its other rows.
    blocks: jax.Array  # int32[B] The blocks that the group shares.

    def only(self, mask: jax.Array) -> "Grouped":
        return self._replace(counts=jnp.where(mask, self.counts, 0))


def group_queries(batch: Batch, sharing: Sharing) -> Grouped:
    rows, counts = iota(len(batch.seqs)), jnp.where(sharing.blocks > 0, batch.counts, 0)
    same = (sharing.leader[:, None] == sharing.leader[None]) & (
        sharing.blocks[:, None] == sharing.blocks[None]
    )
    first = jnp.where(same, rows[None], len(rows)).min(axis=1)
    is_ahead = jnp.where(same, rows[None] < rows[:, None], first[None] < first[:, None])
    offsets = sum_i32(jnp.where(is_ahead, counts[None], 0), axis=1)
    totals = sum_i32(jnp.where(same, counts[None], 0), axis=1)

    index = iota(len(batch.rows))
    place = index + gather_clipped(offsets - batch.offsets, batch.rows)
    is_shared = batch.mask & (gather_clipped(counts, batch.rows) > 0)
    tokens = at(jnp.zeros_like(index), place, is_shared).set(index)
    return Grouped(tokens, offsets, jnp.where(first == rows, totals, 0), sharing.blocks)
