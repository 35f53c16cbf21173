"""A checksum of every bit of some arrays, at about the speed of reading them.

Each number is hashed with its place, and the hashes are summed in four lanes. The hash is a
bijection, so one changed number always shows. Integer sums give the same in any order, so each
platform and each mesh may take its own. Saved caches hold checksums, so this is part of the format.
"""

import collections
import functools
import math
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkv._xla.loops import varying
from jaxkv._xla.tuning import NUMPY_RUN, PANELS, SMALLEST_PANEL, STREAMS
from jaxkv.blocks.digest import LANES, scramble
from jaxkv.cache.arguments import is_key
from jaxkv.config import FLOAT_DTYPES
from jaxkv.placement import Placement, lies_on_host, replicated

# JAX's arrays are immutable, so each is read once. By its `id`, and then its place in the list.
_known: dict[int, dict[int, np.ndarray]] = {}


def checksum_on_host(arrays: Sequence[Any]) -> np.ndarray:
    """`uint32[LANES]` for concrete arrays. It reads only those that it has not seen before."""
    records, firsts = list(map(_record_of, arrays)), _first_places(len(arrays))
    unseen = [n for n, record in enumerate(records) if n not in record]
    sums = jax.device_get([_checksum_eagerly(arrays[n], firsts[n]) for n in unseen])
    for n, lanes in zip(unseen, sums, strict=True):
        records[n][n] = lanes
    parts = [record[n] for n, record in enumerate(records)]
    return np.reshape(parts, (-1, LANES)).sum(axis=0, dtype=np.uint32)


def _record_of(array: Any) -> dict[int, np.ndarray]:
    """What is known of an array, for as long as it lives. One of NumPy's may change at any time."""
    if not isinstance(array, jax.Array):
        return {}
    if id(array) not in _known:
        weakref.finalize(array, _known.pop, id(array), None)
    return _known.setdefault(id(array), {})


@functools.partial(jax.jit, static_argnames="placement")
def checksum_in_program(arrays: list[jax.Array], placement: Placement) -> jax.Array:
    """The same as `checksum_on_host`, for arrays that may be traced."""
    # The barrier keeps XLA from summing constant weights itself, which takes it minutes.
    placed = list(zip(lax.optimization_barrier(arrays), _first_places(len(arrays)), strict=True))
    if placement.tuning.reduces_slowly and placement.mesh is None:
        parts = _sum_by_panels(placed)
    else:
        parts = (_checksum_of_one(array, first) for array, first in placed)
    return sum(parts, jnp.zeros(LANES, jnp.uint32))


def _checksum_eagerly(array: Any, first: np.uint32) -> Any:
    """NumPy reads a CPU's floats where they lie, sooner than XLA has compiled for their shapes."""
    if not lies_on_host(array) or array.dtype.name not in FLOAT_DTYPES or not array.size:
        return _checksum_of_one(array, first)
    words = np.atleast_1d(np.asarray(array)).view(f"uint{8 * array.dtype.itemsize}")
    rows: Any = words.reshape(-1, width := words.shape[-1])
    count, columns = max(NUMPY_RUN // width, 1), np.zeros(width + -width % LANES, np.uint32)
    places: Any = np.arange(count * width, dtype=np.uint32).reshape(count, width) + first
    for start in range(0, len(rows), count):
        shifted = places[: len(rows) - start] + np.uint32(start * width % 2**32)
        columns[:width] += scramble(rows[start : start + count], shifted).sum(0, np.uint32)
    return columns.reshape(-1, LANES).sum(0, np.uint32)


class _Panel(NamedTuple):
    """Some rows of an array, or all of it."""

    array: jax.Array
    rows: Any  # An index.
    shape: tuple[int, ...]
    first: np.uint32  # The place of its first number.


def _sum_by_panels(placed: list[tuple[jax.Array, np.uint32]]) -> Iterator[jax.Array]:
    """Parts of the checksum. Hashes of one shape are first added up element by element.

    A CPU vectorises that and shares it between threads, but does neither for a reduction.
    """
    largest = max(sum(array.size for array, _ in placed) // PANELS, SMALLEST_PANEL)
    by_shape = collections.defaultdict(list)
    for array, first in placed:
        for panel in _cut(array, first, largest):
            by_shape[panel.shape, array.dtype].append(panel)
    for (shape, _), panels in by_shape.items():
        if len(panels) * math.prod(shape) <= SMALLEST_PANEL:
            yield _sum_lanes(_add_hashes(panels, np.uint32(0)))
            continue
        # Each few are read in a branch that is always taken, or XLA would fuse them all again.
        always = _hash_numbers(panels[0].array[(0,) * len(shape)], np.uint32(0)).min() | 1 != 0
        total = jnp.zeros_like(jax.eval_shape(lambda p=panels: _add_hashes(p[:1], np.uint32(0))))
        for start in range(0, len(panels), STREAMS):
            add = functools.partial(_add_hashes, panels[start : start + STREAMS])
            total = lax.cond(always, add, varying, varying(total))
        yield _sum_lanes(total)


def _add_hashes(panels: list[_Panel], total: Any) -> jax.Array:
    for panel in panels:
        total += _hash_numbers(panel.array[panel.rows], panel.first)
    return total


def _cut(array: jax.Array, first: np.uint32, largest: int) -> Iterator[_Panel]:
    """Runs of the array's rows, with about `largest` numbers each."""
    if array.ndim < 2 or array.size <= largest or array.dtype.name not in FLOAT_DTYPES:
        yield _Panel(array, ..., array.shape, first)
        return
    row = array.size // len(array)
    count = max(largest // row, 1)
    for start in range(0, len(array), count):
        shape = min(count, len(array) - start), *array.shape[1:]
        place = np.uint32((int(first) + start * row) % 2**32)
        yield _Panel(array, slice(start, start + count), shape, place)


@jax.jit
def _checksum_of_one(array: jax.Array, first: jax.Array) -> jax.Array:
    return _sum_lanes(_hash_numbers(array, first))


@jax.jit
def _hash_numbers(array: jax.Array, first: jax.Array) -> jax.Array:
    """A hash of each number and its place, where the array's own places start at `first`."""
    words = jnp.atleast_1d(_as_words(array))
    places = first
    for axis in range(words.ndim):
        stride = np.uint32(math.prod(words.shape[axis + 1 :]) % 2**32)
        places += stride * lax.broadcasted_iota(jnp.uint32, words.shape, axis)
    return scramble(words, places)


def _sum_lanes(hashes: jax.Array) -> jax.Array:
    """`uint32[LANES]`: the sums of every fourth column."""
    columns = replicated(hashes.sum(axis=range(hashes.ndim - 1), dtype=jnp.uint32))
    return jnp.pad(columns, (0, -len(columns) % LANES)).reshape(-1, LANES).sum(0, jnp.uint32)


def _as_words(array: jax.Array) -> jax.Array:
    """The bits of each number in a uint32, or along a new last axis where it takes several."""
    if is_key(array):
        return jax.random.key_data(array)
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        return _as_words(jnp.stack([array.real, array.imag], axis=-1))
    if array.dtype != bool:
        bits = min(jax.dtypes.itemsize_bits(array.dtype), 32)
        array = lax.bitcast_convert_type(array, jnp.dtype(f"uint{bits}"))
    return array.astype(jnp.uint32)


def _first_places(count: int) -> np.ndarray:
    """`uint32[count]`: where the places of each array start. They are scattered at random."""
    order = np.arange(count, dtype=np.uint32)
    return np.asarray(scramble(order, order + 1))  # type: ignore[arg-type]
