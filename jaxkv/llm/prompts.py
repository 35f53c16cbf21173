"""From the prompts and the pairs of a call to token ids that the model can run."""

import contextlib
import dataclasses
import numbers
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxkv._xla.masked import NONE
from jaxkv.blocks.attachments import Vectors
from jaxkv.config import MAX_INDEX
from jaxkv.llm.messages import Messages
from jaxkv.llm.results import PromptError
from jaxkv.llm.tokenizer import Tokenizer
from jaxkv.models import CheckpointError

TokenIds = Sequence[int] | np.ndarray | jax.Array
Prompt = str | Messages | TokenIds
Pair = tuple[Prompt, str | TokenIds]
TemplateArgs = Mapping[str, Any] | None

_LISTS = list | tuple | range | np.ndarray | jax.Array


@dataclasses.dataclass(frozen=True)
class Encoder:
    """Tokenizes prompts and pairs, or raises a `PromptError` for the first that cannot be run.

    Attributes:
      vectors: Each prompt's, or None. An id at a vector's position may lie past the vocabulary.
    """

    tokenizer: Tokenizer
    vocab_size: int
    max_seq_len: int
    vectors: Sequence[Vectors | None]

    def prompts(self, prompts: Sequence[Any], args: Sequence[TemplateArgs]) -> list[np.ndarray]:
        encoded = []
        for index, (prompt, template_args) in enumerate(zip(prompts, args, strict=True)):
            with as_prompt_error(index):
                ids = self._context(prompt, template_args, self.vectors[index])
                if len(ids) >= self.max_seq_len:
                    raise ValueError(
                        f"it must be shorter than max_seq_len={self.max_seq_len}, got {len(ids)} "
                        "tokens"
                    )
            encoded.append(ids)
        return encoded

    def pairs(
        self, pairs: Sequence[Pair], args: Sequence[TemplateArgs]
    ) -> list[tuple[np.ndarray, int]]:
        """The ids of each whole text, and where in them its continuation starts."""
        encoded = []
        for index, (pair, template_args) in enumerate(zip(pairs, args, strict=True)):
            with as_prompt_error(index):
                ids, start = self._pair(*pair, template_args, self.vectors[index])
                if len(ids) > self.max_seq_len + 1:
                    raise ValueError(
                        "all but the last token of a pair must fit in "
                        f"max_seq_len={self.max_seq_len}, got {len(ids)} tokens"
                    )
            encoded.append((ids, start))
        return encoded

    def _pair(
        self, context: Any, continuation: Any, args: TemplateArgs, vectors: Vectors | None
    ) -> tuple[np.ndarray, int]:
        if isinstance(context, str) and isinstance(continuation, str) and continuation:
            # Most tokens begin with their space. Were it scored only where it is part of one,
            # "4" would seem likelier beside "four" than it is.
            kept = context.rstrip(" ") or context
            context, continuation = kept, context[len(kept) :] + continuation
        elif is_list_of_strings(continuation):
            raise TypeError("a pair has one continuation: write [(context, c) for c in choices]")
        elif not isinstance(continuation, str | _LISTS) or _starts_with_message(continuation):
            raise TypeError(
                f"a continuation is a string or token ids, got {reprlib.repr(continuation)}"
            )
        head = self._context(context, args, vectors)
        if not isinstance(continuation, str):
            return np.concatenate([head, self._from_caller(continuation)]), len(head)
        if isinstance(context, str):
            # A token that spans the two, such as " rain" of "It is ra" and "in", is scored.
            whole = self._context(context + continuation, args)
            is_same = head[: len(whole)] == whole[: len(head)]
            if start := int(is_same.cumprod().sum()):
                return whole, start
        tail = self.tokenizer.encode_after(head.tolist(), continuation, self.max_seq_len)
        return np.concatenate([head, self._from_tokenizer(tail)]), len(head)

    def _context(
        self, prompt: Any, args: TemplateArgs, vectors: Vectors | None = None
    ) -> np.ndarray:
        if is_token_ids(prompt):
            return self._from_caller(prompt, vectors)
        if isinstance(prompt, _LISTS) and getattr(prompt, "ndim", 1) == 1 and len(prompt) == 0:
            raise ValueError("it must have at least one message or token id, got none")
        if is_list_of_strings(prompt):
            raise TypeError(
                "expected one prompt, got a list of strings. Pass several prompts to generate(), "
                "or call this for each"
            )
        if not (ids := self.tokenizer.encode(prompt, args, self.max_seq_len)):
            raise ValueError("it is empty, and this model has no BOS token to start from")
        return self._from_tokenizer(ids)

    def _from_tokenizer(self, ids: list[int]) -> np.ndarray:
        if max(ids, default=0) >= self.vocab_size:
            raise ValueError(
                f"the model knows token ids below {self.vocab_size}, its tokenizer gave {max(ids)}"
            )
        return np.array(ids, np.int32)

    def _from_caller(self, value: Any, vectors: Vectors | None = None) -> np.ndarray:
        ids, limit = _checked_ids(value), np.asarray(self.vocab_size)
        if vectors is not None:
            limit = np.where(np.isin(np.arange(len(ids)), vectors.place), MAX_INDEX, limit)
        if (outside := np.flatnonzero((ids < 0) | (ids >= limit))).size:
            hint = ". Leave the padding out" if ids[outside[0]] == NONE else ""
            raise ValueError(
                f"token ids must be in 0 .. {self.vocab_size - 1}, got {ids[outside[0]]} at index "
                f"{outside[0]}{hint}"
            )
        return ids.astype(np.int32)


