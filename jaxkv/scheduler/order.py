"""The order in which requests start."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkv._xla.loops import fori_loop, iota
from jaxkv.blocks.attachments import Vectors
from jaxkv.blocks.digest import scramble
from jaxkv.checks import whole_number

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


def checked_order(order: str) -> str:
    if order not in ORDERS:
        raise ValueError(f"order must be one of {ORDERS}, got {order!r}")
    return order


def prefix_order(
    prompts: jax.Array, lengths: jax.Array, salt: jax.Array, block_size: int
) -> jax.Array:
    """`int32[R]`: requests that share leading blocks side by side, and otherwise as they came.

    It is a radix sort from the last block to the first. At each depth, a request's key is the
    index of the first request with the same blocks so far. For the prompts AB, CD, AE and AB the
    keys are (0, 0), (1, 1), (0, 2) and (0, 0), so the order is 0, 3, 2, 1.
    """
    count, most = len(prompts), prompts.shape[1] // block_size
    if count == 1 or most == 0:
        return iota(count)
    depths = jnp.sort(lengths)[-2] // block_size  # No two prompts share more.

    # A weak hash will do: a collision only seats two requests together.
    def hashed(depth: jax.Array) -> jax.Array:
        positions = depth * block_size + iota(block_size)[None]
        tokens = lax.dynamic_slice_in_dim(prompts, depth * block_size, block_size, axis=1)
        tokens = jnp.where(positions < lengths[:, None], tokens, -1)
        return scramble(tokens, positions).sum(axis=1, dtype=jnp.uint32)

    def sort_by_block(done: jax.Array, state: tuple[jax.Array, jax.Array]) -> Any:
        prefix, order = state
        by_prefix = jnp.argsort(prefix, stable=True)
        first_alike = by_prefix[jnp.searchsorted(prefix[by_prefix], prefix)]
        order = order[jnp.argsort(first_alike[order], stable=True)]
        return prefix - hashed(depths - done - 1), order

    salts = scramble(salt, iota(salt.shape[1])[None]).sum(axis=1, dtype=jnp.uint32)
    prefix = fori_loop(depths, lambda depth, sums: sums + hashed(depth), salts, max_steps=most)
    return fori_loop(depths, sort_by_block, (prefix, iota(count)), max_steps=most)[1]


def likeness(prompt: np.ndarray, vectors: Vectors | None) -> np.ndarray:
    """One prompt's tokens with the hints of its vectors added, so that two images tell apart."""
    if vectors is None or not len(prompt):
        return prompt
    hinted = prompt.copy()
    hinted[vectors.place] += vectors.hint
    return hinted


def ragged_order(
    order: str, prompts: Sequence[np.ndarray], salt: np.ndarray, block_size: int
) -> list[int]:
    """Any of the `ORDERS` on the host, for prompts that are not padded to one length."""
    if len(prompts) == 1:
        return [0]
    if order != "prefix":
        return batch_order(len(prompts), order).tolist()
    first_alike: dict[tuple[Any, int, bytes], int] = {}

    def path(request: int) -> list[int]:
        """The first request with the same prefix, for a prefix of each number of blocks."""
        prompt, firsts = prompts[request], [salt[request].tobytes()]
        for start in range(0, len(prompt) + 1, block_size):
            block = firsts[-1], start, prompt[start : start + block_size].tobytes()
            firsts.append(first_alike.setdefault(block, request))
        return firsts[1:]

    return sorted(range(len(prompts)), key=path)
