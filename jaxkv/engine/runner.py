"""Feeding handles into the queues on the devices, and handing them what comes out."""

import collections
import itertools
import operator
import time
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from jaxkv._xla.masked import NONE
from jaxkv.cache.attachments import Form
from jaxkv.cache.state import Cache
from jaxkv.engine.device_queue import STEPS_AT_ONCE, DeviceQueue
from jaxkv.engine.forms import Forms
from jaxkv.engine.handle import Handle, HostSample
from jaxkv.engine.hosting import Hosting
from jaxkv.engine.lane import Job, Lane
from jaxkv.engine.processors import CallProcessor, shape_logits
from jaxkv.engine.programs import GAUGES, Report
from jaxkv.engine.routing import Router
from jaxkv.engine.stepping import Stepper
from jaxkv.sampling.settings import USUAL_STAGES
from jaxkv.scheduler import shapes
from jaxkv.scheduler.extras import StepExtras, of_one_token
from jaxkv.scheduler.queue import round_run
from jaxkv.scheduler.results import Finish
from jaxkv.scheduler.shapes import power_of_four
from jaxkv.scheduler.table import RUNNING, WAITING

_STEPS_TO_A_STOP_STRING = 4  # So a sample runs at most three steps past its end.
_MANY_SAMPLES = 64  # More repay the time that a small model's whole loop takes to compile.


