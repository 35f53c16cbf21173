"""What a host tier gains where it hits, and what it costs where it does not."""

import os
import statistics

import jaxkv
from benchmarks.harness import MODEL, once, ratio, table
from benchmarks.sequences import ms, race
from benchmarks.workload import random_tokens, smollm2
from jaxkv.replay.engine import replay
from jaxkv.replay.trace import spooled
from jaxkv.request_files import read_requests

DEVICE, HOST, PREFIX = 1_000, 49_000, 2048
LAYERS = [jaxkv.FullAttention(1, 1)]


def hits() -> None:
    rows = []
    for name in "conversation", "synthetic":
        path = os.path.join(os.environ.get("JAXKV_TRACES", ""), f"{name}_trace.jsonl")
        if not os.path.exists(path):
            print(f"SKIPPED the {name} trace: set JAXKV_TRACES to the folder of Mooncake's traces.")
            continue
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
    """Every block that is evicted goes to the host, and none comes back."""
    llms = {size: small_llm(16 * 12, size) for size in (None, "256MiB")}
    rows = []
    for count, prompt, new in (32, 96, 64), (1, 96, 64), (8, 512, 1):

        def work(llm: jaxkv.LLM, shape: tuple[int, int] = (count, prompt), new: int = new) -> None:
            llm.generate(random_tokens(*shape).tolist(), new, stop_tokens=())

        times = race({size: lambda llm=llm: work(llm) for size, llm in llms.items()}, 7).values()
        without, tiered = times
        rows.append(
            [f"{count} x ({prompt} + {new})", *map(ms, times), f"{without / tiered - 1:+.1%}"]
        )
    assert llms["256MiB"].usage.host_blocks and not llms["256MiB"].usage.fetched_tokens
    table("SmolLM2 on new prompts", ("Requests", "No tier", "A tier", "Throughput"), rows)


PARTS = hits, first_token, never_hits
