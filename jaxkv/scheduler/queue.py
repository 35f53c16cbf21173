"""A queue's state: its entries and their tokens, which of them run, and what is to be done next."""

import enum
import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct

from jaxkv._xla.loops import iota
from jaxkv._xla.masked import NONE, gather_clipped, take_rows
from jaxkv._xla.tuning import tuning_for
from jaxkv.blocks.attachments import Attachments, Vectors, pick
from jaxkv.blocks.state import BlockState
from jaxkv.cache.attachments import PLAIN, Form
from jaxkv.config import CacheConfig
from jaxkv.sampling.picking import Logprobs
from jaxkv.sampling.processors import Processing, Rules
from jaxkv.sampling.settings import Settings, Stages, pad_columns
from jaxkv.scheduler.guesses import Guesses
from jaxkv.scheduler.requests import blank_requests
from jaxkv.scheduler.table import FREE, NEVER, WAITING, Table


class Sizes(NamedTuple):
    """What a queue's programs are compiled for."""

    config: CacheConfig
    capacity: int  # Entries.
    tokens: int  # Of all prompts, and again of all outputs.
    rows: int
    token_budget: int
    scores: bool = False  # Whether entries may score.
    guesses: int = 0  # The drafter's `max_tokens`, or 0 if there is none.
    has_host: bool = False  # Whether a host tier stands behind the cache.


class Action(enum.IntEnum):
    """What is to be done next."""

    DECIDE = 0
    ADMIT = 1  # Start the entry at the cursor through the prefix cache.
    BRANCH = 2  # Start it from a sibling's sequence.
    STEP = 3
    IDLE = 4


class Rows(struct.PyTreeNode):
    """The sequences that the queue holds in the cache. Each field is `int32[B]`, or says so."""

    slot: jax.Array  # NONE if the row is vacant.
    entry: jax.Array  # NONE if nothing runs here. With a slot, such a row is yet to be released.
    request: jax.Array  # The id of its first sibling, or NONE if no sibling may start from it.
    computed: jax.Array  # The tokens in its sequence.
    wakes_at: jax.Array  # The length at which it has a prefix that an entry waits for, or NEVER.
    count: jax.Array  # Its tokens in the next step.
    keep: jax.Array  # bool[B] As its request asked. It outlasts the entry.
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
            keep=jnp.zeros(rows, bool),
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

    def update(self, mask: jax.Array, **fields: jax.Array | int) -> Self:
        return self.replace(**{n: jnp.where(mask, v, getattr(self, n)) for n, v in fields.items()})


class Fetching(NamedTuple):
    """The ids of two entries that can start only with what a host tier has. Each may be NONE."""

    awaited: jax.Array  # int32[] It waits for the host to fetch that.
    fetched: jax.Array  # int32[] The host has done so.


class SamplerState(NamedTuple):
    """The part of a queue whose shapes follow the options of its requests."""

    settings: Settings
    logprobs: Logprobs
    rules: Rules | None
    drafter: Any
    extras: Any


