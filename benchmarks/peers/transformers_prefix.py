"""The work of `benchmarks.generation.prefix` in transformers: float32, SDPA, greedy, warm."""

import json
import sys
import time

import torch
import transformers
from transformers_generate import generate, load


def generate_batch(model, prompts: list[list[int]], new: int, rows: int) -> float:
    """Continuous batching with prefix sharing. A fresh manager for each call starts it cold.

    On a CPU each query is scored against the keys of all `rows`, so few of them are fastest.
    """
    batching = transformers.ContinuousBatchingConfig(
        num_blocks=128, max_batch_tokens=256, max_requests_per_batch=rows, allow_block_sharing=True
    )
    settings = transformers.GenerationConfig(max_new_tokens=new, do_sample=False, eos_token_id=-1)
    start = time.perf_counter()
    results = model.generate_batch(prompts, settings, batching, warmup=False)
    assert [len(result.generated_tokens) for result in results.values()] == [new] * len(prompts)
    return time.perf_counter() - start


@torch.inference_mode()
def main(name: str, prompts: list[list[int]], new: int) -> dict[str, float]:
    model, short = load(name), [prompt[:16] for prompt in prompts]
    generate(model, torch.tensor(short), 4)
    plain = sum(generate(model, torch.tensor(prompts), new).values())
    generate_batch(model, short, 2, 2)
    batched = min(generate_batch(model, prompts, new, rows) for rows in (2, 4))
    return {"`generate`": plain, "`generate_batch`": batched}


if __name__ == "__main__":
    print(json.dumps(main(**json.loads(sys.argv[1]))))
