"""Tapes: what recurrent layers keep of a step's tentative tokens, to run the accepted ones later.

A state cannot be cut back, and one for each tentative token would take too much memory. So a layer
stores its state from before those tokens, and notes their inputs and its cell on a tape. `commit`
then replays as many as it keeps.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax

from jaxkv._xla.loops import branch, fori_loop, iota, locate, running_total, sum_i32, varying
from jaxkv._xla.masked import NONE, gather_clipped, take_rows
from jaxkv.layers import RecurrentState
from jaxkv.placement import replicated
from jaxkv.recurrent.pool import StatePool
from jaxkv.recurrent.runs import Runs

# `scan_tokens` or `scan_spans`: `(cell, spec, pool, layer, runs, x, stores) -> (pool, y)`.
Scan = Callable[..., tuple[StatePool, Any]]


class Track(NamedTuple):
    """One layer's part of a tape."""

    cell: Any
    x: Any  # The inputs of the tentative tokens, back to back.
    runs: Runs
    starts: jax.Array  # int32[B] The position of each run's first token in its sequence.
    stamps: jax.Array  # uint32[B] The slot's count of steps, which tells this step from others.

    @classmethod
    def of(cls, cell: Any, x: Any, runs: Runs, starts: jax.Array, stamps: jax.Array) -> Self:
        tokens = min(runs.tokens, len(runs.counts) * runs.width)
        row, nth = locate(runs.counts, iota(tokens))
        x = take_rows(x, gather_clipped(runs.offsets, row) + nth)
        runs = runs.replace(offsets=running_total(runs.counts) - runs.counts, tokens=tokens)
        return cls(
            jax.tree.map(lambda w: replicated(jnp.asarray(w)), cell), x, runs, starts, stamps
        )

    def matches(self, seqs: jax.Array, stamps: jax.Array) -> jax.Array:
        """`bool[..., B, rows]`: which run is that of which row of a step."""
        own = (x[..., None] for x in (self.runs.seqs, self.stamps, self.runs.counts))
        own_seqs, own_stamps, counts = own
        seqs, stamps = (jnp.expand_dims(x, range(counts.ndim - 1)) for x in (seqs, stamps))
        return (own_seqs == seqs) & (own_stamps == stamps) & (counts > 0)


class Tape(struct.PyTreeNode):
    """The tracks of the layers that one call of `recur` may name, stacked.

    A traced layer may name none of them. Its tape has a last track, for NONE, which nobody reads.
    """

    tracks: Track
    layers: tuple[int, ...] = struct.field(pytree_node=False)
    spec: RecurrentState = struct.field(pytree_node=False)
    scan: Scan = struct.field(pytree_node=False)

    @classmethod
    def outline(
        cls, like: Track, layers: tuple[int, ...], spec: RecurrentState, scan: Scan
    ) -> Self:
        """A tape of shapes alone, for tracks like this one."""
        stacked = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((len(layers), *x.shape), x.dtype), like
        )
        return cls(stacked, layers, spec, scan)

    @property
    def form(self) -> Any:
        leaves, treedef = jax.tree.flatten(self)
        return treedef, tuple((leaf.shape, leaf.dtype) for leaf in leaves)

    def blank(self) -> Self:
        return varying(jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), self))

    def record(self, layer: jax.Array, track: Track) -> Self:
        layers = np.array(self.layers, np.int32)
        place = lax.argmax((layer == layers) | (layers == NONE), 0, jnp.int32)

        def put(stack: jax.Array, new: jax.Array) -> jax.Array:
            return lax.dynamic_update_index_in_dim(stack, new, place, 0)

        return self.replace(tracks=jax.tree.map(put, self.tracks, track))

    def count_layers(self, seqs: jax.Array, stamps: jax.Array) -> jax.Array:
        """`int32[B]`: the layers that have recorded each row of a step."""
        return sum_i32(self.tracks.matches(seqs, stamps).any(axis=1), axis=0)

    def replay(
        self, pool: StatePool, seqs: jax.Array, stamps: jax.Array, lengths: jax.Array
    ) -> StatePool:
        """Runs the recorded tokens of a step's rows, as far as `lengths[B]`."""

        def replay_layer(nth: jax.Array, pool: StatePool) -> StatePool:
            track = jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, nth, 0, False), self.tracks)
            ends = jnp.where(track.matches(seqs, stamps), lengths[None], 0).max(axis=1)
            runs = track.runs.replace(counts=jnp.clip(ends - track.starts, 0, track.runs.counts))
            layer = jnp.array(self.layers, jnp.int32)[nth]

            def run(pool: StatePool) -> StatePool:
                return self.scan(track.cell, self.spec, pool, layer, runs, track.x)[0]

            return branch(runs.counts.any(), run, pool, pool.placement.platform)

        count = sum(layer != NONE for layer in self.layers)
        return fori_loop(count, replay_layer, pool, max_steps=count)


@jax.tree_util.register_static
class Survey:
    """Stands in for a cache's tapes while a model is traced, and collects their outlines.

    It equals nothing but itself, so JAX skips no part of the model as already traced.
    """

    def __init__(self) -> None:
        self.outlines: dict[Any, Tape] = {}
