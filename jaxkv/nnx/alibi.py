"""ALiBi, from Press et al., "Train Short, Test Long" (2022): a penalty that grows with distance."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv.cache.arguments import ScoreMod


def alibi(num_heads: int) -> ScoreMod:
    """The `score_mod` of a layer with so many query heads."""
    slopes = _slopes(num_heads)

    def score_mod(
        score: jax.Array, head: jax.Array, q_position: jax.Array, k_position: jax.Array
    ) -> jax.Array:
        # The distance is exact as an integer, however far into the sequence both positions are.
        return score - jnp.asarray(slopes)[head] * (q_position - k_position).astype(score.dtype)

    return score_mod


def _slopes(num_heads: int) -> np.ndarray:
    """For 8 heads: 1/2, 1/4, .. 1/256. Heads past a power of two get the slopes between those."""
    whole = 1 << num_heads.bit_length() - 1
    exponents = np.concatenate([np.arange(whole) + 1, np.arange(num_heads - whole) + 0.5])
    return np.exp2(-8 * exponents / whole).astype(np.float32)
