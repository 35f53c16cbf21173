"""The sampler's settings for each of some samples. What none of them uses is None."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxkv._xla.masked import NONE
from jaxkv.cache.arguments import is_key
from jaxkv.sampling.draws import Draws
from jaxkv.sampling.penalties import Bans, Penalties
from jaxkv.sampling.processors import Processing


class Settings(struct.PyTreeNode):
    """Columns with one row for each sample. In the optional ones, zeros change nothing."""

    stop_tokens: jax.Array  # int32[B, stops] Padded with NONE.
    draws: Draws | None = None
    penalties: Penalties | None = None
    bans: Bans | None = None
    min_tokens: jax.Array | None = None  # int32[B]
    reports_draws: jax.Array | None = None  # bool[B] True for `logprobs="sampling"`.
    processing: Processing | None = None

    def widened(self, other: Self, xp: Any = jnp) -> Self:
        """The same settings, with every column that `other` has too."""
        rows, stops = self.stop_tokens.shape

        def zeros(leaf: jax.Array) -> jax.Array:
            return (jnp if is_key(leaf) else xp).zeros((rows, *leaf.shape[1:]), leaf.dtype)

        added = {
            name: jax.tree.map(zeros, getattr(other, name))
            for name, column in vars(self).items()
            if column is None
        }
        if (more := other.stop_tokens.shape[1] - stops) > 0:
            padding = xp.full((rows, more), NONE, np.int32)
            added["stop_tokens"] = xp.concatenate([self.stop_tokens, padding], axis=1)
        return self.replace(**added)
