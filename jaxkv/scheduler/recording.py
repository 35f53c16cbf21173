"""Picking a token for each row that has computed all that it has, and keeping it."""

import jax
import jax.numpy as jnp

from jaxkv._xla.loops import Items, for_items
from jaxkv._xla.masked import at, gather_clipped, put_rows, take_rows
from jaxkv.sampling.history import History
from jaxkv.sampling.picking import pick
from jaxkv.scheduler.queue import Queue
from jaxkv.scheduler.results import Finish
from jaxkv.scheduler.table import RUNNING

_LOGITS_PER_PASS = 2**17  # So many stay in a CPU's cache through the sampler's passes over them.


def ready_rows(queue: Queue) -> jax.Array:
    """`bool[B]`: the rows that get a token from the step that has just been committed."""
    rows = queue.rows
    is_ready = (rows.count > 0) & (rows.computed == queue.num_tokens(rows.entry))
    return is_ready & ~queue.is_scored(rows.entry)


def record_tokens(
    queue: Queue, logits: jax.Array, platform: str, processed: jax.Array | None = None
) -> Queue:
    """Adds a token to each ready row's output, and ends the samples that this completes.

    `processed` are the logits after processors that the queue does not have.
    """
    rows = queue.rows

    def visit(carry: tuple[Queue, jax.Array], items: Items) -> tuple[Queue, jax.Array]:
        entries, own, shaped = take_rows((rows.entry, logits, processed), items.row)
        queue, status = _add_tokens(carry[0], entries, own, shaped, items.mask, platform)
        return queue, at(carry[1], items.row, items.mask).set(status)

    queue, status = for_items(
        ready_rows(queue).astype(jnp.int32),
        visit,
        (queue, jnp.full(len(rows), RUNNING, jnp.int32)),
        platform=platform,
        most=len(rows),
        usual=max(_LOGITS_PER_PASS // logits.shape[1], 1),
    )
    return queue.stop(status != RUNNING, status)


def _add_tokens(
    queue: Queue,
    entries: jax.Array,
    logits: jax.Array,
    processed: jax.Array | None,
    mask: jax.Array,
    platform: str,
) -> tuple[Queue, jax.Array]:
    """The queue with one more token for the entries under the mask, and their new status."""
    table, own = queue.table, take_rows(queue.table, entries)
    request = own.request
    assert request.settings is not None
    history = History(
        sample=request.sample,
        prompt_length=request.length - request.resumed,
        generated=own.generated + request.resumed,
        tokens_at=lambda row, place: queue.tokens_at(gather_clipped(entries, row), place),
        longest=queue.sizes.config.max_seq_len,
    )
    picked = pick(logits, request.settings, history, mask, platform, queue.rules, processed)

    status = jnp.where(own.generated + 1 < request.limit, RUNNING, int(Finish.LENGTH))
    status = jnp.where(picked.stops, int(Finish.STOP), status)
    status = jnp.where(picked.failed, int(Finish.ERROR), status).astype(jnp.int32)
    place, mask = own.output_start + own.generated, mask & ~picked.failed
    if (processing := queue.settings.processing) is not None:
        state = put_rows(processing.state, entries, mask, picked.state)
        settings = queue.settings.replace(processing=processing.replace(state=state))
        table = table.with_request(settings=settings)
    return queue.replace(
        table=table.update(entries, mask, generated=own.generated + 1),
        outputs=at(queue.outputs, place, mask).set(picked.token),
        logprobs=put_rows(queue.logprobs, place, mask, picked.logprobs),
    ), status
