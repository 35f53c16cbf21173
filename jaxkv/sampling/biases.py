"""`Sampling.logit_bias`, from its dicts to the logits."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv._xla.loops import iota
from jaxkv._xla.masked import NONE, at
from jaxkv.cache.arguments import array_module
from jaxkv.checks import whole_number
from jaxkv.sampling.parameters import Range, as_column

_AMOUNTS = Range(np.float32, -np.inf, float(np.finfo(np.float32).max), "finite or -inf")


class Biases(NamedTuple):
    tokens: Any  # int32[B, biases] Ends in NONE.
    amounts: Any  # float32[B, biases]


def checked_biases(logit_bias: Any, count: int) -> Biases:
    """Those of so many requests, from one dict or from a list with a dict or None for each."""
    is_list = isinstance(logit_bias, list | tuple)
    if is_list and len(logit_bias) != count:
        raise ValueError(
            f"logit_bias must be one dict, or one for each of the {count} requests, got "
            f"{len(logit_bias)}"
        )
    rows = [_checked_row(each) for each in (logit_bias if is_list else [logit_bias])]
    width = max(len(row.tokens) for row in rows)

    def stack(parts: Any, padding: int) -> Any:
        xp = array_module(*parts)
        padded = [xp.pad(x, (0, width - len(x)), constant_values=padding) for x in parts]
        return xp.broadcast_to(xp.stack(padded), (count, width))

    if not width:
        return Biases(np.zeros((count, 0), np.int32), np.zeros((count, 0), np.float32))
    return Biases(*map(stack, zip(*rows, strict=True), (NONE, 0)))


def check_in_vocabulary(biases: Biases, vocab: int) -> None:
    if (highest := biases.tokens.max(initial=0)) >= vocab:
        raise ValueError(f"the tokens of logit_bias must be in 0 .. {vocab - 1}, got {highest}")


def add_biases(logits: jax.Array, biases: Biases) -> jax.Array:
    if not biases.tokens.shape[1]:
        return logits
    rows = jnp.broadcast_to(iota(len(logits))[:, None], biases.tokens.shape)
    return at(logits, (rows, biases.tokens), biases.tokens != NONE).add(biases.amounts)


def _checked_row(biases: Any) -> Biases:
    if not isinstance(biases, Mapping | None):
        raise TypeError(f"logit_bias must be a dict from token id to number, got {biases!r:.60}")
    if not biases:
        return Biases(np.zeros(0, np.int32), np.zeros(0, np.float32))
    tokens = [whole_number("a token of logit_bias", token, 0, 2**31 - 1) for token in biases]
    amounts = as_column("logit_bias", list(biases.values()), _AMOUNTS, len(tokens))
    return Biases(np.array(tokens, np.int32), amounts)
