"""Guesses change how many steps a call takes, and nothing else."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

import jaxkv
from jaxkv import Sampling, SuffixDrafter
from jaxkv.drafting.drafter import Texts
from jaxkv.scheduler.shapes import Room
from jaxkv.scheduler.speculation import _share_room
from tests.generation import toy
from tests.platforms import pretend_to_be_on

LAYERS = [toy.STATE, toy.WINDOW, toy.FULL]
CONFIG = jaxkv.CacheConfig(LAYERS, 200, 4, 80, block_size=8)
MODEL, NEW = toy.model(toy.weights(0, len(LAYERS))), 48
PROMPTS, LENGTHS = np.random.default_rng(0).integers(toy.VOCAB, size=(2, 10)), np.array([10, 5])
OPTIONS = {
    "n": 2,
    "sampling": Sampling(1.0, top_p=0.9, frequency_penalty=0.1, min_tokens=40),
    "key": jax.random.key(0),
    "stop_tokens": [3],
    "top_logprobs": 2,
}


def generate(cache, speculate, **options):
    return jaxkv.generate(
        MODEL, cache, PROMPTS, LENGTHS, NEW, speculate=speculate, **OPTIONS, **options
    )


def assert_same_samples(out, expected):
    for field in "tokens", "finish", "top_tokens", "processor_state":
        chex.assert_trees_all_equal(getattr(out, field), getattr(expected, field))
    np.testing.assert_allclose(out.logprobs, expected.logprobs, atol=1e-4)


def findable(cache, out):
    """How much of each prompt with its first sample a later request would reuse."""
    texts = np.zeros((2, 64), np.int32)
    for text, prompt, length, tokens in zip(texts, PROMPTS, LENGTHS, out.tokens[:, 0], strict=True):
        text[: length + NEW] = [*prompt[:length], *tokens]
    return jaxkv.lookup(cache, texts, LENGTHS + out.lengths[:, 0]).tolist()


@pytest.mark.slow
@pytest.mark.parametrize("processor", [None, toy.HASHER], ids=["plain", "a processor"])
def test_a_second_epoch_drafts_from_the_first_and_gives_the_same_samples(processor):
    plain_cache, plain = generate(jaxkv.init(CONFIG), None, processor=processor)
    assert (plain.drafted_tokens, plain.drafter) == (0, None)
    drafter = SuffixDrafter(memory=2**12)
    for _ in range(2):
        cache, out = generate(jaxkv.init(CONFIG), drafter, processor=processor)
        drafter = out.drafter
        assert_same_samples(out, plain)
        jaxkv.check(cache)
        assert findable(cache, out) == findable(plain_cache, plain)
        assert jaxkv.stats(cache).cached_blocks == jaxkv.stats(plain_cache).cached_blocks
    assert 2 * out.steps < plain.steps
    refused = out.drafted_tokens - out.accepted_tokens
    assert out.computed_tokens == plain.computed_tokens + refused


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_epochs_in_a_scan_share_what_the_drafter_remembers_within_a_salt(platform, monkeypatch):
    pretend_to_be_on(platform, monkeypatch)

    def epoch(carry, salt):
        cache, out = generate(*carry, salt=salt)
        return (cache, out.drafter), out._replace(drafter=None)

    salts = np.stack([jaxkv.make_salt(name) for name in ("ours", "theirs", "ours")])
    start = jaxkv.init(CONFIG), SuffixDrafter(memory=2**14)
    _, outs = jax.jit(functools.partial(jax.lax.scan, epoch))(start, salts)
    for nth in 1, 2:
        assert_same_samples(*(jax.tree.map(lambda x, n=n: x[n], outs) for n in (nth, 0)))
    first, other_salt, same_salt = outs.steps.tolist()
    assert other_salt >= 0.9 * first and same_salt < first / 2


class Constant(struct.PyTreeNode):
    token: int
    max_tokens: int = struct.field(pytree_node=False, default=7)

    def propose(self, texts):
        return self, jnp.full((len(texts.lengths), self.max_tokens), self.token), 1.0


@pytest.mark.slow
def test_guesses_that_keep_failing_are_given_up():
    _, out = generate(jaxkv.init(CONFIG), Constant(3))  # `min_tokens` rules that token out.
    assert out.accepted_tokens == 0 and 0 < out.drafted_tokens <= 4 * 3 * 7
    assert generate(jaxkv.init(CONFIG), Constant(toy.VOCAB))[1].drafted_tokens == 0


@pytest.mark.slow
def test_a_tentative_step_that_was_released_leaves_the_cache_fit_to_generate():
    cache, _ = jaxkv.admit(jaxkv.init(CONFIG), [0], PROMPTS[:1], [10])
    cache, _ = MODEL(*jaxkv.allocate(cache, [0], PROMPTS[:1], [10], tentative=3))
    drafter, cache = SuffixDrafter(memory=2**12), jaxkv.release(cache, [0])
    assert_same_samples(generate(cache, drafter)[1], generate(jaxkv.init(CONFIG), None)[1])
    assert jax.eval_shape(generate, cache, drafter)[0].tapes == ()


def test_the_room_goes_to_the_likeliest_guesses_unless_they_would_not_pay():
    chances = jnp.cumprod(jnp.array([[0.9] * 3, [0.5] * 3, [0.0] * 3], jnp.float32), axis=1)
    live = jnp.int32(3)
    assert _share_room(chances, live, Room(3, 7, 1.5)).tolist() == [3, 1, 0]
    assert _share_room(chances, live, Room(3, 5, 1.5)).tolist() == [2, 0, 0]
    assert _share_room(chances, live, Room(3, 7, 2.0)).tolist() == [0, 0, 0]


@jax.jit
def propose(drafter, text, length, salt):
    def tokens_at(_, positions):
        return jnp.where((positions >= 0) & (positions < length), text[positions], -1)

    one = jnp.ones(1, jnp.int32)
    return drafter.propose(Texts(length * one, 0 * one, 3 * one, salt[None], tokens_at, "cpu"))[:2]


def shown(drafter, text, salt=""):
    padded = np.array([*text, *[0] * (64 - len(text))], np.int32)
    drafter, guesses = propose(drafter, padded, len(text), jaxkv.make_salt(salt))
    return drafter, guesses[0].tolist()


def test_the_longest_match_wins_and_then_the_latest():
    empty = SuffixDrafter(3)
    assert shown(empty, [1, 2, 3, 4, 5, 6, 9, 2, 7, 8, 1, 2])[1] == [3, 4, 5]
    assert shown(empty, [1, 2, 3, 4, 5, 1, 2, 6, 7, 8, 9, 1, 2])[1] == [6, 7, 8]
    assert shown(empty, [1, 2, 3])[1] == [-1] * 3


def test_a_text_is_never_drafted_for_another_salt():
    drafter, _ = shown(SuffixDrafter(3), range(20), "ours")
    assert shown(drafter, range(8), "ours")[1] == [8, 9, 10]
    assert shown(drafter, range(8), "theirs")[1] == [-1] * 3


class Untraceable:
    max_tokens = 3

    def propose(self, texts): ...


class Uncounted(Constant):
    max_tokens: int = 3


class Short(Constant):
    def propose(self, texts):
        return self, texts.lengths, 1.0


class ByRow(Constant):
    def propose(self, texts):
        return *super().propose(texts)[:2], texts.lengths


@pytest.mark.parametrize(
    ("drafter", "message"),
    [
        (True, r"speculate must be a drafter such as SuffixDrafter\(\), or None, got True"),
        (SuffixDrafter, "speculate must be a drafter"),
        (Untraceable(), "must be a pytree"),
        (Uncounted(0), "max_tokens must be static"),
        (Constant(0, 16), "max_tokens must be at most 15"),
        (Constant("mine"), "leaves must be arrays or numbers, got 'mine'"),
        (ByRow(0), r"chances as one number or \[4, 7\], got \[4\]"),
        (Short(0), r"tokens as int32\[4, 7\], got int32\[4\]"),
    ],
)
def test_a_mistake_in_a_drafter_is_named(drafter, message):
    with pytest.raises((TypeError, ValueError), match=message):
        generate(jaxkv.init(CONFIG), drafter)
