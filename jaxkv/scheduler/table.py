"""The table of a queue: one entry for each sample, in the order in which they are served."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct

from jaxkv._xla.masked import at, at_least_two
from jaxkv.cache.capacity import fits
from jaxkv.config import CacheConfig
from jaxkv.scheduler.requests import Requests
from jaxkv.scheduler.results import Finish

NEVER = 2**31 - 1  # Above every id, index and length.

# An entry's status is one of these, or else the `Finish` that it ended with.
FREE = -2  # Removed, or never used.
WAITING = -1  # New, or preempted.
RUNNING = int(Finish.RUNNING)


class Table(struct.PyTreeNode):
    """What was asked of each entry, and how far it has come. The columns are `int32[E]`.

    An entry's index is its *rank*: a lower one starts sooner, and is preempted later.
    """

    request: Requests  # Its `start` is a place in `Queue.prompts`, which siblings share.
    id: jax.Array  # The arrival number, or NEVER in an entry that was never used.
    status: jax.Array
    context: jax.Array  # The tokens before the first one that is generated or scored.
    output_start: jax.Array  # The first of its `limit` places in `Queue.outputs`.
    generated: jax.Array  # Its new tokens so far, or the tokens that have been scored.
    cached: jax.Array  # The tokens that it reused when it first started.
    stateless: jax.Array  # The further ones whose blocks it then found, but no checkpoint.
    computed: jax.Array  # The tokens that it has put through the model, repeats included.
    drafted: jax.Array  # Those of them that were guesses.
    accepted: jax.Array  # The guesses that were kept.
    is_greedy: jax.Array  # bool[E] Whether each token that it has scored was the likeliest.

    @classmethod
    def of(cls, config: CacheConfig, samples: Requests, most_output: int = NEVER) -> Self:
        """The entries of these samples, yet to be given ids and places for their tokens.

        One with a limit of 0 has ended already. So has one that can never run, or that may make
        more than `most_output` tokens: it is `REJECTED`.
        """
        samples = jax.tree.map(jnp.asarray, samples)
        length, scores = samples.length, samples.scores
        context = jnp.where(scores, length - samples.limit, length)
        # The last token of a scored text is never fed, and so needs no place in the cache.
        longest = config.max_seq_len + scores.astype(jnp.int32)
        limit = jnp.clip(samples.limit, 0, longest - context)
        can_run = fits(config, context + limit - 1) & (limit <= most_output)
        status = jnp.where(can_run, WAITING, int(Finish.REJECTED))
        status = jnp.where(limit > 0, status, int(Finish.LENGTH))
        status = jnp.where((length > 0) & (length <= longest), status, int(Finish.REJECTED))
        waits = status == WAITING
        return cls(
            request=samples.replace(
                length=jnp.where(waits, length, 0), limit=jnp.where(waits, limit, 0)
            ),
            id=jnp.full_like(length, NEVER),
            status=jnp.where(length < 0, FREE, status).astype(jnp.int32),
            context=jnp.where(waits, context, 0),
            output_start=jnp.zeros_like(length),
            generated=jnp.zeros_like(length),
            cached=jnp.zeros_like(length),
            stateless=jnp.zeros_like(length),
            computed=jnp.zeros_like(length),
            drafted=jnp.zeros_like(length),
            accepted=jnp.zeros_like(length),
            is_greedy=jnp.ones_like(scores),
        )

    def __len__(self) -> int:
        return len(self.id)

    def with_request(self, **columns: object) -> Self:
        return self.replace(request=self.request.replace(**columns))

    def update(self, entries: jax.Array, mask: jax.Array, **columns: jax.Array | int) -> Self:
        """Sets columns in the `entries` under the mask. Entries, mask and values may be scalars."""
        entries, mask = jnp.atleast_1d(entries, mask)
        values = {name: jnp.broadcast_to(value, mask.shape) for name, value in columns.items()}
        mask, (entries, values) = at_least_two(mask, (entries, values))
        return self.replace(
            **{name: at(getattr(self, name), entries, mask).set(v) for name, v in values.items()}
        )
