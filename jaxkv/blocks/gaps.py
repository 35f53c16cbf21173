"""Gaps: the places of a sequence that one of its layers never wrote.

Blocks are reused without being erased, so a gap holds the K and V of the block's last owner, and
nobody may see it. Each write stamps its layer, and `commit` marks the step's tokens as gaps in the
layers that lack the stamp. The marks belong to the block, and so follow it through hits and forks.
"""

import jax
import jax.numpy as jnp

from jaxkv._xla.loops import iota
from jaxkv._xla.masked import at, at_least_two, gather_clipped
from jaxkv.batch import Batch
from jaxkv.blocks.ranges import Ranges, TableEntries
from jaxkv.blocks.state import BlockState
from jaxkv.config import groups_of


def stamp_layer(
    state: BlockState, layer: jax.Array, slots: jax.Array, mask: jax.Array
) -> jax.Array:
    """The new `state.written`, once the open steps of the slots under the mask wrote a layer."""
    mask, slots = at_least_two(mask, slots)
    index = slots, jnp.broadcast_to(layer, slots.shape)
    return at(state.written, index, mask).set(gather_clipped(state.seqs.stamp, (slots, 0)))


def has_written(state: BlockState, layer: jax.Array, slots: jax.Array) -> jax.Array:
    """Whether each slot's latest step has written a layer. The two arguments broadcast."""
    step_count = gather_clipped(state.seqs.stamp, (slots, 0))
    return gather_clipped(state.written, (slots, layer)) == step_count


def mark_gaps(state: BlockState, batch: Batch) -> BlockState:
    """Records for each accepted token of a step which attention layers did not write it."""
    if state.gaps is None:
        return state
    layers = jnp.array(groups_of(state.config).layers, jnp.int32)[None]
    skipped = ~has_written(state, layers, batch.seqs[:, None, None])  # [B, G, layers of a group]
    marks = gather_clipped(jnp.packbits(skipped, axis=2), batch.rows)

    logical_block, offset = jnp.divmod(batch.positions, state.config.block_size)
    blocks = state.blocks_at(gather_clipped(batch.seqs, batch.rows), logical_block)
    gaps = at(state.gaps, (blocks, offset[:, None]), batch.mask[:, None]).set(marks)
    leaves_gaps = (skipped & (batch.counts > 0)[:, None, None]).any()
    return state.replace(gaps=gaps, has_gaps=state.has_gaps | leaves_gaps)


def find_gap_ends(state: BlockState, batch: Batch) -> jax.Array:
    """`int32[B, layers]`: the position after each row's last gap before the step, or 0 for none.

    A query sees a gap if its first visible position lies before that. Until some step has left a
    gap, no table is read.
    """
    groups, size = groups_of(state.config), state.config.block_size
    if state.gaps is None:
        return jnp.zeros((len(batch.seqs), len(state.config.layers)), jnp.int32)

    def visit(ends: jax.Array, entries: TableEntries) -> jax.Array:
        is_gap = _gaps_in(state, gather_clipped(state.seqs.tables, entries.of(batch.seqs)))
        after = entries.logical_block[:, None, None] * size + iota(size)[None, :, None] + 1
        is_gap &= after <= gather_clipped(batch.starts, entries.row)[:, None, None]
        latest = jnp.where(is_gap, after, 0).max(axis=1)
        return at(ends, (entries.row, entries.group), entries.mask).max(latest)

    first, last = gather_clipped(state.seqs.first, batch.seqs), state.blocks_for(batch.starts)
    held = Ranges(first, last[:, None], (batch.counts > 0) & state.has_gaps)
    ends = held.walk(state, visit, jnp.zeros((*first.shape, groups.size), jnp.int32))
    return ends[:, *_places(state)]


def find_written(state: BlockState, layer: jax.Array, slots: jax.Array) -> jax.Array:
    """`bool[B, max_seq_len]`: the positions that a layer has written, open steps included."""
    config, seqs, slots = state.config, state.seqs, slots[:, None]
    group, rank = (gather_clipped(column, layer) for column in _places(state))
    position = iota(config.max_seq_len)[None]
    logical_block, offset = jnp.divmod(position, config.block_size)
    blocks = gather_clipped(seqs.tables, (slots, group, logical_block))
    assert state.gaps is not None
    marks = gather_clipped(state.gaps, (blocks, offset))
    is_gap = jnp.unpackbits(marks, axis=2)[..., rank] > 0

    length, pending = gather_clipped(seqs.length, slots), gather_clipped(seqs.pending, slots)
    is_fresh = (position < length + pending) & has_written(state, layer, slots)
    return jnp.where(position < length, ~is_gap, is_fresh)


def has_extra_gaps(state: BlockState, blocks: jax.Array, others: jax.Array) -> jax.Array:
    """Whether each of `blocks[C]` has a gap at a place where its match in `others[C]` has none."""
    if state.gaps is None:
        return jnp.zeros(len(blocks), bool)
    own, theirs = gather_clipped(state.gaps, blocks), gather_clipped(state.gaps, others)
    return (own & ~theirs).any(axis=(1, 2))


def _gaps_in(state: BlockState, blocks: jax.Array) -> jax.Array:
    """`bool[C, block_size, layers of a group]`: the gaps of `blocks[C]`."""
    assert state.gaps is not None
    marks = gather_clipped(state.gaps, blocks)
    return jnp.unpackbits(marks, axis=2, count=groups_of(state.config).size) > 0


def _places(state: BlockState) -> tuple[jax.Array, jax.Array]:
    """Each layer's group and its rank there. A recurrent layer gets those of another."""
    groups = groups_of(state.config)
    group, rank = ([n or 0 for n in column] for column in (groups.group_of, groups.rank_of))
    return jnp.array(group, jnp.int32), jnp.array(rank, jnp.int32)
