"""A trace that is read and checked once, then kept on disk to be replayed many times."""

import array
import contextlib
import enum
import itertools
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO, Any, NamedTuple

import numpy as np

from jaxkv.blocks.digest import LANES, make_salt
from jaxkv.request_files import Hashes, Request

BATCH_REQUESTS = 1024
BATCH_TOKENS = 2**18  # A batch ends with the request that reaches this.


class Kind(enum.Enum):
    """What a request's ids stand for."""

    HASHES = "block hashes"
    TOKENS = "tokens"


_USUAL_BLOCK_SIZE = {Kind.HASHES: 512, Kind.TOKENS: 16}
_TOKENS_PER_HASH = 16  # These stand in for a hashed block, whose real tokens are unknown.


class Prompts(NamedTuple):
    """A batch of R requests."""

    tokens: np.ndarray  # int32[tokens] The prompts, back to back.
    starts: np.ndarray  # int32[R] Where in `tokens` each prompt begins.
    lengths: np.ndarray  # int32[R]
    salts: np.ndarray  # uint32[R, 4]


class Trace:
    """A trace's prompts, as the tokens that the replay feeds to the cache, and their sizes.

    Attributes:
      block_size: The real tokens in a block.
      fed_block_size: The tokens that are fed for a block: fewer, where a hash stands for it.
      longest: The most tokens that are fed for one request.
      blocks: The blocks of all prompts, shared or not.
    """

    def __init__(self, spool: IO[bytes], kind: Kind, block_size: int | None) -> None:
        self.kind, self.block_size = kind, block_size or _USUAL_BLOCK_SIZE[kind]
        self.fed_block_size = _TOKENS_PER_HASH if kind is Kind.HASHES else self.block_size
        self.requests = self.prompt_tokens = self.blocks = self.longest = 0
        self._spool, self._batches = spool, 0

    def batches(self) -> Iterator[Prompts]:
        """All requests, in order."""
        self._spool.seek(0)
        for _ in range(self._batches):
            ids, lengths, salts = (np.load(self._spool) for _ in range(3))
            room = lengths
            if self.kind is Kind.HASHES:
                # A hash is two words of 32 bits, and so two tokens.
                ids = np.repeat(ids, _TOKENS_PER_HASH // 2).view(np.int32)
                room = lengths + -lengths % _TOKENS_PER_HASH
            yield Prompts(ids, np.cumsum(room, dtype=np.int32) - room, lengths, salts)

    def _add_batch(self, requests: Iterator[Request]) -> bool:
        """Spools the next batch. Returns whether there was one."""
        ids, lengths, blocks = array.array("Q" if self.kind is Kind.HASHES else "i"), [], 0
        salts = np.zeros((BATCH_REQUESTS, LANES), np.uint32)
        for index, request in enumerate(itertools.islice(requests, BATCH_REQUESTS)):
            own_ids, length = self._ids_and_length(request)
            lengths.append(self._fed_length(length))
            if request.salt is not None:
                salts[index] = make_salt(request.salt)
            ids += own_ids
            self.prompt_tokens += length
            blocks += -(-length // self.block_size)
            batch_tokens = blocks * _TOKENS_PER_HASH if self.kind is Kind.HASHES else len(ids)
            if batch_tokens >= BATCH_TOKENS:
                break
        if lengths:
            np.save(self._spool, np.asarray(ids))
            np.save(self._spool, np.array(lengths, np.int32))
            np.save(self._spool, salts[: len(lengths)])
            self.requests, self.blocks = self.requests + len(lengths), self.blocks + blocks
            self.longest, self._batches = max(self.longest, *lengths), self._batches + 1
        return bool(lengths)

    def _ids_and_length(self, request: Request) -> tuple[array.array, int]:
        prompt: Any = request.prompt
        if (kind := _kind(request)) is not self.kind:
            raise ValueError(
                f"{request.where}: expected {self.kind.value}, as on the first line, "
                f"got {kind.value}"
            )
        if kind is Kind.TOKENS:
            return prompt, len(prompt)
        if len(prompt.ids) != (expected := -(-prompt.length // self.block_size)):
            raise ValueError(
                f"{request.where}: hash_ids must have {expected} ids, one for each "
                f"{self.block_size} tokens of input_length {prompt.length}, got "
                f"{len(prompt.ids)}. --block-size gives the tokens that an id stands for"
            )
        return prompt.ids, prompt.length

    def _fed_length(self, length: int) -> int:
        full, rest = divmod(length, self.block_size)
        return full * _TOKENS_PER_HASH + (rest > 0) if self.kind is Kind.HASHES else length


def _kind(request: Request) -> Kind:
    return Kind.HASHES if isinstance(request.prompt, Hashes) else Kind.TOKENS


@contextlib.contextmanager
def spooled(requests: Iterable[Request], block_size: int | None = None) -> Iterator[Trace]:
    """The trace of tokenized requests, in a temporary file that lasts as long as the context."""
    rest = iter(requests)
    if (first := next(rest, None)) is None:
        raise ValueError("the trace must hold at least one request, got none")
    with tempfile.TemporaryFile() as spool:
        trace, rest = Trace(spool, _kind(first), block_size), itertools.chain([first], rest)
        while trace._add_batch(rest):
            pass
        yield trace
