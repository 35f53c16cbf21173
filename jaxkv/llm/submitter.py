"""Checks and tokenizes the arguments of an `LLM`'s call, and submits it to the engine."""

import dataclasses
from collections.abc import Collection
from typing import Any

import numpy as np

from jaxkv import Sampling
from jaxkv.checks import whole_number
from jaxkv.generation.host.calls import Call
from jaxkv.generation.requests import Requests, checked_requests
from jaxkv.llm import options
from jaxkv.llm.detokenizer import TextOptions
from jaxkv.llm.engine import Engine
from jaxkv.llm.generation_config import GenerationConfig
from jaxkv.llm.prompts import Encoder, Pair, Prompt, TemplateArgs, is_token_ids
from jaxkv.llm.requests import PendingScores, PendingTexts, StopStrings
from jaxkv.llm.tokenizer import Tokenizer
from jaxkv.sampling.parameters import per_request
from jaxkv.sampling.picking import check_top_logprobs


class Submitter:
    """Checks everything first, so that a call that is refused has changed nothing.

    `LLM.generate` describes the arguments.
    """

    def __init__(
        self, engine: Engine, tokenizer: Tokenizer, vocab_size: int, checkpoint: GenerationConfig
    ) -> None:
        self._engine, self._tokenizer, self._checkpoint = engine, tokenizer, checkpoint
        self.vocab_size = vocab_size
        self._encoder = Encoder(tokenizer, vocab_size, engine.config.max_seq_len)

    def generate(
        self,
        prompts: list[Prompt],
        max_new_tokens: options.Limits,
        n: int | None,
        sampling: Sampling,
        seed: Any,
        stop: Any,
        stop_tokens: int | Collection[int] | None,
        salt: Any,
        template_args: Any,
        skip_special_tokens: bool,
        logprobs: str = "model",
        top_logprobs: int = 0,
        processor: Any = None,
        waits_for_reader: bool = False,
    ) -> PendingTexts:
        """With `waits_for_reader`, the call runs only a little ahead of what has been read."""
        config, count = self._engine.config, len(prompts)
        template_args = options.template_args_of(template_args, count)
        ids = self._encoder.prompts(prompts, template_args)
        stops = options.stop_strings_of(stop, count)
        if stop_tokens is None:
            stop_tokens = sorted(self._tokenizer.stop_tokens | self._checkpoint.stop_tokens)
            stops = [strings + self._checkpoint.stop_strings for strings in stops]
        requests = checked_requests(
            np.array([len(each) for each in ids], np.int32),
            options.limits_of(max_new_tokens, count, config.max_seq_len),
            sampling,
            options.key_of(seed, count, self._engine.secret_key),
            options.stop_tokens_of(stop_tokens),
            options.salts_of(salt, count),
            logprobs,
            top_logprobs,
            processor,
            {id: until for id, until in self._checkpoint.bans.items() if 0 <= id < self.vocab_size},
        )
        check_top_logprobs(top_logprobs, self.vocab_size)
        min_tokens = per_request(sampling, count).min_tokens.tolist()
        texts = [
            TextOptions(continues, skip_special_tokens, strings, least)
            for continues, strings, least in zip(
                map(_continues, prompts, template_args), stops, min_tokens, strict=True
            )
        ]
        call = Call(
            config,
            ids,
            dataclasses.replace(requests, transient=self._transient_tokens(prompts, template_args)),
            1 if n is None else whole_number("n", n),
            vocab=self.vocab_size,
            reserves=count > 1,
            ends_after=StopStrings(self._tokenizer, texts) if any(stops) else None,
        )
        call.read = 0 if waits_for_reader else None
        return PendingTexts(self._engine, call, self._tokenizer, texts)

    def score(self, pairs: list[Pair], salt: Any, template_args: Any) -> PendingScores:
        count = len(pairs)
        encoded = self._encoder.pairs(pairs, options.template_args_of(template_args, count))
        texts, starts = zip(*encoded, strict=True)
        lengths = np.array([len(text) for text in texts], np.int32)
        limits = lengths - np.array(starts, np.int32)
        requests = Requests(lengths, limits, options.salts_of(salt, count), settings=None)
        # Keeping rows vacant for the other choices of a question would leave steps half empty.
        call = Call(self._engine.config, texts, requests, reserves=False)
        return PendingScores(self._engine, call)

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


def _continues(prompt: Prompt, template_args: TemplateArgs) -> bool:
    """Whether the output goes on from the prompt's text, rather than starting a reply."""
    if isinstance(prompt, str):
        return prompt != ""
    return is_token_ids(prompt) or bool((template_args or {}).get("continue_final_message"))
