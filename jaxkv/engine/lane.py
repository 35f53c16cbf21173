"""The host's side of one replica's queue: the samples that wait for it, and those that it has."""

import collections
import dataclasses
import functools
import heapq
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from jaxkv._xla.masked import NONE
from jaxkv.blocks.attachments import Vectors
from jaxkv.cache.attachments import Form
from jaxkv.engine.handle import Handle, HostSample
from jaxkv.sampling.settings import Stages
from jaxkv.scheduler.queue import Sizes
from jaxkv.scheduler.requests import Requests, blank_requests
from jaxkv.scheduler.table import NEVER, RUNNING, WAITING

_SAMPLES_PER_CHUNK, _TOKENS_PER_CHUNK, VECTORS_PER_CHUNK = 64, 4096, 256


@dataclasses.dataclass(eq=False, slots=True)
class Job:
    """A sample that has not ended.

    The host has all its tokens, so it can leave a queue at any time, and go on in the same or
    another. So a stream pauses, work moves between replicas, and a sample outlives its cache.
    """

    handle: Handle
    sample: HostSample
    priority: int
    arrival: int
    size: int  # The most tokens that it takes in a queue, as its prompt or as its output.
    # The rest is of its present stay in a queue, as last reported.
    generated: int = 0
    computed: int = 0
    drafted: int = 0
    accepted: int = 0
    is_running: bool = False

    @property
    def rank(self) -> tuple[int, int]:
        return self.priority, self.arrival

    @property
    def vectors(self) -> Vectors | None:
        return self.handle.vectors[self.sample.request]


