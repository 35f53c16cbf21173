"""How many tokens an accelerator computes for each real one. It needs none, and times nothing.

The scheduler runs here with an accelerator's shapes of step, and a model that only counts them.
"""

import collections
import functools
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jaxkv
from benchmarks.harness import ratio, table
from jaxkv.scheduler.shapes import LARGE_MODEL

REQUESTS, SLOTS, PREFIX = 512, 64, 1024
OWN, NEW = (16, 112), (32, 160)  # The fewest and the most tokens, drawn evenly.
DEVICES = {
    "GPU": SimpleNamespace(platform="gpu", device_kind="NVIDIA L4"),
    "TPU": SimpleNamespace(platform="tpu", device_kind="TPU v5 lite"),
}


def count_tokens(device: Any, requests: int = REQUESTS) -> tuple[int, dict[int, int]]:
    """The real tokens of one call of `generate`, and how many steps it took of each size."""
    steps: collections.Counter[int] = collections.Counter()

    def model(_: Any, cache: jaxkv.Cache, step: jaxkv.Step) -> tuple[jaxkv.Cache, jax.Array]:
        jax.debug.callback(lambda mask: steps.update([mask.size]), step.mask)
        kv = jnp.zeros((*step.tokens.shape, 1, 8))
        return jaxkv.write(cache, step, 0, kv, kv), jnp.zeros((len(step.seqs), 1, 2))

    random = np.random.default_rng(0)
    prompts = random.integers(0, 1000, (requests, PREFIX + OWN[1]))
    prompts[:, :PREFIX] = prompts[0, :PREFIX]
    lengths, limits = PREFIX + random.integers(*OWN, requests), random.integers(*NEW, requests)
    config = jaxkv.CacheConfig([jaxkv.FullAttention(1, 8)], 4096, SLOTS, PREFIX + OWN[1] + NEW[1])
    large = jax.tree_util.Partial(model, np.zeros(LARGE_MODEL, np.int8))
    with mock.patch("jaxkv.placement.device_of", return_value=device):
        cache = jaxkv.init(config)
    generate = functools.partial(jaxkv.generate, max_new_tokens=NEW[1], same_weights=True)
    _, out = jax.jit(generate)(large, cache, prompts, lengths, token_limits=limits)
    real = int(out.computed_tokens)
    jax.effects_barrier()
    return real, dict(sorted(steps.items()))


def padding() -> None:
    def rows() -> Iterator[list[str]]:
        for name, device in DEVICES.items():
            real, steps = count_tokens(device)
            computed = sum(size * count for size, count in steps.items())
            shapes = ", ".join(f"{count} x {size:,}" for size, count in steps.items())
            yield [name, shapes, f"{computed:,}", f"{real:,}", ratio(computed, real)]

    title = f"{REQUESTS} requests that share {PREFIX:,} tokens, in {SLOTS} slots"
    table(title, ["Shapes of a", "Steps x tokens", "Computed", "Real", "Ratio"], rows(), "counted")


PARTS = (padding,)
