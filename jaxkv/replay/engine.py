"""Serves a trace's requests one after another, in compiled loops over the bookkeeping alone."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkv._xla.loops import fori_loop, sum_i32, when, while_loop
from jaxkv.blocks import endings, prefixes, steps, transfers
from jaxkv.blocks.attachments import NOTHING
from jaxkv.blocks.digest import LANES
from jaxkv.blocks.finding import PromptReader
from jaxkv.blocks.pool import Pool
from jaxkv.blocks.state import TOTALS, BlockState, exact_total
from jaxkv.config import CacheConfig, checkpoint_count, table_width
from jaxkv.host.store import MOST_CHECKPOINTS
from jaxkv.layers import LayerSpec
from jaxkv.placement import Placement
from jaxkv.replay.stand_ins import stand_in_config
from jaxkv.replay.trace import BATCH_REQUESTS, BATCH_TOKENS, Trace, TraceBatch

_CHUNK_BLOCKS = 512  # A prefill is trimmed after so many blocks, or sooner if the pool is small.
_STEP_BLOCKS = 16  # The blocks of one step. Padding costs time, and most prompts are short.
# Up to so many share one compiled program. An eviction looks at all that the program has room for.
_FEW_CHECKPOINTS = 1024

Sides = tuple[BlockState, Any]  # The pool's bookkeeping, and the host tier's or None.


class Outcome(NamedTuple):
    """The result of replaying a trace on a pool of one size."""

    num_blocks: int
    hit_tokens: int
    hit_rate: float  # Of all prompt tokens, those of the requests that were too large included.
    evictions: int
    too_large: int  # Requests that the pool cannot hold even alone. They are skipped.
    num_checkpoints: int
    host_blocks: int
    host_checkpoints: int


def replay(
    trace: Trace,
    layers: Sequence[LayerSpec],
    pool_sizes: Sequence[int],
    checkpoint_counts: Sequence[int] = (0,),
    progress: Callable[[int], object] = lambda requests: None,
    host_blocks: int = 0,
) -> Iterator[Outcome]:
    """The outcome for each number of checkpoints and of blocks.

    A host tier has as many checkpoints for each of its blocks as the pool has.
    """
    few = max((count for count in checkpoint_counts if count <= _FEW_CHECKPOINTS), default=0)
    for checkpoints, size in itertools.product(checkpoint_counts, pool_sizes):
        config = stand_in_config(trace, layers, max(pool_sizes), max(checkpoints, few))
        usable = stand_in_config(trace, layers, size, checkpoints)
        platform, too_large, host = Placement.of().platform, 0, None
        state = _empty_state(config, platform, usable.num_blocks, checkpoint_count(usable))
        host_checkpoints = min(-(-checkpoints * host_blocks // size), MOST_CHECKPOINTS)
        if host_blocks:
            tier = stand_in_config(trace, layers, host_blocks, host_checkpoints)
            host = _empty_state(tier, platform, tier.num_blocks, checkpoint_count(tier))
        for prompts in trace.batches():
            chunks = _largest_chunks(config, prompts.lengths, usable.num_blocks)
            too_large += int((chunks == 0).sum())
            batch = _padded(prompts, chunks, config)
            # Waiting only now lets the host prepare one batch ahead, and no more.
            state, host = _serve_all(jax.block_until_ready(state), host, *batch)
            progress(len(chunks))
        totals = {name: exact_total(state.totals, name) for name in TOTALS}
        assert totals["refusals"] == 0, "peak_blocks promises that these requests fit"
        hits = totals["hit_tokens"] // config.block_size * trace.block_size
        counts = totals["evictions"], too_large, checkpoints, host_blocks, host_checkpoints
        yield Outcome(size, hits, hits / trace.prompt_tokens, *counts)


@functools.partial(jax.jit, static_argnames=("config", "platform"))
def _empty_state(
    config: CacheConfig, platform: str, blocks: jax.Array, checkpoints: jax.Array
) -> BlockState:
    """Empty bookkeeping that uses only so many of the config's blocks and checkpoints."""
    state = BlockState.empty(config, platform, jnp.zeros(LANES, jnp.uint32))
    state = state.replace(gaps=None)  # There are no pages that a layer could have left unwritten.
    if state.checkpoints is not None:
        pool = Pool.all_blank(checkpoint_count(config), platform, checkpoints)
        state = state.replace(checkpoints=state.checkpoints.replace(pool=pool))
    return state.replace(pool=Pool.all_blank(config.num_blocks, platform, blocks))


