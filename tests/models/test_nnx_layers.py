"""`jaxkv.nnx` by itself. The families' tests cover its options against transformers."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxkv
from jaxkv.nnx import Attention, Rope, causal_attention
from jaxkv.nnx.linear import FEW_ROWS, project
from tests.models.checkpoints import assert_close


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@pytest.mark.parametrize("window", [None, 3])
def test_causal_attention_matches_jax(window):
    q, (k, v) = normal(2, 9, 6, 4), normal(2, 2, 9, 2, 4)
    reach = None if window is None else (window - 1, 0)

    @jax.jit
    def both():
        desired = jax.nn.dot_product_attention(q, k, v, is_causal=True, local_window_size=reach)
        return causal_attention(q, k, v, window=window), desired

    assert_close(*both(), atol=1e-5)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("rows", [1, FEW_ROWS, FEW_ROWS + 1])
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
    with pytest.raises(ValueError, match="short < long"):
        Rope(ramp=(8, 2))
