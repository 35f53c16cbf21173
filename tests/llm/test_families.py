"""`LLM` on each family's fixture, against the model's own pass with no cache."""

import jax
import numpy as np
import pytest

import jaxkv
from tests.llm import tiny
from tests.marks import exhaustive
from tests.models.checkpoints import FIXTURES, TEXT_MODELS, expected

LONGEST = 32
SIZES = {"memory": "256KiB", "max_seqs": 2, "max_seq_len": LONGEST, "block_size": 4}
UNLIKE = "gemma4", "qwen3_5", "gpt_oss", "deepseek_v3"  # In their caches.


def exact_logprobs(model, tokens):
    padded = np.pad(tokens, (0, LONGEST - len(tokens)))[None].astype(np.int32)
    return np.asarray(jax.nn.log_softmax(model.forward(padded)[0]))[: len(tokens)]


def assert_exact(model, prompt, result):
    table = exact_logprobs(model, prompt + result.tokens)[len(prompt) - 1 : -1]
    chosen = table[np.arange(len(table)), result.tokens]
    np.testing.assert_allclose(result.logprobs, chosen, atol=1e-4)


def reference(name):
    return jaxkv.models.load(FIXTURES / name, max_seq_len=LONGEST)


def loaded(name, checkpoint, **options):
    return jaxkv.LLM(FIXTURES / name, tokenizer=checkpoint, **SIZES | options)


@pytest.mark.slow
def test_a_hybrid_checkpoint_gives_transformers_logprobs_after_a_hit(checkpoint):
    llm, (tokens, logits) = loaded("qwen3_5", checkpoint, num_checkpoints=3), expected("qwen3_5")
    for length, cached in (11, 0), (24, 8):
        (reply,) = llm.generate([tokens[0, :length]], 1, stop_tokens=())
        exact = np.asarray(jax.nn.log_softmax(logits[0, length - 1]))
        assert (reply.tokens, reply.cached_tokens) == ([exact.argmax()], cached)
        assert reply.logprobs == pytest.approx([exact.max()], abs=1e-4)
    assert llm.cache.config.num_checkpoints == 3


@pytest.mark.slow
@pytest.mark.parametrize("name", [n if n in UNLIKE else exhaustive(n) for n in TEXT_MODELS])
def test_a_second_turn_resumes_from_a_saved_first(name, checkpoint, tmp_path):
    llm, model, first = loaded(name, checkpoint), reference(name), list(range(4, 15))
    (reply,) = llm.generate([first], 7, stop_tokens=())
    assert_exact(model, first, reply)
    llm.save_cache(tmp_path / "cache")
    llm, second = loaded(name, checkpoint), [*first, *reply.tokens, 5, 6, 7]
    llm.restore_cache(tmp_path / "cache")
    (reply,) = llm.generate([second], 4, stop_tokens=())
    assert_exact(model, second, reply)
    stats = jaxkv.stats(llm.cache)
    assert (reply.cached_tokens, stats.hit_tokens, stats.used_blocks) == (16, 16, 0)
    jaxkv.check(llm.cache)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["lfm2", "gpt2", *map(exhaustive, ["qwen3_5", "gemma4", "deepseek_v3"])]
)
def test_samples_and_scores_share_their_prompt(name, checkpoint):
    llm, model, prompt = loaded(name, checkpoint), reference(name), list(range(4, 18))
    (samples,) = llm.generate([prompt], 6, n=3, sampling=jaxkv.Sampling(), seed=0, stop_tokens=())
    assert len({tuple(sample.tokens) for sample in samples}) == 3
    assert llm.usage.computed_tokens <= 13 + 3 * 6 + 1
    scores = llm.score([(prompt, sample.tokens) for sample in samples])
    assert [score.cached_tokens for score in scores] == [12] * 3
    for result in (*samples, *scores):
        assert_exact(model, prompt, result)


def test_learned_positions_bound_the_length_and_a_base_model_has_no_chat(tmp_path):
    tokenizer = tiny.write_tokenizer(tmp_path, chat_template=None)
    llm = loaded("gpt2", tokenizer, max_seq_len=None)
    positions = llm.model.config.max_positions
    with pytest.raises(ValueError, match=f"max_seq_len={positions}"):
        llm.generate([[1] * (positions + 1)])
    with pytest.raises(jaxkv.models.CheckpointError, match="has no chat template"):
        llm.chat([tiny.user("hi")])
    with pytest.raises(ValueError, match=f"the {positions} positions that this model has learned"):
        loaded("gpt2", tokenizer, max_seq_len=positions + 1)
