"""The three kinds of request of lm-evaluation-harness, answered by an `LLM`."""

import dataclasses
import itertools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from lm_eval import utils
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models import utils as model_utils

from jaxkv import LLM, Sampling
from jaxkv.placement import Placement

_SAMPLING_FIELDS = {field.name for field in dataclasses.fields(Sampling)}


@register_model("jaxkv")
class HarnessLM(TemplateLM):
    """An `LLM` that the harness can evaluate. It tokenizes and truncates as the `hf` model does.

    Args:
      pretrained: What `LLM` takes, or an `LLM`, whose present weights are then evaluated.
      max_length: The most tokens that the model sees at once. By default `LLM`'s `max_seq_len`.
      max_gen_toks: The limit of a task that sets none.
      add_bos_token: Whether texts get the tokenizer's special tokens. By default they do.
      prefix_token_id: What an empty context stands for. By default the BOS, or else the EOS.
      enable_thinking, chat_template_args: For the chat template.
      think_end_token: If given, an answer is what follows the last such text.
      seed: For tasks that sample.
      batch_size, max_batch_size, device, trust_remote_code: The harness passes these, and they
        have no effect. All requests run in one batch of up to `max_seqs` rows, on JAX's default
        device, and a checkpoint's own code is never run.
      **options: For `LLM`, such as `dtype`, `memory` and `max_seqs`.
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
        think_end_token: str | None = None,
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
        if not isinstance(think_end_token, str | None):
            raise TypeError(
                f"think_end_token must be text, such as </think>, got {think_end_token}"
            )
        if isinstance(pretrained, LLM) and options:
            raise TypeError(f"{', '.join(options)} cannot be set on an LLM that has been made")
        if not isinstance(pretrained, LLM):
            # Each choice computes the last, part-filled block of its question again.
            block_size = 4 if Placement.of().platform == "cpu" else 16
            defaults: dict[str, Any] = {"max_seq_len": max_length, "block_size": block_size}
            pretrained = LLM(pretrained, **defaults | options)
        self.llm, self.tokenizer = pretrained, pretrained.tokenizer
        longest = self.llm.cache.config.max_seq_len
        self.max_length, self.max_gen_toks = max_length or longest, max_gen_toks
        if self.max_length > longest:
            raise ValueError(f"max_length must be at most max_seq_len={longest}, got {max_length}")
        self._add_bos_token, self._prefix_token_id = add_bos_token, prefix_token_id
        thinking = {} if enable_thinking is None else {"enable_thinking": enable_thinking}
        self._template_args = {**(chat_template_args or {}), **thinking}
        self._think_end_token, self._seeds = think_end_token, itertools.count(seed)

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
            has_bos = string.startswith(self.tokenizer.decode(self.prefix_token_id))
            add_special_tokens = self._add_bos_token is not False and not has_bos
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens, verbose=False)

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        return self.tokenizer.apply_chat_template(
            chat_history,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
            **self._template_args,
        )

    def loglikelihood_rolling(
        self, requests: Sequence[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        texts = [self._windows(*request.args) for request in requests]
        scores = iter(self.llm.score(itertools.chain.from_iterable(texts)))
        return [sum(next(scores).total for _ in windows) for windows in texts]

    def generate_until(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[str]:
        if not requests:
            return []
        settings = [
            model_utils.normalize_gen_kwargs(r.args[1], self.max_gen_toks) for r in requests
        ]
        limits = [each.pop("max_gen_toks") for each in settings]
        stops = [[stop for stop in each.pop("until") if stop] for each in settings]
        if max(limits) >= self.max_length:
            raise ValueError(
                f"max_gen_toks must be below max_length={self.max_length}, got {max(limits)}"
            )
        prompts = [self.tok_encode(r.args[0]) or [self.prefix_token_id] for r in requests]
        samplings = [vars(self._sampling(each)) for each in settings]
        samples = self.llm.generate(
            self._truncated(prompts, [self.max_length - limit for limit in limits]),
            limits,
            sampling=Sampling(**{name: [s[name] for s in samplings] for name in _SAMPLING_FIELDS}),
            seed=next(self._seeds),
            stop=None if self._think_end_token else stops,  # A thought may hold a stop string.
        )
        # Decoded alone, as the `hf` model does it, a text has no space from SentencePiece in front.
        texts = (self.llm.decode(sample.tokens) for sample in samples)
        return [
            model_utils.postprocess_generated_text(text, until, self._think_end_token)
            for text, until in zip(texts, stops, strict=True)
        ]

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], **_: Any
    ) -> list[tuple[float, bool]]:
        contexts = [context or [self.prefix_token_id] for _, context, _ in requests]
        continuations = [continuation for *_, continuation in requests]
        if (longest := max(map(len, continuations), default=0)) > self.max_length:
            raise ValueError(
                f"a continuation must fit in max_length={self.max_length}, got {longest} tokens"
            )
        rooms = [self.max_length + 1 - len(continuation) for continuation in continuations]
        pairs = zip(self._truncated(contexts, rooms), continuations, strict=True)
        return [(score.total, score.is_greedy) for score in self.llm.score(pairs)]

    def _windows(self, text: str) -> list[tuple[list[int], list[int]]]:
        windows = utils.get_rolling_token_windows(
            self.tok_encode(text), self.prefix_token_id, self.max_length, context_len=1
        )
        return list(map(utils.make_disjoint_window, windows))

    def _truncated(self, contexts: list[list[int]], rooms: list[int]) -> list[list[int]]:
        pairs = list(zip(contexts, rooms, strict=True))
        if cut := sum(len(context) > room for context, room in pairs):
            warnings.warn(
                f"{cut} of {len(pairs)} contexts lose their start, to fit in "
                f"max_length={self.max_length}. More memory allows a greater one",
                stacklevel=2,
            )
        return [context[-room:] for context, room in pairs]

    def _sampling(self, settings: dict[str, Any]) -> Sampling:
        """A task's settings over the checkpoint's, as in transformers, but greedy by default."""
        if settings.pop("num_beams", 1) != 1:
            raise ValueError("num_beams must be 1: the model jaxkv has no beam search")
        settings.setdefault("temperature", 1.0 if settings["do_sample"] else 0.0)
        settings.setdefault("min_tokens", settings.pop("min_new_tokens", 0))
        if unknown := settings.keys() - _SAMPLING_FIELDS - {"do_sample"}:
            raise ValueError(
                f"generation_kwargs may set {', '.join(sorted(_SAMPLING_FIELDS))}, do_sample, "
                f"until and max_gen_toks, got {', '.join(sorted(unknown))}"
            )
        stated = {name: settings[name] for name in settings.keys() & _SAMPLING_FIELDS}
        return self.llm.checkpoint_sampling.replace(**stated)
