"""Picking a token for each row that has computed all that it has, and keeping it.

If the token is the one that was guessed, the row has computed that too, and so gets another. Each
token is thus picked as it would be without guesses, from all that came before it.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxkv._xla.loops import Items, for_items, iota, one_of, repeat_while, running_total, sum_i32
from jaxkv._xla.masked import NONE, at, gather_clipped, put_rows, select_rows, take_rows
from jaxkv._xla.tuning import tuning_for
from jaxkv.sampling.history import History
from jaxkv.sampling.picking import pick
from jaxkv.scheduler.queue import Queue
from jaxkv.scheduler.results import Finish
from jaxkv.scheduler.table import RUNNING

_LOGITS_PER_PASS = 2**17  # So many stay in a CPU's cache through the sampler's passes over them.
_AS_GUESSED = -1  # In place of a status: the sample goes on, with the token that it was fed.


def ready_rows(queue: Queue) -> jax.Array:
    """`bool[B]`: the rows that the step which has just run has a token for."""
    rows = queue.rows
    is_ready = rows.running & (rows.count > 0) & (rows.computed == queue.num_tokens(rows.entry))
    return is_ready & ~queue.is_scored(rows.entry)


def next_logits(
    queue: Queue, logits: jax.Array, guess_logits: jax.Array | None, row: jax.Array, nth: Any = 0
) -> jax.Array:
    """Of the two that `Output` has, the logits for the `nth` next token of each ready `row`."""
    own = gather_clipped(logits, row)
    if guess_logits is None:
        return own
    fed, accepted = queue.guesses_fed, gather_clipped(_count_accepted(queue), row) + nth
    place = gather_clipped(running_total(fed) - fed, row) + accepted - 1
    return select_rows(accepted > 0, gather_clipped(guess_logits, place), own)


def record_tokens(
    queue: Queue,
    logits: jax.Array,
    guess_logits: jax.Array | None,
    processed: jax.Array | None,
    platform: str,
) -> Queue:
    """Adds tokens to the ready rows' outputs, and ends the samples that this completes.

    Args:
      logits, guess_logits: As in `Output`. Without the second, each row gets one token.
      processed: The logits after processors that the queue does not have.
    """

    def a_round(depth: int, guess_logits: jax.Array | None) -> Callable[[Queue], Queue]:
        return functools.partial(_record_round, logits, guess_logits, processed, depth, platform)

    if guess_logits is None:
        return a_round(1, None)(queue)
    most = queue.sizes.guesses + 1
    # In rounds, nothing is picked after a wrong guess, and a processor sees each token in turn.
    if tuning_for(platform).pays_for_padding or queue.settings.processing is not None:
        one_each = a_round(1, guess_logits)
        return repeat_while(lambda queue: ready_rows(queue).any(), one_each, queue, most, platform)
    has_guesses = queue.guesses_fed.any().astype(jnp.int32)
    return one_of(has_guesses, [a_round(1, None), a_round(most, guess_logits)], queue, platform)


def _count_accepted(queue: Queue) -> jax.Array:
    """`int32[B]`: the guesses of this step that earlier rounds have accepted."""
    assert queue.guesses is not None
    return jnp.where(queue.guesses.fed > 0, queue.rows.computed - queue.guesses.length, 0)


def _open_guesses(queue: Queue, depth: int) -> jax.Array:
    """`int32[B, depth]`: the guesses that the step had for each row's next tokens, then NONE."""
    if (guesses := queue.guesses) is None:
        return jnp.full((len(queue.rows), depth), NONE, jnp.int32)
    nth = _count_accepted(queue)[:, None] + iota(depth)[None]
    tokens = gather_clipped(guesses.tokens, (iota(len(nth))[:, None], nth))
    return jnp.where(nth < guesses.fed[:, None], tokens, NONE)


