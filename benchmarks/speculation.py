"""What guessing gains and costs: beside plain decoding, llama.cpp and its lookup decoding.

Every run has a new salt, so that the drafter remembers nothing of the runs before it.
"""

import dataclasses
import functools
import itertools
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, struct
from transformers import AutoTokenizer

import jaxkv
from benchmarks import gpu_decode, hybrid, prompts, sides
from benchmarks.harness import MODEL, PeerError, on_a_gpu, ratio, skip_peer, table
from benchmarks.throughput import spread
from benchmarks.workload import Workload, random_tokens
from jaxkv._xla import tuning
from jaxkv.config import state_bytes
from jaxkv.models import Decoder

ROLLOUT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
ROLLOUTS = {"n": 8, "sampling": jaxkv.Sampling(temperature=0.6), "max_new_tokens": 160}
ROUNDS = int(os.environ.get("JAXKV_ROUNDS", 3))
_salts = itertools.count()
_load = functools.cache(functools.partial(jaxkv.models.load, progress=False))


def plain_and_guessing(name: str, **options: Any) -> tuple[jaxkv.LLM, jaxkv.LLM]:
    model = _load(name)
    options |= {"tokenizer": name, "memory": "1GiB", "progress": False}
    plain, guessing = (
        jaxkv.LLM(model, speculate=x, **options) for x in (None, jaxkv.SuffixDrafter(15))
    )
    return plain, guessing


def chat(llm: jaxkv.LLM, texts: list[str], **options: Any) -> tuple[list[Any], jaxkv.Usage]:
    """Runs until nothing is compiled on the way."""
    while True:
        messages = [[{"role": "user", "content": text}] for text in texts]
        replies = llm.chat(messages, **{"salt": next(_salts)} | options)
        if not llm.usage.compile_seconds or "salt" in options:
            return replies, llm.usage


def decoding(usage: jaxkv.Usage) -> float:
    return usage.seconds - usage.first_token_seconds


def in_turn(texts: list[str], name: str = MODEL, **options: Any) -> tuple[list[Any], Any]:
    """The replies, and the usage of each round without guesses and with them."""
    llms = plain_and_guessing(name, max_seqs=max(len(texts), 16))
    orders = itertools.islice(itertools.cycle([1, -1]), ROUNDS + 1)  # Each side is first in turn.
    runs = [[chat(llm, texts, **options) for llm in llms[::way]][::way] for way in orders][1:]
    assert all(plain[0] == guessing[0] for plain, guessing in runs)
    return runs[0][0][0], [(plain[1], guessing[1]) for plain, guessing in runs]


def llama_cpp_seconds(text: str, reply: jaxkv.Completion, length: int) -> list[float | None]:
    """Of its plain decoding and of its lookup decoding, for as many tokens as the reply has."""
    prompt = AutoTokenizer.from_pretrained(MODEL).apply_chat_template(
        [{"role": "user", "content": text}], add_generation_prompt=True, tokenize=False
    )
    try:
        with sides.llama_cpp("float32") as prepare:
            plain = prepare(sides.Work(1, length, len(reply.tokens)))()["decode"]
        return [plain, sides.llama_cpp_lookup(prompt, reply)]
    except PeerError as error:
        skip_peer("llama.cpp", str(error))
        return [None, None]


def edits() -> None:
    def rows() -> Iterator[list[Any]]:
        batches = {f"Text {n}": [text] for n, text in enumerate(prompts.EDITS, 1)}
        for name, texts in (batches | {"All four at once": prompts.EDITS}).items():
            replies, usages = in_turn(texts, max_new_tokens=300)
            plain, guessing = usages[0]
            ours = float(np.median([decoding(usage) for _, usage in usages]))
            alone = len(texts) == 1
            peers = (
                llama_cpp_seconds(*texts, *replies, plain.prompt_tokens) if alone else [None] * 2
            )
            yield [
                name,
                f"{plain.new_tokens} in {guessing.steps} steps, not {plain.steps}",
                f"{ours:.2f}",
                spread([decoding(a) / decoding(b) for a, b in usages], 2),
                spread([a.seconds / b.seconds for a, b in usages], 2),
                *(ratio(peer, ours) for peer in peers),
            ]

    header = "Work", "Tokens", "Decoding, s", "Over plain", "With prefill", "llama.cpp", "Lookup"
    table("Editing and quoting on SmolLM2-135M: the speed-up of guessing", header, rows())


