"""What it costs to know the model: the check of the weights, against a decode step."""

import jax
import jax.numpy as jnp

import jaxkv
from benchmarks.harness import once, ratio, seconds, table
from benchmarks.workload import Workload, random_tokens, smollm2
from jaxkv.identity.flat import FlatModel
from jaxkv.identity.hashing import identify

STEPS = 32


def check() -> None:
    def row(dtype: str) -> list[str]:
        model = smollm2(dtype)
        decoding = Workload(model, random_tokens(1, 256), STEPS + 1, blocks=24, slots=1)
        step = (decoding.best(5) - decoding.best(5, new=1)) / STEPS
        cache = jaxkv.init(decoding.cache.config)

        flat = FlatModel.of(model)
        traced = jax.jit(identify).lower(flat, cache).compile()
        same = seconds(lambda: identify(flat, cache))
        copies = (jax.block_until_ready(jax.tree.map(jnp.copy, flat)) for _ in range(3))
        new = min(once(lambda copy=copy: identify(copy, cache)) for copy in copies)
        times = seconds(lambda: traced(flat, cache), repeats=15), same, new
        return [dtype, f"{step * 1e3:.1f}", *(f"{t * 1e3:.1f}, {ratio(t, step)}" for t in times)]

    header = (
        "Weights",
        "A decode step",
        "Under `jit`",
        "Eager, the same arrays",
        "Eager, new arrays",
    )
    title = "The check of SmolLM2's weights, in ms and in decode steps of batch 1"
    table(title, header, map(row, ("float32", "bfloat16")))


PARTS = (check,)
