"""Hits on the traces of Mooncake (github.com/kvcache-ai/Mooncake), against those of vLLM 0.35.0.

The traces are not part of this repository. `JAXKV_TRACES` names their folder.
"""

import os
from pathlib import Path

import pytest

import jaxkv
from jaxkv.replay.engine import replay
from jaxkv.replay.trace import spooled
from jaxkv.request_files import read_requests
from tests.marks import slow_but

pytestmark = pytest.mark.usefixtures("optimized")

TRACES = Path(os.environ.get("JAXKV_TRACES") or Path(__file__).parents[3] / "shared" / "traces")
POOLS = [1_000, 10_000, 50_000, 10**9]
FULL = [jaxkv.FullAttention(1, 1)]
HYBRID = [*FULL, jaxkv.SlidingWindow(1, 1, window=8 * 512)]

# Hit tokens, at 16 tokens for each id. With windows, the better of vLLM's two retention modes.
VLLM_FULL = {
    "conversation": [207_808, 992_016, 1_643_568, 1_689_472],
    "synthetic": [165_856, 847_200, 1_243_840, 1_243_840],
}
VLLM_HYBRID = {
    "conversation": [196_688, 779_360, 1_558_272, 1_689_472],
    "synthetic": [127_488, 633_872, 1_200_880, 1_243_840],
}


def hits(name, layers):
    path = TRACES / f"{name}_trace.jsonl"
    if not path.exists():
        pytest.skip(f"needs Mooncake's {path.name}: set JAXKV_TRACES to its folder")
    with spooled(read_requests(path, is_trace=True)) as trace:
        outcomes = list(replay(trace, layers, POOLS))
    assert [outcome.too_large for outcome in outcomes] == [0] * len(POOLS)
    assert outcomes[-1].evictions == 0
    return [outcome.hit_tokens // 512 * 16 for outcome in outcomes]


@pytest.mark.parametrize("name", slow_but(["synthetic"], VLLM_FULL))
def test_full_layers_hit_exactly_as_often(name):
    assert hits(name, FULL) == VLLM_FULL[name]


@pytest.mark.slow
@pytest.mark.parametrize("name", VLLM_HYBRID)
def test_mixed_layers_match_the_better_mode_and_beat_it_somewhere(name):
    ratios = [a / b for a, b in zip(hits(name, HYBRID), VLLM_HYBRID[name], strict=True)]
    assert min(ratios) >= 0.99
    assert max(ratios) > 1
    assert ratios[-1] == 1  # A pool with room to spare keeps everything.
