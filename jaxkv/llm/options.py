"""The options of a call, checked and with a value for each of its prompts."""

from collections.abc import Collection, Sequence
from typing import Any, TypedDict

import jax
import numpy as np

from jaxkv import Embeddings, Sampling, make_salt
from jaxkv.cache.arguments import checked_salt
from jaxkv.checks import whole_number
from jaxkv.llm.prompts import TemplateArgs
from jaxkv.sampling.draws import Keys

Limits = int | Sequence[int]
Salt = str | bytes | int | np.ndarray | jax.Array | None
Stop = str | Sequence[str] | None
EachEmbeddings = Embeddings | Sequence[Embeddings | None] | None


class Options(TypedDict, total=False):
    """The keywords of `LLM.generate`, but for `n`, which decides the type of its result."""

    sampling: Sampling
    seed: int | Sequence[int | None] | None
    stop: Stop | Sequence[Stop]
    stop_tokens: int | Collection[int] | None
    salt: Salt | Sequence[Salt]
    template_args: TemplateArgs | Sequence[TemplateArgs]
    skip_special_tokens: bool
    logprobs: str
    top_logprobs: int
    processor: Any
    priority: int | Sequence[int]
    keep: bool | Sequence[bool]
    inputs: Any
    embeddings: EachEmbeddings
    schema: Any
    regex: str | Sequence[str | None] | None
    choices: Sequence[str] | Sequence[Sequence[str] | None] | None
    tool_choice: Any


def limits_of(max_new_tokens: Any, count: int, max_seq_len: int) -> np.ndarray:
    if isinstance(max_new_tokens, Sampling):
        raise TypeError("the second argument is max_new_tokens: write sampling=jaxkv.Sampling(...)")
    values = _each("max_new_tokens", max_new_tokens, count) or [max_new_tokens]
    limits = [min(whole_number("max_new_tokens", value), max_seq_len) for value in values]
    return np.array(limits * (count // len(limits)), np.int32)


def keys_of(seed: Any, count: int) -> tuple[Keys, list[int]]:
    """Each prompt's key, and the prompts with no seed, whose keys the engine is to draw."""

    def bits(seed: int | None) -> tuple[int, int]:
        """The data of `jax.random.key(seed)`, which without x64 would lose the upper 32 bits."""
        if seed is not None and whole_number("seed", seed, least=0) >= 2**64:
            raise ValueError(f"seed must be below 2**64, got {seed}")
        return divmod(int(seed or 0), 2**32)

    own = _each("seed", seed, count)
    seeds, stream = own or [seed] * count, np.arange(count, dtype=np.int32) * (own is None)
    unseeded = [request for request, seed in enumerate(seeds) if seed is None]
    return Keys(np.array(list(map(bits, seeds)), np.uint32), stream), unseeded


def salts_of(salt: Any, count: int) -> np.ndarray:
    """Each prompt's salt, as `uint32[count, 4]`. An array holds salts, and a list their names."""

    def one(salt: Salt, rows: int = 1) -> Any:
        if not isinstance(salt, np.ndarray | jax.Array):
            return checked_salt(None if salt is None else make_salt(salt), rows)
        if salt.dtype != np.uint32:  # Or four tenants' numbers would be one salt, which all share.
            raise TypeError(
                f"a salt in an array must be uint32, from make_salt, got {salt.dtype}. For a "
                "number for each prompt, pass a list"
            )
        return checked_salt(np.asarray(salt), rows)

    salts = None if isinstance(salt, np.ndarray | jax.Array) else _each("salt", salt, count)
    return one(salt, count) if salts is None else np.concatenate(list(map(one, salts)))


def stop_tokens_of(stop_tokens: int | Collection[int]) -> list[int]:
    tokens = stop_tokens if isinstance(stop_tokens, Collection) else [stop_tokens]
    if any(isinstance(token, str) for token in tokens):
        raise TypeError(
            f"a stop token must be an integer, got {stop_tokens!r:.60}. For text, write stop=..."
        )
    return [whole_number("a stop token", token, least=0) for token in tokens]


def stop_strings_of(stop: Any, count: int) -> list[tuple[str, ...]]:
    """A list of strings holds for all prompts. A list that holds lists has one for each."""

    def one(stop: Any) -> tuple[str, ...]:
        is_list = isinstance(stop, Collection) and not isinstance(stop, str)
        strings = () if stop is None else tuple(stop) if is_list else (stop,)
        if not all(isinstance(string, str) for string in strings):
            raise TypeError(
                f"stop must be a string or a list of strings, got {stop!r:.60}. For token ids, "
                "write stop_tokens=..."
            )
        if "" in strings:
            raise ValueError("a stop string must not be empty")
        return strings

    if _holds_lists(stop):
        return list(map(one, _each("stop", stop, count) or ()))
    return [one(stop)] * count


def choices_of(choices: Any, count: int) -> list[Any]:
    """A list of strings holds for all prompts. A list that holds lists has one for each."""
    return for_each("choices", choices, count) if _holds_lists(choices) else [choices] * count


def for_each(name: str, value: Any, count: int) -> list[Any]:
    """An option's value for each prompt, if it was given once or in a list."""
    return _each(name, value, count) or [value] * count


def _holds_lists(value: Any) -> bool:
    return isinstance(value, list | tuple) and any(
        isinstance(x, list | tuple | None) for x in value
    )


def _each(name: str, value: Any, count: int) -> list[Any] | None:
    """The values of an option that was given for each prompt, or None if it was given once."""
    if not (isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) == 1):
        return None
    if len(value) != count:
        raise ValueError(
            f"{name} must be one value, or one for each of the {count} prompts, got {len(value)}"
        )
    return value.tolist() if hasattr(value, "tolist") else list(value)
