"""`attend`, `write` and `read` through the public API."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkv
from jaxkv import CacheConfig, FullAttention, SlidingWindow
from tests.attention.oracle import Session, assert_close
from tests.attention.runs import assert_runs_see_each_other
from tests.marks import exhaustive
from tests.platforms import pretend_to_be_on

CONFIG = CacheConfig([FullAttention(2, 8), SlidingWindow(2, 8, 6)] * 2, 80, 3, 160, block_size=4)
PACKED, DECODE = (48,), (3, 1)


@pytest.fixture
def session():
    """Slots of 9, 0 and 30 tokens, with a packed step open."""
    session = Session(CONFIG)
    session.feed([9, 0, 30], PACKED)
    session.open([5, 7, 1], PACKED)
    return session


def test_chunked_prefill_and_decode_in_any_mix_match_dense_attention():
    session = Session(CONFIG)
    for counts in [40, 0, 3], [1, 46, 1], [45, 1, 0], [47, 0, 1], [0, 0, 0]:
        session.feed(counts, PACKED)
    for counts in [1, 1, 1], [0, 1, 0], [1, 0, 1], [0, 0, 0], [1, 1, 1]:
        session.feed(counts, DECODE)


def test_scale_and_soft_cap_and_a_narrow_query(session):
    q, k, v = session.draw(0, PACKED)
    session.attend(0, q.astype(jnp.bfloat16), k, v, atol=0.02, scale=2, soft_cap=np.float32(1.5))


def test_the_scale_may_be_traced(session):
    qkv = session.draw(0, PACKED)
    attend = jax.jit(lambda scale: jaxkv.attend(session.cache, session.step, 0, *qkv, scale=scale))
    assert_close(attend(0.7)[1], session.expect(0, session.seqs, session.counts, *qkv, scale=0.7))


def test_scan_over_mixed_layers_and_a_layer_out_of_range(session):
    layers = np.array([0, 4, 1, 2, -1, 3])
    qkv = session.draw(0, (len(layers), *PACKED))

    def one_layer(cache, inputs):
        return jaxkv.attend(cache, session.step, *inputs)

    cache, ys = jax.lax.scan(one_layer, session.cache, (layers, *qkv))
    for layer, y, *own in zip(layers, ys, *qkv, strict=True):
        if 0 <= layer < 4:
            assert_close(y, session.attend(int(layer), *own))
        else:
            assert np.isnan(y[:13]).all()
            assert not y[13:].any()
    chex.assert_trees_all_equal(cache.pages, session.cache.pages)


def test_vmap_over_caches(session):
    other = Session(CONFIG)
    other.open([20, 1, 2], PACKED)
    both = jax.tree.map(lambda *x: jnp.stack(x), *((s.cache, s.step) for s in (session, other)))
    qkv = session.draw(1, (2, *PACKED))
    _, ys = jax.vmap(lambda cache, step, *qkv: jaxkv.attend(cache, step, 1, *qkv))(*both, *qkv)
    for one, y, *own in zip((session, other), ys, *qkv, strict=True):
        assert_close(y, one.attend(1, *own))


def test_a_refused_row_gives_nan_and_writes_nothing(session):
    session.cache, step = jaxkv.allocate(session.cache, [0, -1, 7], session.tokens, [4, 0, 2])
    cache, y = jaxkv.attend(session.cache, step, 0, *session.draw(0, PACKED))
    assert np.isnan(y[:6]).all()
    assert not y[6:].any()
    chex.assert_trees_all_equal(cache.pages, session.cache.pages)


def test_a_step_that_is_over_gives_nan_and_writes_nothing(session):
    committed = jaxkv.commit(session.cache, session.step)
    cache, y = jaxkv.attend(committed, session.step, 0, *session.draw(0, PACKED))
    assert np.isnan(y[:13]).all()
    chex.assert_trees_all_equal(cache.pages, committed.pages)


@pytest.mark.parametrize("layer", [0, 1])
def test_read_gives_back_what_was_written_in_an_open_step_too(session, layer):
    q, k, v = session.draw(layer, PACKED)
    v[2, 1, 3] = np.inf
    cache = jaxkv.write(session.cache, session.step, layer, k, v)
    k[2, 1, 3] = v[2, 1, 3] = np.nan
    session.expect(layer, session.seqs, session.counts, q, k, v)
    *kv, valid = jaxkv.read(cache, [2, -1, 0, 3], layer)
    want = np.zeros((2, 4, 160, 2, 8), np.float32)
    held = np.zeros((4, 160), bool)
    for row, seq, first, end in (0, 2, 24 * layer, 31), (2, 0, 4 * layer, 14):
        want[:, row, first:end], held[row, first:end] = session.kv[seq, layer][:, first:], True
    np.testing.assert_array_equal(valid, held)
    np.testing.assert_array_equal(kv, want)


def test_like_layers_share_one_trace(session, monkeypatch):
    traced = chex.assert_max_traces(jaxkv.attention.attend_layer, n=2)
    monkeypatch.setattr("jaxkv.cache.attention.attend_layer", traced)

    def model(cache, q, k, v):
        for layer in range(4):
            cache, q = jaxkv.attend(cache, session.step, layer, q, k, v, scale=0.123)
        return q

    chex.clear_trace_counter()
    assert jax.eval_shape(model, session.cache, *session.draw(0, PACKED)).shape == (48, 4, 8)


def test_differentiating_names_the_cache_free_function(session):
    q, k, v = session.draw(0, PACKED)
    loss = jax.jit(lambda q: jaxkv.attend(session.cache, session.step, 0, q, k, v)[1].sum())
    with pytest.raises(TypeError, match=r"jaxkv\.nnx\.causal_attention"):
        jax.grad(loss)(q)

    def read_back(k):
        return jaxkv.read(jaxkv.write(session.cache, session.step, 0, k, v), [0], 0)[0].sum()

    with pytest.raises(TypeError, match=r"jaxkv\.nnx\.causal_attention"):
        jax.eval_shape(jax.grad(read_back), k)


def test_x64_changes_nothing(session):
    qkv = session.draw(1, PACKED)
    with jax.enable_x64():
        session.attend(1, *(x.astype(np.float64) for x in qkv))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": np.ones((48, 3, 8))}, ValueError, r"\(48, a multiple of 2, 8\).*got \(48, 3, 8\)"),
        ({"q": np.ones((48, 32))}, ValueError, r"q must have shape .*got \(48, 32\)"),
        ({"k": np.ones((48, 4, 8))}, ValueError, r"k must have shape \(48, 2, 8\).*\(48, 4, 8\)"),
        ({"v": np.ones((1, 48, 2, 8))}, ValueError, r"v must have shape \(48, 2, 8\)"),
        ({"v": np.ones((48, 2, 8), np.int8)}, TypeError, "floating dtype, got int8"),
        ({"k": None}, TypeError, "k must be an array of floats, got None"),
        ({"layer": 4}, ValueError, r"0 \.\. 3, got 4"),
        ({"soft_cap": 0}, ValueError, "soft_cap must be finite and above 0, got 0"),
        ({"scale": np.nan}, ValueError, "scale must be finite, got nan"),
        ({"scale": "1"}, TypeError, "scale must be a number, got '1'"),
        ({"backend": "cudnn"}, ValueError, "auto, portable, pallas, got 'cudnn'"),
        ({"backend": "pallas", "score_mod": lambda s, *_: s}, ValueError, "pallas backend cannot"),
        ({"step": None}, TypeError, "Step that allocate returned, got NoneType"),
        ({"cache": (None, None)}, TypeError, "must be a Cache, got tuple"),
    ],
)
def test_a_mistake_is_named(session, change, error, message):
    arguments = dict(zip("qkv", session.draw(0, PACKED), strict=True))
    arguments |= {"cache": session.cache, "step": session.step, "layer": 0}
    with pytest.raises(error, match=message):
        jaxkv.attend(**arguments | change)


def test_a_traced_layer_needs_one_shape():
    config = CacheConfig([FullAttention(2, 8), FullAttention(1, 4)], 4, 1, 8)
    with pytest.raises(ValueError, match=r"got \[\(1, 4\), \(2, 8\)\]"):
        jax.eval_shape(lambda layer: jaxkv.read(jaxkv.init(config), [0], layer), 0)


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cpu", "gpu", exhaustive("tpu")])
def test_bidirectional_runs_that_span_tiles_and_chunks(platform, monkeypatch):
    pretend_to_be_on(platform, monkeypatch)
    assert_runs_see_each_other("auto")
