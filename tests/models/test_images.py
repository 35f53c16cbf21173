"""Gemma 3 and 4 with the features of transformers' own vision tower, which needs torch."""

import jax
import numpy as np
import pytest

import jaxkv
from jaxkv import models
from tests.models.checkpoints import FIXTURES, assert_close

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", minversion="5.27")

pytestmark = pytest.mark.filterwarnings("ignore:loading the text model")

START, VECTORS, LENGTH, NEW = 5, 9, 22, 3
# The small Gemma 4 is causal, and gives each block an input of its own.
SMALL = {"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": 48, "pad_token_id": 7}
CASES = {
    "gemma3": ("gemma3_vision", {}),
    "gemma4": ("gemma4_vision", {}),
    "small_gemma4": ("gemma4_vision", SMALL | {"use_bidirectional_attention": None}),
}


def build(name, changes):
    """A random model whose tower makes 9 vectors of an image."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(FIXTURES / name)
    config.text_config.update(changes)
    config.vision_config.update(
        {"image_size": 6, "pooling_kernel_size": 2, "position_embedding_size": 6}
    )
    config.mm_tokens_per_image = VECTORS
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    model = transformers.AutoModelForImageTextToText.from_config(config, **options).eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.2 * torch.randn_like(weight)
    return model


def pixels(theirs, seed):
    torch.manual_seed(seed)
    if theirs.config.model_type == "gemma3":
        return {"pixel_values": torch.randn(1, 3, 6, 6)}
    grid = torch.cartesian_prod(torch.arange(6), torch.arange(6))[None]
    return {"pixel_values": torch.rand(1, 36, 12), "image_position_ids": grid}


@torch.no_grad()
def features(theirs, seed):
    found = theirs.get_image_features(**pixels(theirs, seed), return_dict=True).pooler_output
    return found[0].numpy().reshape(VECTORS, -1)


@torch.no_grad()
def logits_of(theirs, tokens, seed):
    ids = torch.tensor(tokens)[None].long()
    name = "token_type_ids" if theirs.config.model_type == "gemma3" else "mm_token_type_ids"
    kinds = {name: (ids == theirs.config.image_token_id).long()}
    return theirs(ids, **pixels(theirs, seed), **kinds).logits[0].numpy()


def with_logits(model, cache, step):
    cache, logits = model(cache, step)
    return cache, logits, logits


@pytest.mark.parametrize("case", CASES)
def test_logits_are_transformers_cold_warm_and_beside_other_requests(case, tmp_path):
    theirs = build(*CASES[case])
    theirs.save_pretrained(tmp_path)
    ours = models.load(tmp_path)
    model = jax.tree_util.Partial(with_logits, ours)
    cache = jaxkv.init(ours.cache_config(256, 4, 32, 4))

    # Two questions about one image, and the first about two others.
    seeds = [0, 0, 1, 2]
    prompts = np.random.default_rng(0).integers(48, size=(1, LENGTH)).repeat(4, 0)
    prompts[1, 17:] = prompts[1, 17:][::-1] ^ 1
    prompts[:, START : START + VECTORS] = theirs.config.image_token_id
    vectors = np.stack([features(theirs, seed) for seed in seeds])
    positions = np.tile(START + np.arange(VECTORS), (4, 1))
    images = jaxkv.Embeddings(vectors, positions, bidirectional=case != "small_gemma4")

    whole = ours.forward(prompts, embeddings=images)
    for request, seed in enumerate(seeds):
        assert_close(whole[request], logits_of(theirs, prompts[request], seed))
    assert np.abs(whole[0, -1] - whole[2, -1]).max() > 0.01

    for requests, cached in ([0], [0]), ([1], [16]), ([0, 2, 3], [20, 4, 4]):
        own = jax.tree.map(lambda column, rows=requests: column[rows], images)
        arguments = prompts[requests], [LENGTH] * len(requests), NEW
        cache, out = jaxkv.generate(model, cache, *arguments, embeddings=own, token_budget=12)
        assert out.cached.tolist() == cached
        for request, tokens, logits in zip(requests, out.tokens, out.extras, strict=True):
            text = np.append(prompts[request], tokens[0, :-1])
            assert_close(logits[0], logits_of(theirs, text, seeds[request])[-NEW:])
