"""What token mixers have in common: one call that runs with the cache or without it."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

from jaxkv import Cache, Step
from jaxkv._xla.loops import iota
from jaxkv.layers import LayerSpec
from jaxkv.nnx.cache_free import is_finite, last_visible


class TokenMixer(nnx.Module):
    """A layer that mixes the tokens of a sequence. A subclass gives its two ways of doing so."""

    features: int
    spec: Any
    bidirectional = False  # Whether the tokens of a bidirectional run see each other.

    def __call__(
        self,
        cache: Any,
        step: Step | None,
        layer: int | jax.Array,
        x: jax.Array,
        *,
        runs: ArrayLike | None = None,
    ) -> tuple[Any, jax.Array]:
        """Mixes through the cache, as its layer number `layer`. Returns `(cache, y)`.

        `x` and `y` are `step.tokens.shape + (features,)`. With None for both the cache and the
        step this is `(None, self.forward(x, runs=runs))`, so a model needs only one body. A step
        knows its own runs. A traced `layer` whose spec is not this module's gives NaN.
        """
        if cache is None and step is None:
            return None, self.forward(x) if runs is None else self.forward(x, runs=runs)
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
        self, x: jax.Array, positions: ArrayLike | None = None, *, runs: ArrayLike | None = None
    ) -> jax.Array:
        """Differentiable mixing of whole sequences `x[..., T, features]`, with no cache.

        `positions[..., T]` feed the rotary embedding alone. The default is 0 .. T-1.
        `runs[..., T]` is as for `causal_attention`.
        """
        positions = self._locate_tokens(x, positions)
        # A token that is not finite would reach the projections' gradients, whatever the loss. It
        # goes in as zeros, and the queries that see it get NaN afterwards.
        finite = is_finite(x)
        given = {"runs": runs} if self.bidirectional and runs is not None else {}
        y = self._mix_without_cache(jnp.where(finite, x, 0), positions, **given)
        return jnp.where(self._sees_only(finite, **given), y, jnp.nan).astype(x.dtype)

    def _mix_with_cache(
        self, cache: Cache, step: Step, layer: int | jax.Array, x: jax.Array
    ) -> tuple[Cache, jax.Array]:
        raise NotImplementedError

    def _mix_without_cache(self, x: jax.Array, positions: jax.Array) -> jax.Array:
        raise NotImplementedError

    def _sees_only(self, chosen: jax.Array, runs: Any = None) -> jax.Array:
        """For each token, whether all that it sees are among `chosen[..., T, 1]`."""
        key = jnp.expand_dims(iota(chosen.shape[-2]), range(chosen.ndim - 1))
        last = key.mT if runs is None else last_visible(runs, chosen.shape[:-1])[..., None]
        hidden = (key < self.spec.first_visible(key.mT)) | (key > last)
        return (hidden | chosen.mT).all(-1, keepdims=True)

    def _locate_tokens(self, x: jax.Array, positions: ArrayLike | None) -> jax.Array:
        """A position for each token of `x`."""
        if x.ndim < 2:
            raise ValueError(f"x must be [..., T, {self.features}], got {x.shape}")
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
