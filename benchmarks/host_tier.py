"""What a host tier gains where it hits, and what it costs where it does not."""

import functools
import statistics

import numpy as np

import jaxkv
from benchmarks.harness import MODEL, once, ratio, table, traces
from benchmarks.sequences import ms
from benchmarks.workload import random_tokens, smollm2
from jaxkv.replay.engine import replay
from jaxkv.replay.trace import spooled
from jaxkv.request_files import read_requests

DEVICE, HOST, PREFIX, ROUNDS = 1_000, 49_000, 2048, 11
LAYERS = [jaxkv.FullAttention(1, 1)]


def hits() -> None:
    rows = []
    for name, path in traces():
        with spooled(read_requests(path, is_trace=True)) as trace:
            outcomes = [
                *replay(trace, LAYERS, [DEVICE, DEVICE + HOST]),
                *replay(trace, LAYERS, [DEVICE], host_blocks=HOST),
            ]
        alone, whole, tiered = (outcome.hit_tokens // 512 * 16 for outcome in outcomes)
        rows.append([name, f"{alone:,}", f"{tiered:,}", f"{whole:,}", f"{tiered / whole:.1%}"])
    header = "Trace", f"{DEVICE:,} blocks", f"And {HOST:,} on the host", "One pool", "Share of that"
    table("Hit tokens, at 16 for each id", header, rows)


def small_llm(blocks: int, host_memory: str | None) -> jaxkv.LLM:
    model = smollm2()
    memory = blocks * model.cache_config(1, 1, 16).block_bytes
    return jaxkv.LLM(model, tokenizer=MODEL, memory=memory, host_memory=host_memory, progress=False)


def first_token() -> None:
    """The pool holds one of the documents, so each comes back from the host while another goes."""
    llm, documents = small_llm(PREFIX // 16 + 4, "1GiB"), random_tokens(4, PREFIX).tolist()

    def ask(document: list[int], fetched: int) -> float:
        time = once(lambda: llm.generate([document + random_tokens(8).tolist()], 1))
        assert llm.usage.cached_tokens == fetched <= llm.usage.fetched_tokens + 64, llm.usage
        return time

    computed = statistics.median([ask(document, 0) for document in documents][1:])
    llm.generate([[1]], 40, stop_tokens=())  # The short steps compile once decoding has begun.
    fetched = statistics.median([ask(document, PREFIX) for document in documents * 3][4:])
    header = "Computed", "Fetched", "Sooner"
    row = ms(computed), ms(fetched), ratio(computed, fetched)
    table(f"SmolLM2's first token after {PREFIX:,} tokens and 8 new ones", header, [row])


def never_hits() -> None:
    """Every block that is evicted goes to the host, and none comes back.

    The small tier is soon full. The large one is always writing to pages that it has not used yet.
    """
    llms = [small_llm(16 * 12, size) for size in (None, "128MiB", "8GiB")]

    def one_round(count: int, prompt: int, new: int) -> list[float]:
        prompts, times = random_tokens(count, prompt).tolist(), [0.0] * len(llms)
        for side in np.random.default_rng(prompts[0]).permutation(len(llms)):
            times[side] = once(functools.partial(llms[side].generate, prompts, new, stop_tokens=()))
        assert not any(llm.usage.cached_tokens for llm in llms)
        return times

    def row(shape: tuple[int, int, int]) -> list[str]:
        times = np.array([one_round(*shape) for _ in range(2 + ROUNDS)][2:])
        changes = np.median(times[:, :1] / times[:, 1:], axis=0) - 1
        return ["{} x ({} + {})".format(*shape), *(f"{change:+.1%}" for change in changes)]

    header = "Requests", "A full tier", "One that is filling"
    shapes = (16, 96, 64), (1, 96, 64), (4, 512, 1)
    table("SmolLM2's throughput on new prompts, against no tier", header, map(row, shapes))


PARTS = hits, first_token, never_hits
