"""The work of `benchmarks.throughput` in transformers: float32, SDPA, greedy, warm."""

import copy
import time

import torch
import transformers
from serving import serve


class Stopwatch(transformers.LogitsProcessor):
    """Notes when each step's logits are ready, which parts prefill from decoding."""

    def __init__(self) -> None:
        self.times = [time.perf_counter()]

    def __call__(self, input_ids, scores):
        self.times.append(time.perf_counter())
        return scores


def load(name: str) -> transformers.PreTrainedModel:
    return transformers.AutoModelForCausalLM.from_pretrained(
        name,
        dtype=torch.float32,
        use_kernels=False,  # Those on the hub are for GPUs.
    )


def generate(model, tokens: torch.Tensor, new: int, **options) -> dict[str, float]:
    watch = Stopwatch()
    model.generate(
        tokens,
        attention_mask=torch.ones_like(tokens),
        do_sample=False,
        min_new_tokens=new,
        max_new_tokens=new,
        logits_processor=[watch],
        **options,
    )
    start, first, last = watch.times[0], watch.times[1], watch.times[-1]
    return {"prefill": first - start, "decode": last - first}


def prepare(model, rows: int, length: int, new: int, cold: bool):
    tokens = torch.randint(100, 30_000, (1, length)).repeat(rows, 1)
    generate(model, tokens[:, :16], 2)
    if cold:
        return lambda: generate(model, tokens, new)
    # Only decoding is timed, so each row starts from its own copy of one prefill.
    cache = model(tokens[:1, :-1], logits_to_keep=1).past_key_values
    cache.batch_repeat_interleave(rows)
    return lambda: generate(model, tokens, new, past_key_values=copy.deepcopy(cache))


if __name__ == "__main__":
    with torch.inference_mode():
        serve(load, prepare)
