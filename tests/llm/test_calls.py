"""What holds in every call with no option set: the checkpoint's rules, salts and limits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkv
from jaxkv import Finish, Sampling
from jaxkv.llm.generation_config import GenerationConfig
from jaxkv.llm.options import salts_of
from jaxkv.models import CheckpointError
from jaxkv.sampling.penalties import FOREVER
from tests.llm import tiny

A, B, C = tiny.ids("a", "b", "c")
LAYERS = [jaxkv.FullAttention(1, 8)]


def _constant(logits, cache, step):
    kv = jnp.zeros((*step.tokens.shape, 1, 8))
    cache, _ = jaxkv.attend(cache, step, 0, kv, kv, kv)
    return cache, logits[jnp.zeros_like(step.last(step.tokens))]


# Whatever it is given, it likes "a" best, then "b", and then "c".
_LOGITS = np.zeros((1, len(tiny.VOCAB)), np.float32)
_LOGITS[0, [A, B, C]] = 30, 25, 20
CONSTANT = jax.tree_util.Partial(_constant, _LOGITS)


def llm_with(folder, **settings):
    tiny.write_json(tiny.write_tokenizer(folder) / "generation_config.json", settings)
    return jaxkv.LLM(CONSTANT, tokenizer=folder, layers=LAYERS, memory="64KiB", max_seq_len=32)


@pytest.mark.slow
def test_suppressed_tokens_are_never_picked(tmp_path):
    def likeliest_or_a(logits, _):
        return jnp.where(logits == logits.max(), 0.0, -jnp.inf).at[A].set(jnp.inf)

    llm = llm_with(tmp_path, suppress_tokens=[A, 10**12], begin_suppress_tokens=[A, B])
    text = llm.generate("q", 3)
    assert text == "cbb"
    np.testing.assert_allclose(text.logprobs, [-10, -5, -5], atol=0.01)
    assert llm.generate("q", 3, sampling=Sampling(0.1), seed=0) == "cbb"
    assert llm.generate("q", 3, processor=likeliest_or_a) == "cbb"


def test_a_continued_message_keeps_the_space_that_follows_it(tmp_path):
    llm, messages = llm_with(tmp_path), [tiny.user("q"), {"role": "assistant", "content": "so"}]
    space = tiny.ids("▁")[0]

    def space_first(logits, sample):
        return logits.at[space].add(jnp.where(sample.length == 0, 99.0, 0))

    options = {"template_args": {"continue_final_message": True}, "processor": space_first}
    assert llm.chat(messages, 2, **options) == " a"


def test_the_checkpoints_stop_strings_go_with_its_stop_tokens(tmp_path):
    llm = llm_with(tmp_path, stop_strings=["aaa"])
    assert llm.generate("q", 5, stop="x").tokens == [A] * 3
    assert llm.generate("q", 5, stop_tokens=()).tokens == [A] * 5


def test_bad_words_and_older_configs_ban_tokens_too(tmp_path):
    stated = {"eos_token_id": 2, "bad_words_ids": [[5], [2]], "begin_suppress_tokens": [6]}
    tiny.write_json(tmp_path / "config.json", stated)
    assert GenerationConfig.load(tmp_path).bans == {5: FOREVER, 6: 1}


@pytest.mark.parametrize(
    "stated",
    [{"bad_words_ids": [[5, 6]]}, {"forced_eos_token_id": 0}, {"suppress_tokens": ["a"]}],
    ids=str,
)
def test_a_rule_that_cannot_be_kept_is_refused(tmp_path, stated):
    with pytest.raises(CheckpointError, match=f"generation_config.json.* {next(iter(stated))}"):
        llm_with(tmp_path, **stated).generate("q")


def test_the_checkpoints_sampling_is_whole_or_refused():
    neutral = {"num_beams": 1, "typical_p": 0.9, "no_repeat_ngram_size": 0, "min_new_tokens": 3}
    assert GenerationConfig(settings=neutral).sampling == Sampling(0, min_tokens=3)
    for change, name in ({"do_sample": True}, "typical_p"), ({"num_beams": 4}, "num_beams"):
        with pytest.raises(CheckpointError, match=f"sets {name}="):
            _ = GenerationConfig(settings=neutral | change).sampling


def test_a_grammar_that_has_ended_stops_before_min_tokens(tmp_path):
    def grammar(logits, sample):
        """It may end at any point, and must after two tokens."""
        only_eos = jnp.full_like(logits, -jnp.inf).at[tiny.EOS].set(99)
        return only_eos.at[C].set(jnp.where(sample.length < 2, 0, -jnp.inf))

    text = llm_with(tmp_path).generate("q", sampling=Sampling(0, min_tokens=6), processor=grammar)
    assert (text.tokens, text.finish) == ([C, C, tiny.EOS], Finish.STOP)


@pytest.mark.parametrize("array", [np.asarray, jnp.asarray])
@pytest.mark.parametrize("count", [3, 4])
def test_an_array_holds_salts_and_a_list_names_them(array, count):
    names = list(range(count))
    salts = np.stack([jaxkv.make_salt(name) for name in names])
    assert (salts_of(array(salts[0]), count) == salts[0]).all()
    for each in names, array(salts), list(array(salts)):
        np.testing.assert_array_equal(salts_of(each, count), salts)
    with pytest.raises(TypeError, match="must be uint32, from make_salt"):
        salts_of(array(names), count)


def test_too_many_samples_are_refused(llm):
    def generate(cache):
        return jaxkv.generate(llm.model, cache, [[1]], [1], n=10**9)

    with pytest.raises(ValueError, match="n must be at most 65,536, got 1000000000"):
        llm.submit("hi", n=10**9)
    with pytest.raises(ValueError, match="at most 16,777,216 samples"):
        llm.generate(["hi"] * 300, n=2**16)
    for call in generate, jax.jit(generate):
        with pytest.raises(ValueError, match="n must be at most 65,536"):
            call(llm.cache)
