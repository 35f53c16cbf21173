"""The sides of `benchmarks.throughput`: jaxkv and each of its peers.

A side is a context manager that takes the weights' dtype and gives a `Prepare`. That compiles and
warms a work and returns its `Run`.
"""

import contextlib
import functools
import itertools
import json
import os
import re
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax

import jaxkv
from benchmarks import dense_model, products
from benchmarks.harness import PeerError, once, served_peer
from benchmarks.workload import Workload, random_tokens, smollm2


class Work(NamedTuple):
    """`samples` samples of `new` tokens for each prompt. Only a cold work's prefill is counted."""

    prompts: int
    length: int
    new: int
    samples: int = 1
    cold: bool = True

    @property
    def rows(self) -> int:
        return self.prompts * self.samples

    @property
    def steps(self) -> int:
        """Of decoding. The first new token comes from the prefill."""
        return self.new - 1

    @property
    def blocks(self) -> int:
        """Of jaxkv's pool: each prompt's once, and each row's own."""
        return self.prompts * (self.length // 16) + self.rows * (self.new // 16 + 1)


Run = Callable[[], dict[str, float]]  # The seconds of the phases "prefill" and "decode".
Prepare = Callable[[Work], Run]


@contextlib.contextmanager
def ours(dtype: str, quantize: str | None = None) -> Iterator[Prepare]:
    """Decoding takes what a whole call takes beyond a call for one new token."""

    def prepare(work: Work) -> Run:
        sampling = {"n": work.samples, "sampling": jaxkv.Sampling(), "key": jax.random.key(0)}
        prompts, options = (
            random_tokens(work.prompts, work.length),
            sampling if work.samples > 1 else {},
        )
        call = Workload(
            smollm2(dtype, quantize), prompts, work.new, work.blocks, work.rows, **options
        )
        if not work.cold:  # A cached prompt takes a shorter step, which must be warm too.
            call.time(new=1)

        def run() -> dict[str, float]:
            first = call.time(new=1, cold=work.cold)
            total = call.time(cold=work.cold) if work.steps else first
            computed = work.prompts * (work.length - 1) + work.rows * work.new
            assert not work.cold or call.out.computed_tokens == computed
            return {"prefill": first, "decode": total - first}

        return run

    yield prepare


@contextlib.contextmanager
def products_alone(dtype: str) -> Iterator[Prepare]:
    def prepare(work: Work) -> Run:
        phases = {}
        if work.cold:
            phases["prefill"] = products.prefill(dtype, work.prompts, work.length)
        if work.steps:
            phases["decode"] = products.decode(dtype, work.rows, work.steps)
        return lambda: {phase: timed() for phase, timed in phases.items()}

    yield prepare


@contextlib.contextmanager
def llama_cpp(dtype: str) -> Iterator[Prepare]:
    """A new `llama-batched-bench` for each run. It warms itself, and samples no tokens.

    It prefills one prompt, which stands for each of the others, and gives every row its own copy
    of the K and V, untimed. Its defaults are fastest: K and V in float16, and passes of 512 tokens.
    """
    program, weights = _find_llama_cpp("llama-batched-bench", dtype)

    def run_with(flash_attention: str, work: Work) -> dict[str, float]:
        options = {
            "--model": weights,
            "--threads": os.cpu_count(),
            "--ctx-size": work.rows * (work.length + work.new),
            "--flash-attn": flash_attention,
            "--output-format": "jsonl",
            "-npp": work.length,
            "-ntg": max(work.steps, 1),
            "-npl": work.rows,
        }
        words = [str(word) for option in options.items() for word in option]
        done = subprocess.run([program, "-pps", *words], capture_output=True, text=True, check=True)
        (result,) = (json.loads(line) for line in done.stdout.splitlines() if line.startswith("{"))
        return {"prefill": work.prompts * result["t_pp"], "decode": result["t_tg"]}

    def run(work: Work) -> dict[str, float]:
        # Flash attention is the faster, but in decoding a single row, where either may win.
        settings = ("on", "off") if work.rows == 1 and work.steps else ("on",)
        return min((run_with(each, work) for each in settings), key=lambda run: run["decode"])

    yield lambda work: functools.partial(run, work)


def llama_cpp_lookup(prompt: str, reply: jaxkv.Completion) -> float:
    """The seconds in which `llama-lookup` decodes the reply, with the best of its settings."""
    program, weights = _find_llama_cpp("llama-lookup", "float32")

    def run_with(guesses: int, flash_attention: str) -> float:
        options = {
            "--model": weights,
            "--threads": os.cpu_count(),
            "--prompt": prompt,
            "--predict": len(reply.tokens) - 1,
            "--temp": 0,
            "--top-k": 1,
            "--flash-attn": flash_attention,
            "--spec-draft-n-max": guesses,
        }
        words = ["--no-escape", *(str(word) for option in options.items() for word in option)]
        done = subprocess.run([program, *words], capture_output=True, text=True, check=True)
        if prompt + reply not in done.stdout:
            raise PeerError("llama-lookup wrote another text")
        ((tokens, seconds),) = re.findall(r"decoded +(\d+) tokens in +(\S+) sec", done.stderr)
        return float(seconds) * len(reply.tokens) / int(tokens)

    return min(itertools.starmap(run_with, itertools.product((3, 7, 15, 31), ("on", "off"))))


def _find_llama_cpp(name: str, dtype: str) -> tuple[Path, Path]:
    """One of its programs, and the weights."""
    folder = Path(os.environ.get("JAXKV_LLAMA_CPP", ""))
    program = folder / "build/bin" / name
    weights = folder / {"float32": "f32.gguf", "bfloat16": "bf16.gguf", "q8_0": "q8_0.gguf"}[dtype]
    if not (program.exists() and weights.exists()):
        raise PeerError("JAXKV_LLAMA_CPP must name the folder that build_llama_cpp.sh has filled")
    return program, weights


def _served(ask: Callable[..., Any], work: Work, **options: Any) -> Run:
    options |= {"rows": work.rows, "length": work.length, "new": work.new, "cold": work.cold}
    ask(work=options, run=False)
    return functools.partial(ask, work=options, run=True)


@contextlib.contextmanager
def tunix(dtype: str) -> Iterator[Prepare]:
    with served_peer("tunix_sampler", "JAXKV_TUNIX_PYTHON") as ask:
        yield lambda work: _served(ask, work, sampled=work.samples > 1)


@contextlib.contextmanager
def transformers(dtype: str) -> Iterator[Prepare]:
    with served_peer("transformers_generate", "JAXKV_PEER_PYTHON") as ask:
        yield lambda work: _served(ask, work)


@contextlib.contextmanager
def dense_cache(dtype: str) -> Iterator[Prepare]:
    """jaxkv's model and sampler on a dense cache, with one prefill copied to a prompt's samples.

    Each step attends to the whole cache, so a few of them stand for all.
    """

    def prepare(work: Work) -> Run:
        model, prompts = smollm2(dtype), random_tokens(work.prompts, work.length)
        steps = min(work.steps, 12)

        def run() -> dict[str, float]:
            made: list[Any] = []
            prefill = functools.partial(dense_model.prefill, model, prompts, work.samples, work.new)
            first = once(lambda: made.append(prefill()) or made)
            rest = once(lambda: dense_model.decode(model, made[0], work.length, steps + 1))
            return {"prefill": first, "decode": rest * work.steps / steps}

        run()
        return run

    yield prepare


SIDES = {
    "jaxkv": ours,
    "products": products_alone,
    "llama.cpp": llama_cpp,
    "Tunix": tunix,
    "transformers": transformers,
    "dense": dense_cache,
}