def _largest_chunks(config: CacheConfig, lengths: np.ndarray, blocks: int) -> np.ndarray:
    """The tokens that each prompt may take between trims, or 0 if even one is too many."""
    chunks, chunk = np.zeros_like(lengths), _CHUNK_BLOCKS * config.block_size
    while chunk and not chunks.all():
        chunks[(chunks == 0) & (config.peak_blocks(lengths, chunk) <= blocks)] = chunk
        chunk //= 2
    return chunks


def _padded(
    prompts: TraceBatch, chunks: np.ndarray, config: CacheConfig
) -> tuple[TraceBatch, np.ndarray]:
    """The prompts that fit and their chunks, padded so that all batches share one program."""

    def pad(values: np.ndarray, size: int = BATCH_REQUESTS) -> np.ndarray:
        return np.pad(values, [(0, size - len(values))] + [(0, 0)] * (values.ndim - 1))

    tokens, fits = pad(prompts.tokens, BATCH_TOKENS + 2 * config.max_seq_len), chunks > 0
    starts, lengths, salts = (
        pad(x[fits]) for x in (prompts.starts, prompts.lengths, prompts.salts)
    )
    return TraceBatch(tokens, starts, lengths, salts), pad(chunks[fits])


@functools.partial(jax.jit, donate_argnames=("state", "host"))
def _serve_all(state: BlockState, host: Any, prompts: TraceBatch, chunks: jax.Array) -> Sides:
    """Admits, prefills and releases each prompt in turn, trimming after each of its chunks."""
    slot, longest, size = jnp.zeros(1, jnp.int32), state.config.max_seq_len, state.config.block_size
    step = min(_STEP_BLOCKS * size, longest)

    def serve(index: jax.Array, sides: Sides) -> Sides:
        start, length, chunk = prompts.starts[index], prompts.lengths[index], chunks[index]

        def tokens_from(position: jax.Array | int, width: int) -> jax.Array:
            return lax.dynamic_slice_in_dim(prompts.tokens, start + position, width)[None]

        def feed(carry: tuple[jax.Array, Sides]) -> tuple[jax.Array, Sides]:
            done, sides = carry
            if host is not None:
                blocks = _STEP_BLOCKS * sides[0].groups
                sides = _spill(sides, jnp.array([blocks, 1], jnp.int32), blocks)
            state, left = sides[0], jnp.minimum(length - done, chunk - (done - cached[0]) % chunk)
            to_checkpoint = steps.next_checkpoint_length(state) - done
            counts = jnp.minimum(jnp.minimum(left, step), to_checkpoint)
            state, allocation = steps.allocate(state, slot, tokens_from(done, step), counts)
            state, _ = steps.commit(state, allocation, trim=False)
            return done + counts[0], (endings.trim_live(state, slot, counts == left), sides[1])

        reader = PromptReader.padded(tokens_from(0, longest), size, NOTHING)
        prompt = transfers.Prompt(reader, length[None], prompts.salts[index][None])
        if host is not None:
            sides = when(
                transfers.has_more(*sides, prompt), functools.partial(_fetch, prompt), sides
            )
        state, cached, *_ = prefixes.admit_from(sides[0], slot, *prompt)
        first = cached[0], (state, sides[1])
        _, sides = while_loop(lambda carry: carry[0] < length, feed, first, max_steps=longest)
        return endings.release(sides[0], slot), sides[1]

    return fori_loop(sum_i32(chunks > 0), serve, (state, host), max_steps=len(chunks))


def _fetch(prompt: transfers.Prompt, sides: Sides) -> Sides:
    """As a `HostTier` does: finds what is missing, spills what that will evict, and brings it."""
    most = table_width(sides[0].config) * sides[0].groups

    def one_round(nth: jax.Array, sides: Sides) -> Sides:
        state, host, fetched = transfers.fetch(*sides, prompt, nth * most)
        return _spill((state, host), (1 - nth) * fetched.missing, most)

    return fori_loop(2, one_round, sides, max_steps=2)


def _spill(sides: Sides, soon: jax.Array, most: int) -> Sides:
    return sides[0], transfers.spill(*sides, soon, 0, (most, 1))[0]
