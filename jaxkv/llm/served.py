"""An `LLM`'s model in its engine: following its changes, and saving and restoring its prefixes."""

import functools
import os
import threading
import warnings

import jax
import numpy as np

import jaxkv
from jaxkv import Cache, CacheConfig
from jaxkv.cache.attachments import Form
from jaxkv.cache.state import abstract_cache
from jaxkv.engine.thread import Engine, Worker
from jaxkv.identity.asking import needs_attachments
from jaxkv.identity.hashing import COMPILES_ANEW
from jaxkv.llm.speculation import Speculate, choose_drafter, gains_by_guesses, is_auto
from jaxkv.llm.weights import Weights
from jaxkv.placement import device_of, free_bytes, from_first_process
from jaxkv.replicas import Replicas
from jaxkv.saving.restoring import read_fingerprint, restore_left_out
from jaxkv.saving.writing import save_together


class ServedModel:
    """Any thread may call it. All that touches a device is done by the engine's."""

    def __init__(
        self,
        weights: Weights,
        config: CacheConfig,
        replicas: Replicas,
        token_budget: int | None,
        speculate: Speculate,
        host_config: CacheConfig | None,
    ) -> None:
        self.weights, self.config, self._replicas = weights, config, replicas
        self._abstract_cache = abstract_cache(config, replicas.placement)
        self._vocab_size = self._probe(weights)
        self.token_budget = token_budget
        drafter = choose_drafter(speculate, weights.model, replicas.placement.platform)
        self._guesses_unasked = is_auto(speculate) and drafter is not None
        self.engine = Engine(
            weights.flat, config, replicas, token_budget, drafter=drafter, host_config=host_config
        )
        # Callers alone take it, so that one of them takes up a change. A signal may re-enter it.
        self._lock = threading.RLock()

    @property
    def cache(self) -> Cache:
        return self.engine.call("cache", Worker.read_cache)

    def check_form(self, form: Form) -> int:
        """The vocabulary's size. A form that the model cannot take raises here, in no batch."""
        self._vocab_size = self.weights.vocab_size(self._abstract_cache, form.of_step)
        return self._vocab_size

    def follow_model(self) -> None:
        """Takes up what has changed in place, as under an optimizer of NNX."""
        with self._lock:
            if not self.weights.is_current:
                self.use_model(self.weights.model)

    def use_model(self, model: object) -> None:
        """Runs this model, as it is now, from the next step on. One that is unfit is refused."""
        with self._lock:
            if self.engine.call("model", functools.partial(self._replace_weights, model)):
                warnings.warn(COMPILES_ANEW, stacklevel=3)

    def save(self, path: str | os.PathLike[str]) -> None:
        def save(worker: Worker) -> None:
            read = functools.partial(worker.read_cache, vacates=True)
            caches = [functools.partial(read, replica) for replica in range(self._replicas.count)]
            save_together(path, caches, self.weights.fingerprint(), worker.runner.device.tiers)

        self.follow_model()
        self.engine.call("save", save)

    def restore(self, path: str | os.PathLike[str]) -> None:
        def restore(worker: Worker) -> None:
            fingerprint = self.weights.fingerprint(like=(theirs := read_fingerprint(path)))
            where = self._replicas.placement
            if worker.has_cache and theirs == fingerprint and not self._has_room_for_a_pool():
                worker.runner.use_cache(None)
            cache = jaxkv.restore(
                path,
                self.config,
                fingerprint=fingerprint,
                mesh=where.mesh,
                head_axis=where.head_axis,
            )
            cache = jaxkv.release(cache, np.arange(self.config.max_seqs))
            # The tiers give up what they have only now that the file has matched its checksums.
            with worker.guarded():
                worker.use_cache(cache)
            if (device := worker.runner.device).tiers is not None:
                state = restore_left_out(path, cache, fingerprint, device.tiers.store)
                device.cache = device.tiers.use_state(device.cache, state, worker.compiler.home)

        self.follow_model()
        self.engine.call("restore", restore)

    def _probe(self, weights: Weights) -> int | None:
        """The model's vocabulary, or None if only a call with attachments can show that."""
        try:
            return weights.vocab_size(self._abstract_cache)
        except Exception:
            if not needs_attachments(weights.flat, self._abstract_cache):
                raise
        return None

    def _has_room_for_a_pool(self) -> bool:
        where, leaves = self._replicas.placement, jax.tree.leaves(self._abstract_cache)
        free = free_bytes(device_of(where.mesh))
        needed = sum(leaf.size * leaf.dtype.itemsize for leaf in leaves) // where.shards
        return bool(from_first_process(np.bool_(free is None or free > 1.1 * needed), where.mesh))

    def _replace_weights(self, model: object, worker: Worker) -> bool:
        """Says if it compiles anew only because the model is no pytree."""
        old = self.weights
        new = Weights(model, self.config.layers, self._replicas, old)
        if len({self._vocab_size, vocab_size := self._probe(new)} - {None}) > 1:
            raise ValueError(
                f"the model must have a vocabulary of {self._vocab_size}, got {vocab_size}"
            )
        new.check_alive()
        identity = worker.identify(new.flat)
        loses_programs = not new.flat.skeleton.keeps_programs and worker.has_cache
        is_same = model is old.model and worker.has_identity(identity)
        if loses_programs and is_same and not old.is_donated:
            return False  # Nothing that it closes over has changed, so its programs still serve.
        self.weights = new
        suits = gains_by_guesses(model, self._replicas.placement.platform)
        worker.runner.device.checks_guesses = suits or not self._guesses_unasked
        worker.use_model(new.flat, identity)
        return loses_programs
