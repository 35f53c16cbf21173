"""A cache and a queue on each data-parallel replica of a mesh, updated in place."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

import jaxkv
from jaxkv import Cache, CacheConfig, Finish, Step, scheduler
from jaxkv.config import groups_of
from jaxkv.models import Decoder
from jaxkv.scheduler.queue import usual_token_budget

REPLICA_AXIS, HEAD_AXIS = "replica", "model"
_STEPS_PER_TURN = 16  # After so many, samples that have ended are handed out, and others join.


class Request(NamedTuple):
    """A prompt, and how its samples are drawn."""

    prompt: np.ndarray  # int32[T]
    max_new_tokens: np.int32
    is_random: np.bool_  # If not, it is greedy.
    top_k: np.int32
    top_p: np.float32
    stop_tokens: np.ndarray  # int32[stops]
    key: np.ndarray  # uint32[2]


@dataclasses.dataclass(frozen=True)
class Layout:
    """What programs are compiled for. `config` is that of one replica."""

    mesh: Mesh
    config: CacheConfig

    @property
    def replicas(self) -> int:
        return self.mesh.shape[REPLICA_AXIS]

    @property
    def capacity(self) -> int:
        """A queue holds a sample that runs in each slot, and one that waits to take its place."""
        return 2 * self.config.max_seqs


class Replicas:
    """The replicas' caches and queues, stacked on a first axis that is split over the mesh."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._cache, self._queue = _empty(layout)

    def submit(self, replica: int, request: Request, n: int) -> list[int]:
        """The ids of `n` samples, for which that replica's queue must have room."""
        lengths = np.full((self.layout.replicas, 1), -1, np.int32)  # Padding, for all the others.
        lengths[replica] = length = len(request.prompt)
        prompt = np.pad(request.prompt, (0, self.layout.config.max_seq_len - length))
        padded = request._replace(prompt=prompt)
        self._queue, ids = _submit(self.layout, n, self._queue, lengths, padded)
        return np.asarray(ids)[replica, 0].tolist()

    def turn(self, model: Decoder, temperature: float, ids: np.ndarray) -> scheduler.Samples:
        """Runs some steps, reads `ids[replicas, capacity]`, and removes those that have ended."""
        state = self._cache, self._queue
        (self._cache, self._queue), samples = _turn(
            self.layout, state, ids, model, np.float32(temperature)
        )
        return jax.device_get(samples)


def _head_axis(layout: Layout) -> str | None:
    """KV heads that cannot be shared out evenly are whole on each device, as their weights are."""
    heads = groups_of(layout.config).specs[0].page_shape.heads
    return None if heads % layout.mesh.shape[HEAD_AXIS] else HEAD_AXIS


@functools.partial(jax.jit, static_argnums=0)
def _empty(layout: Layout) -> tuple[Cache, scheduler.Queue]:
    config, slots, capacity = layout.config, layout.config.max_seqs, layout.capacity
    cache = jaxkv.init(config, mesh=layout.mesh, head_axis=_head_axis(layout))
    # A batch's prompts come all at once and nobody waits for a first token, so steps are large.
    budget = max(usual_token_budget(cache.placement.platform, slots), 8 * slots)
    tokens = capacity * config.max_seq_len
    queue = scheduler.init(config, capacity, token_capacity=tokens, token_budget=budget)
    return _on_each_replica(layout, lambda _, state: state, (), (cache, queue))


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def _submit(
    layout: Layout, n: int, queue: scheduler.Queue, lengths: jax.Array, request: Request
) -> tuple[scheduler.Queue, jax.Array]:
    def submit(own: tuple[scheduler.Queue, jax.Array], request: Any) -> Any:
        queue, lengths = own
        return scheduler.submit(
            queue,
            request.prompt[None],
            lengths,
            request.max_new_tokens,
            n=n,
            sampling=jaxkv.Sampling(jnp.float32(request.is_random), request.top_k, request.top_p),
            key=jax.random.wrap_key_data(request.key, impl="threefry2x32"),
            stop_tokens=request.stop_tokens,
        )

    queue, ids = _on_each_replica(layout, submit, (queue, lengths), request)
    return queue, _for_the_host(layout, ids)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _turn(
    layout: Layout,
    state: tuple[Cache, scheduler.Queue],
    ids: jax.Array,
    model: Decoder,
    temperature: jax.Array,
) -> tuple[tuple[Cache, scheduler.Queue], scheduler.Samples]:
    def turn(own: Any, policy: Any) -> Any:
        (cache, queue), ids = own
        # New weights get new replicas, and the temperature changes no K or V.
        cache, queue = scheduler.advance(policy, cache, queue, _STEPS_PER_TURN, same_weights=True)
        samples = scheduler.read(queue, ids)
        ended = jnp.where(samples.finish == Finish.RUNNING, -1, ids)
        return scheduler.remove(cache, queue, ended), samples

    policy = jax.tree_util.Partial(_tempered, model, temperature)
    state, samples = _on_each_replica(layout, turn, (state, ids), policy)
    return state, _for_the_host(layout, samples)


def _tempered(
    model: Decoder, temperature: jax.Array, cache: Cache, step: Step
) -> tuple[Cache, jax.Array]:
    """Tunix's logprobs come after the temperature and before the cuts, so the model divides."""
    cache, logits = model(cache, step)
    # On a split vocabulary, the sampler would use collective permutes. Those can wait for every
    # device of the mesh, and so for ever once the replicas have taken different branches.
    return cache, jax.lax.with_sharding_constraint(logits / temperature, jax.P())


def _on_each_replica(layout: Layout, work: Callable[[Any, Any], Any], own: Any, shared: Any) -> Any:
    """`work(own, shared)`, where `own` and the results have a first axis of replicas."""

    def unstacked(own: Any, shared: Any) -> Any:
        results = work(jax.tree.map(lambda x: x[0], own), shared)
        return jax.tree.map(lambda x: x[None], results)

    return jax.shard_map(
        unstacked,
        mesh=layout.mesh,
        in_specs=(jax.P(REPLICA_AXIS), jax.P()),
        out_specs=jax.P(REPLICA_AXIS),
        axis_names={REPLICA_AXIS},
        check_vma=False,
    )(own, shared)


def _for_the_host(layout: Layout, tree: Any) -> Any:
    """`tree`, whole on every device, so that each process of a cluster can read it."""
    return jax.lax.with_sharding_constraint(tree, NamedSharding(layout.mesh, jax.P()))
