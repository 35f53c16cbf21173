"""The recipes against plain searches that use no cache."""

import functools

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
    assert_idle(page.cache)


def test_a_draft_model_saves_steps_as_far_as_it_agrees_with_the_model():
    page, rng = run_page("docs/speculation.md"), np.random.default_rng(0)
    cache, steps = jaxkv.init(page.cache.config), []
    generate = functools.partial(jaxkv.generate, page.model, cache, page.prompts, LENGTHS, 25)
    greedy = [
        plain_beam_search(page.model, page.prompts[row, :n], 1, 25)[1][0]
        for row, n in enumerate(LENGTHS)
    ]
    for noise in 0.0, 0.02, 1.0:
        draft = jax.tree.map(
            lambda w, by=noise: w + by * rng.standard_normal(w.shape, np.float32), page.model
        )
        after, out = generate(speculate=page.DraftModel(draft, cache))
        assert out.tokens[:, 0].tolist() == greedy
        assert_idle(after)
        steps.append(int(out.steps))
    # After the prefill, a perfect draft gains 4 tokens a step, and a useless one about 1.
    assert steps[0] == 1 + 6 < steps[1] < 21 <= steps[2]
