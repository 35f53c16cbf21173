"""Serves a trace's requests one after another, in compiled loops over the bookkeeping alone."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkv._xla.loops import fori_loop, sum_i32, while_loop
from jaxkv.blocks import endings, prefixes, steps
from jaxkv.blocks.digest import LANES
from jaxkv.blocks.pool import Pool
from jaxkv.blocks.state import TOTALS, BlockState, exact_total
from jaxkv.config import CacheConfig, checkpoint_count
from jaxkv.layers import LayerSpec
from jaxkv.placement import Placement
from jaxkv.replay.stand_ins import stand_in_config
from jaxkv.replay.trace import BATCH_REQUESTS, BATCH_TOKENS, Trace, TraceBatch

_CHUNK_BLOCKS = 512  # A prefill is trimmed after so many blocks, or sooner if the pool is small.
_STEP_BLOCKS = 16  # The blocks of one step. Padding costs time, and most prompts are short.


class Outcome(NamedTuple):
    """The result of replaying a trace on a pool of one size."""

    num_blocks: int
    hit_tokens: int
    hit_rate: float  # Of all prompt tokens, those of the requests that were too large included.
    evictions: int
    too_large: int  # Requests that the pool cannot hold even alone. They are skipped.
    num_checkpoints: int


def replay(
    trace: Trace,
    layers: Sequence[LayerSpec],
    pool_sizes: Sequence[int],
    checkpoint_counts: Sequence[int] = (0,),
    progress: Callable[[int], object] = lambda requests: None,
) -> Iterator[Outcome]:
    """The outcome for each number of checkpoints and of blocks. One compiled program serves all."""
    config = stand_in_config(trace, layers, max(pool_sizes), max(checkpoint_counts))
    for checkpoints, size in itertools.product(checkpoint_counts, pool_sizes):
        usable = stand_in_config(trace, layers, size, checkpoints)
        sizes = usable.num_blocks, checkpoint_count(usable)
        state, too_large = _empty_state(config, Placement.of().platform, *sizes), 0
        for prompts in trace.batches():
            chunks = _largest_chunks(config, prompts.lengths, usable.num_blocks)
            too_large += int((chunks == 0).sum())
            batch = _padded(prompts, chunks, config)
            # Waiting only now lets the host prepare one batch ahead, and no more.
            state = _serve_all(jax.block_until_ready(state), *batch)
            progress(len(chunks))
        totals = {name: exact_total(state.totals, name) for name in TOTALS}
        assert totals["refusals"] == 0, "peak_blocks promises that these requests fit"
        hits = totals["hit_tokens"] // config.block_size * trace.block_size
        rate = hits / trace.prompt_tokens
        yield Outcome(size, hits, rate, totals["evictions"], too_large, checkpoints)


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


@functools.partial(jax.jit, donate_argnames="state")
def _serve_all(state: BlockState, prompts: TraceBatch, chunks: jax.Array) -> BlockState:
    """Admits, prefills and releases each prompt in turn, trimming after each of its chunks."""
    slot, longest = jnp.zeros(1, jnp.int32), state.config.max_seq_len
    step = min(_STEP_BLOCKS * state.config.block_size, longest)

    def serve(index: jax.Array, state: BlockState) -> BlockState:
        start, length, chunk = prompts.starts[index], prompts.lengths[index], chunks[index]

        def tokens_from(position: jax.Array | int, width: int) -> jax.Array:
            return lax.dynamic_slice_in_dim(prompts.tokens, start + position, width)[None]

        def feed(carry: tuple[jax.Array, BlockState]) -> tuple[jax.Array, BlockState]:
            done, state = carry
            left = jnp.minimum(length - done, chunk - (done - cached[0]) % chunk)
            to_checkpoint = steps.next_checkpoint_length(state) - done
            counts = jnp.minimum(jnp.minimum(left, step), to_checkpoint)
            state, allocation = steps.allocate(state, slot, tokens_from(done, step), counts)
            state, _ = steps.commit(state, allocation, trim=False)
            return done + counts[0], endings.trim_live(state, slot, counts == left)

        state, cached, *_ = prefixes.admit(
            state, slot, tokens_from(0, longest), length[None], prompts.salts[index][None]
        )
        _, state = while_loop(
            lambda carry: carry[0] < length, feed, (cached[0], state), max_steps=longest
        )
        return endings.release(state, slot)

    return fori_loop(sum_i32(chunks > 0), serve, state, max_steps=len(chunks))
