"""The three kinds of request of lm-evaluation-harness, answered by an `LLM`."""

import dataclasses
import itertools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lm_eval import utils
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models import utils as model_utils

from jaxkv import LLM, Finish, Sampling
from jaxkv._xla.tuning import tuning_for
from jaxkv.integrations.lm_eval.answers import Answers
from jaxkv.llm.control_tokens import split_at_breaks
from jaxkv.models import Decoder
from jaxkv.placement import Placement
from jaxkv.sampling.parameters import NUMBERS

_SAMPLING_FIELDS = set(NUMBERS)
_USUAL_TOP_K = 50  # What transformers samples with, if neither a task nor a checkpoint says.
_BATCHES_AT_RISK = 8  # With `--use_cache`, an interrupt loses the results of at most so many.


@register_model("jaxkv")
class HarnessLM(TemplateLM):
    """An `LLM` that the harness can evaluate. It tokenizes and truncates as the `hf` model does.

    A task's `generation_kwargs` may set `until`, `max_gen_toks`, `do_sample` and the numbers of
    `Sampling`. They override the checkpoint's own, and decoding is greedy unless they ask for more.
    What would give a wrong score is refused, such as a choice with no token of its own, NaN logits,
    or a request that `max_length` allows and the pool cannot hold.

    Args:
      pretrained: What `LLM` takes, or an `LLM`, whose present weights are then evaluated.
      max_length: The most tokens that the model sees at once. By default its own limit. A longer
        context loses its start, with a warning. Perplexity is taken in windows of this size.
      max_gen_toks: The limit of a task that sets none.
      add_bos_token: Whether texts begin with the BOS. By default the tokenizer decides.
      prefix_token_id: What an empty context stands for. By default the BOS, or else the EOS.
      enable_thinking, chat_template_args: For the chat template. Thinking needs a
        `think_end_token`, and is refused on a task of choices.
      think_end_token: Text or a token id. If given, an answer is what follows the last one, and
        stop strings apply to it alone.
      seed: For tasks that sample.
      batch_size, max_batch_size, device, trust_remote_code: The harness passes these, and they
        have no effect. All requests run in one batch of up to `max_seqs` rows, on JAX's default
        device, and a checkpoint's own code is never run.
      **options: For `LLM`, such as `dtype`, `memory` and `max_seqs`. On a CPU `block_size` is 4
        by default, since each choice computes the last, part-filled block of its question again.
    """

    def __init__(
        self,
        pretrained: Any,
        *,
        max_length: int | None = None,
        max_gen_toks: int = 256,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        enable_thinking: bool | None = None,
        chat_template_args: Mapping[str, Any] | None = None,
        think_end_token: str | int | None = None,
        seed: int = 1234,
        batch_size: Any = None,
        max_batch_size: Any = None,
        device: Any = None,
        trust_remote_code: Any = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if options.get("dtype") == "auto":
            del options["dtype"]
        if isinstance(options.get("revision"), int):  # The harness reads digits as a number.
            options["revision"] = str(options["revision"])
        if enable_thinking and think_end_token is None:
            raise ValueError(
                "enable_thinking needs a think_end_token, such as </think>, or the thoughts "
                "would be marked as the answer"
            )
        if isinstance(pretrained, LLM) and options:
            raise TypeError(f"{', '.join(options)} cannot be set on an LLM that has been made")
        if not isinstance(pretrained, LLM):
            block_size = 4 if tuning_for(Placement.of().platform).pays_for_padding else 16
            defaults: dict[str, Any] = {"max_seq_len": max_length, "block_size": block_size}
            pretrained = LLM(pretrained, **defaults | options)
        self.llm, self.tokenizer = pretrained, pretrained.tokenizer
        model, self._longest = self.llm.model, self.llm._served.config.max_seq_len
        limit = model.config.max_positions if isinstance(model, Decoder) else self._longest
        self.max_length, self.max_gen_toks = max_length or limit, max_gen_toks
        if (max_length or 0) > self._longest:
            raise ValueError(
                f"max_length must be at most max_seq_len={self._longest}, got {max_length}"
            )
        self._add_bos_token, self._prefix_token_id = add_bos_token, prefix_token_id
        thinking = {} if enable_thinking is None else {"enable_thinking": enable_thinking}
        self._template_args = {**(chat_template_args or {}), **thinking}
        self._thinks, self._answers = enable_thinking, Answers(self.llm, think_end_token)
        self._seeds = itertools.count(seed)

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        for id in self._prefix_token_id, self.tokenizer.bos_token_id, self.eot_token_id:
            if id is not None:
                return id
        raise ValueError("the tokenizer has neither a BOS nor an EOS: set prefix_token_id")

    @property
    def tokenizer_name(self) -> str:
        return self.tokenizer.name_or_path.replace("/", "__")

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        if add_special_tokens is None:
            return self._encode(string, self.tokenizer.decode(self.prefix_token_id))
        if split_at_breaks(string, frozenset()) == [string]:
            return self.tokenizer.encode(
                string, add_special_tokens=add_special_tokens, verbose=False
            )
        bos = self.llm.encode("") if add_special_tokens else []
        return bos + self.llm._tokenizer.encode_rendered(string, self._template_args)

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """As `LLM` renders it: whole, and with a break wherever a message spells a token."""
        ending = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": not add_generation_prompt,
        }
        return self.llm._tokenizer.render(chat_history, self._template_args | ending)

    def loglikelihood(
        self, requests: list[Instance], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        if self._thinks:
            raise ValueError(
                "enable_thinking is for tasks that generate: a choice would be scored as a thought"
            )
        run = super().loglikelihood
        return self._recorded("loglikelihood", requests, lambda some: run(some, disable_tqdm))

    def loglikelihood_rolling(
        self, requests: list[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        return self._recorded("loglikelihood_rolling", requests, self._score_texts)

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        return self._recorded("generate_until", requests, self._generate)

    def _recorded(
        self, kind: str, requests: list[Instance], run: Callable[[list[Instance]], list[Any]]
    ) -> list[Any]:
        """Runs the requests. If the harness keeps their results, it gets them as they come."""
        size, results = len(requests) or 1, []
        if self.cache_hook.dbdict is not None:
            size = _BATCHES_AT_RISK * self.llm._served.config.max_seqs
        for start in range(0, len(requests), size):
            some = requests[start : start + size]
            for request, result in zip(some, run(some), strict=True):
                self.cache_hook.add_partial(kind, request.args, result)
                results.append(result)
        return results

    def _generate(self, requests: list[Instance]) -> list[str]:
        settings = [
            model_utils.normalize_gen_kwargs(r.args[1], self.max_gen_toks) for r in requests
        ]
        limits = [each.pop("max_gen_toks") for each in settings]
        stops = [[stop for stop in each.pop("until") if stop] for each in settings]
        if max(limits) >= self.max_length:
            raise ValueError(
                f"max_gen_toks must be below max_length={self.max_length}, got {max(limits)}"
            )
        prompts = [self._encode(r.args[0], self.tokenizer.bos_token) for r in requests]
        samplings = [vars(self._sampling(each)) for each in settings]
        samples = self.llm.generate(
            self._fitted(prompts, limits),
            limits,
            sampling=Sampling(**{name: [s[name] for s in samplings] for name in _SAMPLING_FIELDS}),
            seed=next(self._seeds),
            stop=list(map(self._answers.certain_stops, stops)),
        )
        _check_finite([sample.finish == Finish.ERROR for sample in samples])
        return list(map(self._answers.read, (sample.tokens for sample in samples), stops))

    def _score_texts(self, requests: list[Instance]) -> list[float]:
        texts = [self._windows(*request.args) for request in requests]
        scores = iter(self._loglikelihood_tokens([(None, *w) for each in texts for w in each]))
        return [sum(next(scores)[0] for _ in windows) for windows in texts]

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], **_: Any
    ) -> list[tuple[float, bool]]:
        for texts, _context, continuation in requests:
            if not continuation:  # It would score as certain.
                raise ValueError(
                    f"the choice {texts[1]!r:.60} has no token of its own after "
                    f"{texts[0][-40:]!r}: it is empty, or merges with the end of its context"
                )
            if len(continuation) > self.max_length:
                raise ValueError(
                    f"a continuation must fit in max_length={self.max_length}, got "
                    f"{len(continuation)} tokens"
                )
        contexts, continuations = ([request[i] for request in requests] for i in (1, 2))
        contexts = self._fitted(contexts, [len(each) - 1 for each in continuations])
        scores = self.llm.score(zip(contexts, continuations, strict=True))
        _check_finite([math.isnan(score.total) for score in scores])
        return [(score.total, score.is_greedy) for score in scores]

    def _encode(self, text: str, start: str | None) -> list[int]:
        """A text that begins with `start`, as a chat template's does, gets no special tokens."""
        if self._add_bos_token is False or (start is not None and text.startswith(start)):
            return self.tok_encode(text, add_special_tokens=False)
        ids, bos = self.tok_encode(text, add_special_tokens=True), self.tokenizer.bos_token_id
        return [bos, *ids] if self._add_bos_token and bos not in (None, *ids[:1]) else ids

    def _windows(self, text: str) -> list[tuple[list[int], list[int]]]:
        windows = utils.get_rolling_token_windows(
            self.tok_encode(text), self.prefix_token_id, self.max_length, context_len=1
        )
        return list(map(utils.make_disjoint_window, windows))

    def _fitted(self, contexts: list[list[int]], following: list[int]) -> list[list[int]]:
        """The contexts, cut to leave room in `max_length` for so many more tokens each."""
        pairs = list(zip(contexts, following, strict=True))
        lengths = [len(context) + more for context, more in pairs]
        # A score must not depend on how much memory a machine has.
        if (needed := min(max(lengths, default=0), self.max_length)) > self._longest:
            raise ValueError(
                f"a request needs {needed:,} tokens, but the pool has max_seq_len={self._longest}: "
                f"give it more memory, or cut the texts with max_length={self._longest}"
            )
        if cut := sum(length > self.max_length for length in lengths):
            warnings.warn(
                f"{cut} of {len(pairs)} contexts lose their start, to fit in "
                f"max_length={self.max_length}",
                stacklevel=2,
            )
        return [ids[more - self.max_length :] or [self.prefix_token_id] for ids, more in pairs]

    def _sampling(self, task: dict[str, Any]) -> Sampling:
        """A task's settings over the checkpoint's, as in transformers, but greedy by default."""
        if task.get("num_beams", 1) != 1:
            raise ValueError("num_beams must be 1: the model jaxkv has no beam search")
        if "min_new_tokens" in task:
            task["min_tokens"] = task.pop("min_new_tokens")
        strategy = {name: task.pop(name) for name in ("do_sample", "num_beams") if name in task}
        if unknown := task.keys() - _SAMPLING_FIELDS:
            raise ValueError(
                f"generation_kwargs may set {', '.join(sorted(_SAMPLING_FIELDS))}, do_sample, "
                f"until and max_gen_toks, got {', '.join(sorted(unknown))}"
            )
        checkpoint = self.llm._generation_config
        stated = {name: value for name, value in checkpoint.settings.items() if value is not None}
        settings = {"top_k": _USUAL_TOP_K} | stated | strategy
        return dataclasses.replace(checkpoint, settings=settings).sampling.replace(**task)


def _check_finite(failed: list[bool]) -> None:
    """The harness would pick a NaN as the likeliest choice, and mark a text that broke off."""
    if any(failed):
        raise FloatingPointError(
            f"the model gave NaN logits in {sum(failed)} of {len(failed)} requests. Its weights "
            "may have diverged, or it may overflow its dtype"
        )
