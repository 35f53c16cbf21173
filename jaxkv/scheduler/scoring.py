"""Keeping the logprobs of tokens that are given, not drawn."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkv._xla.loops import iota
from jaxkv._xla.masked import NONE, at, gather_clipped
from jaxkv.sampling.draws import below_highest, greedy
from jaxkv.scheduler.queue import Queue
from jaxkv.scheduler.results import Finish
from jaxkv.scheduler.table import NEVER


class TokenScores(NamedTuple):
    """What a step found out, as a list. Each field is `[token_budget]`."""

    row: jax.Array  # NONE where there is no score.
    place: jax.Array  # Among the scored tokens of the row's text.
    logprob: jax.Array
    is_greedy: jax.Array


def token_scores(queue: Queue, logits: jax.Array) -> TokenScores:
    """From the logits `[rows, num_logits, V]` of an open step's only row, or of all its rows."""
    rows, (count, num_logits, vocab) = queue.rows, logits.shape
    row, nth = jnp.divmod(iota(count * num_logits), num_logits)
    if count < len(rows):
        row += lax.argmax(rows.count, 0, jnp.int32)
    entry, row_tokens = gather_clipped(rows.entry, row), gather_clipped(rows.count, row)
    # The logits of a position score the token at the next one.
    position = gather_clipped(rows.computed, row) + row_tokens - num_logits + nth + 1
    is_wanted = (num_logits - nth <= row_tokens) & (position >= queue.num_tokens(entry))
    tokens, shifted = queue.tokens_at(entry, position), below_highest(logits.reshape(-1, vocab))
    chosen = shifted.at[iota(len(row)), tokens].get(mode="fill", wrap_negative_indices=False)
    scores = TokenScores(
        row=jnp.where(is_wanted & queue.is_scored(entry), row, NONE),
        place=position - queue.context_length(entry),
        logprob=chosen - jnp.log(jnp.exp(shifted).sum(axis=1)),
        is_greedy=greedy(shifted) == tokens,
    )
    padding = (0, queue.sizes.token_budget - len(row))
    return TokenScores(*(jnp.pad(x, padding, constant_values=x.dtype.type(NONE)) for x in scores))


def record_scores(queue: Queue, scores: TokenScores) -> Queue:
    """Keeps each row's scores up to its first NaN, and ends the texts that are done or failed."""
    rows, table = queue.rows, queue.table
    is_in_row = (scores.row[None] == iota(len(rows))[:, None]) & (rows.count > 0)[:, None]
    nan_at = jnp.where(is_in_row & jnp.isnan(scores.logprob)[None], scores.place[None], NEVER)
    nan_at, has_scores = nan_at.min(axis=1), is_in_row.any(axis=1)
    scored = jnp.minimum(rows.computed + 1 - queue.context_length(rows.entry), nan_at)

    is_kept = is_in_row.any(axis=0) & (scores.place < gather_clipped(scored, scores.row))
    entries = gather_clipped(rows.entry, scores.row)
    places = gather_clipped(table.output_start, entries) + scores.place
    chosen = at(queue.logprobs.chosen, places, is_kept).set(scores.logprob)
    is_greedy = at(table.is_greedy, entries, is_kept & ~scores.is_greedy).set(False)

    table = table.update(rows.entry, has_scores, generated=scored).replace(is_greedy=is_greedy)
    failed, is_whole = nan_at != NEVER, scored == gather_clipped(table.request.limit, rows.entry)
    status = jnp.where(failed, int(Finish.ERROR), int(Finish.LENGTH)).astype(jnp.int32)
    queue = queue.replace(table=table, logprobs=queue.logprobs._replace(chosen=chosen))
    return queue.stop(has_scores & (failed | is_whole), status)
