"""The gradient of `benchmarks.training` through `forward`, in whichever jaxkv is installed."""

import json
import statistics
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np

import jaxkv


def main(name: str, samples: int, prompt: int, new: int) -> float:
    @jax.jit
    @jax.grad
    def gradient(model, tokens):
        logprobs = jax.nn.log_softmax(model.forward(tokens)[:, prompt - 1 : -1])
        return jnp.take_along_axis(logprobs, tokens[:, prompt:, None], axis=2).sum()

    model, times = jaxkv.models.load(name), []
    tokens = np.random.default_rng(0).integers(100, 30_000, (samples, prompt + new), np.int32)
    for _ in range(4):
        start = time.perf_counter()
        jax.block_until_ready(gradient(model, tokens))
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


if __name__ == "__main__":
    print(json.dumps(main(**json.loads(sys.argv[1]))))
