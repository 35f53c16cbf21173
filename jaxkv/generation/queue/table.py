"""The table of a queue: one entry for each sample, in the order of arrival.

The samples of one request are called siblings.
"""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct

from jaxkv._xla.masked import at, at_least_two
from jaxkv.blocks.digest import LANES
from jaxkv.generation.results import Finish

NEVER = 2**31 - 1  # Above every id, index and length.

# An entry's status is one of these, or else the `Finish` that it ended with.
FREE = -3  # Removed, or never used.
PAUSED = -2  # Keeps its place and its output, but is not started.
WAITING = -1  # New, or preempted.
RUNNING = int(Finish.RUNNING)


class Table(struct.PyTreeNode):
    """Each column is `int32[E]` unless it says otherwise. A lower index is an older sample."""

    id: jax.Array  # The arrival number. It ascends, and is NEVER in entries that were never used.
    status: jax.Array
    sample: jax.Array  # Its index among its request's samples, whose ids are consecutive.
    prompt_start: jax.Array  # Its prompt's place in `Schedule.prompts`. Siblings share one.
    prompt_length: jax.Array
    transient: jax.Array  # How many of its prompt's last tokens a conversation's next turn lacks.
    output_start: jax.Array  # The first of its `limit` places in `Schedule.outputs`.
    limit: jax.Array  # The most new tokens, with `max_seq_len` taken into account.
    generated: jax.Array  # Its new tokens so far, or the tokens that have been scored.
    cached: jax.Array  # The tokens that it reused when it first started.
    computed: jax.Array  # The tokens that it has put through the model, repeats included.
    salt: jax.Array  # uint32[E, 4]
    reserves: jax.Array  # bool[E] Whether a row is kept vacant while it waits for a prefix.

    @classmethod
    def empty(cls, capacity: int) -> Self:
        def full(value: int) -> jax.Array:
            return jnp.full(capacity, value, jnp.int32)

        return cls(
            id=full(NEVER),
            status=full(FREE),
            sample=full(0),
            prompt_start=full(0),
            prompt_length=full(0),
            transient=full(0),
            output_start=full(0),
            limit=full(0),
            generated=full(0),
            cached=full(0),
            computed=full(0),
            salt=jnp.zeros((capacity, LANES), jnp.uint32),
            reserves=jnp.zeros(capacity, bool),
        )

    def __len__(self) -> int:
        return len(self.id)

    def find(self, ids: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The entries that have these ids, and whether each is there."""
        entries = jnp.minimum(jnp.searchsorted(self.id, ids).astype(jnp.int32), len(self) - 1)
        return entries, (self.id[entries] == ids) & (self.status[entries] != FREE)

    def updated(self, entries: jax.Array, mask: jax.Array, **columns: jax.Array | int) -> Self:
        """Sets columns in the `entries` under the mask. Entries, mask and values may be scalars."""
        entries, mask = jnp.atleast_1d(entries, mask)
        values = {name: jnp.broadcast_to(value, mask.shape) for name, value in columns.items()}
        mask, (entries, values) = at_least_two(mask, (entries, values))
        return self.replace(
            **{name: at(getattr(self, name), entries, mask).set(v) for name, v in values.items()}
        )
