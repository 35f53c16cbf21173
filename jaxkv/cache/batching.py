"""`admit` and `allocate` for a scheduler, which keeps ragged tokens and has many shapes of step.

It opens every step packed, so that the bookkeeping is compiled once. The model then sees the step
in whichever shape runs fastest.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxkv._xla.loops import iota, row_of, running_total
from jaxkv._xla.masked import NONE, gather_clipped, take_rows
from jaxkv.attention import make_plans
from jaxkv.batch import Batch
from jaxkv.blocks import prefixes, steps
from jaxkv.blocks.attachments import Attachments, pick
from jaxkv.blocks.finding import PromptReader
from jaxkv.blocks.state import PROMPT
from jaxkv.blocks.transfers import Prompt
from jaxkv.cache.lifecycle import Admission, with_copies
from jaxkv.cache.state import Cache
from jaxkv.cache.step import Step, allocation_of, make_step
from jaxkv.config import CacheConfig
from jaxkv.status import Status


class Shape(NamedTuple):
    """The static shape in which the model sees a step."""

    rows: int  # No more rows than this may have tokens.
    packed: bool  # If not, no row may have more than one token.
    num_logits: int = 1
    tokens: int | None = None  # If given, a packed step has at most so many, and is cut to that.
    is_tentative: bool = False  # If so, any token may be refused, and each one has logits.


def prompt_of(
    config: CacheConfig,
    tokens_at: Callable[[jax.Array], jax.Array],
    length: jax.Array,
    salt: jax.Array,
    attached: Attachments,
) -> Prompt:
    """A prompt whose tokens are given as a function of their positions."""
    size = config.block_size
    reader = PromptReader(
        read=lambda _, logical_block: tokens_at(logical_block[:, None] * size + iota(size)[None]),
        width=config.max_seq_len,
        attached=attached,
    )
    return Prompt(reader, length[None], salt[None])


def admit_one(
    cache: Cache, slot: jax.Array, prompt: Prompt, transient: jax.Array
) -> tuple[Cache, Admission, jax.Array]:
    """`admit` for one prompt. Also returns its share of `stateless_tokens`.

    A conversation's next turn will not repeat the prompt's last `transient` tokens, such as a
    chat template's opening of the reply. So the prompt's resume point is moved before them.
    """
    size = cache.config.block_size
    state, cached, status, loads, stateless = prefixes.admit_from(
        cache.block_state, slot[None], *prompt
    )
    resume, is_admitted = gather_clipped(state.seqs.resume, slot[None]), status == int(Status.OK)
    lasting = jnp.clip((prompt.length - transient) // size, cached // size, resume[:, PROMPT])
    state = state.with_seqs(slot[None], is_admitted, resume=resume.at[:, PROMPT].set(lasting))
    return with_copies(cache, state, states=loads), Admission(cached[0], status[0]), stateless[0]


def allocate_packed(
    cache: Cache, seqs: jax.Array, tokens: jax.Array, counts: jax.Array, attached: Attachments
) -> tuple[Cache, Step]:
    """Opens a packed step with no attention plans. Pass it through `reshaped` for a model."""
    state, allocation = steps.allocate(cache.block_state, seqs, tokens, counts, attached)
    return cache.replace(block_state=state), make_step(seqs, tokens, allocation, {}, 1)


def reshaped(cache: Cache, step: Step, shape: Shape) -> tuple[Step, jax.Array]:
    """A packed step in another shape, and `int32[B]`: the new row of each row that has tokens."""
    allocation, seqs, tokens = allocation_of(step), step.seqs, step.tokens
    batch, places = allocation.batch, iota(len(seqs))
    # This step is never committed, so it needs no digests.
    vectors = allocation.vectors and allocation.vectors._replace(totals=None)
    if shape.rows < len(seqs):
        ends = running_total(batch.counts > 0)
        kept, places = row_of(iota(shape.rows), ends), ends - 1

        def take(column: jax.Array, padding: int | None = None) -> jax.Array:
            taken, is_real = gather_clipped(column, kept), iota(len(kept)) < ends[-1]
            return taken if padding is None else jnp.where(is_real, taken, padding)

        batch = batch.replace(
            seqs=take(batch.seqs, 0),
            offsets=take(batch.offsets, len(tokens)),
            starts=take(batch.starts),
            counts=take(batch.counts, 0),
            rows=jnp.clip(gather_clipped(places, batch.rows), 0, shape.rows - 1),
        )
        seqs = take(seqs, NONE)
        allocation = allocation.replace(
            status=take(step.status, 0),
            asked=batch.counts,
            stamp=take(allocation.stamp),
            gap_ends=take(allocation.gap_ends),
            inputs=take_rows(allocation.inputs, kept),
        )
    if not shape.packed:
        mask, rows = batch.counts > 0, iota(shape.rows)
        tokens = jnp.where(mask, gather_clipped(tokens, batch.offsets), 0)[:, None]
        positions = jnp.where(mask, batch.starts, 0)
        index = jnp.where(mask, batch.offsets, NONE)
        vectors = jax.tree.map(lambda column: pick(column, index), vectors)
        batch = Batch(batch.seqs, rows, batch.starts, batch.counts, rows, positions, mask, 1, False)
    elif shape.tokens is not None:
        width = shape.tokens
        by_token = tokens, vectors, None if shape.is_tentative else batch.last_visible
        tokens, vectors, last_visible = jax.tree.map(lambda column: column[:width], by_token)
        batch = batch.replace(
            offsets=jnp.minimum(batch.offsets, width),
            rows=batch.rows[:width],
            positions=batch.positions[:width],
            mask=batch.mask[:width],
            width=shape.num_logits if shape.is_tentative else width,
            last_visible=last_visible,
        )
    plans = make_plans(cache.config, cache.placement, cache.block_state.seqs.tables, batch)
    allocation = allocation.replace(batch=batch, vectors=vectors)
    tentative = shape.num_logits * shape.is_tentative
    return make_step(seqs, tokens, allocation, plans, shape.num_logits, tentative), places
