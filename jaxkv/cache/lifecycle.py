"""The life of a sequence. The cache goes in first and comes out first.

`seqs` is `int32[B]`: slots that the caller picks, or -1 for a padding row.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv._xla.masked import NONE, gather_clipped
from jaxkv.attention import copy_blocks, make_plans
from jaxkv.blocks import endings, forks, prefixes, rollbacks, steps
from jaxkv.blocks.attachments import Attachments
from jaxkv.blocks.state import DROPPED, BlockState, Copies
from jaxkv.cache.arguments import checked_flags, checked_salt, int_array
from jaxkv.cache.attachments import Embeddings, checked_attachments
from jaxkv.cache.state import Cache, block_state_of
from jaxkv.cache.step import Step, allocation_of, make_step, tentative_of
from jaxkv.cache.taping import is_taped, replay_tapes, with_tapes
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


def lookup(
    cache: Cache,
    tokens: Ints,
    lengths: Ints,
    *,
    salt: Ints | None = None,
    inputs: Any = None,
    embeddings: Embeddings | None = None,
) -> jax.Array:
    """`int32[B]`: the cached tokens that `admit` would reuse. Changes nothing.

    Both find the prefixes of the model that `generate`, `score` or the scheduler last ran.

    Args:
      cache: The cache.
      tokens: `int32[B, T]` prompts, padded on the right.
      lengths: `int32[B]`. A length that `admit` would refuse gives 0.
      salt: `uint32[4]` or `uint32[B, 4]`, from `make_salt`.
      inputs, embeddings: As for `admit`.
    """
    tokens = int_array("tokens", tokens, ("B", "T"))
    lengths = int_array("lengths", lengths, (len(tokens),))
    state, salt = block_state_of(cache), checked_salt(salt, len(tokens))
    attached = checked_attachments(inputs, embeddings, len(tokens), state.config.max_seq_len)
    return prefixes.lookup(state, tokens, lengths, salt, attached)


def admit(
    cache: Cache,
    seqs: Ints,
    tokens: Ints,
    lengths: Ints,
    *,
    salt: Ints | None = None,
    inputs: Any = None,
    embeddings: Embeddings | None = None,
) -> tuple[Cache, Admission]:
    """Starts sequences in empty slots, holding their cached prefixes and no other block.

    Feed each prompt from `admission.cached` on. A hit is made of whole, committed blocks, and
    leaves at least the prompt's last token. It ends where every layer can go on: with recurrent
    layers, at a checkpoint.

    Args:
      cache: The cache.
      seqs: `int32[B]` empty slots.
      tokens: `int32[B, T]` prompts, padded on the right.
      lengths: `int32[B]`.
      salt: `uint32[4]` or `uint32[B, 4]`, from `make_salt`. Only equal salts share prefixes.
      inputs: A pytree of `[B, ...]`. Only equal inputs share prefixes.
      embeddings: The prompts' vectors. A hit does not end inside a bidirectional run.
    """
    seqs = int_array("seqs", seqs, ("B",))
    tokens = int_array("tokens", tokens, (len(seqs), "T"))
    lengths = int_array("lengths", lengths, seqs.shape)
    state, salt = block_state_of(cache), checked_salt(salt, len(seqs))
    attached = checked_attachments(inputs, embeddings, len(seqs), state.config.max_seq_len)
    state, cached, status, loads = prefixes.admit(state, seqs, tokens, lengths, salt, attached)
    return with_copies(cache, state, states=loads), Admission(cached, status)


def allocate(
    cache: Cache,
    seqs: Ints,
    tokens: Ints,
    counts: Ints,
    *,
    num_logits: int = 1,
    tentative: int = 0,
    model: Callable[[Cache, Step], Any] | None = None,
    inputs: Any = None,
    embeddings: Embeddings | None = None,
) -> tuple[Cache, Step]:
    """Makes room for each row's next tokens, evicting idle blocks as needed, and opens a step.

    A row that is refused, as when too few blocks are idle, says so in `step.status`.

    Args:
      cache: The cache.
      seqs: `int32[B]` live slots.
      tokens: Padded `int32[B, T]`, or packed `int32[T]` with the rows back to back.
      counts: `int32[B]` tokens in each row. A row of 0 opens no step.
      num_logits: How many of each row's last tokens `step.last` picks.
      tentative: How many of each row's last tokens `commit` may refuse. Static. With recurrent
        layers the cache has more leaves until then. So commit such a step once, even after a
        `release`, before you allocate the next and in the same iteration of any `scan`.
      model: `model(cache, step)`, which is traced and not run. A tentative step needs it if a
        model of your own calls `recur` inside a loop or a branch. Without it, JAX complains that
        `.tapes` is a tuple of another length.
      inputs: Each row's, for `step.inputs`. With others than `admit` had, nobody finds the
        sequence's further blocks.
      embeddings: Each row's, with positions that count from the start of its sequence. The step
        takes those that fall in it. A row that would cut a bidirectional run is refused.
    """
    seqs = int_array("seqs", seqs, ("B",))
    tokens = int_array("tokens", tokens, (len(seqs), "T"), ("T",))
    counts = int_array("counts", counts, seqs.shape)
    num_logits = whole_number("num_logits", num_logits)
    tentative = whole_number("tentative", tentative, least=0)
    state = block_state_of(cache)
    attached = checked_attachments(inputs, embeddings, len(seqs), state.config.max_seq_len)
    state, step = _allocate(
        state, seqs, tokens, counts, attached, num_logits, tentative, cache.placement
    )
    cache = cache.replace(block_state=state, tapes=() if tentative else cache.tapes)
    return cache if model is None else with_tapes(model, cache, step), step


def commit(cache: Cache, step: Step, *, accepted: Ints | None = None, trim: bool = True) -> Cache:
    """Ends a step.

    Lengths advance, full blocks become findable, and a block whose duplicate is cached is merged
    with it. With recurrent layers, a row that ends on a block boundary leaves a checkpoint, unless
    all are held. So a prompt hits the next time if a step ends at
    `(length - 1) // block_size * block_size`.

    A second commit of a step does nothing. If the step skipped an attention layer, any later query
    that sees those tokens there gives NaN. A skipped recurrent layer keeps the state that it had.

    Args:
      cache: The cache.
      step: From `allocate`.
      accepted: `int32[B]`: how many of the step's tokens each row keeps, tentative or not. The
        cache is as if it had been fed those alone, but what was evicted for the others stays so.
        To refuse more than the step's `tentative` is an error. Under `jit` it leaves the row's
        step open, so that its next `allocate` is refused.
      trim: Whether layers free the blocks that they no longer see. Pass False before a `rollback`.
    """
    if not isinstance(trim, bool | np.bool_):
        raise TypeError(f"trim must be a Python bool, got {type(trim).__name__}")
    state, allocation = block_state_of(cache), allocation_of(step)
    if accepted is None and not tentative_of(step):
        state, saves = steps.commit(state, allocation, bool(trim))
        return with_copies(cache, state, states=saves)
    kept = _count_kept(
        cache.replace(pages=None, states=None), step, _checked_accepted(step, accepted)
    )
    if not isinstance(kept, jax.core.Tracer) and (allocation.open_counts(state) * kept < 0).any():
        raise ValueError(
            "the inputs of this step's tentative tokens are lost: run each recurrent layer once, "
            "and let no other tentative step be allocated or committed before this one is"
        )
    committed = commit_some(cache, step, kept, bool(trim))
    return committed if tentative_of(step) else committed.replace(tapes=cache.tapes)


def commit_some(cache: Cache, step: Step, kept: jax.Array, trim: bool = True) -> Cache:
    """`commit` of `kept[B]` tokens, which the caller has checked. A row with NONE stays open."""
    state, saves = steps.commit(cache.block_state, allocation_of(step), trim, kept)
    # A checkpoint is of the state after the replay.
    return with_copies(replay_tapes(cache, step, kept), state, states=saves)


def trim(cache: Cache, seqs: Ints) -> Cache:
    """Frees the blocks that the window and chunked layers of `seqs: int32[B]` no longer see.

    They stay cached, but most are evicted before any other block. An empty slot is ignored.
    """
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

    A cut inside a block that others hold copies it, so a full pool can refuse the row. Rows are
    served in order, each with the blocks that it and the earlier ones free. With recurrent layers,
    a length must be 0, the present one, or that of a checkpoint; any other is `TRIMMED`.
    If the cut takes a vector out of the block that it falls in, nobody finds the further blocks.
    """
    seqs = int_array("seqs", seqs, ("B",))
    lengths = int_array("lengths", lengths, seqs.shape)
    state, status, blocks, states = rollbacks.rollback(block_state_of(cache), seqs, lengths)
    return with_copies(cache, state, blocks, states), status


