"""The work of `benchmarks.throughput` in the two compiled programs of Tunix's sampler.

Tunix prefills every row for itself, and each decode step attends to the whole of a dense cache,
whatever it holds. So a few rows stand for the whole prefill, and a few steps for all of them.
"""

import time

import jax
import jax.numpy as jnp
from serving import serve
from tunix.generate.sampler import CacheConfig, Sampler
from tunix_llama import load

PREFILL_ROWS, DECODE_STEPS = 4, 12


def prepare(loaded, rows: int, length: int, new: int, cold: bool, sampled: bool):
    model, tokenizer = loaded
    sizes = model.config
    cache = CacheConfig(length + new, sizes.num_layers, sizes.num_kv_heads, sizes.head_dim)
    sampler = Sampler(model, tokenizer, cache)
    sampler.eos_ids = jnp.array([sizes.vocab_size])  # No sample ends early.

    def timed(program, rows: int, steps: int, **options) -> float:
        key = jax.random.PRNGKey(0)
        state = sampler.init_sample_state(
            jax.random.randint(key, (rows, length), 100, 30_000),
            total_sampling_steps=length + steps,
            include_logits=False,
            forbidden_token_ids=None,
            temperature=float(sampled),
            top_p=1.0 if sampled else None,
            top_k=None,
            seed=key,
            beam_size=None,
            include_logprobs=True,
        )
        jax.block_until_ready(state)
        start = time.perf_counter()
        state = jax.block_until_ready(program(sampler.model_def_and_state()[1], state, **options))
        seconds = time.perf_counter() - start
        assert state.decoding_step == length + steps - 1
        return seconds

    def run() -> dict[str, float]:
        seconds, few, steps = {}, min(rows, PREFILL_ROWS), min(new - 1, DECODE_STEPS)
        if cold:
            seconds["prefill"] = (
                timed(sampler._compiled_prefill_fn, few, 1, echo=False) * rows / few
            )
        if steps:
            seconds["decode"] = timed(sampler._compiled_decode_fn, rows, steps) * (new - 1) / steps
        return seconds

    run()
    return run


if __name__ == "__main__":
    serve(load, prepare)
