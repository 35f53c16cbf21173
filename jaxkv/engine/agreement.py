"""On a mesh of several processes, each must run the same programs in the same order.

Every process makes the same calls, but their threads may make them in any order. So the first
process proposes its own order, and a call is taken once every process has made it.
"""

import collections
import functools
import hashlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxkv.cache.arguments import is_key, on_host

_PROPOSED = 64  # Calls at a time.


def name_call(*parts: Any) -> int:
    """A number above 0 that equal calls have in every process."""
    digest = hashlib.blake2b(digest_size=8)
    for part in jax.tree.leaves(parts):
        part = on_host(jax.random.key_data(part) if is_key(part) else part)
        digest.update(part.tobytes() if isinstance(part, np.ndarray) else repr(part).encode())
    return int.from_bytes(digest.digest()) | 1


def agree(mesh: Mesh, names: Sequence[int], number: int) -> tuple[list[int], int]:
    """The places in `names` of the calls to take, in order, and the first process's `number`."""
    own = np.zeros(1 + _PROPOSED, np.uint64)
    own[0], own[1 : 1 + len(names)] = number, names[:_PROPOSED]
    number, *proposed = _gather(mesh, own.view(np.uint32))[0].view(np.uint64).tolist()
    if not any(proposed):
        return [], number
    places: dict[int, collections.deque[int]] = collections.defaultdict(collections.deque)
    for place, name in enumerate(names):
        places[name].append(place)
    found = np.array([places[n].popleft() if places[n] else -1 for n in proposed], np.int32)
    return found[(_gather(mesh, found) >= 0).all(axis=0)].tolist(), number


def _gather(mesh: Mesh, own: np.ndarray) -> np.ndarray:
    """For each device of the mesh, the array of its process."""
    split, gather = _gatherer(mesh)
    return np.array(
        gather(jax.make_array_from_callback((mesh.size, len(own)), split, lambda _: own[None]))
    )


@functools.cache
def _gatherer(mesh: Mesh) -> tuple[NamedSharding, Any]:
    line = Mesh(mesh.devices.ravel(), "devices")
    whole = NamedSharding(line, jax.P())
    return NamedSharding(line, jax.P("devices")), jax.jit(lambda rows: rows, out_shardings=whole)
