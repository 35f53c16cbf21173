"""Serves a trace's requests one after another, in compiled loops over the bookkeeping alone."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkv.blocks import endings, prefixes, steps
from jaxkv.blocks.books import TOTALS, Books
from jaxkv.blocks.digest import LANES
from jaxkv.blocks.queues import BLANK
from jaxkv.config import CacheConfig, FullAttention, LayerSpec, SlidingWindow, groups_of
from jaxkv.loops import fori_loop, while_loop
from jaxkv.replay.trace import BATCH_REQUESTS, BATCH_TOKENS, Prompts, Trace

# Windows are trimmed between steps, so there the size of a step shows in the result, and is that
# of a server's prefill. Without windows any size gives the same result, and a small one is quicker.
WINDOW_STEP_BLOCKS = 512
_QUICKEST_STEP_BLOCKS = 16


class Outcome(NamedTuple):
    """What one pool made of a trace."""

    num_blocks: int
    hit_tokens: int
    hit_rate: float  # Of all prompt tokens, those of the requests that were too large included.
    evictions: int
    too_large: int  # Requests that the pool cannot hold even alone. They are skipped.


def replay(
    trace: Trace,
    layers: Sequence[LayerSpec],
    pool_sizes: Sequence[int],
    progress: Callable[[int], object] = lambda requests: None,
) -> Iterator[Outcome]:
    """The outcome for each number of blocks. One compiled program serves them all."""
    config = _config_for(trace, layers, max(pool_sizes))
    has_windows = min(groups_of(config).windows) <= config.max_seq_len
    step = config.block_size * (WINDOW_STEP_BLOCKS if has_windows else _QUICKEST_STEP_BLOCKS)
    step = min(step, config.max_seq_len)
    for size in pool_sizes:
        books, too_large = _empty_books(config, min(size, config.num_blocks)), 0
        for prompts in trace.batches():
            fits = config.peak_blocks(prompts.lengths, step) <= min(size, config.num_blocks)
            too_large += int((~fits).sum())
            batch = _padded(prompts, fits, config)
            # Waiting only now lets the host prepare one batch ahead, and no more.
            books = _serve_all(jax.block_until_ready(books), batch, np.int32(fits.sum()), step)
            progress(len(fits))
        words = zip(TOTALS, books.totals.tolist(), strict=True)
        totals = {name: high << 32 | low for name, (low, high) in words}
        assert totals["refusals"] == 0, "peak_blocks promises that these requests fit"
        hits = totals["hit_tokens"] // config.block_size * trace.block_size
        yield Outcome(size, hits, hits / trace.prompt_tokens, totals["evictions"], too_large)


def unbounded_blocks(trace: Trace, layers: Sequence[LayerSpec]) -> int:
    """A pool that never evicts, even if no two requests share a block."""
    return trace.blocks * len(_group_specs(layers))


def _group_specs(layers: Sequence[LayerSpec]) -> tuple[LayerSpec, ...]:
    return groups_of(CacheConfig(layers, num_blocks=1, max_seqs=1, max_seq_len=1)).specs


def _config_for(trace: Trace, layers: Sequence[LayerSpec], num_blocks: int) -> CacheConfig:
    """One layer for each of the model's groups. Unlike head sizes keep them from being merged."""
    stand_ins = [
        SlidingWindow(1, size, trace.fed_window(spec.window))
        if spec.window
        else FullAttention(1, size)
        for size, spec in enumerate(_group_specs(layers), start=1)
    ]
    longest = -(-trace.longest // trace.fed_block_size) * trace.fed_block_size
    num_blocks = min(num_blocks, unbounded_blocks(trace, layers))
    return CacheConfig(stand_ins, num_blocks, 1, longest, trace.fed_block_size)


@functools.partial(jax.jit, static_argnames="config")
def _empty_books(config: CacheConfig, usable: int) -> Books:
    """Books whose queue ends after `usable` blocks, so that the others are never taken."""
    books = Books.empty(config, jnp.zeros(LANES, jnp.uint32))
    queues = books.pool.queues
    span, live = (counts.at[BLANK].set(jnp.int32(usable)) for counts in (queues.span, queues.live))
    return books.replace(pool=books.pool.replace(queues=queues.replace(span=span, live=live)))


def _padded(prompts: Prompts, wanted: np.ndarray, config: CacheConfig) -> Prompts:
    """The wanted prompts in the shapes of every batch, with room to slice past the last."""

    def pad(values: np.ndarray, size: int) -> np.ndarray:
        return np.pad(values, (0, size - len(values)))

    return Prompts(
        pad(prompts.tokens, BATCH_TOKENS + 2 * config.max_seq_len),
        pad(prompts.starts[wanted], BATCH_REQUESTS),
        pad(prompts.lengths[wanted], BATCH_REQUESTS),
    )


@functools.partial(jax.jit, static_argnames="step", donate_argnames="books")
def _serve_all(books: Books, prompts: Prompts, count: jax.Array, step: int) -> Books:
    slot, no_salt = jnp.zeros(1, jnp.int32), jnp.zeros((1, LANES), jnp.uint32)

    def serve(index: jax.Array, books: Books) -> Books:
        start, length = prompts.starts[index], prompts.lengths[index]

        def tokens_from(position: jax.Array | int, width: int) -> jax.Array:
            return lax.dynamic_slice_in_dim(prompts.tokens, start + position, width)[None]

        def feed(carry: tuple[jax.Array, Books]) -> tuple[jax.Array, Books]:
            done, books = carry
            counts = jnp.minimum(length - done, step)[None]
            books, opened = steps.allocate(books, slot, tokens_from(done, step), counts)
            return done + step, steps.commit(books, opened, trim=True)

        prompt = tokens_from(0, books.config.max_seq_len)
        books, cached, _ = prefixes.admit(books, slot, prompt, length[None], no_salt)
        _, books = while_loop(lambda carry: carry[0] < length, feed, (cached[0], books))
        return endings.release(books, slot)

    return fori_loop(count, serve, books)
