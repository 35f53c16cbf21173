"""A queue for one call of `generate` or `score`, inside a caller's `jit`."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxkv._xla.loops import iota
from jaxkv._xla.masked import at, take_rows
from jaxkv.blocks.attachments import Vectors
from jaxkv.cache.attachments import Form
from jaxkv.cache.state import Cache
from jaxkv.scheduler.order import batch_order, prefix_order
from jaxkv.scheduler.queue import Queue, Sizes, round_run, usual_token_budget
from jaxkv.scheduler.requests import Requests
from jaxkv.scheduler.table import Table


def run_to_hold(vectors: Vectors | None, requests: int) -> int:
    """The `run` for `fill_queue`. It is rounded up, as it is static."""
    if vectors is None:
        return 0
    return round_run(min(Form.of(None, vectors).run, len(vectors) // requests))


def fill_queue(
    cache: Cache,
    prompts: jax.Array,
    samples: Requests,
    outputs: int,
    order: str,
    token_budget: int | None,
    scores: bool = False,
    drafter: Any = None,
    vectors: Vectors | None = None,
    run: int = 0,
) -> tuple[Queue, jax.Array]:
    """A queue of exactly these samples, and the entry that each of them got.

    It reads the prompts where they are, and has room for so many `outputs` of each sample.
    The default budget holds a bidirectional `run` of so many vectors.
    """
    assert samples.settings is not None
    config, (count, width), size = cache.config, prompts.shape, len(samples)
    rows, n = min(config.max_seqs, size), size // count
    budget = token_budget or usual_token_budget(cache.placement.platform, rows, run)
    rows = min(rows, budget)
    guesses = 0 if drafter is None else drafter.max_tokens
    budget = min(budget, rows * max(width, guesses + 1))
    sizes = Sizes(config, size, size * outputs, rows, budget, scores, guesses)
    if order == "prefix":
        likeness = prompts
        if vectors is not None:
            likeness = at(prompts, jnp.divmod(vectors.place, width), True).add(vectors.hint)
        ranked = prefix_order(likeness, samples.length[::n], samples.kin[::n], config.block_size)
    else:
        ranked = jnp.asarray(batch_order(count, order))
    ranked = ranked[jnp.argsort(samples.priority[::n][ranked], stable=True)]
    sources = (ranked[:, None] * n + iota(n)[None]).ravel()
    table = Table.of(config, samples).replace(output_start=iota(size) * outputs)
    queue = Queue.empty(sizes, samples.settings.stages).replace(
        table=take_rows(table, sources).replace(id=iota(size)),
        prompts=prompts.ravel(),
        vectors=vectors,
        size=jnp.int32(size),
        drafter=drafter,
    )
    return queue, jnp.zeros(size, jnp.int32).at[sources].set(iota(size))
