"""The loop. An iteration retires what has ended, then starts a job, preempts one or runs a step."""

import operator
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxkv.blocks.steps import next_checkpoint_length
from jaxkv.cache.lifecycle import allocate, commit
from jaxkv.cache.state import Cache
from jaxkv.cache.step import Step
from jaxkv.generation.admission import fork_point, next_siblings, retire, start_next
from jaxkv.generation.requests import Requests
from jaxkv.generation.run import UNFINISHED, Finish, Run, idle_blocks
from jaxkv.generation.sampling import sample
from jaxkv.loops import iota, row_of, running_total, sum_i32, when, while_loop
from jaxkv.masked import NONE, at, gather_clipped

Model = Callable[[Cache, Step], tuple[Cache, jax.Array]]


def advance(
    model: Model, cache: Cache, requests: Requests, run: Run, steps: jax.Array | None = None
) -> tuple[Cache, Run]:
    """Runs until all is done, or for `steps` more calls of the model."""
    last_step = None if steps is None else run.steps + steps

    def goes_on(state: tuple[Cache, Run]) -> jax.Array:
        run = state[1]
        return ~run.done if last_step is None else ~run.done & (run.steps < last_step)

    def iteration(state: tuple[Cache, Run]) -> tuple[Cache, Run]:
        cache, run = retire(state[0], requests, state[1])
        cache, run, started = start_next(cache, requests, run)
        counts, starved = _plan(cache, requests, run)
        # The youngest gives way to older jobs. If it alone is starved, it loses less by waiting.
        youngest = jnp.where(run.running, run.jobs, NONE).max()
        preempts = ~started & (starved & (run.jobs < youngest)).any()
        run = run.replace(
            leaving=run.leaving | (preempts & (run.jobs == youngest)),
            cursor=jnp.where(preempts, youngest, run.cursor),
            crowded=run.crowded | preempts,
        )
        # A job that is starved though it runs alone has lost its blocks to the model itself.
        run = _rejected(run, starved & ~(started | preempts | counts.any()))
        return _step(model, cache, requests, run, jnp.where(started | preempts, 0, counts))

    # Each step feeds the oldest job a token or more. Between two steps, each row can be started,
    # fail to fork and be preempted only once.
    tokens = run.out.finish.size * (requests.prompts.shape[1] + requests.max_new_tokens)
    most = (tokens + 1) * 4 * (requests.rows + 1)
    return while_loop(goes_on, iteration, (cache, run), max_steps=most)


