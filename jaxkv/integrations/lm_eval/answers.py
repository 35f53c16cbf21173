"""Finds the answer in a sample: after its thoughts, and before its first stop string."""

from collections.abc import Sequence

from lm_eval.models.utils import postprocess_generated_text

from jaxkv import LLM
from jaxkv.checks import whole_number


class Answers:
    """Decoding drops special tokens, so a mark that holds one is looked for among the ids."""

    def __init__(self, llm: LLM, think_end_token: str | int | None) -> None:
        self._llm, self._tokenizer = llm, llm.tokenizer
        added = self._tokenizer.added_tokens_decoder.values()
        self._special = [token.content for token in added if token.special]
        self._end_text, self._end_ids = None, ""
        if isinstance(end := think_end_token, str) and not end.isdigit():
            self._end_ids = self._special_ids(end)
            self._end_text = None if self._end_ids else end
        elif end is not None:
            id, highest = int(end) if isinstance(end, str) else end, len(self._tokenizer) - 1
            self._end_ids = _searchable([whole_number("think_end_token", id, 0, highest)])

    def certain_stops(self, until: list[str]) -> list[str]:
        """The stop strings at whose first sight a sample can end.

        A thought may hold any, and the space that a SentencePiece text begins with does not count.
        """
        thinks = self._end_text or self._end_ids
        return [] if thinks else [stop for stop in until if not stop.startswith(" ")]

    def read(self, tokens: Sequence[int], until: list[str]) -> str:
        until, ids = [*until, self._tokenizer.eos_token or ""], _searchable(tokens)
        if self._end_ids:
            ids = ids.rpartition(self._end_ids)[2]
        for stop in filter(None, map(self._special_ids, until)):
            ids = ids.partition(stop)[0]
        text = self._tokenizer.decode(list(map(ord, ids)), skip_special_tokens=True)
        text = text.lstrip() if self._end_ids else text
        return postprocess_generated_text(text, until, self._end_text)

    def _special_ids(self, mark: str) -> str:
        """The ids of a mark within a text, or none if decoding leaves all of it."""
        if not any(token in mark for token in self._special):
            return ""
        return _searchable(self._llm.encode(mark, after=[]))


def _searchable(ids: Sequence[int]) -> str:
    """A character for each id, as strings can be searched for a run and lists cannot."""
    return "".join(map(chr, ids))
