"""Inputs, vectors and extras through `generate`, `score` and the scheduler."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkv
from jaxkv import Finish, scheduler
from tests.generation import attached, toy
from tests.generation.attached import image, row, stack
from tests.marks import exhaustive, slow

LAYERS = {
    "attention": (toy.FULL, toy.WINDOW, toy.LATENT, toy.CHUNKED),
    "hybrid": (toy.STATE, toy.FULL),
}
PARAMS = {name: toy.weights(0, len(layers)) for name, layers in LAYERS.items()}
NEW, BUDGET = 12, 12
RANDOM = np.random.default_rng(0)
PROMPTS = RANDOM.integers(toy.VOCAB, size=(1, 30)).repeat(6, 0)
LENGTHS = np.array([30, 30, 27, 19, 30, 14])
SHIFTS = RANDOM.standard_normal((2, toy.DIM), np.float32)[[0, 0, 0, 1, 1, 0]]
# Equal images, one that differs, one at a prompt's end, none, and one as long as a step.
IMAGES = stack(
    *(
        image(*each, width=12)
        for each in [(0, 9, 10), (0, 9, 10), (1, 9, 10), (2, 12, 7), (3, 0, 0), (4, 1, 12)]
    )
)
KEY = jax.random.key(0)


def cache_for(kind, blocks=64):
    groups = len(set(LAYERS[kind]) - {toy.STATE})
    return jaxkv.init(jaxkv.CacheConfig(LAYERS[kind], blocks * groups, 4, 64, 4, jnp.float32))


def assert_follows_the_model(kind, prompt, shift, embeddings, tokens, logprobs, extras):
    count = int((np.asarray(tokens) >= 0).sum())
    text = np.concatenate([prompt, tokens[:count]])
    expected, hidden = attached.expected(PARAMS[kind], LAYERS[kind], text, shift, embeddings)
    before = np.arange(len(prompt) - 1, len(text) - 1)
    assert count > 0
    np.testing.assert_allclose(logprobs[:count], expected[before, text[before + 1]], atol=1e-4)
    np.testing.assert_allclose(extras["hidden"][:count], hidden[before], atol=1e-4)
    np.testing.assert_array_equal(extras["position"][:count], before)
    assert not np.any(extras["hidden"][count:])


def assert_all_follow(kind, out, images=IMAGES, requests=range(6)):
    out = jax.device_get(out)
    for nth, request in enumerate(requests):
        asked = PROMPTS[request, : LENGTHS[request]], SHIFTS[request], row(images, request)
        for sample in range(out.tokens.shape[1]):
            own = row(row((out.tokens, out.logprobs, out.extras), nth), sample)
            assert_follows_the_model(kind, *asked, *own)


def generate(kind, cache, images, **options):
    options |= {"inputs": {"shift": SHIFTS}, "embeddings": images, "token_budget": BUDGET}
    model = attached.model(PARAMS[kind])
    return jaxkv.generate(model, cache, PROMPTS, LENGTHS, NEW, 2, jaxkv.Sampling(), KEY, **options)


@pytest.mark.parametrize(
    ("kind", "blocks", "jits", "speculates"),
    [
        ("attention", 16, False, True),
        slow("hybrid", 20, True, False),
        exhaustive("attention", 16, True, True),
        exhaustive("hybrid", 20, False, True),
    ],
)
def test_samples_follow_the_model_through_preemption_forks_and_guesses(
    kind, blocks, jits, speculates
):
    drafter = toy.Liar(jaxkv.SuffixDrafter(3)) if speculates else None
    run = functools.partial(generate, kind, speculate=drafter)
    run = jax.jit(run) if jits else run
    cache, out = run(cache_for(kind, blocks), IMAGES)
    assert_all_follow(kind, out)
    assert (out.lengths == NEW).all() and jaxkv.stats(cache).evictions > 0
    assert out.accepted_tokens > 0 or not speculates
    cache, again = run(cache, IMAGES)
    jaxkv.check(cache)
    assert_all_follow(kind, again)
    np.testing.assert_array_equal(again.tokens, out.tokens)


@pytest.mark.parametrize(("bidirectional", "hit"), [slow(True, 8), (False, 16)])
def test_equal_vectors_hit_and_a_changed_one_misses_from_where_it_counts(bidirectional, hit):
    model, cache = attached.model(PARAMS["attention"]), cache_for("attention")

    def cached(embeddings):
        nonlocal cache
        given = embeddings and stack(embeddings)
        cache, out = jaxkv.generate(model, cache, PROMPTS[:1], [30], 2, embeddings=given)
        assert jaxkv.lookup(cache, PROMPTS[:1], [30], embeddings=given) == 28
        own = row(row(jax.device_get((out.tokens, out.logprobs, out.extras)), 0), 0)
        assert_follows_the_model("attention", PROMPTS[0], 0, embeddings, *own)
        return out.cached[0], out.computed_tokens

    first = image(0, 9, 10, bidirectional)
    changed = first.replace(vectors=first.vectors.copy())
    changed.vectors[8, 3] = np.nextafter(changed.vectors[8, 3], np.float32(9))
    assert cached(None) == (0, 31)
    assert cached(first) == (8, 23) and cached(first) == (28, 3)
    assert cached(changed)[0] == hit and cached(None)[0] == 28


@pytest.mark.slow
@pytest.mark.parametrize("jits", [False, True])
def test_scores_and_their_extras_cover_a_run(jits):
    model, starts = attached.model(PARAMS["attention"]), np.array([1, 12, 22, 5, 29, 2])

    def score(cache, images):
        options = {"inputs": {"shift": SHIFTS}, "embeddings": images, "token_budget": BUDGET}
        return jaxkv.score(model, cache, PROMPTS, LENGTHS, starts, **options)[1]

    scores = jax.device_get((jax.jit(score) if jits else score)(cache_for("attention"), IMAGES))
    assert scores.finish.tolist() == [*[Finish.LENGTH] * 3, Finish.REJECTED, *[Finish.LENGTH] * 2]
    for request in 0, 1, 2, 4, 5:
        text, start = PROMPTS[request, : LENGTHS[request]], starts[request]
        logprobs, extras = jax.tree.map(
            lambda x, at=(request, slice(start, None)): x[at], (scores.logprobs, scores.extras)
        )
        asked = text[:start], SHIFTS[request], row(IMAGES, request)
        assert_follows_the_model("attention", *asked, text[start:], logprobs, extras)
        assert not scores.extras["hidden"][request, :start].any()


@pytest.mark.slow
def test_a_queue_keeps_attachments_and_extras_while_others_come_and_go():
    cache, model = cache_for("attention", 16), attached.model(PARAMS["attention"])
    queue = scheduler.init(cache.config, 6, token_capacity=128, token_budget=BUDGET)
    running, sizes = {}, set()
    for turn in range(16):
        own = slice(turn % 6, turn % 6 + 1)
        options = {
            "inputs": {"shift": SHIFTS[own]},
            "embeddings": row(IMAGES, own),
            "priority": -turn % 3,
        }
        queue, ids = scheduler.submit(queue, PROMPTS[own], LENGTHS[own], NEW, n=2, **options)
        assert (ids >= 0).all()
        running[own.start] = ids
        cache, queue = scheduler.advance(model, cache, queue, 5)
        sizes.add(len(queue.vectors))
        while len(running) > 2:
            cache, queue = scheduler.advance(model, cache, queue, 2)
            for request, ids in list(running.items()):
                if (out := scheduler.read(queue, ids, width=NEW)).finish.all():
                    assert_all_follow("attention", out, requests=[request])
                    cache, queue = scheduler.remove(cache, queue, running.pop(request))
    assert sizes == {64}  # Those of removed requests have made room.


@pytest.mark.slow
def test_a_queue_is_the_carry_of_a_loop_if_it_is_told_of_its_attachments():
    cache, model = cache_for("attention"), attached.model(PARAMS["attention"])
    options = {"inputs": {"shift": SHIFTS}, "embeddings": IMAGES}
    extras = {"hidden": np.zeros(toy.DIM, np.float32), "position": 0}
    queue = scheduler.init(cache.config, 2, extras=extras, **row(options, slice(1)))

    def turn(state, request):
        prompt, length, own = row(request, None)
        queue, ids = scheduler.submit(state[1], prompt, length, NEW, **own)
        cache, queue = scheduler.advance(model, state[0], queue)
        return scheduler.remove(cache, queue, ids), scheduler.read(queue, ids, width=NEW)

    (_, queue), out = jax.lax.scan(turn, (cache, queue), (PROMPTS, LENGTHS, options))
    assert_all_follow("attention", out)
    assert len(queue.vectors) == 2 * 12 and out.cached[:, 0].tolist() == [0, 28, 8, 0, 12, 0]


def test_a_queue_refuses_requests_that_cannot_share_its_steps():
    queue = scheduler.init(cache_for("attention").config, 4, token_budget=BUDGET)
    submit = functools.partial(scheduler.submit, prompts=PROMPTS[:1], lengths=[30])
    plain, _ = submit(queue)
    with pytest.raises(ValueError, match=r"it has no inputs, and got inputs of int32\[\]"):
        submit(plain, inputs=[3])
    with pytest.raises(ValueError, match=r"give scheduler\.init these inputs"):
        jax.jit(functools.partial(submit, inputs=[3]))(plain)
    with pytest.raises(ValueError, match="and got no inputs"):
        submit(submit(queue, inputs=[3])[0])
    with pytest.raises(ValueError, match="Pass token_budget=13 or more"):
        submit(queue, embeddings=stack(image(0, 2, 13)))
    busy, ids = submit(queue, inputs=[3])
    idle = scheduler.remove(cache_for("attention"), busy, ids)[1]
    assert submit(idle)[1] == submit(idle, inputs=[0.5])[1] == 1


def test_attachments_that_a_model_ignores_or_lacks_are_named():
    run = functools.partial(jaxkv.generate, cache=cache_for("attention"), prompts=PROMPTS[:2])
    run = functools.partial(run, lengths=[30, 30])
    with pytest.raises(ValueError, match=r"never reads step\.embeddings"):
        run(toy.model(PARAMS["attention"]), embeddings=stack(*[image(0, 2, 3)] * 2))
    with pytest.raises(TypeError, match="asked the step for inputs or embeddings"):
        run(jax.tree_util.Partial(lambda cache, step: step.inputs[0]))
    for each in [{"a": 0}, {"a": 3}], (0, 3), list(jnp.arange(2)):
        with pytest.raises(ValueError, match="stack them"):
            run(attached.model(PARAMS["attention"]), inputs=each)


def test_malformed_vectors_get_their_request_rejected_and_no_other():
    positions = np.array([[3, 4, 5], [3, 3, 5], [28, 29, 30], [-2, 4, 5], [3, 4, -1]])
    images = jaxkv.Embeddings(np.ones((5, 3, toy.DIM), np.float32), positions, True)
    submit = functools.partial(scheduler.submit, prompts=PROMPTS[:5], lengths=[30] * 5)
    config, rejected = cache_for("attention").config, [False, True, True, True, False]
    queue, ids = submit(scheduler.init(config), embeddings=images)
    assert (scheduler.read(queue, ids).finish == Finish.REJECTED).tolist() == rejected
    queue, ids = jax.jit(submit)(scheduler.init(config, token_budget=2), embeddings=images)
    assert (scheduler.read(queue, ids).finish == Finish.REJECTED).tolist() == [True, *rejected[1:]]


@pytest.mark.slow
def test_the_default_budget_grows_to_hold_a_run():
    params = toy.weights(0, 1) | {"position": np.zeros((160, toy.DIM), np.float32)}
    cache = jaxkv.init(jaxkv.CacheConfig([toy.WINDOW], 48, 1, 160, 4, jnp.float32))
    prompt, embeddings = np.zeros(145, np.int32), image(0, 3, 140)
    run = functools.partial(jaxkv.generate, attached.model(params), cache, prompt[None], [145], 1)
    hidden = attached.expected(params, [toy.WINDOW], prompt, 0, embeddings)[1]
    out = run(embeddings=stack(embeddings))[1]
    np.testing.assert_allclose(out.extras["hidden"][0, 0, 0], hidden[-1], atol=1e-4)
    assert jax.eval_shape(run, embeddings=stack(embeddings))[1].tokens.shape == (1, 1, 1)
    with pytest.raises(ValueError, match="Pass token_budget=140 or more"):
        run(embeddings=stack(embeddings), token_budget=128)


@pytest.mark.slow
def test_a_change_in_what_a_model_does_with_vectors_keeps_only_the_text_before_them():
    def scaled(scale):
        def apply(params, cache, step):
            x = jnp.asarray(params["embed"])[step.tokens]
            if step.embeddings is not None:
                x += step.embeddings * scale
            cache, last = toy.run_layers(params, cache, step, x)
            return cache, last @ params["head"]

        return jax.tree_util.Partial(apply, toy.weights(0, 1))

    cache, cached = jaxkv.init(jaxkv.CacheConfig([toy.FULL], 48, 1, 32, 4)), []
    for model in [scaled(1.0)] * 2 + [scaled(2.0)]:
        images = stack(image(0, 9, 4, False))
        cache, out = jaxkv.generate(model, cache, PROMPTS[:1], [30], 1, embeddings=images)
        cached += out.cached.tolist()
    assert cached == [0, 28, 8]


@pytest.mark.slow
def test_extras_have_their_shape_even_if_nothing_ran():
    model, cache = attached.model(PARAMS["hybrid"]), cache_for("hybrid")
    assert jaxkv.generate(model, cache, PROMPTS[:1], [0], 3)[1].extras["hidden"].shape == (
        1,
        1,
        3,
        8,
    )


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"inputs": np.zeros(5)}, "inputs must have a leading axis of 6"),
        ({"inputs": {"name": "a"}}, r"inputs\['name'\] must hold real numbers"),
        ({"inputs": 2**40}, "inputs must fit in int32"),
        ({"inputs": jax.random.split(KEY, 6)}, "key_data"),
        ({"embeddings": IMAGES.vectors}, "must be jaxkv.Embeddings"),
        ({"embeddings": row(IMAGES, 0)}, r"vectors must have shape \[6, S, features\]"),
        (
            {"embeddings": IMAGES.replace(positions=[[1]] * 6)},
            r"positions must have shape \[6, 12\]",
        ),
        ({"embeddings": IMAGES.replace(vectors=IMAGES.vectors > 0)}, "floating dtype"),
        ({"sampling": jaxkv.Sampling(0, logit_bias={12: 1})}, r"must be in 0 \.\. 11, got 12"),
        ({"sampling": jaxkv.Sampling(0, logit_bias={"1": 1})}, "must be an integer"),
        ({"sampling": jaxkv.Sampling(0, logit_bias={1: np.nan})}, "finite or -inf"),
        ({"sampling": jaxkv.Sampling(0, logit_bias=[{1: 1}])}, "one for each of the 6"),
    ],
)
def test_a_mistake_is_named(options, error):
    with pytest.raises((TypeError, ValueError), match=error):
        jaxkv.generate(
            toy.model(PARAMS["hybrid"]), cache_for("hybrid"), PROMPTS, LENGTHS, **options
        )


def test_extras_of_every_token_are_refused():
    def apply(params, cache, step):
        return *toy.paged(params, cache, step), {"all": step.tokens.ravel()}

    model = jax.tree_util.Partial(apply, PARAMS["hybrid"])
    with pytest.raises(ValueError, match=r"extras\['all'\] must have shape .* step.last"):
        jaxkv.generate(model, cache_for("hybrid"), PROMPTS, LENGTHS)


@pytest.mark.parametrize("jits", [False, slow(True)])
def test_a_bias_is_added_to_its_own_requests_logits(jits):
    params, biases = toy.weights(1, 1), [{3: 100.0}, None, {5: 1.5, 7: -np.inf, 0: -2.0}]
    cache = jaxkv.init(jaxkv.CacheConfig([toy.FULL], 48, 4, 32, 4, jnp.float32))

    def run(sampling):
        options = {"sampling": sampling, "key": KEY, "logprobs": "sampling", "top_logprobs": 12}
        return jaxkv.generate(toy.model(params), cache, PROMPTS[:3], [5] * 3, 1, **options)[1]

    out = (jax.jit(run) if jits else run)(jaxkv.Sampling(logit_bias=biases))
    for request, bias in enumerate(biases):
        logits = toy.logprobs(params, [toy.FULL], PROMPTS[0, :5])[-1:]
        logits[0, list(bias or {})] += list((bias or {}).values())
        expected = np.exp(toy.log_softmax(logits))[0, out.top_tokens[request, 0, 0]]
        np.testing.assert_allclose(np.exp(out.top_logprobs[request, 0, 0]), expected, atol=1e-5)
