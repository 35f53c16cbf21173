"""Taking a call's requests into a queue, whose structure grows to what they need."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv._xla.loops import iota, when
from jaxkv._xla.masked import NONE, gather_clipped
from jaxkv.blocks.attachments import NOWHERE, Vectors
from jaxkv.cache.arguments import is_traced
from jaxkv.cache.attachments import Form
from jaxkv.sampling.processors import Rules
from jaxkv.scheduler import arrivals
from jaxkv.scheduler.queue import Queue
from jaxkv.scheduler.requests import Requests
from jaxkv.scheduler.table import FREE, RUNNING, Table
from jaxkv.scheduler.vectors import add_vectors, with_vectors

_LEAST_VECTORS = 64

_compact = jax.jit(arrivals.compact)


def add_requests(
    queue: Queue,
    prompts: jax.Array,
    samples: Requests,
    vectors: Vectors | None,
    rules: Rules | None,
    shape: tuple[int, ...],
) -> tuple[Queue, jax.Array]:
    """The queue, and the samples' ids in this shape."""
    _check_same_processor(queue, rules, samples)
    queue = _fit_form(queue, Form.of(samples.inputs, vectors))
    if vectors is not None:
        queue = _make_room(queue, vectors, len(prompts))
    # Requests that the queue already serves then share one program.
    assert samples.settings is not None
    settings = samples.settings.extend(queue.settings.stages | samples.settings.stages)
    return _add(queue, prompts, samples.replace(settings=settings), vectors, rules, shape)


@functools.partial(jax.jit, static_argnames="shape")
def _add(
    queue: Queue,
    prompts: jax.Array,
    samples: Requests,
    vectors: Vectors | None,
    rules: Rules | None,
    shape: tuple[int, ...],
) -> tuple[Queue, jax.Array]:
    assert samples.settings is not None
    queue = queue.extend(samples.settings.stages, samples.settings.processing)
    settings = samples.settings.extend(queue.settings.stages, queue.settings.processing)
    (count, width), n = prompts.shape, len(samples) // len(prompts)
    new = Table.of(queue.sizes.config, samples.replace(settings=settings), len(queue.outputs) // n)
    needed = None if vectors is None else vectors.count_before((iota(count) + 1) * width)

    lacks_room = (arrivals.accept(queue, new, n, needed) != (new.status != FREE)).any()
    queue = when(lacks_room, arrivals.compact, queue)
    mask = arrivals.accept(queue, new, n, needed)
    if rules is not None:
        queue, may_join = _with_rules(queue, rules)
        mask &= may_join
    queue, ids = arrivals.append(queue, new, prompts.ravel(), mask)
    if vectors is not None:
        row, position = jnp.divmod(vectors.place, width)
        owners = jnp.where(vectors.place == NOWHERE, NONE, gather_clipped(ids[::n], row))
        queue = add_vectors(queue, owners, vectors.replace(place=position))
    return when(arrivals.is_unsorted(queue), arrivals.sort_entries, queue), ids.reshape(shape)


def _make_room(queue: Queue, new: Vectors, requests: int) -> Queue:
    """Grows the list of vectors to what it must hold, where that can be known."""
    if is_traced((queue, new.place)):
        each = len(new) // requests
        return with_vectors(queue, new, queue.sizes.capacity * each * (queue.vectors is None))
    needed = int(np.count_nonzero(new.place != NOWHERE))
    if queue.vectors is not None:
        if needed + int(queue.vectors.count) > len(queue.vectors):
            queue = _compact(queue)
        needed += int(queue.vectors.count)  # type: ignore[union-attr]
        if needed <= len(queue.vectors):  # type: ignore[arg-type]
            return with_vectors(queue, new, 0)
    return with_vectors(queue, new, max(1 << (needed - 1).bit_length(), _LEAST_VECTORS))


def _with_rules(queue: Queue, rules: Rules) -> tuple[Queue, jax.Array]:
    """The queue with this processor's arrays, unless unfinished samples use others.

    Also returns whether the queue then has those arrays, so that the new requests may join.
    """
    assert queue.settings.processing is not None
    is_unused = ~(queue.settings.processing.is_on & _is_unfinished(queue)).any()
    kept = jax.tree.map(functools.partial(jnp.where, is_unused), rules, queue.rules or rules)
    equal = jax.tree.map(lambda a, b: ((a == b) | ((a != a) & (b != b))).all(), rules, kept)
    return queue.replace(rules=kept), jnp.array(jax.tree.leaves(equal), bool).all()


def _is_unfinished(queue: Queue) -> jax.Array:
    return (queue.table.status != FREE) & (queue.table.status <= RUNNING)


def _fit_form(queue: Queue, new: Form) -> Queue:
    """The queue for requests of this form. Only one that is known to be idle can change."""
    if (old := queue.form).join(new) is not None:
        return queue
    is_busy = _is_unfinished(queue).any()
    if is_traced(is_busy) or is_busy:
        remedy = "Submit them once its samples have ended, or to another queue"
        if is_traced(is_busy):
            remedy = "Under jit, give scheduler.init these inputs and embeddings too"
        raise ValueError(
            f"the requests of a queue share its steps, and these cannot: it has {old}, and got "
            f"{new}. {remedy}"
        )
    inputs = jax.tree.map(jnp.asarray, new.blank_inputs(len(queue.table)))
    vectors = queue.vectors if new.vector in (None, old.vector) else None
    return queue.replace(table=queue.table.with_request(inputs=inputs), vectors=vectors)


def _check_same_processor(queue: Queue, rules: Rules | None, samples: Requests) -> None:
    if rules is None or queue.rules is None:
        return

    def form(rules: Rules, settings: Any) -> Any:
        arrays = jax.tree.map(lambda x: (jnp.shape(x), jnp.result_type(x)), rules)
        states = jax.tree.map(lambda x: (x.shape[1:], x.dtype), settings.processing.state)
        return jax.tree.flatten((arrays, states))

    if form(rules, samples.settings) != form(queue.rules, queue.settings):
        raise ValueError(
            "a queue has one processor, and this one has other functions or shapes than the first. "
            "Define the functions once, and pass their arrays through jax.tree_util.Partial or "
            "keep them in the state"
        )
