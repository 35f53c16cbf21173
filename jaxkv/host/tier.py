"""`HostTier`: host memory behind a pool, for a loop of one's own."""

from typing import Any

import jax
import numpy as np

from jaxkv.blocks.finding import PromptReader
from jaxkv.blocks.transfers import Prompt, hold, let_go
from jaxkv.cache.arguments import checked_salt, int_array
from jaxkv.cache.attachments import Embeddings, checked_attachments
from jaxkv.cache.state import Cache, checked_concrete, copy_arrays
from jaxkv.checks import parse_bytes
from jaxkv.config import MAX_INDEX, CacheConfig, checkpoint_count
from jaxkv.host.offloading import Offloader
from jaxkv.host.store import tier_config
from jaxkv.replicas import Replicas


class HostTier:
    """Copies of blocks and checkpoints in the host's memory, so that prefixes outlive eviction.

    Call `fetch` before prompts run, and `spill` after they are released. Both run outside `jit`. A
    prefix comes back bit for bit, and only for the salt and the model that it was made with. The
    tier knows nothing of `keep`.

    A tier serves one cache. It forgets all that it has when it meets another, or that one after an
    `invalidate`. It is mutable, and belongs to one thread. On a mesh of several processes, each
    makes the same calls and has a whole copy.

    Args:
      config: The cache's.
      bytes: The most that its K, V and checkpoints take: a number, or text such as "8GiB". They are
        allocated as they are written.

    Attributes:
      num_blocks, num_checkpoints: What it has room for.
      nbytes: What those take.
    """

    def __init__(self, config: CacheConfig, bytes: int | float | str) -> None:
        if not isinstance(config, CacheConfig):
            raise TypeError(f"config must be a CacheConfig, got {type(config).__name__}")
        own = tier_config(config, parse_bytes(bytes, "bytes"))
        self._config, self._offloader = config, Offloader(own)
        self.num_blocks, self.num_checkpoints = own.num_blocks, checkpoint_count(own)
        self.nbytes = self._offloader.store.nbytes
        self._owner: Any = None

    def __repr__(self) -> str:
        blocks, checkpoints = self._offloader.occupancy[0].tolist()
        more = f", {checkpoints:,} of {self.num_checkpoints:,} checkpoints"
        return (
            f"HostTier({blocks:,} of {self.num_blocks:,} blocks{more * bool(self.num_checkpoints)})"
        )

    def spill(self, cache: Cache) -> None:
        """Copies out the cached blocks and checkpoints that it lacks, in the order of eviction.

        A full tier gives up its oldest for them, but no more than half of all that it has. Trimmed
        blocks and checkpoints that the pool would evict first are left out.
        """
        self._attach(cache, "spill")
        self._spill(cache, MAX_INDEX, MAX_INDEX)

    def fetch(
        self,
        cache: Cache,
        prompts: Any,
        lengths: Any,
        salt: Any = None,
        *,
        inputs: Any = None,
        embeddings: Embeddings | None = None,
        donate: bool = False,
    ) -> Cache:
        """The cache, with all that these prompts can hit among its newest cached blocks.

        What they evict is spilled first. Prompts are served in order, while there is room.
        As with `lookup`, the prefixes are those of the model that the cache last ran, and a length
        that `admit` would refuse finds nothing.

        Args:
          cache: It stays usable, so the pool is copied if anything comes back.
          prompts, lengths, salt, inputs, embeddings: As for `lookup`.
          donate: Whether to consume `cache`, and write into its pool.
        """
        self._attach(cache, "fetch")
        longest, offloader = self._config.max_seq_len, self._offloader
        prompts = np.asarray(int_array("prompts", prompts, ("B", "T")))
        lengths = np.asarray(int_array("lengths", lengths, (len(prompts),)))
        salts = np.asarray(checked_salt(salt, len(prompts)))
        attached = checked_attachments(inputs, embeddings, len(prompts), longest)
        by_row = jax.device_get(attached._replace(vectors=None))
        held, owns_storage = [], donate
        if not donate:
            cache = cache.replace(block_state=copy_arrays(cache.block_state))

        for row in np.flatnonzero((lengths > 0) & (lengths <= min(prompts.shape[1], longest))):
            own = jax.tree.map(lambda x, row=row: x[[row]], (lengths, salts, by_row))
            tokens = np.pad(prompts[row, : lengths[row]], (0, longest - lengths[row]))[None]
            source = tokens, *own[:2], own[2]._replace(vectors=attached.vectors)
            cache, found = offloader.survey(cache, _read_prompt, source)
            if found.missing.any():
                self._spill(cache, *found.missing[0])
                if not owns_storage:
                    cache, owns_storage = copy_arrays(cache), True
                cache, found = offloader.fetch(cache, _read_prompt, source, [MAX_INDEX])
            cache = offloader.change_holds(cache, hold, found.present)
            held.append(found.present)
        for present in reversed(held):
            cache = offloader.change_holds(cache, let_go, present)
        return cache

    def _spill(self, cache: Cache, blocks: int, checkpoints: int) -> None:
        config = self._config
        most = min(config.num_blocks, self.num_blocks), checkpoint_count(config)
        self._offloader.spill(cache, [[blocks, checkpoints]], 0, most)

    def _attach(self, cache: Cache, caller: str) -> None:
        state = checked_concrete(cache, f"HostTier.{caller}").block_state
        if cache.config != self._config:
            raise ValueError(
                f"the cache must have the tier's config, {self._config}, got {cache.config}"
            )
        owner = cache.placement, state.key.sharding.device_set, np.asarray(state.key).tobytes()
        if owner != self._owner or self._offloader.state is None:
            self._offloader.clear()
        self._offloader.attach(cache, Replicas(cache.placement))
        self._owner = owner


def _read_prompt(config: CacheConfig, source: Any) -> Prompt:
    tokens, length, salt, attached = source
    return Prompt(PromptReader.padded(tokens, config.block_size, attached), length, salt)
