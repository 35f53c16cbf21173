"""Rows coming and going: ending jobs, and starting the one that waits at the cursor."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxkv.cache.lifecycle import admit, fork, release, rollback
from jaxkv.cache.state import Cache
from jaxkv.generation.requests import Requests
from jaxkv.generation.run import UNFINISHED, Run, idle_blocks
from jaxkv.loops import count, iota, when, while_loop
from jaxkv.masked import NONE, at, peek
from jaxkv.status import Status


def retire(cache: Cache, requests: Requests, run: Run) -> tuple[Cache, Run]:
    """Moves the cursor to a job that waits, and releases the sequences that are leaving.

    One whose sibling is next stays, for that sibling to take over.
    """

    def has_finished(job: jax.Array) -> jax.Array:
        return (job < run.out.finish.size) & (peek(run.out.finish, run.locate(job)) != UNFINISHED)

    run = run.replace(cursor=while_loop(has_finished, lambda job: job + 1, run.cursor))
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
    is_new = peek(run.out.lengths, run.locate(run.cursor)) == 0
    may_fork = run.has_waiting & is_new & ~run.crowded & (run.cursor != run.unforkable)
    return may_fork & (run.jobs != NONE) & (run.jobs // requests.n == run.cursor // requests.n)


def fork_point(requests: Requests, run: Run) -> jax.Array:
    """Where the waiting job parts from its siblings: it feeds the prompt's last token itself."""
    return peek(requests.lengths, run.locate(run.cursor)[0]) - 1


def _can_be_parent(cache: Cache, requests: Requests, run: Run) -> jax.Array:
    return next_siblings(requests, run) & (run.fed(cache) >= fork_point(requests, run))


def _is_due(cache: Cache, requests: Requests, run: Run) -> jax.Array:
    """Whether the waiting job has room, and would compute nothing that a running one will."""
    config, fed, running = cache.config, run.fed(cache), run.running
    shared = _shared_tokens(requests, run)
    whole_blocks = shared // config.block_size * config.block_size
    awaited = jnp.where(next_siblings(requests, run), shared, whole_blocks)

    def demand(jobs: jax.Array, held: jax.Array) -> jax.Array:
        """The blocks to add for the known tokens and one more block's worth."""
        request = run.locate(jobs)[0]
        end = peek(requests.lengths + run.limits - 1, request)
        soon = jnp.minimum(run.known(requests, jobs) + config.block_size, end)
        return jnp.maximum(config.peak_blocks(soon) - config.blocks_needed(held), 0)

    promised = count(jnp.where(running, demand(run.jobs, fed), 0))
    wanted = demand(run.cursor, jnp.where(running, whole_blocks, 0).max())
    has_room = promised + wanted <= idle_blocks(cache)
    return ~running.any() | (has_room & ~(running & (fed < awaited)).any())


def _shared_tokens(requests: Requests, run: Run) -> jax.Array:
    """`int32[B]`: how much of each row's prompt the waiting job could reuse."""
    theirs, own = run.locate(run.jobs)[0], run.locate(run.cursor)[0]
    width = requests.prompts.shape[1]
    differs = peek(requests.prompts, theirs) != peek(requests.prompts, own)[None]
    common = jnp.where(differs, iota(width)[None], width).min(axis=1)
    common = jnp.minimum(common, peek(requests.lengths, theirs))
    same_salt = (peek(requests.salt, theirs) == peek(requests.salt, own)[None]).all(axis=1)
    return jnp.where(same_salt, jnp.minimum(common, fork_point(requests, run)), 0)


def _admit(cache: Cache, run: Run, requests: Requests, row: jax.Array) -> tuple[Cache, Run]:
    """Starts or resumes the waiting job through the prefix cache."""
    job, request = run.cursor, run.locate(run.cursor)[0]
    longest = min(requests.prompts.shape[1] + requests.max_new_tokens, cache.config.max_seq_len)
    tokens, length = run.tokens_at(requests, job[None], iota(longest)), run.known(requests, job)
    cache, admitted = admit(
        cache, run.slots[row][None], tokens[None], length[None], salt=requests.salt[request]
    )
    is_first = peek(run.out.cached, request) == NONE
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
    cache, _ = fork(cache, run.slots[parent][None], jnp.where(takes_over, NONE, slot))
    # This fails too if the fork did. The job then starts through the prefix cache instead.
    cache, status = rollback(cache, slot, fork_point(requests, run)[None])
    failed = status[0] != int(Status.OK)
    return cache, run.replace(
        jobs=jnp.where(run.row_mask(row), run.cursor, run.jobs),
        leaving=jnp.where(run.row_mask(row), failed, run.leaving),
        unforkable=jnp.where(failed, run.cursor, run.unforkable),
        cursor=jnp.where(failed, run.cursor, run.cursor + 1),
    )


def _first(mask: jax.Array) -> jax.Array:
    return lax.argmax(mask, 0, jnp.int32)
