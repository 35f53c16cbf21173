"""The pool of recurrent states: a live one for each slot, and then the checkpoints."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxkv.config import CacheConfig, checkpoint_count, recurrent_layers
from jaxkv.layers import RecurrentState
from jaxkv.loops import for_pairs, iota, when
from jaxkv.masked import after_reading, at, at_least_two, gather_clipped, select_rows
from jaxkv.placement import Placement


class StatePool(struct.PyTreeNode):
    """Every recurrent layer's state in every row. Each device of a mesh holds all of it.

    Layers of one spec share their arrays, so that a traced layer can index them: the layer of
    rank r has its row i at `r * rows + i`.
    """

    arrays: list[list[jax.Array]]  # By distinct spec, then by leaf of its state.
    written: jax.Array  # uint32[layers, max_seqs] The count of the slot's step that last wrote.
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
            return placement.zeros(
                (layers * rows, *leaf.shape), placement.storage_dtype(leaf.dtype)
            )

        arrays = [
            [zeros(leaf, len(layers)) for leaf in jax.tree.leaves(spec.state)]
            for spec, layers in layers_by_spec(config).items()
        ]
        written = placement.zeros((len(config.layers), config.max_seqs), jnp.uint32)
        return cls(arrays, written, config, placement)

    @property
    def rows(self) -> int:
        return self.config.max_seqs + checkpoint_count(self.config)

    def has(self, spec: RecurrentState, layer: jax.Array) -> jax.Array:
        """Whether a layer's number, which may be traced, is that of a layer with this spec."""
        return (layer == np.array(layers_by_spec(self.config)[spec], np.int32)).any()

    def read(self, spec: RecurrentState, layer: jax.Array, rows: jax.Array, mask: jax.Array) -> Any:
        """One layer's states in `rows[B]`, as the spec's pytree, with zeros outside the mask."""
        kind, index = self._locate(spec, layer, rows)
        arrays, (leaves, treedef) = self.arrays[kind], jax.tree.flatten(spec.state)

        def gather(carry: tuple[jax.Array, list[jax.Array]]) -> tuple[jax.Array, list[jax.Array]]:
            index, zeros = carry
            return index, select_rows(mask, [gather_clipped(x, index) for x in arrays], zeros)

        # If the gather were fused into its users, some would read the pool after the step's write,
        # and XLA would copy the pool for them. The CPU compiler of JAX 0.10 drops a barrier, but it
        # fuses nothing out of a loop.
        start = index, [jnp.zeros((len(rows), *x.shape[1:]), x.dtype) for x in arrays]
        if self.placement.platform == "cpu":
            _, stored = when(mask.any(), gather, start)
        else:
            _, stored = jax.lax.optimization_barrier(gather(start))
        states = [bits.view(leaf.dtype) for bits, leaf in zip(stored, leaves, strict=True)]
        return jax.tree.unflatten(treedef, states)

    def write(
        self, spec: RecurrentState, layer: jax.Array, rows: jax.Array, mask: jax.Array, state: Any
    ) -> Self:
        """Sets one layer's states in the distinct `rows[B]` under the mask."""
        kind, index = self._locate(spec, layer, rows)
        leaves = jax.tree.leaves(state)
        # One leaf may owe nothing to the old state, as when it is the last token. Its write must
        # still come after the read, so each write waits for all the leaves.
        for leaf in leaves:
            mask = after_reading((leaf.ravel()[0] == 0).astype(jnp.int32), mask)
        mask, (index, leaves) = at_least_two(mask, (index, leaves))
        arrays = list(self.arrays)
        arrays[kind] = [
            at(array, index, mask).set(leaf.view(array.dtype))
            for array, leaf in zip(arrays[kind], leaves, strict=True)
        ]
        return self.replace(arrays=arrays)

    def take_rows(self, rows: jax.Array) -> list[list[jax.Array]]:
        """Like `arrays`, with each as `[n, layers, ...]`: all layers of `rows[n]`, as stored."""
        return jax.tree.map(lambda x: gather_clipped(x, self._in_all_layers(x, rows)), self.arrays)

    def put_rows(self, rows: jax.Array, mask: jax.Array, values: list[list[jax.Array]]) -> Self:
        """Puts what `take_rows` gave into the distinct `rows[n]` under the mask."""

        def put(array: jax.Array, new: jax.Array) -> jax.Array:
            return at(array, self._in_all_layers(array, rows), mask[:, None]).set(new)

        return self.replace(arrays=jax.tree.map(put, self.arrays, values))

    def _in_all_layers(self, array: jax.Array, rows: jax.Array) -> jax.Array:
        return iota(len(array) // self.rows)[None] * self.rows + rows[:, None]

    def _locate(
        self, spec: RecurrentState, layer: jax.Array, rows: jax.Array
    ) -> tuple[int, jax.Array]:
        """Which of `arrays` has a layer, and where in them its `rows` are."""
        by_spec = layers_by_spec(self.config)
        rank = (np.array(by_spec[spec], np.int32) < layer).sum(dtype=jnp.int32)
        return list(by_spec).index(spec), rank * self.rows + rows


def layers_by_spec(config: CacheConfig) -> dict[RecurrentState, list[int]]:
    """The layers of each distinct recurrent spec, in the order of `StatePool.arrays`."""
    layers: dict[RecurrentState, list[int]] = {}
    for layer, spec in recurrent_layers(config).items():
        layers.setdefault(spec, []).append(layer)
    return layers


@jax.jit
def copy_states(pool: StatePool, sources: jax.Array, targets: jax.Array) -> StatePool:
    """Copies all layers of `sources[n]` to `targets[n]`, which are other rows, or -1 to skip."""

    def copy(pool: StatePool, source: jax.Array, target: jax.Array, mask: jax.Array) -> StatePool:
        return pool.put_rows(target, mask, pool.take_rows(source))

    return for_pairs(sources, targets, copy, pool, platform=pool.placement.platform)
