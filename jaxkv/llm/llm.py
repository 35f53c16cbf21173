"""`LLM`: text in, text out."""

import os
from collections.abc import Collection, Generator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxkv import Cache, Sampling, models
from jaxkv.attention import check_heads_split
from jaxkv.checks import whole_number
from jaxkv.generation.host.calls import Call
from jaxkv.generation.requests import checked_requests
from jaxkv.generation.sampler.picking import check_top_logprobs
from jaxkv.generation.sampling import GREEDY
from jaxkv.llm import batches, sizing
from jaxkv.llm.batches import Prompt, Salt
from jaxkv.llm.engine import Engine
from jaxkv.llm.requests import Batch, Request
from jaxkv.llm.results import Usage
from jaxkv.llm.template import Messages, checked_messages
from jaxkv.llm.tokenizer import Tokenizer
from jaxkv.placement import Placement

MAX_NEW_TOKENS = 256


class LLM:
    """A model, its tokenizer, and a cache that keeps prefixes from one call to the next.

    All calls, streams and threads share one running batch.

    Args:
      name_or_folder: A Hugging Face hub name, or a folder with a checkpoint and tokenizer.json.
      dtype: Of the weights. By default float32 on a CPU and bfloat16 elsewhere, but float16 on a
        GPU below compute capability 8.0, where Gemma takes float32.
      memory: The budget for K and V, in bytes or as text such as "2GiB". By default 1 GiB or half
        the weights' size on a CPU, and 45% of the free memory elsewhere, or 1 GiB if that is
        not reported.
      max_seqs: The most samples that run at once. By default 16 on a CPU and 64 elsewhere.
      max_seq_len: The most tokens of a prompt and its output. By default the model's limit, or
        what the pool holds if that is less.
      block_size: Tokens in a block. Prefixes are reused in whole blocks.
      kv_dtype: Of K and V. By default that of the weights.
      revision: A branch, tag or commit on the hub.
      mesh: Splits the weights and the pool over `head_axis`. `memory` is that of all shards.
      head_axis: An axis of `mesh`, or None to give each device everything.
      progress: Whether to show progress bars on a terminal or in a notebook.

    Attributes:
      usage: The tokens, blocks and seconds that the latest call took.

    Raises:
      jaxkv.models.CheckpointError: The model cannot be had, or cannot be run.
    """

    def __init__(
        self,
        name_or_folder: str | os.PathLike[str],
        dtype: DTypeLike | None = None,
        *,
        memory: int | float | str | None = None,
        max_seqs: int | None = None,
        max_seq_len: int | None = None,
        block_size: int = 16,
        kv_dtype: DTypeLike | None = None,
        revision: str | None = None,
        mesh: Mesh | None = None,
        head_axis: str | None = "model",
        progress: bool = True,
    ) -> None:
        budget = None if memory is None else sizing.parse_bytes(memory)
        placement = Placement.of(mesh, head_axis)
        block_size = whole_number("block_size", block_size, least=1)
        architecture = models.load_config(name_or_folder, revision)
        check_heads_split(architecture.layers, placement)
        if dtype is None:
            dtype = sizing.default_dtype(architecture, placement)
        self._tokenizer = Tokenizer(name_or_folder, revision)
        model = models.load(
            name_or_folder,
            dtype,
            revision=revision,
            progress=progress,
            mesh=mesh,
            head_axis=head_axis,
        )
        kv_dtype = dtype if kv_dtype is None else kv_dtype
        config = sizing.pool_config(
            model, budget, max_seqs, max_seq_len, kv_dtype, placement, block_size
        )
        self._engine = Engine(model, config, placement, progress)
        self._name, self._vocab_size = os.fspath(name_or_folder), model.config.vocab_size
        self._progress, self._dtype = progress, jnp.dtype(dtype)
        self.usage = Usage()

    def __repr__(self) -> str:
        return f"LLM({self._name!r})"

    @property
    def cache(self) -> Cache:
        """The cache as it is now, for `stats` or `check`. The next call consumes this value."""
        return self._engine.cache

    def generate(
        self,
        prompts: str | Sequence[Prompt],
        max_new_tokens: int | Sequence[int] = MAX_NEW_TOKENS,
        *,
        n: int | None = None,
        sampling: Sampling = GREEDY,
        seed: int | Sequence[int | None] | None = None,
        stop_tokens: int | Collection[int] | None = None,
        salt: Salt | Sequence[Salt] = None,
        template_args: Mapping[str, Any] | None = None,
        logprobs: str = "model",
        top_logprobs: int = 0,
        processor: Any = None,
    ) -> Any:
        """Continues a prompt, or any number of them with continuous batching.

        `max_new_tokens`, `seed`, `salt` and each field of `sampling` may be a list with one value
        for each prompt.

        Args:
          prompts: A string, or a list of strings. A conversation may stand for any in the list.
          max_new_tokens: The most new tokens of a sample. It also ends at `max_seq_len`.
          n: If given, each prompt gets a list of this many samples, which share one prefill.
          sampling: How tokens are picked. Greedy by default.
          seed: Makes the samples repeatable. By default they differ from call to call.
          stop_tokens: Token ids that end a sample, in place of the checkpoint's.
          salt: Calls reuse each other's prefixes only if their salts are equal.
          template_args: More variables for the chat template, such as `tools`.
          logprobs, top_logprobs, processor: As for `jaxkv.generate`.

        Returns:
          The new text, or a list with that of each prompt. Each is a string that also has
          `tokens`, `logprobs`, `finish`, `prompt_tokens` and `cached_tokens`.

        Raises:
          ValueError: A prompt is empty, too long or malformed. Nothing has run then.
        """
        listed = _listed(prompts)
        if not listed:
            self.usage = Usage()
            return []
        options = sampling, seed, stop_tokens, salt, template_args, logprobs, top_logprobs
        batch = self._batch(listed, max_new_tokens, n, *options, processor).start()
        self.usage = batch.usage
        results = batch.finish(self._progress)
        return results[0] if isinstance(prompts, str) else results

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        max_new_tokens: int | Sequence[int] = MAX_NEW_TOKENS,
        **options: Any,
    ) -> Any:
        """The assistant's reply to a conversation, or a list with that to each of several.

        A conversation is a list such as `[{"role": "user", "content": "Hello"}]`. The options and
        the results are those of `generate`.
        """
        conversations: Any = messages
        if isinstance(messages, list | tuple) and all(
            isinstance(m, list | tuple) for m in messages
        ):
            return self.generate(conversations, max_new_tokens, **options)
        return self.generate([checked_messages(messages)], max_new_tokens, **options)[0]

    def stream(
        self,
        prompt: Prompt,
        max_new_tokens: int = MAX_NEW_TOKENS,
        *,
        sampling: Sampling = GREEDY,
        seed: int | None = None,
        stop_tokens: int | Collection[int] | None = None,
        salt: Salt = None,
        template_args: Mapping[str, Any] | None = None,
        processor: Any = None,
    ) -> Generator[str, None, None]:
        """The text that follows a string or answers a conversation, in pieces as it is made.

        The pieces hold whole characters, and add up to what `generate` gives with these options.
        A stream runs only a little ahead of its reader, and may be dropped at any point.
        """
        options = sampling, seed, stop_tokens, salt, template_args
        batch = self._batch([prompt], max_new_tokens, None, *options, processor=processor)
        return self._pieces(batch.start(as_read=True))

    def submit(
        self,
        prompt: Prompt,
        max_new_tokens: int = MAX_NEW_TOKENS,
        *,
        n: int | None = None,
        sampling: Sampling = GREEDY,
        seed: int | None = None,
        stop_tokens: int | Collection[int] | None = None,
        salt: Salt = None,
        template_args: Mapping[str, Any] | None = None,
        logprobs: str = "model",
        top_logprobs: int = 0,
        processor: Any = None,
    ) -> Request:
        """Adds a string or a conversation to the running batch, and returns at once.

        The batch runs whenever any thread waits for a result. The options are those of `generate`.
        """
        if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], str):
            raise TypeError("submit() takes one prompt, got a list of them: call it for each")
        options = sampling, seed, stop_tokens, salt, template_args, logprobs, top_logprobs
        return Request(self._batch([prompt], max_new_tokens, n, *options, processor).start())

    def save_cache(self, path: str | os.PathLike[str]) -> None:
        """Writes the cached prefixes to a file, with a fingerprint of the weights and config."""
        self._engine.save(path)

    def restore_cache(self, path: str | os.PathLike[str]) -> None:
        """Replaces the cached prefixes with those that `save_cache` wrote, for any size of pool.

        Raises:
          jaxkv.CacheError: The file is damaged or is another model's. The cache stays as it was.
        """
        self._engine.restore(path)

    def _batch(
        self,
        prompts: list[Prompt],
        max_new_tokens: int | Sequence[int],
        n: int | None = None,
        sampling: Sampling = GREEDY,
        seed: int | Sequence[int | None] | None = None,
        stop_tokens: int | Collection[int] | None = None,
        salt: Salt | Sequence[Salt] = None,
        template_args: Mapping[str, Any] | None = None,
        logprobs: str = "model",
        top_logprobs: int = 0,
        processor: Any = None,
    ) -> Batch:
        config, count, vocab = self._engine.config, len(prompts), self._vocab_size
        ids = batches.encode(self._tokenizer, prompts, template_args, vocab, config.max_seq_len)
        requests = checked_requests(
            np.array([len(each) for each in ids], np.int32),
            batches.limits_of(max_new_tokens, count, config.max_seq_len),
            sampling,
            batches.key_of(seed, count, self._engine.secret_key),
            batches.stops_of(self._tokenizer.stop_tokens if stop_tokens is None else stop_tokens),
            batches.salts_of(salt, count),
            logprobs,
            top_logprobs,
            processor,
        )
        check_top_logprobs(top_logprobs, vocab)
        arrays = [np.array(each, np.int32) for each in ids]
        samples = 1 if n is None else whole_number("n", n)
        call = Call(config, arrays, requests, samples, vocab=vocab, reserves=count > 1)
        continues = [isinstance(prompt, str) and prompt != "" for prompt in prompts]
        return Batch(self._engine, self._tokenizer, call, continues, n is not None, self._dtype)

    def _pieces(self, batch: Batch) -> Generator[str, None, None]:
        self.usage = batch.usage
        try:
            yield from batch.pieces()
        finally:
            batch.cancel()


def _listed(prompts: Any) -> list[Prompt]:
    expected = "prompts must be a string or a list of strings"
    if isinstance(prompts, str):
        return [prompts]
    if isinstance(prompts, bytes | Mapping) or not hasattr(prompts, "__iter__"):
        raise TypeError(f"{expected}, got {prompts!r:.60}")
    listed = list(prompts)
    for index, prompt in enumerate(listed):
        if not isinstance(prompt, str | list | tuple):
            hint = ". Pass a conversation to chat()" if isinstance(prompt, Mapping) else ""
            raise TypeError(f"{expected}, got {prompt!r:.60} at index {index}{hint}")
    return listed
