"""Logit processors: a user's function between the model and the draw."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.tree_util import Partial, all_leaves

from jaxkv._xla.closures import as_pytree
from jaxkv._xla.loops import iota
from jaxkv._xla.masked import NONE, select_rows
from jaxkv.sampling.history import History


class Sample(NamedTuple):
    """What a processor sees of one sample. `Processor` describes the fields."""

    request: jax.Array
    index: jax.Array  # type: ignore[assignment]  # It hides the method of a tuple.
    tokens: jax.Array
    length: jax.Array
    state: Any


@dataclasses.dataclass(frozen=True)
class Processor:
    """Changes each sample's logits before it draws, with a state that survives preemption.

    Each function is written for one sample, and is traced. A processor with no state may be passed
    as its bare `apply`. It runs before any grammar and before `Sampling`. Each sample's last state
    is returned as `processor_state`.

    Attributes:
      apply: `(logits[vocab], sample) -> logits[vocab]`. A logit of -inf bans its token, and one of
        +inf wins. If no token is left, the sample ends as `Finish.ERROR`. `sample` has `request`,
        the row of its prompt in the call; `index`, which of that prompt's n samples it is;
        `tokens[max_seq_len]`, its new ones so far and then -1; their `length`; and its `state`.
      init: `(request) -> state`: any pytree of arrays, from the index of the prompt.
      update: `(state, token) -> state`, after each token that the sample draws.
    """

    apply: Callable[[jax.Array, Sample], jax.Array]
    init: Callable[[jax.Array], Any] | None = None
    update: Callable[[Any, jax.Array], Any] | None = None


jax.tree_util.register_dataclass(Processor)


class Processing(struct.PyTreeNode):
    """A processor's columns. Zeros leave a sample alone."""

    is_on: jax.Array  # bool[B]
    request: jax.Array  # int32[B]
    state: Any


class Rules(struct.PyTreeNode):
    """A processor's `apply` and `update`, as a pytree that a queue can keep."""

    apply: Any
    update: Any

    @classmethod
    def of(cls, processor: Processor) -> Self:
        """Plain functions are told apart by identity, as static arguments of `jit` are."""

        def wrapped(function: Any) -> Any:
            is_plain = function is not None and all_leaves([function])
            return Partial(function) if is_plain else function

        return cls(wrapped(processor.apply), wrapped(processor.update))

    def forget_traces(self) -> Self:
        """The same as new functions, so that JAX reuses no trace with arrays that have changed."""
        update = self.update and Partial(lambda *arguments: self.update(*arguments))
        return self.replace(apply=Partial(lambda *arguments: self.apply(*arguments)), update=update)

    def logits(self, logits: jax.Array, columns: Processing, history: History) -> jax.Array:
        place = iota(history.longest)[None]
        rows = iota(len(logits))[:, None]
        tokens = history.tokens_at(rows, history.prompt_length[:, None] + place)
        tokens = jnp.where(place < history.generated[:, None], tokens, NONE)
        samples = Sample(columns.request, history.sample, tokens, history.generated, columns.state)
        return jnp.where(columns.is_on[:, None], jax.vmap(self.call_apply)(logits, samples), logits)

    def states(self, columns: Processing, tokens: jax.Array) -> Any:
        if self.update is None:
            return columns.state
        updated = jax.vmap(self.call_update)(columns.state, tokens)
        return select_rows(columns.is_on, updated, columns.state)

    def call_apply(self, logits: jax.Array, sample: Sample) -> jax.Array:
        result = _called("apply", self.apply, logits, sample)
        dtype, shape = getattr(result, "dtype", None), getattr(result, "shape", None)
        if dtype is None or not jnp.issubdtype(dtype, jnp.floating) or shape != logits.shape:
            got = type(result).__name__ if dtype is None else f"{dtype}{list(shape or ())}"
            raise TypeError(
                f"a processor must return logits, float[{len(logits)}], got {got}. To mask, "
                "return jnp.where(allowed, logits, -jnp.inf)"
            )
        return result.astype(jnp.float32)

    def call_update(self, state: Any, token: jax.Array) -> Any:
        result = jax.tree.map(jnp.asarray, _called("update", self.update, state, token))
        if (got := _described(result)) != (expected := _described(state)):
            raise TypeError(f"a processor's update must return a state like {expected}, got {got}")
        return result


def checked_processor(processor: Any) -> Processor | None:
    if processor is None:
        return None
    processor = processor if isinstance(processor, Processor) else Processor(processor)
    for name, function in vars(processor).items():
        if not callable(function) and (function is not None or name == "apply"):
            raise TypeError(f"a processor's {name} must be callable, got {function!r:.60}")
    if processor.update is not None and processor.init is None:
        raise ValueError("a processor with an update needs an init, which makes its first state")
    return processor


def start_processing(processor: Processor, requests: jax.Array) -> Processing:
    """The columns of new samples of `requests: int32[B]`."""
    state = None
    if (init := processor.init) is not None:
        state = jax.vmap(lambda request: _called("init", init, request))(requests)
        state = jax.tree.map(lambda leaf: jnp.array(leaf, leaf.dtype), state)  # No weak types.
    return Processing(jnp.ones(len(requests), bool), requests, state)


def snapshot(processor: Processor, vocab: int, longest: int) -> Processor:
    """The processor as it is now, whatever later becomes of the variables and arrays that it reads.

    Its functions are known by what they compute, and have their arrays as leaves.
    """
    number: Any = jax.ShapeDtypeStruct((), jnp.int32)

    def first_state(request: jax.Array) -> Any:
        return jax.tree.map(lambda leaf: leaf[0], start_processing(processor, request[None]).state)

    state, rules = jax.eval_shape(first_state, number), Rules.of(processor)
    sample = Sample(number, number, number.update(shape=(longest,)), number, state)
    traced = Processor(
        apply=as_pytree(rules.call_apply, jax.ShapeDtypeStruct((vocab,), jnp.float32), sample),
        init=processor.init and as_pytree(first_state, number),
        update=processor.update and as_pytree(rules.call_update, state, number),
    )
    return jax.tree.map(
        lambda x: x if isinstance(x, jax.Array) else jax.device_put(np.array(x)), traced
    )


def _called(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except jax.errors.TracerArrayConversionError as error:
        raise TypeError(
            f"a processor's {name} gets traced arguments, which cannot index a NumPy array or "
            "enter a NumPy function: use jnp, as in jnp.asarray(table)[state]"
        ) from error


def _described(state: Any) -> Any:
    return jax.tree.map(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}", state)
