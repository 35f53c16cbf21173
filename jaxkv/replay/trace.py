"""A trace that is read and checked once, then kept on disk to be replayed many times."""

import array
import contextlib
import itertools
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO, NamedTuple

import numpy as np

from jaxkv.replay.formats import Kind, Request

BATCH_REQUESTS = 1024
BATCH_TOKENS = 2**18  # A batch ends with the request that reaches this.

_USUAL_BLOCK_SIZE = {Kind.HASHES: 512, Kind.TOKENS: 16}
_STAND_INS = 16  # The tokens that stand in for a hashed block, whose real ones are unknown.


class Prompts(NamedTuple):
    """A batch of R requests."""

    tokens: np.ndarray  # int32[tokens] The prompts, back to back.
    starts: np.ndarray  # int32[R] Where in `tokens` each prompt begins.
    lengths: np.ndarray  # int32[R]


class Trace:
    """Prompts as the cache is fed them, and their sizes.

    Attributes:
      block_size: The real tokens in a block.
      fed_block_size: The tokens that are fed for a block: fewer, where a hash stands for it.
      longest: The most tokens that are fed for one request.
      blocks: The blocks of all prompts, shared or not.
    """

    def __init__(self, spool: IO[bytes], kind: Kind, block_size: int | None) -> None:
        self.kind, self.block_size = kind, block_size or _USUAL_BLOCK_SIZE[kind]
        self.fed_block_size = _STAND_INS if kind is Kind.HASHES else self.block_size
        self.requests = self.prompt_tokens = self.blocks = self.longest = 0
        self._spool, self._batches = spool, 0

    def batches(self) -> Iterator[Prompts]:
        """All requests, in order."""
        self._spool.seek(0)
        for _ in range(self._batches):
            ids, lengths = np.load(self._spool), np.load(self._spool)
            room = lengths
            if self.kind is Kind.HASHES:
                ids = np.repeat(ids, _STAND_INS // 2).view(np.int32)  # Each hash is two words.
                room = lengths + -lengths % _STAND_INS
            yield Prompts(ids, np.cumsum(room, dtype=np.int32) - room, lengths)

    def _add_batch(self, requests: Iterator[Request]) -> bool:
        """Spools the next batch. Returns whether there was one."""
        ids, lengths, blocks = array.array("Q" if self.kind is Kind.HASHES else "i"), [], 0
        for request in itertools.islice(requests, BATCH_REQUESTS):
            lengths.append(self._fed_length(request))
            ids += request.ids
            self.prompt_tokens += request.length
            blocks += -(-request.length // self.block_size)
            fed = blocks * _STAND_INS if self.kind is Kind.HASHES else len(ids)
            if fed >= BATCH_TOKENS:
                break
        if lengths:
            np.save(self._spool, np.asarray(ids))
            np.save(self._spool, np.array(lengths, np.int32))
            self.requests, self.blocks = self.requests + len(lengths), self.blocks + blocks
            self.longest, self._batches = max(self.longest, *lengths), self._batches + 1
        return bool(lengths)

    def _fed_length(self, request: Request) -> int:
        if request.kind is not self.kind:
            raise ValueError(
                f"{request.where}: expected {self.kind.value}, as on the first line, "
                f"got {request.kind.value}"
            )
        if self.kind is Kind.TOKENS:
            return request.length
        full, rest = divmod(request.length, self.block_size)
        if len(request.ids) != (expected := full + (rest > 0)):
            raise ValueError(
                f"{request.where}: hash_ids must have {expected} ids, one for each "
                f"{self.block_size} tokens of input_length {request.length}, got "
                f"{len(request.ids)}. --block-size gives the tokens that an id stands for"
            )
        return full * _STAND_INS + (rest > 0)


@contextlib.contextmanager
def spooled(requests: Iterable[Request], block_size: int | None = None) -> Iterator[Trace]:
    """The trace of these requests, in a temporary file that lasts as long as the context."""
    rest = iter(requests)
    if (first := next(rest, None)) is None:
        raise ValueError("the trace must hold at least one request, got none")
    with tempfile.TemporaryFile() as spool:
        trace, rest = Trace(spool, first.kind, block_size), itertools.chain([first], rest)
        while trace._add_batch(rest):
            pass
        yield trace
