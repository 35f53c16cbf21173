"""Real weights against transformers: exact tokens, and log-probabilities within 1e-3."""

import json
from pathlib import Path

import numpy as np
import pytest
from checkpoints import FIXTURES, assert_close

import jaxkv
from jaxkv import models
from jaxkv.models import hub

pytestmark = pytest.mark.hub

GOLDEN = json.loads((Path(__file__).parent / "smollm2.json").read_text(encoding="utf-8"))
CASES = GOLDEN["cases"]


@pytest.fixture(scope="module")
def compile_quickly():
    """Overrides conftest.py's: real weights get the code that users get."""


@pytest.fixture(scope="module")
def folder():
    try:
        return hub.fetch(GOLDEN["model"], ["config.json", "model.safetensors"], GOLDEN["revision"])
    except models.CheckpointError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="module")
def model(folder):
    return models.load(GOLDEN["model"], revision=GOLDEN["revision"])


def generate_and_compare(model, cache, cases, width=368):
    lengths = [len(case["prompt_ids"]) for case in cases]
    prompts = np.zeros((len(cases), width), np.int32)
    for row, case in enumerate(cases):
        prompts[row, : lengths[row]] = case["prompt_ids"]
    steps = len(cases[0]["greedy_ids"])
    cache, out = jaxkv.generate(model, cache, prompts, lengths, max_new_tokens=steps)
    assert out.tokens[:, 0].tolist() == [case["greedy_ids"] for case in cases]
    assert_close(out.logprobs[:, 0], np.float32([case["logprobs"] for case in cases]), atol=1e-3)
    return cache, out.cached.tolist()


def whole_blocks(case):
    return (len(case["prompt_ids"]) - 1) // 16 * 16


def test_batched_cold_and_warm(model):
    cache = jaxkv.init(model.cache_config(num_blocks=96, max_seqs=5, max_seq_len=512))
    cache, _ = generate_and_compare(model, cache, CASES)
    cache, cached = generate_and_compare(model, cache, CASES)
    assert cached == [whole_blocks(case) for case in CASES]
    jaxkv.check(cache)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_alone_cold_and_warm(model, case):
    cache = jaxkv.init(model.cache_config(num_blocks=32, max_seqs=1, max_seq_len=512))
    cache, cached = generate_and_compare(model, cache, [case])
    assert cached == [0]
    if whole_blocks(case):
        assert generate_and_compare(model, cache, [case])[1] == [whole_blocks(case)]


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
    generate_and_compare(model, cache, [case], width=100)
