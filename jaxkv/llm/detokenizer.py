"""From a sample's tokens to its text, as they come."""

import codecs
import dataclasses
import itertools
from collections.abc import Iterable, Sequence

from jaxkv.llm.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True)
class TextOptions:
    """How the samples of one prompt become text.

    Attributes:
      continues: Whether the text goes on from the prompt's, rather than starting a reply.
      stop: The text ends before the first of these.
      min_tokens: A stop string that ends within so many tokens does not count.
    """

    continues: bool = False
    skip_special_tokens: bool = True
    stop: Sequence[str] = ()
    min_tokens: int = 0


def decode_whole(
    tokenizer: Tokenizer, options: TextOptions, tokens: Iterable[int], is_cut: bool
) -> str:
    """What a `Detokenizer` gives in all, for a finished sample that has no stop strings."""
    decoder = _Utf8Decoder(tokenizer, options.continues)
    skipped = tokenizer.special if options.skip_special_tokens else {}
    return decoder.add(token for token in tokens if token not in skipped) + decoder.flush(is_cut)


class Detokenizer:
    """Gives a sample's text in pieces, and holds back what may turn out to start a stop string.

    Attributes:
      count: The tokens that have been added.
      stop_string: The one that ended the text, or None. Nothing may be added after that.
    """

    def __init__(self, tokenizer: Tokenizer, options: TextOptions) -> None:
        self._options, self._decoder = options, _Utf8Decoder(tokenizer, options.continues)
        self._skipped = tokenizer.special if options.skip_special_tokens else {}
        self._held = ""
        self.count = 0
        self.stop_string: str | None = None

    def add(self, token: int) -> str:
        self.count += 1
        if token not in self._skipped:
            return self._release(self._decoder.add([token]))
        if self._skipped[token] not in self._stops:
            return ""
        text = self.finish()
        self.stop_string = self.stop_string or self._skipped[token]
        return text

    def finish(self, is_cut: bool = False) -> str:
        """The rest of the text. If a limit has cut its last character short, that is left out."""
        if self.stop_string is not None:
            return ""
        text, self._held = self._release(self._decoder.flush(is_cut)) + self._held, ""
        return text

    @property
    def _stops(self) -> Sequence[str]:
        return self._options.stop if self.count > self._options.min_tokens else ()

    def _release(self, new: str) -> str:
        """The held text and the new, up to a stop string or to what may be the start of one."""
        if not self._options.stop:
            return new
        text, old = self._held + new, len(self._held)
        found = [(text.find(stop, max(old - len(stop) + 1, 0)), stop) for stop in self._stops]
        if found := [match for match in found if match[0] >= 0]:
            end, self.stop_string = min(found)
            self._held = ""
            return text[:end]
        stops = self._options.stop
        unsure = (i for i in range(len(text)) if any(s.startswith(text[i:]) for s in stops))
        end = next(unsure, len(text))
        self._held = text[end:]
        return text[:end]


class _Utf8Decoder:
    """Joins the bytes of tokens into characters, with Python's incremental decoder.

    The tokenizers library's `DecodeStream` stalls or raises on bytes that are not valid UTF-8.
    """

    def __init__(self, tokenizer: Tokenizer, continues: bool) -> None:
        self._tokenizer, self._utf8 = tokenizer, codecs.getincrementaldecoder("utf-8")("replace")
        # SentencePiece drops the space that starts a text, so one that goes on follows a word.
        self._before = tokenizer.word if continues else []

    def add(self, tokens: Iterable[int]) -> str:
        raw_bytes, decode, data = self._tokenizer.raw_bytes, self._tokenizer.decode, []
        for raw, run in itertools.groupby(tokens, raw_bytes):
            ids, before = list(run), self._before
            if raw is None:
                text = decode(before + ids, False).removeprefix(decode(before, False))
                data.append(text.encode())
                self._before = ids[-1:]
            elif raw:
                data.append(raw * len(ids))
                self._before = self._tokenizer.word
        return self._utf8.decode(b"".join(data))

    def flush(self, is_cut: bool) -> str:
        return self._utf8.decode(b"", final=not is_cut)
