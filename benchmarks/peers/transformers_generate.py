"""The work of `benchmarks.generation` in transformers: float32, SDPA, greedy, warm."""

import json
import sys
import time

import torch
import transformers


class Stopwatch(transformers.LogitsProcessor):
    """Notes when each step's logits are ready, which parts prefill from decoding."""

    def __init__(self) -> None:
        self.times = [time.perf_counter()]

    def __call__(self, input_ids, scores):
        self.times.append(time.perf_counter())
        return scores


def generate(model, prompts: list[list[int]], new: int) -> dict[str, float]:
    tokens, watch = torch.tensor(prompts), Stopwatch()
    model.generate(
        tokens,
        attention_mask=torch.ones_like(tokens),
        do_sample=False,
        min_new_tokens=new,
        max_new_tokens=new,
        logits_processor=[watch],
    )
    start, first, *_, last = watch.times
    return {"first": first - start, "decode": last - first, "total": last - start}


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
def main(name: str, prompts: list[list[int]], new: int, repeats: int, rows: list[int]) -> dict:
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name,
        dtype=torch.float32,
        use_kernels=False,  # Those on the hub are for GPUs.
    )
    generate(model, [prompt[:16] for prompt in prompts], 4)
    runs = [generate(model, prompts, new) for _ in range(repeats)]
    best = {part: min(run[part] for run in runs) for part in runs[0]}
    if rows:
        generate_batch(model, [prompt[:16] for prompt in prompts], 2, rows[0])
        best["batch"] = min(generate_batch(model, prompts, new, each) for each in rows)
    return best


if __name__ == "__main__":
    print(json.dumps(main(**json.loads(sys.argv[1]))))
