"""What the sampler may know of the samples that it picks for."""

from collections.abc import Callable
from typing import NamedTuple

import jax


class History(NamedTuple):
    """B samples so far. Their tokens are read on demand, so a long one costs only if it is used."""

    sample: jax.Array  # int32[B] Which of its request's samples each is.
    prompt_length: jax.Array  # int32[B]
    generated: jax.Array  # int32[B]
    tokens_at: Callable[[jax.Array, jax.Array], jax.Array]  # (row, position), the prompt first.
    longest: int  # No prompt and output together have more tokens.
