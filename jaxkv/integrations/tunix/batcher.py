"""Continuous batching of the groups that any number of threads ask for."""

import collections
import dataclasses
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from jaxkv import Finish
from jaxkv.integrations.tunix.replicas import Replicas, Request
from jaxkv.integrations.tunix.sizing import Sizer
from jaxkv.models import Decoder


class Sample(NamedTuple):
    tokens: np.ndarray  # int32[length], without the stop token.
    logprobs: np.ndarray  # float32[length]
    computed_tokens: int


@dataclasses.dataclass(frozen=True)
class Group:
    """Samples of one prompt, which is computed once for all of them."""

    request: Request
    temperature: float
    max_seq_len: int
    samples: list[Future[Sample]]


class Batcher:
    """Samples from one set of weights. Its pool holds their K and V alone, and is freed with it.

    Callers only add to `_waiting`. All else belongs to one worker thread.
    """

    def __init__(self, model: Decoder, sizer: Sizer) -> None:
        self.model, self._sizer = model, sizer
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="jaxkv-rollout")
        self._waiting: collections.deque[Group] = collections.deque()
        self._temperature = 1.0
        self._forget_replicas()

    def submit(self, groups: Sequence[Group]) -> None:
        """Returns at once. Each sample's future gets a result or an error."""
        self._waiting.extend(groups)
        self._worker.submit(self._run)

    def _forget_replicas(self) -> None:
        self._replicas: Replicas | None = None
        self._running: list[dict[int, Future[Sample]]] = []  # By replica, and then by id.
        self._recent: collections.deque[tuple[bytes, int]] = collections.deque(maxlen=1024)

    def _run(self) -> None:
        try:
            while self._waiting or any(self._running):
                self._start_groups()
                self._turn()
        except Exception as error:  # The callers raise it. The pool may have been donated and lost.
            failed = [sample for running in self._running for sample in running.values()]
            while self._waiting:
                failed += self._waiting.popleft().samples
            self._forget_replicas()
            for sample in failed:
                sample.set_exception(error)

    def _start_groups(self) -> None:
        """Submits the waiting groups in their order, as far as there is room.

        A larger layout, or another temperature, must wait until the queues are empty.
        """
        waiting = self._waiting.copy()
        sizes = [len(group.samples) for group in waiting]
        wanted = sum(sizes) + sum(map(len, self._running))
        longest = max((group.max_seq_len for group in waiting), default=0)
        layout = self._sizer.grown(wanted, max(sizes, default=1), longest)
        if self._replicas is None or self._replicas.layout != layout:
            if any(self._running):
                return
            self._forget_replicas()
            self._replicas, self._running = Replicas(layout), [{} for _ in range(layout.replicas)]

        for group in waiting:
            if not any(self._running):
                self._temperature = group.temperature
            prompt, n = group.request.prompt.tobytes(), len(group.samples)
            replica = self._replica_for(prompt, layout.config.max_seqs - n)
            running = self._running[replica]
            if group.temperature != self._temperature or len(running) + n > layout.capacity:
                return
            ids = self._replicas.submit(replica, group.request, n)
            running.update(zip(ids, self._waiting.popleft().samples, strict=True))
            self._recent.appendleft((prompt, replica))

    def _replica_for(self, prompt: bytes, most_running: int) -> int:
        """A replica that has had this prompt or an earlier turn of it, or else the least busy."""
        loads = [len(running) for running in self._running]
        hits = (replica for earlier, replica in self._recent if prompt.startswith(earlier))
        return next((hit for hit in hits if loads[hit] <= most_running), loads.index(min(loads)))

    def _turn(self) -> None:
        assert self._replicas is not None
        ids = np.full((len(self._running), self._replicas.layout.capacity), -1, np.int32)
        for row, running in zip(ids, self._running, strict=True):
            row[: len(running)] = list(running)
        out = self._replicas.turn(self.model, self._temperature, ids)
        for at in map(tuple, np.argwhere((ids >= 0) & (out.finish != Finish.RUNNING))):
            finish = Finish(int(out.finish[at]))
            assert finish != Finish.REJECTED, "prompts are checked, and the pool holds any one"
            sample = self._running[at[0]].pop(ids[at])
            if finish == Finish.ERROR:
                sample.set_exception(FloatingPointError("the actor's logits are NaN"))
                continue
            kept = (*at, slice(out.lengths[at] - (finish == Finish.STOP)))
            tokens, logprobs = np.array(out.tokens[kept]), np.array(out.logprobs[kept])
            sample.set_result(Sample(tokens, logprobs, int(out.computed[at])))
