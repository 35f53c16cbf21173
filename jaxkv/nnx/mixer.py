"""What token mixers have in common: one call that runs with the cache or without it."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

from jaxkv import Cache, Step
from jaxkv.layers import LayerSpec
from jaxkv.nnx.groups import Groups, as_causal, runs_of
from jaxkv.nnx.visibility import is_finite, places, sees_only


class TokenMixer(nnx.Module):
    """A layer that mixes the tokens of a sequence. A subclass gives its two ways of doing so."""

    features: int
    spec: Any
    bidirectional = False  # Whether the tokens of a bidirectional run see each other.

    def __call__(
        self,
        cache: Any,
        step: Step | Groups | None,
        layer: int | jax.Array,
        x: jax.Array,
        *,
        runs: ArrayLike | None = None,
    ) -> tuple[Any, jax.Array]:
        """Mixes through the cache, as its layer number `layer`. Returns `(cache, y)`.

        `x` and `y` are `step.tokens.shape + (features,)`. With None for both the cache and the
        step this is `(None, self.forward(x, runs=runs))`, so a model needs only one body. With
        None and `Groups`, it is the same for prompts that their completions share. A step knows
        its own runs. A traced `layer` whose spec is not this module's gives NaN.
        """
        if cache is None and step is None:
            return None, self.forward(x, runs=runs)
        if isinstance(step, Groups):
            if cache is not None:
                raise TypeError("groups need no cache: pass None for it")
            return None, self.forward(x, runs=runs, groups=step)
        if cache is None or step is None:
            missing = "cache" if cache is None else "step"
            raise TypeError(f"expected both a cache and a step, or neither, got no {missing}")
        self._check_spec(specs := cache.config.layers, layer)
        self._check_input(x, step.positions)
        cache, y = self._mix_with_cache(cache, step, layer, x)
        if isinstance(layer, jax.core.Tracer) and len(set(specs)) > 1:  # Too late to raise.
            y = jnp.where(jnp.array([spec == self.spec for spec in specs])[layer], y, jnp.nan)
        return cache, y.astype(x.dtype)

    def forward(
        self,
        x: jax.Array,
        positions: ArrayLike | None = None,
        *,
        runs: ArrayLike | None = None,
        groups: Groups | None = None,
    ) -> jax.Array:
        """Differentiable mixing of whole sequences `x[..., T, features]`, with no cache.

        `positions[..., T]` feed the rotary embedding alone. The default is 0 .. T-1.
        `runs[..., T]` and `groups` are as for `causal_attention`.
        """
        positions = self._locate_tokens(x, positions, groups)
        # A token that is not finite would reach the projections' gradients, whatever the loss. It
        # goes in as zeros, and the queries that see it get NaN afterwards.
        finite = is_finite(x)
        layout = self._layout(runs, groups)
        y = self._mix_without_cache(jnp.where(finite, x, 0), positions, **layout)
        place = places(positions.shape, groups)
        runs = layout.get("runs") if groups is None else runs_of(layout["groups"])
        is_sound = sees_only(finite, place, self._first_visible(place), runs, groups)
        return jnp.where(is_sound, y, jnp.nan).astype(x.dtype)

    def _mix_with_cache(
        self, cache: Cache, step: Step, layer: int | jax.Array, x: jax.Array
    ) -> tuple[Cache, jax.Array]:
        raise NotImplementedError

    def _mix_without_cache(self, x: jax.Array, positions: jax.Array, **layout: Any) -> jax.Array:
        raise NotImplementedError

    def _first_visible(self, position: jax.Array) -> jax.Array:
        return self.spec.first_visible(position)

    def _layout(self, runs: ArrayLike | None, groups: Groups | None) -> dict[str, Any]:
        """The keywords that say which tokens see each other, as far as this layer heeds them."""
        if not self.bidirectional:
            runs, groups = None, groups and as_causal(groups)
        return {name: x for name, x in [("runs", runs), ("groups", groups)] if x is not None}

    def _locate_tokens(
        self, x: jax.Array, positions: ArrayLike | None, groups: Groups | None = None
    ) -> jax.Array:
        """A position for each token of `x`."""
        if x.ndim < 2:
            raise ValueError(f"x must be [..., T, {self.features}], got {x.shape}")
        if groups is not None:
            self._check_input(x, groups.positions)
            positions = groups.positions if positions is None else positions
        positions = jnp.arange(x.shape[-2]) if positions is None else jnp.asarray(positions)
        positions = jnp.broadcast_to(positions, x.shape[:-1])
        self._check_input(x, positions)
        return positions

    def _check_input(self, x: jax.Array, positions: jax.Array) -> None:
        if x.shape != (expected := (*positions.shape, self.features)):
            raise ValueError(f"x must have shape {expected}, got {x.shape}")

    def _check_spec(self, specs: tuple[LayerSpec, ...], layer: int | jax.Array) -> None:
        """The cache's spec sets the mask. Were it another, sampling would part from training."""
        if isinstance(layer, numbers.Integral) and 0 <= int(layer) < len(specs):
            specs = (specs[int(layer)],)
        if self.spec not in specs:
            found = " or ".join(str(spec) for spec in dict.fromkeys(specs))
            raise ValueError(f"the cache's layer must be {self.spec}, got {found}")
