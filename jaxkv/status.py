"""What became of each row of a call, and how to turn a refusal into an exception."""

import enum

import jax
import numpy as np
import numpy.typing as npt


class CacheError(Exception):
    """A refused row, a cache that fails its audit, or a saved cache that cannot be restored."""


class Status(enum.IntEnum):
    """The outcome of one row. `raise_for_status` gives the cause and the remedy of each.

    A refused row changes nothing but the refusal counter, and the other rows go on. A padding row
    is `OK`. Rows get blocks in order: after the first that is `OUT_OF_BLOCKS`, so is each later
    one that needs a block.
    """

    OK = 0
    OUT_OF_BLOCKS = 1
    TOO_LONG = 2
    BAD_SEQ = 3
    BAD_LENGTH = 4
    UNCOMMITTED = 5
    TRIMMED = 6


_ADVICE = {
    Status.OUT_OF_BLOCKS: "the pool has no block left for it. "
    "Release a sequence, feed fewer tokens at once, or raise num_blocks",
    Status.TOO_LONG: "it would pass max_seq_len. End the sequence, or raise max_seq_len",
    Status.BAD_SEQ: "its slot is out of range, named by an earlier row, empty where it must be "
    "live, or live where it must be empty. Pick the slot by seq_lengths(cache)",
    Status.BAD_LENGTH: "its length or count is outside what the tokens or the sequence hold. "
    "Pass the number of real tokens, at least one for a prompt. With embeddings, give each "
    "position once and within the prompt, and feed a bidirectional run in one step. For compact, "
    "list ascending places",
    Status.UNCOMMITTED: "its last step is still open. Call commit(cache, step) first",
    Status.TRIMMED: "it needs blocks that were trimmed, or a state that no checkpoint holds. "
    "Use commit(cache, step, trim=False) on steps that may be rolled back. With recurrent layers, "
    "go back to a block boundary on which a step ended. Nothing goes back past a compaction",
}


def raise_for_status(status: npt.ArrayLike) -> None:
    """Raises `CacheError` for the first refused row, with the cause and the remedy.

    Args:
      status: `int32[B]` from any call, several stacked by `scan` or `vmap`, a `Step` or an
        `Admission`. It is read on the host, so call this outside `jit`.
    """
    status = getattr(status, "status", status)  # An Admission or a Step.
    if isinstance(status, jax.core.Tracer):
        raise TypeError(
            "raise_for_status runs on the host: return the status from the jitted function, "
            "and check it outside"
        )
    codes = np.atleast_1d(status)
    refused = np.argwhere(codes != Status.OK)
    if len(refused):
        index = tuple(refused[0].tolist())
        cause = Status(int(codes[index]))
        row = index[0] if codes.ndim == 1 else index
        others = f" ({len(refused)} rows were refused in all)" if len(refused) > 1 else ""
        raise CacheError(f"row {row} was refused with {cause.name}: {_ADVICE[cause]}{others}.")
