"""What a narrow pool costs and saves."""

import math
from collections.abc import Iterator
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxkv
from benchmarks.harness import MODEL, ratio, table
from benchmarks.sequences import filled, ms, next_step, race
from jaxkv.llm.tokenizer import Tokenizer

DTYPES = [jnp.float32, jnp.bfloat16, jnp.float16, jnp.int8, jnp.float8_e4m3fn]
PASSAGES = "execmodel", "exceptions", "objects"  # English prose that ships with Python.
LENGTH, CHUNK = 1024, 256


def speed_rows() -> Iterator[list[str]]:
    for heads, spec, rows, length in (9, (3, 64), 32, 1024), (32, (8, 128), 8, 2048):
        layers = [jaxkv.FullAttention(*spec)]
        configs = [
            jaxkv.CacheConfig(layers, rows * length // 16, rows, length, 16, d) for d in DTYPES
        ]
        times = race({c: next_step(filled(c, [length - 1] * rows), heads) for c in configs})
        for config, time in times.items():
            yield [
                f"{rows} x {length:,}, {heads}/{spec[0]}/{spec[1]}",
                str(config.dtype),
                f"{config.pool_bytes / configs[1].pool_bytes:.3f}",
                ms(time),
                ratio(times[configs[0]], time),
            ]


def speed() -> None:
    header = [
        "Rows x tokens, heads",
        "Pool",
        "Size over bfloat16's",
        "Decode",
        "Speed-up on float32",
    ]
    table("One layer's decode by dtype", header, speed_rows())


@jax.jit
def surprise(model: Any, cache: jaxkv.Cache, tokens: jax.Array) -> jax.Array:
    """The mean negative log-likelihood of `tokens[LENGTH + 1]`, fed through the cache in chunks."""

    def one_chunk(cache: jaxkv.Cache, pair: Any) -> tuple[jaxkv.Cache, jax.Array]:
        given, following = pair
        cache, step = jaxkv.allocate(cache, [0], given[None], [CHUNK], num_logits=CHUNK)
        cache, logits = model(cache, step)
        return jaxkv.commit(cache, step), jax.nn.log_softmax(logits[0])[np.arange(CHUNK), following]

    cache, _ = jaxkv.admit(cache, [0], tokens[None], [LENGTH])
    pairs = tokens[:-1].reshape(-1, CHUNK), tokens[1:].reshape(-1, CHUNK)
    return -jax.lax.scan(one_chunk, cache, pairs)[1].mean()


def passages_of(model: str) -> np.ndarray:
    tokens = Tokenizer.load(model).encode("\n".join(topics[name] for name in PASSAGES))
    return np.reshape(tokens[: 3 * (LENGTH + 1)], (3, -1))


def perplexity_rows(model: Any, passages: np.ndarray) -> Iterator[list[str]]:
    exact = None
    for dtype in DTYPES:
        cache = jaxkv.init(model.cache_config(LENGTH // 16, 1, LENGTH, dtype=dtype))
        value = math.exp(np.mean([surprise(model, cache, tokens) for tokens in passages]))
        exact = exact or value
        yield [str(dtype.dtype), f"{value:.3f}", f"{value / exact - 1:+.2%}"]


def perplexity() -> None:
    try:
        model = jaxkv.models.load(MODEL, progress=False)
    except jaxkv.models.CheckpointError as error:
        print(f"SKIPPED perplexity, which needs {MODEL}: {error}")
        return
    table(
        f"SmolLM2's perplexity on 3 x {LENGTH:,} tokens of Python's language reference",
        ["Pool", "Perplexity", "Against float32"],
        perplexity_rows(model, passages_of(MODEL)),
    )


PARTS = speed, perplexity
