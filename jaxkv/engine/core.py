"""What an engine keeps from call to call: its caches, and which model their prefixes are of."""

import contextlib
import traceback
from typing import Any

import jax
import numpy as np

from jaxkv.blocks.latest_model import Identity
from jaxkv.cache.attachments import PLAIN, Form
from jaxkv.cache.state import Cache, abstract_cache, copy_arrays, init
from jaxkv.config import CacheConfig
from jaxkv.engine.device_queue import DeviceQueue
from jaxkv.engine.runner import Runner
from jaxkv.identity.asking import needs_attachments
from jaxkv.identity.flat import FlatModel
from jaxkv.identity.hashing import identify_for

_WARM_UP = 32  # Steps. A CPU takes about as long for them as to compile the decode step.


class Core:
    """A runner whose model and caches may be replaced while samples are under way.

    Attributes:
      stalled_at: Since when handles have waited because the weights were donated, or None.
    """

    def __init__(self, device: DeviceQueue, config: CacheConfig, identifies: bool) -> None:
        self.config, self.replicas, self.compiler = config, device.replicas, device.compiler
        self.runner, self._identifies = Runner(device, _WARM_UP), identifies
        self.stalled_at: float | None = None
        # The model's identity for requests of one form. It is found when first needed.
        self._identity: tuple[Form, Identity | None] | None = None
        self.runner.before_steps = self._bind if identifies else None

    def resize(self, config: CacheConfig, token_budget: int) -> None:
        """If the config is new, the caches are dropped, and running samples go on in new ones."""
        if config != self.config:
            self.runner.use_cache(None)
        self.config, self.runner.device.token_budget = config, token_budget

    def use_cache(self, cache: Cache) -> None:
        """Gives each replica this cache, which must hold no sequence, in place of its own."""
        if self._identifies and self._identity is None:
            with self.compiler.waiting():
                self._identity = self.identify(self.runner.device.model)
        self.runner.use_cache(cache, cache.config.max_seqs)
        self._switch_model()

    def identify(self, model: FlatModel) -> tuple[Form, Identity | None]:
        """For the latest requests' form, if it takes that. None if it waits for attachments."""
        cache = abstract_cache(self.config, self.replicas.placement)
        form = PLAIN if self._identity is None else self._identity[0]
        if form != PLAIN:
            try:
                return form, identify_for(form, model, cache)
            except Exception:
                if self.runner.handles:  # They could not go on.
                    raise
        try:
            return PLAIN, identify_for(PLAIN, model, cache)
        except Exception:
            if not needs_attachments(model, cache):
                raise
        return PLAIN, None

    def has_identity(self, identity: tuple[Form, Identity | None]) -> bool:
        if self._identity is None or self._identity[0] != identity[0]:
            return False
        return np.array_equal(jax.tree.leaves(self._identity[1]), jax.tree.leaves(identity[1]))

    def use_model(self, model: FlatModel, identity: tuple[Form, Identity | None]) -> None:
        """If its identity is new, the samples under way compute their tokens anew."""
        is_new = not self.has_identity(identity)
        self.runner.device.use_model(model)
        self._identity, self.stalled_at = identity, None
        if is_new and self.has_cache:
            with self.guarded():
                self.runner.vacate()
                self._switch_model()

    def _bind(self, form: Form) -> None:
        if self._identity is None or self._identity[0] != form.of_step:
            cache = abstract_cache(self.config, self.replicas.placement)
            with self.compiler.waiting():
                self._identity = form.of_step, identify_for(form, self.runner.device.model, cache)
            self._switch_model()

    def _switch_model(self) -> None:
        if self._identity is not None and self._identity[1] is not None:
            self.runner.device.switch_model(self._identity[1])

    @property
    def has_cache(self) -> bool:
        return self.runner.device.cache is not None

    def read_cache(self, replica: int = 0, vacates: bool = False) -> Cache:
        """A replica's cache, which no step consumes before the next call."""
        with self.guarded():
            self._ensure_cache()
            self.runner.vacate() if vacates else self.runner.settle()
        cache = self.replicas.take(self.runner.device.cache, replica)
        is_in_use = self.runner.handles and not vacates and self.replicas.count == 1
        return copy_arrays(cache) if is_in_use else cache

    def read_drafter(self) -> Any:
        """A copy of the replicas' drafters, which another engine's `use_drafter` can take."""
        return copy_arrays(self.runner.device.drafter)

    def use_drafter(self, drafter: Any) -> None:
        self.runner.device.drafter, self.runner.device.is_drafting = drafter, True

    @contextlib.contextmanager
    def guarded(self) -> Any:
        """For programs that consume the cache. Should one fail, the next call makes a new cache."""
        try:
            yield
        except Exception as error:
            self.runner.use_cache(None)
            self.runner.device.drafter = None
            traceback.clear_frames(error.__traceback__)  # They hold the pool.
            if not self._is_donated:
                for handle in list(self.runner.handles):
                    self.runner.end(handle, error)
            raise

    @property
    def _is_donated(self) -> bool:
        return any(weight.is_deleted() for weight in self.runner.device.model.weights)

    def _ensure_cache(self) -> None:
        if not self.has_cache:
            where = self.replicas.placement
            with self.compiler.waiting():
                cache = init(self.config, mesh=where.mesh, head_axis=where.head_axis)
            self.use_cache(cache)
