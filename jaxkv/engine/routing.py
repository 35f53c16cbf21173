"""Which replica a request goes to."""

import collections
from collections.abc import Sequence

import numpy as np

from jaxkv.config import CacheConfig
from jaxkv.engine.lane import Lane


class Router:
    """Remembers the prefixes that each replica was sent, about as many as its pool holds.

    A wrong guess costs a hit and no more, so Python's own hash will do.
    """

    def __init__(self, replicas: int, config: CacheConfig) -> None:
        self._block_size, self._most = config.block_size, max(config.num_blocks, 1024)
        self._sent: list[collections.OrderedDict[int, None]] = [
            collections.OrderedDict() for _ in range(replicas)
        ]

    def choose(self, prompt: np.ndarray, salt: np.ndarray, loads: Sequence[int]) -> int:
        """The replica with the longest prefix, and the least busy of several.

        If one is idle, a prefix of less than half the prompt is not worth a busy one. A system
        prompt that all requests share would otherwise draw them all to one replica.
        """
        prefixes = self._hash_prefixes(prompt, salt)
        matches = [sum(prefix in sent for prefix in prefixes) for sent in self._sent]
        best = min(range(len(loads)), key=lambda replica: (-matches[replica], loads[replica]))
        if loads[best] and 0 in loads and 2 * matches[best] < len(prefixes):
            best = loads.index(0)
        self._remember(best, prefixes)
        return best

    def rebalance(self, lanes: Sequence[Lane], rows: int) -> None:
        """Moves jobs that must wait at one replica to another that could run them now.

        It evens their loads out, so that a long run of jobs with one prefix moves together.
        """
        for _ in lanes:
            excess = [lane.load - (lane.seats or rows) for lane in lanes]
            least, most = excess.index(min(excess)), excess.index(max(excess))
            count = min(excess[most], (lanes[most].load - lanes[least].load) // 2)
            if excess[least] >= 0 or count <= 0:
                return
            jobs = lanes[most].take_waiting(count)
            lanes[least].add(jobs)
            for handle, request in dict.fromkeys((job.handle, job.sample.request) for job in jobs):
                prompt, salt = handle.likeness(request), handle.kin[request]
                self._remember(least, self._hash_prefixes(prompt, salt))

    def _hash_prefixes(self, prompt: np.ndarray, salt: np.ndarray) -> list[int]:
        size, hashes = self._block_size, [hash(salt.tobytes())]
        for end in range(size, len(prompt) + 1, size):
            hashes.append(hash((hashes[-1], prompt[end - size : end].tobytes())))
        return hashes[1:]

    def _remember(self, replica: int, prefixes: list[int]) -> None:
        sent = self._sent[replica]
        for prefix in reversed(prefixes):  # A prompt's end is forgotten first, as in the pool.
            sent[prefix] = None
            sent.move_to_end(prefix)
        while len(sent) > self._most:
            sent.popitem(last=False)
