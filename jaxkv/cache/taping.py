"""The tapes that a cache carries from `recur` to `commit`, in a step with tentative tokens."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxkv._xla.loops import sum_i32
from jaxkv._xla.masked import NONE
from jaxkv.blocks.gaps import has_written
from jaxkv.blocks.state import BlockState
from jaxkv.blocks.steps import Allocation
from jaxkv.cache.state import Cache
from jaxkv.cache.step import Step, allocation_of, tentative_of
from jaxkv.config import recurrent_layers
from jaxkv.recurrent import StatePool, Survey, Tape, Track


def with_tapes(model: Callable[[Cache, Step], Any], cache: Cache, step: Step) -> Cache:
    """The cache with a blank tape for each that the model will record.

    A loop cannot change the structure of its carry, so one that calls `recur` needs them ready.
    """
    if cache.states is None or not tentative_of(step) or cache.tapes:
        return cache
    survey = Survey()
    jax.eval_shape(lambda *arguments: model(*arguments), cache.replace(tapes=survey), step)
    return cache.replace(tapes=tuple(outline.blank() for outline in survey.outlines.values()))


def with_track(cache: Cache, outline: Tape, layer: jax.Array, track: Track) -> Cache:
    """The cache with a layer's track on the tape that has this outline."""
    if isinstance(cache.tapes, Survey):
        cache.tapes.outlines[outline.form] = outline
        return cache
    tapes = {tape.form: tape for tape in cache.tapes}
    if outline.form not in tapes and NONE in outline.layers:
        raise TypeError(
            "recur got a traced layer in a step with tentative tokens, and the cache has no room "
            "for its inputs: pass model= to allocate"
        )
    tapes[outline.form] = (tapes.get(outline.form) or outline.blank()).record(layer, track)
    return cache.replace(tapes=tuple(tapes.values()))


def is_taped(cache: Cache, step: Step) -> jax.Array:
    """`bool[B]`: whether every recurrent layer that a row ran has its tentative tokens on tape.

    They are lost if another such step is allocated, or if the layer is run twice.
    """
    allocation, layers = allocation_of(step), [*recurrent_layers(cache.config)]
    seqs, stamps = allocation.batch.seqs, allocation.stamp[:, 0]
    if not layers or not tentative_of(step):
        return jnp.ones(len(seqs), bool)
    assert not isinstance(cache.tapes, Survey)
    has_run = has_written(cache.block_state, jnp.array(layers, jnp.int32)[None], seqs[:, None])
    return sum(tape.count_layers(seqs, stamps) for tape in cache.tapes) >= sum_i32(has_run, axis=1)


def replay_tapes(cache: Cache, step: Step, kept: jax.Array) -> Cache:
    """The cache with no tapes, and with the states after the `kept[B]` tokens of an open step."""
    if not cache.tapes:
        return cache
    states = _replay(cache.states, cache.tapes, cache.block_state, allocation_of(step), kept)
    return cache.replace(states=states, tapes=())


@jax.jit
def _replay(
    pool: StatePool, tapes: tuple[Tape, ...], state: BlockState, step: Allocation, kept: jax.Array
) -> StatePool:
    lengths = jnp.where(step.open_counts(state) > 0, step.batch.starts + kept, 0)
    for tape in tapes:
        pool = tape.replay(pool, step.batch.seqs, step.stamp[:, 0], lengths)
    return pool
