"""Rows coming and going: ending jobs, and starting the one that waits at the cursor."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxkv.cache.lifecycle import admit, fork, release, rollback
from jaxkv.cache.state import Cache
from jaxkv.config import recurrent_layers
from jaxkv.generation.requests import Requests
from jaxkv.generation.run import UNFINISHED, Run, idle_blocks
from jaxkv.loops import iota, sum_i32, when, while_loop
from jaxkv.masked import NONE, at, gather_clipped
from jaxkv.status import Status


def retire(cache: Cache, requests: Requests, run: Run) -> tuple[Cache, Run]:
    """Moves the cursor to a job that waits, and releases the sequences that are leaving.

    One whose sibling is next stays, for that sibling to take over.
    """

    def has_finished(job: jax.Array) -> jax.Array:
        return (job < run.out.finish.size) & (
            gather_clipped(run.out.finish, run.locate(job)) != UNFINISHED
        )

    jobs = run.out.finish.size
    run = run.replace(
        cursor=while_loop(has_finished, lambda job: job + 1, run.cursor, max_steps=jobs)
    )
    gone = run.leaving & ~_can_be_parent(cache, requests, run)
    cache = release(cache, jnp.where(gone, run.slots, NONE))
    return cache, run.replace(jobs=jnp.where(gone, NONE, run.jobs), leaving=run.leaving & ~gone)


def start_next(cache: Cache, requests: Requests, run: Run) -> tuple[Cache, Run, jax.Array]:
    """Starts the job at the cursor if its time has come, and says whether anything changed."""
    vacant = (run.jobs == NONE) & (run.slots != NONE)
    may_start = run.has_waiting & ~run.crowded & vacant.any()
    is_due = lax.cond(may_start, lambda: _is_due(cache, requests, run), lambda: may_start)
    parents, row = _can_be_parent(cache, requests, run), _first(vacant)

    by_lookup = is_due & ~parents.any()
    by_fork = (is_due & parents.any()) | (parents & run.leaving).any()
    state = when(by_lookup, lambda state: _admit(*state, requests, row), (cache, run))
    if requests.n > 1:
        state = when(by_fork, lambda state: _branch(*state, requests, row, parents), state)
    return *state, by_lookup | by_fork


def next_siblings(requests: Requests, run: Run) -> jax.Array:
    """`bool[B]`: the rows of the waiting job's request, if that job could start from them."""
    if requests.n == 1:
        return jnp.zeros_like(run.leaving)
    is_new = gather_clipped(run.out.lengths, run.locate(run.cursor)) == 0
    may_fork = run.has_waiting & is_new & ~run.crowded & (run.cursor != run.unforkable)
    return may_fork & (run.jobs != NONE) & (run.jobs // requests.n == run.cursor // requests.n)


def fork_point(requests: Requests, run: Run) -> jax.Array:
    """Where the waiting job parts from its siblings: it feeds the prompt's last token itself."""
    return gather_clipped(requests.lengths, run.locate(run.cursor)[0]) - 1


def _can_be_parent(cache: Cache, requests: Requests, run: Run) -> jax.Array:
    """`bool[B]`: the rows whose sequence the waiting job can start from now.

    A recurrent state cannot be rewound, so there the parent must stand at the fork point. A sample
    that comes later starts through the prefix cache, from the checkpoint at the prompt's end.
    """
    past = run.num_computed_tokens(cache) - fork_point(requests, run)
    return next_siblings(requests, run) & (
        past == 0 if recurrent_layers(cache.config) else past >= 0
    )


def _is_due(cache: Cache, requests: Requests, run: Run) -> jax.Array:
    """Whether the waiting job has room, and would compute nothing that a running one will."""
    config, computed, running = cache.config, run.num_computed_tokens(cache), run.running
    shared = _shared_tokens(requests, run)
    whole_blocks = shared // config.block_size * config.block_size
    awaited = jnp.where(next_siblings(requests, run), shared, whole_blocks)

    def demand(jobs: jax.Array, held: jax.Array) -> jax.Array:
        """The blocks to add for the known tokens and one more block's worth."""
        request = run.locate(jobs)[0]
        end = gather_clipped(requests.lengths + run.limits - 1, request)
        soon = jnp.minimum(run.num_tokens(requests, jobs) + config.block_size, end)
        return jnp.maximum(config.peak_blocks(soon) - config.blocks_needed(held), 0)

    promised = sum_i32(jnp.where(running, demand(run.jobs, computed), 0))
    wanted = demand(run.cursor, jnp.where(running, whole_blocks, 0).max())
    has_room = promised + wanted <= idle_blocks(cache)
    return ~running.any() | (has_room & ~(running & (computed < awaited)).any())


def _shared_tokens(requests: Requests, run: Run) -> jax.Array:
    """`int32[B]`: how much of each row's prompt the waiting job could reuse."""
    theirs, own = run.locate(run.jobs)[0], run.locate(run.cursor)[0]
    width = requests.prompts.shape[1]
    differs = (
        gather_clipped(requests.prompts, theirs) != gather_clipped(requests.prompts, own)[None]
    )
    common = jnp.where(differs, iota(width)[None], width).min(axis=1)
    common = jnp.minimum(common, gather_clipped(requests.lengths, theirs))
    same_salt = (
        gather_clipped(requests.salt, theirs) == gather_clipped(requests.salt, own)[None]
    ).all(axis=1)
    return jnp.where(same_salt, jnp.minimum(common, fork_point(requests, run)), 0)


def _admit(cache: Cache, run: Run, requests: Requests, row: jax.Array) -> tuple[Cache, Run]:
    """Starts or resumes the waiting job through the prefix cache."""
    job, request = run.cursor, run.locate(run.cursor)[0]
    longest = min(requests.prompts.shape[1] + requests.max_new_tokens, cache.config.max_seq_len)
    tokens = run.tokens_at(requests, job[None], iota(longest))
    length = run.num_tokens(requests, job)
    cache, admitted = admit(
        cache, run.slots[row][None], tokens[None], length[None], salt=requests.salt[request]
    )
    is_first = gather_clipped(run.out.cached, request) == NONE
    cached = at(run.out.cached, request, is_first).set(admitted.cached[0])
    jobs = jnp.where(run.row_mask(row), job, run.jobs)
    return cache, run.replace(out=run.out._replace(cached=cached), jobs=jobs, cursor=job + 1)


def _branch(
    cache: Cache, run: Run, requests: Requests, vacant: jax.Array, parents: jax.Array
) -> tuple[Cache, Run]:
    """Starts the waiting job from a sibling: in its place if it is leaving, or else as a fork."""
    takes_over = (parents & run.leaving).any()
    parent = _first(parents & (run.leaving == takes_over))
    row = jnp.where(takes_over, parent, vacant)
    slot = run.slots[row][None]
    cache, status = fork(cache, run.slots[parent][None], jnp.where(takes_over, NONE, slot))
    if not recurrent_layers(cache.config):
        # This fails too if the fork did.
        cache, status = rollback(cache, slot, fork_point(requests, run)[None])
    # A job that fails here starts through the prefix cache instead.
    failed = status[0] != int(Status.OK)
    return cache, run.replace(
        jobs=jnp.where(run.row_mask(row), run.cursor, run.jobs),
        leaving=jnp.where(run.row_mask(row), failed, run.leaving),
        unforkable=jnp.where(failed, run.cursor, run.unforkable),
        cursor=jnp.where(failed, run.cursor, run.cursor + 1),
    )


def _first(mask: jax.Array) -> jax.Array:
    return lax.argmax(mask, 0, jnp.int32)
