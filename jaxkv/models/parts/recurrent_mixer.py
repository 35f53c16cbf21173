"""What the mixers that keep a state share: one cell serves them with the cache and without it."""

from contextlib import nullcontext
from typing import Any

import jax
import jax.numpy as jnp

from jaxkv import Cache, RecurrentState, Step
from jaxkv._xla.loops import varying
from jaxkv._xla.shardings import unshard_rows
from jaxkv.cache.recurrence import recur_in_spans
from jaxkv.nnx.mixer import TokenMixer
from jaxkv.recurrent import SpanCell


class RecurrentMixer(TokenMixer):
    """Projects each token, runs a cell along the sequence, and projects what that gives.

    Attributes:
      reach: How many tokens an output depends on, or None for all that came before.
    """

    spec: RecurrentState
    reach: int | None

    def _project_in(self, x: jax.Array) -> tuple[Any, jax.Array]:
        """The cell's inputs, as a pytree of `[..., T, width]`, and the gate of its outputs."""
        raise NotImplementedError

    def _make_cell(self) -> SpanCell:
        raise NotImplementedError

    def _project_out(self, y: jax.Array, gate: jax.Array) -> jax.Array:
        raise NotImplementedError

    def _mix_with_cache(
        self, cache: Cache, step: Step, layer: int | jax.Array, x: jax.Array
    ) -> tuple[Cache, jax.Array]:
        inputs, gate = self._project_in(x)
        cache, y = recur_in_spans(cache, step, layer, self._make_cell(), inputs)
        return cache, self._project_out(y, gate)

    def _mix_without_cache(self, x: jax.Array, positions: jax.Array, **layout: Any) -> jax.Array:
        (inputs, gate), cell = self._project_in(x), self._make_cell()

        def run(row: Any) -> jax.Array:
            return cell(varying(self.spec.zeros()), row, jnp.int32(x.shape[-2]))[1]

        def run_groups(inputs: Any) -> jax.Array:
            return layout["groups"].continue_from(cell, varying(self.spec.zeros()), inputs)

        for _ in x.shape[:-2]:
            run = jax.vmap(run)
        # Rows may be split over an explicit axis, which the state's zeros then need to know of.
        mesh = jax.typeof(gate).sharding.mesh
        with jax.sharding.use_abstract_mesh(mesh) if mesh.explicit_axes else nullcontext():
            y = (run_groups if layout else run)(jax.tree.map(unshard_rows, inputs))
        return self._project_out(y, gate)

    def _first_visible(self, position: jax.Array) -> jax.Array:
        if self.reach is None:
            return jnp.zeros_like(position)
        return (position + 1 - self.reach).clip(0)
