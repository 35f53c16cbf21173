"""`jaxkv.nnx` by itself. The families' tests cover its options against transformers."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.test_util import check_grads

import jaxkv
from jaxkv._xla.tuning import FEW_ROWS
from jaxkv.nnx import Attention, LatentAttention, Rope, causal_attention, recurrence
from jaxkv.nnx.alibi import alibi as alibi_of
from jaxkv.products.dense import project
from tests.attention.oracle import History, dense
from tests.attention.test_options import alibi, even_keys_before
from tests.generation import toy
from tests.marks import slow_but
from tests.models.checkpoints import assert_close


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@pytest.mark.parametrize("window", [None, 1, 3])
def test_causal_attention_matches_jax(window):
    q, (k, v) = normal(2, 9, 6, 4), normal(2, 2, 9, 2, 4)
    reach = None if window is None else (window - 1, 0)

    @jax.jit
    def both():
        desired = jax.nn.dot_product_attention(q, k, v, is_causal=True, local_window_size=reach)
        return causal_attention(q, k, v, window=window), desired

    assert_close(*both(), atol=1e-5)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("rows", [1, FEW_ROWS // 2, FEW_ROWS + 1])
def test_every_form_of_the_product(rows, dtype):
    x, weight = normal(rows, 1, 5).astype(dtype), normal(7, 5).astype(dtype)
    desired = x.astype(np.float32) @ weight.astype(np.float32).T
    assert_close(jax.jit(project)(x, weight), desired, atol=1e-5)


def test_rope_makes_scores_depend_on_distance_alone():
    q, k = normal(2, 3, 1, 8)[:, :1].repeat(3, axis=1)
    rope = jax.jit(Rope(100.0))
    scores = (rope(q, np.array([5, 25, 6])) * rope(k, np.array([2, 22, 2]))).sum((1, 2))
    assert scores[0] == pytest.approx(float(scores[1]), abs=1e-5)
    assert scores[0] != pytest.approx(float(scores[2]), abs=1e-2)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_the_output_has_the_inputs_dtype(dtype):
    def run(x):
        layer = Attention(8, 2, rope=None, qk_norm=True, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
        return layer(None, None, 0, x)

    x = jax.ShapeDtypeStruct((5, 8), dtype)
    chex.assert_trees_all_equal_shapes_and_dtypes(jax.eval_shape(run, x), (None, x))


def test_a_traced_layer_with_another_window_gives_nan():
    attention = Attention(8, 2, rngs=nnx.Rngs(0))
    layers = [jaxkv.SlidingWindow(2, 4, window=2), attention.spec]

    @jax.jit
    def attend(layer):
        cache, _ = jaxkv.admit(jaxkv.init(jaxkv.CacheConfig(layers, 4, 1, 8)), [0], [[1]], [1])
        return attention(*jaxkv.allocate(cache, [0], [[1]], [1]), layer, normal(1, 1, 8))[1]

    assert np.isnan(attend(0)).all() and np.isfinite(attend(1)).all()


def test_mistakes_are_named():
    def attend(x, layers=None, keep_step=True):
        layer = Attention(8, 2, window=4, rngs=nnx.Rngs(0))
        cache = jaxkv.init(jaxkv.CacheConfig(layers or [layer.spec], 4, 1, 8))
        cache, step = jaxkv.allocate(cache, [0], [[1, 2]], [2])
        return layer(cache, step if keep_step else None, 0, x)

    x = normal(1, 2, 8)
    with pytest.raises(ValueError, match=r"must be SlidingWindow.*window=4.* got FullAttention"):
        jax.eval_shape(lambda: attend(x, [jaxkv.FullAttention(2, 4)]))
    with pytest.raises(ValueError, match=r"shape \(1, 2, 8\), got \(2, 8\)"):
        jax.eval_shape(lambda: attend(x[0]))
    with pytest.raises(TypeError, match="or neither, got no step"):
        jax.eval_shape(lambda: attend(x, keep_step=False))
    with pytest.raises(ValueError, match="multiple of num_kv_heads=3, got 4"):
        Attention(8, 4, 3, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="head_dim must be even for rotary embeddings, got 3"):
        Attention(6, 2, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"got q \(4, 3, 2\), k \(4, 2, 2\)"):
        causal_attention(normal(4, 3, 2), normal(4, 2, 2), normal(4, 2, 2))
    with pytest.raises(ValueError, match="a window or a chunk, not both"):
        Attention(8, 2, window=4, chunk=4, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="short < long"):
        Rope(ramp=(8, 2))


MODULES = {
    "sinks_and_alibi": lambda rngs: Attention(
        12, 6, 2, rope=None, sinks=True, alibi=True, rngs=rngs
    ),
    "window_and_sinks": lambda rngs: Attention(12, 6, 2, window=3, sinks=True, rngs=rngs),
    "chunked": lambda rngs: Attention(12, 6, 2, chunk=5, rngs=rngs),
    "latent": lambda rngs: LatentAttention(12, 3, 8, 4, value_dim=5, query_rank=6, rngs=rngs),
    "latent_without_rope": lambda rngs: LatentAttention(12, 3, 8, 0, rngs=rngs),
}


@pytest.mark.parametrize("name", slow_but(["sinks_and_alibi", "latent"], MODULES))
def test_a_module_samples_what_it_trains_and_every_weight_has_a_gradient(name):
    module = jax.tree.map(lambda w: w + 0.3 * normal(*w.shape), MODULES[name](nnx.Rngs(0)))
    x, config = normal(1, 12, 12), jaxkv.CacheConfig([module.spec], 4, 1, 12, block_size=4)

    @jax.jit
    def both(module):
        def feed(cache, part):
            cache, step = jaxkv.allocate(cache, [0], [[1, 2, 3]], [3])
            cache, y = module(cache, step, 0, part)
            return jaxkv.commit(cache, step), y

        cache, _ = jaxkv.admit(jaxkv.init(config), [0], [[0]], [1])
        paged = jax.lax.scan(feed, cache, x.reshape(4, 1, 3, 12))[1].reshape(x.shape)
        return paged, module.forward(x), jax.grad(lambda m: (m.forward(x) ** 2).sum())(module)

    paged, cache_free, gradients = both(module)
    assert_close(paged, cache_free, atol=1e-4)
    assert all(np.isfinite(g).all() and g.any() for g in jax.tree.leaves(gradients))


def test_a_layer_that_shares_k_and_v_samples_what_it_trains():
    options = {"qk_norm": True, "joint_qk_norm": True, "gated": True, "rngs": nnx.Rngs(0)}
    source = Attention(12, 6, 2, k_as_v=True, v_norm=True, **options)
    sharing, x = Attention(12, 6, 2, shares_kv=True, **options), normal(1, 5, 12)
    # The second layer has another shape, so a traced layer is known only by its module's spec.
    config = jaxkv.CacheConfig([source.spec, jaxkv.FullAttention(1, 4)], 4, 1, 8, block_size=4)

    @jax.jit
    def both(layer):
        cache, _ = jaxkv.admit(jaxkv.init(config), [0], [[0]], [1])
        cache, step = jaxkv.allocate(cache, [0], [[0] * 5], [5])
        with pytest.raises(ValueError, match=r"spec must be FullAttention\(num_kv_heads=1"):
            jaxkv.attend(cache, step, 1, jnp.zeros((1, 5, 1, 4)), spec=source.spec)
        cache, y = source(cache, step, layer, x)
        return sharing(cache, step, layer, y)[1], sharing.attend_over(source.project_kv(x), y)

    assert_close(*both(0), atol=1e-4)
    assert np.isnan(both(1)[0]).all()
    with pytest.raises(TypeError, match="shares another's K and V"):
        sharing.forward(x)


@pytest.mark.parametrize("score_mod", [alibi, even_keys_before])
@pytest.mark.parametrize("spec", [jaxkv.SlidingWindow(2, 8, 4), jaxkv.LatentAttention(6, 2)])
def test_causal_attention_takes_every_option_and_has_the_right_gradients(spec, score_mod):
    q, k, v = History(jaxkv.CacheConfig([spec], 1, 1, 1), group=2).draw(0, (9,))
    v, window = k[..., :6] if v is None else v, getattr(spec, "window", None)

    @jax.jit
    def attend(q, k, v, sinks):
        mod = functools.partial(score_mod, jnp)
        return causal_attention(q, k, v, window=window, sinks=sinks, score_mod=mod, return_lse=True)

    arguments = q, k, v, np.float32([1, 0, 3, -2])
    want = dense(spec, q, k, v, sinks=arguments[3], score_mod=score_mod)
    chex.assert_trees_all_close(attend(*arguments), want, atol=1e-5)
    check_grads(attend, arguments, order=1, modes=["rev"], eps=1e-2)


def test_a_score_mod_that_is_undefined_on_hidden_keys_has_a_gradient():
    def loss(rate, q):
        def kerple(score, _, q_position, k_position):
            return score - rate * jnp.log1p((q_position - k_position).astype(score.dtype))

        return causal_attention(q, q, q, score_mod=kerple).sum()

    assert np.isfinite(jax.jit(jax.grad(loss))(0.5, normal(5, 1, 4)))


def test_alibi_has_the_slopes_of_its_paper():
    def slopes(heads):
        return -np.log2(alibi_of(heads)(jnp.float32(0), jnp.arange(heads), jnp.int32(0), 1))

    assert_close(slopes(8), np.arange(1, 9), atol=1e-6)
    assert_close(slopes(12), np.array([*range(1, 9), 0.5, 1.5, 2.5, 3.5]), atol=1e-6)


def test_recurrence_is_the_loop_over_tokens_and_has_the_right_gradients():
    x, state, want = normal(2, 7, toy.DIM), np.zeros(toy.DIM), []
    for x_t in x[1]:
        state, y = toy.cell(state, x_t, np)
        want.append(y)
    run = jax.jit(functools.partial(recurrence, toy.STATE, toy.cell))
    assert_close(run(x)[1], np.stack(want), atol=1e-5)
    check_grads(run, (x,), order=1, modes=["rev"], eps=1e-2)
    with pytest.raises(ValueError, match=r"one \[B, T, ...\], got \(7,\)"):
        run(x[0, :, 0])


@pytest.mark.parametrize("culprit", range(3), ids=["q", "k", "v"])
def test_what_is_not_finite_reaches_only_the_queries_that_see_it(culprit):
    clean = [normal(9, 4, 4), *normal(2, 9, 2, 4)]
    spoilt = [x.copy() for x in clean]
    spoilt[culprit][4, 0, 1] = np.inf
    sees = np.zeros((9, 4), bool)
    sees[np.s_[4:7, :2] if culprit else np.s_[4, 0]] = True

    y, lse, gradients = _attention_and_gradients(*spoilt, ~sees)
    assert np.isnan(y[sees]).all() and np.isnan(lse[sees]).all()
    want_y, want_lse, want_gradients = _attention_and_gradients(*clean, ~sees)
    assert_close((y[~sees], lse[~sees]), (want_y[~sees], want_lse[~sees]))
    assert_close(gradients, want_gradients)


@jax.jit
def _attention_and_gradients(q, k, v, counted):
    attend = functools.partial(causal_attention, window=3, return_lse=True)
    (y, lse), backward = jax.vjp(attend, q, k, v)
    weights = counted.astype(jnp.float32)
    return y, lse, backward((jnp.broadcast_to(weights[..., None], y.shape), weights))


@pytest.mark.parametrize(("name", "end"), [("chunked", 10), ("latent", 12)])
def test_a_modules_later_nan_leaves_earlier_outputs_and_their_gradients_alone(name, end):
    module, x = MODULES[name](nnx.Rngs(0)), normal(1, 12, 12)

    @jax.jit
    @functools.partial(jax.grad, has_aux=True)
    def gradient(module, x):
        y = module.forward(x)
        return (y[:, :7] ** 2).sum(), y

    want, _ = gradient(module, x)
    x[0, 7, 0] = np.nan
    actual, y = gradient(module, x)
    assert np.flatnonzero(np.isnan(y).any(-1)).tolist() == list(range(7, end))
    assert_close(actual, want)
