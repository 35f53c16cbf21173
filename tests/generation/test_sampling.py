"""The sampler alone, on logits that are given."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxkv import Sampling
from jaxkv.sampling.history import History
from jaxkv.sampling.picking import pick
from jaxkv.sampling.settings import Stages, checked_settings
from tests.marks import slow_but

DRAWS = 20_000
PROBABILITIES = np.array([0.05, 0.4, 0.0, 0.1, 0.25, 0.2], np.float32)
with np.errstate(divide="ignore"):
    LOGITS = np.log(PROBABILITIES) + 3
PROMPT, OUTPUT = [0, 1], [4, 3, 4]


@functools.partial(jax.jit, static_argnames="platform")
def _pick(logits, settings, platform):
    zeros = jnp.zeros(len(settings.stop_tokens), jnp.int32)
    tokens = jnp.array(PROMPT + OUTPUT)
    history = History(zeros, zeros + len(PROMPT), zeros + len(OUTPUT), lambda _, at: tokens[at], 5)
    return pick(jnp.tile(logits, (len(zeros), 1)), settings, history, zeros == 0, platform)


def settings_of(sampling, rows=DRAWS, **options):
    """With every stage, so that all tests share a program."""
    settings = checked_settings(rows, sampling, jax.random.key(0), **options)
    names = frozenset({"draws", "penalties", "min_tokens", "sampling", "tempered"})
    return settings.extend(Stages(names, stop_tokens=2, top_logprobs=6))


def picked(logits, sampling, rows=DRAWS, platform="cpu", **options):
    settings = settings_of(sampling, rows, **options)
    return jax.device_get(_pick(np.float32(logits), settings, platform))


def reported_distribution(out):
    probabilities = np.zeros(len(PROBABILITIES))
    probabilities[out.logprobs.top_tokens[0]] = np.exp(out.logprobs.top[0])
    return probabilities


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum()


@pytest.mark.parametrize("platform", slow_but(["cpu", "gpu"], ["cpu", "gpu", "tpu"]))
@pytest.mark.parametrize(
    ("sampling", "kept"),
    [
        (Sampling(), [0, 1, 3, 4, 5]),
        (Sampling(temperature=0.5), [0, 1, 3, 4, 5]),
        (Sampling(temperature=3, top_k=99), [0, 1, 3, 4, 5]),
        (Sampling(top_k=1), [1]),
        (Sampling(top_k=3), [1, 4, 5]),
        (Sampling(top_p=0), [1]),
        (Sampling(top_p=0.64), [1, 4]),
        (Sampling(top_p=0.66), [1, 4, 5]),
        (Sampling(top_k=3, top_p=0.7), [1, 4]),
        (Sampling(min_p=0.2), [1, 3, 4, 5]),
        (Sampling(temperature=0.5, min_p=0.3), [1, 4]),
    ],
)
def test_frequencies_and_logprobs_match_the_distribution(sampling, kept, platform):
    out = picked(LOGITS, sampling, platform=platform, logprobs="sampling")
    expected = np.zeros(len(PROBABILITIES))
    expected[kept] = PROBABILITIES[kept] ** (1 / sampling.temperature)
    expected /= expected.sum()
    seen = np.bincount(out.token, minlength=len(expected)) / DRAWS
    assert (abs(seen - expected) <= 4 * np.sqrt(expected * (1 - expected) / DRAWS)).all()
    np.testing.assert_allclose(out.logprobs.chosen, np.log(expected[out.token]), atol=1e-5)
    np.testing.assert_allclose(reported_distribution(out), expected, atol=1e-5)


def test_by_default_the_logprobs_are_the_models_own_whatever_shapes_the_draw():
    out = picked(LOGITS, Sampling(0.5, top_k=3, presence_penalty=1))
    np.testing.assert_allclose(out.logprobs.chosen, np.log(PROBABILITIES[out.token]), atol=1e-5)
    assert out.logprobs.top_tokens[0].tolist() == [1, 4, 5, 3, 0, 2]
    np.testing.assert_allclose(reported_distribution(out), PROBABILITIES, atol=1e-5)


@pytest.mark.parametrize("temperature", [0.5, 0])
def test_tempered_logprobs_come_after_the_temperature_and_before_all_else(temperature):
    out = picked(LOGITS, Sampling(temperature, top_k=2, presence_penalty=1), logprobs="tempered")
    np.testing.assert_allclose(
        reported_distribution(out), softmax(LOGITS / (temperature or 1)), atol=1e-5
    )


@pytest.mark.parametrize("temperature", [0.0, 1e-30, 1e-44])
def test_greedy_rows_are_not_disturbed_by_random_ones(temperature):
    sampling = Sampling(np.resize([temperature, 1.0], DRAWS), top_k=np.resize([0, 2], DRAWS))
    tokens = picked(LOGITS, sampling).token
    assert set(tokens[::2].tolist()) == {1}
    assert set(tokens[1::2].tolist()) == {1, 4}


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (Sampling(repetition_penalty=2), [1, -2, 0.5, 0.5, 1.5, 1]),
        (Sampling(presence_penalty=1), [2, -1, 0.5, 0, 2, 1]),
        (Sampling(frequency_penalty=1), [2, -1, 0.5, 0, 1, 1]),
        (Sampling(frequency_penalty=-1, repetition_penalty=2), [1, -2, 0.5, 1.5, 3.5, 1]),
        (Sampling(min_tokens=4), [2, -1, 0.5, 1, -np.inf, -np.inf]),
        (Sampling(min_tokens=3), [2, -1, 0.5, 1, 3, 1]),
    ],
)
def test_only_the_repetition_penalty_counts_the_prompt(sampling, expected):
    out = picked([2, -1, 0.5, 1, 3, 1], sampling, 50, stop_tokens=[4, 5], logprobs="sampling")
    np.testing.assert_allclose(reported_distribution(out), softmax(expected), atol=1e-6)
    assert (out.stops == (out.token >= 4)).all()


@pytest.mark.parametrize("sampling", [Sampling(0), Sampling(), Sampling(2, top_k=3, top_p=0.9)])
def test_an_infinite_logit_wins(sampling):
    out = picked([9, 0, np.inf, 0, -np.inf, 0], sampling)
    assert (out.token == 2).all() and not out.failed.any() and not out.logprobs.chosen.any()


@pytest.mark.parametrize("sampling", [Sampling(0), Sampling(top_k=1)])
@pytest.mark.parametrize("logits", [[9, 0, np.nan, 0, 0, 0], [np.inf, np.nan] * 3, [-np.inf] * 6])
def test_logits_that_are_nan_or_allow_nothing_give_no_token(logits, sampling):
    assert picked(logits, sampling).failed.all()


def test_the_vocabulary_is_never_sorted():
    def tokens(logits, settings):
        return _pick(logits, settings, "cpu").token

    program = jax.jit(tokens).lower(LOGITS, settings_of(Sampling())).as_text()
    assert "stablehlo.sort" not in program and "chlo.top_k" not in program
