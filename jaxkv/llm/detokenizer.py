"""From a sample's tokens to its text, as they come."""

import dataclasses
from collections.abc import Sequence

from tokenizers.decoders import DecodeStream

from jaxkv.llm.tokenizer import Tokenizer

_BROKEN = "\ufffd"  # What bytes decode to that are no character, or only the start of one.
_MAX_PENDING = 8  # If so many tokens in a row give no text, some of their bytes are invalid.
_MAX_MISSING = 3  # Bytes of an unfinished character.
# The bytes 0x80 and 0xA0, as tokens of SentencePiece and of byte-level BPE. Any unfinished
# character can be finished by repeating one of the two.
_CONTINUATION_BYTES = ("<0x80>", "<0xA0>", "\u0122", "\u0142")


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


class Detokenizer:
    """Gives a sample's text in pieces, and holds back what may turn out to start a stop string.

    Attributes:
      count: The tokens that have been added.
      stop_string: The one that ended the text, or None. Nothing may be added after that.
    """

    def __init__(self, tokenizer: Tokenizer, options: TextOptions) -> None:
        self._options, self._decoder = options, _StreamDecoder(tokenizer, options.continues)
        self._skipped = tokenizer.special if options.skip_special_tokens else {}
        self._held = ""
        self.count = 0
        self.stop_string: str | None = None

    def add(self, token: int) -> str:
        self.count += 1
        if token not in self._skipped:
            return self._release(self._decoder.add(token))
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


class _StreamDecoder:
    """The tokenizers library's stream decoder, kept going where bytes are not valid UTF-8.

    That decoder gives nothing for as long as its text ends in U+FFFD, and has no way to end. It
    also raises if a bad byte follows a character that was spelled in bytes.
    """

    def __init__(self, tokenizer: Tokenizer, continues: bool) -> None:
        self._tokenizer = tokenizer
        self._pending: list[int] = []  # The tokens that have given no text yet.
        self._restart(tokenizer.word if continues else [])

    def add(self, token: int) -> str:
        self._pending.append(token)
        try:
            text = self._stream.step(self._tokenizer.backend, token)
        except Exception as error:  # It raises no narrower class.
            if "Invalid prefix" not in str(error):
                raise
            return self._replayed(self._pending)
        if text:
            self._before, self._pending = self._tokenizer.word, []
            return text
        return self._forced() if len(self._pending) >= _MAX_PENDING else ""

    def flush(self, is_cut: bool) -> str:
        text = self._decode(self._pending)
        if is_cut and text.endswith(_BROKEN):
            text = text[: len(text) - self._unfinished()]
        self._restart(self._tokenizer.word)
        return text

    def _restart(self, before: list[int]) -> None:
        """SentencePiece drops the space that starts a text, so one that goes on follows a word."""
        self._stream, self._before = DecodeStream(before, skip_special_tokens=False), before
        self._pending = []

    def _replayed(self, tokens: list[int]) -> str:
        """The text of these tokens, from a stream decoder that has been started afresh."""
        self._restart(self._tokenizer.word)
        return "".join(map(self.add, tokens))

    def _forced(self) -> str:
        """The text of the first few pending tokens, if they end where no character is split.

        A split character gives more U+FFFD than a whole one, so the shortest text has none.
        """
        pending = self._pending

        def length(cut: int) -> int:
            rest = self._decode(pending[cut:], self._tokenizer.word)
            return len(self._decode(pending[:cut])) + len(rest)

        last = len(pending) - _MAX_MISSING
        cut = min(range(last - _MAX_PENDING + _MAX_MISSING + 1, last + 1), key=length)
        if length(cut) > len(self._decode(pending)):
            return ""
        return self._decode(pending[:cut]) + self._replayed(pending[cut:])

    def _unfinished(self) -> int:
        """How many U+FFFD at the end would be one character, had a few more bytes come."""
        backend = self._tokenizer.backend
        if backend.decoder is None:
            return 0
        tokens = [token for token in map(backend.id_to_token, self._pending) if token is not None]
        endings = [[byte] * n for byte in _CONTINUATION_BYTES for n in range(_MAX_MISSING + 1)]
        counts = [backend.decoder.decode(tokens + ending).count(_BROKEN) for ending in endings]
        return counts[0] - min(counts)

    def _decode(self, tokens: list[int], before: list[int] | None = None) -> str:
        before = self._before if before is None else before
        decode = self._tokenizer.decode
        return decode(before + tokens, False).removeprefix(decode(before, False))
