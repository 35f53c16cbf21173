"""The state of a call of `generate`: which job runs in which row, and what each has produced.

A job is one sample of one request. Jobs are numbered in the order in which they start, so a lower
number is an older job, and all that wait lie from one cursor on.
"""

import enum
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct

from jaxkv.cache.inspection import seq_lengths, stats
from jaxkv.cache.state import Cache
from jaxkv.generation.order import batch_order, prefix_order
from jaxkv.generation.requests import Requests
from jaxkv.loops import iota
from jaxkv.masked import NONE, gather_clipped

UNFINISHED = 0


class Finish(enum.IntEnum):
    """Why a sample ended: on a stop token, at a token limit or `max_seq_len`, or at once.

    A request is `REJECTED` if it is empty, longer than `max_seq_len` or its row of `prompts`, or
    too large for the pool, if the cache has no empty slot, or if it has a traced temperature
    above 0 and no key. So is a sample that cannot go on, because the model did not return the
    cache that it was given.
    """

    STOP = 1
    LENGTH = 2
    REJECTED = 3


class Generation(NamedTuple):
    """What `generate` returns, in the order of the prompts.

    Attributes:
      tokens: `int32[R, n, max_new_tokens]`, a stop token included, then -1.
      logprobs: `float32[R, n, max_new_tokens]`: the model's own, before temperature, then 0.
      lengths: `int32[R, n]`.
      finish: `int32[R, n]`: each sample's `Finish`.
      cached: `int32[R]`: prompt tokens that were reused when the request first started.
      computed_tokens: `int32[]`: all real tokens that went through the model.
    """

    tokens: jax.Array
    logprobs: jax.Array
    lengths: jax.Array
    finish: jax.Array
    cached: jax.Array
    computed_tokens: jax.Array


class Run(struct.PyTreeNode):
    out: Generation  # So far. `finish` may be UNFINISHED, and `cached` NONE.
    queue: jax.Array  # int32[R] The requests, in the order in which they start.
    limits: jax.Array  # int32[R] The most new tokens, with max_seq_len taken into account.
    cursor: jax.Array  # int32[] No job below it waits.
    slots: jax.Array  # int32[B] Each row's slot, or NONE if the cache had too few empty ones.
    jobs: jax.Array  # int32[B] The job whose sequence is in the slot, or NONE.
    leaving: jax.Array  # bool[B] The sequence is yet to be released, but runs no more.
    crowded: jax.Array  # bool[] A job was preempted since the last step, so none may start.
    unforkable: jax.Array  # int32[] A job that failed to start from a sibling's sequence.
    steps: jax.Array  # int32[] Calls of the model.

    @classmethod
    def begin(cls, cache: Cache, requests: Requests) -> Self:
        config, lengths, (count, width) = cache.config, requests.lengths, requests.prompts.shape
        (slots,) = jnp.nonzero(seq_lengths(cache) == NONE, size=requests.rows, fill_value=NONE)
        most = jnp.minimum(requests.max_new_tokens, config.max_seq_len - lengths)
        limits = jnp.maximum(jnp.minimum(requests.limits, most), 0)
        # The last token is sampled but never fed.
        fits = config.peak_blocks(lengths + limits - 1) <= idle_blocks(cache)
        is_valid = (lengths > 0) & (lengths <= min(width, config.max_seq_len))
        finish = jnp.where(fits & (slots[0] != NONE), UNFINISHED, int(Finish.REJECTED))
        finish = jnp.where(limits > 0, finish, int(Finish.LENGTH))
        finish = jnp.where(is_valid, finish, int(Finish.REJECTED)).astype(jnp.int32)

        if requests.order == "prefix":
            queue = prefix_order(requests.prompts, lengths, requests.salt, config.block_size)
        else:
            queue = jnp.asarray(batch_order(count, requests.order))
        shape = (count, requests.n, requests.max_new_tokens)
        out = Generation(
            tokens=jnp.full(shape, NONE, jnp.int32),
            logprobs=jnp.zeros(shape, jnp.float32),
            lengths=jnp.zeros(shape[:2], jnp.int32),
            finish=jnp.broadcast_to(finish[:, None], shape[:2]),
            cached=jnp.full(count, NONE, jnp.int32),
            computed_tokens=jnp.int32(0),
        )
        return cls(
            out=out,
            queue=queue,
            limits=limits,
            cursor=jnp.int32(0),
            slots=slots.astype(jnp.int32),
            jobs=jnp.full(requests.rows, NONE, jnp.int32),
            leaving=jnp.zeros(requests.rows, bool),
            crowded=jnp.bool_(False),
            unforkable=jnp.int32(NONE),
            steps=jnp.int32(0),
        )

    @property
    def running(self) -> jax.Array:
        return (self.jobs != NONE) & ~self.leaving

    @property
    def has_waiting(self) -> jax.Array:
        return self.cursor < self.out.finish.size

    @property
    def done(self) -> jax.Array:
        """Whether every job has finished and every slot is empty again."""
        return ~self.has_waiting & (self.jobs == NONE).all()

    def result(self) -> Generation:
        return self.out._replace(cached=jnp.maximum(self.out.cached, 0))

    def locate(self, jobs: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The request and the sample of jobs: their index into `out`."""
        place, sample = jnp.divmod(jobs, self.out.finish.shape[1])
        return gather_clipped(self.queue, place), sample

    def num_tokens(self, requests: Requests, jobs: jax.Array) -> jax.Array:
        """How many tokens jobs have: their prompts, and what they have generated."""
        request, sample = self.locate(jobs)
        return gather_clipped(requests.lengths, request) + gather_clipped(
            self.out.lengths, (request, sample)
        )

    def tokens_at(self, requests: Requests, jobs: jax.Array, positions: jax.Array) -> jax.Array:
        """The jobs' tokens at `positions`, from their prompts or from what they have generated.

        So prefill, decoding and resuming after preemption are all one thing: feeding a sequence
        the tokens that it has but has not computed.
        """
        request, sample = self.locate(jobs)
        generated = positions - gather_clipped(requests.lengths, request)
        return jnp.where(
            generated < 0,
            gather_clipped(requests.prompts, (request, positions)),
            gather_clipped(self.out.tokens, (request, sample, generated)),
        )

    def num_computed_tokens(self, cache: Cache) -> jax.Array:
        """`int32[B]`: the tokens in each row's sequence."""
        return jnp.where(self.jobs != NONE, gather_clipped(seq_lengths(cache), self.slots), 0)

    def row_mask(self, row: jax.Array) -> jax.Array:
        return iota(len(self.jobs)) == row


def idle_blocks(cache: Cache) -> jax.Array:
    return cache.config.num_blocks - stats(cache).used_blocks
