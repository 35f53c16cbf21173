"""The configs that the makers of each family have published."""

import shutil
from pathlib import Path

import jax
import pytest
from flax import nnx

from jaxkv import FullAttention, LatentAttention, RecurrentState, SlidingWindow, models
from tests.marks import slow_but

PUBLISHED = Path(__file__).parent / "published"

# Each model's layers of the cache, and the weights that transformers builds for its text model.
MODELS = {
    "Qwen3.5-0.8B": ({RecurrentState: 18, FullAttention(2, 256): 6}, 752_393_024),
    "gemma-4-E2B": ({SlidingWindow(1, 256, 512): 12, FullAttention(1, 512): 3}, 4_628_569_379),
    "LFM2-1.2B": ({RecurrentState: 10, FullAttention(8, 64): 6}, 1_170_340_608),
    "gpt-oss-20b": ({SlidingWindow(8, 64, 128): 12, FullAttention(8, 64): 12}, 20_914_757_184),
    "Moonlight-16B-A3B": ({LatentAttention(512, 64): 27}, 15_960_110_208),
    "DeepSeek-V3": ({LatentAttention(512, 64): 61}, 671_026_419_200),
    "Qwen3-30B-A3B": ({FullAttention(4, 128): 48}, 30_532_122_624),
    "SmolLM3-3B": ({FullAttention(4, 128): 36}, 3_075_098_624),
    "Olmo-3-7B": ({SlidingWindow(32, 128, 4096): 24, FullAttention(32, 128): 8}, 7_298_011_136),
    "gpt2": ({FullAttention(12, 64): 12}, 124_439_808),
    "granite-3.3-2b": ({FullAttention(8, 64): 40}, 2_533_539_840),
    "Qwen3-VL-2B": ({FullAttention(8, 128): 28}, 1_720_574_976),
    "Qwen3.5-122B-A10B": ({RecurrentState: 36, FullAttention(2, 256): 12}, 122_111_526_912),
    "gemma-4-26B-A4B": (
        {SlidingWindow(8, 256, 1024): 25, FullAttention(2, 512): 5},
        25_233_141_790,
    ),
    "gemma-4-12B": ({SlidingWindow(8, 256, 1024): 40, FullAttention(1, 512): 8}, 11_907_350_320),
    "Phi-4-mini": ({FullAttention(8, 128): 32}, 3_836_021_760),
    "Ministral-3-8B": ({FullAttention(8, 128): 34}, 8_489_553_920),
    "LFM3": (
        {RecurrentState: 13, FullAttention(4, 128): 6, SlidingWindow(4, 128, 256): 5},
        1_728_801_536,
    ),
}


def as_published(name, folder):
    shutil.copy(PUBLISHED / f"{name}.json", folder / "config.json")
    return folder


@pytest.mark.parametrize("name", MODELS)
def test_the_layers_of_the_cache(name, tmp_path):
    layers = models.load_config(as_published(name, tmp_path)).layers
    kinds = [RecurrentState if isinstance(spec, RecurrentState) else spec for spec in layers]
    assert {kind: kinds.count(kind) for kind in kinds} == MODELS[name][0]


@pytest.mark.parametrize("name", slow_but(["Qwen3.5-0.8B", "gemma-4-E2B"], MODELS))
def test_the_number_of_weights(name, tmp_path):
    config = models.load_config(as_published(name, tmp_path))
    model = jax.eval_shape(lambda: models.Decoder(config, rngs=nnx.Rngs(0)))
    assert sum(weight.size for weight in jax.tree.leaves(model)) == MODELS[name][1]
