"""A trace that is read and checked once, then kept on disk to be replayed many times."""

import array
import contextlib
import itertools
import pickle
import tempfile
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import numpy as np

from jaxkv.blocks.digest import LANES, make_salt
from jaxkv.request_files import Hashes, RequestLine

BATCH_REQUESTS = 1024
BATCH_TOKENS = 2**18  # A batch ends with the request that reaches this.
_TOKENS_PER_HASH = 16  # These stand in for a hashed block, whose real tokens are unknown.
_KINDS = {False: "tokens", True: "block hashes"}
_NO_SALT = np.zeros(LANES, np.uint32)


class TraceBatch(NamedTuple):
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

    def __init__(self, spool: IO[bytes], is_hashed: bool, block_size: int | None) -> None:
        self.block_size = block_size or (512 if is_hashed else 16)
        self.fed_block_size = _TOKENS_PER_HASH if is_hashed else self.block_size
        self.requests = self.prompt_tokens = self.blocks = self.longest = 0
        self._spool, self._is_hashed, self._batches = spool, is_hashed, 0

    def batches(self) -> Iterator[TraceBatch]:
        """All requests, in order."""
        self._spool.seek(0)
        for _ in range(self._batches):
            ids, lengths, salts = pickle.load(self._spool)
            room = lengths
            if self._is_hashed:
                # A hash is two words of 32 bits, and so two tokens.
                ids = np.repeat(ids, _TOKENS_PER_HASH // 2).view(np.int32)
                room = lengths + -lengths % _TOKENS_PER_HASH
            yield TraceBatch(ids, np.cumsum(room, dtype=np.int32) - room, lengths, salts)

    def _add_batch(self, lines: Iterator[RequestLine]) -> None:
        ids, lengths, salts = array.array("Q" if self._is_hashed else "i"), [], []
        for line in itertools.islice(lines, BATCH_REQUESTS):
            own_ids, length = self._check_prompt(line)
            full, rest = divmod(length, self.block_size)
            ids += own_ids
            lengths.append(full * _TOKENS_PER_HASH + (rest > 0) if self._is_hashed else length)
            salts.append(_NO_SALT if line.salt is None else make_salt(line.salt))
            self.prompt_tokens += length
            self.blocks += full + (rest > 0)
            if len(ids) * (_TOKENS_PER_HASH if self._is_hashed else 1) >= BATCH_TOKENS:
                break
        pickle.dump((np.asarray(ids), np.array(lengths, np.int32), np.array(salts)), self._spool)
        self.requests, self._batches = self.requests + len(lengths), self._batches + 1
        self.longest = max(self.longest, *lengths)

    def _check_prompt(self, line: RequestLine) -> tuple[array.array, int]:
        """Returns its ids or hashes, and its length in real tokens."""
        prompt: Any = line.prompt
        if isinstance(prompt, Hashes) != self._is_hashed:
            raise ValueError(
                f"{line.where}: expected {_KINDS[self._is_hashed]}, as on the first line, "
                f"got {_KINDS[not self._is_hashed]}"
            )
        if not self._is_hashed:
            return prompt, len(prompt)
        if len(prompt.ids) != (expected := -(-prompt.length // self.block_size)):
            raise ValueError(
                f"{line.where}: hash_ids must have {expected} ids, one for each "
                f"{self.block_size} tokens of input_length {prompt.length}, got "
                f"{len(prompt.ids)}. --block-size gives the tokens that an id stands for"
            )
        return prompt.ids, prompt.length


@contextlib.contextmanager
def spooled(lines: Iterator[RequestLine], block_size: int | None = None) -> Iterator[Trace]:
    """The trace of one or more tokenized requests, in a file that lasts as long as the context."""
    with tempfile.TemporaryFile() as spool:
        first = next(lines)
        trace = Trace(spool, isinstance(first.prompt, Hashes), block_size)
        for head in itertools.chain([first], lines):
            trace._add_batch(itertools.chain([head], lines))
        yield trace
