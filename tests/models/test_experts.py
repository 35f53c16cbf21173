"""The mixture of experts, against a loop over tokens."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding

from jaxkv.models.parts.experts import ExpertsConfig
from jaxkv.models.parts.routing import SigmoidRouting, SoftmaxRouting
from jaxkv.products.weights import OneOf
from tests.marks import slow

FEATURES = 16
SIZES = {"num_experts": 12, "top_k": 3, "width": 20}
CONFIGS = {
    "qwen3_moe": ExpertsConfig(**SIZES, routing=SoftmaxRouting(normalize=False)),
    "gpt_oss": ExpertsConfig(**SIZES, routing=SoftmaxRouting(), bias=True, clamped_swiglu=(1.7, 1)),
    "deepseek_v3": ExpertsConfig(**SIZES, routing=SigmoidRouting(4, 2, True, 2.5), shared_width=8),
}
X = np.random.default_rng(0).normal(size=(2, 9, FEATURES)).astype(np.float32)
MASK = np.arange(9) < np.array([[9], [5]])


@functools.cache
def layer(name, seed=0):
    shapes = jax.eval_shape(
        lambda: CONFIGS[name].build(FEATURES, activation="silu", dtype="float32", rngs=nnx.Rngs(0))
    )
    random = np.random.default_rng(seed)
    return jax.tree.map(lambda w: jnp.array(random.normal(0, 0.3, w.shape), w.dtype), shapes)


def reference(moe, x, mask):
    """In NumPy, and in float64."""
    moe, config = jax.tree.map(lambda w: np.asarray(w, np.float64), moe), moe.config
    routing = config.routing

    def linear(part, x, expert=...):
        y = part.weight.get_value()[expert] @ x
        return y if part.bias is None else y + part.bias.get_value()[expert]

    def mlp(part, x, expert=...):
        gate, up, alpha = linear(part.gate_proj, x, expert), linear(part.up_proj, x, expert), 1
        if config.clamped_swiglu:
            alpha, limit = config.clamped_swiglu
            gate, up = gate.clip(max=limit), up.clip(-limit, limit) + 1
        return linear(part.down_proj, gate / (1 + np.exp(-alpha * gate)) * up, expert)

    def token(x):
        scores = np.exp(linear(moe.router, x))
        if isinstance(routing, SoftmaxRouting):
            scores = ranks = scores / scores.sum()
        else:
            scores = scores / (1 + scores)
            ranks = (scores + moe.selection_bias.get_value()).reshape(routing.num_groups, -1)
            ranks[np.sort(ranks)[:, -2:].sum(1).argsort()[: -routing.top_groups]] = -np.inf
        chosen = ranks.ravel().argsort()[-config.top_k :]
        weights = scores[chosen] / (scores[chosen].sum() if routing.normalize else 1)
        y = getattr(routing, "scale", 1) * weights @ [mlp(moe, x, e) for e in chosen]
        return y if moe.shared is None else y + mlp(moe.shared, x)

    return np.apply_along_axis(token, -1, np.float64(x)) * mask[..., None]


@jax.jit
def run(moe, x, mask):
    return moe(x, mask)


def loss(moe, x):
    return (moe(x, MASK) * X).sum()


gradient = jax.jit(jax.grad(loss, argnums=(0, 1)))


def assert_close(actual, expected, tolerance=1e-5):
    np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("name", CONFIGS)
def test_each_token_gets_the_weighted_sum_of_its_experts(name):
    assert_close(run(layer(name), X, MASK), reference(layer(name), X, MASK))


def test_all_tokens_may_choose_the_same_experts_or_be_masked():
    moe, same = layer("gpt_oss"), X[:1, :1] + X / 100
    for mask in np.ones_like(MASK), np.zeros_like(MASK):
        assert_close(run(moe, same, mask), reference(moe, same, mask))


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_token_that_is_not_finite_spoils_no_other(name, value):
    x, expected = X.copy(), np.array(run(layer(name), X, MASK))
    x[0, 3, 0] = x[1, 7] = value  # The second is padding.
    expected[0, 3] = np.nan
    assert_close(run(layer(name), x, MASK), expected)


@pytest.mark.parametrize("name", ["gpt_oss", "deepseek_v3"])
def test_the_gradient_is_the_slope_of_the_reference(name):
    point, random = (layer(name), X), np.random.default_rng(1)
    leaves, tree = jax.tree.flatten(jax.tree.map(lambda w: np.asarray(w, np.float64), point))
    found = gradient(layer(name), np.where(MASK[..., None], X, np.nan))
    for nth, slope in enumerate(jax.tree.leaves(found)):
        step = random.normal(size=slope.shape)
        ahead, behind = (
            reference(*tree.unflatten([*leaves[:nth], moved, *leaves[nth + 1 :]]), MASK)
            for moved in (leaves[nth] + 1e-7 * step, leaves[nth] - 1e-7 * step)
        )
        assert_close(np.vdot(slope, step), np.vdot(ahead - behind, X) / 2e-7, 1e-4)
    assert name != "deepseek_v3" or not found[0].selection_bias[...].any()


def test_one_token_runs_in_bfloat16():
    moe = jax.tree.map(lambda w: w.astype(jnp.bfloat16) if w.ndim == 3 else w, layer("gpt_oss"))
    y = run(moe, X[0, 0], None)
    assert y.dtype == jnp.float32
    assert_close(y, reference(moe, X[0, 0], np.True_), 0.02)


@pytest.mark.usefixtures("usual_buffers")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_step_copies_an_expert_and_never_a_whole_weight(dtype):
    config = ExpertsConfig(num_experts=64, top_k=2, width=256, routing=SoftmaxRouting())
    moe = jax.eval_shape(
        lambda: config.build(512, activation="silu", dtype=dtype, rngs=nnx.Rngs(0))
    )
    program = run.lower(moe, np.zeros((2, 512), np.float32), None).compile()
    assert program.memory_analysis().temp_size_in_bytes < moe.up_proj.weight.size / 2


@jax.jit
def run_one_of(layers, index, x):
    def select(*weights):
        return OneOf(index, weights) if weights[0].ndim == 3 else jnp.stack(weights)[index]

    return jax.tree.map(select, *layers)(x, MASK)


def test_a_loop_over_blocks_chooses_between_their_weights():
    layers = [layer("gpt_oss", seed) for seed in range(2)]
    for index, moe in enumerate(layers):
        assert_close(run_one_of(layers, index, X), reference(moe, X, MASK))


@pytest.mark.parametrize("kind", [slow(AxisType.Auto), AxisType.Explicit])
def test_a_mesh_splits_each_expert_and_gathers_no_weight(kind):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (kind, kind), devices=jax.devices("cpu"))
    moe = layer("gpt_oss")

    def split(weight):
        spec = ["model" if size == SIZES["width"] else None for size in weight.shape]
        return jax.device_put(weight, NamedSharding(mesh, jax.P(*spec)))

    placed, x = jax.tree.map(split, moe), jax.device_put(X, NamedSharding(mesh, jax.P("data")))
    program = run.lower(placed, x, MASK).compile()
    assert_close(program(placed, x, MASK), reference(moe, X, MASK))
    assert not re.findall(rf"f32\[[\d,]*\b{SIZES['width']}\b", program.as_text())
    jax.tree.map(assert_close, gradient(placed, x), gradient(moe, X))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"top_k": 13}, ValueError, "top_k must be at most the 12 experts"),
        ({"routing": SigmoidRouting(6, 1, True, 1)}, ValueError, "at most the 2 experts"),
        ({"routing": SigmoidRouting(5, 1, True, 1)}, ValueError, "multiple of num_groups=5"),
        ({"routing": "softmax"}, TypeError, "routing must be"),
        ({"width": 0}, ValueError, "width must be at least 1"),
        ({"clamped_swiglu": 7.0}, TypeError, r"\(alpha, limit\)"),
        ({"dense_blocks": [-1]}, ValueError, "dense_blocks must be at least 0"),
    ],
)
def test_a_bad_config_is_refused_by_name(change, error, message):
    with pytest.raises(error, match=message):
        dataclasses.replace(CONFIGS["qwen3_moe"], **change)


def test_bad_groups_and_masks_are_refused():
    with pytest.raises(ValueError, match="top_groups must be at most num_groups=2"):
        SigmoidRouting(2, 3, True, 1.0)
    with pytest.raises(ValueError, match=r"mask must have the shape \(2, 9\)"):
        layer("qwen3_moe")(X, MASK[0])
