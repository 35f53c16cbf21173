"""A queue's state. `Schedule` is what decides each step, and `Queue` adds what the sampler needs.

They are apart so that a new option of the sampler compiles nothing but the sampler.
"""

import enum
import functools
from typing import Self

import jax
import jax.numpy as jnp
from flax import struct

from jaxkv._xla.masked import NONE, gather_clipped
from jaxkv.cache.batching import Shape
from jaxkv.config import CacheConfig
from jaxkv.generation.queue.table import NEVER, WAITING, Table
from jaxkv.sampling.picking import Logprobs
from jaxkv.sampling.processors import Rules
from jaxkv.sampling.settings import Settings


class Action(enum.IntEnum):
    """What is to be done next."""

    DECIDE = 0
    ADMIT = 1  # Start the entry at the cursor through the prefix cache.
    BRANCH = 2  # Start it from a sibling's sequence.
    STEP = 3
    IDLE = 4


class Rows(struct.PyTreeNode):
    """The sequences that the queue holds in the cache. Each field is `int32[B]` but the last."""

    slot: jax.Array  # NONE if the row is vacant.
    entry: jax.Array  # NONE if nothing runs here. With a slot, such a row is yet to be released.
    request: jax.Array  # The id of its first sibling, or NONE if no sibling may start from it.
    computed: jax.Array  # The tokens in its sequence.
    wakes_at: jax.Array  # The length at which it has a prefix that an entry waits for, or NEVER.
    count: jax.Array  # Its tokens in the next step.
    fingerprint: jax.Array  # uint32[B] Of its sequence, when the cache was last given back.

    @classmethod
    def vacant(cls, rows: int) -> Self:
        full = functools.partial(jnp.full, rows, dtype=jnp.int32)
        return cls(
            slot=full(NONE),
            entry=full(NONE),
            request=full(NONE),
            computed=full(0),
            wakes_at=full(NEVER),
            count=full(0),
            fingerprint=jnp.zeros(rows, jnp.uint32),
        )

    def __len__(self) -> int:
        return len(self.slot)

    @property
    def running(self) -> jax.Array:
        return self.entry != NONE

    @property
    def has_ended(self) -> jax.Array:
        return (self.slot != NONE) & ~self.running

    def updated(self, mask: jax.Array, **fields: jax.Array | int) -> Self:
        return self.replace(**{n: jnp.where(mask, v, getattr(self, n)) for n, v in fields.items()})


