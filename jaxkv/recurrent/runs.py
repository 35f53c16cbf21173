"""Which tokens of a step a cell is to run along."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct

from jaxkv.batch import Batch


class Runs(struct.PyTreeNode):
    """For each of B rows, some consecutive tokens among N."""

    seqs: jax.Array  # int32[B] The row's slot, always in range.
    offsets: jax.Array  # int32[B] The index, among the N, of the run's first token.
    counts: jax.Array  # int32[B]
    tokens: int = struct.field(pytree_node=False)  # N
    width: int = struct.field(pytree_node=False)  # No run is longer.
    # Whether runs of one token may lie beside long ones, which they should not be padded to.
    is_mixed: bool = struct.field(pytree_node=False)

    @classmethod
    def of(cls, batch: Batch) -> Self:
        tokens = len(batch.rows)
        return cls(batch.seqs, batch.offsets, batch.counts, tokens, batch.width, batch.is_mixed)

    def split(self, last: int) -> tuple[Self, Self]:
        """The runs without their `last` tokens, and those tokens."""
        rest = jnp.maximum(self.counts - last, 0)
        tail = self.replace(offsets=self.offsets + rest, counts=self.counts - rest)
        return self.replace(counts=rest), tail.replace(width=min(last, self.width), is_mixed=False)
