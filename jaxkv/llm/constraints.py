"""Holding samples to their grammars, with llguidance's matchers on the host."""

import functools
import hashlib
import re
from collections.abc import Collection, Sequence

import llguidance
import numpy as np

from jaxkv import Finish
from jaxkv._xla.masked import NONE
from jaxkv.engine.handle import HostSample
from jaxkv.llm.tokenizer import Tokenizer

_KEPT_GRAMMARS = 64


class Matchers:
    """Compiles grammars for one tokenizer, which takes about a second to index.

    Attributes:
      end_tokens: Those that a grammar allows at its end.
      special: The ids of the tokens that no text matches.
    """

    def __init__(self, tokenizer: Tokenizer, vocab: int, end_tokens: Collection[int]) -> None:
        self.end_tokens = sorted(token for token in end_tokens if token < vocab)
        if not self.end_tokens:
            raise ValueError(
                "a constrained reply needs a token to end on, and the tokenizer has no EOS"
            )
        from llguidance.hf import from_tokenizer  # It imports transformers, which takes seconds.

        backend = tokenizer.backend
        size = max(vocab, max(backend.get_vocab().values()) + 1)
        indexed = from_tokenizer(tokenizer.pretrained, size, self.end_tokens)
        added = backend.get_added_tokens_decoder().items()
        self.special = {token.content: id for id, token in added if indexed.is_special_token(id)}
        self._compile = functools.lru_cache(_KEPT_GRAMMARS)(functools.partial(_compile, indexed))

    def check(self, grammar: str) -> None:
        """Raises a `ValueError` that says what cannot be enforced, if anything."""
        self._compile(grammar)

    def start(self, grammar: str) -> llguidance.LLMatcher:
        return self._compile(grammar).deep_copy()


class Grammars:
    """The `Constraint` of a call whose prompts have these grammars, or None.

    A sample's matcher catches up with its tokens when it is next asked, so it needs no word of
    preemption or of guesses.

    Attributes:
      error: Why a matcher gave up, if one has. Its sample then ends as `Finish.ERROR`.
    """

    def __init__(self, matchers: Matchers, grammars: Sequence[str | None]) -> None:
        self._matchers, self._grammars = matchers, grammars
        self._running: dict[HostSample, tuple[llguidance.LLMatcher, int]] = {}
        self.error: str | None = None

    @property
    def name(self) -> str:
        return hashlib.sha256(ascii(self._grammars).encode()).hexdigest()

    def stop_tokens_of_each(self, asked: list[int]) -> np.ndarray:
        """`int32[R, stops]`. A reply that has a grammar ends where that does, and nowhere else."""
        stops = np.full((2, len(asked) + len(ends := self._matchers.end_tokens)), NONE, np.int32)
        stops[0, : len(asked)], stops[1, : len(ends)] = asked, ends
        return stops[[int(grammar is not None) for grammar in self._grammars]]

    def allowed(self, sample: HostSample) -> np.ndarray | None:
        if (grammar := self._grammars[sample.request]) is None:
            return None
        matcher, seen = self._running.get(sample) or (self._matchers.start(grammar), 0)
        self._running[sample] = matcher, len(sample.tokens)
        if new := sample.tokens[seen:]:
            matcher.consume_tokens(new)
        words = np.frombuffer(matcher.compute_bitmask(), np.uint32).copy()
        if matcher.is_error():  # It would allow the end, and the reply would pass for a whole one.
            self.error = _first_lines(matcher.get_error())
            return np.zeros_like(words)
        if not matcher.is_accepting():  # An end token may be ordinary text too.
            for token in self._matchers.end_tokens:
                words[token // 32] &= ~np.uint32(1 << token % 32)
        return words

    def is_cut(self, sample: HostSample) -> bool:
        return self._grammars[sample.request] is not None and sample.finish == Finish.LENGTH

    def forget(self, sample: HostSample) -> None:
        self._running.pop(sample, None)


def _compile(tokenizer: llguidance.LLTokenizer, grammar: str) -> llguidance.LLMatcher:
    limits = llguidance.LLParserLimits(verbose_errors=False)
    matcher = llguidance.LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
    matcher.compute_bitmask()  # A grammar that is too complex shows that only now.
    if problem := matcher.get_error() or "; ".join(matcher.get_grammar_warnings()):
        raise ValueError(f"its constraint cannot be enforced: {_first_lines(problem)}")
    return matcher


def _first_lines(error: str) -> str:
    """llguidance's message, without its pointers into a grammar that the user did not write."""
    if "NoExtensionBias" in error:
        return "no text can follow it"
    cause = re.split(r"\n +\d+ \|", re.sub(r"^at \d+\(\d+\): ", "", error))[0]
    return " ".join(cause.split())[:300]
