"""The life of a sequence. The cache goes in first and comes out first.

`seqs` is `int32[B]`: slots that the caller picks, or -1 for a padding row.
"""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxkv.attention import copy_blocks, make_plans
from jaxkv.blocks import endings, forks, prefixes, rollbacks, steps
from jaxkv.blocks.state import BlockState, Copies
from jaxkv.cache.arguments import checked_salt, int_array
from jaxkv.cache.state import Cache, block_state_of
from jaxkv.cache.step import Step, allocation_of, make_step
from jaxkv.checks import whole_number
from jaxkv.placement import Placement
from jaxkv.recurrent import copy_states

Ints = Any  # A JAX array, a NumPy array, or nested lists of integers.


class Admission(NamedTuple):
    """What `admit` found.

    Attributes:
      cached: `int32[B]`: the prompt's leading tokens that need not be computed.
      status: `int32[B]`: each row's `Status`.
    """

    cached: jax.Array
    status: jax.Array


def lookup(cache: Cache, tokens: Ints, lengths: Ints, *, salt: Ints | None = None) -> jax.Array:
    """`int32[B]`: the cached tokens that `admit` would reuse. Changes nothing.

    Both find the prefixes of the model that `generate`, `score` or the scheduler last ran.

    Args:
      cache: The cache.
      tokens: `int32[B, T]` prompts, padded on the right.
      lengths: `int32[B]`. A length that `admit` would refuse gives 0.
      salt: `uint32[4]` or `uint32[B, 4]`, from `make_salt`.
    """
    tokens = int_array("tokens", tokens, ("B", "T"))
    lengths = int_array("lengths", lengths, (len(tokens),))
    return prefixes.lookup(block_state_of(cache), tokens, lengths, checked_salt(salt, len(tokens)))


def admit(
    cache: Cache, seqs: Ints, tokens: Ints, lengths: Ints, *, salt: Ints | None = None
) -> tuple[Cache, Admission]:
    """Starts sequences in empty slots, holding their cached prefixes and no other block.

    Feed each prompt from `admission.cached` on. At least its last token is always left. With
    recurrent layers, a hit ends where a checkpoint is kept.

    Args:
      cache: The cache.
      seqs: `int32[B]` empty slots.
      tokens: `int32[B, T]` prompts, padded on the right.
      lengths: `int32[B]`.
      salt: `uint32[4]` or `uint32[B, 4]`, from `make_salt`. Only equal salts share prefixes.
    """
    seqs = int_array("seqs", seqs, ("B",))
    tokens = int_array("tokens", tokens, (len(seqs), "T"))
    lengths = int_array("lengths", lengths, seqs.shape)
    salt = checked_salt(salt, len(seqs))
    state, cached, status, loads = prefixes.admit(
        block_state_of(cache), seqs, tokens, lengths, salt
    )
    return with_copies(cache, state, states=loads), Admission(cached, status)


def allocate(
    cache: Cache, seqs: Ints, tokens: Ints, counts: Ints, *, num_logits: int = 1
) -> tuple[Cache, Step]:
    """Makes room for each row's next tokens, evicting idle blocks as needed, and opens a step.

    Rows are served in order: after the first that does not fit, later rows that need a block are
    refused too. Look at `step.status`.

    Args:
      cache: The cache.
      seqs: `int32[B]` live slots.
      tokens: Padded `int32[B, T]`, or packed `int32[T]` with the rows back to back.
      counts: `int32[B]` tokens in each row. A row of 0 opens no step.
      num_logits: How many of each row's last tokens `step.last` picks.
    """
    seqs = int_array("seqs", seqs, ("B",))
    tokens = int_array("tokens", tokens, (len(seqs), "T"), ("T",))
    counts = int_array("counts", counts, seqs.shape)
    num_logits = whole_number("num_logits", num_logits)
    state, step = _allocate(
        block_state_of(cache), seqs, tokens, counts, num_logits, cache.placement
    )
    return cache.replace(block_state=state), step