def _plan(cache: Cache, requests: Requests, run: Run) -> tuple[jax.Array, jax.Array]:
    """Shares the token budget and the idle blocks, oldest first.

    Returns each row's tokens for the next step, and which rows got none for want of a block.
    """
    size, computed = cache.config.block_size, run.num_computed_tokens(cache)
    is_older = run.jobs[None] < run.jobs[:, None]

    def share(wanted: jax.Array, supply: jax.Array | int) -> jax.Array:
        return jnp.clip(supply - sum_i32(jnp.where(is_older, wanted[None], 0), axis=1), 0, wanted)

    # A prefill pauses where waiting siblings will fork from it, and where a checkpoint is wanted.
    pauses = next_siblings(requests, run) & (computed < fork_point(requests, run))
    goal = jnp.where(pauses, fork_point(requests, run), run.num_tokens(requests, run.jobs))
    goal = jnp.minimum(goal, gather_clipped(next_checkpoint_length(cache.block_state), run.slots))
    wanted = share(jnp.where(run.running, goal - computed, 0), requests.token_budget)
    room = -computed % size
    logical_blocks = idle_blocks(cache) // cache.block_state.groups
    counts = jnp.minimum(
        wanted, room + size * share((wanted - room + size - 1) // size, logical_blocks)
    )
    return counts, (wanted > 0) & (counts == 0)


def _step(
    model: Model, cache: Cache, requests: Requests, run: Run, counts: jax.Array
) -> tuple[Cache, Run]:
    """Feeds each row `counts` tokens, if any, and samples for the rows that have fed all theirs."""
    computed, seqs = run.num_computed_tokens(cache), jnp.where(counts > 0, run.slots, NONE)
    is_ready = (counts > 0) & (computed + counts == run.num_tokens(requests, run.jobs))

    def one_each(run: Run) -> jax.Array:
        return jnp.where(counts > 0, run.tokens_at(requests, run.jobs, computed), 0)[:, None]

    def packed(run: Run) -> jax.Array:
        index, ends = iota(requests.token_budget), running_total(counts)
        row = row_of(index, ends)
        positions = index + gather_clipped(computed + counts - ends, row)
        return jnp.where(
            index < ends[-1], run.tokens_at(requests, gather_clipped(run.jobs, row), positions), 0
        )

    def feeding(tokens: Callable[[Run], jax.Array]) -> Any:
        def feed(state: tuple[Cache, Run]) -> tuple[Cache, Run]:
            cache, run = state
            cache, step = allocate(cache, seqs, tokens(run), counts)
            cache, logits = _checked_output(model(cache, step), cache, len(seqs))
            cache = commit(cache, step)
            # A model that returns some other cache would otherwise be fed the same tokens for ever.
            is_stuck = (counts > 0) & (run.num_computed_tokens(cache) != computed + counts)
            run = _record(requests, run, logits[:, 0], is_ready & ~is_stuck)
            return cache, _rejected(run, is_stuck)

        return feed

    state = when(counts.max() > 1, feeding(packed), (cache, run))
    cache, run = when(counts.max() == 1, feeding(one_each), state)
    return cache, run.replace(
        out=run.out._replace(computed_tokens=run.out.computed_tokens + sum_i32(counts)),
        steps=run.steps + counts.any().astype(jnp.int32),
        crowded=run.crowded & ~counts.any(),
    )


def _record(requests: Requests, run: Run, logits: jax.Array, is_ready: jax.Array) -> Run:
    """Samples a token for each ready row, and ends the jobs that it completes."""
    out, (request, nth) = run.out, run.locate(run.jobs)
    place = gather_clipped(out.lengths, (request, nth))

    def key_of(*path: jax.Array) -> jax.Array:
        key = requests.key
        for index in path:
            key = jax.random.fold_in(key, index)
        return key

    sampling = jax.tree.map(lambda field: gather_clipped(field, request), requests.sampling)
    sampling = sampling.replace(temperature=jnp.where(is_ready, sampling.temperature, 0))
    tokens, logprobs = sample(logits, sampling, lambda: jax.vmap(key_of)(request, nth, place))
    stops = (tokens[:, None] == requests.stop_tokens[None]).any(axis=1)
    finish = jnp.where(
        place + 1 < gather_clipped(run.limits, request), UNFINISHED, int(Finish.LENGTH)
    )
    finish = jnp.where(stops, int(Finish.STOP), finish).astype(jnp.int32)
    out = out._replace(
        tokens=at(out.tokens, (request, nth, place), is_ready).set(tokens),
        logprobs=at(out.logprobs, (request, nth, place), is_ready).set(logprobs),
        lengths=at(out.lengths, (request, nth), is_ready).set(place + 1),
        finish=at(out.finish, (request, nth), is_ready).set(finish),
    )
    return run.replace(out=out, leaving=run.leaving | (is_ready & (finish != UNFINISHED)))


def _rejected(run: Run, mask: jax.Array) -> Run:
    """Ends the jobs in the rows under the mask, which can make no progress."""
    finish = at(run.out.finish, run.locate(run.jobs), mask).set(int(Finish.REJECTED))
    return run.replace(out=run.out._replace(finish=finish), leaving=run.leaving | mask)


def _checked_output(output: Any, given: Cache, rows: int) -> tuple[Cache, jax.Array]:
    if not (isinstance(output, tuple) and len(output) == 2 and isinstance(output[0], Cache)):
        parts = output if isinstance(output, tuple) else (output,)
        got = ", ".join(type(part).__name__ for part in parts)
        raise TypeError(f"the model must return (cache, logits), got ({got})")
    if output[1].ndim != 3 or output[1].shape[:2] != (rows, 1):
        raise ValueError(
            f"the model's logits must have shape [{rows}, 1, vocab], got {list(output[1].shape)}: "
            "compute them from step.last(x)"
        )
    before, after = (jax.tree.leaves((c.pages, c.states)) for c in (given, output[0]))
    if all(map(operator.is_, before, after)):
        message = "the model wrote no K or V and no state: return the cache that its layers give"
        warnings.warn(message, stacklevel=1)
    return output
