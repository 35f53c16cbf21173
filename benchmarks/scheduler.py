"""What the scheduler costs. Compiling is timed in new processes, uncached."""

import functools
import itertools
import multiprocessing
import re
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxkv
from benchmarks.harness import MODEL, once, ratio, run_peer, table
from jaxkv.cli import random_model
from jaxkv.llm.tokenizer import Tokenizer

WORDS = [f"w{number}" for number in range(100)]
FIRST_SHAPE = {"count": 8, "width": 20, "new": 8, "n": 1, "stops": 1}
EDITS = {"count": 12, "width": 45, "new": 20, "n": 3, "stops": 3}
_random = np.random.default_rng(0)


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _set_up) as pool:
        return pool.submit(function, *arguments).result()


def _set_up() -> None:
    jax.config.update("jax_enable_compilation_cache", False)


def toy_llm(**options: Any) -> jaxkv.LLM:
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        random_model.write_weights(Path(folder))
        random_model.write_tokenizer(Path(folder), " ".join(WORDS))
        return jaxkv.LLM(folder, progress=False, **options)


def random_text(length: int) -> str:
    return " ".join(_random.choice(WORDS, length))


def toy_caller(way: str) -> Callable[..., Any]:
    """A function of a call's shape, which makes that call on a two-layer model."""
    if way == "`LLM`":
        llm = toy_llm(memory="8MiB")

        def call(count: int, width: int, new: int, n: int, stops: int) -> Any:
            prompts = [random_text(width) for _ in range(count)]
            return llm.generate(prompts, new, n=n, stop_tokens=range(stops))

        return call
    with tempfile.TemporaryDirectory() as folder:
        random_model.write_weights(Path(folder))
        model = jaxkv.models.load(folder, progress=False)
    cache = jaxkv.init(model.cache_config(num_blocks=256, max_seqs=16, max_seq_len=1024))

    def call(count: int, width: int, new: int, n: int, stops: int) -> Any:
        prompts, lengths = _random.integers(100, size=(count, width)), [width] * count
        return jaxkv.generate(model, cache, prompts, lengths, new, n, stop_tokens=[*range(stops)])

    return call


def _first_tokens(text: str) -> tuple[float, int, float]:
    llm = jaxkv.LLM(MODEL, progress=False)
    start = time.perf_counter()
    (token,) = llm.generate(text, 1).tokens
    first = time.perf_counter() - start
    return first, token, first + once(lambda: llm.generate(text, 2))


def first_token() -> None:
    text, runs = "The capital of France is", []
    prompt = Tokenizer.load(MODEL).encode(text)
    for _ in range(3):
        first, token, second = in_new_process(_first_tokens, text)
        peer = run_peer("tunix_first_token", "JAXKV_TUNIX_PYTHON", name=MODEL, prompt=prompt)
        assert peer is None or peer["token"] == token
        runs.append((first, second, peer["seconds"] if peer else np.nan))
    first, second, theirs = map(statistics.median, zip(*runs, strict=True))
    row = f"{first:.1f}", f"{theirs:.1f}", ratio(first, theirs), f"{second:.1f}"
    header = "jaxkv, s", "Tunix, s", "Ratio", "jaxkv's second token, s"
    table("SmolLM2, from the first call to the first token", header, [row])


def _edits(way: str) -> tuple[float, float]:
    """What the first call and the edits take beyond the same calls made again."""
    call, shapes = toy_caller(way), [FIRST_SHAPE]
    for name, value in EDITS.items():
        shapes.append(shapes[-1] | {name: value})
    cold, warm = ([once(functools.partial(call, **shape)) for shape in shapes] for _ in "ab")
    return cold[0] - warm[0], sum(cold[1:]) - sum(warm[1:])


def edits() -> None:
    def row(way: str) -> tuple[str, ...]:
        first, edited = in_new_process(_edits, way)
        return way, f"{first:.1f}", f"{edited:.1f}", ratio(edited, first)

    header = "Call", "First compile, s", "The five edits, s", "Ratio"
    title = "Changing the prompts' number and width, max_new_tokens, n and the stop tokens"
    table(title, header, map(row, ["`generate`", "`LLM`"]))


def _shapes(way: str) -> list[str]:
    call, compiled, counts = toy_caller(way), [], []

    def listen(event: str, *_: Any, **__: Any) -> None:
        compiled.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    for done in range(1, 201):
        count = int(2 ** _random.uniform(0, 6))
        call(count, done, *map(int, _random.integers([1, 1, 0], [24, 4, 9])))
        if done in (1, 50, 200):
            mappings = Path("/proc/self/maps").read_bytes().count(b"\n")
            counts.append(f"{len(compiled)}, {mappings:,}")
    return counts


def shapes() -> None:
    rows = ([way, *in_new_process(_shapes, way)] for way in ("`generate`", "`LLM`"))
    header = "Call", "After 1", "After 50", "After 200"
    table("Programs and memory mappings, in calls that each have a new shape", header, rows)


def streams() -> None:
    llm, options = jaxkv.LLM(MODEL, progress=False), {"max_new_tokens": 48, "stop_tokens": ()}
    prompts = [f"Tell me a story about {who}." for who in ("a fox", "the sea", "rain", "a clock")]
    salts = itertools.count()  # A new one keeps each run cold.

    def batch() -> Any:
        return llm.generate(prompts, salt=next(salts), **options)

    def interleaved() -> Any:
        salt = next(salts)
        started = [llm.stream(prompt, salt=salt, **options) for prompt in prompts]
        pieces = itertools.zip_longest(*started, fillvalue="")
        return list(map("".join, zip(*pieces, strict=True)))

    assert batch() == interleaved()
    runs = [(once(interleaved), once(batch)) for _ in range(5)]
    apart, together = map(statistics.median, zip(*runs, strict=True))
    row = f"{apart:.2f}", f"{together:.2f}", ratio(apart, together)
    header = "Four interleaved streams, s", "One batch of the four, s", "Ratio"
    table("SmolLM2, 48 tokens each", header, [row])


def _ragged() -> list[tuple[Any, ...]]:
    llm = toy_llm(memory="64MiB", max_seq_len=17_100)
    short, long = [random_text(24) for _ in range(5000)], [random_text(17_000)]
    llm.generate(short[:100], 4)

    def row(name: str, prompts: list[str]) -> tuple[Any, ...]:
        elapsed = once(lambda: llm.generate(prompts, 4, salt=name))
        (peak_kib,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        return name, f"{elapsed:.1f}", int(peak_kib) >> 10

    llm.generate(long, 4)
    parts = {"One of 17,000 tokens": long, "5,000 of 24": short, "All together": long + short}
    return [row(*part) for part in parts.items()]


def ragged() -> None:
    header = "Prompts", "s", "The process's peak so far, MiB"
    table("One long prompt among short ones, through `LLM`", header, in_new_process(_ragged))


PARTS = first_token, edits, shapes, streams, ragged
