"""One step of a batch: what `allocate` hands to the model, to `attend` and to `commit`."""

import jax
import jax.numpy as jnp
from flax import struct

from jaxkv.batch import Batch
from jaxkv.blocks.books import Books
from jaxkv.blocks.steps import Opened
from jaxkv.loops import iota
from jaxkv.masked import peek


class Step(struct.PyTreeNode):
    """The tokens that one call of `allocate` made room for. A pytree.

    Attributes:
      tokens: `int32[B, T]` if padded or `int32[T]` if packed, as they were given.
      positions: In the shape of `tokens`: each one's place in its sequence; 0 if not accepted.
      mask: In the shape of `tokens`: true for accepted tokens.
    """

    tokens: jax.Array
    positions: jax.Array
    mask: jax.Array
    _opened: Opened = struct.field(repr=False)
    _num_logits: int = struct.field(pytree_node=False, repr=False)

    @property
    def status(self) -> jax.Array:
        """`int32[B]`: each row's `Status`."""
        return self._opened.status

    def last(self, x: jax.Array) -> jax.Array:
        """The features of each row's last tokens, so that only those need logits.

        Args:
          x: `tokens.shape + features`.

        Returns:
          `[B, num_logits, *features]`, with the row's last token last. Zeros come first where a
          row has fewer tokens.
        """
        x, lead = jnp.asarray(x), self.tokens.shape
        if x.shape[: len(lead)] != lead:
            raise ValueError(f"x must start with the tokens' shape {lead}, got {x.shape}")
        x = x.reshape(-1, *x.shape[len(lead) :])
        nth = self._opened.asked[:, None] - self._num_logits + iota(self._num_logits)[None]
        picked = peek(x, self._opened.batch.offsets[:, None] + nth)
        exists = jnp.expand_dims(nth >= 0, range(2, picked.ndim))
        return jnp.where(exists, picked, jnp.zeros((), x.dtype))


def make_step(tokens: jax.Array, opened: Opened, num_logits: int) -> Step:
    positions, mask = (x.reshape(tokens.shape) for x in (opened.batch.positions, opened.batch.mask))
    return Step(tokens, positions, mask, opened, num_logits)


def opened_of(step: Step) -> Opened:
    if not isinstance(step, Step):
        raise TypeError(f"step must be the Step that allocate returned, got {type(step).__name__}")
    return step._opened


def open_batch(books: Books, step: Step) -> tuple[Batch, jax.Array]:
    """The rows of a step that may still be written, and `bool[N]`: its refused tokens.

    A row that was committed or released since counts as refused: its blocks may be another's.
    """
    opened = opened_of(step)
    batch, counts = opened.batch, opened.counts_now(books)
    nth = iota(len(batch.rows)) - peek(batch.offsets, batch.rows)
    mask = nth < peek(counts, batch.rows)
    refused = (nth < peek(opened.asked, batch.rows)) & ~mask
    positions = jnp.where(mask, batch.positions, 0)
    return batch.replace(counts=counts, mask=mask, positions=positions), refused
