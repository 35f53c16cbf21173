"""The gradient of `benchmarks.training` in transformers: float32, SDPA, warm.

It makes logits only for the completions, as TRL does, and takes its best size of micro-batch.
"""

import json
import statistics
import sys
import time

import torch
from transformers_generate import load


def main(name: str, samples: int, prompt: int, new: int) -> float:
    model, tokens = load(name).train(), torch.randint(100, 30_000, (samples, prompt + new))

    def backward(rows: int) -> float:
        model.zero_grad()
        start = time.perf_counter()
        for some in tokens.split(rows):
            logits = model(some[:, :-1], logits_to_keep=new, use_cache=False).logits
            logits.log_softmax(-1).gather(2, some[:, prompt:, None]).sum().backward()
        return time.perf_counter() - start

    backward(1)
    best = min([1, 2, 4, samples], key=backward)
    return statistics.median(backward(best) for _ in range(3))


if __name__ == "__main__":
    print(json.dumps(main(**json.loads(sys.argv[1]))))
