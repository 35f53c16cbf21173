"""Tokens a second on SmolLM2-135M: `generate`, its peers, and the matrix products alone.

In each round the sides run a work one after another, so a shared host's noise meets them alike.
`JAXKV_ROUNDS` sets the number of rounds, and `JAXKV_PEERS` picks peers, as in "products,llama.cpp".
"""

import contextlib
import os
import statistics
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from benchmarks.harness import PeerError, skip_peer, table
from benchmarks.sides import SIDES, Run, Work
from benchmarks.workload import smollm2

Seconds = dict[Work, dict[str, list[dict[str, float]]]]  # By work, side, round and phase.


class Rate(NamedTuple):
    """A column of a table: so many tokens, over the time of these phases of a work."""

    title: str
    work: Work
    tokens: int
    phases: tuple[str, ...]

    def by_round(self, seconds: Seconds, side: str) -> list[float]:
        runs = seconds[self.work][side]
        return [self.tokens / sum(run[phase] for phase in self.phases) for run in runs]


def decoding(title: str, work: Work) -> Rate:
    return Rate(title, work, work.rows * work.steps, ("decode",))


BATCH_1, BATCH_16 = (Work(batch, length=256, new=64, cold=False) for batch in (1, 16))
PREFILL, ROLLOUTS = Work(1, length=1024, new=1), Work(8, length=256, new=64, samples=8)
PLAIN_RATES = [
    decoding("Decode, batch 1", BATCH_1),
    decoding("Decode, batch 16", BATCH_16),
    Rate("Prefill of 1,024", PREFILL, PREFILL.length, ("prefill",)),
]
ROLLOUT_RATES = [
    Rate("8 x 8, end to end", ROLLOUTS, ROLLOUTS.rows * ROLLOUTS.new, ("prefill", "decode")),
    decoding("Its decode phase alone", ROLLOUTS),
]


def chosen(peers: Sequence[str]) -> list[str]:
    wanted = [name for name in os.environ.get("JAXKV_PEERS", ",".join(peers)).split(",") if name]
    if unknown := [name for name in wanted if name not in SIDES]:
        sys.exit(f"JAXKV_PEERS must list any of {', '.join(SIDES)}, got {unknown[0]}")
    return [name for name in peers if name in wanted]


def measure(works: Sequence[Work], dtype: str, peers: Sequence[str]) -> Seconds:
    rounds, runs = int(os.environ.get("JAXKV_ROUNDS", 3)), dict[str, dict[Work, Run]]()
    with contextlib.ExitStack() as running:
        for side in "jaxkv", *chosen(peers):
            try:
                prepare = running.enter_context(SIDES[side](dtype))
                runs[side] = {work: prepare(work) for work in works}
            except PeerError as error:
                skip_peer(side, str(error))
        seconds: Seconds = {work: {side: [] for side in runs} for work in works}
        for _ in range(rounds):
            for work in works:
                for side in runs:
                    seconds[work][side].append(runs[side][work]())
    return seconds


def spread(values: Sequence[float], digits: int) -> str:
    median, low, high = (f"{pick(values):,.{digits}f}" for pick in (statistics.median, min, max))
    return f"{median} ({low} to {high})"


def rows(rates: Sequence[Rate], seconds: Seconds) -> Iterator[list[str]]:
    """Each side's rates, and then jaxkv's over each peer's, taken within a round."""
    sides = list(seconds[rates[0].work])
    values = {side: [rate.by_round(seconds, side) for rate in rates] for side in sides}
    for side in sides:
        yield [side, *(spread(each, 1 if max(each) < 100 else 0) for each in values[side])]
    for peer in sides[1:]:
        ratios = (np.divide(*pair) for pair in zip(values["jaxkv"], values[peer], strict=True))
        yield [f"jaxkv / {peer}", *(spread(each, 2) for each in ratios)]


def compare(rates: Sequence[Rate], dtype: str, *peers: str) -> None:
    seconds = measure(list(dict.fromkeys(rate.work for rate in rates)), dtype, peers)
    title = f"SmolLM2 with {dtype} weights, tokens a second: the median and range of the rounds"
    table(title, ["Side", *(rate.title for rate in rates)], rows(rates, seconds))
    if BATCH_1 in seconds:
        runs = seconds[BATCH_1]["jaxkv"]
        millis = spread([1e3 * run["prefill"] for run in runs], 0)
        steps = spread([run["prefill"] / run["decode"] * BATCH_1.steps for run in runs], 1)
        print(f"\njaxkv's first token of a cached prompt: {millis} ms, or {steps} decode steps.")


def float32() -> None:
    compare(PLAIN_RATES, "float32", "products", "llama.cpp", "Tunix", "transformers")


def rollouts() -> None:
    compare(ROLLOUT_RATES, "float32", "products", "llama.cpp", "Tunix", "dense")
    length = ROLLOUTS.length + ROLLOUTS.new
    config = smollm2("float32").cache_config(ROLLOUTS.blocks, ROLLOUTS.rows, length)
    dense = ROLLOUTS.rows * length * config.block_bytes / config.block_size
    print(f"\nK and V: {config.pool_bytes / 2**30:.2f} GiB, and {dense / 2**30:.2f} if dense.")


def bfloat16() -> None:
    compare(PLAIN_RATES, "bfloat16", "products", "llama.cpp")


def bfloat16_rollouts() -> None:
    compare(ROLLOUT_RATES, "bfloat16", "products", "llama.cpp")


PARTS = float32, rollouts, bfloat16, bfloat16_rollouts
