"""A request trace through `jaxkv replay`, against vLLM's KVCacheManager.

The trace is Mooncake's, from github.com/kvcache-ai/Mooncake, in the folder that `JAXKV_TRACES`
names. Both sides hash 16 tokens for each of its ids, and must find the same hits. Each shows the
better of two runs, with the file parsed beforehand; jaxkv's time includes fetching the prompts from
its temporary file.
"""

import time

import jaxkv
from benchmarks.harness import ratio, run_peer, table, traces
from jaxkv.replay.engine import Outcome, replay
from jaxkv.replay.trace import Trace, spooled
from jaxkv.request_files import read_requests

POOL_SIZES = [1_000, 10_000, 50_000]
LAYERS = [jaxkv.FullAttention(1, 1)]


def timed_pools(trace: Trace) -> list[tuple[float, Outcome]]:
    outcomes, timed = replay(trace, LAYERS, POOL_SIZES), []
    for _ in POOL_SIZES:
        start = time.perf_counter()
        outcome = next(outcomes)
        timed.append((time.perf_counter() - start, outcome))
    return timed


def conversation() -> None:
    if not (path := dict(traces("conversation")).get("conversation")):
        return
    start = time.perf_counter()
    with spooled(read_requests(path, is_trace=True)) as trace:
        reading = time.perf_counter() - start
        cold, *warm = (timed_pools(trace) for _ in range(3))
    ours = [min(runs) for runs in zip(*warm, strict=True)]
    peer = run_peer("vllm_replay", trace=path, pool_sizes=POOL_SIZES) or [{}] * len(ours)
    rows = []
    for (seconds, outcome), theirs in zip(ours, peer, strict=True):
        hits, slower = outcome.hit_tokens // trace.block_size, theirs.get("seconds")
        assert theirs.get("hit_blocks", hits) == hits, f"vLLM: {theirs}, jaxkv: {outcome}"
        times = f"{seconds:.2f}", f"{slower:.2f}" if slower else "-", ratio(slower, seconds)
        rows.append((f"{outcome.num_blocks:,}", f"{hits:,}", *times))
    header = ("Blocks", "Hit blocks", "jaxkv, s", "vLLM, s", "Faster")
    table(f"Replaying {trace.requests:,} requests", header, rows)
    compiling = cold[0][0] - ours[0][0]
    print(f"\nOnce for all pools: {reading:.2f} s to read, {compiling:.1f} s to compile.")


PARTS = (conversation,)
