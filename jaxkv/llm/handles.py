"""From the arguments of an `LLM`'s call to the handle that its engine takes."""

import functools
from collections.abc import Collection
from typing import Any

import numpy as np

from jaxkv.checks import check_samples, whole_number
from jaxkv.engine.handle import Handle
from jaxkv.llm import options
from jaxkv.llm.detokenizer import TextOptions
from jaxkv.llm.generation_config import GenerationConfig
from jaxkv.llm.prompts import Encoder, Pair, Prompt, TemplateArgs, is_token_ids
from jaxkv.llm.served import ServedModel
from jaxkv.llm.texts import Texts
from jaxkv.llm.tokenizer import Tokenizer
from jaxkv.sampling.picking import check_top_logprobs
from jaxkv.sampling.processors import checked_processor, snapshot
from jaxkv.scheduler.order import ragged_order
from jaxkv.scheduler.requests import Requests, checked_requests


class HandleMaker:
    """Checks and tokenizes everything first, so that a call that is refused has changed nothing.

    `LLM.generate` describes the arguments. Those that are not about text go on as they are.
    """

    def __init__(
        self, served: ServedModel, tokenizer: Tokenizer, checkpoint: GenerationConfig
    ) -> None:
        self._served, self._tokenizer, self._checkpoint = served, tokenizer, checkpoint
        self._encoder = Encoder(tokenizer, served.vocab_size, served.config.max_seq_len)

    def to_generate(
        self,
        prompts: list[Prompt],
        max_new_tokens: options.Limits,
        n: int | None,
        *,
        seed: Any = None,
        stop: Any = None,
        stop_tokens: int | Collection[int] | None = None,
        salt: Any = None,
        template_args: Any = None,
        skip_special_tokens: bool = True,
        processor: Any = None,
        **others: Any,
    ) -> tuple[Handle, Texts]:
        longest, vocab = self._served.config.max_seq_len, self._served.vocab_size
        count = len(prompts)
        template_args = options.template_args_of(template_args, count)
        ids = self._encoder.prompts(prompts, template_args)
        stops = options.stop_strings_of(stop, count)
        if stop_tokens is None:
            stop_tokens = sorted(self._tokenizer.stop_tokens | self._checkpoint.stop_tokens)
            stops = [strings + self._checkpoint.stop_strings for strings in stops]
        lengths, (keys, unseeded) = _lengths(ids), options.keys_of(seed, count)
        requests = checked_requests(
            lengths,
            np.minimum(options.limits_of(max_new_tokens, count, longest), longest - lengths),
            salt=options.salts_of(salt, count),
            reserves=count > 1,
            transient=self._transient_tokens(prompts, template_args),
            key=keys,
            stop_tokens=options.stop_tokens_of(stop_tokens),
            bans=self._bans,
            **others,
        )
        assert requests.settings is not None
        check_top_logprobs(requests.settings.stages.top_logprobs, vocab)
        check_samples(count, n := 1 if n is None else whole_number("n", n))
        each = zip(
            prompts,
            template_args,
            stops,
            requests.settings.sampling.min_tokens.tolist(),
            strict=True,
        )
        text_options = [
            TextOptions(_continues(prompt, args), skip_special_tokens, strings, least)
            for prompt, args, strings, least in each
        ]
        texts = Texts(self._tokenizer, text_options, self._served.weights.dtype)
        processor = checked_processor(processor)
        return Handle(
            ids,
            requests,
            n,
            order=self._order(ids, requests),
            processor=processor and snapshot(processor, vocab, longest),
            ends_after=texts.find_stop if any(stops) else None,
            stop_strings=stops,
            unseeded=unseeded,
        ), texts

    def to_score(self, pairs: list[Pair], salt: Any, template_args: Any, **others: Any) -> Handle:
        count = len(pairs)
        encoded = self._encoder.pairs(pairs, options.template_args_of(template_args, count))
        ids, starts = zip(*encoded, strict=True)
        lengths, salt = _lengths(ids), options.salts_of(salt, count)
        # No row is kept vacant for the other choices of a question: steps would be half empty.
        limits = lengths - np.array(starts, np.int32)
        requests = checked_requests(lengths, limits, salt=salt, scores=True, **others)
        return Handle(ids, requests, order=self._order(ids, requests))

    @functools.cached_property
    def _bans(self) -> dict[int, int]:
        known = range(self._served.vocab_size)
        return {id: until for id, until in self._checkpoint.bans.items() if id in known}

    def _order(self, ids: Any, requests: Requests) -> list[int]:
        return ragged_order("prefix", ids, requests.salt, self._served.config.block_size)

    def _transient_tokens(
        self, prompts: list[Prompt], template_args: list[TemplateArgs]
    ) -> np.ndarray:
        """For each prompt, how many of its last tokens the conversation's next turn will lack."""
        counts, known = np.zeros(len(prompts), np.int32), {}
        for index, (prompt, args) in enumerate(zip(prompts, template_args, strict=True)):
            if not isinstance(prompt, str) and not is_token_ids(prompt):
                if id(args) not in known:
                    known[id(args)] = self._tokenizer.transient_tokens(args)
                counts[index] = known[id(args)]
        return counts


def _lengths(prompts: Any) -> np.ndarray:
    return np.array([len(prompt) for prompt in prompts], np.int32)


def _continues(prompt: Prompt, template_args: TemplateArgs) -> bool:
    """Whether the output goes on from the prompt's text, rather than starting a reply."""
    if isinstance(prompt, str):
        return prompt != ""
    return is_token_ids(prompt) or bool((template_args or {}).get("continue_final_message"))
