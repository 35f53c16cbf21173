"""The loop behind `generate`, as a pytree that a program keeps. All of it works under `jit`.

Requests join the running batch at any time, and stay until they are removed. Each sample has an
id, which is never given out again.
"""

from jaxkv.scheduler.api import advance, init, read, remove, submit
from jaxkv.scheduler.queue import Queue
from jaxkv.scheduler.results import Samples

__all__ = ["Queue", "Samples", "advance", "init", "read", "remove", "submit"]
