"""The order in which requests start."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv.blocks.digest import scramble
from jaxkv.checks import whole_number
from jaxkv.loops import fori_loop, iota, running_total

FIXED_ORDERS = ("sequential", "reversed", "interleaved")
ORDERS = (*FIXED_ORDERS, "prefix")


def batch_order(n: int, order: str) -> np.ndarray:
    """`int32[n]`: the requests in the sequence in which a fixed order starts them.

    Args:
      n: The number of requests.
      order: "sequential", "reversed", or "interleaved": 0, mid, 1, mid+1, ..., an odd one last.
    """
    index = np.arange(whole_number("n", n, least=0), dtype=np.int32)
    if order not in FIXED_ORDERS:
        raise ValueError(f"order must be one of the fixed orders {FIXED_ORDERS}, got {order!r}")
    if order == "interleaved":
        paired = n - n % 2
        index[:paired] = index[:paired].reshape(2, n // 2).T.ravel()
    return index[::-1].copy() if order == "reversed" else index


def prefix_order(
    prompts: jax.Array, lengths: jax.Array, salt: jax.Array, block_size: int
) -> jax.Array:
    """`int32[R]`: requests that share leading blocks side by side, and otherwise as they came.

    A radix sort, from the last block to the first, on the first request with the same prefix.
    """
    position = iota(prompts.shape[1])[None]
    tokens = jnp.where(position < lengths[:, None], prompts, -1)
    salts = scramble(salt, iota(salt.shape[1])[None]).sum(1, jnp.uint32, keepdims=True)
    # A weak hash will do: a collision only seats two requests together.
    hashes = salts + running_total(scramble(tokens, position), axis=1, dtype=jnp.uint32)
    depths = jnp.clip(lengths.max(), 0, prompts.shape[1]) // block_size

    def sort_by_block(done: jax.Array, order: jax.Array) -> jax.Array:
        prefix = hashes[:, (depths - done) * block_size - 1]
        by_prefix = jnp.argsort(prefix, stable=True)
        first_alike = by_prefix[jnp.searchsorted(prefix[by_prefix], prefix)]
        return order[jnp.argsort(first_alike[order], stable=True)]

    most = prompts.shape[1] // block_size
    return fori_loop(depths, sort_by_block, iota(len(prompts)), max_steps=most)
