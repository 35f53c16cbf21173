"""What weights in int8 and int4 cost in perplexity, and gain in speed."""

import contextlib
import math
import statistics
from collections.abc import Iterator

import jax
import numpy as np

import jaxkv
from benchmarks import sides
from benchmarks.harness import PeerError, ratio, skip_peer, table
from benchmarks.quantization import LENGTH, passages_of, surprise
from benchmarks.sides import Work

LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
ROUNDS = 5


def perplexity() -> None:
    def rows() -> Iterator[list[str]]:
        exact, passages = None, passages_of(LARGER_MODEL)
        for quantize in None, "int8", "int4":
            model = jaxkv.models.load(LARGER_MODEL, quantize=quantize, progress=False)
            cache = jaxkv.init(model.cache_config(LENGTH // 16, 1, LENGTH))
            value = math.exp(np.mean([surprise(model, cache, tokens) for tokens in passages]))
            exact, size = exact or value, sum(x.nbytes for x in jax.tree.leaves(model)) >> 20
            yield [quantize or "float32", f"{size:,}", f"{value:.3f}", f"{value / exact - 1:+.2%}"]

    title = f"SmolLM2-360M's perplexity on 3 x {LENGTH:,} tokens of Python's language reference"
    table(title, ["Weights", "MiB", "Perplexity", "Against float32"], rows())


def speed() -> None:
    """The sides take turns, and each figure is the median of its rounds."""
    contenders = {
        "float32": sides.ours("float32"),
        "int8": sides.ours("float32", "int8"),
        "int4": sides.ours("float32", "int4"),
        "llama.cpp, Q8_0": sides.llama_cpp("q8_0"),
    }

    def rows() -> Iterator[list[str]]:
        for batch, phase in (1, "decode"), (16, "decode"), (1, "prefill"):
            work = Work(1, 256, 65, batch) if phase == "decode" else Work(1, 1024, 1)
            runs = {name: prepare(work) for name, prepare in prepared.items()}
            rounds = [{name: run()[phase] for name, run in runs.items()} for _ in range(ROUNDS)]
            seconds = {name: statistics.median(each[name] for each in rounds) for name in runs}
            tokens = batch * work.steps or work.length
            rates = [f"{tokens / seconds[n]:,.0f}" if n in runs else "-" for n in contenders]
            others = seconds["float32"], seconds.get("llama.cpp, Q8_0")
            yield [f"{phase}, batch {batch}", *rates, *(ratio(x, seconds["int8"]) for x in others)]

    with contextlib.ExitStack() as stack:
        prepared = {}
        for name, side in contenders.items():
            try:
                prepared[name] = stack.enter_context(side)
            except PeerError as error:
                skip_peer(name, str(error))
        header = ["Work", *contenders, "int8 over float32", "int8 over Q8_0"]
        table("SmolLM2-135M's tokens a second", header, rows())


PARTS = perplexity, speed
