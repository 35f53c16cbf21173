"""Picking a token for each row that has computed all that it has, and keeping it."""

import jax
import jax.numpy as jnp

from jaxkv._xla.loops import Items, for_items
from jaxkv._xla.masked import at, gather_clipped, put_rows, take_rows
from jaxkv.generation.queue.state import Queue
from jaxkv.generation.queue.table import RUNNING
from jaxkv.generation.results import Finish
from jaxkv.sampling.history import History
from jaxkv.sampling.picking import pick

_LOGITS_PER_PASS = 2**17  # So many stay in a CPU's cache through the sampler's passes over them.


def record_tokens(queue: Queue, logits: jax.Array, platform: str) -> Queue:
    """Adds a token to each such row's output, and ends the samples that this completes."""
    rows = queue.schedule.rows
    is_ready = (rows.count > 0) & (rows.computed == queue.schedule.num_tokens(rows.entry))

    def visit(carry: tuple[Queue, jax.Array], items: Items) -> tuple[Queue, jax.Array]:
        entries, some = take_rows((rows.entry, logits), items.row)
        queue, status = _extended(carry[0], entries, some, items.mask, platform)
        return queue, at(carry[1], items.row, items.mask).set(status)

    queue, status = for_items(
        is_ready.astype(jnp.int32),
        visit,
        (queue, jnp.full(len(rows), RUNNING, jnp.int32)),
        platform=platform,
        most=len(rows),
        usual=max(_LOGITS_PER_PASS // logits.shape[1], 1),
    )
    return queue.replace(schedule=queue.schedule.stopped(status != RUNNING, status))


def _extended(
    queue: Queue, entries: jax.Array, logits: jax.Array, mask: jax.Array, platform: str
) -> tuple[Queue, jax.Array]:
    """The queue with one more token for the entries under the mask, and their new status."""
    schedule, settings = queue.schedule, queue.settings
    assert settings is not None
    own = take_rows(schedule.table, entries)
    history = History(
        sample=own.sample,
        prompt_length=own.prompt_length,
        generated=own.generated,
        tokens_at=lambda row, place: schedule.tokens_at(gather_clipped(entries, row), place),
        longest=schedule.config.max_seq_len,
    )
    options = take_rows(settings, entries), queue.rules, history
    picked = pick(logits, *options, mask, queue.top_logprobs, platform)

    status = jnp.where(own.generated + 1 < own.limit, RUNNING, int(Finish.LENGTH))
    status = jnp.where(picked.stops, int(Finish.STOP), status)
    status = jnp.where(picked.failed, int(Finish.ERROR), status).astype(jnp.int32)
    place, mask = own.output_start + own.generated, mask & ~picked.failed
    schedule = schedule.replace(
        outputs=at(schedule.outputs, place, mask).set(picked.token),
        table=schedule.table.updated(entries, mask, generated=own.generated + 1),
    )
    if (processing := settings.processing) is not None:
        state = put_rows(processing.state, entries, mask, picked.state)
        settings = settings.replace(processing=processing.replace(state=state))
    logprobs = put_rows(queue.logprobs, place, mask, picked.logprobs)
    return queue.replace(schedule=schedule, logprobs=logprobs, settings=settings), status
