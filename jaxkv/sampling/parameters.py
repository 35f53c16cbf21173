"""`Sampling`: the user's settings for picking tokens, and their checks."""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization


class _UnsetFloat(float):
    """A default that is no leaf of the pytree, so that `jit` can still tell it from a choice."""


class _UnsetInt(int):
    """An integer default that is no leaf of the pytree, for the same reason as `_UnsetFloat`."""


_ONE, _ZERO, _NO_TOKENS = _UnsetFloat(1), _UnsetFloat(0), _UnsetInt(0)


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True)
class Sampling:
    """How to pick each token. A pytree, so a change of value compiles nothing.

    Each field is one number for all requests, or `[R]`, one for each. The last four apply first,
    to greedy requests too, and are compiled only if they are set. The first four then apply in
    their order, and tokens that tie at a cut are all kept.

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
    """

    temperature: Any = 1.0
    top_k: Any = 0
    top_p: Any = 1.0
    min_p: Any = 0.0
    repetition_penalty: Any = _ONE
    presence_penalty: Any = _ZERO
    frequency_penalty: Any = _ZERO
    min_tokens: Any = _NO_TOKENS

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
    return {name: v for name, v in values if not isinstance(v, _UnsetFloat | _UnsetInt)}


serialization.register_serialization_state(
    Sampling, _set_fields, lambda sampling, fields: sampling.replace(**fields)
)

GREEDY = Sampling(temperature=0.0)


def using_set_fields(sampling: Sampling) -> Sampling:
    """Greedy settings that turn on each penalty, and `min_tokens`, that is set in `sampling`.

    Once it is traced, a field that is set needs a column in the queue even if it is neutral. So a
    queue that is made for these settings suits `sampling` under `jit` too.
    """
    optional = _set_fields(_checked_type(sampling)).keys() - _set_fields(GREEDY).keys()
    return GREEDY.replace(**dict.fromkeys(optional, 2))  # 2 is neutral for none of them.


class _Range(NamedTuple):
    dtype: Any
    lowest: float
    highest: float
    expected: str


_LARGEST = float(np.finfo(np.float32).max)
_SHARE = _Range(np.float32, 0, 1, "between 0 and 1")
_FINITE = _Range(np.float32, -_LARGEST, _LARGEST, "finite")
_RANGES = {
    "temperature": _Range(np.float32, 0, _LARGEST, "finite and at least 0"),
    "top_k": _Range(np.int32, 0, 2**31 - 1, "finite and at least 0 (0 keeps all tokens)"),
    "top_p": _SHARE,
    "min_p": _SHARE,
    "repetition_penalty": _Range(np.float32, 1 / _LARGEST, _LARGEST, "finite and above 0"),
    "presence_penalty": _FINITE,
    "frequency_penalty": _FINITE,
    "min_tokens": _Range(np.int32, 0, 2**31 - 1, "finite and at least 0"),
}


def per_request(sampling: Sampling, requests: int) -> Sampling:
    """The same settings, with every field a checked `[R]` array: NumPy's, unless it is traced."""
    fields = vars(_checked_type(sampling))
    return Sampling(**{name: _checked(name, fields[name], requests) for name in _RANGES})


def _checked_type(sampling: Sampling) -> Sampling:
    if not isinstance(sampling, Sampling):
        raise TypeError(f"sampling must be a jaxkv.Sampling, got {type(sampling).__name__}")
    return sampling


def _checked(name: str, value: Any, requests: int) -> Any:
    dtype, lowest, highest, expected = _RANGES[name]
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))
    xp: Any = jnp if is_traced else np
    array = xp.asarray(value)
    if array.shape not in ((), (requests,)):
        raise ValueError(f"{name} must have shape [] or [{requests}], got {list(array.shape)}")
    kinds = (jnp.integer,) if dtype is np.int32 else (jnp.integer, jnp.floating)
    if not any(jnp.issubdtype(array.dtype, kind) for kind in kinds):
        kind = "an integer" if dtype is np.int32 else "a number"
        raise TypeError(f"{name} must be {kind}, got {value!r}")
    if not is_traced and not np.all((np.float64(array) >= lowest) & (np.float64(array) <= highest)):
        raise ValueError(f"{name} must be {expected}, got {value}")
    return xp.broadcast_to(array.astype(dtype), (requests,))
