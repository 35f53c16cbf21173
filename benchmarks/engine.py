"""What the host's side of generating costs, beside the release that JAXKV_RELEASE_PYTHON has."""

import os
import statistics
from collections.abc import Iterator
from typing import Any

from benchmarks.harness import MODEL, ratio, run_peer, table

_SIDES = {"This checkout": "", "The release": "JAXKV_RELEASE_PYTHON"}


def _rows(case: str, repeats: int = 1, **arguments: Any) -> Iterator[tuple[str, ...]]:
    """For each side, the two times that the case gives, and their ratio. The sides take turns."""
    sides = {
        name: variable
        for name, variable in _SIDES.items()
        if not variable or variable in os.environ
    }
    if len(sides) < len(_SIDES):
        print("SKIPPED the release: JAXKV_RELEASE_PYTHON is not set.")
    runs = [
        [run_peer("engine_cases", variable, case=case, **arguments) for variable in sides.values()]
        for _ in range(repeats)
    ]
    for name, results in zip(sides, zip(*runs, strict=True), strict=True):
        if None not in results:
            first, second = map(statistics.median, zip(*results, strict=True))
            yield name, f"{first:.2f}", f"{second:.2f}", ratio(first, second)


def submits() -> None:
    header = "Side", "4,000 calls of `submit`, s", "One of `generate`, s", "Ratio"
    table("A toy, 16 tokens after prompts of 24", header, _rows("submits"))


def eager() -> None:
    header = "Side", "Eagerly, s", "Under `jit`, s", "Ratio"
    table("`generate` of 500 requests on a toy", header, _rows("eager"))


def cold_start() -> None:
    rows = (row[:3] for row in _rows("first_tokens", repeats=3, name=MODEL))
    table("SmolLM2, from `LLM`'s first call", ("Side", "First token, s", "Second, s"), rows)


def throughput() -> None:
    rows = (row[:3] for row in _rows("throughput", name=MODEL))
    table("SmolLM2 through `LLM`, 32 tokens after 64", ("Side", "Batch 1, s", "Batch 16, s"), rows)


def replicas() -> None:
    steps = run_peer("engine_cases", "", case="replicas", devices=4)
    header = "Each of 4 replicas", "One device", "Ratio"
    table("Steps for 256 requests in 16 groups", header, [(*steps, ratio(*steps))] if steps else [])


PARTS = submits, eager, cold_start, throughput, replicas
