"""Causal attention by cuDNN, through JAX, for the calls that it serves."""

import jax
import jax.numpy as jnp

from jaxkv._xla.shardings import splitting_axes
from jaxkv.attention.options import AttentionOptions
from jaxkv.placement import Placement


def serves(q: jax.Array, k: jax.Array, v: jax.Array, options: AttentionOptions) -> bool:
    """For `[B, T, heads, D]`. There is no cache here, so the default device speaks for all."""
    return (
        Placement.of().chip.is_kernel_capable
        and q.dtype == k.dtype == v.dtype in (jnp.bfloat16, jnp.float16)
        and q.shape[3] == v.shape[3] in range(8, 129, 8)
        and q.shape[1] % 2 == 0  # cuDNN's backward pass may refuse an odd length.
        and isinstance(options.scale, float)
        and (options.soft_cap, options.score_mod, options.needs_lse) == (None, None, False)
        and not (splitting_axes(q) or jax.sharding.get_abstract_mesh().manual_axes)
    )


def attend(q: jax.Array, k: jax.Array, v: jax.Array, scale: float, window: int | None) -> jax.Array:
    sides = None if window is None or window >= q.shape[1] else (window - 1, 0)
    return jax.nn.dot_product_attention(
        q, k, v, scale=scale, is_causal=True, local_window_size=sides, implementation="cudnn"
    )