class Queue(struct.PyTreeNode, repr=False):
    """Requests on their way through a model: an immutable pytree, made by `scheduler.init`.

    Only `drafter` is public. Look inside with `scheduler.read`.
    """

    table: Table
    rows: Rows
    by_id: jax.Array  # int32[E] The entries in the order of their ids.
    prompts: jax.Array  # int32[tokens] All prompts, back to back.
    outputs: jax.Array  # int32[tokens] The new tokens of all samples.
    logprobs: Logprobs  # Laid out as `outputs` is.
    extras: Any  # Likewise: a pytree of what the model gives beside its logits, or None.
    vectors: Vectors | None  # Their places are those in `prompts`.
    rules: Rules | None
    drafter: Any
    guesses: Guesses | None
    fetching: Fetching | None  # None without a host tier.
    host: BlockState | None  # The tier's bookkeeping, in the programs that look there.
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
    room: jax.Array  # The blocks that an entry would have if it ran alone. Others hold the rest.
    action: jax.Array
    kind: jax.Array  # The `StepKind` of the next step.
    steps: jax.Array  # The model's calls, since the caller last reset this.
    peak_blocks: jax.Array  # The most blocks in use at a decision, since it was last reset.
    sizes: Sizes = struct.field(pytree_node=False)

    @classmethod
    def empty(cls, sizes: Sizes, stages: Stages, form: Form = PLAIN, vectors: int = 1) -> Self:
        """One for requests of this form, which have no more than so many `vectors` in all."""
        blank = blank_requests(1, stages, form)
        blank = jax.tree.map(lambda x: jnp.repeat(x, sizes.capacity, 0), blank)
        ends = "size", "prompts_end", "outputs_end", "next_id"
        zeros = *ends, "cursor", "reserved", "action", "kind", "steps", "peak_blocks"
        return cls(
            table=Table.of(sizes.config, blank),
            rows=Rows.vacant(sizes.rows),
            by_id=iota(sizes.capacity),
            prompts=jnp.zeros(sizes.tokens, jnp.int32),
            outputs=jnp.full(sizes.tokens, NONE, jnp.int32),
            logprobs=Logprobs.empty(sizes.tokens, stages.top_logprobs),
            extras=None,
            vectors=form.blank_vectors(vectors),
            rules=None,
            drafter=None,
            guesses=Guesses.none(sizes.rows, sizes.guesses) if sizes.guesses else None,
            fetching=Fetching(jnp.int32(NONE), jnp.int32(NONE)) if sizes.has_host else None,
            host=None,
            **{name: jnp.zeros((), jnp.int32) for name in zeros},
            first_passed=jnp.int32(NEVER),
            has_preempted=jnp.bool_(False),
            unforkable=jnp.int32(NONE),
            room=jnp.int32(sizes.config.num_blocks),
            sizes=sizes,
        )

    def __repr__(self) -> str:
        return f"Queue(capacity={self.sizes.capacity})"

    @property
    def settings(self) -> Settings:
        assert self.table.request.settings is not None, "the queue has been split"
        return self.table.request.settings

    @property
    def form(self) -> Form:
        return Form.of(self.table.request.inputs, self.vectors)

    @property
    def has_runs(self) -> bool:
        return self.vectors is not None and self.vectors.has_runs

    def split(self) -> tuple[Self, SamplerState]:
        """The part that decides each step, and the rest. A new option changes only the rest."""
        table = self.table.with_request(settings=None)
        bare = self.replace(table=table, logprobs=None, rules=None, drafter=None, extras=None)
        rest = self.settings, self.logprobs, self.rules, self.drafter, self.extras
        return bare, SamplerState(*rest)

    def join(self, sampler: SamplerState) -> Self:
        fields = sampler._asdict()
        return self.replace(
            table=self.table.with_request(settings=fields.pop("settings")), **fields
        )

    def extend(self, stages: Stages, processing: Processing | None = None) -> Self:
        """The same queue, which also serves requests with these stages and such a processor."""
        stages, (chosen, tokens, top) = self.settings.stages | stages, self.logprobs
        k = stages.top_logprobs
        logprobs = Logprobs(chosen, pad_columns(tokens, k), pad_columns(top, k, padding=0))
        table = self.table.with_request(settings=self.settings.extend(stages, processing))
        return self.replace(table=table, logprobs=logprobs)

    @property
    def guesses_fed(self) -> jax.Array:
        """`int32[B]`: the guesses that follow each row's own tokens in the next step."""
        return jnp.zeros_like(self.rows.count) if self.guesses is None else self.guesses.fed

    def find(self, ids: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The entries that have these ids, and whether each is there."""
        table = self.table
        entries = gather_clipped(self.by_id, jnp.searchsorted(table.id[self.by_id], ids))
        return entries, (table.id[entries] == ids) & (table.status[entries] != FREE)

    def context_length(self, entries: jax.Array) -> jax.Array:
        return gather_clipped(self.table.context, entries)

    def num_tokens(self, entries: jax.Array) -> jax.Array:
        return self.context_length(entries) + gather_clipped(self.table.generated, entries)

    def final_length(self, entries: jax.Array) -> jax.Array:
        """The most tokens that a sequence will have computed. The last token is never fed."""
        return self.context_length(entries) + gather_clipped(self.table.request.limit, entries) - 1

    def request_of(self, entries: jax.Array) -> jax.Array:
        """The id of each entry's first sibling."""
        table = self.table
        return gather_clipped(table.id, entries) - gather_clipped(table.request.sibling, entries)

    def is_scored(self, entries: jax.Array) -> jax.Array:
        if not self.sizes.scores:
            return jnp.zeros(entries.shape, bool)
        return gather_clipped(self.table.request.scores, entries)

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
        place = positions - gather_clipped(table.request.length, entries)
        return jnp.where(
            place < 0,
            gather_clipped(self.prompts, gather_clipped(table.request.start, entries) + positions),
            gather_clipped(self.outputs, gather_clipped(table.output_start, entries) + place),
        )

    def likeness_at(self, places: jax.Array) -> jax.Array:
        """The prompts' tokens at these places, each with the hint of any vector added."""
        tokens = gather_clipped(self.prompts, places)
        return (
            tokens
            if self.vectors is None
            else tokens + pick(self.vectors.hint, self.vectors.find(places))
        )

    def can_fork(self, entries: jax.Array) -> jax.Array | bool:
        """False if a prompt ends in a vector. To fork before that would lose its digests."""
        if self.vectors is None:
            return True
        request = take_rows(self.table.request, entries)
        return self.vectors.find(request.start + request.length - 1) == NONE

    def attachments(self, entries: jax.Array) -> Attachments:
        request = self.table.request
        spans = () if self.vectors is None else (request.start, request.length)
        return Attachments(
            take_rows(request.inputs, entries), self.vectors, *take_rows(spans, entries)
        )

    def stop(self, mask: jax.Array, status: jax.Array | int) -> Self:
        """Gives the entries in the rows under the mask a status, and takes them out of the rows."""
        table = self.table.update(self.rows.entry, mask, status=status)
        return self.replace(table=table, rows=self.rows.update(mask, entry=NONE))

    def abandon(self, mask: jax.Array, status: jax.Array | int) -> Self:
        """`stop`, for sequences that no sibling may start from."""
        stopped = self.stop(mask, status)
        return stopped.replace(rows=stopped.rows.update(mask, request=NONE))

    def rewind(self, condition: jax.Array | bool, entry: jax.Array | int = NEVER) -> Self:
        """Moves the cursor back to the entries that were passed over, or to `entry` if earlier."""
        back = jnp.minimum(jnp.minimum(self.first_passed, entry), self.cursor)
        return self.replace(
            cursor=jnp.where(condition, back, self.cursor),
            first_passed=jnp.where(condition, NEVER, self.first_passed),
            reserved=jnp.where(condition, 0, self.reserved),
            rows=self.rows.update(jnp.asarray(condition), wakes_at=NEVER),
        )

    def then(self, action: jax.Array | int) -> Self:
        """The queue with this as its next action."""
        return self.replace(action=jnp.int32(action))


def usual_token_budget(platform: str, rows: int, run: int = 0) -> int:
    """One that also holds a bidirectional `run` of so many vectors."""
    return max(tuning_for(platform).token_budget, 2 * rows, round_run(run))


def round_run(run: int) -> int:
    """A run's length, rounded up so that few budgets are compiled."""
    return -(-run // 64) * 64


def usual_token_capacity(config: CacheConfig, samples: int) -> int:
    """Room for so many samples of the greatest length, within reason."""
    return min(samples * config.max_seq_len, max(2**22, config.max_seq_len + 1))
