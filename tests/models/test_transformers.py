"""Against transformers itself, which needs torch: what it reads of ours, and what trainers save."""

import dataclasses
import gc
import shutil

import jax
import numpy as np
import pytest

import jaxkv
from jaxkv import models
from jaxkv.layers import PagedLayer
from jaxkv.models.config import rope_of
from jaxkv.nnx.linear import Linear
from tests.marks import exhaustive
from tests.models.checkpoints import (
    FIXTURES,
    MULTIMODAL_MODELS,
    QUANTIZED_MODELS,
    TEXT_MODELS,
    TRAINERS,
    assert_close,
    edit_tensors,
    expected,
    fixture_model,
    lora,
    no_warning,
)
from tests.models.test_published import MODELS, as_published

torch = pytest.importorskip("torch")
# The fixtures' version. 5.17, for one, ignores gpt-oss's `swiglu_limit`.
transformers = pytest.importorskip("transformers", minversion="5.27")

pytestmark = pytest.mark.filterwarnings("ignore:loading the text model")

GPT2 = "openai-community/gpt2"


def read(folder):
    kind = transformers.AutoModelForCausalLM
    if hasattr(transformers.AutoConfig.from_pretrained(folder), "vision_config"):
        kind = transformers.AutoModelForImageTextToText
    return kind.from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )


def logits_of(model, tokens):
    with torch.no_grad():
        return model(torch.tensor(tokens).long()).logits.numpy()


def assert_saved_alike(model, folder, like, tokens, atol=1e-4):
    models.save(model, folder, like=like)
    theirs, report = read(folder)
    assert not any(report.values())
    assert_close(logits_of(theirs, tokens), model.forward(tokens), atol)


@pytest.mark.parametrize("name", sorted({*TEXT_MODELS, *MULTIMODAL_MODELS} - {"llama_linear"}))
def test_a_tuned_model_of_each_family(name, tmp_path):
    random = np.random.default_rng(0)
    model = jax.tree.map(
        lambda w: w + np.float32(random.normal(0, 0.1, w.shape)), fixture_model(name)
    )
    for block in model.blocks:
        for part in block.attention, block.mlp:
            for attribute in "k_proj", "gate_proj", "kv_up_proj", "in_proj", "down_proj":
                if isinstance(getattr(part, attribute, None), Linear):
                    setattr(part, attribute, lora(getattr(part, attribute)))
    assert_saved_alike(model, tmp_path, FIXTURES / name, expected(name)[0])


@pytest.mark.parametrize("name", [*QUANTIZED_MODELS, "gemma4_moe"])
def test_lora_on_quantised_weights(name, tmp_path):
    model = models.load(FIXTURES / name, quantize="int4")
    model.blocks[-1].attention.o_proj = lora(model.blocks[-1].attention.o_proj)
    assert_saved_alike(model, tmp_path, FIXTURES / name, expected(name)[0])


@pytest.mark.parametrize(("name", "prefix"), [("qwen3", ""), ("gemma3_vision", "language_model.")])
def test_a_head_that_is_tied_in_the_config_alone(name, prefix, tmp_path):
    like, (tokens, _) = shutil.copytree(FIXTURES / name, tmp_path / "like"), expected(name)
    embedding = f"{prefix}model.embed_tokens.weight"
    edit_tensors(like, lambda t: {f"{prefix}lm_head.weight": -t[embedding]})
    with pytest.warns(UserWarning, match="both are used"):
        model = models.load(like)
    assert_close(model.forward(tokens), logits_of(read(like)[0], tokens))
    assert_saved_alike(model, tmp_path / "out", like, tokens)


@pytest.mark.parametrize("name", TRAINERS)
def test_what_a_trainer_adds_leaves_the_logits_alone(name, tmp_path):
    folder, (tokens, logits) = (
        shutil.copytree(FIXTURES / "qwen3", tmp_path / "a"),
        expected("qwen3"),
    )
    TRAINERS[name][0](folder)
    assert_close(logits_of(read(folder)[0], tokens), logits)


@pytest.mark.parametrize("name", MODELS)
def test_a_published_config_has_the_same_weights_and_rotations(name, tmp_path):
    folder = as_published(name, tmp_path)
    stated = transformers.AutoConfig.from_pretrained(folder).get_text_config()
    with torch.device("meta"):
        has_head = stated.model_type != "qwen3_vl_text"  # It is tied, so it adds no weight.
        kind = transformers.AutoModelForCausalLM if has_head else transformers.AutoModel
        theirs = kind.from_config(stated)
    weights = {id(w): w.numel() for w in theirs.state_dict(keep_vars=True).values()}
    assert sum(weights.values()) == MODELS[name][1]

    if (config := models.load_config(folder)).rope is None:
        return
    rotary = type(theirs.base_model.rotary_emb)(stated)
    positions = np.int32([[1, 7, 300]])
    for spec in {spec for spec in config.layers if isinstance(spec, PagedLayer)}:
        kind = "sliding_attention" if isinstance(spec, jaxkv.SlidingWindow) else "full_attention"
        by_type = [kind] if kind in stated.rope_parameters else []
        # A rotation with three axes, for images, is given a text's position on each.
        axes = 3 if "qwen3_vl" in stated.model_type or "qwen3_5" in stated.model_type else None
        given = torch.tensor(positions).expand(axes, -1, -1) if axes else torch.tensor(positions)
        cos = rotary(torch.ones(1), given, *by_type)[0].numpy()
        rope = dataclasses.replace(rope_of(config, spec), interleaved=False)
        width = getattr(spec, "rope_dim", spec.query_dim)
        pairs = int(width * rope.head_fraction) // 2
        x = np.broadcast_to(np.float32(np.arange(width) < pairs), (1, 3, 1, width))
        assert_close(rope(x, positions)[..., 0, :pairs], cos[..., :pairs])


@pytest.mark.hub
@pytest.mark.parametrize(
    "name",
    [GPT2, *map(exhaustive, ["HuggingFaceTB/SmolLM3-3B", "ibm-granite/granite-3.3-2b-instruct"])],
)
def test_greedy_tokens_of_trained_weights_cold_and_warm(name):
    try:
        models.load_config(name)
    except models.CheckpointError as error:
        pytest.skip(str(error))
    steps = 24
    text = "The lighthouse keeper wrote down the tides each morning, and in the winter of 1911 he"
    prompt = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt")
    desired = read(name)[0].generate(**prompt, max_new_tokens=steps, do_sample=False)[0, -steps:]

    gc.collect()  # A large model fits in memory only once.
    with no_warning():
        model, tokens = models.load(name), prompt["input_ids"].int().numpy()
    cache = jaxkv.init(model.cache_config(num_blocks=8, max_seqs=1, max_seq_len=64))
    for cached in 0, 16:
        cache, out = jaxkv.generate(model, cache, tokens, [tokens.shape[1]], max_new_tokens=steps)
        assert out.cached.tolist() == [cached]
        assert out.tokens[0, 0].tolist() == desired.tolist()


@pytest.mark.hub
@pytest.mark.exhaustive
def test_smollm2_with_its_tokenizer(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        model = models.load(name)
    except models.CheckpointError as error:
        pytest.skip(str(error))
    model.blocks[29].attention.q_proj = lora(model.blocks[29].attention.q_proj)

    def prompt(source):
        tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        question = [{"role": "user", "content": "When is high tide?"}]
        return tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]

    assert_saved_alike(model, tmp_path, name, np.int32([prompt(name)]), atol=1e-3)
    assert prompt(tmp_path) == prompt(name)