def nothing_to_copy() -> None:
    def rows() -> Iterator[list[Any]]:
        options = {"sampling": jaxkv.Sampling(), "seed": 0, "stop_tokens": (), "max_new_tokens": 48}
        # Two like `LLM`s can differ by several percent for as long as they live, so many are made.
        for name, batch, pairs in (
            (MODEL, 1, 12),
            (MODEL, 16, 4),
            (MODEL, 64, 2),
            (ROLLOUT_MODEL, 1, 6),
        ):
            runs = (in_turn(prompts.STORIES[:batch], name, **options)[1] for _ in range(pairs))
            usages = list(itertools.chain(*runs))
            yield [
                name,
                batch,
                f"{usages[0][1].accepted_tokens} of {usages[0][1].drafted_tokens}",
                spread([b.seconds / a.seconds for a, b in usages], 3),
                spread([b.first_token_seconds / a.first_token_seconds for a, b in usages], 3),
            ]

    header = "Model", "Batch", "Guesses kept", "Time over plain", "The same to the first token"
    table("Stories at temperature 1", header, rows())


def epochs(llms: tuple[jaxkv.LLM, ...], texts: list[str]) -> Iterator[tuple[jaxkv.Usage, ...]]:
    """The usage of each `LLM` in a first epoch, and in a second that has other random numbers."""
    salt = next(_salts)
    for seed in 0, 1:
        plain, guessing = (chat(llm, texts, salt=salt, seed=seed, **ROLLOUTS) for llm in llms)
        assert plain[0] == guessing[0]
        yield plain[1], guessing[1]


def rollout_calls() -> None:
    """The CPU is told to count a step's cost as an accelerator does.

    With a slot for every sample, the calls are those of the slowest one. With fewer, as in a
    larger job, a sample that ends early makes room for the next.
    """

    def rows() -> Iterator[list[Any]]:
        for slots in 32, 8:
            llms = plain_and_guessing(ROLLOUT_MODEL, max_seqs=slots, token_budget=256)
            for epoch, (a, b) in enumerate(epochs(llms, prompts.SUMS_AND_CODE), 1):
                each = ratio(b.new_tokens, b.new_tokens - b.accepted_tokens)
                yield [slots, epoch, a.steps, b.steps, ratio(a.steps, b.steps), each]

    room = {name: getattr(tuning.Tuning(), name) for name in ("draft_tokens", "break_even_tokens")}
    header = "Slots", "Epoch", "Plain", "With guesses", "Fewer", "Tokens of a sample in a step"
    with mock.patch.object(tuning, "_CPU", dataclasses.replace(tuning._CPU, **room)):
        table("Calls of SmolLM2-360M for 4 prompts x 8 samples", header, rows())


def rollout_time() -> None:
    def rows() -> Iterator[list[Any]]:
        llms = plain_and_guessing(ROLLOUT_MODEL)
        list(epochs(llms, prompts.SUMS_AND_CODE[1:2]))
        for text in prompts.SUMS_AND_CODE:
            yield [text[:40], *(ratio(a.seconds, b.seconds) for a, b in epochs(llms, [text]))]

    header = "Prompt", "Speed-up in the first epoch", "In the second"
    table("SmolLM2-360M, 1 prompt x 8 samples", header, rows())


class Oracle(struct.PyTreeNode):
    """Knows the texts, each by its first token, and spoils a guess with a chance of one in four."""

    known: jax.Array
    spoiled: jax.Array
    max_tokens: int = struct.field(pytree_node=False, default=7)

    @classmethod
    def of(cls, plain: Workload) -> "Oracle":
        plain.time()
        known = np.concatenate([plain.prompts, plain.out.tokens[:, 0]], axis=1)
        spoiled = np.random.default_rng(0).random(known.shape) < 1 / 4
        return cls(jnp.asarray(known), jnp.asarray(spoiled))

    def propose(self, texts: Any) -> Any:
        text = texts.tokens_at(jnp.arange(len(texts.lengths))[:, None], jnp.zeros((1, 1), int))
        places = text, texts.lengths[:, None] + jnp.arange(self.max_tokens)
        return self, self.known[places] ^ self.spoiled[places], 0.75


