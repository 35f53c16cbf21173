"""From the arguments of an `LLM`'s call to the handle that its engine takes."""

import sys
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from jaxkv.cache.attachments import Form, checked_inputs
from jaxkv.checks import check_samples, whole_number
from jaxkv.engine.handle import Handle
from jaxkv.llm import options
from jaxkv.llm.constraints import Grammars, Matchers
from jaxkv.llm.detokenizer import TextOptions
from jaxkv.llm.embeddings import check_inside, list_each
from jaxkv.llm.generation_config import GenerationConfig
from jaxkv.llm.grammars import checked_tool_choice, is_constrained, write_grammar
from jaxkv.llm.messages import checked_messages
from jaxkv.llm.prompts import Encoder, Pair, Prompt, TemplateArgs, as_prompt_error, is_token_ids
from jaxkv.llm.replies import Reply
from jaxkv.llm.served import ServedModel
from jaxkv.llm.texts import Texts
from jaxkv.llm.tokenizer import Tokenizer
from jaxkv.sampling.biases import check_in_vocabulary
from jaxkv.sampling.picking import check_top_logprobs
from jaxkv.sampling.processors import checked_processor, snapshot
from jaxkv.scheduler.requests import checked_requests


class HandleMaker:
    """Checks and tokenizes everything first, so that a call that is refused has changed nothing.

    `LLM.generate` describes the arguments. Those that are not about text go on as they are.
    """

    def __init__(
        self, served: ServedModel, tokenizer: Tokenizer, checkpoint: GenerationConfig
    ) -> None:
        self._served, self._tokenizer, self._checkpoint = served, tokenizer, checkpoint
        self._matchers: Matchers | None = None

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
        inputs: Any = None,
        embeddings: Any = None,
        schema: Any = None,
        regex: Any = None,
        choices: Any = None,
        tool_choice: Any = None,
        **others: Any,
    ) -> tuple[Handle, Texts]:
        count, longest = len(prompts), self._served.config.max_seq_len
        inputs, form, encoder = self._attach(inputs, embeddings, count)
        template_args = options.for_each("template_args", template_args, count)
        vocab = encoder.vocab_size
        ids = encoder.prompts(prompts, template_args)
        check_inside(encoder.vectors, lengths := _lengths(ids), scores=False)
        replies = list(map(self._reply_to, prompts, ids, template_args))
        grammars = self._write_grammars(replies, vocab, schema, regex, choices, tool_choice)

        stops = options.stop_strings_of(stop, count)
        if stop_tokens is None:
            stop_tokens = sorted(self._end_tokens)
            stops = [strings + self._checkpoint.stop_strings for strings in stops]
        stop_ids: Any = options.stop_tokens_of(stop_tokens)
        constraint = None
        if any(grammars) and self._matchers is not None:
            constraint = Grammars(self._matchers, grammars)
            stop_ids = constraint.stop_tokens_of_each(stop_ids)
        keys, unseeded = options.keys_of(seed, count)
        requests = checked_requests(
            lengths,
            np.minimum(options.limits_of(max_new_tokens, count, longest), longest - lengths),
            salt=options.salts_of(salt, count),
            reserves=count > 1,
            transient=self._transient_tokens(replies, template_args),
            inputs=inputs,
            key=keys,
            stop_tokens=stop_ids,
            bans=self._bans(vocab),
            **others,
        )
        assert requests.settings is not None
        check_top_logprobs(requests.settings.stages.top_logprobs, vocab)
        check_in_vocabulary(requests.settings.biases, vocab)
        check_samples(count, n := 1 if n is None else whole_number("n", n))
        min_tokens = requests.settings.sampling.min_tokens.tolist()
        # A grammar sees the space that starts a reply, so the text must keep it.
        text_options = [
            TextOptions(
                bool(grammar) or _continues(prompt, reply), skip_special_tokens, stop, least
            )
            for prompt, reply, grammar, stop, least in zip(
                prompts, replies, grammars, stops, min_tokens, strict=True
            )
        ]
        texts = Texts(self._tokenizer, text_options, replies, self._served.weights.dtype)
        processor = checked_processor(processor)
        handle = Handle(
            ids,
            requests,
            n,
            vectors=encoder.vectors,
            form=form,
            constraint=constraint,
            processor=processor and snapshot(processor, vocab, longest),
            ends_after=texts.find_stop if any(stops) else None,
            stop_strings=stops,
            unseeded=unseeded,
        )
        handle.sort("prefix", self._served.config.block_size)
        return handle, texts

    def to_score(
        self,
        pairs: list[Pair],
        salt: Any,
        template_args: Any,
        inputs: Any,
        embeddings: Any,
        **others: Any,
    ) -> Handle:
        count = len(pairs)
        inputs, form, encoder = self._attach(inputs, embeddings, count)
        encoded = encoder.pairs(pairs, options.for_each("template_args", template_args, count))
        ids, starts = zip(*encoded, strict=True)
        lengths, salt = _lengths(ids), options.salts_of(salt, count)
        check_inside(encoder.vectors, lengths, scores=True)
        # No row is kept vacant for the other choices of a question: steps would be half empty.
        limits = lengths - np.array(starts, np.int32)
        requests = checked_requests(
            lengths, limits, salt=salt, scores=True, inputs=inputs, **others
        )
        handle = Handle(ids, requests, vectors=encoder.vectors, form=form)
        handle.sort("prefix", self._served.config.block_size)
        return handle

    def _reply_to(self, prompt: Prompt, ids: np.ndarray, template_args: TemplateArgs) -> Reply:
        args, prefill = template_args if isinstance(template_args, Mapping) else {}, None
        is_turn = not isinstance(prompt, str) and not is_token_ids(prompt)
        if is_turn and args.get("continue_final_message"):
            content = checked_messages(prompt)[-1]["content"]
            prefill = (
                content
                if isinstance(content, str)
                else "".join(part.get("text", "") for part in content)
            )
        return Reply(self._tokenizer, ids, is_turn, args, prefill)

    @property
    def _end_tokens(self) -> set[int]:
        return self._tokenizer.stop_tokens | self._checkpoint.stop_tokens

    def _attach(self, inputs: Any, embeddings: Any, count: int) -> tuple[Any, Form, Encoder]:
        """The checked inputs, the call's form, and an encoder that has each prompt's vectors."""
        served, inputs = self._served, checked_inputs(inputs, count)
        longest = served.config.max_seq_len
        vectors, form = list_each(
            embeddings, count, Form.of(inputs, None), longest + 1, served.token_budget
        )
        return inputs, form, Encoder(self._tokenizer, served.check_form(form), longest, vectors)

    def _write_grammars(
        self,
        replies: list[Reply],
        vocab: int,
        schema: Any,
        regex: Any,
        choices: Any,
        tool_choice: Any,
    ) -> list[str | None]:
        """Each prompt's, or None. All have been compiled."""
        count = len(replies)
        grammars: list[str | None] = [None] * count
        each = (
            options.for_each("tool_choice", tool_choice, count),
            options.for_each("schema", schema, count),
            options.for_each("regex", regex, count),
            options.choices_of(choices, count),
        )
        for index, (reply, choice, *answer) in enumerate(zip(replies, *each, strict=True)):
            if choice is None and all(part is None for part in answer):
                continue
            with as_prompt_error(index):
                reply.tool_choice = checked_tool_choice(choice, reply.tools)
                if not is_constrained(reply, *answer):
                    continue
                self._matchers = self._matchers or Matchers(
                    self._tokenizer, vocab, self._end_tokens
                )
                # Equal grammars are kept once, as a schema may be long and the prompts many.
                grammar = grammars[index] = sys.intern(
                    write_grammar(reply, self._matchers.special, *answer)
                )
                self._matchers.check(grammar)
                reply.is_exact = any(part is not None for part in answer)
        return grammars

    def _bans(self, vocab: int) -> dict[int, int]:
        return {id: until for id, until in self._checkpoint.bans.items() if id in range(vocab)}

    def _transient_tokens(
        self, replies: list[Reply], template_args: list[TemplateArgs]
    ) -> np.ndarray:
        """For each prompt, how many of its last tokens the conversation's next turn will lack."""
        counts, known = np.zeros(len(replies), np.int32), {}
        for index, (reply, args) in enumerate(zip(replies, template_args, strict=True)):
            if reply.is_turn:
                if id(args) not in known:
                    known[id(args)] = self._tokenizer.transient_tokens(args)
                counts[index] = known[id(args)]
        return counts


def _lengths(prompts: Any) -> np.ndarray:
    return np.array([len(prompt) for prompt in prompts], np.int32)


def _continues(prompt: Prompt, reply: Reply) -> bool:
    """Whether the output goes on from the prompt's text, rather than starting a reply."""
    if isinstance(prompt, str):
        return prompt != ""
    return not reply.is_turn or reply.prefill is not None
