"""The sampler's columns of some requests, and the static record of which stages they need."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxkv._xla.masked import NONE
from jaxkv.cache.arguments import array_module, checked_key, int_array, is_key, on_host
from jaxkv.checks import whole_number
from jaxkv.sampling.biases import Biases, checked_biases
from jaxkv.sampling.draws import Keys
from jaxkv.sampling.parameters import GREEDY, Sampling, may_differ, per_request, stages_of
from jaxkv.sampling.penalties import Bans
from jaxkv.sampling.processors import Processing

LOGPROBS = ("model", "sampling", "tempered")


@dataclasses.dataclass(frozen=True)
class Stages:
    """What the sampler is compiled for: its costly stages, and the widths of its arrays.

    The `names` are "draws", the stages that `Sampling` names, and the other kinds of `LOGPROBS`.
    """

    names: frozenset[str] = frozenset()
    stop_tokens: int = 1
    bans: int = 0
    top_logprobs: int = 0
    biases: int = 0

    @functools.lru_cache(maxsize=256)  # noqa: B019  # It is a small value.
    def __or__(self, other: "Stages") -> "Stages":
        """Those that serve both. Some widths are rounded up, so that few are compiled."""
        return Stages(
            self.names | other.names,
            _power_of_two(max(self.stop_tokens, other.stop_tokens)),
            max(self.bans, other.bans),
            max(self.top_logprobs, other.top_logprobs),
            _power_of_two(max(self.biases, other.biases)),
        )


# A queue that outlives a call has these from the start, so that using them compiles nothing.
USUAL_STAGES = Stages(frozenset({"draws"}), stop_tokens=16)


class Settings(struct.PyTreeNode):
    """Columns with a row for each request or sample. Those of several tokens end in NONE."""

    sampling: Sampling  # Each field is `[B]`.
    keys: Keys
    stop_tokens: Any  # int32[B, stages.stop_tokens]
    bans: Bans
    biases: Biases
    logprobs: Any  # int32[B] An index into `LOGPROBS`.
    stages: Stages = struct.field(pytree_node=False)
    processing: Processing | None = None  # Only where a processor is compiled into the sampler.

    def extend(self, stages: Stages, processing: Processing | None = None) -> Self:
        """The same settings, for a sampler with more `stages`, and with such a processor."""
        if processing is not None and self.processing is None:
            rows = len(self.logprobs)
            off = jax.tree.map(lambda x: jnp.zeros((rows, *x.shape[1:]), x.dtype), processing)
            return self.replace(processing=off).extend(stages)
        return self.replace(
            stop_tokens=pad_columns(self.stop_tokens, stages.stop_tokens),
            bans=Bans(*(pad_columns(column, stages.bans) for column in self.bans)),
            biases=Biases(*(pad_columns(column, stages.biases) for column in self.biases)),
            stages=stages,
        )


def pad_columns(array: Any, width: int, padding: int = NONE) -> Any:
    if array.shape[1] == width:
        return array
    more = np.full((len(array), width - array.shape[1]), padding, array.dtype)
    return array_module(array).concatenate([array, more], axis=1)


def checked_settings(
    count: int,
    sampling: Sampling = GREEDY,
    key: Any = None,
    stop_tokens: Any = (),
    logprobs: str = "model",
    top_logprobs: int = 0,
    bans: Mapping[int, int] | None = None,
) -> Settings:
    """The settings of so many requests. `generate` describes the options.

    `key` may also be `Keys`. `bans` has, for some tokens, how many tokens an output must have
    before it may get that one.
    """
    if logprobs not in LOGPROBS:
        raise ValueError(f"logprobs must be one of {LOGPROBS}, got {logprobs!r}")
    columns, bans = per_request(sampling, count), bans or {}
    names = stages_of(sampling) | {logprobs} - {"model"}
    if key is None:
        if isinstance(columns.temperature, np.ndarray) and columns.temperature.any():
            raise ValueError("a temperature above 0 needs a key, such as key=jax.random.key(0)")
        key = Keys(np.zeros((count, 2), np.uint32), np.zeros(count, np.int32))
    elif may_differ(sampling.temperature, 0):
        names.add("draws")
    stops = _checked_stop_tokens(stop_tokens, count)
    biases = checked_biases(sampling.logit_bias, count)
    top_logprobs = whole_number("top_logprobs", top_logprobs, least=0)
    return Settings(
        sampling=columns,
        keys=key if isinstance(key, Keys) else _checked_keys(key, count),
        stop_tokens=stops,
        bans=Bans(*np.array([[list(bans)], [list(bans.values())]], np.int32).repeat(count, 1)),
        biases=biases,
        logprobs=np.full(count, LOGPROBS.index(logprobs), np.int32),
        stages=Stages(
            frozenset(names), stops.shape[1], len(bans), top_logprobs, biases.tokens.shape[1]
        ),
    )


def _power_of_two(width: int) -> int:
    return width and 1 << (width - 1).bit_length()


def _checked_keys(key: Any, count: int) -> Keys:
    """A request with a key of its own draws what it would draw if it were given alone."""
    is_typed = is_key(key)
    is_own = getattr(key, "shape", None) == ((count,) if is_typed else (count, 2))
    if not is_own:
        key = checked_key(key)
    elif not is_typed:
        key = jax.random.wrap_key_data(key)
    if jax.random.key_impl(key) == "threefry2x32":
        bits = jax.random.key_data(key)
    else:  # Under `vmap`, the other kinds make a row's numbers depend on its neighbours' keys.
        bits = jax.lax.map(lambda one: jax.random.bits(one, (2,), jnp.uint32), key.reshape(-1))
    bits = on_host(bits)
    stream = np.zeros(count, np.int32) if is_own else np.arange(count, dtype=np.int32)
    return Keys(array_module(bits).broadcast_to(bits, (count, 2)), stream)


def _checked_stop_tokens(tokens: Any, count: int) -> Any:
    """Each request's stop tokens, as `int32[R, stops]`. No stop token is one column of NONE."""
    if isinstance(tokens, set | frozenset):
        tokens = sorted(tokens)
    is_array = isinstance(tokens, jax.Array | np.ndarray | np.generic)
    is_empty = tokens is None or (np.size(tokens) == 0 if is_array else tokens in ((), []))
    shapes = ("K",), (), (count, "K")
    tokens = on_host(int_array("stop_tokens", NONE if is_empty else tokens, *shapes))
    return tokens if tokens.ndim == 2 else tokens.reshape(1, -1).repeat(count, axis=0)