def random_work(model: Decoder, rows: int, length: int) -> Callable[..., Workload]:
    """At so high a temperature there is nothing to copy, and rounding changes no token."""
    prompts, new = random_tokens(rows, length), 129
    prompts[:, 0] = np.arange(rows)
    sizes = rows * ((length + new) // 16 + 2), rows
    options = {"sampling": jaxkv.Sampling(temperature=1e4), "key": jax.random.key(0)}
    return functools.partial(Workload, model, prompts, new, *sizes, **options)


def decoding_in_turn(plain: Workload, *others: Workload) -> np.ndarray:
    """`[rounds, sides]`: the seconds after the first token."""
    runs = [[-w.time(new=1) + w.time() for w in (plain, *others)] for _ in range(ROUNDS)]
    assert all((other.out.tokens == plain.out.tokens).all() for other in others)
    return np.array(runs)


def recurrent() -> None:
    with tempfile.TemporaryDirectory() as folder:
        config = json.loads((hybrid.PUBLISHED / "Qwen3.5-0.8B.json").read_text())["text_config"]
        (Path(folder) / "config.json").write_text(json.dumps(config))
        work = random_work(Decoder(jaxkv.models.load_config(folder), rngs=nnx.Rngs(0)), 1, 16)
    plain = work()
    guessing = work(speculate=Oracle.of(plain))
    seconds = decoding_in_turn(plain, guessing)
    extra = np.subtract(*(w.call.memory_analysis().temp_size_in_bytes for w in (guessing, plain)))
    allocate = functools.partial(jaxkv.allocate, tentative=8, model=plain.model)
    cache, _ = jax.eval_shape(
        allocate, plain.cache, np.int32([0]), random_tokens(1, 8), np.int32([8])
    )
    row = (
        f"{guessing.out.steps}, not {plain.out.steps}",
        spread(seconds[:, 0] / seconds[:, 1], 2),
        f"{extra / 2**20:.1f} MiB",
        f"{sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(cache.tapes)) / 2**20:.1f} MiB",
        f"{state_bytes(plain.cache.config) / 2**20:.1f} MiB",
    )
    header = "Steps", "Speed-up of decoding", "Further peak memory", "Tapes", "One sequence's state"
    table("Qwen3.5-0.8B's shape at batch 1, with guesses right 3 times in 4", header, [row])


def llama_on_a_gpu(name: str, batches: tuple[int, ...]) -> None:
    model = Decoder(gpu_decode.LLAMAS[name], rngs=nnx.Rngs(0), dtype=jnp.bfloat16)

    def plain_and_oracle(work: Callable[..., Workload]) -> tuple[Workload, Workload]:
        return (plain := work()), work(speculate=Oracle.of(plain))

    works = [random_work(model, batch, 256) for batch in batches]
    with ThreadPoolExecutor() as compilers:
        pairs = compilers.map(plain_and_oracle, works)
        suffixes = compilers.map(lambda work: work(speculate=jaxkv.SuffixDrafter()), works)

    def rows() -> Iterator[list[Any]]:
        for batch, pair, suffix in zip(batches, pairs, suffixes, strict=True):
            plain, oracle, in_vain = decoding_in_turn(*pair, suffix).T
            step = f"{np.median(plain) / (suffix.new - 1) * 1e3:.2f}"
            yield [
                batch,
                step,
                pair[1].out.steps,
                spread(plain / oracle, 2),
                spread(in_vain / plain, 3),
            ]

    header = "Batch", "A plain step, ms", "Steps if right 3 times in 4", "Speed-up"
    table(f"{name}: 128 tokens after 256", (*header, "Time with nothing to copy"), rows())


@on_a_gpu
def small_gpu() -> None:
    llama_on_a_gpu("Llama 3.2 1B", (1, 16, 64))


@on_a_gpu
def large_gpu() -> None:
    llama_on_a_gpu("Llama 3 8B", (1, 64))


PARTS = edits, nothing_to_copy, rollout_calls, rollout_time, recurrent, small_gpu, large_gpu
