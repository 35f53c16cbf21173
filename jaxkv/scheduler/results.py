"""What generating and scoring give back."""

import enum
from typing import Any, NamedTuple

import jax
from flax import struct


class Finish(enum.IntEnum):
    """Why a sample ended: on a stop token, at a token limit or `max_seq_len`, or otherwise.

    A sample in a queue is `RUNNING` until it ends, whether or not its turn has come.

    A request is `REJECTED` if:

    - it is empty, or longer than `max_seq_len` or its row of `prompts`;
    - the cache has no empty slot;
    - it would not fit in the pool even alone. It needs `config.peak_blocks(length + new - 1)`
      blocks that sequences outside the call do not hold, even if it shares a prefix with them;
    - it has a traced temperature above 0 and no key;
    - its vectors have repeated positions or lie outside its prompt, or no step can hold its
      bidirectional run;
    - the model does not return the cache that it was given, so that no step makes progress.

    A sample ends in `ERROR`, with no further token, if its logits are NaN or allow no token.
    """

    RUNNING = 0
    STOP = 1
    LENGTH = 2
    REJECTED = 3
    ERROR = 4


class Generation(NamedTuple):
    """What `generate` returns, in the order of the prompts.

    `top_tokens`, `top_logprobs`, `processor_state`, `drafter` and `extras` may be None.

    Attributes:
      tokens: `int32[R, n, max_new_tokens]`, a stop token included, then -1.
      logprobs: `float32[R, n, max_new_tokens]`, then 0. By default the model's own.
      lengths: `int32[R, n]`.
      finish: `int32[R, n]`: each sample's `Finish`.
      cached: `int32[R]`: prompt tokens that were reused when the request first started.
      computed_tokens: `int32[]`: all real tokens that went through the model, guesses included.
      top_tokens: `int32[R, n, max_new_tokens, k]`: the likeliest tokens at each place, then -1.
      top_logprobs: `float32[R, n, max_new_tokens, k]`: their logprobs, then 0.
      processor_state: Each sample's last state, with leading axes `[R, n]`.
      steps: `int32[]`: the calls of the model.
      drafted_tokens: `int32[]`: the guesses that the model checked.
      accepted_tokens: `int32[]`: those that were kept.
      drafter: With all that it has now seen. Pass it as the next call's `speculate`.
      extras: The model's, as `[R, n, max_new_tokens, ...]`: for each new token those of the
        position that predicted it, then zeros.
    """

    tokens: jax.Array
    logprobs: jax.Array
    lengths: jax.Array
    finish: jax.Array
    cached: jax.Array
    computed_tokens: jax.Array
    top_tokens: jax.Array | None = None
    top_logprobs: jax.Array | None = None
    processor_state: Any = None
    steps: Any = None
    drafted_tokens: Any = None
    accepted_tokens: Any = None
    drafter: Any = None
    extras: Any = None


class Samples(struct.PyTreeNode):
    """What `scheduler.read` returns. Each field starts with the shape of the ids.

    Attributes:
      tokens: `int32[R, width]`: the new tokens so far, a stop token included, then -1.
      logprobs: `float32[R, width]`, then 0.
      lengths: `int32[R]`: how many tokens each sample has, even if `width` cuts them short.
      finish: `int32[R]`: each sample's `Finish`.
      cached: `int32[R]`: prompt tokens that were reused when the sample first started.
      computed: `int32[R]`: the sample's tokens that went through the model, repeats included.
      drafted: `int32[R]`: those of them that were guesses.
      accepted: `int32[R]`: the guesses that were kept.
      top_tokens: `int32[R, width, k]`, or None if no request has asked for `top_logprobs`.
      top_logprobs: `float32[R, width, k]`, or None.
      processor_state: Each sample's state, or None.
      extras: The model's for each token, as `[R, width, ...]`, or None.
    """

    tokens: jax.Array
    logprobs: jax.Array
    lengths: jax.Array
    finish: jax.Array
    cached: jax.Array
    computed: jax.Array
    drafted: jax.Array
    accepted: jax.Array
    top_tokens: jax.Array | None = None
    top_logprobs: jax.Array | None = None
    processor_state: Any = None
    extras: Any = None


def as_generation(samples: Samples, steps: Any, drafter: Any) -> Generation:
    """The `Generation` for the `[R, n]` samples of one call."""
    counts = samples.computed, samples.drafted, samples.accepted
    computed, drafted, accepted = (each.sum(dtype=each.dtype) for each in counts)
    per_sample = samples.tokens, samples.logprobs, samples.lengths, samples.finish
    asked_for = samples.top_tokens, samples.top_logprobs, samples.processor_state
    rest = steps, drafted, accepted, drafter, samples.extras
    return Generation(*per_sample, samples.cached[:, 0], computed, *asked_for, *rest)


class Scores(NamedTuple):
    """What `score` returns, in the order of the texts.

    Attributes:
      logprobs: `float32[R, T]`: of each token from `starts` on, given those before it, and 0
        elsewhere. NaN for the tokens from `starts` on that could not be scored.
      is_greedy: `bool[R]`: whether greedy decoding would have given every scored token.
      finish: `int32[R]`: `Finish.LENGTH` if the whole text was scored, `ERROR` if logits were NaN,
        or `REJECTED`.
      extras: The model's, as `[R, T, ...]`: for each scored token those of the position that
        predicted it, and zeros elsewhere. None if it gives none.
    """

    logprobs: jax.Array
    is_greedy: jax.Array
    finish: jax.Array
    extras: Any = None
