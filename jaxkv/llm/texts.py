"""From the tokens that a handle has gathered to what `LLM` gives back."""

import dataclasses
import math
import warnings
from collections.abc import Iterator, Sequence

import numpy as np

from jaxkv import Finish
from jaxkv.engine.handle import Handle, HostSample
from jaxkv.llm.constraints import Grammars
from jaxkv.llm.detokenizer import Detokenizer, TextOptions, decode_whole
from jaxkv.llm.replies import Reply
from jaxkv.llm.results import Completion, Likelihood
from jaxkv.llm.tokenizer import Tokenizer


class Texts:
    """The samples of one call as text. Each prompt's `options` say how they become that."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        options: Sequence[TextOptions],
        replies: Sequence[Reply],
        dtype: np.dtype,
    ) -> None:
        self.tokenizer, self.options, self.dtype = tokenizer, options, dtype
        self.replies = replies
        self._running: dict[HostSample, Detokenizer] = {}

    def find_stop(self, sample: HostSample) -> int | None:
        """A handle's `ends_after`: it follows each running sample's text to a stop string."""
        if not (options := self.options[sample.request]).stop:
            return None
        text = self._running.pop(sample, None) or Detokenizer(self.tokenizer, options)
        for token in sample.tokens[text.count :]:
            text.add(token)
            if text.stop_string is not None:
                return text.count
        if sample.finish == Finish.RUNNING:
            self._running[sample] = text
        return None

    def completions(self, handle: Handle, has_n: bool) -> list[Completion] | list[list[Completion]]:
        """For each prompt of a handle that is over, its sample or the list of them."""
        _warn_of_errors(handle, self.dtype)
        if has_n:
            return [[self._completion(handle, s) for s in siblings] for siblings in handle.siblings]
        return [self._completion(handle, sample) for sample in handle.samples]

    def _completion(self, handle: Handle, sample: HostSample) -> Completion:
        options, tokens = self.options[sample.request], _text_tokens(handle, sample)
        is_cut = sample.finish != Finish.STOP
        if options.stop:
            detokenizer = Detokenizer(self.tokenizer, options)
            text = Completion("".join([*map(detokenizer.add, tokens), detokenizer.finish(is_cut)]))
            text.stop_string = detokenizer.stop_string
        else:
            text = Completion(decode_whole(self.tokenizer, options, tokens, is_cut))
        text.tokens, text.logprobs = list(sample.tokens), list(sample.logprobs)
        text.finish = sample.finish if text.stop_string is None else Finish.STOP
        text.prompt_tokens = len(handle.prompts[sample.request])
        text.cached_tokens = handle.siblings[sample.request][0].cached
        if handle.settings.stages.top_logprobs:
            text.top_tokens, text.top_logprobs = sample.top_tokens, sample.top_logprobs
        if sample.processor_state is not None:
            text.processor_state = sample.processor_state
        if handle.extras is not None:
            text.extras = handle.extras_of(sample)
        text._reply = self.replies[sample.request], tokens
        return text


class Pieces:
    """Reads the text of a handle's only sample, as far as it has been made.

    Attributes:
      is_whole: Whether all of it has been taken.
      splits: Whether it keeps the special tokens, for `reply.split`.
    """

    def __init__(self, texts: Texts, handle: Handle, splits: bool = False) -> None:
        self._handle, self._dtype, self.is_whole = handle, texts.dtype, False
        options, self.reply = texts.options[0], texts.replies[0]
        self.splits = splits and options.skip_special_tokens and self.reply.can_split
        if self.splits:
            options = dataclasses.replace(options, skip_special_tokens=False)
        self._text = Detokenizer(texts.tokenizer, options)

    def has_more(self) -> bool:
        return self._handle.shown > self._text.count

    def take(self) -> Iterator[str]:
        """A piece for each new token that has any text, and at the end what was held back."""
        handle, text, (sample,) = self._handle, self._text, self._handle.samples
        if is_over := handle.is_over:  # It warns first, as the reader may leave at the last piece.
            _warn_of_errors(handle, self._dtype)
        tokens = _text_tokens(handle, sample) if is_over else sample.tokens
        for token in tokens[text.count : None if is_over else handle.shown]:
            piece = text.add(token)
            handle.read = None if handle.read is None else text.count
            if piece:
                yield piece
        self.is_whole = is_over
        if is_over and (rest := text.finish(is_cut=sample.finish != Finish.STOP)):
            yield rest


def likelihoods(handle: Handle, dtype: np.dtype) -> list[Likelihood]:
    """Those of a handle that has scored its prompts."""

    def likelihood(sample: HostSample, text: np.ndarray, count: int) -> Likelihood:
        logprobs = sample.logprobs + [math.nan] * (count - len(sample.logprobs))
        is_greedy = sample.is_greedy and sample.finish == Finish.LENGTH
        scored = text[len(text) - count :].tolist()
        return Likelihood(scored, logprobs, is_greedy, sample.cached, handle.extras_of(sample))

    _warn_of_errors(handle, dtype)
    return list(map(likelihood, handle.samples, handle.prompts, handle.requests.limit.tolist()))


def _text_tokens(handle: Handle, sample: HostSample) -> list[int]:
    """Its tokens, but for a stop token at their end."""
    stops = handle.settings.stop_tokens[sample.request]
    has_stop = sample.finish == Finish.STOP and sample.tokens[-1] in stops
    return sample.tokens[:-1] if has_stop else sample.tokens


def _warn_of_errors(handle: Handle, dtype: np.dtype) -> None:
    grammars = handle.constraint if isinstance(handle.constraint, Grammars) else None
    if grammars is not None and (cut := sum(map(grammars.is_cut, handle.samples))):
        warnings.warn(
            f"the token limit cut {cut} of {len(handle.samples)} replies short of what their "
            "constraint asks for, so they ended as Finish.LENGTH: raise max_new_tokens",
            stacklevel=2,
        )
    if failed := sum(sample.finish == Finish.ERROR for sample in handle.samples):
        cause = "the model gave NaN logits"
        if handle.shapes_logits or handle.settings.stages.bans or handle.settings.stages.biases:
            cause += ", or no token was allowed"
        if grammars is not None and grammars.error:
            cause = f"a constraint could not be followed ({grammars.error})"
        outcome = "pairs have NaN logprobs" if handle.scores else "samples ended as Finish.ERROR"
        if dtype == np.float16:
            outcome += ". It may overflow float16: try float32"
        warnings.warn(f"{cause}, so {failed} of {len(handle.samples)} {outcome}", stacklevel=2)