class Lane:
    """Keeps count of the queue's room, so that adding to it needs no answer from the device.

    Attributes:
      backlog: The jobs that are yet to enter the queue, by rank.
      live: Those in the queue, by id.
      gone: The ids of entries that have no job any more. The queue has yet to remove them.
      is_queue_unsorted: Whether a job has entered that outranks one before it. Compacting sorts.
      seats: How many jobs run, if others have been waiting for them to end. Otherwise None.
      must_remove: Whether it would otherwise go on running one that is gone.
      unsent: The vectors of jobs that have entered, each with its id. `next_vectors` takes them.
    """

    def __init__(self) -> None:
        self.backlog: collections.deque[Job] = collections.deque()
        self.live: dict[int, Job] = {}
        self._is_sorted = True
        self.forget_queue()

    @property
    def load(self) -> int:
        return len(self.backlog) + len(self.live)

    @property
    def is_low_on_ids(self) -> bool:
        """Whether the queue has given out so many ids that a new one is due."""
        return self._next_id > NEVER // 2

    def forget_queue(self, vectors: int = 0) -> None:
        """For an empty queue with room for so many vectors. The live jobs must enter it again."""
        self.add(self.live.values())
        self.live.clear()
        self.gone: list[int] = []
        self.must_remove, self._next_id = False, 0
        self.seen: np.ndarray | None = None  # The entries of the last report.
        self._last: list[HostSample] | None = None  # The siblings of the last to have entered.
        self._siblings, self._was_held_up = 0, False
        self.seats: int | None = None
        self._entries = self._tokens = self._vectors = 0
        self._vector_room = vectors
        self.unsent: collections.deque[tuple[int, Vectors]] = collections.deque()
        self._last_priority, self.is_queue_unsorted = -math.inf, False

    def take_gone(self, compacts: bool) -> list[int]:
        """The ids that the queue is to remove now. If it then `compacts`, their room is free."""
        gone, self.gone, self.must_remove = self.gone, [], False
        if compacts:
            self._entries = len(self.live)
            self._tokens = sum(job.size for job in self.live.values())
            self._vectors = sum(len(job.vectors or ()) for job in self.live.values())
            self._last_priority = max((j.priority for j in self.live.values()), default=-math.inf)
            self.is_queue_unsorted = False
        return gone

    def add(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            self._is_sorted &= not self.backlog or self.backlog[-1].rank < job.rank
            self.backlog.append(job)

    def withdraw(self, ids: Iterable[int]) -> list[Job]:
        """Takes jobs out of the queue. What they computed stays in the prefix cache."""
        ids = list(ids)
        if ids:
            self.gone += ids
            self.must_remove = True
        return [self.live.pop(id) for id in ids]

    def take_out(self, is_chosen: Callable[[Job], bool]) -> list[Job]:
        """Those jobs, from the queue and from the backlog."""
        taken = self.withdraw(id for id, job in self.live.items() if is_chosen(job))
        waiting, self.backlog = self.backlog, collections.deque()
        for job in waiting:
            (taken if is_chosen(job) else self.backlog).append(job)
        return taken

    def count_seats(self, status: np.ndarray, generated: np.ndarray) -> None:
        """Notes from a report's columns whether the pool keeps jobs from running.

        A job also waits for a prefix that another is computing, and for one step after that.
        """
        runs = status == RUNNING
        is_held_up = (status == WAITING).any() and generated[runs].all()
        self.seats = int(runs.sum()) if is_held_up and self._was_held_up else None
        self._was_held_up = is_held_up

    def take_waiting(self, count: int) -> list[Job]:
        """Up to so many jobs that do not run: the most urgent, and among equals the latest."""
        waiting = [*self.backlog, *(job for job in self.live.values() if not job.is_running)]
        chosen = set(heapq.nsmallest(count, waiting, key=lambda j: (j.priority, -j.arrival)))
        self.seats = None
        return self.take_out(chosen.__contains__)

    def has_room(self, sizes: Sizes) -> bool:
        """Whether there is a job in the backlog, and the first of them can enter."""
        self._sort()
        if not self.backlog or self._entries >= sizes.capacity or self._next_id >= NEVER - 1:
            return False
        tokens, vectors = self.backlog[0].size, len(self.backlog[0].vectors or ())
        return (
            self._tokens + tokens <= sizes.tokens and self._vectors + vectors <= self._vector_room
        )

    def make_room(self, sizes: Sizes) -> bool:
        """Says if the queue should be compacted, for the first job of the backlog to enter.

        Jobs that this one outranks leave the queue for it, unless they run. Otherwise it waits
        until the queue runs low, since compacting costs all of the queue's tokens.
        """
        if not self.backlog or self.has_room(sizes):
            return False
        if (priority := self.backlog[0].priority) < self._last_priority:
            jobs = self.live.items()
            if outranked := [id for id, j in jobs if j.priority > priority and not j.is_running]:
                self.add(self.withdraw(outranked))
                return True
        is_low = len(self.live) <= max(2 * sizes.rows, self._entries // 2)
        return self._entries > len(self.live) and is_low

    def next_chunk(self, sizes: Sizes, stages: Stages, form: Form) -> tuple[Requests, np.ndarray]:
        """Makes live as many jobs as fit, and gives them and their prompts in fixed shapes."""
        tokens = np.zeros(max(sizes.config.max_seq_len + 1, _TOKENS_PER_CHUNK), np.int32)
        jobs: list[Job] = []
        columns = np.zeros((5, _SAMPLES_PER_CHUNK), np.int32)
        start = end = 0
        while len(jobs) < _SAMPLES_PER_CHUNK and self.has_room(sizes):
            job = self.backlog[0]
            sample, prompt = job.sample, job.handle.prompts[job.sample.request][: len(tokens)]
            output = [] if job.handle.scores else sample.tokens
            is_sibling = self._last is job.handle.siblings[sample.request] and not output
            if not (is_sibling and jobs):
                if end + len(prompt) + len(output) > len(tokens):
                    break
                start, end = end, end + len(prompt) + len(output)
                tokens[start:end] = np.concatenate([prompt, output])
                if job.vectors is not None:
                    self.unsent.append((self._next_id, job.vectors))
            self._siblings = self._siblings + 1 if is_sibling else 0
            self._last = None if output else job.handle.siblings[sample.request]
            done = len(sample.tokens)
            columns[:, len(jobs)] = start, len(output), done, sample.index, self._siblings
            job.generated = job.computed = job.drafted = job.accepted = 0
            job.is_running = False
            self.live[self._next_id] = self.backlog.popleft()
            self._next_id += 1
            self.is_queue_unsorted |= job.priority < self._last_priority
            self._last_priority = max(self._last_priority, job.priority)
            self._entries, self._tokens = self._entries + 1, self._tokens + job.size
            self._vectors += len(job.vectors or ())
            jobs.append(job)

        starts, resumed, known, indices, siblings = columns
        rows = _gather_rows(jobs, stages, form)
        return rows.replace(
            start=starts,
            length=rows.length + resumed,
            limit=rows.limit - known,
            transient=np.where(resumed > 0, 0, rows.transient),
            resumed=resumed,
            sample=indices,
            sibling=siblings,
        ), tokens

    def next_vectors(self, form: Form) -> tuple[np.ndarray, Vectors]:
        """The first of those that are `unsent`, as `add_vectors` takes them, in fixed shapes."""
        ids, end = np.full(VECTORS_PER_CHUNK, NONE, np.int32), 0
        chunk: Any = form.blank_vectors(len(ids), np)
        while self.unsent and end < len(ids):
            id, own = self.unsent.popleft()
            start, end = end, min(end + len(own), len(ids))
            ids[start:end] = id
            for column, values in zip(*map(jax.tree.leaves, (chunk, own)), strict=True):
                column[start:end] = values[: end - start]
            if len(own) > end - start:
                self.unsent.appendleft((id, own.part(end - start, len(own))))
        return ids, chunk

    def _sort(self) -> None:
        if not self._is_sorted:
            self.backlog = collections.deque(sorted(self.backlog, key=lambda job: job.rank))
            self._is_sorted = True


def _gather_rows(jobs: list[Job], stages: Stages, form: Form) -> Requests:
    """Each job's row of its handle's requests, and then padding."""
    rows: dict[Handle, list[int]] = {}
    for place, job in enumerate(jobs):
        rows.setdefault(job.handle, []).append(place)
    blank, treedef = _blank_chunk(stages, form)
    columns = [column.copy() for column in blank]
    for handle, places in rows.items():
        requests = [jobs[place].sample.request for place in places]
        # Plain indices are several times as quick as lists.
        to, source = (x[0] if len(x) == 1 else np.array(x) for x in (places, requests))
        for column, own in zip(columns, jax.tree.leaves(handle.requests), strict=True):
            if own.ndim == 1:
                column[to] = own[source]
            else:  # What is left of a wider column stays padding.
                column[to, : own.shape[1]] = own[source]
    return treedef.unflatten(columns)


@functools.lru_cache(maxsize=64)
def _blank_chunk(stages: Stages, form: Form) -> tuple[list[np.ndarray], Any]:
    return jax.tree.flatten(blank_requests(_SAMPLES_PER_CHUNK, stages, form))
