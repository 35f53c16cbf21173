"""`Sampling`: the one table of the sampler's parameters, with the range and the stage of each."""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization

from jaxkv.cache.arguments import is_traced


class Range(NamedTuple):
    """The values that an option of a request may take."""

    dtype: Any
    lowest: float
    highest: float
    expected: str


_LARGEST = float(np.finfo(np.float32).max)
_FINITE = Range(np.float32, -_LARGEST, _LARGEST, "finite")
_AT_LEAST_0 = Range(np.float32, 0, _LARGEST, "finite and at least 0")
_ABOVE_0 = Range(np.float32, 1 / _LARGEST, _LARGEST, "finite and above 0")
_SHARE = Range(np.float32, 0, 1, "between 0 and 1")
_COUNT = Range(np.int32, 0, 2**31 - 1, "finite and at least 0")


# A default of these types is no leaf of the pytree. So `jit` can tell that nobody asked for its
# stage, although it hides the value of every leaf.
class _UnsetFloat(float): ...


class _UnsetInt(int): ...


def _parameter(default: float, range: Range, stage: str | None = None) -> Any:
    """A field. Its `stage` of the sampler is compiled only if some request is off the default."""
    if stage is not None:
        default = _UnsetInt(default) if range.dtype is np.int32 else _UnsetFloat(default)
    return dataclasses.field(default=default, metadata={"range": range, "stage": stage})


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True)
class Sampling:
    """How to pick each token. A pytree, so a change of value compiles nothing.

    Each field is one number for all requests, or `[R]`, one for each. The last five apply first,
    with vLLM's meanings and to greedy requests too, and are compiled only if they are set. The
    first four then apply in their order, and tokens that tie at a cut are all kept.

    Attributes:
      temperature: Divides the logits. 0 is greedy, whatever the next three say.
      top_k: Keeps the k likeliest tokens. 0 keeps all.
      top_p: Keeps the fewest likeliest tokens whose probabilities reach p. 1 keeps all.
      min_p: Keeps the tokens at least `min_p` times as likely as the likeliest. 0 keeps all.
      repetition_penalty: Divides the positive logits, and multiplies the negative ones, of the
        tokens in the prompt or the output so far.
      presence_penalty: Is subtracted from the logit of each token in the output so far.
      frequency_penalty: Is subtracted once for each time that a token is in the output so far.
      min_tokens: No stop token is picked until the output has this many tokens, unless a
        processor allows no other.
      logit_bias: A dict from token id to what is added to its logit, before the penalties. -inf
        rules a token out. A list has a dict or None for each request.
    """

    temperature: Any = _parameter(1.0, _AT_LEAST_0)
    top_k: Any = _parameter(0, _COUNT._replace(expected=f"{_COUNT.expected} (0 keeps all tokens)"))
    top_p: Any = _parameter(1.0, _SHARE)
    min_p: Any = _parameter(0.0, _SHARE)
    repetition_penalty: Any = _parameter(1.0, _ABOVE_0, "penalties")
    presence_penalty: Any = _parameter(0.0, _FINITE, "penalties")
    frequency_penalty: Any = _parameter(0.0, _FINITE, "penalties")
    min_tokens: Any = _parameter(0, _COUNT, "min_tokens")
    logit_bias: Any = None

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[str, ...]]:
        fields = _set_fields(self)
        return [(jax.tree_util.GetAttrKey(n), value) for n, value in fields.items()], tuple(fields)

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], values: Any) -> Self:
        return cls(**dict(zip(names, values, strict=True)))


def _set_fields(sampling: Sampling) -> dict[str, Any]:
    values = vars(sampling).items()
    return {name: v for name, v in values if not isinstance(v, _UnsetFloat | _UnsetInt | None)}


serialization.register_serialization_state(
    Sampling, _set_fields, lambda sampling, fields: sampling.replace(**fields)
)

GREEDY = Sampling(temperature=0.0)
NUMBERS = {field.name: field for field in dataclasses.fields(Sampling) if field.metadata}


def per_request(sampling: Sampling, requests: int) -> Sampling:
    """The same `NUMBERS`, each as a checked `[R]` array: NumPy's, unless it is traced."""
    _check_type(sampling)
    ranges = ((name, field.metadata["range"]) for name, field in NUMBERS.items())
    return Sampling(*(as_column(n, getattr(sampling, n), range, requests) for n, range in ranges))


def stages_of(sampling: Sampling, counts_neutral: bool = False) -> set[str]:
    """The stages that its fields ask for. With `counts_neutral`, a field asks by being set."""
    _check_type(sampling)
    return {
        stage
        for name, value in _set_fields(sampling).items()
        if name in NUMBERS
        and (stage := NUMBERS[name].metadata["stage"])
        and (counts_neutral or may_differ(value, NUMBERS[name].default))
    }


def may_differ(values: Any, neutral: Any) -> bool:
    if isinstance(values, int | float):
        return values != neutral
    return is_traced(values) or bool((np.asarray(values) != neutral).any())


def as_column(name: str, value: Any, range: Range, requests: int) -> Any:
    """One number, or one for each request, as a checked `[R]` array."""
    dtype, lowest, highest, expected = range
    plain = (int, _UnsetInt) if dtype is np.int32 else (int, float, _UnsetFloat)
    if type(value) in plain and lowest <= value <= highest:  # It is ten times as quick.
        return np.full(requests, value, dtype)
    xp: Any = jnp if is_traced(value) else np
    array = xp.asarray(value)
    if array.shape not in ((), (requests,)):
        raise ValueError(f"{name} must have shape [] or [{requests}], got {list(array.shape)}")
    kinds = (jnp.integer,) if dtype is np.int32 else (jnp.integer, jnp.floating)
    if not any(jnp.issubdtype(array.dtype, kind) for kind in kinds):
        kind = "an integer" if dtype is np.int32 else "a number"
        raise TypeError(f"{name} must be {kind}, got {value!r}")
    if xp is np and not np.all((np.float64(array) >= lowest) & (np.float64(array) <= highest)):
        raise ValueError(f"{name} must be {expected}, got {value}")
    return xp.broadcast_to(array.astype(dtype), (requests,))


def _check_type(sampling: Sampling) -> None:
    if not isinstance(sampling, Sampling):
        raise TypeError(f"sampling must be a jaxkv.Sampling, got {type(sampling).__name__}")