def commit(cache: Cache, step: Step, *, trim: bool = True) -> Cache:
    """Ends a step.

    Lengths advance, full blocks become findable, and a block whose duplicate is cached is merged
    with it. With recurrent layers, a row that ends on a block boundary leaves a checkpoint. A
    second commit of a step does nothing. If the step skipped an attention layer, any later query
    that sees those tokens there gives NaN. A skipped recurrent layer keeps the state that it had.

    Args:
      cache: The cache.
      step: From `allocate`.
      trim: Whether layers free the blocks that they no longer see. Pass False before a `rollback`.
    """
    if not isinstance(trim, bool | np.bool_):
        raise TypeError(f"trim must be a Python bool, got {type(trim).__name__}")
    state, saves = steps.commit(block_state_of(cache), allocation_of(step), bool(trim))
    return with_copies(cache, state, states=saves)


def trim(cache: Cache, seqs: Ints) -> Cache:
    """Frees the blocks that the layers of `seqs: int32[B]` no longer see. Ignores empty slots."""
    state = endings.trim(block_state_of(cache), _any_slots(seqs))
    return cache.replace(block_state=state)


def fork(cache: Cache, parents: Ints, children: Ints) -> tuple[Cache, jax.Array]:
    """Starts sequences as copies of others, and returns `status: int32[B]`.

    A child shares its parent's full blocks, and gets its own copy of a part-filled one and of the
    recurrent layers' states.

    Args:
      cache: The cache.
      parents: `int32[B]` live slots, which may repeat.
      children: `int32[B]` empty slots. A row with -1 on either side is padding.
    """
    parents = int_array("parents", parents, ("B",))
    children = int_array("children", children, parents.shape)
    state, status, blocks, states = forks.fork(block_state_of(cache), parents, children)
    return with_copies(cache, state, blocks, states), status


def rollback(cache: Cache, seqs: Ints, lengths: Ints) -> tuple[Cache, jax.Array]:
    """Shortens `seqs: int32[B]` to `lengths: int32[B]`, and returns `status: int32[B]`.

    A cut inside a block that others hold takes a private copy of it, and so may need a block.
    Rows are served in order, each with the blocks that it and the earlier ones free. With recurrent
    layers, a length must be 0, the present one, or that of a checkpoint; any other is `TRIMMED`.
    """
    seqs = int_array("seqs", seqs, ("B",))
    lengths = int_array("lengths", lengths, seqs.shape)
    state, status, blocks, states = rollbacks.rollback(block_state_of(cache), seqs, lengths)
    return with_copies(cache, state, blocks, states), status


def release(cache: Cache, seqs: Ints) -> Cache:
    """Ends `seqs: int32[B]`, in mid-step too. An empty slot is ignored.

    Their full blocks stay cached. Earlier rows are evicted first, each from its last block.
    """
    state = endings.release(block_state_of(cache), _any_slots(seqs))
    return cache.replace(block_state=state)


def evict(cache: Cache, count: Ints) -> Cache:
    """Blanks the `count: int32[]` cached blocks that are next in line, or all if fewer."""
    state = endings.evict(block_state_of(cache), int_array("count", count, ()))
    return cache.replace(block_state=state)


def invalidate(cache: Cache) -> Cache:
    """Forgets the prefixes of every model. A loop of one's own calls it when its weights change.

    Running sequences go on, but neither they nor their forks make any more blocks findable.
    """
    state = endings.invalidate(block_state_of(cache))
    return cache.replace(block_state=state)


@functools.partial(jax.jit, static_argnames=("num_logits", "placement"))
def _allocate(
    state: BlockState,
    seqs: jax.Array,
    tokens: jax.Array,
    counts: jax.Array,
    num_logits: int,
    placement: Placement,
) -> tuple[BlockState, Step]:
    state, allocation = steps.allocate(state, seqs, tokens, counts)
    plans = make_plans(state.config, placement, state.seqs.tables, allocation.batch)
    return state, make_step(seqs, tokens, allocation, plans, num_logits)


def with_copies(
    cache: Cache, state: BlockState, blocks: Copies | None = None, states: Copies | None = None
) -> Cache:
    """The cache with new bookkeeping, once its storage has made the copies that this asks for."""
    if blocks is not None and cache.pages is not None:
        cache = cache.replace(pages=copy_blocks(cache.pages, *blocks))
    if states is not None and cache.states is not None:
        cache = cache.replace(states=copy_states(cache.states, *states))
    return cache.replace(block_state=state)


def _any_slots(seqs: Ints) -> jax.Array:
    """Slots of a call that has no result per row, where an empty list is no mistake."""
    is_empty = getattr(seqs, "shape", None) == (0,) or (isinstance(seqs, list | tuple) and not seqs)
    return int_array("seqs", [-1] if is_empty else seqs, ("B",))
