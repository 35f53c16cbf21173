"""`generate` on a card, beside the same weights and sampler on a dense cache.

The models have real shapes and random bfloat16 weights. The dense side is one `scan` of a known
length over rows that are all alike, so it has no scheduler and never waits for the host.
"""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from flax import nnx

import jaxkv
from benchmarks import dense_model
from benchmarks.harness import on_a_gpu, once, ratio, table
from benchmarks.workload import Workload, random_tokens
from jaxkv.models import Decoder, DecoderConfig

PROMPT, NEW = 1024, 129
_llama3 = functools.partial(DecoderConfig, vocab_size=128_256, num_heads=32)
LLAMAS = {
    "Llama 3.2 1B": _llama3(
        hidden_size=2048,
        mlp_size=8192,
        layers=[jaxkv.FullAttention(8, 64)] * 16,
        tie_embeddings=True,
    ),
    "Llama 3 8B": _llama3(
        hidden_size=4096, mlp_size=14_336, layers=[jaxkv.FullAttention(8, 128)] * 32
    ),
}


def llama(name: str, batches: tuple[int, ...]) -> None:
    model = Decoder(LLAMAS[name], rngs=nnx.Rngs(0), dtype=jnp.bfloat16)

    def rows() -> Iterator[list[object]]:
        for batch in batches:
            prompts, blocks = random_tokens(batch, PROMPT), batch * ((PROMPT + NEW) // 16 + 2)
            sampling = {"sampling": jaxkv.Sampling(), "key": jax.random.key(0)}
            ours = Workload(model, prompts, NEW, blocks, batch, **sampling)
            paged = (ours.best(3) - ours.best(3, new=1)) / (NEW - 1)
            dense = min(dense_seconds(model, prompts) for _ in range(4)) / (NEW - 1)
            times = (f"{seconds * 1e3:.2f}" for seconds in (paged, dense))
            yield [batch, f"{batch / paged:,.0f}", *times, ratio(dense, paged), ours.costs()]

    header = "Batch", "Tokens/s", "A step, ms", "Dense, ms", "Speed-up", "Compile, peak memory"
    table(f"{name}: decoding {NEW - 1} tokens after {PROMPT:,}", header, rows())


def dense_seconds(model: Decoder, prompts: jax.Array) -> float:
    """Of decoding alone. Each row has its own copy of the first prompt's K and V."""
    prefilled = dense_model.prefill(model, prompts[:1], len(prompts), NEW)
    jax.block_until_ready(prefilled)
    return once(lambda: dense_model.decode(model, prefilled, PROMPT, NEW))


@on_a_gpu
def small() -> None:
    llama("Llama 3.2 1B", (1, 64))


@on_a_gpu
def large() -> None:
    llama("Llama 3 8B", (1, 64))


PARTS = small, large
