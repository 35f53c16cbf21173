"""The work of `benchmarks.bookkeeping` on vLLM's manager: seconds a step, with its fastest hash."""

import json
import random
import statistics
import sys
import time

from vllm_blocks import HASHES, Blocks


def prompt(length: int) -> list[int]:
    return random.choices(range(32000), k=length)


def full_pool(num_blocks: int, hash_name: str) -> Blocks:
    """A pool in which every block is cached, so that each new one is an eviction."""
    blocks = Blocks(num_blocks, hash_name)
    for _ in range(num_blocks // 128):
        blocks.manager.free(blocks.start(prompt(2048)))
    return blocks


def decode(blocks: Blocks, batch: int, steps: int) -> float:
    requests = [blocks.start(prompt(17 + row % 16)) for row in range(batch)]
    start = time.perf_counter()
    for step in range(steps):
        blocks.decode(requests, step)
    elapsed = time.perf_counter() - start
    for request in requests:
        blocks.manager.free(request)
    return elapsed / steps


def serve(blocks: Blocks, hit: bool, steps: int) -> float:
    prompts = [prompt(2048)] * steps if hit else [prompt(2048) for _ in range(steps)]
    start = time.perf_counter()
    for tokens in prompts:
        blocks.manager.free(blocks.start(tokens))
    return (time.perf_counter() - start) / steps


def measure(num_blocks: int, hash_name: str, steps: int) -> dict[str, float]:
    blocks = full_pool(num_blocks, hash_name)
    work = {
        "decode 32": lambda: decode(blocks, 32, steps),
        "decode 256": lambda: decode(blocks, 256, steps),
        "hit 1": lambda: serve(blocks, True, steps),
        "miss 1": lambda: serve(blocks, False, steps),
    }
    return {name: statistics.median(run() for _ in range(3)) for name, run in work.items()}


if __name__ == "__main__":
    arguments = json.loads(sys.argv[1])
    runs = [measure(hash_name=name, **arguments) for name in HASHES]
    print(json.dumps({name: min(run[name] for run in runs) for name in runs[0]}))
