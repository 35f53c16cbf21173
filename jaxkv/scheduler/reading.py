"""Reading what entries have produced."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxkv._xla.loops import iota
from jaxkv._xla.masked import NONE, select_rows, take_rows
from jaxkv.scheduler.queue import Queue
from jaxkv.scheduler.results import Finish, Samples
from jaxkv.scheduler.table import RUNNING


def read_entries(
    queue: Queue, entries: jax.Array, exists: jax.Array, first: jax.Array, width: int
) -> Samples:
    """The samples in `entries[R]`, each with `width` places of its output from its `first` on.

    Places outside the output are padded, so `first` may be negative. Where `exists` is false, a
    sample reads as `REJECTED` with no tokens.
    """
    own, place = take_rows(queue.table, entries), first[:, None] + iota(width)[None]
    lengths = jnp.where(exists, own.generated, 0)
    is_real = (place >= 0) & (place < lengths[:, None])

    def window(column: jax.Array, padding: int) -> Any:
        values = take_rows(column, own.output_start[:, None] + place)
        return jnp.where(
            jnp.expand_dims(is_real, range(2, values.ndim)), values, values.dtype.type(padding)
        )

    has_top = queue.logprobs.top.size > 0
    processing = queue.settings.processing
    state = take_rows(processing and processing.state, entries)
    return Samples(
        tokens=window(queue.outputs, NONE),
        logprobs=window(queue.logprobs.chosen, 0),
        lengths=lengths,
        finish=jnp.where(exists, jnp.maximum(own.status, RUNNING), int(Finish.REJECTED)),
        cached=jnp.where(exists, own.cached, 0),
        computed=jnp.where(exists, own.computed, 0),
        drafted=jnp.where(exists, own.drafted, 0),
        accepted=jnp.where(exists, own.accepted, 0),
        top_tokens=window(queue.logprobs.top_tokens, NONE) if has_top else None,
        top_logprobs=window(queue.logprobs.top, 0) if has_top else None,
        processor_state=select_rows(exists, state, jax.tree.map(jnp.zeros_like, state)),
        extras=jax.tree.map(lambda column: window(column, 0), queue.extras),
    )
