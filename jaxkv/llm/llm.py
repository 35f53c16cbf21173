"""`LLM`: text in, text out."""

import functools
import os
import reprlib
from collections.abc import Generator, Iterable, Sequence
from typing import Any, Literal, Self, Unpack, overload

from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxkv import Cache, Sampling
from jaxkv.checks import parse_bytes, whole_number, whole_number_or_none
from jaxkv.engine.handle import Usage
from jaxkv.engine.thread import EngineClosedError
from jaxkv.host.store import tier_config
from jaxkv.layers import LayerSpec
from jaxkv.llm import sizing
from jaxkv.llm.handles import HandleMaker
from jaxkv.llm.loading import load_parts
from jaxkv.llm.memory import step_bytes
from jaxkv.llm.messages import Messages, checked_messages
from jaxkv.llm.options import EachEmbeddings, Limits, Options, Salt
from jaxkv.llm.prompts import (
    Pair,
    Prompt,
    TemplateArgs,
    TokenIds,
    is_list_of_strings,
    listed_pairs,
    listed_prompts,
    unpadded_ids,
)
from jaxkv.llm.requests import Request
from jaxkv.llm.results import Completion, Likelihood
from jaxkv.llm.served import ServedModel
from jaxkv.llm.speculation import Speculate
from jaxkv.llm.texts import Pieces, likelihoods
from jaxkv.llm.weights import Weights
from jaxkv.replicas import Replicas
from jaxkv.scheduler.queue import usual_token_budget
from jaxkv.slips import explains_slips

MAX_NEW_TOKENS = 256


