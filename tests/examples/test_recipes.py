"""The recipes against plain searches that use no cache."""

import jax
import numpy as np
import pytest

import jaxkv
from jaxkv.models import Decoder
from tests.examples.pages import run_page

pytestmark = pytest.mark.slow
LENGTHS = np.array([10, 7], np.int32)


@pytest.fixture(scope="module")
def page():
    return run_page("docs/recipes.md")


@jax.jit
def forward(model, tokens):
    return jax.nn.log_softmax(Decoder.forward(model, tokens))


def next_logprobs(model, tokens):
    return np.asarray(forward(model, np.pad(tokens, (0, 40 - len(tokens)))[None]))[
        0, len(tokens) - 1
    ]


def plain_beam_search(model, prompt, width, steps):
    """The beams' scores and tokens, best first. A width of 1 is greedy decoding."""
    beams = [(0.0, [])]
    for _ in range(steps):
        longer = [
            (score + logprob, [*tokens, token])
            for score, tokens in beams
            for token, logprob in enumerate(next_logprobs(model, prompt.tolist() + tokens))
        ]
        beams = sorted(longer, reverse=True)[:width]
    return [score for score, _ in beams], [tokens for _, tokens in beams]


def assert_idle(cache):
    jaxkv.check(cache)
    assert jaxkv.stats(cache).used_blocks == 0


def test_beam_search_finds_the_plain_beams(page):
    scores, beams = plain_beam_search(page.model, page.prompts[0], width=3, steps=12)
    assert page.beams.tolist() == beams
    np.testing.assert_allclose(page.scores, scores, atol=1e-4)


@pytest.mark.parametrize("noise", [0.0, 0.02, 1.0])
def test_speculation_equals_greedy_decoding_on_a_window_model(page, noise):
    rng = np.random.default_rng(0)
    draft = jax.tree.map(
        lambda w: np.asarray(w) + noise * rng.standard_normal(w.shape, np.float32), page.model
    )
    empty = jaxkv.init(page.cache.config)
    cache, draft_cache, tokens, rounds, status = page.speculate(
        page.model, page.cache, draft, empty, page.prompts, LENGTHS, steps=24, lookahead=3
    )
    jaxkv.raise_for_status(status)
    for row, length in enumerate(LENGTHS):
        _, (greedy,) = plain_beam_search(page.model, page.prompts[row, :length], 1, steps=24)
        assert tokens[row].tolist() == page.tokens[row].tolist() == greedy
    # A perfect draft gains 4 tokens a round, and a useless one little more than 1.
    fewest, most = {0.0: (6, 6), 0.02: (7, 19), 1.0: (20, 23)}[noise]
    assert fewest <= rounds <= most
    assert_idle(cache)
    assert_idle(draft_cache)
