"""From a call's prompts and options to requests in one of a few shapes."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxkv import CacheConfig, Sampling, make_salt
from jaxkv.checks import whole_number
from jaxkv.generation.requests import Requests, checked_requests
from jaxkv.generation.sampling import per_request
from jaxkv.llm.results import PromptError
from jaxkv.llm.sizing import bucket, padded_width
from jaxkv.llm.template import Messages
from jaxkv.llm.tokenizer import Tokenizer
from jaxkv.masked import NONE
from jaxkv.models import CheckpointError

Prompt = str | Messages
Salt = str | bytes | int | np.ndarray | None

_USUAL_STOPS = 16


class Batch(NamedTuple):
    requests: Requests  # Padded with empty prompts, which the scheduler rejects at no cost.
    lengths: list[int]  # Of the real prompts.
    continues: list[bool]  # Whether the output goes on from the prompt's text, or starts a reply.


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


def padded_requests(
    config: CacheConfig,
    platform: str,
    prompts: list[list[int]],
    max_new_tokens: int,
    n: int,
    sampling: Sampling,
    key: jax.Array,
    stop_tokens: Collection[int],
    salt: Salt,
) -> Requests:
    """Requests whose shapes depend on `n` and on roughly how many prompts there are."""
    n, rows = whole_number("n", n), bucket(len(prompts))
    limit = min(whole_number("max_new_tokens", max_new_tokens), config.max_seq_len)
    tokens = np.zeros((rows, padded_width(config, max(map(len, prompts)), rows)), np.int32)
    for row, ids in zip(tokens, prompts, strict=False):
        row[: len(ids)] = ids

    def padded(values: Any) -> np.ndarray:
        return np.pad(values, (0, rows - len(prompts)))

    stops = [whole_number("a stop token", token, least=0) for token in stop_tokens]
    return checked_requests(
        config,
        platform,
        tokens,
        padded([len(ids) for ids in prompts]),
        max_new_tokens=padded_width(config, limit, rows * n),
        n=n,
        sampling=jax.tree.map(padded, per_request(sampling, len(prompts))),
        key=key,
        stop_tokens=stops + [NONE] * (max(bucket(len(stops)), _USUAL_STOPS) - len(stops)),
        salt=salt if isinstance(salt, np.ndarray | None) else make_salt(salt),
        token_limits=np.full(rows, limit),
    )