def release(cache: Cache, seqs: Ints, *, keep: Any = False) -> Cache:
    """Ends `seqs: int32[B]`, in mid-step too. An empty slot is ignored.

    Their full blocks stay cached. Earlier rows are evicted first, each from its last block.

    With `keep`, one bool or `bool[B]`, their blocks and checkpoints are evicted after all that are
    not kept, whoever hits them later. It is a hint that needs no undoing. The oldest lose it if
    three quarters of a pool are kept, and so does any that is unused while the pool is evicted 32
    to 64 times over.
    """
    state, seqs = block_state_of(cache), _any_slots(seqs)
    keep = None if keep is False else checked_flags("keep", keep, len(seqs))
    state = endings.release(state, seqs, keep)
    return cache.replace(block_state=state)


def evict(cache: Cache, count: Ints) -> Cache:
    """Blanks the `count: int32[]` cached blocks that are next in line, or all if fewer."""
    state = endings.evict(block_state_of(cache), int_array("count", count, ()))
    return cache.replace(block_state=state)


def invalidate(cache: Cache) -> Cache:
    """Forgets the prefixes of every model. A loop of one's own calls it when its weights change.

    Running sequences keep their blocks, but no prompt will find those, nor any that they or their
    forks fill later. As on a new cache, what a loop of one's own then computes belongs to no model,
    and `generate` uses it only with `same_weights=True`.
    """
    state = endings.invalidate(block_state_of(cache))
    return cache.replace(block_state=state)