class Runner:
    """Runs any number of handles in one batch. It belongs to one thread.

    Before any wait for the compiler, the engine has it `hand_out` what is ready. So handles may end
    and lanes change during any call of the device.

    Attributes:
      handles: Those that are not over, each with the reading of `_clock` that its usage is up to.
      has_computed: Whether the present cache has had tokens through the model.
      idle_seconds: The time that its thread has spent waiting for work, which no usage counts.
      before_steps: Is told the form of the requests that are about to run.
    """

    def __init__(self, device: DeviceQueue, warm_up: int = 0) -> None:
        self.device, self.lanes = device, [Lane() for _ in range(device.replicas.count)]
        self.handles: dict[Handle, tuple[float, float, int]] = {}
        self.has_computed, self.idle_seconds = False, 0.0
        self.before_steps: Callable[[Form], None] | None = None
        self._forms, self._stepper = Forms(), Stepper(device, warm_up)
        self._hosting = None if device.tiers is None else Hosting(device, self._credit_fetch)
        self._processors: dict[Handle, CallProcessor] = {}
        self._streams: dict[Handle, list[Job]] = {}  # Each with its jobs, while it is paused.
        self._unrouted: list[Handle] = []
        self._router: Router | None = None
        self._reports: collections.deque[Report] = collections.deque()  # Yet to be handed out.
        self._stages, self._has_dead_jobs = USUAL_STAGES, False
        self._rows, self._known_rows, self._is_bulk = 0, set[int](), False
        self._serials, self._steps = itertools.count(), 0

    @property
    def has_work(self) -> bool:
        """Streams that are all ahead of their readers keep their rows, and wait."""
        ahead = sum(handle.is_ahead_of_its_reader for handle in self._streams)
        return len(self.handles) > ahead

    @property
    def is_streaming(self) -> bool:
        """Whether somebody waits for each token of a sample that runs."""
        is_read = any(not handle.is_ahead_of_its_reader for handle in self._streams)
        return is_read or any(h.is_streamed and h.read is None for h in self._live_handles())

    def add(self, handle: Handle) -> None:
        if not self.handles:  # Once it has been idle, it pays no more for what earlier calls used.
            self._stages, self._rows = USUAL_STAGES, self._rows if self._is_bulk else 0
        handle.serial, self.handles[handle] = next(self._serials), self._clock()
        self._stages |= handle.settings.stages
        self._unrouted.append(handle)
        if handle.read is not None:
            self._streams[handle] = []

    def end(self, handle: Handle, error: BaseException | None = None) -> None:
        """Ends a handle where it stands. Its blocks are released in the next `turn` or `settle`."""
        if handle in self.handles:
            self._count_time(handle)
            self._has_dead_jobs |= handle.unfinished > 0
            for records in self.handles, self._processors, self._streams:
                records.pop(handle, None)
        handle.end(error)

    def use_cache(self, cache: Cache | None, rows: int = 0) -> None:
        """Gives up the present cache. Samples that are under way go on in the next."""
        self._reports.clear()
        self._router, self.has_computed = None, False
        for lane in self.lanes:
            lane.forget_queue()
        self.device.drop_cache()
        if cache is not None:
            self.device.use_cache(cache, rows)
            self._router = Router(len(self.lanes), cache.config) if len(self.lanes) > 1 else None

    def turn(self, most_steps: int = STEPS_AT_ONCE) -> None:
        """Takes in what there is room for, and sets the device to one step or a few.

        While those run, it hands out what the turn before gave.
        """
        self._arrange_jobs()
        device, rows = self.device, self._choose_rows()
        self._fit_queue()
        if self.before_steps is not None:
            self.before_steps(device.form)
        first = self.lanes[0].backlog[0].handle if self.lanes[0].backlog else None
        if first is not None and not first.scores and not self._suits_loop(STEPS_AT_ONCE, ()):
            self._stepper.prepare(rows, first.usage.prompt_tokens)
        self._take_in()
        handles = self._live_handles()
        has_stops = any(handle.ends_after for handle in handles)
        process = self._process if any(handle.shapes_logits for handle in handles) else None
        most_steps = min(most_steps, _STEPS_TO_A_STOP_STRING) if has_stops else most_steps
        if self._suits_loop(most_steps, handles):
            goes_on = True
            if self._hosting and self._hosting.start(most_steps).awaited.max() != NONE:
                most_steps = 1  # A fetch goes on in the next turn.
            self._reports.append(device.run_loop(rows, most_steps))
        else:
            planned = self._hosting.start(1) if self._hosting else device.start()
            goes_on = self._stepper.step(planned, rows, self._reports.append, process)
            # A first token is handed out at once.
            goes_on &= all(handle.usage.new_tokens for handle in handles)
        # The next step cannot be set going if it depends on what the host makes of this one.
        self.hand_out(keep=int(goes_on and not has_stops and not process))

    def hand_out(self, keep: int = 0) -> None:
        """Waits for the reports of all turns but the last `keep`, and updates the handles."""
        while len(self._reports) > keep:
            report = self.device.replicas.from_each(self._reports.popleft())
            self._steps += int(report.totals[:, 0].max())
            changed: dict[Handle, list[tuple[HostSample, bool]]] = collections.defaultdict(list)
            for replica, lane in enumerate(self.lanes):
                if report.extras is not None:
                    _read_extras(lane, jax.tree.map(operator.itemgetter(replica), report.extras))
                self._read(lane, report.entries[replica], report.newest, replica, changed)
            for handle, samples in changed.items():
                self._publish(handle, samples, *report.totals[:, 1:].sum(axis=0).tolist())

    def settle(self) -> None:
        """Releases the sequences of the samples that have ended or were cancelled."""
        self.hand_out()
        self.drop_dead_jobs()
        self._remove_gone()
        self.device.settle()

    def vacate(self) -> None:
        """Leaves no sequence in the cache. Samples that ran will resume through its prefixes."""
        self.hand_out()
        for lane in self.lanes:
            lane.add(lane.withdraw(list(lane.live)))
        self.settle()

    def _suits_loop(self, steps: int, handles: Iterable[Handle]) -> bool:
        """Whether to run the whole loop as one program, or else one step as a program a phase."""
        if any(handle.scores or handle.shapes_logits for handle in handles):
            return False
        is_worth_compiling = self._is_bulk and steps == STEPS_AT_ONCE and self.device.checks_guesses
        wants_loop = is_worth_compiling or not self.device.tuning.runs_steps_in_phases
        return wants_loop and not self.device.has_extras

    def _live_handles(self) -> set[Handle]:
        return {job.handle for lane in self.lanes for job in lane.live.values()}

    def _arrange_jobs(self) -> None:
        self.drop_dead_jobs()
        for handle in self._unrouted:
            self._route(handle)
        self._unrouted.clear()
        for handle, paused in self._streams.items():
            if handle.is_paused == handle.is_ahead_of_its_reader:
                continue
            handle.is_paused, self.handles[handle] = not handle.is_paused, self._clock()
            if handle.is_paused:
                for lane in self.lanes:
                    paused += lane.take_out(lambda job: job.handle.is_paused)
            else:
                self.lanes[self._choose_lane(handle, 0)].add(paused)
                paused.clear()
        self._forms.arrange(self.handles, self.lanes, self.device.sizes.rows, self._choose_lane)
        if self._router is not None:
            self._router.rebalance(self.lanes, self.device.sizes.rows)

    def _route(self, handle: Handle) -> None:
        sizes, requests = self.device.sizes, handle.requests
        if handle.processor is not None:
            compiler = self.device.compiler
            self._processors[handle] = CallProcessor(handle, compiler, sizes, len(self.lanes))
        self.device.forks |= len(handle.samples) > len(handle.prompts)
        lengths, limits = requests.length.tolist(), requests.limit.tolist()
        priorities = requests.priority.tolist()
        for request in handle.order:
            size = lengths[request] + (0 if handle.scores else limits[request])
            size = min(size, sizes.config.max_seq_len + handle.scores, sizes.tokens)
            self.lanes[self._choose_lane(handle, request)].add(
                Job(handle, sample, priorities[request], next(self._serials), size)
                for sample in handle.siblings[request]
            )

    def _choose_lane(self, handle: Handle, request: int) -> int:
        if self._router is None:
            return 0
        loads = [lane.load for lane in self.lanes]
        return self._router.choose(handle.likeness(request), handle.kin[request], loads)

    def drop_dead_jobs(self) -> None:
        """Lets go of the handles that were cancelled or have failed."""
        self._unrouted = [handle for handle in self._unrouted if not handle.is_over]
        if self._has_dead_jobs:
            for lane in self.lanes:
                lane.take_out(lambda job: job.handle.is_over)
            self._has_dead_jobs = False

    def _choose_rows(self) -> int:
        """Programs are compiled for 1, 4, 16, ... rows.

        A batch of 16 that dwindles to 3 goes on in the program for 4 only if that has been used.
        """
        load = max(lane.load for lane in self.lanes)
        # This lasts, since a small model may run dry at any point of a long stream of calls.
        self._is_bulk |= load > _MANY_SAMPLES and self.device.weights < shapes.LARGE_MODEL
        needed = min(power_of_four(load), self.device.sizes.rows)
        if needed > self._rows:
            self._known_rows.add(needed)
        self._rows = min(rows for rows in self._known_rows if rows >= needed)
        return self._rows

    def _fit_queue(self) -> None:
        """Gives the queue the stages and the form that the handles use, and no more once empty."""
        device, stages, vectors = self.device, self._stages, self._forms.vectors
        form = self._forms.form._replace(run=round_run(self._forms.form.run))
        if any(lane.live for lane in self.lanes) and device.serves(form, vectors):
            assert device.stages is not None
            if (stages := device.stages | stages) != device.stages:
                device.extend(stages)
            return
        is_fit = (stages, form) == (device.stages, device.form) and device.serves(form, vectors)
        if not is_fit or any(lane.is_low_on_ids for lane in self.lanes):
            self.vacate()
            for lane in self.lanes:
                lane.forget_queue(vectors)
            device.reset(stages, form, vectors)

    def _take_in(self) -> None:
        device, lanes, sizes = self.device, self.lanes, self.device.sizes
        assert device.stages is not None
        if sum(lane.make_room(sizes) for lane in lanes):
            self._remove_gone(compacts=True)
        while any(lane.has_room(sizes) for lane in lanes):
            device.append([lane.next_chunk(sizes, device.stages, device.form) for lane in lanes])
        while any(lane.unsent for lane in lanes):
            device.add_vectors([lane.next_vectors(device.form) for lane in lanes])
        self._remove_gone(compacts=any(lane.is_queue_unsorted for lane in lanes))

    def _remove_gone(self, compacts: bool = False) -> None:
        if not (compacts or any(lane.must_remove for lane in self.lanes)):
            return
        # The lanes are brought up to date first, as a report may be handed out during a program.
        gone = [lane.take_gone(compacts) for lane in self.lanes]
        self.device.remove(gone)
        if compacts:
            self.device.compact()

    def _process(self, ids: np.ndarray, logits: jax.Array) -> jax.Array:
        """The logits as each handle shapes them. `ids` has those of the rows that are ready."""
        self.hand_out()  # A step that checks guesses may have given tokens already.
        ready: dict[Handle, dict[int, HostSample]] = collections.defaultdict(dict)
        for row, id in enumerate(ids.ravel().tolist()):
            job = self.lanes[row // ids.shape[1]].live.get(id)
            if job is not None and job.handle.shapes_logits and not job.handle.is_over:
                ready[job.handle][row] = job.sample
        return shape_logits(logits, ready, self._processors, self.end)

    def _read(
        self, lane: Lane, entries: np.ndarray, newest: Any, replica: int, changed: Any
    ) -> None:
        """Updates the samples of the entries that differ from those of the last report."""
        differs = True if lane.seen is None else (entries != lane.seen).any(axis=1)
        lane.count_seats(entries[:, 1], entries[:, 2])
        places, lane.seen = np.flatnonzero(differs & (entries[:, 1] >= WAITING)), entries
        windows: Any = [x if x is None else x[replica, places].tolist() for x in newest]
        for nth, row in enumerate(entries[places].tolist()):
            id, status, generated, cached, stateless, computed, drafted, accepted, is_greedy = row
            if (job := lane.live.get(id)) is None or job.handle.is_over:
                continue
            sample, usage, new = job.sample, job.handle.usage, generated - job.generated
            if new:
                assert new <= len(windows[0][nth]), "a step was not reported"
                sample.tokens += windows[0][nth][-new:]
                sample.logprobs += windows[1][nth][-new:]
                if k := job.handle.settings.stages.top_logprobs:
                    sample.top_tokens += [top[:k] for top in windows[2][nth][-new:]]
                    sample.top_logprobs += [top[:k] for top in windows[3][nth][-new:]]
            if computed and not sample.computed:
                sample.cached = cached
                if sample.index == 0:
                    usage.cached_tokens += cached
                    usage.stateless_tokens += stateless
            sample.computed += computed - job.computed
            usage.computed_tokens += computed - job.computed
            sample.drafted += drafted - job.drafted
            usage.drafted_tokens += drafted - job.drafted
            sample.accepted += accepted - job.accepted
            usage.accepted_tokens += accepted - job.accepted
            job.drafted, job.accepted = drafted, accepted
            usage.new_tokens += new
            sample.is_greedy &= bool(is_greedy)
            job.generated, job.computed, job.is_running = generated, computed, status == RUNNING
            if status > RUNNING:
                sample.finish = Finish(status)
                lane.gone.append(id)
                del lane.live[id]
            changed[job.handle].append((sample, new > 0))
            self.has_computed |= computed > 0

    def _credit_fetch(self, replica: int, id: int, tokens: int) -> None:
        if (job := self.lanes[replica].live.get(id)) is not None and not job.handle.is_over:
            job.handle.usage.fetched_tokens += tokens

    def _publish(
        self, handle: Handle, changed: list[tuple[HostSample, bool]], blocks: int, *gauges: int
    ) -> None:
        """Lets the handle's own code see its changed samples, and then tells whoever waits."""
        usage, processor = handle.usage, self._processors.get(handle)
        longer = [sample for sample, has_grown in changed if has_grown]
        try:
            for sample in longer if handle.ends_after else ():
                self._cut(handle, sample)
            ended = [sample for sample, _ in changed if sample.finish != Finish.RUNNING]
            for sample in ended:
                if handle.constraint is not None:
                    handle.constraint.forget(sample)
            if processor is not None:
                processor.update(longer)
                for sample in ended:
                    processor.finish(sample)
        except Exception as error:
            return self.end(handle, error)
        handle.unfinished -= len(ended)
        usage.peak_blocks = max(usage.peak_blocks, blocks)
        vars(usage).update(zip(GAUGES, gauges, strict=True))
        self._count_time(handle)
        if longer and not usage.first_token_seconds:
            usage.first_token_seconds = usage.seconds
        if not handle.unfinished:
            return self.end(handle)
        handle.shown = usage.new_tokens
        if handle.is_streamed and longer:
            handle.notify()

    def _cut(self, handle: Handle, sample: HostSample) -> None:
        assert handle.ends_after is not None
        if (kept := handle.ends_after(sample)) is not None:
            handle.usage.new_tokens -= len(sample.tokens) - kept
            del sample.tokens[kept:], sample.logprobs[kept:]
            del sample.top_tokens[kept:], sample.top_logprobs[kept:]
            sample.finish = Finish.STOP
            for lane in self.lanes:
                lane.withdraw([id for id, job in lane.live.items() if job.sample is sample])

    def _clock(self) -> tuple[float, float, int]:
        """The seconds of work and of compiling so far, and the steps."""
        compiling = self.device.compiler.seconds
        return time.perf_counter() - self.idle_seconds - compiling, compiling, self._steps

    def _count_time(self, handle: Handle) -> None:
        usage, before, now = handle.usage, self.handles[handle], self._clock()
        usage.seconds += now[0] - before[0]
        usage.compile_seconds += now[1] - before[1]
        usage.steps += now[2] - before[2]
        self.handles[handle] = now


def _read_extras(lane: Lane, step: StepExtras) -> None:
    """Puts a step's extras after those of each sample's tokens so far."""
    one_token, ids = of_one_token(step.values), step.id.tolist()
    for id, places in itertools.groupby(range(len(ids)), ids.__getitem__):
        if (job := lane.live.get(id)) is not None and not job.handle.is_over:
            new = [jax.tree.map(lambda leaf, n=n: leaf[n].copy(), step.values) for n in places]
            job.sample.extras[len(job.sample.tokens) :], job.handle.extras = new, one_token
