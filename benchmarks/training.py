"""The gradient of SmolLM2's logprobs for one prompt's samples, and the manual's RL loop."""

import functools
import os
import time

import jax
import numpy as np

from benchmarks.harness import MODEL, ratio, run_peer, seconds, table
from benchmarks.workload import random_tokens, smollm2
from tests.examples.pages import run_page

SAMPLES = 8


@jax.jit
@jax.grad
def gradient(model, prompts, completions):
    return model.logprobs(prompts, np.array([prompts.shape[1]]), completions).sum()


def batch(prompt: int, new: int) -> tuple[np.ndarray, np.ndarray]:
    return random_tokens(1, prompt), random_tokens(1, SAMPLES, new)


def memory() -> None:
    def row(shape: tuple[int, int]) -> list[str]:
        analysis = gradient.lower(smollm2(), *batch(*shape)).compile().memory_analysis()
        tokens = f"{shape[0]:,} + {SAMPLES} x {shape[1]:,}"
        return [tokens, f"{analysis.temp_size_in_bytes / 2**30:.2f}"]

    shapes = (512, 64), (1024, 256), (2048, 512), (4096, 1024)
    table("Temporaries of the gradient", ("Tokens", "GiB"), map(row, shapes))


def speed() -> None:
    sizes = {"name": MODEL, "samples": SAMPLES, "prompt": 512, "new": 64}
    ours = seconds(functools.partial(gradient, smollm2(), *batch(512, 64)), repeats=3)
    peers = {"transformers": run_peer("transformers_training", **sizes)}
    for name, variable in ("`forward`", ""), ("The release's `forward`", "JAXKV_RELEASE_PYTHON"):
        if not variable or variable in os.environ:
            peers[name] = run_peer("forward_training", variable, **sizes)
    rows = [[name, f"{each:.1f}", ratio(each, ours)] for name, each in peers.items() if each]
    header = "Side", "Seconds", "Speed-up of `logprobs`"
    table(f"512 + {SAMPLES} x 64 tokens", header, [["`logprobs`", f"{ours:.1f}", ""], *rows])


def grpo() -> None:
    start, page = time.perf_counter(), run_page("docs/rl.md")
    before = page.accuracy(page.adapter)
    adapter, history = page.train(page.adapter, steps=40)
    rows = {
        "Held-out reward, before and after": f"{before:.2f}, {page.accuracy(adapter):.2f}",
        "Seconds to roll out, reward and update": np.median(history[:, 2:], axis=0).round(3),
        "The largest difference in a logprob": f"{history[:, 1].max():.0e}",
        "Seconds in all, with loading and compiling": f"{time.perf_counter() - start:.0f}",
    }
    table(f"{len(history)} steps of GRPO", ("Figure", "Value"), rows.items())


PARTS = memory, speed, grpo
