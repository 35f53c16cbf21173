"""*Attachments*: what a request has beside its tokens, in the form that the bookkeeping reads.

Its *inputs* hold for all its tokens. Its *vectors* each stand for one token. A *run* is some
consecutive vectors that see each other, so that K and V of each depend on all of them.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxkv._xla.loops import sum_i32
from jaxkv._xla.masked import NONE, gather_clipped
from jaxkv.blocks.digest import scramble

NOWHERE = 2**31 - 1  # The place of padding, after every other.


class Vectors(struct.PyTreeNode):
    """The vectors of some prompts in one list, so that a prompt with few takes little room.

    The prompts lie on one line, and a *place* is a point on it. The arrays may be NumPy's.
    """

    place: Any  # int32[S] Ascending.
    values: Any  # float[S, F]
    before: Any  # int32[S] How many of its run come before it. 0 outside a run.
    after: Any  # int32[S]
    hint: Any  # int32[S] A quick hash of its values, to guess which prompts are alike.
    has_runs: bool = struct.field(pytree_node=False)  # If not, attention is compiled as causal.

    @classmethod
    def padding(cls, size: int, vector: Any, has_runs: bool, xp: Any = jnp) -> Self:
        """So many unused items, for vectors of this shape and dtype."""
        numbers = (xp.zeros(size, np.int32) for _ in range(3))
        values = xp.zeros((size, *vector.shape), vector.dtype)
        return cls(xp.full(size, NOWHERE, np.int32), values, *numbers, has_runs=has_runs)  # type: ignore[misc]

    def __len__(self) -> int:
        return len(self.place)

    def part(self, start: int, end: int) -> Self:
        return jax.tree.map(lambda column: column[start:end], self)

    @property
    def count(self) -> jax.Array:
        return sum_i32(self.place != NOWHERE)

    def count_before(self, place: jax.Array) -> jax.Array:
        return jnp.searchsorted(self.place, place, method="scan_unrolled").astype(jnp.int32)

    def find(self, place: jax.Array) -> jax.Array:
        """The index of the vector at each place, or NONE."""
        index = self.count_before(place)
        return jnp.where(gather_clipped(self.place, index) == place, index, NONE)


class Attachments(NamedTuple):
    """Those of B rows."""

    inputs: Any = None  # A pytree of [B, ...].
    vectors: Vectors | None = None
    origins: Any = None  # int32[B] The place of each row's position 0.
    ends: Any = None  # int32[B] A row has no vector from this position on. NONE if it is malformed.

    @property
    def has_runs(self) -> bool:
        return self.vectors is not None and self.vectors.has_runs

    def without_first(self, count: jax.Array) -> "Attachments":
        """The same, with each row's positions counted from its position `count[B]`."""
        if self.vectors is None:
            return self
        count = jnp.clip(count, 0, jnp.maximum(self.ends, 0))
        return self._replace(origins=self.origins + count, ends=self.ends - count)

    def find(self, row: jax.Array, position: jax.Array) -> jax.Array:
        """The index of the vector at each row's position, or NONE. The two broadcast."""
        assert self.vectors is not None
        index = self.vectors.find(gather_clipped(self.origins, row) + position)
        return jnp.where((position >= 0) & (position < gather_clipped(self.ends, row)), index, NONE)

    def can_cut(self, row: jax.Array, position: jax.Array) -> jax.Array:
        """Whether a step or a hit may end just before `position`."""
        return self.run_start(row, position) == position

    def run_start(self, row: jax.Array, position: jax.Array) -> jax.Array:
        """The nearest point at or before `position` where a sequence can be cut."""
        if self.vectors is None or not self.has_runs:
            return position
        return position - pick(self.vectors.before, self.find(row, position))

    def run_end(self, row: jax.Array, position: jax.Array) -> jax.Array:
        """The nearest such point at or after `position`."""
        if self.vectors is None or not self.has_runs:
            return position
        return position + pick(self.vectors.after, self.find(row, position - 1))


NOTHING = Attachments()


def pick(column: jax.Array, index: jax.Array) -> jax.Array:
    """`column[index]`, with zeros for NONE."""
    exists = jnp.expand_dims(index != NONE, range(index.ndim, index.ndim + column.ndim - 1))
    return jnp.where(exists, gather_clipped(column, index), jnp.zeros((), column.dtype))


def as_words(rows: Any) -> Any:
    """`uint32[B, words]`: the bits of `rows[B, ...]`, which may be NumPy's."""
    flat = rows.reshape(len(rows), rows.size // len(rows))
    if isinstance(flat, np.ndarray):
        flat = np.ascontiguousarray(flat)
    bits = flat if flat.dtype == bool else flat.view(f"uint{8 * min(flat.dtype.itemsize, 4)}")
    return bits.astype(np.uint32)


def hint_of(tree: Any) -> Any:
    """`uint32[B]`: a quick hash of each row of a pytree. A collision may cost only time."""
    total: Any = np.uint32(0)
    for words in map(as_words, jax.tree.leaves(tree)):
        places: Any = np.arange(1, words.shape[1] + 1, dtype=np.uint32)[None]
        total = scramble(words, places + total[..., None]).sum(axis=1, dtype=np.uint32)
    return total
