"""`LLM`: text in, text out."""

import contextlib
import os
import time
import warnings
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike
from tqdm.auto import tqdm

from jaxkv import Cache, Finish, Generation, Sampling, models
from jaxkv.attention import check_heads_split
from jaxkv.checks import whole_number
from jaxkv.generation.requests import GREEDY
from jaxkv.generation.run import UNFINISHED
from jaxkv.llm import sizing
from jaxkv.llm.batches import Batch, Prompt, Salt, encode, padded_requests
from jaxkv.llm.engine import Call, Engine, Progress
from jaxkv.llm.results import Completion, Usage
from jaxkv.llm.template import Messages, checked_messages
from jaxkv.llm.tokenizer import Tokenizer
from jaxkv.placement import Placement

MAX_NEW_TOKENS = 256


class LLM:
    """A model, its tokenizer, and a cache that keeps prefixes from one call to the next.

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
        self._engine = Engine(model, config, placement)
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
        max_new_tokens: int = MAX_NEW_TOKENS,
        *,
        n: int | None = None,
        sampling: Sampling = GREEDY,
        seed: int | None = None,
        stop_tokens: int | Collection[int] | None = None,
        salt: Salt = None,
        template_args: Mapping[str, Any] | None = None,
    ) -> Any:
        """Continues a prompt, or any number of them with continuous batching.

        Args:
          prompts: A string, or a list of strings. A conversation may stand for any in the list.
          max_new_tokens: The most new tokens of a sample. It also ends at `max_seq_len`.
          n: If given, each prompt gets a list of this many samples, which share one prefill.
          sampling: How tokens are picked, with one value or one for each prompt. Greedy by default.
          seed: Makes the samples repeatable. By default they differ from call to call.
          stop_tokens: Token ids that end a sample, in place of the checkpoint's.
          salt: Calls reuse each other's prefixes only if their salts are equal.
          template_args: More variables for the chat template, such as `tools`.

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
        options = max_new_tokens, sampling, seed, stop_tokens, salt, template_args
        batch = self._batch(listed, 1 if n is None else n, *options)
        with self._engine.lock:
            out = self._finish(batch)
        if np.isnan(out.logprobs).any():
            message = "the model gave NaN logits, so its output is nonsense"
            hint = ". It may overflow float16: try float32" if self._dtype == jnp.float16 else ""
            warnings.warn(message + hint, stacklevel=2)
        samples = self._completions(batch, out)
        results = [each[0] for each in samples] if n is None else samples
        return results[0] if isinstance(prompts, str) else results

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        max_new_tokens: int = MAX_NEW_TOKENS,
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
    ) -> Generator[str, None, None]:
        """The text that follows a string or answers a conversation, in pieces as it is made.

        The pieces hold whole characters, and add up to what `generate` gives with these options.
        A stream may be dropped at any point, or paused while other calls run.
        """
        options = max_new_tokens, sampling, seed, stop_tokens, salt, template_args
        return self._pieces(self._batch([prompt], 1, *options))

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
        n: int,
        max_new_tokens: int,
        sampling: Sampling,
        seed: int | None,
        stop_tokens: int | Collection[int] | None,
        salt: Salt,
        template_args: Mapping[str, Any] | None,
    ) -> Batch:
        config, platform = self._engine.config, self._engine.placement.platform
        ids = encode(self._tokenizer, prompts, template_args, self._vocab_size, config.max_seq_len)
        key = self._engine.secret_key() if seed is None else _seeded_key(seed)
        stops = self._tokenizer.stop_tokens if stop_tokens is None else stop_tokens
        stops = stops if isinstance(stops, Collection) else [stops]
        return Batch(
            padded_requests(config, platform, ids, max_new_tokens, n, sampling, key, stops, salt),
            lengths=[len(each) for each in ids],
            continues=[isinstance(prompt, str) and prompt != "" for prompt in prompts],
        )

    def _begin(self, batch: Batch) -> Call:
        is_slow = self._progress and not self._engine.is_compiled(batch.requests)
        with _bar(is_slow, bar_format="Compiling, once for this model and size of batch ..."):
            return self._engine.begin(batch.requests)

    def _run(self, batch: Batch, call: Call, steps: int) -> Generator[Progress, None, None]:
        """Runs a call to its end, reporting every `steps` steps, and keeps `usage` up to date."""
        self.usage = usage = Usage(sum(batch.lengths), compile_seconds=call.compile_seconds)
        try:
            while True:
                start = time.perf_counter()
                now = self._engine.advance(call, steps)
                _account(usage, now, time.perf_counter() - start)
                yield now
                if now.done:
                    return
        finally:
            self._engine.end(call)

    def _finish(self, batch: Batch) -> Generation:
        call = self._begin(batch)
        limits = np.array(call.run.limits)[:, None]
        # A step on a CPU takes far longer than coming back to Python does.
        steps = 1 if self._engine.placement.platform == "cpu" else 16
        total = int(limits[: len(batch.lengths)].sum()) * batch.requests.n
        with (
            _bar(self._progress, desc="Generating", total=total, unit=" tokens") as bar,
            contextlib.closing(self._run(batch, call, steps)) as reports,
        ):
            for now in reports:
                # A sample that stops early takes the rest of its tokens off the total.
                bar.total = int(np.where(now.finish == UNFINISHED, limits, now.lengths).sum())
                bar.update(int(now.lengths.sum()) - bar.n)
        return jax.device_get(call.run.out)

    def _pieces(self, batch: Batch) -> Generator[str, None, None]:
        with contextlib.closing(self._run(batch, self._begin(batch), steps=1)) as reports:
            pieces = self._tokenizer.pieces(_new_tokens(reports), batch.continues[0])

            def next_piece() -> str | None:
                with self._engine.lock:
                    return next(pieces, None)

            yield from iter(next_piece, None)

    def _completions(self, batch: Batch, out: Generation) -> list[list[Completion]]:
        def completion(request: int, sample: int) -> Completion:
            length, finish = out.lengths[request, sample], int(out.finish[request, sample])
            tokens = out.tokens[request, sample, :length].tolist()
            shown = tokens[:-1] if finish == Finish.STOP else tokens
            text = Completion("".join(self._tokenizer.pieces(shown, batch.continues[request])))
            text.tokens, text.finish = tokens, Finish(finish)
            text.logprobs = out.logprobs[request, sample, :length].tolist()
            text.prompt_tokens = batch.lengths[request]
            text.cached_tokens = int(out.cached[request])
            return text

        samples = range(batch.requests.n)
        return [[completion(i, j) for j in samples] for i in range(len(batch.lengths))]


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


