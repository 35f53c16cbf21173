"""`LLM` with a drafter gives the texts that it gives without one."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxkv
from jaxkv import Sampling, SuffixDrafter
from jaxkv._xla import tuning
from jaxkv.scheduler import shapes
from tests.generation import toy
from tests.llm.engines import assert_holds_nothing
from tests.llm.test_engine import ENDLESS, LONG, make_llm
from tests.llm.test_families import assert_exact, loaded, reference
from tests.marks import exhaustive
from tests.models.checkpoints import TEXT_MODELS

SAMPLED = {"sampling": Sampling(0.7, top_k=20), "seed": 0, **ENDLESS}


def assert_same(results, expected):
    assert results == expected
    for result, plain in zip(results, expected, strict=True):
        assert (result.tokens, result.finish) == (plain.tokens, plain.finish)
        np.testing.assert_allclose(result.logprobs, plain.logprobs, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(), (1, 2), (2, 2)], ids=str)
def test_texts_streams_and_stop_strings_are_the_same_in_fewer_steps(checkpoint, shape):
    prompts = [LONG, "hi", LONG + "so"]
    with (
        make_llm(checkpoint) as plain,
        make_llm(checkpoint, shape, speculate=SuffixDrafter()) as llm,
    ):
        expected = plain.generate(prompts, 40, **SAMPLED)
        assert plain.usage.drafted_tokens == 0
        for _ in range(2):
            assert_same(llm.generate(prompts, 40, **SAMPLED), expected)
        assert llm.usage.steps < plain.usage.steps / 2
        assert llm.usage.drafted_tokens >= llm.usage.accepted_tokens > 60
        assert "".join(llm.stream(LONG, 40, **SAMPLED)) == expected[0]
        assert llm.usage.accepted_tokens > 20
        options = {"stop": [text[12:14] for text in expected], **SAMPLED}
        assert_same(llm.generate(prompts, 40, **options), plain.generate(prompts, 40, **options))
        assert llm.usage.accepted_tokens > 0
        assert_holds_nothing(llm)


@pytest.mark.slow
def test_the_drafter_outlives_the_weights_and_keeps_salts_apart(checkpoint):
    with make_llm(checkpoint, speculate=SuffixDrafter()) as llm:

        def steps(salt):
            llm.generate(["hi"], 40, salt=salt, **SAMPLED)
            assert llm.usage.cached_tokens == 0
            return llm.usage.steps

        first = steps("ours")
        assert steps("theirs") == first
        llm.model = jax.tree.map(lambda weight: weight * 1.00001, llm.model)
        assert steps("ours") < first / 3


@pytest.mark.slow
def test_a_large_model_on_a_cpu_speculates_unless_told_not_to(checkpoint, monkeypatch):
    with make_llm(checkpoint) as small:
        assert not small._served.engine.speculates
    monkeypatch.setattr(shapes, "LARGE_MODEL", 1)
    monkeypatch.setattr(tuning, "_CPU", dataclasses.replace(tuning._CPU, speculating_weights=1))
    for options, speculates in ({}, jax.default_backend() == "cpu"), ({"speculate": None}, False):
        with make_llm(checkpoint, **options) as llm:
            assert llm.generate(["hi"], 40, **SAMPLED) == llm.generate(["hi"], 40, **SAMPLED)
            assert (llm.usage.accepted_tokens > 20) == speculates


@pytest.mark.slow
def test_guesses_are_checked_when_a_batch_shrinks_to_rows_that_warm_up(checkpoint, monkeypatch):
    """64 rows have no short steps, and so no warm-up. One row has."""
    monkeypatch.setattr(shapes, "LARGE_MODEL", 1)
    layers, params = [toy.STATE, toy.FULL], toy.weights(0, 2)
    prompts = np.random.default_rng(0).integers(toy.VOCAB, size=(17, 5)).tolist()
    sizes = {"max_seqs": 64, "max_seq_len": 96, "memory": "1MiB"}
    options = {"tokenizer": checkpoint, "layers": layers, "speculate": SuffixDrafter(15), **sizes}
    with jaxkv.LLM(toy.model(params), **options) as llm:
        for some, limits in (prompts[:1], 1), (prompts, 12), (prompts, [40] + [1] * 16):
            reply = llm.generate(some, limits, sampling=Sampling(), seed=0, **ENDLESS)[0]
        assert len(reply.tokens) == 40 and llm.usage.accepted_tokens > 0
    exact = toy.logprobs(params, layers, [*prompts[0], *reply.tokens])[4:-1]
    np.testing.assert_allclose(reply.logprobs, exact[np.arange(40), reply.tokens], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [n if n in ("qwen3_5", "lfm2") else exhaustive(n) for n in TEXT_MODELS]
)
def test_a_family_is_exact_after_refused_guesses_and_a_later_hit(name, checkpoint):
    llm = loaded(name, checkpoint, speculate=toy.Liar(SuffixDrafter(3)))
    prompts = [list(range(4, 11)), list(range(20, 25))]
    for _ in range(2):
        replies = llm.generate(prompts, 18, **SAMPLED)
    assert 0 < llm.usage.accepted_tokens < llm.usage.drafted_tokens
    prompts.append([*prompts[0], *replies[0].tokens, 5])
    replies += llm.generate(prompts[2:], 4, **SAMPLED)
    assert replies[2].cached_tokens == 24
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_exact(reference(name), prompt, reply)
    jaxkv.check(llm.cache)
