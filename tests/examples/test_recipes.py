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


def started(page, lengths):
    cache = jaxkv.init(page.cache.config)
    return jax.jit(page.prefill)(page.model, cache, page.seqs, page.story[:, :40], lengths)[0]


def keys(cache, layer):
    return np.asarray(jaxkv.read(cache, [0, 1], layer)[0])


def test_streaming_llm_keeps_the_sinks_and_the_latest(page):
    cache = started(page, np.array([40, 9], np.int32))
    before, after = keys(cache, 1), keys(page.streaming_llm(cache, page.seqs, budget=16)[0], 1)
    np.testing.assert_array_equal(after[0, :16], before[0, np.r_[:4, 28:40]])
    np.testing.assert_array_equal(after[1, :9], before[1, :9])


def test_snap_kv_keeps_what_each_head_attends_to(page):
    cache, window = started(page, np.array([40, 9], np.int32)), page.story[:, 40:44]
    whole = jax.jit(page.feed)(page.model, cache, page.seqs, window)[0]
    before = [keys(whole, layer) for layer in (0, 1)]
    cache = page.snap_kv(page.model, cache, page.seqs, window, budget=16)[0]
    assert jaxkv.seq_lengths(cache)[:2].tolist() == [16, 13]

    x = page.model.embedding.weight[page.story[0, :44]]
    for layer, block in enumerate(page.model.blocks):
        q = np.asarray(block.attention.project_q(block.attention_norm(x), np.arange(44)))
        x, after = block(None, None, 0, x)[1], keys(cache, layer)
        np.testing.assert_allclose(after[1, :13], before[layer][1, :13], atol=1e-5)
        for head in 0, 1:
            k, paid = before[layer][0, :, head], np.zeros(44)
            for position, own in np.ndindex(4, 2):
                weights = np.exp(k[: 41 + position] @ q[40 + position, 2 * head + own] / 8**0.5)
                paid[: 41 + position] += weights / weights.sum()
            pooled = [-paid[max(place - 3, 0) : place + 4].max() for place in range(40)]
            places = [*sorted(np.argsort(pooled, kind="stable")[:12]), 40, 41, 42, 43]
            np.testing.assert_allclose(after[0, :16, head], k[places], atol=1e-5)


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
