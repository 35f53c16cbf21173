"""What happens to entries from outside: the caller removes or pauses them, or changes the cache."""

import jax
import jax.numpy as jnp

from jaxkv._xla.masked import NONE, gather_clipped
from jaxkv.cache.capacity import fingerprints, is_stale
from jaxkv.cache.lifecycle import release
from jaxkv.cache.state import Cache
from jaxkv.generation.queue.state import Action, Schedule
from jaxkv.generation.queue.table import FREE, NEVER, RUNNING, WAITING


def marked(schedule: Schedule, ids: jax.Array, status: jax.Array) -> Schedule:
    """Gives the entries with these ids a `status` each: FREE, PAUSED or WAITING.

    One that was running leaves its row, whose sequence `vacated` or the next decision releases.
    An entry that has ended can only be freed.
    """
    entries, exists = schedule.table.find(ids)
    has_ended = gather_clipped(schedule.table.status, entries) > RUNNING
    table = schedule.table.updated(entries, exists & (~has_ended | (status == FREE)), status=status)
    rows = schedule.rows
    is_out = rows.running & (gather_clipped(table.status, rows.entry) != RUNNING)
    schedule = schedule.replace(table=table, rows=rows.updated(is_out, entry=NONE, request=NONE))
    first = jnp.where(exists & (status == WAITING), entries, NEVER).min()
    return schedule.rewound(True, first).then(Action.DECIDE)


def handed_over(cache: Cache, schedule: Schedule) -> Schedule:
    """Notes a fingerprint of each row's sequence, so that `taken_back` can tell if it changed."""
    rows = schedule.rows
    return schedule.replace(rows=rows.replace(fingerprint=fingerprints(cache, rows.slot)))


def taken_back(cache: Cache, schedule: Schedule) -> Schedule:
    """Makes an entry wait again if its sequence changed while the caller had the cache.

    A slot that holds other tokens than it did is somebody else's now, and so is forgotten rather
    than released.
    """
    rows = schedule.rows
    is_lost = (rows.slot != NONE) & (fingerprints(cache, rows.slot) != rows.fingerprint)
    schedule = _restart(schedule, is_lost)
    return schedule.replace(rows=schedule.rows.updated(is_lost, slot=NONE))


def restart_stale(cache: Cache, schedule: Schedule) -> Schedule:
    """Makes an entry wait again if another model began its sequence, or `invalidate` came since."""
    rows = schedule.rows
    salts = gather_clipped(schedule.table.salt, rows.entry)
    return _restart(schedule, is_stale(cache, rows.slot, salts))


def _restart(schedule: Schedule, mask: jax.Array) -> Schedule:
    rows = schedule.rows
    restarts = rows.running & mask
    schedule = schedule.abandoned(restarts, WAITING)
    return schedule.rewound(restarts.any(), jnp.where(restarts, rows.entry, NEVER).min())


def vacated(cache: Cache, schedule: Schedule) -> tuple[Cache, Schedule]:
    """Releases the sequences of the rows whose entries have left them."""
    rows = schedule.rows
    cache = release(cache, jnp.where(rows.has_ended, rows.slot, NONE))
    return cache, schedule.replace(rows=rows.updated(rows.has_ended, slot=NONE, request=NONE))
