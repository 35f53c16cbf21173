import jax
import numpy as np
import pytest

from jaxkv import Sampling
from jaxkv.generation.sampling import per_request, sample

DRAWS = 20_000
PROBABILITIES = np.array([0.05, 0.4, 0.0, 0.1, 0.25, 0.2], np.float32)


@jax.jit
def draw(logits, sampling):
    keys = jax.random.split(jax.random.key(0), DRAWS)
    return sample(jax.numpy.tile(logits, (DRAWS, 1)), sampling, lambda: keys)


def logits_of(probabilities):
    with np.errstate(divide="ignore"):
        return np.log(probabilities) + 3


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
def test_frequencies_match_the_distribution(sampling, kept):
    tokens, logprobs = draw(logits_of(PROBABILITIES), per_request(sampling, DRAWS))
    expected = np.zeros(len(PROBABILITIES))
    expected[kept] = PROBABILITIES[kept] ** (1 / sampling.temperature)
    expected /= expected.sum()
    seen = np.bincount(tokens, minlength=len(expected)) / DRAWS
    assert (abs(seen - expected) <= 4 * np.sqrt(expected * (1 - expected) / DRAWS)).all()
    np.testing.assert_allclose(logprobs, np.log(PROBABILITIES[tokens]), atol=1e-5)


@pytest.mark.parametrize("temperature", [0.0, 1e-30, 1e-44])
def test_greedy_rows_are_not_disturbed_by_random_ones(temperature):
    sampling = Sampling(np.resize([temperature, 1.0], DRAWS), top_k=np.resize([0, 2], DRAWS))
    tokens, _ = draw(logits_of(PROBABILITIES), per_request(sampling, DRAWS))
    assert set(tokens[::2].tolist()) == {1}
    assert set(tokens[1::2].tolist()) == {1, 4}


def test_the_vocabulary_is_never_sorted():
    program = draw.lower(PROBABILITIES, per_request(Sampling(), DRAWS)).as_text()
    assert "stablehlo.sort" not in program and "top_k" not in program.replace("sampling.top_k", "")