@functools.partial(jax.jit, static_argnames=("num_logits", "tentative", "placement"))
def _allocate(
    state: BlockState,
    seqs: jax.Array,
    tokens: jax.Array,
    counts: jax.Array,
    attached: Attachments,
    num_logits: int,
    tentative: int,
    placement: Placement,
) -> tuple[BlockState, Step]:
    state, allocation = steps.allocate(state, seqs, tokens, counts, attached)
    plans = make_plans(state.config, placement, state.seqs.tables, allocation.batch)
    step = make_step(seqs, tokens, allocation, plans, num_logits, tentative)
    slots = gather_clipped(allocation.batch.seqs, step.rows)
    dropped = gather_clipped(state.seqs.compaction, (slots, DROPPED))
    return state, step.replace(positions=jnp.where(step.mask, step.positions + dropped, 0))


def _checked_accepted(step: Step, accepted: Ints | None) -> jax.Array:
    if accepted is None:
        return step.counts
    accepted = int_array("accepted", accepted, step.counts.shape)
    if not isinstance(step.counts, jax.core.Tracer) and not isinstance(accepted, jax.core.Tracer):
        least = np.maximum(np.asarray(step.counts) - tentative_of(step), 0)
        for row in np.flatnonzero((np.asarray(accepted) < least) & (np.asarray(step.counts) > 0)):
            raise ValueError(
                f"accepted[{row}] must be at least {least[row]}, got {accepted[row]}: the step was "
                f"allocated with tentative={tentative_of(step)}"
            )
    return accepted


@jax.jit
def _count_kept(cache: Cache, step: Step, accepted: jax.Array) -> jax.Array:
    """`int32[B]`: the tokens that each row keeps, or NONE if it cannot be cut there."""
    can_cut = accepted >= jnp.maximum(step.counts - tentative_of(step), 0)
    return jnp.where(can_cut & is_taped(cache, step), jnp.minimum(accepted, step.counts), NONE)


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
