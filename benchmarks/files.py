"""`jaxkv generate --file` on a long file against a short one: its time and its peak memory.

Each run is a process of its own, on a two-layer model, with the programs compiled beforehand. The
target for ten times the lines is at most 11x the time and 1.2x the memory.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.harness import ratio, table
from jaxkv.cli import random_model

LINES = (10_000, 100_000)
WARM_UP_LINES = 2_000
WORDS = [f"w{number}" for number in range(100)]
PROMPT_TOKENS, NEW_TOKENS = 4, 1
# A process inherits the peak memory of its parent, so a small one stands between.
PRINT_PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def measure(folder: Path, lines: int) -> tuple[float, float]:
    """The seconds and the peak MiB of one run, from the start of its process to the end."""
    source, output, random = folder / "in.txt", folder / "out.jsonl", np.random.default_rng(0)
    with source.open("w") as file:
        file.writelines(" ".join(random.choice(WORDS, PROMPT_TOKENS)) + "\n" for _ in range(lines))
    output.unlink(missing_ok=True)
    command = [sys.executable, "-m", "jaxkv", "generate", str(folder), "--memory", "1MiB"]
    command += ["--file", str(source), "--output", str(output), "--max-seqs", "64"]
    command += ["--max-new-tokens", str(NEW_TOKENS)]
    start, env = time.perf_counter(), os.environ | {"XDG_CACHE_HOME": str(folder)}
    peak = int(subprocess.check_output([sys.executable, "-c", PRINT_PEAK, *command], env=env))
    seconds = time.perf_counter() - start
    with output.open() as file:
        assert sum(1 for _ in file) == lines
    return seconds, peak / (2**20 if sys.platform == "darwin" else 2**10)


def length() -> None:
    with tempfile.TemporaryDirectory() as name:
        random_model.write_weights(folder := Path(name))
        random_model.write_tokenizer(folder, " ".join(WORDS))
        _, short, long = (measure(folder, lines) for lines in (WARM_UP_LINES, *LINES))
    rows = [
        (f"{lines:,}", f"{seconds:.1f}", f"{memory:,.0f}")
        for lines, (seconds, memory) in zip(LINES, (short, long), strict=True)
    ]
    rows.append(("The longer over the shorter", *map(ratio, long, short)))
    title = f"`jaxkv generate --file`, {PROMPT_TOKENS} tokens a prompt and {NEW_TOKENS} new"
    table(title, ("Lines", "Seconds", "Peak MiB"), rows)


PARTS = (length,)
