"""`recur`, `read_state` and `write_state` against a loop in float64."""

import dataclasses
import math

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct

import jaxkv
from jaxkv import CacheConfig, FullAttention, RecurrentState, Status
from tests.attention.oracle import assert_close, spans
from tests.marks import slow
from tests.platforms import pretend_to_be_on

SPEC = RecurrentState(
    {"h": ShapeDtypeStruct((3, 2), jnp.float32), "n": ShapeDtypeStruct((), jnp.int32)}
)
CONFIG = CacheConfig(
    [SPEC, FullAttention(1, 2), SPEC], 200, max_seqs=10, max_seq_len=80, block_size=4
)
DECAY = np.float32([[0.9], [0.5], [-0.7]])


def cell(state, x, xp=jnp):
    h = DECAY * state["h"] + x["k"][:, None] * x["v"][None]
    return {"h": h, "n": state["n"] + 1}, (xp.tanh(h).sum(0), state["n"])


class Session:
    """Row b is slot b. The pool starts full of another sequence's leavings."""

    def __init__(self, config=CONFIG, **options):
        self.rng, self.seqs, self.states = np.random.default_rng(0), np.arange(config.max_seqs), {}
        cache = jaxkv.init(config, **options)
        stale = jax.tree.map(lambda x: x + jnp.array(77, x.dtype), cache.states.arrays)
        cache = cache.replace(states=cache.states.replace(arrays=stale))
        self.cache, _ = jaxkv.admit(cache, self.seqs, self.seqs[:, None], np.ones_like(self.seqs))

    def open(self, counts, shape):
        self.counts = [*counts, *[0] * (len(self.seqs) - len(counts))]
        tokens = self.rng.integers(2**30, size=shape)
        self.cache, self.step = jaxkv.allocate(self.cache, self.seqs, tokens, self.counts)
        return {
            name: self.rng.standard_normal((*shape, n), np.float32)
            for name, n in (("k", 3), ("v", 2))
        }

    def expect(self, layer, x):
        shape = self.step.tokens.shape
        y, n = np.zeros((math.prod(shape), 2)), np.zeros(math.prod(shape), int)
        for seq, span in enumerate(spans(self.counts, shape)):
            state = self.states.get((seq, layer), {"h": np.zeros((3, 2)), "n": 0})
            for token in range(span.start, span.stop):
                x_t = {name: np.float64(v.reshape(len(y), -1)[token]) for name, v in x.items()}
                state, (y[token], n[token]) = cell(state, x_t, np)
            self.states[seq, layer] = state
        return y, n

    def feed(self, counts, shape):
        x = self.open(counts, shape)
        for layer in 0, 2:
            self.cache, got = jaxkv.recur(self.cache, self.step, layer, cell, x)
            jax.tree.map(assert_close, got, self.expect(layer, x))
            x = jax.tree.map(np.negative, x)
        self.cache = jaxkv.commit(self.cache, self.step)


@pytest.fixture
def session():
    session = Session()
    session.feed([3, 0, 8], (24,))
    return session


@pytest.mark.parametrize("platform", ["cpu", slow("gpu")])
def test_padded_packed_and_decode_steps_in_any_mix(platform, monkeypatch):
    pretend_to_be_on(platform, monkeypatch)
    session = Session()
    for counts in [5, 0, 1, 7], [2] * 8 + [3, 5], [0, 24], [1] * 10, []:
        session.feed(counts, (24,))
    for counts in [1, 0, 1], [1] * 10:
        session.feed(counts, (10, 1))
    for counts in [6, 0, 2, 0, 1], [3] * 10:
        session.feed(counts, (10, 6))
    jaxkv.check(session.cache)


def test_a_scan_of_ones_own_over_the_rows_that_a_step_shows(session):
    x = session.open([2, 4, 0, 1], (24,))
    step, before = session.step, jaxkv.read_state(session.cache, session.step, 0)
    assert (step.seqs.tolist(), step.counts.tolist()) == (list(range(10)), session.counts)
    assert step.rows[step.mask].tolist() == [0, 0, 1, 1, 1, 1, 3]
    assert before["n"].tolist() == [3, 0, 8] + [0] * 7

    def one_token(states, token):
        row, is_real, x_t = token
        state, y = cell(jax.tree.map(lambda leaf: leaf[row], states), x_t)
        row = jnp.where(is_real, row, len(step.seqs))
        return jax.tree.map(lambda leaf, new: leaf.at[row].set(new, mode="drop"), states, state), y

    after, (y, _) = jax.lax.scan(one_token, before, (step.rows, step.mask, x))
    assert_close(y[:7], session.expect(0, x)[0][:7])
    session.expect(2, x)
    cache, _ = jaxkv.recur(jaxkv.write_state(session.cache, step, 0, after), step, 2, cell, x)
    session.cache = jaxkv.commit(cache, step)
    session.feed([1, 1, 1, 1], (24,))


def test_a_scan_over_layers_and_a_layer_that_is_not_recurrent(session):
    x, layers = session.open([2, 4, 0, 1], (24,)), np.array([2, 1, -1, 0, 3])

    def one_layer(cache, layer):
        return jaxkv.recur(cache, session.step, layer, cell, x)

    cache, (ys, _) = jax.lax.scan(one_layer, session.cache, layers)
    for layer, y in zip(layers, ys, strict=True):
        if layer in (0, 2):
            assert_close(y, session.expect(layer, x)[0])
        else:
            assert np.isnan(y[:7]).all() and not y[7:].any()
    session.cache = jaxkv.commit(cache, session.step)
    session.feed([1, 1, 1, 1], (24,))