def is_token_ids(prompt: Any) -> bool:
    """Whether a prompt is meant as token ids, to judge by its first item. The rest may be bad."""
    if not isinstance(prompt, _LISTS) or getattr(prompt, "ndim", 1) == 0 or len(prompt) == 0:
        return False
    return hasattr(prompt, "dtype") or _is_number(prompt[0])


def is_list_of_strings(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], str)


def unpadded_ids(value: Any) -> list[int]:
    ids = _checked_ids([value] if _is_number(value) else value)
    if (outside := ids[(ids < NONE) | (ids > MAX_INDEX)]).size:
        raise ValueError(f"token ids must be in 0 .. {MAX_INDEX}, or -1, got {outside[0]}")
    return ids[ids != NONE].tolist()


def _checked_ids(value: Any) -> np.ndarray:
    with contextlib.suppress(ValueError):  # NumPy refuses a ragged list.
        ids = np.asarray(value)
        if ids.ndim == 1 and (ids.dtype.kind in "iu" or not ids.size):
            return ids.astype(np.int64)
        if ids.ndim > 1:
            raise TypeError(f"token ids must be one list, got shape {ids.shape}: pass each row")
    raise TypeError(f"token ids must be one list of integers, got {reprlib.repr(value)}")


def listed_prompts(prompts: Any) -> list[Prompt]:
    expected = "prompts must be a string or a list of strings"
    if isinstance(prompts, str):
        return [prompts]
    if isinstance(prompts, bytes | Mapping) or not hasattr(prompts, "__iter__"):
        raise TypeError(f"{expected}, got {reprlib.repr(prompts)}")
    listed = list(np.asarray(prompts) if isinstance(prompts, jax.Array) else prompts)
    for index, prompt in enumerate(listed):
        if _is_number(prompt):
            hint = ". The token ids of one prompt go in a list of their own, as in [[1, 2, 3]]"
        elif isinstance(prompt, str | _LISTS):
            continue
        else:
            hint = ". Pass a conversation to chat()" if isinstance(prompt, Mapping) else ""
        raise TypeError(f"{expected}, got {reprlib.repr(prompt)} at index {index}{hint}")
    return listed


def listed_pairs(pairs: Any) -> list[Pair]:
    is_iterable = hasattr(pairs, "__iter__") and not isinstance(pairs, str)
    listed = list(pairs) if is_iterable else [pairs]
    for pair in listed:
        if not isinstance(pair, list | tuple) or len(pair) != 2 or _is_number(pair[0]):
            raise TypeError(
                f'expected a list of pairs, such as [("The sky is", " blue")], got '
                f"{reprlib.repr(pair)} in place of a pair"
            )
    return listed


def _starts_with_message(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], Mapping)


def _is_number(value: Any) -> bool:
    is_scalar = isinstance(value, np.ndarray | jax.Array) and value.ndim == 0
    return is_scalar or isinstance(value, numbers.Number)


@contextlib.contextmanager
def as_prompt_error(index: int) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except (TypeError, ValueError) as error:
        raise PromptError(index, str(error)) from error
