"""`commit(accepted=)` leaves recurrent layers as if they had been fed the accepted tokens alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkv
from jaxkv import Status
from tests.attention.oracle import assert_close
from tests.marks import slow
from tests.platforms import pretend_to_be_on

DIM, ROWS = 4, 3
SPEC = jaxkv.RecurrentState(jax.ShapeDtypeStruct((DIM,), jnp.float32))
CONFIG = jaxkv.CacheConfig([SPEC] * 2, 1, ROWS, 32, block_size=4)
WEIGHTS = np.random.default_rng(0).standard_normal((2, DIM, DIM), np.float32) / 2
SEQS, COUNTS = np.arange(ROWS), np.array([6, 2, 3])
TOKENS = np.arange(1, 19).reshape(ROWS, 6)


def run_layer(cache, step, layer, weight, x):
    def cell(state, x_t):
        state = jnp.tanh(state @ weight + x_t)
        return state, state

    return jaxkv.recur(cache, step, layer, cell, x)


def embed(tokens):
    return jnp.sin(tokens[..., None].astype(jnp.float32) * jnp.ones((*tokens.shape, DIM)))


def unrolled(cache, step):
    x = embed(step.tokens)
    for layer, weight in enumerate(WEIGHTS):
        cache, x = run_layer(cache, step, layer, jnp.asarray(weight), x)
    return cache, x


def scanned(cache, step):
    def body(carry, each):
        return run_layer(carry[0], step, *each, carry[1]), None

    return jax.lax.scan(body, (cache, embed(step.tokens)), (jnp.arange(2), WEIGHTS))[0]


def started():
    return jaxkv.admit(jaxkv.init(CONFIG), SEQS, TOKENS, np.ones_like(SEQS))[0]


def fed(counts):
    cache, step = jaxkv.allocate(started(), SEQS, TOKENS, counts)
    cache, y = unrolled(cache, step)
    return jaxkv.commit(cache, step), y


def assert_same_states(cache, expected):
    assert jax.tree.structure(cache) == jax.tree.structure(expected)
    assert jaxkv.seq_lengths(cache).tolist() == jaxkv.seq_lengths(expected).tolist()
    assert_close(cache.states.arrays[0][0], expected.states.arrays[0][0])  # Checkpoints too.


@pytest.mark.parametrize(
    ("model", "is_packed", "platform"),
    [(unrolled, False, "cpu"), (scanned, True, "cpu"), slow(scanned, True, "gpu")],
)
def test_the_states_and_checkpoints_are_those_of_the_accepted_tokens(
    model, is_packed, platform, monkeypatch
):
    pretend_to_be_on(platform, monkeypatch)
    is_real = np.arange(6)[None] < COUNTS[:, None]

    @jax.jit
    def feed(cache, accepted):
        tokens = TOKENS[is_real] if is_packed else TOKENS
        cache, step = jaxkv.allocate(cache, SEQS, tokens, COUNTS, tentative=3, model=model)
        cache, y = model(cache, step)
        return jaxkv.commit(cache, step, accepted=accepted), y

    for accepted in [4, 0, 3], [3, 1, 0], [9, 9, 9]:
        cache, y = feed(started(), np.array(accepted))
        assert_same_states(cache, fed(np.minimum(accepted, COUNTS))[0])
    assert_close(y if is_packed else y[is_real], fed(COUNTS)[1][is_real])


def test_commit_keeps_every_token_by_default():
    cache, step = jaxkv.allocate(started(), SEQS, TOKENS, COUNTS, tentative=3)
    assert_same_states(jaxkv.commit(unrolled(cache, step)[0], step), fed(COUNTS)[0])


def next_statuses(cache):
    return jaxkv.allocate(cache, SEQS, TOKENS, COUNTS)[1].status.tolist()


def test_a_token_that_is_not_tentative_cannot_be_refused():
    cache, step = jaxkv.allocate(started(), SEQS, TOKENS, COUNTS, tentative=3)
    cache, _ = unrolled(cache, step)
    with pytest.raises(ValueError, match=r"accepted\[0\] must be at least 3, got 2.*tentative=3"):
        jaxkv.commit(cache, step, accepted=[2, 0, 0])
    cache = jax.jit(jaxkv.commit)(cache, step, accepted=np.array([2, -1, 0]))
    assert next_statuses(cache) == [Status.UNCOMMITTED, Status.UNCOMMITTED, Status.OK]


def test_a_row_whose_tape_was_lost_to_another_step_is_not_committed():
    cache, first = jaxkv.allocate(started(), [0, -1, -1], TOKENS, COUNTS, tentative=3)
    cache, _ = unrolled(cache, first)
    cache, second = jaxkv.allocate(cache, [-1, 1, 2], TOKENS, COUNTS, tentative=3)
    cache = jaxkv.commit(unrolled(cache, second)[0], second)
    with pytest.raises(ValueError, match="tentative tokens are lost"):
        jaxkv.commit(cache, first)
    assert next_statuses(jax.jit(jaxkv.commit)(cache, first)) == [
        Status.UNCOMMITTED,
        Status.OK,
        Status.OK,
    ]


def test_a_cell_may_take_keys_and_empty_arrays():
    cache, step = jaxkv.allocate(started(), SEQS, TOKENS, COUNTS, tentative=3)
    x = jax.random.split(jax.random.key(0), TOKENS.shape), jnp.zeros((*TOKENS.shape, 0))
    _, y = jaxkv.recur(cache, step, 0, lambda state, x: (state, jax.random.normal(x[0])), x)
    assert_close(y[0], jax.vmap(jax.random.normal)(x[0][0]))


def test_what_cannot_be_replayed_is_refused():
    cache, step = jaxkv.allocate(started(), SEQS, TOKENS, COUNTS, tentative=3)
    with pytest.raises(TypeError, match="pass model= to allocate"):
        scanned(cache, step)
    with pytest.raises(TypeError, match=r"write_state cannot serve .* Use recur"):
        jaxkv.write_state(cache, step, 0, np.zeros((ROWS, DIM), np.float32))
