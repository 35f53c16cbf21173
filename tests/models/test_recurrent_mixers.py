"""Gated DeltaNet and the short convolution against a loop over tokens in float64."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding

import jaxkv
from jaxkv import CacheConfig, FullAttention
from jaxkv._xla.loops import fori_loop
from jaxkv.models.parts.delta_net import DeltaNetConfig, GatedDeltaNet
from jaxkv.models.parts.delta_rule import Tokens, delta_rule
from jaxkv.models.parts.short_conv import ShortConvConfig
from tests.attention.oracle import spans
from tests.marks import slow
from tests.platforms import pretend_to_be_on

FEATURES, ROWS = 8, 10
CONFIGS = {"delta": DeltaNetConfig(2, 4, 6, 5, 4), "conv": ShortConvConfig(FEATURES, 3, True)}
each_kind = pytest.mark.parametrize("kind", CONFIGS)
each_platform = pytest.mark.parametrize(
    ("kind", "platform"),
    [
        ("delta", "cpu"),
        slow("delta", "gpu"),
        ("conv", "cpu"),
        slow("conv", "gpu"),
        slow("delta", "tpu"),
    ],
)


def build(kind):
    """A mixer whose every weight is perturbed."""
    rng = np.random.default_rng(0)
    mixer = nnx.eval_shape(
        lambda: CONFIGS[kind].build(FEATURES, norm_eps=1e-3, dtype=jnp.float32, rngs=nnx.Rngs(0))
    )
    mixer = jax.tree.map(lambda w: jnp.asarray(rng.normal(0, 0.4, w.shape), w.dtype), mixer)
    if kind == "delta":
        mixer.a_log[...] = np.float32([-6, -3, 0, 3])
    return mixer


def rule_by_token(q, k, v, beta, log_decay):
    """Each is `[heads, T, ...]`."""
    memory, y = np.zeros((len(k), k.shape[-1], v.shape[-1])), np.zeros(v.shape)
    for head, t in np.ndindex(v.shape[:2]):
        memory[head] *= np.exp(log_decay[head, t])
        error = v[head, t] - k[head, t] @ memory[head]
        memory[head] += np.outer(k[head, t], beta[head, t] * error)
        y[head, t] = q[head, t] @ memory[head]
    return memory, y


def reference(mixer, x):
    """The outputs for one whole sequence."""

    def value(parameter):
        return 0 if parameter is None else np.asarray(parameter[...], np.float64)

    def linear(module, x):
        return x @ value(module.weight).T + value(module.bias)

    def convolve(x):
        weight = value(mixer.conv.weight)
        padded = np.pad(x, ((len(weight) - 1, 0), (0, 0)))
        y = [(padded[t : t + len(weight)] * weight).sum(0) for t in range(len(x))]
        return np.array(y) + value(mixer.conv.bias)

    def sigmoid(x):
        return 1 / (1 + np.exp(-x))

    if not isinstance(mixer, GatedDeltaNet):
        b, c, u = np.split(linear(mixer.in_proj, x), 3, axis=1)
        return linear(mixer.o_proj, c * convolve(b * u))
    qkv, gate = convolve(linear(mixer.qkv_proj, x)), linear(mixer.gate_proj, x)
    q, k, v = np.split(qkv * sigmoid(qkv), [12, 24], axis=1)
    q, k = (a.reshape(-1, 2, 6).repeat(2, axis=1) for a in (q, k))
    q, k = (a / np.sqrt((a * a).sum(-1, keepdims=True) + 1e-6) for a in (q, k))
    beta = sigmoid(linear(mixer.beta_proj, x))
    rate = np.logaddexp(0, linear(mixer.decay_proj, x) + value(mixer.dt_bias))
    tokens = q / 6**0.5, k, v.reshape(-1, 4, 5), beta, -np.exp(value(mixer.a_log)) * rate
    y = rule_by_token(*(a.swapaxes(0, 1) for a in tokens))[1].swapaxes(0, 1)
    y = y / np.sqrt((y * y).mean(-1, keepdims=True) + 1e-3) * value(mixer.out_norm.scale)
    return linear(mixer.o_proj, y.reshape(gate.shape) * gate * sigmoid(gate))


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=2e-5, rtol=2e-5)


@jax.jit
def call(mixer, cache, step, layer, x):
    return mixer(cache, step, layer, x)


forward = jax.jit(lambda mixer, x: mixer.forward(x))


class Session:
    """Row b is slot b. Padding holds NaN."""

    def __init__(self, mixer, **options):
        self.mixer, self.rng, self.seqs = mixer, np.random.default_rng(1), np.arange(ROWS)
        config = CacheConfig([mixer.spec, FullAttention(2, 2), mixer.spec], 40, ROWS, 512, 128)
        cache = jaxkv.init(config, **options)
        self.cache, _ = jaxkv.admit(cache, self.seqs, self.seqs[:, None], np.ones(ROWS, int))
        self.fed = [np.zeros((0, FEATURES))] * ROWS

    def open(self, counts, shape):
        counts = [*counts, *[0] * (ROWS - len(counts))]
        tokens = self.rng.integers(2**30, size=shape)
        self.cache, self.step = jaxkv.allocate(self.cache, self.seqs, tokens, counts)
        self.spans, x = spans(counts, shape), np.full((tokens.size, FEATURES), np.nan, np.float32)
        for count, span in zip(counts, self.spans, strict=True):
            x[span] = self.rng.standard_normal((count, FEATURES))
        return x

    def run(self, x, layer=2):
        x = x.reshape(*self.step.tokens.shape, FEATURES)
        self.cache, y = call(self.mixer, self.cache, self.step, layer, x)
        return np.asarray(y).reshape(-1, FEATURES)

    def check(self, counts, shape, spoiled=()):
        x = self.open(counts, shape)
        for token, value in spoiled:
            x[token, 0] = value
        y = self.run(x)
        for row, span in enumerate(self.spans):
            if count := len(x[span]):
                self.fed[row] = np.concatenate([self.fed[row], x[span]])
                with np.errstate(all="ignore"):
                    expected = reference(self.mixer, self.fed[row])[-count:]
                is_finite = np.isfinite(expected)
                np.testing.assert_array_equal(np.isfinite(y[span]), is_finite)
                assert_close(y[span][is_finite], expected[is_finite])
        self.cache = jaxkv.commit(self.cache, self.step, trim=False)


PACKED, PADDED, DECODE = (200,), (ROWS, 70), (ROWS, 1)


@each_platform
def test_steps_of_any_shape_continue_each_other(kind, platform, monkeypatch):
    pretend_to_be_on(platform, monkeypatch)
    session = Session(build(kind))
    session.check([1, 0, 131, 1, 2, 64], PACKED)
    session.check([1, 1, 0, 1, 1, 1], DECODE)
    session.check([70, 2, 65, 0, 1], PADDED)
    session.check([2, 3, 2, 130, 5, 2, 2, 7, 2, 2], PACKED)
    session.check([], PACKED)
    session.check([1] * ROWS, DECODE)


@each_platform
def test_a_token_that_is_not_finite_reaches_only_those_that_follow_it(kind, platform, monkeypatch):
    pretend_to_be_on(platform, monkeypatch)
    session = Session(build(kind))
    session.check([1, 100, 1, 30, 30], PACKED, spoiled=[(0, np.nan), (80, np.inf), (131, np.nan)])
    for _ in range(2):
        session.check([1] * ROWS, DECODE)
    session.check([9] * ROWS, PACKED)


@each_kind
def test_a_refused_row_a_second_run_and_another_layer_give_nan(kind):
    session = Session(build(kind))
    session.cache = jaxkv.release(session.cache, np.array([1]))
    x = session.open([3, 4, 5], PACKED)
    assert np.isnan(session.run(x, layer=1)[:12]).all()
    y = session.run(x)
    assert np.isnan(y[3:7]).all()
    assert_close(y[7:12], reference(session.mixer, x[7:12]))
    states = session.cache.states.arrays
    assert np.isnan(session.run(x)[:12]).all()
    jax.tree.map(np.testing.assert_array_equal, session.cache.states.arrays, states)


@each_kind
def test_forward_and_its_gradient_ignore_right_padding(kind):
    mixer, rng = build(kind), np.random.default_rng(2)
    x, direction = rng.standard_normal((2, 2, 150, FEATURES), np.float32)
    lengths = [150, 70]
    x[1, 70:100], x[1, 100:] = np.nan, np.inf

    def loss(mixer, x):
        y = mixer.forward(x)
        return sum(jnp.sin(y[row, :n]).sum() for row, n in enumerate(lengths)), y

    def exact_loss(x):
        return sum(np.sin(reference(mixer, x[row, :n])).sum() for row, n in enumerate(lengths))

    (by_weight, by_x), y = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(mixer, x)
    assert_close(y[0], reference(mixer, x[0]))
    assert_close(y[1, :70], reference(mixer, x[1, :70]))
    assert np.isnan(y[1, 70:]).all()
    assert not by_x[1, 70:].any()
    assert all(np.isfinite(leaf).all() and leaf.any() for leaf in jax.tree.leaves(by_weight))
    nudge = 1e-6 * np.float64(direction)
    slope = (exact_loss(x + nudge) - exact_loss(x - nudge)) / 2e-6
    np.testing.assert_allclose((np.asarray(by_x) * direction).sum(), slope, rtol=1e-3)


def test_forward_forgets_a_nan_when_the_convolution_does():
    mixer, x = build("conv"), np.random.default_rng(3).standard_normal((9, FEATURES), np.float32)
    x[3] = np.nan
    assert_close(forward(mixer, x), reference(mixer, x))


def test_the_chunked_rule_survives_repeated_keys_and_strong_decay():
    """All heads repeat one key at full strength. They never fade, fade at once, or do both."""
    rng = np.random.default_rng(4)
    q, v = rng.standard_normal((2, 4, 150, 4), np.float32)
    k, beta = np.full_like(q, 0.5), np.ones((4, 150, 1), np.float32)
    log_decay = np.zeros_like(beta)
    log_decay[1], log_decay[2, ::7] = -1e30, -np.inf
    beta[3], log_decay[3] = 0.05, np.where(np.arange(150) % 64 < 40, -90, -0.013)[:, None]
    tokens = Tokens(q, k, v, beta, log_decay)
    actual = jax.jit(delta_rule)(np.zeros((4, 4, 4), np.float32), tokens)
    for ours, exact in zip(actual, rule_by_token(*map(np.float64, tokens)), strict=True):
        assert_close(ours, exact)


@pytest.mark.slow
@each_kind
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_projections_may_be_split_over_a_mesh(kind, axis_type):
    if jax.device_count() < 4:
        pytest.skip("needs four devices")
    mesh = jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2, devices=jax.devices("cpu"))
    split = {"qkv_proj": 0, "gate_proj": 0, "in_proj": 0, "o_proj": 1}

    def place(path, weight):
        axis = split.get(path[0].name, weight.ndim)
        spec = jax.P(*[None] * axis, "model") if axis < weight.ndim else jax.P()
        return jax.device_put(weight, NamedSharding(mesh, spec))

    mixer = jax.tree.map_with_path(place, build(kind))
    session = Session(mixer, mesh=mesh)
    session.check([1, 70, 3], PACKED)
    assert all(x.is_fully_replicated for x in jax.tree.leaves(session.cache.states))
    x = np.float32(session.fed[1]).reshape(2, -1, FEATURES)
    y = forward(mixer, jax.device_put(x, NamedSharding(mesh, jax.P("data"))))
    assert_close(y, [reference(mixer, row) for row in x])


@pytest.mark.usefixtures("usual_buffers")
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="reads the CPU's program")
@each_kind
@pytest.mark.parametrize(("rows", "shape"), [(1, (1, 1)), slow(4, (32,))])
def test_a_loop_over_layers_copies_no_pool_of_states(kind, rows, shape):
    mixer = build(kind)
    config = CacheConfig([mixer.spec] * 2, 1, 4, 64, num_checkpoints=9996)

    def run(cache, mixer, seqs, tokens, x):
        cache, step = jaxkv.allocate(cache, seqs, tokens, seqs)
        cache, x = fori_loop(2, lambda n, c: mixer(c[0], step, n, c[1]), (cache, x), max_steps=2)
        return jaxkv.commit(cache, step), x

    cache, x = jax.eval_shape(lambda: jaxkv.init(config)), np.zeros((*shape, FEATURES), np.float32)
    arguments = cache, mixer, np.zeros(rows, np.int32), np.zeros(shape, np.int32), x
    compiled = jax.jit(run, donate_argnums=0).lower(*arguments).compile()
    assert not re.findall(r"\[20000,.* (?:copy|convert|transpose)\(", compiled.as_text())
    assert compiled.memory_analysis().alias_size_in_bytes >= config.pool_bytes


@each_kind
def test_new_layers_are_alike_and_keep_their_inputs_scale(kind):
    first, second = (
        CONFIGS[kind].build(FEATURES, norm_eps=1e-6, dtype=jnp.bfloat16, rngs=nnx.Rngs(seed))
        for seed in (0, 1)
    )
    assert len({jax.tree.structure(first), jax.tree.structure(second)}) == 1
    y = forward(first, np.random.default_rng(5).standard_normal((40, FEATURES), np.float32))
    assert 0.1 < y.std() < 3


def test_bad_sizes_are_refused_by_name():
    with pytest.raises(ValueError, match="value_heads must be a multiple of key_heads=2, got 3"):
        DeltaNetConfig(2, 3, 4, 4, 4)
    with pytest.raises(ValueError, match="kernel_size must be at least 2"):
        ShortConvConfig(8, 1, False)
    with pytest.raises(ValueError, match="features must be the convolution's 8, got 4"):
        CONFIGS["conv"].build(4, norm_eps=1e-6, dtype=jnp.float32, rngs=nnx.Rngs(0))
