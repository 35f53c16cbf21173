"""The fixture checkpoints, which make_fixtures.py wrote with transformers."""

import functools
from pathlib import Path

import chex
from safetensors.numpy import load_file

from jaxkv import models

FIXTURES = Path(__file__).parent / "fixtures"
TEXT_MODELS = ["llama3", "llama_linear", "mistral", "qwen2", "qwen3", "gemma2", "gemma3"]


@functools.cache
def fixture_model(name):
    return models.load(FIXTURES / name)


def expected(name):
    """`tokens[2, 24]`, and transformers' logits for them."""
    tensors = load_file(FIXTURES / name / "expected.safetensors")
    return tensors["tokens"], tensors["logits"]


def assert_close(actual, desired, atol=1e-4):
    chex.assert_tree_all_finite(actual)
    chex.assert_trees_all_close(actual, desired, atol=atol, rtol=0)