def _seeded_key(seed: int) -> jax.Array:
    """`jax.random.key(seed)`, which without x64 would drop the upper half of a large seed."""
    if whole_number("seed", seed, least=0) >= 2**64:
        raise ValueError(f"seed must be below 2**64, got {seed}")
    bits: Any = np.array(divmod(int(seed), 2**32), np.uint32)
    return jax.random.wrap_key_data(bits, impl="threefry2x32")


def _bar(shown: bool, **options: Any) -> tqdm:
    return tqdm(leave=False, disable=None if shown else True, **options)  # None: on a terminal.


def _account(usage: Usage, now: Progress, seconds: float) -> None:
    usage.seconds += seconds
    if not usage.new_tokens:
        usage.first_token_seconds = usage.seconds
    usage.new_tokens = int(now.lengths.sum())
    usage.cached_tokens, usage.computed_tokens = int(now.cached_tokens), int(now.computed_tokens)
    usage.peak_blocks = max(usage.peak_blocks, int(now.used_blocks))


def _new_tokens(reports: Iterator[Progress]) -> Iterator[int]:
    """The tokens of the only sample as they come, but for a stop token."""
    sent = 0
    for now in reports:
        shown = now.lengths.item() - (now.finish.item() == Finish.STOP)
        yield from now.first_tokens[sent:shown].tolist()
        sent = shown
