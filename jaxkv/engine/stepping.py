"""One step as a program for each phase, in the shape that suits its tokens."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxkv._xla.masked import NONE
from jaxkv.cache.batching import Shape
from jaxkv.engine import programs
from jaxkv.engine.device_queue import DeviceQueue
from jaxkv.engine.programs import Report
from jaxkv.scheduler.planning import fits_room
from jaxkv.scheduler.shapes import StepKind, StepShapes

# Given the id in each row that gets a token, or NONE, and the logits: those that it is drawn from.
Process = Callable[[np.ndarray, jax.Array], jax.Array]


class Stepper:
    """Unlike the device's own methods, its `step` waits for the device.

    Args:
      warm_up: A large model whose first step was a short one decodes so many steps in that shape,
        which is nearly as quick. Its text then flows while the decode step compiles. Its
        drafter starts only then.
    """

    def __init__(self, device: DeviceQueue, warm_up: int) -> None:
        self._device, self._warm_up, self._decodes = device, warm_up, 0
        self._serves_alone = False
        self._first_shape: Shape | None = None

    def prepare(self, rows: int, tokens: int) -> None:
        """Starts to compile what `step` needs to prefill so many tokens, the slowest first."""
        device = self._device
        if (rows, device.stages) not in device.prepared:
            device.prepared.add((rows, device.stages))
            shapes = self._shapes(rows)
            shape = self._choose_shape(shapes, StepKind.PREFILL, tokens)
            step, output, extras = self._prepare_forward(shape, shapes)
            device.prepare(programs.start, forks=device.forks)
            device.prepare(programs.record, output, None, variant=(False, False))
            device.prepare(programs.report, extras, variant=extras is None, width=device.step_width)
            device.prepare(programs.close_step, step)

    def step(
        self,
        planned: programs.Planned,
        rows: int,
        deliver: Callable[[Report], Any],
        process: Process | None,
    ) -> bool:
        """Runs the step that the device's `start` has planned. Says if there was one.

        It delivers a report of the step, and others before it if `process` is called again.
        """
        device = self._device
        kinds, tokens, guesses = planned[:3]
        if not tokens.any():
            deliver(device.report(device.step_width))
            return False
        # All replicas run one shape. Those whose steps it cannot serve wait for the next turn.
        joins, is_alone = tokens > 0, kinds == StepKind.SCORE_ALONE
        if is_alone.any() and (joins & ~is_alone).any():
            self._serves_alone = not self._serves_alone
            joins &= is_alone == self._serves_alone
        kind, shapes = int(kinds[joins].max()), self._shapes(rows)
        shape, scores = self._choose_shape(shapes, kind, tokens.max()), kind >= StepKind.SCORE_LAST
        fits = kind == StepKind.DECODE and fits_room(shapes.room, tokens, guesses).all()
        if fits and guesses.any() and shapes.draft is not None:
            shape = shapes.draft
        if shapes.shorter and self._decodes and not scores:
            # The others compile while this one decodes. Each takes a while to trace.
            for other in [each for each in shapes.generating if each not in device.prepared][:1]:
                self._prepare_forward(other, shapes)
        self._first_shape = self._first_shape or (None if scores else shape)
        self._decodes += kind == StepKind.DECODE

        most = np.where(joins, shape.tokens or device.sizes.token_budget, 0)
        limits = tuple((int(own), shape.is_tentative) for own in most)
        step = device.run(programs.open_step, device.constant(limits, np.int32))
        draft = shape if shape.is_tentative else None
        output = device.run(
            programs.forward, device.model, step, draft=draft, shape=shape, scores=scores
        )
        extras = [output.extras]

        def report(width: int = device.step_width) -> None:
            deliver(device.report(width, extras.pop() if extras else None))

        self._record(output._replace(tapes=(), extras=None), draft, report, process)
        report(max(device.sizes.token_budget * scores, device.step_width))
        is_warming_up = bool(shapes.shorter) and self._decodes < self._warm_up
        device.is_drafting |= device.drafter is not None and not is_warming_up and not scores
        if scores or not device.is_drafting:
            device.run(programs.close_step, step)
        else:
            self._close_and_propose(device.run, step, output, shapes)
        return True

    def _close_and_propose(self, call: Any, step: Any, output: Any, shapes: StepShapes) -> None:
        """`call` is the device's `run` or `prepare`."""
        device = self._device
        room = device.constant((shapes.room,) * device.replicas.count, np.float32)
        draft, vocab = shapes.draft if output.tapes else None, output.logits.shape[-1]
        call(programs.close_and_propose, step, output.tapes, room, draft=draft, vocab=vocab)

    def _record(
        self,
        output: Any,
        draft: Shape | None,
        report: Callable[[], None],
        process: Process | None,
    ) -> None:
        device = self._device
        scores = output.scores is not None
        if process is None:
            return device.run(programs.record, output, None, draft=draft, variant=(scores, False))
        # A processor must see each token before it shapes the logits of the next.
        for nth in range(draft.num_logits if draft else 1):
            ready, logits = device.replicas.from_each(device.run(programs.ready_ids)), output.logits
            if nth and (ready == NONE).all():
                break
            if nth:
                report()
            if draft:
                logits = device.run(programs.next_logits, output, draft=draft)
            one_each = output._replace(logits=logits, guess_logits=None)
            processed = process(ready, logits)
            device.run(programs.record, one_each, processed, draft=draft, variant=(scores, True))

    def _shapes(self, rows: int) -> StepShapes:
        device = self._device
        sizes = device.sizes if device.checks_guesses else device.sizes._replace(guesses=0)
        return StepShapes.of(sizes, rows, device.weights, device.replicas.placement.platform)

    def _choose_shape(self, shapes: StepShapes, kind: int, tokens: int) -> Shape:
        """The quickest for so many tokens, but the first tokens wait for one shape alone.

        A first prompt of 9 tokens takes the shape of 16, and so does its warm-up. One of 300 takes
        that of 128 three times, though its last 44 tokens would later take three steps of 16. The
        choice never depends on which program is ready, as a shape shows in the logits' last bits.
        """
        device = self._device
        if not shapes.shorter or kind >= StepKind.SCORE_LAST:
            return shapes.by_kind[kind]
        may_split = not device.form.run  # A bidirectional run must stay in one step.
        suitable = (
            each.shape
            for each in shapes.shorter
            if tokens <= (each.serves if may_split else each.tokens)
        )
        prefill = next(suitable, shapes.by_kind[StepKind.PREFILL])
        first = self._first_shape or prefill
        if kind == StepKind.DECODE:
            is_warming_up = self._decodes < self._warm_up and first == shapes.shorter[0].shape
            return first if is_warming_up else shapes.by_kind[kind]
        # With recurrent layers every prompt ends in a short step, after its checkpoint.
        is_cold = not self._decodes and device.cache.states is None
        return first if is_cold and first == shapes.by_kind[StepKind.PREFILL] else prefill

    def _prepare_forward(self, shape: Shape, shapes: StepShapes) -> tuple[Any, Any, Any]:
        device = self._device
        device.prepared.add(shape)
        step = device.prepare(programs.open_step, device.to_all([0, 0]))
        prepare = functools.partial(device.prepare, draft=shape if shape.is_tentative else None)
        output = prepare(programs.forward, device.model, step, shape=shape, scores=False)
        output, extras = output._replace(extras=None), output.extras
        if shape.is_tentative:
            prepare(programs.record, output._replace(tapes=()), None, variant=(False, False))
            for each in output, output._replace(tapes=()):
                self._close_and_propose(device.prepare, step, each, shapes)
        return step, output, extras
