"""One call of `generate` or `score` as a single program, for use inside a caller's `jit`."""

import jax
import jax.numpy as jnp

from jaxkv._xla.loops import iota
from jaxkv._xla.masked import take_rows
from jaxkv.cache.state import Cache
from jaxkv.generation.order import batch_order, prefix_order
from jaxkv.generation.queue.arrivals import Arrivals, as_entries
from jaxkv.generation.queue.state import Queue, Schedule, usual_token_budget


def filled_queue(
    cache: Cache,
    prompts: jax.Array,
    arrivals: Arrivals,
    outputs: int,
    order: str,
    token_budget: int | None,
) -> tuple[Queue, jax.Array]:
    """A queue of exactly these samples, and the entry that each of them got.

    It reads the prompts where they are, and has room for so many `outputs` of each sample.
    """
    config, (count, width), samples = cache.config, prompts.shape, len(arrivals.sample)
    rows, n = min(config.max_seqs, samples), samples // count
    budget = token_budget or usual_token_budget(cache.placement.platform, rows)
    rows, scores = min(rows, budget), arrivals.settings is None
    budget = min(budget, rows * width)
    schedule = Schedule.empty(config, samples, samples * outputs, rows, budget, scores)
    if order == "prefix":
        lengths, salt = arrivals.prompt_length[::n], arrivals.salt[::n]
        requests = prefix_order(prompts, lengths, salt, config.block_size)
    else:
        requests = jnp.asarray(batch_order(count, order))
    sources = (requests[:, None] * n + iota(n)[None]).ravel()
    table = as_entries(schedule, arrivals).replace(output_start=iota(samples) * outputs)
    table, settings = take_rows((table, arrivals.settings), sources)
    schedule = schedule.replace(
        table=table.replace(id=iota(samples)), prompts=prompts.ravel(), size=jnp.int32(samples)
    )
    entries = jnp.zeros(samples, jnp.int32).at[sources].set(iota(samples))
    return Queue.around(schedule).replace(settings=settings), entries
