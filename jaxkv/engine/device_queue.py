"""The caches and the queues on the devices, as one mutable object."""

from collections.abc import Sequence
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
from jaxkv.engine.programs import Planned, Report
from jaxkv.identity.flat import FlatModel
from jaxkv.replicas import Replicas
from jaxkv.sampling.settings import Stages
from jaxkv.scheduler.queue import Sizes, usual_token_budget, usual_token_capacity
from jaxkv.scheduler.requests import Requests
from jaxkv.scheduler.shapes import count_weights

STEPS_AT_ONCE = 16  # In the program that has the whole loop.


class DeviceQueue:
    """Owns the cache that it is given. Each method runs the same programs on every replica.

    An argument that differs between the replicas is a list.

    Args:
      drafter: Each replica gets a copy of it.
      tiers: The host tiers behind the caches, or None. They are emptied when the caches change.
    """

    def __init__(
        self,
        model: FlatModel,
        replicas: Replicas,
        compiler: Compiler,
        token_budget: int | None,
        drafter: Any = None,
        tiers: Any = None,
    ) -> None:
        self.replicas, self.compiler, self.token_budget = replicas, compiler, token_budget
        self.model, self.weights = model, count_weights(model)
        self.tuning = tuning_for(replicas.placement.platform)
        self.sizes: Any = None
        self.form, self.vector_room = PLAIN, 0
        self._has_extras: bool | None = None
        self.first_drafter, self.tiers = drafter, tiers
        self._most_guesses = 0 if drafter is None else drafter.max_tokens
        self.drafter: Any = None  # As the replicas have it. It outlives their caches.
        self.is_drafting = False  # It lasts, as guesses that were chosen must also be checked.
        self.checks_guesses = True  # False for a model that may not be able to.
        self.forks = False  # Whether siblings may come. Their code takes a second to compile.
        self._constants: dict[Any, jax.Array] = {}
        self.drop_cache()

    def drop_cache(self) -> None:
        self.cache: Any = None
        self.stages: Stages | None = None  # None until there is a queue.
        self._queue: Any = None
        self._sampler: Any = None
        self._guesses: Any = None
        self._vectors: Any = None
        self.prepared: set[Any] = set()  # What has been set to compile ahead of its use.
        self._is_settled = True
        if self.tiers is not None:
            self.tiers.clear()

    def use_cache(self, cache: Cache, rows: int) -> None:
        """Gives each replica this cache, of whose slots it may use so many, and no queue."""
        self.drop_cache()
        budget = self._budget(rows)
        rows, tokens = min(rows, budget), usual_token_capacity(cache.config, 2 * rows)
        sizes = Sizes(cache.config, max(4 * rows, 256), tokens, rows, budget, scores=True)
        sizes = sizes._replace(guesses=self._most_guesses, has_host=self.tiers is not None)
        cache = cache.replace(tapes=())  # Those of a step that was released and never committed.
        if sizes != self.sizes:
            self.forget_programs()
        self.sizes, self.cache = sizes, self.replicas.copy_to_each(self.compiler.at_home(cache))
        if self.tiers is not None:
            self.tiers.attach(self.cache, self.replicas)
        if self.drafter is None and self.first_drafter is not None:
            self.drafter = self.replicas.replicate(self.first_drafter, self.compiler.home)

    def use_model(self, model: FlatModel) -> None:
        if structure(model) != structure(self.model):
            self.forget_programs()
        self.model, self.weights = model, count_weights(model)

    def forget_programs(self) -> None:
        self.compiler.forget()
        self.prepared.clear()
        self._has_extras = None

    @property
    def has_extras(self) -> bool:
        if self._has_extras is None:
            cache = abstract_cache(self.sizes.config, self.replicas.placement)
            self._has_extras = has_extras(self.model, cache, self.form)
        return self._has_extras

    def switch_model(self, identity: Identity) -> None:
        arguments = self.cache, None, None, jax.tree.map(self.to_all, identity)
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
        self.run(programs.extend, stages=stages)
        self.stages = stages

    def append(self, chunks: Sequence[tuple[Requests, np.ndarray]]) -> None:
        self.run(programs.append, *self.replicas.to_each(chunks))

    def add_vectors(self, chunks: Sequence[tuple[np.ndarray, Vectors]]) -> None:
        self.run(programs.add_vectors, *self.replicas.to_each(chunks))

    def compact(self) -> None:
        self.run(programs.compact)

    def remove(self, ids: Sequence[Sequence[int]]) -> None:
        padded = [
            np.array([*own, *[NONE] * (self.sizes.capacity - len(own))], np.int32) for own in ids
        ]
        self.run(programs.remove, self.replicas.to_each(padded))

    def start(self) -> Planned:
        """Starts all that can start."""
        return Planned(*self.replicas.from_each(self.run(programs.start, forks=self.forks)).T)

    @property
    def queue_with_vectors(self) -> Any:
        """For a program that only reads it."""
        return self._queue.replace(vectors=self._vectors)

    def settle(self) -> None:
        """Releases the sequences of the entries that have ended or were removed."""
        if not self._is_settled:
            self.run(programs.start, forks=self.forks)

    def run_loop(self, rows: int, steps: int) -> Report:
        """Runs up to so many steps in one program. No entry may score, or shape its logits."""
        self.run(programs.run_loop, self.model, self.to_all(steps), rows=rows)
        self.is_drafting = self.drafter is not None
        return self.report(STEPS_AT_ONCE * self.step_width)

    def report(self, width: int, extras: Any = None) -> Report:
        return self.run(programs.report, extras, variant=extras is None, width=width)

    def _budget(self, rows: int, run: int = 0) -> int:
        return self.token_budget or usual_token_budget(self.replicas.placement.platform, rows, run)

    @property
    def step_width(self) -> int:
        """The most tokens that a step gives one sample."""
        return self._most_guesses + 1

    def to_all(self, value: Any) -> Any:
        dtype = getattr(value, "dtype", np.int32)
        return self.replicas.to_each([np.asarray(value, dtype)] * self.replicas.count)

    def constant(self, rows: tuple[Any, ...], dtype: Any) -> jax.Array:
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
        if self.tiers is not None and program is programs.start:
            queue = queue.replace(host=self.tiers.state)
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
        if queue.host is not None:
            self.tiers.state, queue = queue.host, queue.replace(host=None)
        self._queue = queue

    def prepare(
        self,
        program: Program,
        *arguments: Any,
        draft: Any = None,
        variant: Any = None,
        **static: Any,
    ) -> Any:
        state, variant = self._state_for(program, draft, variant)
        return self.compiler.prepare(program, *state, *arguments, variant=variant, **static)

    def run(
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
            self._is_settled = program is programs.start or (
                program is programs.run_loop and self.tiers is None
            )
        return result


def structure(tree: Any) -> Any:
    """All about a pytree that its programs are compiled for."""
    leaves, treedef = jax.tree.flatten(tree)
    return treedef, tuple((leaf.shape, leaf.dtype) for leaf in leaves)