class LLM:
    """A model, its tokenizer, and a cache that keeps prefixes from one call to the next.

    All calls, streams and threads share one batch, which runs on a thread of its own, under the
    JAX settings of the latest caller. A signal such as Ctrl-C cancels only the `generate`, `chat`
    or `score` that it interrupts, and what was computed stays cached. A processor that fails ends
    only its own call. If the model's own program fails, all running calls raise, and the cache
    starts empty. Each `LLM` draws a secret key for the prefix hash.

    The first call compiles, and after it prompts of any length compile nothing. One more part
    compiles when the running samples first pass 1, 4, 16, ..., and for the first `score`, grammar
    or shaping option, a new shape of `inputs` or `embeddings`, and each new processor, of which the
    eight latest are kept. `JAX_COMPILATION_CACHE_DIR` keeps programs between processes.

    Args:
      name_or_folder: A Hugging Face hub name, a folder with a checkpoint and its tokenizer or with
        a LoRA adapter, or a model: a `Decoder`, or any other that `jaxkv.generate` takes.
      dtype: Of a checkpoint's weights. By default float32 on a CPU and bfloat16 elsewhere, but
        float16 on a GPU below compute capability 8.0, where Gemma, OLMo and LFM3 take float32.
      quantize: Rounds a checkpoint's matrices to "int8" or "int4", as `jaxkv.models.load` does.
      tokenizer: A hub name, a folder, a fast tokenizer of transformers or a
        `tokenizers.Tokenizer`. By default the checkpoint's, or an adapter's if it has one. Their
        own code is never run. A model needs one, and takes its stop tokens and
        `checkpoint_sampling` from the configs beside it.
      layers: The cache's layers, for a model that is no `Decoder`.
      memory: The budget for K, V and recurrent states, in bytes or as text such as "2GiB". On a
        CPU the default is the larger of 1 GiB and half the weights' size, plus the states, up to
        half the RAM. Elsewhere it is 45% of the free memory, or 1 GiB if the device does not say.
        Without replicas that grows, up to all that a step leaves, until it holds `max_seq_len` and
        2,048 tokens for each slot. A model too small to use the default takes less.
      host_memory: The budget for a tier in the host's memory, in the same form. What the pool
        evicts waits there, and comes back for the requests that can hit it. Replicas share it.
      max_seqs: The most samples that run at once on a replica. By default 16 on a CPU and 64
        elsewhere, or fewer if recurrent states would take over half of `memory` or leave no room
        for one sequence. `llm.cache.config` has the result.
      num_checkpoints: Snapshots of the recurrent layers, at which a prefix hit can end. By default
        an eighth of `memory`, up to 4,096, or two for each of `max_seqs` if that is more and fits
        in that half, and at least one for each. A model with no such layers ignores it.
      max_seq_len: The most tokens of a prompt and its output. By default a `Decoder`'s limit and
        4,096 for any other model, or what the pool holds if that is less. For Phi it also picks
        LongRoPE's table.
      block_size: Tokens in a block. Prefixes are reused in whole blocks.
      token_budget: The most tokens in one step: 128 on a CPU and 1,024 elsewhere. More suits long
        prompts, and makes the requests that are decoding wait longer for each token. The
        default grows to hold a bidirectional run.
      speculate: A drafter, whose guesses let a step give several tokens, or None. By default a
        `SuffixDrafter` for a `Decoder` of 268 million weights or more on a CPU.
      kv_dtype: Of K and V. By default that of the weights.
      revision: A branch, tag or commit on the hub: of the checkpoint, or else of the tokenizer.
      mesh: Splits the weights and the pool over `head_axis`. `memory` is that of all devices.
      head_axis: An axis of `mesh`, or None to split nothing.
      data_axis: The axis or axes of replicas, each with its own cache of `max_seqs` slots. By
        default all but `head_axis`.
      progress: Whether to show progress bars on a terminal or in a notebook.

    Attributes:
      usage: The `Usage` of the latest call, or of a stream so far.

    Raises:
      jaxkv.models.CheckpointError: The model cannot be had, or cannot be run.
    """

    @explains_slips
    def __init__(
        self,
        name_or_folder: Any,
        dtype: DTypeLike | None = None,
        *,
        quantize: Literal["int8", "int4"] | None = None,
        tokenizer: Any = None,
        layers: Sequence[LayerSpec] | None = None,
        memory: int | float | str | None = None,
        host_memory: int | float | str | None = None,
        max_seqs: int | None = None,
        num_checkpoints: int | None = None,
        max_seq_len: int | None = None,
        block_size: int = 16,
        token_budget: int | None = None,
        speculate: Speculate = "auto",
        kv_dtype: DTypeLike | None = None,
        revision: str | None = None,
        mesh: Mesh | None = None,
        head_axis: str | None = "model",
        data_axis: str | Sequence[str] | None = None,
        progress: bool = True,
    ) -> None:
        budget = None if memory is None else parse_bytes(memory)
        host_budget = parse_bytes(host_memory or 0, "host_memory")
        replicas = Replicas.of(mesh, head_axis, data_axis)
        placement = replicas.placement
        block_size = whole_number("block_size", block_size, least=1)
        token_budget = whole_number_or_none("token_budget", token_budget)
        max_seqs = whole_number_or_none("max_seqs", max_seqs)
        loading = dtype, quantize, max_seq_len, tokenizer
        parts = load_parts(name_or_folder, *loading, revision, placement, progress)
        self._name, model, self._tokenizer, self._generation_config = parts
        weights = Weights(model, layers, replicas)
        kv_dtype = weights.dtype if kv_dtype is None else kv_dtype
        tokens = token_budget or usual_token_budget(placement.platform, max_seqs or 1)
        config = sizing.pool_config(
            model,
            memory=budget,
            max_seqs=max_seqs,
            max_seq_len=max_seq_len,
            dtype=kv_dtype,
            placement=placement,
            block_size=block_size,
            layers=weights.layers,
            num_checkpoints=num_checkpoints,
            replicas=replicas.count,
            reserved=step_bytes(weights.matrices, tokens),
        )
        host = (
            tier_config(config, host_budget, "host_memory", replicas.count) if host_budget else None
        )
        self._served = ServedModel(weights, config, replicas, token_budget, speculate, host)
        self._handles = HandleMaker(self._served, self._tokenizer, self._generation_config)
        self.usage, self._progress = Usage(), progress

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"LLM({self._name})"

    @property
    def cache(self) -> Cache:
        """The cache as it is now, for `stats` or `check`. The next call may consume this value.

        While requests run, it is a copy. With several replicas, it is a copy of the first one's.
        """
        return self._served.cache

    @property
    def model(self) -> Any:
        """The model. Each call runs it as it then is, so change it in place or assign another.

        Each set of weights has prefixes of its own, and samples that are under way go on with the
        latest. Nothing is compiled unless the model's structure, shapes or dtypes are new. JAX's
        arrays are not copied, but NumPy's are, at each call. If a training step donates the
        weights, samples wait for the new ones, and a call that waits raises after 10 seconds.
        """
        return self._served.weights.model

    @model.setter
    def model(self, model: Any) -> None:
        self._served.use_model(model)

    @property
    def tokenizer(self) -> Any:
        """The tokenizer of transformers that prompts go through."""
        return self._tokenizer.pretrained

    @property
    def checkpoint_sampling(self) -> Sampling:
        """What the checkpoint's generation_config.json asks for, to be passed as `sampling`.

        It has the file's `min_new_tokens` and its fields of `Sampling`, and is greedy unless the
        file sets `do_sample`. Without that file, config.json is read.

        With any `sampling`, the file's `suppress_tokens`, `begin_suppress_tokens` and one-token
        `bad_words_ids` apply, before and after a processor. Longer bad words, `sequence_bias` and
        forced tokens make every call that generates raise.

        Raises:
          jaxkv.models.CheckpointError: The file asks for more than a `Sampling` can say, such as
            beams or `typical_p`.
        """
        return self._generation_config.sampling

    @explains_slips
    def encode(
        self,
        prompt: str | Messages,
        template_args: TemplateArgs = None,
        *,
        after: TokenIds | None = None,
    ) -> list[int]:
        """The token ids that `generate` runs for a string or a conversation.

        If the tokenizer adds a BOS, a string starts with exactly one, and a conversation has what
        its template writes. No EOS is appended. With `after`, a string goes on from those ids, and
        so gets no BOS and no space in front.

        *Control tokens* are the special tokens, and the added ones that the template writes. In a
        string, "<|im_end|>" is that token. In a conversation and its `template_args` it stays text.
        Only a `Completion` keeps the control tokens that the model generated, and so hits the
        cache. Any other assistant's text keeps all but those that frame a turn.

        A text may have 16,777,216 characters, and a conversation 1,048,576 values, nested 64 deep.
        A template runs in a sandboxed process, for at most 10 seconds, 33,554,432 characters and,
        on Linux, 2 GiB.
        """
        if after is not None:
            if not isinstance(prompt, str):
                raise TypeError(f"only a string can go after token ids, got {reprlib.repr(prompt)}")
            return self._tokenizer.encode_after(unpadded_ids(after), prompt)
        if is_list_of_strings(prompt):
            raise TypeError("encode() takes one prompt, got a list of them: call it for each")
        return self._tokenizer.encode(prompt, template_args)

    @explains_slips
    def decode(self, ids: TokenIds, *, skip_special_tokens: bool = True) -> str:
        """The text of token ids. The -1 that `jaxkv.generate` pads with has none."""
        return self._tokenizer.decode(unpadded_ids(ids), skip_special_tokens)

    # fmt: off
    @overload
    def generate(self, prompts: str, max_new_tokens: Limits = ..., *, n: None = None,  # type: ignore[overload-overlap]
                 **options: Unpack[Options]) -> Completion: ...
    @overload
    def generate(self, prompts: str, max_new_tokens: Limits = ..., *, n: int,  # type: ignore[overload-overlap]
                 **options: Unpack[Options]) -> list[Completion]: ...
    @overload
    def generate(self, prompts: Iterable[Prompt], max_new_tokens: Limits = ..., *, n: None = None,
                 **options: Unpack[Options]) -> list[Completion]: ...
    @overload
    def generate(self, prompts: Iterable[Prompt], max_new_tokens: Limits = ..., *, n: int,
                 **options: Unpack[Options]) -> list[list[Completion]]: ...
    # fmt: on
    @explains_slips
    def generate(
        self,
        prompts: str | Iterable[Prompt],
        max_new_tokens: Limits = MAX_NEW_TOKENS,
        *,
        n: int | None = None,
        **options: Unpack[Options],
    ) -> Any:
        """Continues a prompt, or any number of them with continuous batching.

        `max_new_tokens`, `seed`, `salt`, `template_args`, `priority`, `keep`, `embeddings`,
        `schema`, `regex`, `tool_choice` and each field of `sampling` may be a list with a value for
        each prompt. `stop` and `choices` may be a list with a list for each.

        `schema`, `regex`, `choices` and `tool_choice` hold a reply to a *grammar*. The model is not
        shown that, so say in the prompt what you want. It starts after any thoughts, so the answer
        is `reply.message["content"]`. With `tools`, a reply may be a call in place of the answer,
        unless `tool_choice` is "none". `stop_tokens` do not apply. A reply is whole if it ends as
        `STOP` with no `stop_string`, and one that the token limit cuts gives a warning.

        Args:
          prompts: A string, or a list of strings, conversations and lists of token ids. Ids run
            exactly as they are given.
          max_new_tokens: The most new tokens of a sample. It also ends at `max_seq_len`.
          n: If given, each prompt gets a list of this many samples, up to 65,536, which share one
            prefill.
          sampling: How tokens are picked. Greedy by default. See also `checkpoint_sampling`.
          seed: Makes the samples repeatable. By default they differ from call to call. A prompt
            with a seed of its own gives what it would give alone.
          stop: A string or several. The text ends before the first, which may span tokens or be
            exactly a special token. One within the first `min_tokens` tokens is ignored. An
            accelerator may run three steps past it.
          stop_tokens: Token ids that end a sample, in place of the checkpoint's: each
            `eos_token_id` of its configs, the tokenizer's EOS, and its `stop_strings`. With `()`
            there are none.
          salt: A string, bytes, an integer or the result of `make_salt`. Calls reuse each other's
            prefixes only if their salts are equal.
          template_args: For the chat template, as in transformers: `enable_thinking`,
            `continue_final_message`, or `tools`, which pick a `tool_use` template if there is one.
          skip_special_tokens: If false, the text keeps them, but for the stop token.
          schema: A JSON schema, or a class with `model_json_schema`, for the answer to follow. The
            JSON is set out as by `json.dumps`, in the schema's order, and may have more properties
            unless the schema forbids them.
          regex: In its place, a pattern for the whole answer, with no lookaround or backreference.
          choices: In its place, the strings that the answer may be.
          tool_choice: "auto", "none", "required", or `{"type": "function", "function": {"name":
            ...}}`. Arguments follow the tool's schema only if the model writes them as JSON, which
            Qwen3.5, Gemma 4 and LFM do not. There a `strict` tool that must be called is refused.
          embeddings: An `Embeddings` without the axis R. Positions count the ids of `encode`.
          inputs: A pytree with a leading axis of prompts, also if there is one prompt. Calls whose
            inputs differ in structure take turns.
          logprobs, top_logprobs, processor, priority, keep: As for `jaxkv.generate`.

        Returns:
          The new text as a `Completion`, or a list with that of each prompt.

        Raises:
          ValueError: A prompt is empty, too long or malformed, or has a constraint that cannot be
            enforced. The error has its index, and nothing has run.
        """
        if not (listed := listed_prompts(prompts)):
            self.usage = Usage()
            return []
        handle, texts = self._handles.to_generate(listed, max_new_tokens, n, **options)
        self.usage = handle.usage
        completions = functools.partial(texts.completions, handle, n is not None)
        request = Request(self._served, handle, completions, None, self._progress)
        results = request._run("Generating")
        return results[0] if isinstance(prompts, str) else results

    # fmt: off
    @overload
    def chat(self, messages: Messages, max_new_tokens: Limits = ..., *, n: None = None,
             **options: Unpack[Options]) -> Completion: ...
    @overload
    def chat(self, messages: Messages, max_new_tokens: Limits = ..., *, n: int,
             **options: Unpack[Options]) -> list[Completion]: ...
    @overload
    def chat(self, messages: Sequence[Messages], max_new_tokens: Limits = ..., *, n: None = None,
             **options: Unpack[Options]) -> list[Completion]: ...
    @overload
    def chat(self, messages: Sequence[Messages], max_new_tokens: Limits = ..., *, n: int,
             **options: Unpack[Options]) -> list[list[Completion]]: ...
    # fmt: on
    def chat(self, messages: Any, max_new_tokens: Limits = MAX_NEW_TOKENS, **options: Any) -> Any:
        """The assistant's reply to a conversation, or a list with that to each of several.

        A conversation is a list such as `[{"role": "user", "content": "Hello"}]`. The options and
        the results are those of `generate`. Append `reply.message` for the next turn, which then
        reuses the whole blocks that the template leaves unchanged.

        Messages may be in the forms of OpenAI's clients and data sets, which are converted where
        the template needs it:

        - Text parts become one string, with a newline between them.
        - A call's `arguments` go from JSON text to an object or back, and a tool's result to JSON.
        - Text beside a call becomes a message of its own.
        - `function_call` and the role `function` become `tool_calls` and `tool`.
        - The role `developer` becomes `system`, and system messages in a row become one.
        - Null fields and empty `tool_calls` are left out. An assistant's null content becomes "".
        - A reply with thoughts or calls that the template has no field for goes in as written.

        Raises:
          ValueError: A message holds an image or a sound, which must come as `embeddings`. Or the
            template would leave out a message, a part, a call, a tool or a document. It is free to
            drop thoughts.
        """
        lists = list | tuple
        if isinstance(messages, lists) and all(isinstance(each, lists) for each in messages):
            return self.generate(messages, max_new_tokens, **options)
        return self.generate([checked_messages(messages)], max_new_tokens, **options)[0]

    @explains_slips
    def stream(
        self, prompt: Prompt, max_new_tokens: int = MAX_NEW_TOKENS, **options: Unpack[Options]
    ) -> Generator[str, None, None]:
        """The text that follows one prompt, in pieces as it is made.

        The pieces hold whole characters, and add up to what `generate` gives with these options, so
        they never show a part of a stop string. A stream may be dropped at any point. It pauses 32
        tokens ahead of its reader. If others need the batch it then gives its blocks back, and
        later resumes through the prefix cache.
        """
        return self._read_stream(
            self._submit(prompt, max_new_tokens, None, options, is_stream=True)
        )

    # fmt: off
    @overload
    def submit(self, prompt: Prompt, max_new_tokens: int = ..., *, n: None = None,
               **options: Unpack[Options]) -> Request[Completion]: ...
    @overload
    def submit(self, prompt: Prompt, max_new_tokens: int = ..., *, n: int,
               **options: Unpack[Options]) -> Request[list[Completion]]: ...
    # fmt: on
    @explains_slips
    def submit(
        self,
        prompt: Prompt,
        max_new_tokens: int = MAX_NEW_TOKENS,
        *,
        n: int | None = None,
        **options: Unpack[Options],
    ) -> Request[Any]:
        """Adds one prompt to the running batch, and returns at once.

        It runs whether or not anyone waits for it. The options are those of `generate`.
        """
        if is_list_of_strings(prompt):
            raise TypeError("submit() takes one prompt, got a list of them: call it for each")
        return self._submit(prompt, max_new_tokens, n, options)

    @explains_slips
    def score(
        self,
        pairs: Iterable[Pair],
        *,
        salt: Salt | Sequence[Salt] = None,
        template_args: TemplateArgs | Sequence[TemplateArgs] = None,
        priority: int | Sequence[int] = 0,
        keep: bool | Sequence[bool] = False,
        inputs: Any = None,
        embeddings: EachEmbeddings = None,
    ) -> list[Likelihood]:
        """How likely the model finds each continuation. What contexts share is computed once.

        Args:
          pairs: Of a context and its continuation. A context is any prompt, and a continuation is
            a string or token ids. Two strings are tokenized as one text. Spaces at the end of
            the context are scored, and so is a token that spans the two. So `("Answer: ", "A")`
            and `("Answer:", " A")` agree.
          salt, template_args, priority, keep, inputs, embeddings: As for `generate`.

        Raises:
          ValueError: A context is empty, or a pair is too long or malformed. Nothing has run then.
        """
        if not (listed := listed_pairs(pairs)):
            self.usage = Usage()
            return []
        handle = self._handles.to_score(
            listed, salt, template_args, inputs, embeddings, priority=priority, keep=keep
        )
        self.usage = handle.usage
        scores = functools.partial(likelihoods, handle, self._served.weights.dtype)
        return Request(self._served, handle, scores, None, self._progress)._run("Scoring")

    def save_cache(self, path: str | os.PathLike[str]) -> None:
        """Writes the cached prefixes, the host tier's too, with a fingerprint of the model.

        The file holds your prompts. A signal's handler may call this while requests run.
        """
        self._served.save(path)

    def restore_cache(self, path: str | os.PathLike[str]) -> None:
        """Replaces the cached prefixes with those that `save_cache` wrote, for any size of pool.

        The tier and the mesh may differ too. What the pool has no room for goes to the host tier.

        Raises:
          jaxkv.CacheError: The file is damaged, or is of other weights or another `dtype`,
            `quantize`, `kv_dtype` or `block_size`. The cache stays as it was, unless the device had
            no room for two pools, which leaves it empty.
        """
        self._served.restore(path)

    def close(self) -> None:
        """Cancels all requests, and frees the pool. Leaving a `with` block does it too.

        So does dropping the `LLM`, once the requests that are still held have ended.
        """
        self._served.engine.close()

    def _submit(
        self, prompt: Prompt, limit: int, n: int | None, options: Any, is_stream: bool = False
    ) -> Request[Any]:
        handle, texts = self._handles.to_generate([prompt], limit, n, **options)
        handle.read, handle.is_streamed = 0 if is_stream else None, is_stream
        pieces = functools.partial(Pieces, texts, handle) if n is None else None

        def result() -> Any:
            return texts.completions(handle, n is not None)[0]

        return Request(self._served, handle, result, pieces, self._progress)

    def _read_stream(self, request: Request[Any]) -> Generator[str, None, None]:
        self.usage = request.usage
        try:
            yield from request
        finally:
            request.cancel()
        if request._handle.unfinished:
            raise EngineClosedError
