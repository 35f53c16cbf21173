"""A cache and a queue on the device, as one mutable object."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv._xla.masked import NONE
from jaxkv.cache.batching import Shape
from jaxkv.cache.state import Cache
from jaxkv.generation.host import programs
from jaxkv.generation.host.compiler import Compiler, Program
from jaxkv.generation.host.programs import Report, Sizes, Upcoming
from jaxkv.generation.queue.arrivals import Arrivals
from jaxkv.generation.queue.shapes import StepShapes, count_weights
from jaxkv.generation.queue.state import Action
from jaxkv.identity.flat import FlatModel
from jaxkv.sampling.processors import Rules

# An accelerator runs so many steps in one program. On a CPU a step takes far longer than coming
# back to Python does, so there its phases are programs of their own, which compile side by side.
STEPS_AT_ONCE = 16


class DeviceQueue:
    """Owns the cache that it is given. The queue is made by `widen`, and may be dropped when idle.

    Each method that changes them may be interrupted while it waits for the compiler.
    """

    def __init__(self, model: FlatModel, cache: Cache, sizes: Sizes, compiler: Compiler) -> None:
        self.sizes, self._model, self._compiler = sizes, model, compiler
        self.cache, self._size = compiler.at_home(cache), count_weights(model)
        self.queue: Any = None
        self.action, self._upcoming = Action.IDLE, Upcoming(Action.IDLE)
        # Until it is warm, a first token waits for the compiler, and so for one shape alone. With
        # recurrent layers every prompt ends in a short step, after its checkpoint.
        self._is_warm = cache.states is not None
        self._is_split = cache.placement.platform == "cpu"

    def replace_cache(self, cache: Cache) -> None:
        self.cache = self._compiler.at_home(cache)

    def replace_model(self, model: FlatModel) -> None:
        if structure(model) != structure(self._model):
            self._compiler.forget()
        self._model, self._size = model, count_weights(model)

    def widen(self, new: Arrivals, top_logprobs: int, rules: Rules | None) -> None:
        """Gives the queue all that these arrivals use. `rules` replace those that it has."""
        queue, like = self.queue, new.settings
        if queue is not None and rules is not None:
            queue = queue.replace(rules=None, settings=queue.settings.replace(processing=None))
        variant = structure((queue, like))
        self._compiler.expect(variant)
        try:
            static = {"sizes": self.sizes, "top": top_logprobs}
            queue = self._compiler.run(programs.widen, None, None, queue, like, **static)[1]
            if rules is not None:
                queue = queue.replace(rules=self._compiler.at_home(copied(rules)))
            self.queue = queue
        finally:
            self._compiler.expect(structure(self.queue))

    def has_columns_for(self, new: Arrivals, top_logprobs: int) -> bool:
        if self.queue is None or new.settings is None:
            return self.queue is not None
        own, theirs = vars(self.queue.settings), vars(new.settings)
        return (
            all(own[name] is not None for name, column in theirs.items() if column is not None)
            and own["stop_tokens"].shape[1] >= theirs["stop_tokens"].shape[1]
            and self.queue.top_logprobs >= top_logprobs
        )

    def prepare(self, rows: int, forks: bool) -> None:
        """Starts to compile what a run of so many rows needs, the slowest first."""
        prepare, cache, schedule = self._compiler.prepare, self.cache, self.queue.schedule
        shapes = self._shapes(rows)
        if self._is_split:
            step = prepare(programs.open_step, cache, schedule)
            output = prepare(
                programs.forward, cache, schedule, self._model, step, shape=shapes.usual[0]
            )
            prepare(programs.close_step, cache, schedule, step)
            prepare(programs.record, cache, self.queue, output)
        else:
            arguments = cache, self.queue, self._model, np.int32(0)
            prepare(programs.run_steps, *arguments, shapes=shapes)
        for program in (programs.decide, programs.admit, *[programs.branch] * forks):
            prepare(program, cache, schedule)
        prepare(programs.report, cache, self.queue, width=self._width)
        if self.queue.rules is not None:
            prepare(programs.processor_state, None, self.queue, np.int32(0))

    def append(self, new: Arrivals, tokens: np.ndarray) -> list[int]:
        """The ids of the first few, for which there was room."""
        if new.settings is not None:
            new = new.replace(settings=new.settings.widened(self.queue.settings, np))
        ids = np.asarray(self._on_queue(programs.append, new, tokens))
        self.action = Action.DECIDE
        return ids[ids != NONE].tolist()

    def compact(self) -> None:
        self._on_queue(programs.compact)
        self.action = Action.DECIDE

    def mark(self, marks: dict[int, int]) -> None:
        """Gives the entries with these ids a status each."""
        columns = np.full((2, self.sizes.capacity), NONE, np.int32)
        columns[:, : len(marks)] = list(marks), list(marks.values())
        self._on_schedule(programs.mark, *columns, uses_cache=False)
        self.action = Action.DECIDE

    def vacate(self) -> None:
        self._on_schedule(programs.vacate)
        self.action = Action.DECIDE

    def decide(self) -> None:
        self._expect(self._on_schedule(programs.decide))

    def start_entries(self) -> None:
        """Starts all that can start, until the action is `STEP` or `IDLE`."""
        while self.action not in (Action.STEP, Action.IDLE):
            if self.action != Action.DECIDE:
                start = programs.admit if self.action == Action.ADMIT else programs.branch
                self._on_schedule(start)
                self.action = Action.DECIDE
            self.decide()

    def step(self, rows: int, count: int) -> None:
        """Runs at least one step and at most `count`, in which at most so many rows decode."""
        shapes = self._shapes(rows)
        # A report has only the newest tokens, so an interrupt between the two would lose some.
        self._compiler.wait_for(programs.report, width=self._width)
        if self.queue.rules is not None:
            self._compiler.wait_for(programs.processor_state)
        if not self._is_split:
            arguments = self._model, np.int32(count)
            self._on_queue(programs.run_steps, *arguments, uses_cache=True, shapes=shapes)
        else:
            shape = self._prepared_shape(shapes)
            if shape.tokens is not None and shape.tokens < self._upcoming.tokens:
                self._on_schedule(programs.shorten, uses_cache=False, tokens=shape.tokens)
            # An interrupt must not leave the step open.
            self._compiler.wait_for(programs.forward, shape=shape)
            self._compiler.wait_for(programs.close_step)
            self._compiler.wait_for(programs.record)
            step = self._on_schedule(programs.open_step)
            output = self._on_schedule(programs.forward, self._model, step, shape=shape)
            self._on_schedule(programs.close_step, step)
            self._on_queue(programs.record, output, uses_cache=True)
        self.action = Action.DECIDE

    def report(self) -> Report:
        report = jax.device_get(self._on_queue(programs.report, uses_cache=True, width=self._width))
        self._expect(report.next)
        return report

    def processor_state(self, entry: int) -> Any:
        return jax.device_get(self._on_queue(programs.processor_state, np.int32(entry)))

    @property
    def _width(self) -> int:
        """The most new tokens or scores that a sample can have between two reports."""
        if self.sizes.scores:
            return self.sizes.token_budget
        return 1 if self._is_split else STEPS_AT_ONCE

    def _shapes(self, rows: int) -> StepShapes:
        return StepShapes.of(self.queue.schedule, rows, self._size, self.cache.placement.platform)

    def _prepared_shape(self, shapes: StepShapes) -> Shape:
        """The quickest for the next step.

        The first token waits for one shape alone. The others then compile beside the decode step.
        The choice never depends on which is ready, as a shape shows in the logits' last bits.
        """
        prepare, schedule = self._compiler.prepare, self.queue.schedule
        shape, soon = shapes.usual[self._upcoming.shape], []
        if shapes.shorter and self._is_warm:
            soon = [*shapes.usual, *(shorter.shape for shorter in shapes.shorter)]
            suitable = (s.shape for s in shapes.shorter if self._upcoming.tokens <= s.serves)
            shape = next(suitable, shape) if shape.packed else shape
        step = prepare(programs.open_step, self.cache, schedule)
        for each in (shape, *soon):
            prepare(programs.forward, self.cache, schedule, self._model, step, shape=each)
            if each.tokens is not None:
                prepare(programs.shorten, None, schedule, tokens=each.tokens)
        return shape

    def _expect(self, upcoming: Any) -> None:
        self._upcoming = Upcoming(*np.asarray(upcoming).tolist())
        self.action = Action(self._upcoming.action)
        self._is_warm |= bool(self._upcoming.is_warm)

    def _on_queue(
        self, program: Program, *arguments: Any, uses_cache: bool = False, **static: Any
    ) -> Any:
        self.queue, result = self._run(program, uses_cache, self.queue, arguments, static)
        return result

    def _on_schedule(
        self, program: Program, *arguments: Any, uses_cache: bool = True, **static: Any
    ) -> Any:
        schedule, result = self._run(program, uses_cache, self.queue.schedule, arguments, static)
        self.queue = self.queue.replace(schedule=schedule)
        return result

    def _run(
        self, program: Program, uses_cache: bool, state: Any, arguments: Any, static: Any
    ) -> Any:
        given = self.cache if uses_cache else None
        cache, state, result = self._compiler.run(program, given, state, *arguments, **static)
        self.cache = cache if uses_cache else self.cache
        return state, result


@jax.jit
def copied(tree: Any) -> Any:
    """The caller's arrays must outlive a program that they would be donated to."""
    return jax.tree.map(jnp.copy, tree)


def structure(tree: Any) -> Any:
    """All about a pytree that its programs are compiled for."""
    leaves, treedef = jax.tree.flatten(tree)
    return treedef, tuple((leaf.shape, leaf.dtype) for leaf in leaves)
