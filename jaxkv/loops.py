"""Loops whose cost follows the work at hand, whatever the static shapes allow for."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxkv.masked import peek

State = TypeVar("State")

# A CPU pays for every masked-out item, an accelerator for every turn.
CPU_CHUNK, ACCELERATOR_CHUNK = 128, 2048


def chunk_size(most: int, usual: int | None = None) -> int:
    """How many items to handle in one turn of a loop that sees at `most`, and `usual`ly fewer."""
    size = min(usual or most, CPU_CHUNK) if jax.default_backend() == "cpu" else ACCELERATOR_CHUNK
    # XLA compiles a scatter of one item as a read and a write, and then copies the array.
    return max(min(size, most), 2)


def while_loop(
    goes_on: Callable[[State], jax.Array], turn: Callable[[State], State], state: State
) -> State:
    """`lax.while_loop`, also inside a caller's `shard_map`."""
    return lax.while_loop(goes_on, lambda state: varying(turn(state)), varying(state))


def fori_loop(
    turns: jax.Array | int, turn: Callable[[jax.Array, State], State], state: State
) -> State:
    """`lax.fori_loop` from 0, likewise."""

    def counted(carry: tuple[jax.Array, State]) -> tuple[jax.Array, State]:
        return carry[0] + 1, turn(*carry)

    return while_loop(lambda carry: carry[0] < turns, counted, (jnp.int32(0), state))[1]


def varying(state: State) -> State:
    """`state`, typed to vary over the axes of a `shard_map`, as loops and branches need."""
    if not (axes := jax.sharding.get_abstract_mesh().manual_axes):
        return state

    def cast(x: jax.Array) -> jax.Array:
        missing = tuple(axis for axis in axes if axis not in jax.typeof(x).mat.varying)
        return lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(cast, state)


def count(values: jax.Array, axis: int | None = None) -> jax.Array:
    """A sum that is int32, with x64 on or off."""
    return values.sum(axis, dtype=jnp.int32)


def iota(size: int) -> jax.Array:
    return jnp.arange(size, dtype=jnp.int32)


def running_total(values: jax.Array) -> jax.Array:
    """The inclusive int32 sum along the first axis."""
    return jnp.cumsum(values, axis=0, dtype=jnp.int32)


def row_of(index: jax.Array, ends: jax.Array) -> jax.Array:
    """The row that each index falls in, where rows lie back to back and stop at `ends`."""
    return count(index[:, None] >= ends[None, :-1], axis=1)


class Items(NamedTuple):
    """One chunk of a ragged list."""

    row: jax.Array  # int32[C], always in range.
    nth: jax.Array  # int32[C] The item's place in its row.
    mask: jax.Array  # bool[C] False past the end of the list.


def for_items(
    counts: jax.Array, chunk: int, visit: Callable[[State, Items], State], state: State
) -> State:
    """Visits `counts[b]` items of each row b, in order, a chunk at a time."""
    ends = running_total(counts)
    starts, total = ends - counts, ends[-1]

    def turn(carry: tuple[jax.Array, State]) -> tuple[jax.Array, State]:
        done, state = carry
        index = done + iota(chunk)
        row = row_of(index, ends)
        return done + chunk, visit(state, Items(row, index - peek(starts, row), index < total))

    return while_loop(lambda carry: carry[0] < total, turn, (jnp.int32(0), state))[1]


def when(condition: jax.Array, update: Callable[[State], State], state: State) -> State:
    """`update(state)` if `condition` holds. Unlike `lax.cond`, this never copies the state."""
    return while_loop(
        lambda carry: carry[0],
        lambda carry: (jnp.bool_(False), update(carry[1])),
        (condition, state),
    )[1]
