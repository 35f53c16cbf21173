"""Serves a trace's requests one after another, in compiled loops over the bookkeeping alone."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkv.blocks import endings, prefixes, steps
from jaxkv.blocks.books import TOTALS, Books, exact_total
from jaxkv.blocks.digest import LANES
from jaxkv.blocks.queues import BLANK
from jaxkv.config import CacheConfig, FullAttention, LayerSpec, SlidingWindow, groups_of
from jaxkv.loops import count, fori_loop, while_loop
from jaxkv.replay.trace import BATCH_REQUESTS, BATCH_TOKENS, Prompts, Trace

_CHUNK_BLOCKS = 512  # Windows are trimmed after so many, or sooner if the pool needs that.
_STEP_BLOCKS = 16  # Fed at a time. Few are quick, as most prompts are short.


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
    for size in pool_sizes:
        usable = min(size, config.num_blocks)
        books, too_large = _empty_books(config, usable), 0
        for prompts in trace.batches():
            chunks = _largest_chunks(config, prompts.lengths, usable)
            too_large += int((chunks == 0).sum())
            batch = _padded(prompts, chunks, config)
            # Waiting only now lets the host prepare one batch ahead, and no more.
            books = _serve_all(jax.block_until_ready(books), *batch)
            progress(len(chunks))
        totals = {name: exact_total(books.totals, name) for name in TOTALS}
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


def _largest_chunks(config: CacheConfig, lengths: np.ndarray, blocks: int) -> np.ndarray:
    """The tokens that each prompt may take between trims, or 0 if even one is too many."""
    chunks, chunk = np.zeros_like(lengths), _CHUNK_BLOCKS * config.block_size
    while chunk and not chunks.all():
        chunks[(chunks == 0) & (config.peak_blocks(lengths, chunk) <= blocks)] = chunk
        chunk //= 2
    return chunks


def _padded(
    prompts: Prompts, chunks: np.ndarray, config: CacheConfig
) -> tuple[Prompts, np.ndarray]:
    """The prompts that fit and their chunks, in one shape, with room to slice past the last."""

    def pad(values: np.ndarray, size: int = BATCH_REQUESTS) -> np.ndarray:
        return np.pad(values, (0, size - len(values)))

    tokens, fits = pad(prompts.tokens, BATCH_TOKENS + 2 * config.max_seq_len), chunks > 0
    return Prompts(tokens, pad(prompts.starts[fits]), pad(prompts.lengths[fits])), pad(chunks[fits])


@functools.partial(jax.jit, donate_argnames="books")
def _serve_all(books: Books, prompts: Prompts, chunks: jax.Array) -> Books:
    slot, no_salt = jnp.zeros(1, jnp.int32), jnp.zeros((1, LANES), jnp.uint32)
    longest = books.config.max_seq_len
    step = min(_STEP_BLOCKS * books.config.block_size, longest)

    def serve(index: jax.Array, books: Books) -> Books:
        start, length, chunk = prompts.starts[index], prompts.lengths[index], chunks[index]

        def tokens_from(position: jax.Array | int, width: int) -> jax.Array:
            return lax.dynamic_slice_in_dim(prompts.tokens, start + position, width)[None]

        def feed(carry: tuple[jax.Array, Books]) -> tuple[jax.Array, Books]:
            done, books = carry
            left = jnp.minimum(length - done, chunk - (done - cached[0]) % chunk)
            counts = jnp.minimum(left, step)[None]
            books, opened = steps.allocate(books, slot, tokens_from(done, step), counts)
            books = steps.commit(books, opened, trim=False)
            return done + counts[0], endings.trim_live(books, slot, counts == left)

        books, cached, _ = prefixes.admit(
            books, slot, tokens_from(0, longest), length[None], no_salt
        )
        _, books = while_loop(lambda carry: carry[0] < length, feed, (cached[0], books))
        return endings.release(books, slot)

    return fori_loop(count(chunks > 0), serve, books)