class Schedule(struct.PyTreeNode):
    """The requests and their tokens, which of them run, and what is to be done next.

    When it scores, an entry's prompt is the whole text, whose last `limit` tokens count as its
    output. They are then known in advance, and `generated` counts those that have been scored.
    """

    table: Table
    rows: Rows
    prompts: jax.Array  # int32[tokens] All prompts, back to back.
    outputs: jax.Array  # int32[tokens] The new tokens of all samples.
    # All the rest is `int32[]`, but for `has_preempted`.
    size: jax.Array  # The entries that have been used, removed ones included.
    prompts_end: jax.Array
    outputs_end: jax.Array
    next_id: jax.Array
    cursor: jax.Array  # The next entry to consider. Any below it that waits was passed over.
    first_passed: jax.Array  # The first entry that was passed over, or NEVER.
    reserved: jax.Array  # The vacant rows that are kept for those entries.
    has_preempted: jax.Array  # bool[] If one was preempted since the last step, none may start.
    unforkable: jax.Array  # The id of an entry that failed to start from a sibling.
    room: jax.Array  # What others left of the pool when the queue last held none of it.
    action: jax.Array
    shape: jax.Array  # Which of `shapes` the next step has.
    steps: jax.Array  # The model's calls, since the caller last reset this.
    config: CacheConfig = struct.field(pytree_node=False)
    token_budget: int = struct.field(pytree_node=False)
    scores: bool = struct.field(pytree_node=False)

    @classmethod
    def empty(
        cls, config: CacheConfig, capacity: int, tokens: int, rows: int, budget: int, scores: bool
    ) -> Self:
        ends = "size", "prompts_end", "outputs_end", "next_id"
        zeros = *ends, "cursor", "reserved", "action", "shape", "steps"
        return cls(
            table=Table.empty(capacity),
            rows=Rows.vacant(rows),
            prompts=jnp.zeros(tokens, jnp.int32),
            outputs=jnp.full(tokens, NONE, jnp.int32),
            **{name: jnp.zeros((), jnp.int32) for name in zeros},
            first_passed=jnp.int32(NEVER),
            has_preempted=jnp.bool_(False),
            unforkable=jnp.int32(NONE),
            room=jnp.int32(config.num_blocks),
            config=config,
            token_budget=budget,
            scores=scores,
        )

    @property
    def shapes(self) -> tuple[Shape, ...]:
        """How the model may see a step.

        A scoring step has one logit for each row, or `token_budget` in all: shared out among the
        rows, or for one row alone.
        """
        rows, budget = len(self.rows), self.token_budget
        if not self.scores:
            return Shape(rows, packed=True), Shape(rows, packed=False)
        shapes = Shape(rows, True), Shape(rows, True, budget // rows), Shape(1, True, budget)
        return tuple(dict.fromkeys(shapes))

    def context_length(self, entries: jax.Array) -> jax.Array:
        """The tokens before the first one that is generated or scored."""
        length = gather_clipped(self.table.prompt_length, entries)
        return length - gather_clipped(self.table.limit, entries) if self.scores else length

    def num_tokens(self, entries: jax.Array) -> jax.Array:
        return self.context_length(entries) + gather_clipped(self.table.generated, entries)

    def final_length(self, entries: jax.Array) -> jax.Array:
        """The most tokens that a sequence will have computed. The last token is never fed."""
        return self.context_length(entries) + gather_clipped(self.table.limit, entries) - 1

    def request_of(self, entries: jax.Array) -> jax.Array:
        return gather_clipped(self.table.id, entries) - gather_clipped(self.table.sample, entries)

    def is_new(self, entries: jax.Array) -> jax.Array:
        """Whether entries wait, and have no output yet."""
        waits = (entries < self.size) & (gather_clipped(self.table.status, entries) == WAITING)
        return waits & (gather_clipped(self.table.generated, entries) == 0)

    def tokens_at(self, entries: jax.Array, positions: jax.Array) -> jax.Array:
        """The entries' tokens at `positions`, from their prompts or from their outputs.

        So prefill, decoding and resuming after preemption are all one thing: feeding a sequence
        the tokens that it has but has not computed.
        """
        table = self.table
        place = positions - gather_clipped(table.prompt_length, entries)
        return jnp.where(
            place < 0,
            gather_clipped(self.prompts, gather_clipped(table.prompt_start, entries) + positions),
            gather_clipped(self.outputs, gather_clipped(table.output_start, entries) + place),
        )

    def stopped(self, mask: jax.Array, status: jax.Array | int) -> Self:
        """Gives the entries in the rows under the mask a status, and takes them out of the rows."""
        table = self.table.updated(self.rows.entry, mask, status=status)
        return self.replace(table=table, rows=self.rows.updated(mask, entry=NONE))

    def abandoned(self, mask: jax.Array, status: jax.Array | int) -> Self:
        """`stopped`, for sequences that no sibling may start from."""
        stopped = self.stopped(mask, status)
        return stopped.replace(rows=stopped.rows.updated(mask, request=NONE))

    def rewound(self, condition: jax.Array | bool, entry: jax.Array | int = NEVER) -> Self:
        """Moves the cursor back to the entries that were passed over, or to `entry` if earlier."""
        back = jnp.minimum(jnp.minimum(self.first_passed, entry), self.cursor)
        return self.replace(
            cursor=jnp.where(condition, back, self.cursor),
            first_passed=jnp.where(condition, NEVER, self.first_passed),
            reserved=jnp.where(condition, 0, self.reserved),
            rows=self.rows.updated(jnp.asarray(condition), wakes_at=NEVER),
        )

    def then(self, action: jax.Array | int) -> Self:
        """The schedule with this as its next action."""
        return self.replace(action=jnp.int32(action))


class Queue(struct.PyTreeNode, repr=False):
    """Requests on their way through a model: an immutable pytree, made by `scheduler.init`.

    No field is public. Look inside with `scheduler.read`.
    """

    schedule: Schedule
    logprobs: Logprobs  # Laid out as `schedule.outputs` is.
    settings: Settings | None  # By entry. None if it scores.
    rules: Rules | None
    is_greedy: jax.Array | None  # bool[E] None unless it scores.

    @classmethod
    def around(cls, schedule: Schedule) -> Self:
        """A queue with none of the sampler's options."""
        logprobs = Logprobs(jnp.zeros(len(schedule.outputs), jnp.float32), None, None)
        if schedule.scores:
            return cls(schedule, logprobs, None, None, jnp.ones(len(schedule.table), bool))
        settings = Settings(jnp.zeros((len(schedule.table), 0), jnp.int32))
        return cls(schedule, logprobs, settings, None, None)

    def __repr__(self) -> str:
        return f"Queue(capacity={getattr(self.schedule.table.id, 'shape', ('?',))[-1]})"

    @property
    def top_logprobs(self) -> int:
        return 0 if self.logprobs.top is None else self.logprobs.top.shape[1]

    def widened(self, settings: Settings | None, top_logprobs: int) -> Self:
        """The same queue, with every option that requests with these settings use."""
        if self.settings is None or settings is None:
            return self
        logprobs = self.logprobs
        if (more := top_logprobs - self.top_logprobs) > 0:

            def wider(column: jax.Array | None, padding: jax.Array) -> jax.Array:
                added = jnp.full((len(logprobs.chosen), more), padding)
                return added if column is None else jnp.concatenate([column, added], axis=1)

            tokens = wider(logprobs.top_tokens, jnp.int32(NONE))
            logprobs = Logprobs(logprobs.chosen, tokens, wider(logprobs.top, jnp.float32(0)))
        return self.replace(settings=self.settings.widened(settings), logprobs=logprobs)


def usual_token_budget(platform: str, rows: int) -> int:
    """About the fewest tokens at which a prefill step is bound by arithmetic, not by memory."""
    return max(128 if platform == "cpu" else 1024, 2 * rows)


def usual_token_capacity(config: CacheConfig, samples: int) -> int:
    """Room for so many samples of the greatest length, within reason."""
    return min(samples * config.max_seq_len, max(2**22, config.max_seq_len + 1))
