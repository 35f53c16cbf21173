"""The work of `benchmarks.replay` on vLLM's manager, with its fastest hash."""

import json
import sys
import time

from vllm_blocks import BLOCK_SIZE, HASHES, Blocks


def prompt(request: dict) -> list[int]:
    """16 tokens for each id, or one for a last id whose 512 tokens are not all there."""
    tokens = [
        BLOCK_SIZE * id + offset for id in request["hash_ids"] for offset in range(BLOCK_SIZE)
    ]
    return tokens[: 1 - BLOCK_SIZE] if request["input_length"] % 512 else tokens


def serve(prompts: list[list[int]], num_blocks: int, hash_name: str) -> dict[str, float]:
    blocks = Blocks(num_blocks, hash_name)
    start = time.perf_counter()
    for tokens in prompts:
        blocks.manager.free(blocks.start(tokens))
    return {"seconds": time.perf_counter() - start, "hit_blocks": blocks.hit_tokens // BLOCK_SIZE}


def measure(trace: str, pool_sizes: list[int]) -> list[dict[str, float]]:
    with open(trace, encoding="utf-8") as file:
        prompts = [prompt(json.loads(line)) for line in file]
    fastest = min(HASHES, key=lambda name: serve(prompts[:2000], pool_sizes[0], name)["seconds"])
    return [
        min((serve(prompts, size, fastest) for _ in range(2)), key=lambda run: run["seconds"])
        for size in pool_sizes
    ]


if __name__ == "__main__":
    print(json.dumps(measure(**json.loads(sys.argv[1]))))
