"""Asking the drafter for guesses after a step, and picking those that the next step checks.

A step with guesses takes longer than a plain one, so it is run only if it promises more tokens for
its time. A guess that is left out is still compared with the token that comes, which costs nothing.
So a sample whose guesses have failed gets them back once they come true again.
"""

import jax
import jax.numpy as jnp

from jaxkv._xla.loops import branch, iota, sum_i32
from jaxkv._xla.masked import NONE, gather_clipped, select_rows
from jaxkv.cache.capacity import until_checkpoint
from jaxkv.cache.state import Cache
from jaxkv.drafting.drafter import Texts, call_drafter
from jaxkv.scheduler.guesses import Guesses
from jaxkv.scheduler.queue import Queue
from jaxkv.scheduler.recording import ready_rows
from jaxkv.scheduler.shapes import Room

_FADING = 0.9  # What is left of a sample's record after each step that tests a guess.
_LEAST_TRUST = 0.2  # With less, none of a sample's guesses is run.
_LEAST_CHANCE = 0.02  # That a guess and all before it are right.
_MOST_CHANCE = 0.98


def note_next_rows(queue: Queue) -> Queue:
    """Notes whom the planned step gives a token, as a sample that ends leaves its row at once."""
    if queue.guesses is None:
        return queue
    rows = queue.rows
    after = queue.replace(rows=rows.replace(computed=rows.computed + rows.count))
    entries = jnp.where(ready_rows(after), rows.entry, NONE)
    return queue.replace(guesses=queue.guesses.replace(entry=entries))


def propose(cache: Cache, queue: Queue, room: Room, vocab: int) -> Queue:
    """Shows the drafter the tokens of the last step, and keeps its next guesses."""
    if (old := queue.guesses) is None:
        return queue
    entries, is_shown = old.entry, old.entry != NONE
    ids = gather_clipped(queue.table.id, entries)
    lengths = jnp.where(is_shown, queue.num_tokens(entries), 0)
    is_known = is_shown & (ids == old.id)

    def tokens_at(rows: jax.Array, positions: jax.Array) -> jax.Array:
        tokens = queue.tokens_at(gather_clipped(entries, rows), positions)
        return jnp.where(
            (positions >= 0) & (positions < gather_clipped(lengths, rows)), tokens, NONE
        )

    every_row = iota(len(entries))[:, None]
    came = tokens_at(every_row, old.length[:, None] + iota(queue.sizes.guesses)[None])
    new = select_rows(is_known, _with_outcome(old, came), Guesses.none(*old.tokens.shape))

    live = sum_i32(queue.rows.running)
    is_trusted = new.trust >= _LEAST_TRUST
    # The last token of a sample is never fed, and only the end of a step leaves a checkpoint.
    most = jnp.minimum(
        queue.final_length(entries) - lengths, until_checkpoint(cache, lengths - 1) - 1
    )
    wanted = jnp.clip(jnp.where(is_trusted, queue.sizes.guesses, 1), 0, most)
    wanted = jnp.where(is_shown & queue.rows.running & (live <= room.rows), wanted, 0)
    salt = gather_clipped(queue.table.request.salt, entries)
    seen = jnp.where(is_known, old.length, 0)
    texts = Texts(lengths, seen, wanted, salt, tokens_at, cache.placement.platform)
    drafter, tokens, chances = call_drafter(queue.drafter, texts)

    is_guess = (tokens >= 0) & (tokens < vocab) & (iota(tokens.shape[1])[None] < wanted[:, None])
    chances = jnp.where(is_guess, chances, 0)
    likely = jnp.minimum(chances * jnp.where(is_trusted, new.trust, 0)[:, None], _MOST_CHANCE)

    def choose(_: jax.Array) -> jax.Array:
        return _share_room(jnp.cumprod(likely, axis=1), live, room)

    # No guess is likelier than its row's first. Where even so they would not pay, none is ranked.
    may_pay = _pays(likely[:, 0] * wanted.astype(jnp.float32), live, room)
    chosen = branch(may_pay, choose, jnp.zeros_like(wanted), texts.platform)
    new = new.replace(id=ids, length=lengths, tokens=tokens, chances=chances, chosen=chosen)
    return queue.replace(guesses=select_rows(is_shown, new, old), drafter=drafter)


def _with_outcome(guesses: Guesses, came: jax.Array) -> Guesses:
    """Adds to the record the guesses that the tokens which `came[B, max_tokens]` have tested."""
    is_right, nth = (came == guesses.tokens) & (guesses.chances > 0), iota(came.shape[1])[None]
    first_miss = jnp.where(is_right, came.shape[1], nth).min(axis=1, keepdims=True)
    is_tested = (came != NONE) & (guesses.chances > 0) & (nth <= first_miss)
    kept = jnp.where(is_tested.any(axis=1), jnp.float32(_FADING), 1)
    return guesses.replace(
        hits=kept * guesses.hits + (is_tested & is_right).sum(axis=1, dtype=jnp.float32),
        promised=kept * guesses.promised + jnp.where(is_tested, guesses.chances, 0).sum(axis=1),
    )


def _share_room(chances: jax.Array, live: jax.Array, room: Room) -> jax.Array:
    """`int32[B]`: the likeliest guesses that fit beside `live` rows, or none if they would not pay.

    `chances[B, max_tokens]` fall along each row, so a row gets its first few.
    """
    order = jnp.argsort(-chances.ravel(), stable=True)
    rank = jnp.zeros(chances.size, jnp.int32).at[order].set(iota(chances.size))
    is_chosen = (rank.reshape(chances.shape) < room.tokens - live) & (chances >= _LEAST_CHANCE)
    pays = _pays(jnp.where(is_chosen, chances, 0), live, room)
    return jnp.where(pays, sum_i32(is_chosen, axis=1), 0)


def _pays(chances: jax.Array, live: jax.Array, room: Room) -> jax.Array:
    """Whether guesses with these chances give more tokens than plain steps would in the time."""
    return chances.sum() > live.astype(jnp.float32) * (room.cost - 1)
