"""From a call's prompts and options to requests for the scheduler."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxkv import make_salt
from jaxkv.cache.arguments import checked_salt
from jaxkv.checks import whole_number
from jaxkv.llm.results import PromptError
from jaxkv.llm.template import Messages
from jaxkv.llm.tokenizer import Tokenizer
from jaxkv.models import CheckpointError

Prompt = str | Messages
Salt = str | bytes | int | np.ndarray | None


def encode(
    tokenizer: Tokenizer,
    prompts: Sequence[Prompt],
    template_args: Mapping[str, Any] | None,
    vocab_size: int,
    max_seq_len: int,
) -> list[list[int]]:
    """The ids of every prompt, or an error for the first that cannot be run."""
    encoded = []
    for index, prompt in enumerate(prompts):
        try:
            text = prompt if isinstance(prompt, str) else tokenizer.render(prompt, template_args)
            ids = tokenizer.encode(text)
        except CheckpointError:
            raise
        except (TypeError, ValueError) as error:
            raise PromptError(index, str(error)) from error
        if not ids:
            raise PromptError(index, "it is empty, and this model has no BOS token to start from")
        if max(ids) >= vocab_size:
            cause = f"the model knows token ids below {vocab_size}, its tokenizer gave {max(ids)}"
            raise PromptError(index, cause)
        if len(ids) >= max_seq_len:
            cause = f"it must be shorter than max_seq_len={max_seq_len}, got {len(ids)} tokens"
            raise PromptError(index, cause)
        encoded.append(ids)
    return encoded


def limits_of(max_new_tokens: Any, count: int, max_seq_len: int) -> np.ndarray:
    values = _each("max_new_tokens", max_new_tokens, count) or [max_new_tokens]
    limits = [min(whole_number("max_new_tokens", value), max_seq_len) for value in values]
    return np.broadcast_to(np.array(limits, np.int32), count)


def key_of(seed: Any, count: int, secret_key: Callable[[], jax.Array]) -> jax.Array:
    """One key for the call, or one for each prompt."""

    def bits(seed: int | None) -> Any:
        """Those of `jax.random.key(seed)`, which without x64 drops a large seed's upper half."""
        if seed is None:
            return jax.random.key_data(secret_key())
        if whole_number("seed", seed, least=0) >= 2**64:
            raise ValueError(f"seed must be below 2**64, got {seed}")
        return divmod(int(seed), 2**32)

    seeds = _each("seed", seed, count)
    data: Any = np.array(bits(seed) if seeds is None else list(map(bits, seeds)), np.uint32)
    return jax.random.wrap_key_data(data, impl="threefry2x32")


def salts_of(salt: Any, count: int) -> np.ndarray:
    """`uint32[count, 4]`."""

    def one(salt: Salt, rows: int = 1) -> Any:
        return checked_salt(salt if isinstance(salt, np.ndarray | None) else make_salt(salt), rows)

    salts = None if isinstance(salt, np.ndarray) else _each("salt", salt, count)
    return one(salt, count) if salts is None else np.concatenate(list(map(one, salts)))


def stops_of(stop_tokens: int | Collection[int]) -> list[int]:
    tokens = stop_tokens if isinstance(stop_tokens, Collection) else [stop_tokens]
    return [whole_number("a stop token", token, least=0) for token in tokens]


def _each(name: str, value: Any, count: int) -> list[Any] | None:
    """The values of an option that was given for each prompt, or None if it was given once."""
    if not (isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) == 1):
        return None
    if len(value) != count:
        raise ValueError(
            f"{name} must be one value, or one for each of the {count} prompts, got {len(value)}"
        )
    return value.tolist() if hasattr(value, "tolist") else list(value)
