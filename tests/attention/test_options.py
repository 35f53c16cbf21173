"""Sinks, `score_mod`, the log-sum-exp and read-only calls, on every kind of attention layer."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkv
from jaxkv import CacheConfig, ChunkedAttention, FullAttention, LatentAttention, SlidingWindow
from tests.attention.oracle import DTYPES, Session, assert_close
from tests.marks import slow, slow_but

LAYERS = [
    FullAttention(2, 8),
    SlidingWindow(2, 8, 6),
    LatentAttention(20, 4),
    ChunkedAttention(2, 8, 10),
]
CONFIG = CacheConfig(LAYERS, 200, 3, 160, block_size=4)
PACKED, DECODE = (48,), (3, 1)
SLOPES, SINKS = np.float32([0.5, 0.25, 0.125, 0.0625]), np.float32([1, -np.inf, 3, -2])


def alibi(xp, score, head, q_position, k_position):
    return score - xp.asarray(SLOPES)[head] * xp.asarray(q_position - k_position, np.float32)


def even_keys_before(xp, score, head, q_position, k_position):
    """It hides every key from the query at position 0."""
    return xp.where((k_position % 2 == 0) & (k_position < q_position), score, -np.inf)


@pytest.fixture
def session():
    session = Session(CONFIG)
    session.feed([9, 0, 30], PACKED)
    session.open([5, 7, 1], PACKED)
    return session


@pytest.mark.slow
def test_all_options_at_once_through_prefill_and_decode():
    session = Session(CONFIG)
    options = {"sinks": SINKS, "score_mod": alibi, "soft_cap": 3.0, "return_lse": True}
    for counts in [40, 0, 3], [1, 46, 1], [45, 1, 0], [0, 0, 0]:
        session.feed(counts, PACKED, **options)
    for counts in [1, 1, 1], [1, 0, 1]:
        session.feed(counts, DECODE, **options)


@pytest.mark.parametrize("sinks", [None, SINKS], ids=["plain", "sinks"])
def test_a_query_whose_keys_are_all_hidden_gives_zero(session, sinks):
    options = {"score_mod": even_keys_before, "sinks": sinks, "return_lse": True}
    y = session.attend(0, *session.draw(0, PACKED), **options)
    assert not y[5].any() and y[6].all()


def test_alibi_far_into_a_sequence_keeps_bfloat16s_precision():
    session = Session(CacheConfig([FullAttention(2, 8)], 80, 1, 1280, dtype=jnp.bfloat16))
    for _ in range(5):
        session.open([256], (1, 256))
        qkv = [x.astype(jnp.bfloat16) for x in session.draw(0, (1, 256))]
        session.attend(0, *qkv, score_mod=alibi, atol=2**-7)
        session.cache = jaxkv.commit(session.cache, session.step)


def test_a_read_only_call_sees_the_steps_write_and_changes_nothing(session):
    for layer in range(len(LAYERS)):
        session.attend(layer, *session.draw(layer, PACKED))
        before = session.cache
        session.attend(layer, session.draw(layer, PACKED)[0])
        chex.assert_trees_all_equal(session.cache, before)


def test_two_halves_of_the_keys_merge_by_their_log_sum_exp(session):
    q, k, v = session.draw(0, PACKED)
    whole, halves = session.attend(0, q, k, v), []
    for parity in jnp.arange(2):

        def half(score, head, q_position, k_position, parity=parity):
            return jnp.where(k_position % 2 == parity, score, -jnp.inf)

        _, *result = jaxkv.attend(
            session.cache, session.step, 0, q, score_mod=half, return_lse=True
        )
        halves.append([x[:13] for x in result])
    ys, lses = map(np.stack, zip(*halves, strict=True))
    assert_close((ys * jax.nn.softmax(lses, axis=0)[..., None]).sum(0), whole[:13])


def test_a_score_mod_never_goes_stale_and_a_new_lambda_compiles_nothing(session, caplog):
    q, k, v = session.draw(0, PACKED)
    session.attend(0, q, k, v)

    def biased(bias):
        return lambda xp, score, head, _, key: score + xp.asarray(bias)[head, key]

    def hidden_in_a_jit(bias):
        inner = jax.jit(lambda head, key: jnp.asarray(bias)[head, key])
        return lambda xp, score, head, _, key: (
            score + (inner(head, key) if xp is jnp else bias[head, key])
        )

    first, second = session.rng.standard_normal((2, 4, 160), np.float32)
    session.attend(0, q, score_mod=biased(first))
    with jax.log_compiles():
        session.attend(0, q, score_mod=biased(second))
    assert "_attend" not in caplog.text
    for bias in first, second:
        session.attend(0, q, score_mod=hidden_in_a_jit(bias))
    for factor in 30.0, 30.0001:
        session.attend(0, q, score_mod=lambda _, score, *__, f=factor: score * (f - 29), atol=1e-5)


def test_sinks_and_what_a_score_mod_closes_over_may_be_traced(session):
    qkv = session.draw(2, PACKED)

    @jax.jit
    def attend(slopes, sinks):
        def score_mod(score, head, q_position, k_position):
            return score - slopes[head] * (q_position - k_position).astype(score.dtype)

        return jaxkv.attend(session.cache, session.step, 2, *qkv, score_mod=score_mod, sinks=sinks)

    want = session.expect(2, session.seqs, session.counts, *qkv, score_mod=alibi, sinks=SINKS)
    assert_close(attend(SLOPES, SINKS)[1], want)


@pytest.mark.parametrize("dtype", slow_but([jnp.int8], DTYPES))
def test_latent_pages_take_every_dtype_and_store_the_vector_once(dtype):
    atol = dict(zip(DTYPES, [2e-5, 4e-3, 3e-2, 4e-2, 0.3], strict=True))[dtype]
    config = dataclasses.replace(CONFIG, layers=[LatentAttention(20, 4)] * 2, dtype=dtype)
    size = jnp.dtype(dtype).itemsize
    assert config.block_bytes == 2 * 4 * (24 * size + (2 * 4 if size == 1 else 0))
    session = Session(config)
    for counts in [7, 2, 0], [7, 1, 6]:
        session.feed(counts, (3, 7), atol=atol, scale=0.2)
    k, v, valid = jaxkv.read(session.cache, [0], 1)
    assert valid.sum() == 14
    assert_close(k[0, :14], session.kv[0, 1][0], atol)
    np.testing.assert_array_equal(v, k[..., :20])


@pytest.mark.parametrize(
    "spec", [LatentAttention(6, 2), slow(LatentAttention(4, 4)), slow(LatentAttention(8, 0))]
)
def test_a_latent_that_is_not_finite_reaches_exactly_the_queries_that_see_it(spec):
    session = Session(dataclasses.replace(CONFIG, layers=[spec]))
    session.open([7, 6, 5], (3, 7))
    q, k, _ = session.draw(0, (3, 7))
    k[0, 3, 0, 1], k[1, 5, 0, 7] = np.inf, np.nan
    y = session.attend(0, q, k)
    assert np.isnan(y).any(axis=(2, 3)).sum(axis=1).tolist() == [4, 1, 0]
    assert np.isnan(jaxkv.read(session.cache, [0], 0)[1][0, 3]).any()


@pytest.mark.parametrize(
    ("layer", "change", "error", "message"),
    [
        (0, {"v": None}, TypeError, "v must be an array of floats, got None"),
        (2, {"v": np.ones((48, 1, 20))}, TypeError, "takes no v"),
        (2, {"k": np.ones((48, 1, 20))}, ValueError, r"k must have shape \(48, 1, 24\)"),
        (0, {"sinks": np.ones(2)}, ValueError, r"sinks must have shape \(4,\).*got \(2,\)"),
        (0, {"score_mod": 3}, TypeError, "score_mod must be callable"),
        (0, {"score_mod": lambda score, *_: jnp.ones(4)}, ValueError, "element by element"),
        (0, {"score_mod": lambda _, __, q, k: q > k}, TypeError, "got a bool. To mask"),
        (0, {"score_mod": lambda s, head, *_: s + SLOPES[head]}, TypeError, "use jnp"),
        (0, {"return_lse": 1}, TypeError, "return_lse must be a Python bool"),
    ],
)
def test_a_mistake_is_named(session, layer, change, error, message):
    arguments = dict(zip("qkv", session.draw(layer, PACKED), strict=True))
    with pytest.raises(error, match=message):
        jaxkv.attend(session.cache, session.step, layer, **arguments | change)