def test_a_layer_that_is_run_twice_in_a_step_gives_nan_and_keeps_its_state(session):
    x = session.open([2, 4], (24,))
    once, _ = jaxkv.recur(session.cache, session.step, 0, cell, x)
    twice, (y, _) = jaxkv.recur(once, session.step, 0, cell, x)
    assert np.isnan(y[:6]).all()
    assert np.isnan(jaxkv.read_state(once, session.step, 0)["h"][:2]).all()
    chex.assert_trees_all_equal(twice, once)


def test_a_refused_row_gives_nan_and_a_nan_stays_in_its_row(session):
    x = session.open([], (24,))
    x["k"][0] = np.nan
    seqs, counts = [0, 99, -1, 2, *[-1] * 6], [2, 3, 0, 2, *[0] * 6]
    cache, step = jaxkv.allocate(session.cache, seqs, session.step.tokens, counts)
    assert (step.seqs.tolist(), step.counts.tolist()[:4]) == (seqs, [2, 0, 0, 2])
    before = jaxkv.read_state(cache, step, 0)["h"]
    assert np.isnan(before[1]).all() and not before[2].any()
    _, (y, _) = jaxkv.recur(cache, step, 0, cell, x)
    assert np.isnan(y[:5]).all() and np.isfinite(y[5:]).all() and not y[7:].any()


def test_a_step_that_skips_a_layer_never_shows_the_slots_last_owner(session):
    session.cache, _ = jaxkv.admit(jaxkv.release(session.cache, [2]), [2], [[1]], [1])
    session.open([0, 0, 4], (24,))
    session.cache = jaxkv.commit(session.cache, session.step)
    session.open([0, 0, 1], (24,))
    assert not jaxkv.read_state(session.cache, session.step, 0)["h"][2].any()


def test_forks_and_rollbacks_carry_the_state(session):
    kept = {
        layer: session.states[2, layer] for layer in (0, 2)
    }  # At the checkpoint after 8 tokens.
    session.feed([0, 0, 3], (24,))
    cache, _ = jaxkv.fork(jaxkv.release(session.cache, [1]), [2], [1])
    session.states |= {(1, layer): session.states[2, layer] for layer in kept}
    _, refused = jaxkv.rollback(cache, [2, 1, 0], [10, 4, 2])
    assert refused.tolist() == [Status.TRIMMED] * 3
    session.cache, status = jaxkv.rollback(cache, [2, 1, 0], [8, 11, 0])
    assert not status.any()
    for layer, state in kept.items():
        session.states[2, layer] = state
        del session.states[0, layer]
    session.feed([2, 2, 2], (24,))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, slow(jnp.complex64), slow(jnp.int8), slow(bool)])
def test_a_state_keeps_a_dtype_of_its_own_however_the_tokens_are_fed(dtype):
    spec = RecurrentState(ShapeDtypeStruct((2,), dtype))
    x = (3 * np.random.default_rng(0).standard_normal((1, 6, 2))).astype(dtype)

    def add(state, x):
        return state + x, state

    @jax.jit
    def in_two_steps(x):
        cache, ys = jaxkv.init(CacheConfig([spec], 1, 1, 8, dtype=jnp.int8)), []
        cache, _ = jaxkv.admit(cache, [0], [[0]], [1])
        for part in jnp.split(x, 2, axis=1):
            cache, step = jaxkv.allocate(cache, [0], [[1, 2, 3]], [3])
            cache, y = jaxkv.recur(cache, step, 0, add, part)
            cache, ys = jaxkv.commit(cache, step), [*ys, y]
        return jnp.concatenate(ys, axis=1)

    chex.assert_trees_all_equal(in_two_steps(x), jaxkv.nnx.recurrence(spec, add, x), strict=True)


def test_differentiating_names_the_cache_free_function(session):
    x = session.open([2], (24,))

    def loss(weight):
        def scaled(state, x_t):
            return cell(state, x_t | {"k": weight * x_t["k"]})

        return jaxkv.recur(session.cache, session.step, 0, scaled, x)[1][0].sum()

    with pytest.raises(TypeError, match=r"jaxkv\.nnx\.recurrence"):
        jax.eval_shape(jax.grad(loss), 1.0)


def test_mistakes_are_named(session):
    x, cache, step = session.open([2], (24,)), session.cache, session.step
    state = jaxkv.read_state(cache, step, 0)
    other = RecurrentState(ShapeDtypeStruct((), jnp.float32))
    unlike = jaxkv.init(dataclasses.replace(CONFIG, layers=[SPEC, other]))
    for call, error, message in [
        (lambda: jaxkv.recur(cache, step, 1, cell, x), ValueError, "layer 1 is not a Recurrent"),
        (lambda: jaxkv.read(cache, [0], 2), ValueError, "layer 2 is recurrent.*use recur"),
        (lambda: jaxkv.recur(cache, step, 0, None, x), TypeError, "cell must be callable"),
        (lambda: jaxkv.recur(cache, step, 0, lambda s, _: s, x), TypeError, r"-> \(state, y_t\)"),
        (lambda: jaxkv.recur(cache, step, 0, lambda s, x: (x, s), x), TypeError, "structure"),
        (
            lambda: jaxkv.recur(cache, step, 0, cell, {"k": DECAY}),
            ValueError,
            r"x\['k'\] must start",
        ),
        (
            lambda: jaxkv.write_state(cache, step, 0, state | {"h": state["h"][0]}),
            ValueError,
            r"state\['h'\] must have shape \(10, 3, 2\), got \(3, 2\)",
        ),
        (
            lambda: jaxkv.write_state(cache, step, 0, state | {"n": np.zeros(10)}),
            TypeError,
            r"state\['n'\] must fit the layer's int32, got float32",
        ),
        (lambda: jax.jit(jaxkv.read_state)(unlike, step, 0), ValueError, "traced only if all"),
    ]:
        with pytest.raises(error, match=message):
            call()
