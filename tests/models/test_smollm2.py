"""Real weights against transformers: exact tokens, and log-probabilities within 1e-3."""

import json
from pathlib import Path

import numpy as np
import pytest

import jaxkv
from jaxkv import models
from jaxkv.models.checkpoint import hub
from tests.models.checkpoints import FIXTURES, assert_close

pytestmark = [pytest.mark.hub, pytest.mark.usefixtures("optimized")]

GOLDEN = json.loads((Path(__file__).parent / "smollm2.json").read_text(encoding="utf-8"))
CASES = GOLDEN["cases"]


@pytest.fixture(scope="module")
def folder():
    try:
        return hub.fetch(GOLDEN["model"], ["config.json", "model.safetensors"], GOLDEN["revision"])
    except models.CheckpointError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="module")
def model(folder):
    return models.load(GOLDEN["model"], revision=GOLDEN["revision"])


@pytest.fixture(scope="module")
def empty(model):
    return jaxkv.init(model.cache_config(num_blocks=96, max_seqs=len(CASES), max_seq_len=512))


def generate_and_compare(model, cache, cases):
    """Returns the reused tokens too. Rows past the cases are empty, so one program serves all."""
    prompts = np.zeros((cache.config.max_seqs, cache.config.max_seq_len), np.int32)
    lengths = np.zeros(len(prompts), np.int32)
    for row, case in enumerate(cases):
        lengths[row] = len(case["prompt_ids"])
        prompts[row, : lengths[row]] = case["prompt_ids"]
    steps = len(cases[0]["greedy_ids"])
    cache, out = jaxkv.generate(model, cache, prompts, lengths, max_new_tokens=steps)
    tokens, logprobs = (np.asarray(x)[: len(cases), 0] for x in (out.tokens, out.logprobs))
    assert tokens.tolist() == [case["greedy_ids"] for case in cases]
    assert_close(logprobs, np.float32([case["logprobs"] for case in cases]), atol=1e-3)
    return cache, out.cached.tolist()[: len(cases)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "cases",
    [CASES, *([case] for case in CASES)],
    ids=["batched", *(c["name"] for c in CASES)],
)
def test_cold_and_warm(model, empty, cases):
    cache, _ = generate_and_compare(model, empty, cases)
    whole_blocks = [(len(case["prompt_ids"]) - 1) // 16 * 16 for case in cases]
    if any(whole_blocks):
        assert generate_and_compare(model, cache, cases)[1] == whole_blocks


@pytest.mark.slow
def test_as_a_mistral_with_a_window(folder, tmp_path):
    case = json.loads((FIXTURES / "smollm2_window.json").read_text())
    config = hub.read_json(folder / "config.json") | {
        "model_type": "mistral",
        "architectures": ["MistralForCausalLM"],
        "sliding_window": case["window"],
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "model.safetensors").symlink_to(folder / "model.safetensors")
    model = models.load(tmp_path)
    assert {spec.window for spec in model.config.layers} == {32}

    # Five blocks hold 80 of the 140 tokens: this finishes only if the window gives blocks back.
    cache = jaxkv.init(model.cache_config(num_blocks=5, max_seqs=1, max_seq_len=256))
    generate_and_compare(model, cache, [case])
