"""Spilling and fetching: the device decides what moves, and the host moves it."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxkv._xla.masked import NONE
from jaxkv.attention import Pages, export_blocks, import_blocks
from jaxkv.blocks import transfers
from jaxkv.blocks.state import BlockState, Copies
from jaxkv.blocks.transfers import Prompt, Transfer
from jaxkv.cache.state import Cache
from jaxkv.config import CacheConfig, block_bytes, groups_of, state_bytes
from jaxkv.host.chunks import pad_rows, rows_per_chunk, storage_spec
from jaxkv.host.store import HostStore
from jaxkv.layers import PagedLayer
from jaxkv.recurrent import StatePool
from jaxkv.replicas import Replicas

Reader = Callable[[CacheConfig, Any], Prompt]  # Makes the prompt inside a program, from a pytree.


class Offloader:
    """A host tier behind the cache of each replica. Arguments and results have a row for each.

    Attributes:
      state: The tiers' bookkeeping, on the devices. None while they are empty.
      occupancy: `int[replicas, 2]`: their blocks and checkpoints.
    """

    def __init__(self, config: CacheConfig, replicas: int = 1) -> None:
        self.store, self.count = HostStore(config, replicas), replicas
        self.clear()

    def clear(self) -> None:
        self.state: Any = None
        self.occupancy = np.zeros((self.count, 2), np.int32)

    def attach(self, cache: Cache, replicas: Replicas) -> None:
        """Readies the tiers for this cache. What they have must have been made under its key."""
        self._replicas = replicas
        self._own = replicas.sharding() if self.count > 1 else replicas.placement.sharding()
        self._whole = replicas.placement.sharding()
        if self.state is None:
            empty = self._jit(_empty, self._own, config=self.store.config)
            self.state = empty(cache.block_state)

    def spill(self, cache: Cache, soon: Any, ahead: int, most: tuple[int, int]) -> Cache:
        """See `transfers.spill`. The cache comes back with the tiers' occupancy, and no more."""
        plan = self._jit(
            _plan_spill, (self._own, self._own, self._whole), (1,), ahead=ahead, most=most
        )
        state, self.state = self.state, None  # If this is interrupted, the tiers are empty.
        state, on_host, result = plan(cache.block_state, state, self._to_each(soon))
        transfer, occupancy = self._replicas.from_each(result)
        self._copy_out(cache, transfer)
        self.state, self.occupancy = state, occupancy
        return cache.replace(block_state=cache.block_state.replace(on_host=on_host))

    def survey(self, cache: Cache, read: Reader, source: Any) -> tuple[Cache, Any]:
        """A `fetch` of nothing, which says what is missing. It consumes only the bookkeeping."""
        return self._plan_fetch(cache, read, source, np.zeros(self.count))

    def change_holds(self, cache: Cache, program: Any, present: Any) -> Cache:
        """Runs `transfers.hold` or `let_go`. It consumes the bookkeeping."""
        run = self._jit(program, self._own, (0,))
        state = run(cache.block_state, jax.tree.map(self._to_each, present))
        return cache.replace(block_state=state)

    def fetch(self, cache: Cache, read: Reader, source: Any, most: Any) -> tuple[Cache, Any]:
        """See `transfers.fetch`. It consumes the cache, and gives the `Fetch` in NumPy."""
        cache, fetched = self._plan_fetch(cache, read, source, most)
        return self._copy_in(cache, fetched.transfer), fetched

    def compile_copies(self, cache: Cache) -> Cache:
        """Runs each program that copies once, on nothing, so that no request waits for it later."""
        nothing = np.full((self.count, 1), NONE, np.int32)
        transfer = Transfer(Copies(nothing, nothing), nothing, Copies(nothing, nothing))  # type: ignore[arg-type]
        self._copy_out(cache, transfer, least=1)
        return self._copy_in(cache, transfer, least=1)

    def use_state(self, cache: Cache, state: BlockState, home: Any) -> Cache:
        """Gives each tier this bookkeeping, whose blocks and checkpoints the store has."""
        self.state = self._replicas.replicate(state, home)
        on_host = self._jit(transfers.occupancy, self._own)(self.state)
        return cache.replace(block_state=cache.block_state.replace(on_host=on_host))

    def read_state(self, replica: int) -> BlockState:
        """One tier's bookkeeping, in NumPy."""
        whole = self._jit(_unchanged, self._whole)(self.state)
        return jax.tree.map(lambda leaf: leaf[replica], self._replicas.from_each(whole))

    def _plan_fetch(self, cache: Cache, read: Reader, source: Any, most: Any) -> tuple[Cache, Any]:
        plan = self._jit(_plan_fetch, (self._own, self._own, self._whole), (0, 1), read=read)
        state, self.state = self.state, None
        block_state, self.state, fetched = plan(
            cache.block_state, state, source, self._to_each(most)
        )
        return cache.replace(block_state=block_state), self._replicas.from_each(fetched)

    def _copy_out(self, cache: Cache, transfer: Any, least: int = 0) -> None:
        def exports() -> Iterator[tuple[Any, np.ndarray, Any]]:
            for spec, sources, targets in self._block_chunks(cache, transfer, least):
                export = self._jit(_export_blocks, self._whole, spec=spec)
                yield self.store.write_blocks, targets, export(cache.pages, self._to_each(sources))
            for sources, targets in self._checkpoint_chunks(cache, transfer, least):
                export = self._jit(_export_checkpoints, self._whole)
                yield self.store.write_states, targets, export(cache.states, self._to_each(sources))

        # The device gathers each chunk while the host stores the one before.
        pending = exports()
        chunk = next(pending, None)
        while chunk is not None:
            (write, targets, parts), chunk = chunk, next(pending, None)
            parts = self._replicas.from_each(jax.tree.leaves(parts))
            for replica in range(self.count):
                write(replica, targets[replica], [part[replica] for part in parts])

    def _copy_in(self, cache: Cache, transfer: Any, least: int = 0) -> Cache:
        pages, store = cache.pages, self.store
        states: Any = cache.states
        for spec, sources, targets in self._block_chunks(cache, transfer, least):
            parts = [store.read_blocks(replica, spec, ids) for replica, ids in enumerate(sources)]
            put = self._jit(_import_blocks, self._shardings(pages), (0,), spec=spec)
            # Waiting only now lets the host read one chunk ahead, and no more.
            arguments = self._to_each(targets), self._replicas.to_each(parts)
            pages = put(jax.block_until_ready(pages), *arguments)
        for sources, targets in self._checkpoint_chunks(cache, transfer, least):
            parts = [states.from_bytes(store.read_states(*own)) for own in enumerate(sources)]
            put = self._jit(_import_checkpoints, self._shardings(states), (0,))
            states = put(states, self._to_each(targets), self._replicas.to_each(parts))
        return cache.replace(pages=pages, states=states)

    def _block_chunks(
        self, cache: Cache, transfer: Any, least: int
    ) -> Iterator[tuple[PagedLayer, np.ndarray, np.ndarray]]:
        if cache.pages is None:
            return
        config = cache.config
        size = rows_per_chunk(block_bytes(config, "cpu"), config.num_blocks)
        specs = [storage_spec(config, group) for group in range(len(groups_of(config)))]
        for spec in dict.fromkeys(specs):
            has_spec = np.array([each == spec for each in specs])[transfer.groups]
            for chunk in _in_chunks(transfer.blocks, has_spec, size, least):
                yield spec, *chunk

    def _checkpoint_chunks(
        self, cache: Cache, transfer: Any, least: int
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        if self.store.config.num_checkpoints:
            size = rows_per_chunk(state_bytes(cache.config), cache.config.num_checkpoints or 0)
            yield from _in_chunks(transfer.checkpoints, True, size, least)

    def _to_each(self, rows: Any) -> Any:
        return self._replicas.to_each(np.asarray(rows, np.int32))

    def _shardings(self, storage: Any) -> Any:
        """Those that it has, in a form that can be hashed."""
        leaves, treedef = jax.tree.flatten(storage)
        return self._whole and _Shardings(treedef, tuple(leaf.sharding for leaf in leaves))

    def _jit(
        self, program: Any, shardings: Any, donated: tuple[int, ...] = (), **static: Any
    ) -> Any:
        shardings = self._whole and shardings
        jitted = _jit(program, self._replicas, shardings, donated, tuple(static))
        return functools.partial(jitted, **static)


class _Shardings(NamedTuple):
    treedef: Any
    leaves: tuple[Any, ...]


@functools.lru_cache(maxsize=256)
def _jit(
    program: Any, replicas: Replicas, shardings: Any, donated: tuple[int, ...], static: Any
) -> Any:
    if isinstance(shardings, _Shardings):
        shardings = shardings.treedef.unflatten(shardings.leaves)
    return jax.jit(
        replicas.spread(program),
        static_argnames=static,
        donate_argnums=donated,
        out_shardings=shardings,
        keep_unused=True,  # So that a result lies where the cache does, whatever it is made from.
    )


def _in_chunks(
    copies: Any, mask: Any, size: int, least: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The sources and targets under the mask, as `[replicas, size]` at a time, padded with NONE."""
    chosen = (copies.targets != NONE) & mask
    count = max(-(-chosen.sum(axis=1).max() // size), least)
    sources, targets = (
        np.stack(
            [pad_rows(own[row], count * size, NONE) for own, row in zip(ids, chosen, strict=True)]
        )
        for ids in copies
    )
    for start in range(0, count * size, size):
        yield sources[:, start : start + size], targets[:, start : start + size]


def _empty(like: BlockState, *, config: CacheConfig) -> BlockState:
    return BlockState.empty(config, like.pool.platform, like.key + 0)


def _unchanged(state: BlockState) -> BlockState:
    return state


def _plan_spill(
    state: BlockState, host: BlockState, soon: jax.Array, *, ahead: int, most: Any
) -> Any:
    host, transfer = transfers.spill(state, host, soon, ahead, most)
    return host, transfers.occupancy(host), (transfer, transfers.occupancy(host))


def _plan_fetch(
    state: BlockState, host: BlockState, source: Any, most: jax.Array, *, read: Reader
) -> Any:
    state, host, fetched = transfers.fetch(state, host, read(state.config, source), most)
    return state.replace(on_host=transfers.occupancy(host)), host, fetched


def _export_blocks(pages: Pages, blocks: jax.Array, *, spec: PagedLayer) -> Any:
    return export_blocks(pages, spec, blocks)


def _import_blocks(pages: Pages, blocks: jax.Array, parts: Any, *, spec: PagedLayer) -> Pages:
    return import_blocks(pages, spec, blocks, *parts)


def _export_checkpoints(states: StatePool, ids: jax.Array) -> Any:
    return states.take_rows(states.config.max_seqs + ids)


def _import_checkpoints(states: StatePool, ids: jax.Array, parts: Any) -> StatePool:
    return states.put_rows(states.config.max_seqs + ids, ids != NONE, parts)
