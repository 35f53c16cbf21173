"""Where the rows of one step lie among its tokens. The bookkeeping makes it; the layers read it."""

import jax
from flax import struct


class Batch(struct.PyTreeNode):
    """B rows over N tokens. A padded `[B, T]` step is flattened, so that N is B * T.

    Padding rows and refused rows have a count of 0.
    """

    seqs: jax.Array  # int32[B] The row's slot, always in range.
    offsets: jax.Array  # int32[B] The index, among the N, of the row's first token.
    starts: jax.Array  # int32[B] The position of that token in its sequence.
    counts: jax.Array  # int32[B] The row's accepted tokens.
    rows: jax.Array  # int32[N] The token's row, always in range.
    positions: jax.Array  # int32[N] 0 where the token is not accepted.
    mask: jax.Array  # bool[N] Whether the token is accepted.
    width: int = struct.field(pytree_node=False)  # No row has more tokens. It is T, or less.
    packed: bool = struct.field(pytree_node=False)  # If not, row b starts at b * width.
    # int32[N] The end of the token's bidirectional run, or its own position. None with no runs.
    last_visible: jax.Array | None = None

    @property
    def is_mixed(self) -> bool:
        """Whether rows of one token may lie beside longer ones, with no padding to hide it."""
        return self.packed and len(self.counts) > 1 and self.width > 1
