"""Loops whose cost follows the work at hand, and whose length is bounded by static shapes.

Every data-dependent loop outside a kernel is one of these, so no input can make a call hang.

A CPU or a TPU tests a loop's condition by itself. A GPU stops while the host reads it. So whatever
takes a `platform` makes no loop of unknown count for a GPU: it branches between masked passes of a
few static sizes, which a CUDA graph can do with no help from the host.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxkv._xla.masked import gather_clipped
from jaxkv._xla.tuning import tuning_for

Carry = TypeVar("Carry")

# A GPU launches a loop's iterations even where they have no work. It launches this many unasked.
# While they are not enough, it goes on to `_GROWTH` times as many.
UNGUARDED_PASSES, _GROWTH = 8, 4

_MOST_UNROLLED = 16  # Iterations. A GPU waits for the host at a branch that holds any loop.
_MAX_COUNT = 2**31 - 1 - 2048  # Leaves room in an int32 counter for the last pass's items.


def loops_freely(platform: str) -> bool:
    """Whether a loop of unknown count runs without waiting for the host."""
    return tuning_for(platform).loops_freely


def chunk_size(platform: str, most: int, usual: int | None = None) -> int:
    """How many items to handle in one iteration, if there are at `most` and `usual`ly fewer."""
    if tuning_for(platform).pays_for_padding:
        most = min(usual or most, most)
    # XLA compiles a scatter of one item as a read and a write, and then copies the array.
    return max(min(tuning_for(platform).items_per_pass, most), 2)


def graded_sizes(largest: int, smallest: int, ratio: int) -> list[int]:
    """Ascending sizes up to `largest`, `ratio` apart. No other is below `smallest`."""
    sizes = [largest]
    while sizes[0] // ratio >= smallest:
        sizes.insert(0, sizes[0] // ratio)
    return sizes


def while_loop(
    goes_on: Callable[[Carry], jax.Array],
    body: Callable[[Carry], Carry],
    carry: Carry,
    *,
    max_steps: int,
) -> Carry:
    """`lax.while_loop`, which gives up after `max_steps` iterations."""
    return _loop(
        lambda counted: goes_on(counted[1]) & (counted[0] < min(max_steps, _MAX_COUNT)),
        lambda counted: (counted[0] + 1, body(counted[1])),
        (jnp.int32(0), carry),
    )[1]


def fori_loop(
    steps: jax.Array | int,
    body: Callable[[jax.Array, Carry], Carry],
    carry: Carry,
    *,
    max_steps: int,
) -> Carry:
    """`lax.fori_loop` from 0, for `steps` iterations but no more than `max_steps`."""
    steps = min(steps, max_steps) if isinstance(steps, int) else _at_most(steps, max_steps)
    return _loop(
        lambda counted: counted[0] < steps,
        lambda counted: (counted[0] + 1, body(*counted)),
        (jnp.int32(0), carry),
    )[1]


def short_loop(
    steps: jax.Array | int,
    body: Callable[[jax.Array, Carry], Carry],
    carry: Carry,
    most: int,
    platform: str,
) -> Carry:
    """`fori_loop` of a `body` that does no harm past `steps`. A GPU unrolls a short one."""
    if loops_freely(platform) or most > _MOST_UNROLLED:
        return fori_loop(steps, body, carry, max_steps=most)
    for done in range(most):
        carry = body(jnp.int32(done), carry)
    return carry


def repeat_while(
    goes_on: Callable[[Carry], jax.Array],
    body: Callable[[Carry], Carry],
    carry: Carry,
    most: int,
    platform: str,
) -> Carry:
    """`while_loop` of a few iterations. A GPU launches all of them, each behind a branch."""
    if loops_freely(platform):
        return while_loop(goes_on, body, carry, max_steps=most)
    return fori_loop(
        most, lambda _, c: branch(goes_on(c), body, c, platform), carry, max_steps=most
    )


def when(condition: jax.Array, update: Callable[[Carry], Carry], carry: Carry) -> Carry:
    """`update(carry)` if `condition` holds. Unlike `lax.cond`, this never copies the carry."""
    return _loop(
        lambda flagged: flagged[0],
        lambda flagged: (jnp.bool_(False), update(flagged[1])),
        (condition, carry),
    )[1]


def branch(
    condition: jax.Array, update: Callable[[Carry], Carry], carry: Carry, platform: str
) -> Carry:
    """`when`, as a conditional on a GPU. The host is not asked unless `update` has a loop."""
    if loops_freely(platform):
        return when(condition, update, carry)
    return _switch(condition.astype(jnp.int32), [_unchanged, update], carry)


def one_of(
    index: jax.Array, updates: Sequence[Callable[[Carry], Carry]], carry: Carry, platform: str
) -> Carry:
    """`updates[index](carry)`, which never copies the carry."""
    if not loops_freely(platform):
        if len(updates) <= 2 or jax.__version_info__ >= (0, 11, 2):
            return _switch(index, updates, carry)
        # An older JAX copies the carry into each of three branches, also if they are nested.
        carry = branch(index < 2, functools.partial(_switch, index, updates[:2]), carry, platform)
        rest = functools.partial(one_of, index - 2, updates[2:], platform=platform)
        return branch(index >= 2, rest, carry, platform)
    for nth, update in enumerate(updates):
        carry = when(index == nth, update, carry)
    return carry


def in_passes(
    total: jax.Array,
    visit: Callable[[jax.Array, int, Carry], Carry],
    carry: Carry,
    *,
    sizes: Sequence[int],
    most: int,
    platform: str,
) -> Carry:
    """Covers `total` items, but no more than `most`, in order, by `visit(start, size, carry)`.

    The last pass may reach past the end. If it is one of the first few, a GPU takes for it the
    first of the ascending `sizes` that is enough. Every other pass has the last size.
    """
    total, largest = _at_most(total, most), sizes[-1]
    if loops_freely(platform):
        return _loop(
            lambda counted: counted[0] < total,
            lambda counted: (counted[0] + largest, visit(counted[0], largest, counted[1])),
            (jnp.int32(0), carry),
        )[1]

    def one_pass(sizes: Sequence[int], nth: jax.Array, carry: Carry) -> Carry:
        start, too_small = nth * largest, jnp.array([0, *sizes[:-1]], jnp.int32)
        visits = [functools.partial(visit, start, size) for size in sizes]
        return _switch(sum_i32(total - start > too_small), [_unchanged, *visits], carry)

    def passes_from(first: int, carry: Carry) -> Carry:
        end = min(max(_GROWTH * first, UNGUARDED_PASSES), count)
        each = functools.partial(one_pass, sizes[-1:] if first else sizes)
        carry = fori_loop(
            end - first, lambda n, carry: each(first + n, carry), carry, max_steps=count
        )
        if end == count:
            return carry
        # A branch that holds a loop does wait for the host, but only once.
        return branch(total > end * largest, functools.partial(passes_from, end), carry, platform)

    count = -(-min(most, _MAX_COUNT) // largest)
    return one_pass(sizes, jnp.int32(0), carry) if count == 1 else passes_from(0, carry)


class Items(NamedTuple):
    """One chunk of a ragged list."""

    row: jax.Array  # int32[C], always in range.
    nth: jax.Array  # int32[C] The item's place in its row.
    later: jax.Array  # int32[C] How many items follow it in its row, in this chunk or not.
    mask: jax.Array  # bool[C] False past the end of the list.


def for_items(
    counts: jax.Array,
    visit: Callable[[Carry, Items], Carry],
    carry: Carry,
    *,
    platform: str,
    most: int,
    usual: int | None = None,
) -> Carry:
    """Visits `counts[b]` items of each row b, in order, a chunk at a time. A GPU takes one chunk.

    `most` bounds the sum of `counts`, and `usual` is a sum that is seldom passed.
    """
    if loops_freely(platform):
        sizes = [chunk_size(platform, most, usual)]
    else:  # Up to thousands of items, a pass costs a GPU only its launches.
        sizes = graded_sizes(max(most, 2), tuning_for(platform).items_per_pass // 4, ratio=16)
    return _in_chunks(counts, visit, carry, sizes, most, platform)


def for_pairs(
    sources: jax.Array,
    targets: jax.Array,
    copy: Callable[[Carry, jax.Array, jax.Array, jax.Array], Carry],
    carry: Carry,
    *,
    platform: str,
) -> Carry:
    """Calls `copy(carry, sources, targets, mask)` on a few pairs at a time, skipping targets of -1.

    It is for copies so large that a masked-out one would cost as much as an iteration.
    """

    def visit(carry: Carry, items: Items) -> Carry:
        source, target = gather_clipped(sources, items.row), gather_clipped(targets, items.row)
        return copy(carry, source, target, items.mask)

    wanted, chunk = (targets >= 0).astype(jnp.int32), tuning_for(platform).copies_per_pass
    return _in_chunks(wanted, visit, carry, [chunk], len(targets), platform)


def varying(carry: Carry) -> Carry:
    """`carry`, typed to vary over the axes of a `shard_map`, as loops and branches need."""
    if not (axes := jax.sharding.get_abstract_mesh().manual_axes):
        return carry

    def cast(x: jax.Array) -> jax.Array:
        missing = tuple(axis for axis in axes if axis not in jax.typeof(x).mat.varying)
        return lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(cast, carry)


def sum_i32(values: jax.Array, axis: int | None = None) -> jax.Array:
    """A sum that is int32, with x64 on or off."""
    return values.sum(axis, dtype=jnp.int32)


def iota(size: int) -> jax.Array:
    return jnp.arange(size, dtype=jnp.int32)


def running_total(values: jax.Array, axis: int = 0, dtype: DTypeLike = jnp.int32) -> jax.Array:
    """The inclusive sum along an axis."""
    plain = functools.partial(jnp.cumsum, axis=axis, dtype=dtype)

    # The GPU compiler of JAX 0.12 fails when it fuses a cumulative sum with certain reshapes.
    def unfused(values: jax.Array) -> jax.Array:
        return lax.optimization_barrier(plain(lax.optimization_barrier(values)))

    return lax.platform_dependent(values, cuda=unfused, default=plain)


def row_of(index: jax.Array, ends: jax.Array) -> jax.Array:
    """The row that each index falls in, where rows lie back to back and stop at `ends`."""
    return sum_i32(index[:, None] >= ends[None, :-1], axis=1)


def locate(sizes: jax.Array, index: jax.Array) -> tuple[jax.Array, jax.Array]:
    """With rows of `sizes` back to back: the row that holds each index, and how far into it."""
    ends = running_total(sizes)
    row = row_of(index, ends)
    return row, index - gather_clipped(ends - sizes, row)


def _in_chunks(
    counts: jax.Array,
    visit: Callable[[Carry, Items], Carry],
    carry: Carry,
    sizes: Sequence[int],
    most: int,
    platform: str,
) -> Carry:
    ends = running_total(counts)
    starts, total = ends - counts, _at_most(ends[-1], most)

    def visit_chunk(start: jax.Array, size: int, carry: Carry) -> Carry:
        index = start + iota(size)
        row = row_of(index, ends)
        nth, later = index - gather_clipped(starts, row), gather_clipped(ends, row) - 1 - index
        return visit(carry, Items(row, nth, later, index < total))

    return in_passes(total, visit_chunk, carry, sizes=sizes, most=most, platform=platform)


def _loop(
    goes_on: Callable[[Carry], jax.Array], body: Callable[[Carry], Carry], carry: Carry
) -> Carry:
    """`lax.while_loop`, also inside a caller's `shard_map`."""
    return lax.while_loop(goes_on, lambda carry: varying(body(carry)), varying(carry))


def _switch(index: jax.Array, updates: Sequence[Callable[[Carry], Carry]], carry: Carry) -> Carry:
    """`lax.switch`, also inside a caller's `shard_map`."""

    def run(update: Callable[[Carry], Carry], carry: Carry) -> Carry:
        return varying(update(carry))

    return lax.switch(index, [functools.partial(run, update) for update in updates], varying(carry))


def _unchanged(carry: Carry) -> Carry:
    return carry


def _at_most(count: jax.Array, most: int) -> jax.Array:
    return jnp.minimum(count, min(most, _MAX_COUNT))
