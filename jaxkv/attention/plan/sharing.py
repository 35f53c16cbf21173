"""Finds the rows of a step whose tables begin with the same blocks, so that those are read once.

The tables form a trie, and each row picks the one node on its path that saves the most reading.
Say that 32 rows share a system prompt of 4 blocks, and each 8 of them 60 blocks more. Then there
are four groups of 8, with 64 shared blocks. Were it 60 blocks and then 4 for each pair, there would
be one group of 32, with 60.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxkv._xla.loops import iota, sum_i32, when, while_loop
from jaxkv._xla.masked import NONE, at, gather_clipped, select_rows
from jaxkv._xla.tuning import Tuning
from jaxkv.attention.plan.tiling import (
    LEAST_ROWS,
    choose_shared_tilings,
    choose_tilings,
    shared_chunks_per_pass,
    sharing_stride,
    tile_cost,
)
from jaxkv.batch import Batch
from jaxkv.config import CacheConfig, groups_of, table_width
from jaxkv.layers import PagedLayer


class Sharing(NamedTuple):
    """Rows with equal `leader` and `blocks` are a group."""

    leader: jax.Array  # int32[B] The first row that has those blocks.
    blocks: jax.Array  # int32[B] How many of the row's first blocks its group reads. 0 for none.


class _Nodes(NamedTuple):
    """Where each row stands in the trie, with the other rows that have agreed with it so far."""

    leader: jax.Array  # int32[B] The first of those rows.
    is_crowded: jax.Array  # bool[B] Whether they are enough to gain by sharing.
    cost_alone: jax.Array  # float32[B] What a block costs them on average, if each reads it.
    cost_together: jax.Array  # float32[B] The same, if they read it in shared tiles.


class _Descent(NamedTuple):
    depth: jax.Array  # int32[] The blocks that have been compared.
    nodes: _Nodes
    best: Sharing
    saving: jax.Array  # float32[B] What `best` spares the row, in the units of `tile_cost`.


def find_sharing(
    config: CacheConfig, tuning: Tuning, tables: jax.Array, batch: Batch, spec: PagedLayer
) -> Sharing:
    """The groups for the layers of one spec. It stops at the depth where no rows agree any more."""
    own = choose_tilings(config, tuning, batch)
    shared = choose_shared_tilings(config, tuning, batch)[0]
    groups = jnp.array([g for g, each in enumerate(groups_of(config).specs) if each == spec])
    rows, whole_blocks = iota(len(batch.seqs)), batch.starts // config.block_size
    stride, chunk = sharing_stride(config, tuning), shared.pages_per_chunk
    decode_cost, prefill_cost, shared_cost = (
        jnp.float32(tile_cost(each, spec)) for each in (own[0], own[-1], shared)
    )
    row_cost = jnp.where(batch.counts == 1, decode_cost, prefill_cost)

    def nodes_of(agree: jax.Array) -> _Nodes:
        size = sum_i32(agree, axis=1)
        tiles = -(-sum_i32(jnp.where(agree, batch.counts[None], 0), axis=1) // shared.block_q)
        divisor = jnp.maximum(size, 1).astype(jnp.float32)
        return _Nodes(
            leader=jnp.where(agree, rows[None], len(rows)).min(axis=1),
            is_crowded=size >= LEAST_ROWS,
            cost_alone=jnp.where(agree, row_cost[None], 0).sum(axis=1) / divisor,
            cost_together=tiles.astype(jnp.float32) * shared_cost / divisor,
        )

    def descend(state: _Descent) -> _Descent:
        depth, nodes = state.depth + stride, state.nodes
        places = groups[None, :, None], state.depth + iota(stride)[None, None]
        blocks = gather_clipped(tables, (batch.seqs[:, None, None], *places)).reshape(len(rows), -1)
        goes_on = nodes.is_crowded & (depth <= whole_blocks)

        def split(nodes: _Nodes) -> _Nodes:
            agree = (nodes.leader[:, None] == nodes.leader[None]) & goes_on[:, None] & goes_on[None]
            return nodes_of(agree & (blocks[:, None] == blocks[None]).all(axis=2))

        # Only where some row leaves its node is each row compared with each other.
        stays = goes_on & (blocks == gather_clipped(blocks, nodes.leader)).all(axis=1)
        nodes = when((nodes.is_crowded & ~stays).any(), split, nodes)

        alone, together = (n.astype(jnp.float32) for n in (depth, -(-depth // chunk) * chunk))
        saving = nodes.cost_alone * alone - nodes.cost_together * together
        saving = jnp.where(nodes.is_crowded, saving, 0)
        best = select_rows(
            saving > state.saving, Sharing(nodes.leader, jnp.full_like(rows, depth)), state.best
        )
        return _Descent(depth, nodes, best, jnp.maximum(saving, state.saving))

    # A row with enough queries to fill a shared tile gains nothing from the others.
    may_share = (batch.counts > 0) & (batch.counts < shared.block_q)
    may_share &= spec.first_visible(batch.starts) < config.block_size
    root, nothing = nodes_of(may_share[None]), jnp.zeros_like(rows)
    root = jax.tree.map(lambda x: jnp.broadcast_to(x, rows.shape), root)
    first_blocks = gather_clipped(tables, (batch.seqs, groups[0], 0))
    root = root._replace(is_crowded=may_share & _has_crowd(first_blocks, may_share))
    found = while_loop(
        lambda state: state.nodes.is_crowded.any(),
        descend,
        _Descent(jnp.int32(0), root, Sharing(rows, nothing), nothing.astype(jnp.float32)),
        max_steps=table_width(config) // stride,
    )
    # The merge costs about one chunk, and half of the last pass is padding.
    overhead = (1 + shared_chunks_per_pass(batch, shared) / 2) * chunk * shared_cost
    return found.best._replace(
        blocks=jnp.where(found.saving.sum() > overhead, found.best.blocks, 0)
    )


def _has_crowd(blocks: jax.Array, mask: jax.Array) -> jax.Array:
    """Whether enough rows have the same block. A sort tells without comparing every pair."""
    ordered = jnp.sort(jnp.where(mask, blocks, NONE - iota(len(blocks))))
    return (ordered[LEAST_ROWS - 1 :] == ordered[: 1 - LEAST_ROWS]).any()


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
