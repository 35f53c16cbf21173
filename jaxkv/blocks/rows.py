"""The status of each row of a call."""

import jax
import jax.numpy as jnp

from jaxkv._xla.loops import iota, sum_i32
from jaxkv._xla.masked import NONE, at, gather_clipped
from jaxkv.blocks.attachments import Attachments
from jaxkv.blocks.state import BlockState
from jaxkv.status import Status

Error = tuple[jax.Array, Status]  # Which rows have it, and what it is.


def in_range(state: BlockState, slots: jax.Array) -> jax.Array:
    return (slots >= 0) & (slots < state.config.max_seqs)


def is_live(state: BlockState, slots: jax.Array) -> jax.Array:
    return in_range(state, slots) & (gather_clipped(state.seqs.length, slots) != NONE)


def can_start(state: BlockState, slots: jax.Array) -> jax.Array:
    """Whether each row's slot is empty, and named by no earlier row."""
    is_empty = in_range(state, slots) & (gather_clipped(state.seqs.length, slots) == NONE)
    return is_empty & _is_first_mention(state, slots)


def can_change(state: BlockState, slots: jax.Array) -> jax.Array:
    """Whether each row's slot is live, and named by no earlier row."""
    return is_live(state, slots) & _is_first_mention(state, slots)


def resize_errors(state: BlockState, slots: jax.Array) -> list[Error]:
    """What keeps a row from growing or shortening the sequence in its slot."""
    return [
        (~can_change(state, slots), Status.BAD_SEQ),
        (gather_clipped(state.seqs.pending, slots) > 0, Status.UNCOMMITTED),
    ]


def attachment_errors(attached: Attachments, *cuts: jax.Array) -> list[Error]:
    """What is wrong with the rows' vectors, or with cutting the rows at some `cuts[B]`."""
    if attached.vectors is None:
        return []
    inside_runs = (~attached.can_cut(iota(len(cut)), cut) for cut in cuts)
    return [(found, Status.BAD_LENGTH) for found in (attached.ends == NONE, *inside_runs)]


def first_error(slots: jax.Array, *errors: Error) -> jax.Array:
    """`int32[B]`: the first of `errors` that each row has, or OK. A padding row has none."""
    status = jnp.zeros_like(slots)
    for found, cause in reversed(errors):
        status = jnp.where(found, int(cause), status)
    return jnp.where(slots == NONE, int(Status.OK), status)


def is_accepted(slots: jax.Array, status: jax.Array) -> jax.Array:
    """`bool[B]`: the rows that are neither padding nor refused."""
    return (slots != NONE) & (status == int(Status.OK))


def serve_in_order(status: jax.Array, needs_block: jax.Array, short: jax.Array) -> jax.Array:
    """Refuses the first row that is `short` of blocks, and each later one that needs a block."""
    rows = iota(len(status))
    first_short = jnp.where(needs_block & short, rows, len(status)).min()
    return jnp.where(needs_block & (rows >= first_short), int(Status.OUT_OF_BLOCKS), status)


def tally_refusals(state: BlockState, status: jax.Array) -> BlockState:
    return state.tally(refusals=sum_i32(status != int(Status.OK)))


def _is_first_mention(state: BlockState, slots: jax.Array) -> jax.Array:
    """Whether no earlier row names the row's slot."""
    rows = iota(len(slots))
    if len(slots) == 1:
        return rows == 0
    unnamed = jnp.full(state.config.max_seqs, len(slots), jnp.int32)
    return gather_clipped(at(unnamed, slots, in_range(state, slots)).min(rows), slots) == rows
