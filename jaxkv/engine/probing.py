"""What a model takes and gives, found by tracing it."""

import functools
from typing import Any, NamedTuple

import jax

from jaxkv.cache.attachments import Form
from jaxkv.cache.batching import Shape
from jaxkv.cache.state import Cache
from jaxkv.identity.asking import checking_attachments
from jaxkv.identity.flat import FlatModel
from jaxkv.identity.hashing import ask_description, shapes_of
from jaxkv.sampling.settings import Stages
from jaxkv.scheduler.loop import describe_step
from jaxkv.scheduler.queue import Queue, Sizes


class Outputs(NamedTuple):
    vocab: int
    extras: Any  # Their shapes for one token, or None.


def outputs_of(model: FlatModel, cache: Cache, form: Form) -> Outputs:
    """It raises if the model does not suit this cache, which may be abstract, or this form."""
    queue = _smallest_queue.eval_shape(Sizes(cache.config, 1, 1, 1, 1), form.of_step)
    with checking_attachments(model, cache, form):
        return Outputs(*describe_step(model, cache, queue, Shape(1, packed=False)))


def has_extras(model: FlatModel, cache: Cache, form: Form) -> bool:
    is_described = ask_description(model.skeleton, shapes_of(model)) is not None
    return not is_described and outputs_of(model, cache, form).extras is not None


@functools.partial(jax.jit, static_argnums=(0, 1))
def _smallest_queue(sizes: Sizes, form: Form) -> Queue:
    return Queue.empty(sizes, Stages(), form)
