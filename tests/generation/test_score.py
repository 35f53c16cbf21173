import math
import re

import chex
import jax
import numpy as np
import pytest

import jaxkv
from jaxkv import Finish
from tests.generation import toy
from tests.marks import slow_but

T, SIZE, BUDGET = 60, 4, 16
KINDS = {"mixed": [toy.FULL, toy.WINDOW], "hybrid": [toy.STATE, toy.LATENT, toy.CHUNKED]}


def cache_for(kind="mixed"):
    return jaxkv.init(jaxkv.CacheConfig(KINDS[kind], 48, 4, T, SIZE))


def score(tokens, lengths, starts, cache=None, kind="mixed", params=None, **options):
    model, cache = toy.model(params or toy.weights(0, len(KINDS[kind]))), cache or cache_for(kind)
    cache, out = jaxkv.score(model, cache, tokens, lengths, starts, token_budget=BUDGET, **options)
    jaxkv.check(cache)
    assert jaxkv.stats(cache).used_blocks == 0
    return cache, jax.device_get(out)


def texts(count, seed=0, shared=24):
    tokens = np.random.default_rng(seed).integers(toy.VOCAB, size=(count, T))
    tokens[:, :shared] = tokens[0, :shared]
    return tokens


def table_of(tokens, kind="mixed"):
    return toy.logprobs(toy.weights(0, len(KINDS[kind])), KINDS[kind], tokens)


@pytest.mark.parametrize("kind", slow_but(["mixed"], KINDS))
@pytest.mark.parametrize("seed", range(5))
def test_scores_are_the_models_whatever_the_cache_holds_of_the_text(kind, seed):
    rng, tokens, cache = np.random.default_rng(seed), texts(7, seed), None
    lengths = rng.integers(1, T + 1, len(tokens))
    for starts in rng.integers(lengths + 1), 0 * lengths, rng.integers(lengths + 1):
        cache, out = score(tokens, lengths, starts, cache, kind)
        assert (out.finish == Finish.LENGTH).all()
        for text, length, start, got in zip(tokens, lengths, starts, out.logprobs, strict=True):
            expected, scored = np.zeros(T), np.arange(max(start, 1), length)
            expected[scored] = table_of(text, kind)[scored - 1, text[scored]]
            np.testing.assert_allclose(got, expected, atol=1e-4)


def test_a_context_is_computed_once_and_only_within_its_salt():
    cache, _ = score(texts(4), [30] * 4, 25)
    assert jaxkv.stats(cache).hit_tokens == 3 * 24
    cache, _ = score(texts(4), [30] * 4, 25, cache, salt=jaxkv.make_salt("other"))
    assert jaxkv.stats(cache).hit_tokens == 6 * 24


def test_is_greedy_needs_every_scored_token():
    tokens = texts(4, shared=T)
    for position in range(10, 40):
        tokens[:, position] = table_of(tokens[0, :position])[-1].argmax()
    tokens[1, 39] = (tokens[1, 39] + 1) % toy.VOCAB
    assert score(tokens, [40] * 4, [10, 10, 0, 40])[1].is_greedy.tolist() == [1, 0, 0, 1]


@pytest.mark.slow
def test_bad_rows_and_nan_spoil_no_other_eagerly_or_under_jit():
    params = toy.weights(0, 2)
    params["position"][20] = np.nan
    arguments = texts(6, shared=0), [30, 15, 0, T + 1, 9, 9], [12, 3, 0, 0, -1, 10]
    _, out = score(*arguments, params=params)
    assert out.finish.tolist() == [Finish.ERROR, Finish.LENGTH, *[Finish.REJECTED] * 4]
    assert not out.is_greedy.any() and not out.logprobs[2:].any()
    assert np.isnan(out.logprobs[0, 21:30]).all() and not out.logprobs[0, 30:].any()
    assert (out.logprobs[1, 3:15] < 0).all()

    def traced(cache):
        return jaxkv.score(toy.model(params), cache, *arguments, token_budget=BUDGET)[1]

    chex.assert_trees_all_close(jax.device_get(jax.jit(traced)(cache_for())), out, atol=1e-5)


def test_a_text_that_got_no_slot_scores_nan_and_not_as_certain():
    cache, _ = jaxkv.admit(cache_for(), np.arange(4), [[1]] * 4, [1] * 4)
    _, out = score(texts(2), [9, 9], 4, cache)
    assert (out.finish == Finish.REJECTED).all() and not out.is_greedy.any()
    assert (np.isnan(out.logprobs) == np.isin(np.arange(T), range(4, 9))).all()


def test_a_long_text_never_has_all_its_logits_at_once():
    params = toy.weights(0, 1) | {"head": np.zeros((toy.DIM, 777), np.float32)}
    cache = jax.eval_shape(lambda: jaxkv.init(jaxkv.CacheConfig([toy.FULL], 1024, 4, 4096)))

    def call(cache):
        return jaxkv.score(toy.model(params), cache, np.ones((4, 4096), int), [4096] * 4, 0)

    budget = cache.placement.tuning.token_budget
    shapes = re.findall(r"\[([\d,]+),777\]", str(jax.make_jaxpr(call)(cache)))
    assert max(math.prod(map(int, shape.split(","))) for shape in shapes) == budget
