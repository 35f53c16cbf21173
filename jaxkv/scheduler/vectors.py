"""The vectors of a queue's prompts: checking those of a call, and keeping them in one list."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv._xla.loops import iota, running_total
from jaxkv._xla.masked import at, gather_clipped, put_rows, take_rows
from jaxkv.blocks.attachments import NOWHERE, Vectors
from jaxkv.cache.arguments import array_module, is_traced
from jaxkv.cache.attachments import checked_embeddings, list_vectors, one_row
from jaxkv.scheduler.queue import Queue
from jaxkv.scheduler.requests import Requests


def checked_vectors(
    requests: Requests, embeddings: Any, width: int, token_budget: int | None
) -> tuple[Requests, Vectors | None]:
    """The vectors of prompts that lie `width` apart. A request that cannot run gets a length of 0.

    Raises:
      ValueError: A run is known not to fit in a step of `token_budget`.
    """
    if (embeddings := checked_embeddings(embeddings, len(requests))) is None:
        return requests, None
    # Traced lengths are looked at afterwards, as they would hide the runs.
    vectors, is_valid = list_vectors(embeddings, np.full(len(requests), width), width)
    xp = array_module(vectors.place, requests.length)
    row, position = divmod(vectors.place, width)
    length, scores = (xp.take(x, row, mode="clip") for x in (requests.length, requests.scores))
    # The last token of a scored text is never fed, so the rest of its run could not see it.
    is_bad = position >= xp.where(scores & (vectors.before > 0), length - 1, length)
    if token_budget is not None:
        check_runs_fit(vectors, token_budget)
        is_bad |= vectors.after >= token_budget
    faults = xp.pad(xp.cumsum(is_bad), (1, 0))[_row_bounds(vectors, len(requests), width)]
    is_valid = is_valid & (xp.diff(faults) == 0)
    lengths = xp.where(is_valid | (requests.length < 0), requests.length, 0)
    return requests.replace(length=lengths), vectors


def check_runs_fit(vectors: Vectors, token_budget: int) -> None:
    if not is_traced(vectors.after) and (run := vectors.after.max() + 1) > token_budget:
        raise ValueError(
            f"{run} bidirectional vectors stand in a row, and so must share a step, which has at "
            f"most {token_budget} tokens. Pass token_budget={run} or more"
        )


def split_vectors(vectors: Vectors | None, rows: int, width: int) -> list[Vectors | None]:
    """Each prompt's part of a list in NumPy, with positions for places. None if it is empty."""
    if vectors is None:
        return [None] * rows
    placed = vectors.replace(place=vectors.place % width)
    bounds = itertools.pairwise(_row_bounds(vectors, rows, width))
    return [placed.part(start, end) if end > start else None for start, end in bounds]


def _row_bounds(vectors: Vectors, rows: int, width: int) -> Any:
    """`int[rows + 1]`: where each row's vectors start in the list, and then where the last end."""
    return array_module(vectors.place).searchsorted(vectors.place, np.arange(rows + 1) * width)


def add_vectors(queue: Queue, ids: jax.Array, new: Vectors) -> Queue:
    """Keeps vectors for the latest prompts, in the order of those. The list must have room.

    Args:
      ids: `int32[S]`: for each, an entry that has its prompt, or NONE to leave it out.
      new: With positions for places.
    """
    assert queue.vectors is not None
    entries, exists = queue.find(ids)
    request = take_rows(queue.table.request, entries)
    mask = exists & (new.place < request.length)
    new = new.replace(place=request.start + new.place, has_runs=queue.vectors.has_runs)
    index = queue.vectors.count + running_total(mask) - 1
    return queue.replace(vectors=put_rows(queue.vectors, index, mask, new))


def index_by_place(queue: Queue) -> jax.Array | None:
    """Laid out as `queue.prompts`: 1 more than the index of each token's vector, or 0 for none."""
    if (vectors := queue.vectors) is None:
        return None
    return at(jnp.zeros_like(queue.prompts), vectors.place, True).set(iota(len(vectors)) + 1)


def follow_prompts(vectors: Vectors | None, moved: Any) -> Vectors | None:
    """The list for prompts that have moved, or are gone, and their `index_by_place` with them."""
    if vectors is None:
        return None
    index = running_total(moved > 0) - 1
    place = at(jnp.full_like(vectors.place, NOWHERE), index, moved > 0).set(iota(len(moved)))
    return take_rows(vectors, gather_clipped(moved, place) - 1).replace(place=place)


def with_vectors(queue: Queue, like: Vectors, size: int) -> Queue:
    """The queue, with room in its list for at least `size` such vectors."""
    old = queue.vectors
    has_runs = like.has_runs or (old is not None and old.has_runs)
    more = max(size - (0 if old is None else len(old)), 0)
    padding = Vectors.padding(more, one_row(like.values), has_runs)
    if old is None:
        return queue.replace(vectors=padding)
    old = old.replace(has_runs=has_runs)
    grown = jax.tree.map(lambda *parts: jnp.concatenate(parts), old, padding) if more else old
    return queue.replace(vectors=grown)
