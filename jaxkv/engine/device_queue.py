"""The caches and the queues on the devices, as one mutable object."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv._xla.masked import NONE
from jaxkv._xla.tuning import tuning_for
from jaxkv.blocks.attachments import Vectors
from jaxkv.blocks.latest_model import Identity
from jaxkv.cache.attachments import PLAIN, Form
from jaxkv.cache.batching import Shape
from jaxkv.cache.state import Cache, abstract_cache
from jaxkv.engine import programs
from jaxkv.engine.compiler import Compiler, Program
from jaxkv.engine.probing import has_extras
from jaxkv.engine.programs import Report
from jaxkv.engine.replicas import Replicas
from jaxkv.identity.flat import FlatModel
from jaxkv.sampling.settings import Stages
from jaxkv.scheduler.planning import fits_room
from jaxkv.scheduler.queue import Sizes, usual_token_budget, usual_token_capacity
from jaxkv.scheduler.requests import Requests
from jaxkv.scheduler.shapes import StepKind, StepShapes, count_weights

STEPS_AT_ONCE = 16  # In the program that has the whole loop.

# Given the id in each row that gets a token, or NONE, and the logits: those that it is drawn from.
Process = Callable[[np.ndarray, jax.Array], jax.Array]


class DeviceQueue:
    """Owns the cache that it is given. Each method runs the same programs on every replica.

    An argument that differs between the replicas is a list. Only `step` waits for the device.

    Args:
      drafter: Each replica gets a copy of it.
      warm_up: A large model whose first step was a short one decodes so many steps in that shape,
        which is nearly as quick. Its text then flows while the decode step compiles. Its
        drafter starts only then.
    """

    def __init__(
        self,
        model: FlatModel,
        replicas: Replicas,
        compiler: Compiler,
        token_budget: int | None,
        drafter: Any = None,
        warm_up: int = 0,
    ) -> None:
        self.replicas, self.compiler, self.token_budget = replicas, compiler, token_budget
        self.model, self.weights = model, count_weights(model)
        self.tuning = tuning_for(replicas.placement.platform)
        self.sizes: Any = None
        self.form, self.vector_room = PLAIN, 0
        self._has_extras: bool | None = None
        self.first_drafter = drafter
        self._most_guesses = 0 if drafter is None else drafter.max_tokens
        self.drafter: Any = None  # As the replicas have it. It outlives their caches.
        self.is_drafting = False  # It lasts, as guesses that were chosen must also be checked.
        self.checks_guesses = True  # False for a model that may not be able to.
        self.forks = False  # Whether siblings may come. Their code takes a second to compile.
        self._serves_alone = False
        self._first_shape: Shape | None = None
        self._constants: dict[Any, jax.Array] = {}
        self._decodes, self._warm_up = 0, warm_up
        self.drop_cache()

    def drop_cache(self) -> None:
        self.cache: Any = None
        self.stages: Stages | None = None  # None until there is a queue.
        self._queue: Any = None
        self._sampler: Any = None
        self._guesses: Any = None
        self._vectors: Any = None
        self._prepared: set[Any] = set()
        self._is_settled = True

    def use_cache(self, cache: Cache, rows: int) -> None:
        """Gives each replica this cache, of whose slots it may use so many, and no queue."""
        self.drop_cache()
        budget = self._budget(rows)
        rows, tokens = min(rows, budget), usual_token_capacity(cache.config, 2 * rows)
        sizes = Sizes(
            cache.config, max(4 * rows, 256), tokens, rows, budget, True, self._most_guesses
        )
        cache = cache.replace(tapes=())  # Those of a step that was released and never committed.
        if sizes != self.sizes:
            self.forget_programs()
        self.sizes, self.cache = sizes, self.replicas.copy_to_each(self.compiler.at_home(cache))
        if self.drafter is None and self.first_drafter is not None:
            self.drafter = self.replicas.replicate(self.first_drafter, self.compiler.home)

    def use_model(self, model: FlatModel) -> None:
        if structure(model) != structure(self.model):
            self.forget_programs()
        self.model, self.weights = model, count_weights(model)

    def forget_programs(self) -> None:
        self.compiler.forget()
        self._prepared.clear()
        self._has_extras = None

    @property
    def has_extras(self) -> bool:
        if self._has_extras is None:
            cache = abstract_cache(self.sizes.config, self.replicas.placement)
            self._has_extras = has_extras(self.model, cache, self.form)
        return self._has_extras

    def switch_model(self, identity: Identity) -> None:
        arguments = self.cache, None, None, jax.tree.map(self._to_all, identity)
        variant = jax.tree.structure(identity)
        self.cache = self.compiler.run(programs.switch_model, *arguments, variant=variant)[0]

    def serves(self, form: Form, vectors: int) -> bool:
        return self.form.join(form) == self.form and vectors <= self.vector_room

    def reset(self, stages: Stages, form: Form, vectors: int) -> None:
        """Replaces the queue, which must hold no sequence, by an empty one for such requests."""
        self._queue = self._sampler = self._vectors = None
        sizes = self.sizes._replace(token_budget=self._budget(self.sizes.rows, form.run))
        if (sizes, form, vectors) != (self.sizes, self.form, self.vector_room):
            self.sizes, self.form, self.vector_room = sizes, form, vectors
            self.forget_programs()
        made = self.compiler.run(
            programs.empty,
            None,
            None,
            None,
            sizes=sizes,
            stages=stages,
            form=form,
            room=max(vectors, 1),
        )
        self._keep_queue(made[1])
        self._sampler, self.stages = made[2], stages

    def extend(self, stages: Stages) -> None:
        self._run(programs.extend, stages=stages)
        self.stages = stages

    def append(self, chunks: Sequence[tuple[Requests, np.ndarray]]) -> None:
        self._run(programs.append, *self.replicas.to_each(chunks))

    def add_vectors(self, chunks: Sequence[tuple[np.ndarray, Vectors]]) -> None:
        self._run(programs.add_vectors, *self.replicas.to_each(chunks))

    def compact(self) -> None:
        self._run(programs.compact)

    def remove(self, ids: Sequence[Sequence[int]]) -> None:
        padded = [
            np.array([*own, *[NONE] * (self.sizes.capacity - len(own))], np.int32) for own in ids
        ]
        self._run(programs.remove, self.replicas.to_each(padded))

    def settle(self) -> None:
        """Releases the sequences of the entries that have ended or were removed."""
        if not self._is_settled:
            self._run(programs.start, forks=self.forks)

    def run_loop(self, rows: int, steps: int) -> Report:
        """Runs up to so many steps in one program. No entry may score, or shape its logits."""
        self._run(programs.run_loop, self.model, self._to_all(steps), rows=rows)
        self.is_drafting = self.drafter is not None
        return self._report(STEPS_AT_ONCE * self._step_width)

    def prepare(self, rows: int, tokens: int) -> None:
        """Starts to compile what `step` needs to prefill so many tokens, the slowest first."""
        if (rows, self.stages) not in self._prepared:
            self._prepared.add((rows, self.stages))
            shapes = self._shapes(rows)
            shape = self._choose_shape(shapes, StepKind.PREFILL, tokens)
            step, output, extras = self._prepare_forward(shape, shapes)
            self._prepare(programs.start, forks=self.forks)
            self._prepare(programs.record, output, None, variant=(False, False))
            self._prepare(programs.report, extras, variant=extras is None, width=self._step_width)
            self._prepare(programs.close_step, step)

    def step(self, rows: int, deliver: Callable[[Report], Any], process: Process | None) -> bool:
        """Starts all that can start, and runs a step in its phases. Says if there was one.

        It delivers a report of the step, and others before it if `process` is called again.
        """
        planned = self.replicas.from_each(self._run(programs.start, forks=self.forks))
        kinds, tokens, guesses = planned.T
        if not tokens.any():
            deliver(self._report(self._step_width))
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
            for other in [each for each in shapes.generating if each not in self._prepared][:1]:
                self._prepare_forward(other, shapes)
        self._first_shape = self._first_shape or (None if scores else shape)
        self._decodes += kind == StepKind.DECODE

        most = np.where(joins, shape.tokens or self.sizes.token_budget, 0)
        limits = tuple((int(own), shape.is_tentative) for own in most)
        step = self._run(programs.open_step, self._constant(limits, np.int32))
        draft = shape if shape.is_tentative else None
        output = self._run(
            programs.forward, self.model, step, draft=draft, shape=shape, scores=scores
        )
        extras = [output.extras]

        def report(width: int = self._step_width) -> None:
            deliver(self._report(width, extras.pop() if extras else None))

        self._record(output._replace(tapes=(), extras=None), draft, report, process)
        report(max(self.sizes.token_budget * scores, self._step_width))
        is_warming_up = bool(shapes.shorter) and self._decodes < self._warm_up
        self.is_drafting |= self.drafter is not None and not is_warming_up and not scores
        if scores or not self.is_drafting:
            self._run(programs.close_step, step)
        else:
            self._close_and_propose(self._run, step, output, shapes)
        return True

    def _close_and_propose(self, call: Any, step: Any, output: Any, shapes: StepShapes) -> None:
        """`call` is `_run` or `_prepare`."""
        room = self._constant((shapes.room,) * self.replicas.count, np.float32)
        draft, vocab = shapes.draft if output.tapes else None, output.logits.shape[-1]
        call(programs.close_and_propose, step, output.tapes, room, draft=draft, vocab=vocab)

    def _record(
        self,
        output: Any,
        draft: Shape | None,
        report: Callable[[], None],
        process: Process | None,
    ) -> None:
        scores = output.scores is not None
        if process is None:
            return self._run(programs.record, output, None, draft=draft, variant=(scores, False))
        # A processor must see each token before it shapes the logits of the next.
        for nth in range(draft.num_logits if draft else 1):
            ready, logits = self.replicas.from_each(self._run(programs.ready_ids)), output.logits
            if nth and (ready == NONE).all():
                break
            if nth:
                report()
            if draft:
                logits = self._run(programs.next_logits, output, draft=draft)
            one_each, processed = (
                output._replace(logits=logits, guess_logits=None),
                process(ready, logits),
            )
            self._run(programs.record, one_each, processed, draft=draft, variant=(scores, True))

    def _report(self, width: int, extras: Any = None) -> Report:
        return self._run(programs.report, extras, variant=extras is None, width=width)

    def _budget(self, rows: int, run: int = 0) -> int:
        return self.token_budget or usual_token_budget(self.replicas.placement.platform, rows, run)

    @property
    def _step_width(self) -> int:
        """The most tokens that a step gives one sample."""
        return self._most_guesses + 1

    def _shapes(self, rows: int) -> StepShapes:
        sizes = self.sizes if self.checks_guesses else self.sizes._replace(guesses=0)
        return StepShapes.of(sizes, rows, self.weights, self.replicas.placement.platform)

    def _choose_shape(self, shapes: StepShapes, kind: int, tokens: int) -> Shape:
        """The quickest for so many tokens, but the first tokens wait for one shape alone.

        A first prompt of 9 tokens takes the shape of 16, and so does its warm-up. One of 300 takes
        that of 128 three times, though its last 44 tokens would later take three steps of 16. The
        choice never depends on which program is ready, as a shape shows in the logits' last bits.
        """
        if not shapes.shorter or kind >= StepKind.SCORE_LAST:
            return shapes.by_kind[kind]
        may_split = not self.form.run  # A bidirectional run must stay in one step.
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
        is_cold = not self._decodes and self.cache.states is None
        return first if is_cold and first == shapes.by_kind[StepKind.PREFILL] else prefill

    def _prepare_forward(self, shape: Shape, shapes: StepShapes) -> tuple[Any, Any, Any]:
        self._prepared.add(shape)
        step = self._prepare(programs.open_step, self._to_all([0, 0]))
        prepare = functools.partial(self._prepare, draft=shape if shape.is_tentative else None)
        output = prepare(programs.forward, self.model, step, shape=shape, scores=False)
        output, extras = output._replace(extras=None), output.extras
        if shape.is_tentative:
            prepare(programs.record, output._replace(tapes=()), None, variant=(False, False))
            for each in output, output._replace(tapes=()):
                self._close_and_propose(self._prepare, step, each, shapes)
        return step, output, extras

    def _to_all(self, value: Any) -> Any:
        dtype = getattr(value, "dtype", np.int32)
        return self.replicas.to_each([np.asarray(value, dtype)] * self.replicas.count)

    def _constant(self, rows: tuple[Any, ...], dtype: Any) -> jax.Array:
        """An argument that recurs, with a row for each replica. It goes to the device only once."""
        if (rows, dtype) not in self._constants:
            self._constants[rows, dtype] = jnp.asarray(self.replicas.to_each(np.array(rows, dtype)))
        return self._constants[rows, dtype]

    def _state_for(self, program: Program, draft: Shape | None, variant: Any) -> tuple[Any, Any]:
        """The parts of the state that a program needs, and what tells their structures apart.

        `draft` is the step's shape, if it checks guesses.
        """
        cache = None if program in programs.WITHOUT_CACHE else self.cache
        queue, variant = self._queue, (draft, variant)
        if self._guesses is not None and (draft or program in programs.WITH_GUESSES):
            queue = queue.replace(guesses=self._guesses)
        if self._vectors is not None and program in programs.WITH_VECTORS:
            queue = queue.replace(vectors=self._vectors)
        if program in programs.WITHOUT_SAMPLER:
            return (cache, queue, None), variant
        if program is programs.close_and_propose:
            return (cache, queue, self.drafter), variant
        sampler = self._sampler._replace(
            drafter=self.drafter if program is programs.run_loop else None
        )
        return (cache, queue, sampler), (self.stages, variant)

    def _keep_queue(self, queue: Any) -> None:
        if queue.guesses is not None:
            self._guesses, queue = queue.guesses, queue.replace(guesses=None)
        if queue.vectors is not None:
            self._vectors, queue = queue.vectors, queue.replace(vectors=None)
        self._queue = queue

    def _prepare(
        self,
        program: Program,
        *arguments: Any,
        draft: Any = None,
        variant: Any = None,
        **static: Any,
    ) -> Any:
        state, variant = self._state_for(program, draft, variant)
        return self.compiler.prepare(program, *state, *arguments, variant=variant, **static)

    def _run(
        self,
        program: Program,
        *arguments: Any,
        draft: Any = None,
        variant: Any = None,
        **static: Any,
    ) -> Any:
        state, variant = self._state_for(program, draft, variant)
        outputs = self.compiler.run(program, *state, *arguments, variant=variant, **static)
        cache, queue, sampler, result = outputs
        self.cache = cache or self.cache
        self._keep_queue(queue)
        if program is programs.close_and_propose:
            self.drafter = sampler
        elif program is programs.run_loop:
            self.drafter, self._sampler = sampler.drafter, sampler._replace(drafter=None)
        elif sampler is not None:
            self._sampler = sampler
        if program is not programs.report:
            self._is_settled = program in (programs.start, programs.run_loop)
        return result


@jax.jit
def copy_arrays(tree: Any) -> Any:
    """The caller's arrays must outlive a program that they would be donated to."""
    return jax.tree.map(jnp.copy, tree)


def structure(tree: Any) -> Any:
    """All about a pytree that its programs are compiled for."""
    leaves, treedef = jax.tree.flatten(tree)
    return treedef, tuple((leaf.shape, leaf.dtype) for leaf in leaves)
