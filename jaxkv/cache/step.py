"""One step of a batch: what `allocate` hands to the model, to its layers and to `commit`."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jaxkv._xla.loops import iota
from jaxkv._xla.masked import gather_clipped
from jaxkv.attention import Plans
from jaxkv.batch import Batch
from jaxkv.blocks.state import BlockState
from jaxkv.blocks.steps import Allocation


class Step(struct.PyTreeNode):
    """The tokens that one call of `allocate` made room for. A pytree.

    A step belongs to the cache that made it. On another, or once its row is committed or released,
    it writes and commits nothing, and its tokens give NaN. A copy counts as the same cache. So does
    any with the same config and key in which that slot was fed the same steps, but rows that shared
    blocks when the step was made may give NaN unless they share them there too.

    Attributes:
      tokens: `int32[B, T]` if padded or `int32[T]` if packed, as they were given.
      positions: In the shape of `tokens`: each one's position in its sequence; 0 if not accepted.
      mask: In the shape of `tokens`: true for accepted tokens.
      seqs: `int32[B]`: each row's slot, as it was given.
    """

    tokens: jax.Array
    positions: jax.Array
    mask: jax.Array
    seqs: jax.Array
    _allocation: Allocation = struct.field(repr=False)
    _plans: Plans = struct.field(repr=False)
    _num_logits: int = struct.field(pytree_node=False, repr=False)
    _tentative: int = struct.field(default=0, pytree_node=False, repr=False)
    _is_sampled: jax.Array | None = struct.field(default=None, repr=False)

    @property
    def status(self) -> jax.Array:
        """`int32[B]`: each row's `Status`."""
        return self._allocation.status

    @property
    def counts(self) -> jax.Array:
        """`int32[B]`: each row's accepted tokens; 0 for padding and for a refused row."""
        return self._allocation.batch.counts

    @property
    def rows(self) -> jax.Array:
        """In the shape of `tokens`: each one's row. Padding has one too, so mind `mask`."""
        return self._allocation.batch.rows.reshape(self.tokens.shape)

    @property
    def inputs(self) -> Any:
        """Each row's inputs, a pytree of `[B, ...]`, or None. `inputs[rows]` gives each token's."""
        return self._allocation.inputs

    @property
    def embeddings(self) -> jax.Array | None:
        """`tokens.shape + (F,)`: each token's vector, or zeros. None if no request can have any."""
        return self._vectors()[0]

    @property
    def is_embedded(self) -> jax.Array | None:
        """In the shape of `tokens`: true where a vector stands for one. None with `embeddings`."""
        return self._vectors()[1]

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
        nth = self._allocation.asked[:, None] - self._num_logits + iota(self._num_logits)[None]
        picked = gather_clipped(x, self._allocation.batch.offsets[:, None] + nth)
        exists = jnp.expand_dims(nth >= 0, range(2, picked.ndim))
        return jnp.where(exists, picked, jnp.zeros((), x.dtype))

    def _vectors(self) -> tuple[jax.Array | None, jax.Array | None]:
        if (vectors := self._allocation.vectors) is None:
            return None, None
        shape = self.tokens.shape
        return vectors.values.reshape(*shape, -1), vectors.mask.reshape(shape)


def make_step(
    seqs: jax.Array,
    tokens: jax.Array,
    allocation: Allocation,
    plans: Plans,
    num_logits: int,
    tentative: int = 0,
) -> Step:
    batch = allocation.batch
    positions, mask = (x.reshape(tokens.shape) for x in (batch.positions, batch.mask))
    return Step(tokens, positions, mask, seqs, allocation, plans, num_logits, tentative)


def allocation_of(step: Step) -> Allocation:
    if not isinstance(step, Step):
        raise TypeError(f"step must be the Step that allocate returned, got {type(step).__name__}")
    return step._allocation


def vectors_of(step: Step) -> tuple[jax.Array | None, jax.Array | None]:
    """`step.embeddings` and `step.is_embedded`, for a model that can do without them."""
    return step._vectors()


def tentative_of(step: Step) -> int:
    """How many of each row's last tokens `commit` may refuse."""
    return step._tentative


def repeats_tokens(step: Step) -> bool:
    """Whether `step.last` gives more features than the step has tokens."""
    return len(step.seqs) * step._num_logits > step.tokens.size


def sampled_if(step: Step, condition: jax.Array) -> Step:
    """The step, marked as one whose logits nobody reads unless `condition` holds."""
    return step.replace(_is_sampled=condition)


def is_sampled(step: Step) -> jax.Array | None:
    """What `sampled_if` was given, or None if the logits are always needed."""
    return step._is_sampled


def plans_of(step: Step, state: BlockState) -> Plans:
    """The step's attention plans, unless they were made for other layers or sizes."""
    return step._plans if step._allocation.config == state.config else {}


def open_batch(state: BlockState, step: Step) -> tuple[Batch, jax.Array]:
    """The rows of a step that may still be written, and `bool[N]`: the tokens of the others."""
    allocation = allocation_of(step)
    batch, counts = allocation.batch, allocation.open_counts(state)
    nth = iota(len(batch.rows)) - gather_clipped(batch.offsets, batch.rows)
    # In a step with no token, all padding belongs to a row that starts after it.
    mask = (nth >= 0) & (nth < gather_clipped(counts, batch.rows))
    refused = (nth >= 0) & (nth < gather_clipped(allocation.asked, batch.rows)) & ~mask
    positions = jnp.where(mask, batch.positions, 0)
    return batch.replace(counts=counts, mask=mask, positions=positions), refused
