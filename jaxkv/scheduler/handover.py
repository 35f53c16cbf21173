"""What happens to entries from outside: the caller removes them, or changes the cache."""

import jax
import jax.numpy as jnp

from jaxkv._xla.masked import NONE, gather_clipped, take_rows
from jaxkv.cache.capacity import fingerprints, is_stale
from jaxkv.cache.lifecycle import release
from jaxkv.cache.state import Cache
from jaxkv.scheduler.queue import Action, Queue
from jaxkv.scheduler.table import FREE, NEVER, WAITING


def free_entries(queue: Queue, ids: jax.Array) -> Queue:
    """Removes the entries with these ids. `vacate`, or the next decision, releases their rows."""
    table, rows = queue.table.update(*queue.find(ids), status=FREE), queue.rows
    is_out = rows.running & (gather_clipped(table.status, rows.entry) == FREE)
    queue = queue.replace(table=table, rows=rows.update(is_out, entry=NONE, request=NONE))
    return queue.rewind(True).then(Action.DECIDE)


def hand_over(cache: Cache, queue: Queue) -> Queue:
    """Notes a fingerprint of each row's sequence, so that `take_back` can tell if it changed."""
    rows = queue.rows
    return queue.replace(rows=rows.replace(fingerprint=fingerprints(cache, rows.slot)))


def take_back(cache: Cache, queue: Queue) -> Queue:
    """Makes an entry wait again if its sequence changed while the caller had the cache.

    A slot that holds other tokens than it did is somebody else's now, and so is forgotten rather
    than released.
    """
    rows = queue.rows
    is_lost = (rows.slot != NONE) & (fingerprints(cache, rows.slot) != rows.fingerprint)
    queue = _restart(queue, is_lost)
    return queue.replace(rows=queue.rows.update(is_lost, slot=NONE))


def restart_stale(cache: Cache, queue: Queue) -> Queue:
    """Makes an entry wait again if another model began its sequence, or `invalidate` came since."""
    rows = queue.rows
    request = take_rows(queue.table.request, rows.entry)
    return _restart(queue, is_stale(cache, rows.slot, request.salt, request.inputs))


def _restart(queue: Queue, mask: jax.Array) -> Queue:
    rows = queue.rows
    restarts = rows.running & mask
    queue = queue.abandon(restarts, WAITING)
    return queue.rewind(restarts.any(), jnp.where(restarts, rows.entry, NEVER).min())


def vacate(cache: Cache, queue: Queue) -> tuple[Cache, Queue]:
    """Releases the sequences of the rows whose entries have left them."""
    rows = queue.rows
    cache = release(cache, jnp.where(rows.has_ended, rows.slot, NONE), keep=rows.keep)
    return cache, queue.replace(rows=rows.update(rows.has_ended, slot=NONE, request=NONE))
