"""The pool of recurrent states: a live one for each slot, and then the checkpoints."""

from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxkv._xla.fusion import run_unfused
from jaxkv._xla.loops import for_pairs, fori_loop, iota, sum_i32
from jaxkv._xla.masked import (
    after_reading,
    at,
    at_least_two,
    first_bit,
    gather_clipped,
    select_rows,
)
from jaxkv.config import CacheConfig, checkpoint_count, recurrent_layers
from jaxkv.layers import RecurrentState
from jaxkv.placement import Placement


class StatePool(struct.PyTreeNode):
    """Every recurrent layer's state in every row. Each device of a mesh holds all of it.

    Layers of one spec share their arrays, so that a traced layer can index them: the layer of
    rank r has its row i at `r * rows + i`.
    """

    arrays: list[list[jax.Array]]  # By distinct spec, then by leaf of its state.
    config: CacheConfig = struct.field(pytree_node=False)
    placement: Placement = struct.field(pytree_node=False)

    @classmethod
    def empty(cls, config: CacheConfig, placement: Placement) -> Self | None:
        """A pool of zeros, or None if no layer is recurrent."""
        if not recurrent_layers(config):
            return None
        rows = config.max_seqs + checkpoint_count(config)

        def zeros(leaf: jax.ShapeDtypeStruct, layers: int) -> jax.Array:
            if jax.dtypes.canonicalize_dtype(leaf.dtype) != leaf.dtype:
                raise ValueError(f"a state of {leaf.dtype} needs jax_enable_x64, which is off")
            shape = layers * rows, *_row_shape(leaf.size)
            return placement.zeros(shape, placement.storage_dtype(leaf.dtype))

        arrays = [
            [zeros(leaf, len(layers)) for leaf in jax.tree.leaves(spec.state)]
            for spec, layers in layers_by_spec(config).items()
        ]
        return cls(arrays, config, placement)

    @property
    def rows(self) -> int:
        return self.config.max_seqs + checkpoint_count(self.config)

    def has(self, spec: RecurrentState, layer: jax.Array) -> jax.Array:
        """Whether a layer's number, which may be traced, is that of a layer with this spec."""
        return (layer == np.array(layers_by_spec(self.config)[spec], np.int32)).any()

    def read(self, spec: RecurrentState, layer: jax.Array, rows: jax.Array, mask: jax.Array) -> Any:
        """One layer's states in `rows[B]`, as the spec's pytree, with zeros outside the mask."""
        spec_index, index = self._locate(spec, layer, rows)
        arrays, (leaves, treedef) = self.arrays[spec_index], jax.tree.flatten(spec.state)

        def gather(carry: tuple[jax.Array, list[jax.Array]]) -> tuple[jax.Array, list[jax.Array]]:
            index, zeros = carry
            return index, select_rows(mask, [gather_clipped(x, index) for x in arrays], zeros)

        # If the gather were fused into its users, some would read the pool after the step's write,
        # and XLA would copy the pool for them.
        zero = ~after_reading(first_bit(mask), jnp.bool_(True))  # A constant would be made early.
        start = index, [jnp.full((len(rows), *x.shape[1:]), zero, x.dtype) for x in arrays]
        _, stored = run_unfused(gather, start, mask, self.placement.platform)
        states = [
            bits.view(leaf.dtype).reshape(-1, *leaf.shape)
            for bits, leaf in zip(stored, leaves, strict=True)
        ]
        return jax.tree.unflatten(treedef, states)

    def write(
        self, spec: RecurrentState, layer: jax.Array, rows: jax.Array, mask: jax.Array, state: Any
    ) -> Self:
        """Sets one layer's states in the distinct `rows[B]` under the mask."""
        spec_index, index = self._locate(spec, layer, rows)
        leaves = jax.tree.leaves(state)
        # XLA copies the pool for a write that does not depend on the read. A new state need
        # not: a leaf may hold just the last token. So each write is made to depend on all leaves.
        mask = after_reading(first_bit(leaves), mask)
        mask, (index, leaves) = at_least_two(mask, (index, leaves))

        def put(arrays: list[jax.Array], index: Any, mask: Any, leaves: Any) -> list[jax.Array]:
            return [
                at(array, index, mask).set(leaf.view(array.dtype).reshape(-1, *array.shape[1:]))
                for array, leaf in zip(arrays, leaves, strict=True)
            ]

        # Left to itself, the compiler would split the pool as the model's heads are, and copy it.
        put_everywhere = self.placement.on_each_shard(put, (None,) * 4, None)
        arrays = list(self.arrays)
        arrays[spec_index] = put_everywhere(arrays[spec_index], index, mask, leaves)
        return self.replace(arrays=arrays)

    def read_row(self, spec: RecurrentState, layer: jax.Array, row: jax.Array) -> Any:
        """One layer's state in one row. Carry it through a loop to `write_row`, or XLA copies."""
        spec_index, index = self._locate(spec, layer, row)
        leaves, treedef = jax.tree.flatten(spec.state)
        state = [
            jax.lax.dynamic_index_in_dim(array, index).view(leaf.dtype).reshape(leaf.shape)
            for array, leaf in zip(self.arrays[spec_index], leaves, strict=True)
        ]
        return jax.tree.unflatten(treedef, state)

    def write_row(self, spec: RecurrentState, layer: jax.Array, row: jax.Array, state: Any) -> Self:
        """Sets one layer's state in one row. Both must exist: there is no mask."""
        spec_index, index = self._locate(spec, layer, row)

        def put(array: jax.Array, leaf: jax.Array) -> jax.Array:
            bits = leaf.view(array.dtype).reshape(array.shape[1:])
            return jax.lax.dynamic_update_index_in_dim(array, bits, index, 0)

        arrays = list(self.arrays)
        arrays[spec_index] = list(map(put, arrays[spec_index], jax.tree.leaves(state)))
        return self.replace(arrays=arrays)

    def take_rows(self, rows: jax.Array) -> list[list[jax.Array]]:
        """`rows[n]` of all layers, as `[n, layers, ...]` for each of `arrays`. -1 gives zeros."""

        def take(array: jax.Array) -> jax.Array:
            taken = gather_clipped(array, self._in_all_layers(array, rows))
            return select_rows(rows >= 0, taken, jnp.zeros_like(taken))

        return jax.tree.map(take, self.arrays)

    def put_rows(self, rows: jax.Array, mask: jax.Array, values: list[list[jax.Array]]) -> Self:
        """Puts what `take_rows` gave into the distinct `rows[n]` under the mask."""

        def put(array: jax.Array, new: jax.Array) -> jax.Array:
            return at(array, self._in_all_layers(array, rows), mask[:, None]).set(new)

        return self.replace(arrays=jax.tree.map(put, self.arrays, values))

    def from_bytes(self, leaves: Sequence[np.ndarray]) -> list[list[np.ndarray]]:
        """What `put_rows` takes, from `uint8[n, layers, bytes]` for each of `arrays`."""
        arrays, treedef = jax.tree.flatten(self.arrays)
        values = (leaf.view(array.dtype) for leaf, array in zip(leaves, arrays, strict=True))
        rows = [x.reshape(*x.shape[:2], *_row_shape(x.shape[2])) for x in values]
        return jax.tree.unflatten(treedef, rows)

    def _in_all_layers(self, array: jax.Array, rows: jax.Array) -> jax.Array:
        """`int32[n, layers]`: where in `array` each of its layers keeps `rows[n]`."""
        return iota(len(array) // self.rows)[None] * self.rows + rows[:, None]

    def _locate(
        self, spec: RecurrentState, layer: jax.Array, rows: jax.Array
    ) -> tuple[int, jax.Array]:
        """Which of `arrays` has a layer, and where in them its `rows` are."""
        by_spec = layers_by_spec(self.config)
        rank = (np.array(by_spec[spec], np.int32) < layer).sum(dtype=jnp.int32)
        return list(by_spec).index(spec), rank * self.rows + rows


def _row_shape(size: int) -> tuple[int, ...]:
    """A TPU lays a pool out anew unless its rows fill 128 lanes."""
    return (size,) if size % 128 else (size // 128, 128)


def layers_by_spec(config: CacheConfig) -> dict[RecurrentState, list[int]]:
    """The layers of each distinct recurrent spec, in the order of `StatePool.arrays`."""
    layers: dict[RecurrentState, list[int]] = {}
    for layer, spec in recurrent_layers(config).items():
        layers.setdefault(spec, []).append(layer)
    return layers


@jax.jit
def copy_states(pool: StatePool, sources: jax.Array, targets: jax.Array) -> StatePool:
    """Copies all layers of `sources[n]` to `targets[n]`, which are other rows, or -1 to skip.

    A source of -1 gives zeros. So a slot's row never holds anything of the slot's last owner.
    """

    def copy(pool: StatePool, source: jax.Array, target: jax.Array, mask: jax.Array) -> StatePool:
        return pool.put_rows(target, mask, pool.take_rows(source))

    if not pool.placement.tuning.caches_one_state:
        return for_pairs(sources, targets, copy, pool, platform=pool.placement.platform)

    # A CPU is ten times as fast on one layer at a time, which stays in its caches.
    pairs = jnp.argsort(targets < 0, stable=True).astype(jnp.int32)

    def copy_all(array: jax.Array) -> jax.Array:
        layers = len(array) // pool.rows

        def copy_layer(done: jax.Array, array: jax.Array) -> jax.Array:
            pair, first = pairs[done // layers], done % layers * pool.rows
            row = jax.lax.dynamic_index_in_dim(array, first + jnp.maximum(sources[pair], 0))
            row = jnp.where(sources[pair] >= 0, row, jnp.zeros_like(row))
            return jax.lax.dynamic_update_index_in_dim(array, row, first + targets[pair], 0)

        count = sum_i32(targets >= 0) * layers
        return fori_loop(count, copy_layer, array, max_steps=len(targets) * layers)

    return pool.replace(arrays=jax.tree.map(copy_all, pool.arrays))
