"""What `LLM.save_cache` wrote in earlier releases opens, and keeps hitting.

`released/` has a file of format 2 for each family, and one for a model of the user's own. Commit
91e1aa8 saved each after one token of `PROMPT`. They must never be made again.
"""

import dataclasses
from pathlib import Path

import jax
import pytest

import jaxkv
from jaxkv.llm.fingerprints import fingerprint
from jaxkv.models.architecture import architecture_text
from jaxkv.nnx import Rope
from jaxkv.saving.restoring import read_fingerprint
from tests.generation import toy
from tests.llm.test_families import SIZES, assert_exact, loaded
from tests.marks import exhaustive, slow
from tests.models.checkpoints import ADDED_SINCE_THE_RELEASE, TEXT_MODELS, fixture_model

RELEASED, PROMPT = Path(__file__).with_name("released"), [4, 5, 6, 7, 8]
FAMILIES = [name for name in TEXT_MODELS if name not in ADDED_SINCE_THE_RELEASE]


def restored(llm, name):
    llm.restore_cache(RELEASED / f"{name}.safetensors")
    assert jaxkv.lookup(llm.cache, [PROMPT], [5]).tolist() == [4]
    return llm


@pytest.mark.parametrize("name", [n if n in ("llama3", "lfm2") else slow(n) for n in FAMILIES])
def test_the_file_of_each_family_opens_and_its_prefix_is_found(name, checkpoint):
    restored(loaded(name, checkpoint), name)


@pytest.mark.parametrize("name", [slow(n) if n == "qwen3_5" else exhaustive(n) for n in FAMILIES])
def test_its_k_and_v_give_the_right_logprobs_also_once_saved_again(name, checkpoint, tmp_path):
    restored(loaded(name, checkpoint), name).save_cache(tmp_path / "cache")
    llm = loaded(name, checkpoint)
    llm.restore_cache(tmp_path / "cache")
    (reply,) = llm.generate([PROMPT], 2, stop_tokens=())
    assert reply.cached_tokens == 4
    assert_exact(llm.model, PROMPT, reply)


def test_that_of_a_model_of_ones_own_opens_for_its_weights_alone(checkpoint):
    options = {"tokenizer": checkpoint, "layers": [toy.STATE, toy.FULL], **SIZES}
    llm = restored(jaxkv.LLM(toy.model(toy.weights(0, 2)), **options), "own")
    llm.model = toy.model(toy.weights(1, 2))
    assert jaxkv.lookup(llm.cache, [PROMPT], [5]).tolist() == [0]
    with pytest.raises(jaxkv.CacheError, match="fingerprint"):
        restored(llm, "own")


def test_the_file_of_format_3_opens(checkpoint):
    restored(loaded("lfm2", checkpoint), "lfm2_format_3")


def test_a_new_field_changes_no_version_of_the_fingerprint():
    model, old = fixture_model("llama3"), read_fingerprint(RELEASED / "llama3.safetensors")
    wider = dataclasses.make_dataclass("Rope", [("new", int, 0)], bases=(Rope,), frozen=True)
    later = type(model).__new__(type(model))
    vars(later)["config"] = dataclasses.replace(model.config, rope=wider(**vars(model.config.rope)))
    assert architecture_text(later.config) == architecture_text(model.config)
    assert fingerprint(later, jax.tree.leaves(model), old) == old
