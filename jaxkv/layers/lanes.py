"""How a token's heads fill the rows of 128 lanes that a TPU's attention kernel reads."""

from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import DTypeLike

LANES = 128
KERNEL_DTYPES = ("float32", "bfloat16")
MOST_PADDING = 0.5  # As a share of K and V. A pool that needs more is not laid out for the kernel.


def most_head_dim(dtype: DTypeLike) -> int:
    """The widest head that the kernel reads from a pool of float32 or bfloat16.

    It picks K and V out of a page with strided loads, which Mosaic has for rows of 128 lanes alone:
    https://github.com/vllm-project/vllm/issues/16521. One head of bfloat16 needs no stride, as its
    K and V share 32-bit words.
    """
    return 2 * LANES if jnp.dtype(dtype) == jnp.bfloat16 else LANES


class Lanes(NamedTuple):
    """The K, or the V, of one token as `rows` rows of `width` features, filled up with zeros.

    Two heads that are at most 64 wide share a row. So 8 heads of 64 are 4 rows of 128, and 3
    heads of 64 are 2 rows, with a padding of a third.
    """

    heads: int
    head_dim: int

    @property
    def width(self) -> int:
        return -(-self.head_dim // LANES) * LANES

    @property
    def heads_per_row(self) -> int:
        # Every query is multiplied with its whole row, so more heads would waste more products.
        return min(self.width // self.head_dim, 2)

    @property
    def rows(self) -> int:
        return -(-self.heads // self.heads_per_row)

    @property
    def padding(self) -> float:
        """The zeros, as a share of the features."""
        return self.rows * self.width / (self.heads * self.head_dim) - 1
