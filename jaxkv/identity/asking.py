"""Which attachments a model asks a step for, found by tracing it on steps that watch."""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any, NoReturn

import jax
import numpy as np

from jaxkv.cache.attachments import PLAIN, Form
from jaxkv.cache.lifecycle import allocate
from jaxkv.cache.state import Cache
from jaxkv.cache.step import Step
from jaxkv.identity.flat import FlatModel, Skeleton

# JAX does not remember a trace that was interrupted, and each call would repeat it.
_readers: weakref.WeakKeyDictionary[Skeleton, set[Any]] = weakref.WeakKeyDictionary()


@functools.partial(jax.jit, static_argnames="form")
def open_steps(cache: Cache, form: Form) -> tuple[Cache, list[Step]]:
    """A model may decode in one way, and prefill in another."""
    tokens = np.zeros((1, 1), np.int32), np.zeros(8, np.int32)
    return cache, [allocate(cache, [0], each, [1], **form.example())[1] for each in tokens]


def needs_attachments(model: FlatModel, cache: Cache) -> bool:
    """Whether a model that has failed on plain tokens had asked the step for more than those."""
    with contextlib.suppress(Exception):
        return _asks(model, cache, PLAIN, _WatchesProperties)
    return False


@contextlib.contextmanager
def checking_attachments(model: FlatModel, cache: Cache, form: Form) -> Iterator[None]:
    """Refuses vectors that would have no effect, and explains a failure for want of any."""
    if form.vector is not None and not _reads_vectors(model, cache, form.of_step):
        raise ValueError(
            "the call has embeddings, but the model never reads step.embeddings. Put them in place "
            "of the tokens' own where step.is_embedded"
        )
    try:
        yield
    except Exception as error:
        if form == PLAIN and needs_attachments(model, cache):
            error.add_note("The model asked the step for inputs or embeddings, and got None.")
        raise


def _reads_vectors(model: FlatModel, cache: Cache, form: Form) -> bool:
    known, key = _readers.setdefault(model.skeleton, set()), (form, cache.config)
    if key not in known and _asks(model, cache, form, _WatchesVectors):
        known.add(key)
    return key in known


def _asks(model: FlatModel, cache: Cache, form: Form, watcher: type[Step]) -> bool:
    try:
        _run_watched.eval_shape(model, *open_steps.eval_shape(cache, form), watcher)
    except _Asked:
        return True
    return False


@functools.partial(jax.jit, static_argnames="watcher")
def _run_watched(model: FlatModel, cache: Cache, steps: list[Step], watcher: type[Step]) -> None:
    for step in steps:
        model(cache, watcher(**vars(step)))


class _Asked(Exception):
    pass


def _interrupt(_: Any) -> NoReturn:
    raise _Asked


class _WatchesProperties(Step):
    inputs = embeddings = is_embedded = property(_interrupt)


class _WatchesVectors(Step):
    _vectors = _interrupt
