"""Feeding calls into a queue on the device, and handing them what comes out."""

import collections
from typing import Any

import jax
import numpy as np

from jaxkv.cache.arguments import is_key
from jaxkv.cache.state import Cache, with_model
from jaxkv.generation.host.calls import Call, HostSample
from jaxkv.generation.host.compiler import Compiler
from jaxkv.generation.host.device_queue import STEPS_AT_ONCE, DeviceQueue
from jaxkv.generation.host.programs import Report, Sizes
from jaxkv.generation.queue.state import Action, usual_token_budget, usual_token_capacity
from jaxkv.generation.queue.table import FREE, NEVER, PAUSED, WAITING
from jaxkv.generation.results import Finish
from jaxkv.identity.flat import FlatModel
from jaxkv.sampling.processors import Rules


class Runner:
    """Runs any number of calls in one batch, first come first served. It consumes the cache.

    Attributes:
      calls: Those that have been added, and are neither done nor cancelled.
      used_blocks: After the latest turn.
    """

    def __init__(
        self,
        model: FlatModel,
        cache: Cache,
        compiler: Compiler,
        rows: int,
        token_budget: int | None = None,
    ) -> None:
        budget = token_budget or usual_token_budget(cache.placement.platform, rows)
        rows, tokens = min(rows, budget), usual_token_capacity(cache.config, 2 * rows)
        sizes = Sizes(cache.config, max(4 * rows, 256), tokens, rows, budget, scores=False)
        self._device = DeviceQueue(model, cache, sizes, compiler)
        self.calls: list[Call] = []
        self.used_blocks = 0
        self._backlog: collections.deque[Call] = collections.deque()  # Not all in the queue yet.
        self._forget_queue()

    @property
    def cache(self) -> Cache:
        return self._device.cache

    @cache.setter
    def cache(self, cache: Cache) -> None:
        self._device.replace_cache(cache)

    def replace_model(self, model: FlatModel, identity: np.ndarray | None) -> None:
        """If it has a new `identity`, the samples under way compute their tokens anew."""
        if identity is not None:
            self.vacate()
            self.cache = with_model(self.cache, identity)
        self._device.replace_model(model)

    def add(self, call: Call) -> None:
        self.calls.append(call)
        self._backlog.append(call)

    def cancel(self, call: Call) -> None:
        """Ends a call where it stands. Its blocks are released in the next `turn` or `settle`."""
        if call in self.calls:
            self.calls.remove(call)
        if call in self._backlog:
            self._backlog.remove(call)
        for id in self._ids_of(call):
            self._marks[id] = FREE
            del self._live[id]

    def turn(self) -> None:
        """Takes in what there is room for, and runs a step, or a few on an accelerator."""
        if not self._live:
            self.settle()
        self._take_in()
        if self._device.queue is None:
            return
        self._pause_unread_streams()
        self._apply_marks()
        active = self._active
        rows = self._rows_for(active)
        self._device.prepare(rows, forks=any(call.n > 1 for call in active))
        self._device.start_entries()
        if self._device.action == Action.STEP:
            self._device.step(rows, min([STEPS_AT_ONCE, *(c.steps_at_once for c in active)]))
        self._hand_out(self._device.report())

    def settle(self) -> None:
        """Releases the sequences of the samples that have ended or were cancelled."""
        if self._device.queue is None:
            return
        self._apply_marks()
        if self._device.action == Action.DECIDE:
            self._device.decide()
        if not self._live:
            self._forget_queue()

    def vacate(self) -> None:
        """Leaves no sequence in the cache. Samples that ran will resume through its prefixes."""
        self.settle()
        if self._live:
            live = self._live.items()
            self._marks |= {id: WAITING for id, (call, _) in live if not call.is_paused}
            self._apply_marks()
            self._device.vacate()

    @property
    def _active(self) -> list[Call]:
        return [call for call in self.calls if not call.is_paused]

    def _forget_queue(self) -> None:
        """The next call gets a new one, with only the sampler's options that it asks for."""
        self._device.queue = None
        self._live: dict[int, tuple[Call, HostSample]] = {}  # By id.
        self._marks: dict[int, int] = {}  # Statuses that the queue is yet to be told of.
        self._ended: list[int] = []  # Ids whose entries can be freed once room is short.
        self._has_gaps = False  # Whether entries have been freed since the queue was compacted.
        self._retry_at = NEVER  # The queue is full until no more than so many samples are live.
        self._rules: Rules | None = None
        self._seen: np.ndarray | None = None

    def _rows_for(self, calls: list[Call]) -> int:
        """Programs are compiled for 1, 4, 16, ... rows.

        The count follows the calls' sizes, not the rows that still run, or the tail of each batch
        would compile all the smaller ones.
        """
        return min(power_of_four(sum(len(call.samples) for call in calls)), self._device.sizes.rows)

    def _ids_of(self, call: Call) -> list[int]:
        return [id for id, (owner, _) in self._live.items() if owner is call]

    def _take_in(self) -> None:
        while self._backlog and len(self._live) <= self._retry_at:
            call = self._backlog[0]
            if self._device.queue is None:
                self._device.sizes = self._device.sizes._replace(scores=call.scores)
            elif self._device.sizes.scores != call.scores:
                return  # A queue either generates or scores.
            has_new_rules = call.rules is not None and not _same_rules(call.rules, self._rules)
            rules = call.rules if has_new_rules else None
            if rules is not None and any(owner.rules for owner, _ in self._live.values()):
                return  # A queue has one processor at a time.
            arrivals, tokens = call.next_chunk()
            top = call.requests.top_logprobs
            if rules is not None or not self._device.has_columns_for(arrivals, top):
                self._device.widen(arrivals, top, rules)
                self._rules = rules or self._rules
            self._device.prepare(self._rows_for(self._active), forks=call.n > 1)
            ids = self._device.append(arrivals, tokens)
            self._live |= {id: (call, call.backlog.popleft()) for id in ids}
            if not call.backlog:
                self._backlog.popleft()
            self._retry_at = NEVER
            if len(ids) < np.count_nonzero(arrivals.prompt_length >= 0):
                self._make_room()

    def _make_room(self) -> None:
        if self._ended or FREE in self._marks.values():
            self._marks |= dict.fromkeys(self._ended, FREE)
            self._ended.clear()
            self._apply_marks()
        if self._has_gaps:
            self._device.compact()
            self._has_gaps = False
        else:
            live = len(self._live)
            self._retry_at = min(live - 1, max(live // 2, 2 * self._device.sizes.rows))

    def _pause_unread_streams(self) -> None:
        """A paused stream keeps its entry, so none is paused while a call waits for an entry."""
        for call in self.calls:
            if call.is_paused != (call.is_ahead_of_its_reader and not self._backlog):
                call.is_paused = not call.is_paused
                status = PAUSED if call.is_paused else WAITING
                self._marks |= dict.fromkeys(self._ids_of(call), status)

    def _apply_marks(self) -> None:
        if self._marks:
            self._device.mark(self._marks)
            self._has_gaps |= FREE in self._marks.values()
            self._marks = {}

    def _hand_out(self, report: Report) -> None:
        newest, self.used_blocks = report.samples, int(report.used_blocks)
        now = np.stack([report.ids, newest.finish, newest.computed])
        changed = np.ones(now.shape[1], bool) if self._seen is None else (now != self._seen).any(0)
        for entry in np.flatnonzero(changed).tolist():
            if (id := int(report.ids[entry])) not in self._live:
                continue
            call, sample = self._live[id]
            call.update(sample, newest, entry)
            if sample.finish != Finish.RUNNING:
                if call.rules is not None:
                    sample.processor_state = self._device.processor_state(entry)
                sample.is_greedy = report.is_greedy is not None and bool(report.is_greedy[entry])
                if newest.finish[entry] == Finish.RUNNING:  # Its call has ended it.
                    self._marks[id] = FREE
                else:
                    self._ended.append(id)
                del self._live[id]
            if call.done:
                self.calls.remove(call)
        self._seen = now


def power_of_four(count: int) -> int:
    """The lowest that is at least `count`."""
    return 4 ** ((max(count - 1, 0).bit_length() + 1) // 2)


def _same_rules(rules: Rules, others: Rules | None) -> bool:
    """Whether the functions and their arrays are equal. It uses NumPy, so that nothing compiles."""
    ours, theirs = jax.tree.flatten(rules), jax.tree.flatten(others)
    pairs = zip(ours[0], theirs[0], strict=True)
    return ours[1:] == theirs[1:] and all(a is b or _equal(a, b) for a, b in pairs)


def _equal(a: Any, b: Any) -> bool:
    a, b = (jax.random.key_data(x) if is_key(x) else x for x in (a, b))
    return np.array_equal(a, b)