def _record_round(
    logits: jax.Array,
    guess_logits: jax.Array | None,
    processed: jax.Array | None,
    depth: int,
    platform: str,
    queue: Queue,
) -> Queue:
    """Picks up to `depth` tokens for each ready row, as if its guesses were right.

    A row keeps them as far as the first that was not guessed.
    """
    rows, table, is_ready = queue.rows, queue.table, ready_rows(queue)
    guessed = _open_guesses(queue, depth)
    more = 0 if guess_logits is None or depth == 1 else len(guess_logits)

    def visit(carry: tuple[Queue, jax.Array], items: Items) -> tuple[Queue, jax.Array]:
        own = next_logits(queue, logits, guess_logits, items.row, items.nth)
        shaped = take_rows(processed, items.row)
        added, status = _add_tokens(carry[0], items, guessed, own, shaped, platform)
        return added, at(carry[1], (items.row, items.nth), items.mask).set(status)

    queue, statuses = for_items(
        jnp.where(is_ready, 1 + sum_i32(guessed[:, :-1] != NONE, axis=1), 0),
        visit,
        (queue, jnp.full(guessed.shape, RUNNING, jnp.int32)),
        platform=platform,
        most=len(rows) + more,
        usual=max(_LOGITS_PER_PASS // logits.shape[1], 1),
    )
    accepted = jnp.where(statuses == _AS_GUESSED, depth, iota(depth)[None]).min(axis=1)
    last = jnp.minimum(accepted, depth - 1)
    status = gather_clipped(statuses, (iota(len(rows)), last))
    new = last + (status != int(Finish.ERROR)).astype(jnp.int32)
    table = queue.table.replace(generated=at(table.generated, rows.entry, is_ready).add(new))
    if queue.guesses is not None:
        table = table.replace(accepted=at(table.accepted, rows.entry, is_ready).add(accepted))
        rows = rows.replace(computed=rows.computed + accepted)
    return queue.replace(table=table, rows=rows).stop(status > RUNNING, status)


def _add_tokens(
    queue: Queue,
    items: Items,
    guessed: jax.Array,
    logits: jax.Array,
    processed: jax.Array | None,
    platform: str,
) -> tuple[Queue, jax.Array]:
    """The queue with each item's token stored but not counted, and the status after that token."""
    entries, mask = gather_clipped(queue.rows.entry, items.row), items.mask
    table, own = queue.table, take_rows(queue.table, entries)
    request, generated = own.request, own.generated + items.nth
    assert request.settings is not None

    def tokens_at(item: jax.Array, place: jax.Array) -> jax.Array:
        row, entry, known = take_rows((items.row, entries, request.length + own.generated), item)
        tokens = queue.tokens_at(entry, place)
        if guessed.shape[1] == 1:
            return tokens
        return jnp.where(place < known, tokens, gather_clipped(guessed, (row, place - known)))

    history = History(
        sample=request.sample,
        prompt_length=request.length - request.resumed,
        generated=generated + request.resumed,
        tokens_at=tokens_at,
        longest=queue.sizes.config.max_seq_len,
    )
    picked = pick(logits, request.settings, history, mask, platform, queue.rules, processed)

    is_guessed = picked.token == gather_clipped(guessed, (items.row, items.nth))
    status = jnp.where(is_guessed, _AS_GUESSED, RUNNING)
    status = jnp.where(generated + 1 < request.limit, status, int(Finish.LENGTH))
    status = jnp.where(picked.stops, int(Finish.STOP), status)
    status = jnp.where(picked.failed, int(Finish.ERROR), status).astype(jnp.int32)
    place, mask = own.output_start + generated, mask & ~picked.failed
    if (processing := queue.settings.processing) is not None:
        state = put_rows(processing.state, entries, mask, picked.state)
        settings = queue.settings.replace(processing=processing.replace(state=state))
        table = table.with_request(settings=settings)
    return queue.replace(
        table=table,
        outputs=at(queue.outputs, place, mask).set(picked.token),
        logprobs=put_rows(queue.logprobs, place, mask, picked.logprobs),
    ), status
