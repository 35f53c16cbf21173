"""`generate` on many requests: a shared prefix beside transformers, and the growth of its time."""

import functools
import statistics
from collections.abc import Callable

import numpy as np
from flax import nnx

import jaxkv
from benchmarks.harness import MODEL, once, ratio, run_peer, table
from benchmarks.workload import Workload, random_tokens, smollm2
from jaxkv.models import Decoder, DecoderConfig


def prefix() -> None:
    prompts = np.hstack([np.tile(random_tokens(1, 1024), (16, 1)), random_tokens(16, 32)])
    ours = Workload(smollm2(), prompts, 32, blocks=64 + 16 * 4, slots=16)
    cold = ours.best(2, cold=True)
    peer = run_peer("transformers_prefix", name=MODEL, prompts=prompts.tolist(), new=32) or {}
    rows = [(f"jaxkv (compiling and peak memory: {ours.costs()})", f"{cold:.2f}", "")]
    rows += [(f"transformers' {way}", f"{s:.2f}", ratio(s, cold)) for way, s in peer.items()]
    title = "SmolLM2, 16 cold prompts that share 1,024 tokens, with 32 of their own and 32 new"
    table(title, ("Side", "Seconds", "jaxkv's speed-up"), rows)


def scaling() -> None:
    """On a model so small that any cost of the scheduler shows."""
    layers = [jaxkv.FullAttention(1, 16)]
    config = DecoderConfig(vocab_size=64, hidden_size=32, mlp_size=64, num_heads=2, layers=layers)
    model = Decoder(config, rngs=nnx.Rngs(0))
    cache = jaxkv.init(model.cache_config(64, 16, 64))

    def eager(prompts: np.ndarray) -> Callable[[], float]:
        lengths = np.full(len(prompts), 48)
        return lambda: once(lambda: jaxkv.generate(model, cache, prompts, lengths, 16))

    def traced(prompts: np.ndarray) -> Callable[[], float]:
        return functools.partial(Workload(model, prompts, 16, 64, 16).time, cold=True)

    def row(way: Callable[[np.ndarray], Callable[[], float]], count: int) -> tuple[str, ...]:
        few, many = (way(random_tokens(times * count, 48) % 64) for times in (1, 10))
        few()
        # Ten short runs last as long as one long one, and so meet as much of a shared host's noise.
        runs = [(statistics.mean(few() for _ in range(10)), many()) for _ in range(3)]
        short, long = map(statistics.median, zip(*runs, strict=True))
        return f"{count:,}, {way.__name__}", f"{short:.2f}", f"{long:.2f}", ratio(long, short)

    header = "Requests", "Seconds", "Ten times as many, s", "Ratio"
    table("Many requests on a tiny model", header, map(row, (traced, eager), (1_000, 300)))


PARTS = prefix, scaling
