"""`logprobs` against `forward`, which computes a prompt again for each of its completions."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxkv
from jaxkv import models
from jaxkv._xla import tuning
from jaxkv.models.sharding import weight_shardings
from jaxkv.nnx import Groups, causal_attention, recurrence
from tests.generation import toy
from tests.marks import exhaustive, slow
from tests.models.checkpoints import FIXTURES, TEXT_MODELS, copy_of, fixture_model, lora
from tests.platforms import pretend_to_be_on

_rng = np.random.default_rng(0)
PROMPTS, LENGTHS = _rng.integers(30, size=(2, 13), dtype=np.int32), np.array([13, 6], np.int32)
_counts = np.array([[7, 3, 0], [1, 7, 5]])[..., None]
COMPLETIONS = np.where(np.arange(7) < _counts, _rng.integers(30, size=(2, 3, 7)), -1).astype("i4")
BATCH, ADVANTAGES = (PROMPTS, LENGTHS, COMPLETIONS), _rng.standard_normal((2, 3, 7), np.float32)
USUAL = {"llama3": lambda x: x, "qwen3_5_moe": slow, "gemma4": slow, "deepseek_v3": slow}


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    """So that these few tokens make several tiles and bands, the last of them part-filled."""
    monkeypatch.setattr(tuning, "_CPU", dataclasses.replace(tuning._CPU, tile_queries=8))
    monkeypatch.setattr("jaxkv.nnx.groups.LOGIT_ROWS", 16)


def by_forward(model, temperature=1.0, embeddings=None):
    rows = [
        np.pad(np.r_[PROMPTS[r, : LENGTHS[r]], own], (0, 13 - LENGTHS[r]), constant_values=-1)
        for r in range(2)
        for own in COMPLETIONS[r]
    ]
    embeddings = jax.tree.map(lambda x: x.repeat(3, axis=0), embeddings)
    logits = model.forward(np.stack(rows), embeddings=embeddings).reshape(2, 3, 20, -1)
    logprobs = jax.nn.log_softmax(logits / np.float32(np.reshape(temperature, (-1, 1, 1, 1))))
    row, sample, nth = np.indices(COMPLETIONS.shape)
    chosen = logprobs[row, sample, LENGTHS[row] + nth - 1, COMPLETIONS]
    return jnp.where(COMPLETIONS >= 0, chosen, 0)


def with_gradient(function, *arguments):
    def loss(*arguments):
        values = function(*arguments)
        return (values * ADVANTAGES).sum(), values

    return jax.device_get(jax.jit(jax.grad(loss, has_aux=True))(*arguments))


def assert_same(actual, expected):
    """Gradients are compared with their largest entry, since some leaves' are only rounding."""
    np.testing.assert_allclose(actual[1], expected[1], atol=1e-4)
    chex.assert_tree_all_finite((actual, expected))
    largest = max(np.abs(leaf).max() for leaf in jax.tree.leaves(expected[0]))
    assert largest > 0
    for ours, theirs in zip(*(jax.tree.leaves(x[0]) for x in (actual, expected)), strict=True):
        scale = max(np.abs(theirs).max(), 0.01 * largest)
        np.testing.assert_allclose(ours, theirs, atol=1e-4 * scale, rtol=0)


@pytest.mark.parametrize("name", [USUAL.get(name, exhaustive)(name) for name in TEXT_MODELS])
def test_values_and_gradients_are_those_of_forward(name):
    model, temperature = fixture_model(name), [0.7, 1.0]
    assert_same(
        with_gradient(lambda model: model.logprobs(*BATCH, temperature=temperature), model),
        with_gradient(lambda model: by_forward(model, temperature), model),
    )


@pytest.mark.parametrize(
    ("name", "quantize"),
    [slow("qwen3", "int8"), exhaustive("qwen3_moe", "int4"), exhaustive("gpt_oss_mxfp4", None)],
)
def test_an_adapter_trains_on_quantised_weights(name, quantize):
    model = models.load(FIXTURES / name, quantize=quantize)
    for block in model.blocks:
        block.attention.v_proj = lora(block.attention.v_proj)
    graph, *parts = nnx.split(model, nnx.LoRAParam, ...)
    assert_same(
        with_gradient(lambda *parts: nnx.merge(graph, *parts).logprobs(*BATCH), *parts),
        with_gradient(lambda *parts: by_forward(nnx.merge(graph, *parts)), *parts),
    )


@pytest.mark.parametrize("name", [slow("gemma3"), exhaustive("gemma4"), exhaustive("lfm2")])
def test_an_image_gets_its_gradient(name):
    model, places = fixture_model(name), np.array([[7, 8, 9, 12], [0, 1, 2, -1]])
    vectors = _rng.standard_normal((2, 4, model.config.hidden_size), np.float32)

    def image(vectors):
        return {"embeddings": jaxkv.Embeddings(vectors, places, bidirectional=True)}

    assert_same(
        with_gradient(lambda x: model.logprobs(*BATCH, **image(x)), vectors),
        with_gradient(lambda x: by_forward(model, **image(x)), vectors),
    )


class Scaled(nnx.Module):
    """A token mixer that reads its request's input."""

    def __init__(self, inner):
        self.inner = inner

    def __call__(self, cache, step, layer, x):
        cache, y = self.inner(cache, step, layer, x)
        return cache, y * (step.inputs[step.rows][..., None] + jnp.float32(layer))


@pytest.mark.parametrize("name", [slow("llama3"), exhaustive("qwen3_5_moe")])
def test_it_agrees_with_the_rollout_and_its_inputs(name):
    model, inputs = copy_of(fixture_model(name)), np.array([0.5, 2], np.float32)
    for block in model.blocks:
        block.attention = Scaled(block.attention)
    cache = jaxkv.init(model.cache_config(16, 4, 32))
    options = {"sampling": jaxkv.Sampling(0.8), "key": jax.random.key(0), "logprobs": "sampling"}
    _, out = jaxkv.generate(
        model, cache, PROMPTS, LENGTHS, 7, n=3, token_limits=[7, 4], inputs=inputs, **options
    )
    ours = model.logprobs(PROMPTS, LENGTHS, out.tokens, temperature=0.8, inputs=inputs)
    np.testing.assert_allclose(ours, out.logprobs, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        slow("qwen3_5_moe", "Explicit"),
        slow("llama3", "Auto"),
        *(exhaustive(name, "Explicit") for name in ("gemma4", "deepseek_v3", "gpt_oss", "lfm2")),
    ],
)
def test_on_a_mesh(name, kind):
    model, types = fixture_model(name), (getattr(jax.sharding.AxisType, kind),) * 2
    mesh = jax.make_mesh((2, 2), ("data", "model"), types, devices=jax.devices("cpu"))
    expected = with_gradient(models.Decoder.logprobs, model, *BATCH)
    with jax.set_mesh(mesh):
        model = jax.device_put(model, weight_shardings(model, mesh))
        batch = jax.device_put(BATCH, jax.P("data"))
        assert_same(with_gradient(models.Decoder.logprobs, model, *batch), expected)


def test_a_mistake_gives_nan_from_there_on_and_spoils_no_gradient():
    model, prompts = fixture_model("gpt2"), np.ones((4, 5), np.int32)
    completions, vocab = np.ones((4, 3, 3), np.int32), model.config.vocab_size
    prompts[0, 4], prompts[1, 2] = -7, vocab  # The first is padding.
    completions[0, 1, 1], completions[0, 2, 0], completions[2, 0] = vocab, -1, -1

    def loss(model):
        values = model.logprobs(prompts, [4, 5, 0, 6], completions)
        return jnp.where(jnp.isnan(values), 0, values).sum(), values

    gradient, values = jax.jit(jax.grad(loss, has_aux=True))(model)
    chex.assert_tree_all_finite(gradient)
    assert np.isnan(values[0]).tolist() == [[0, 0, 0], [0, 1, 1], [0, 1, 1]]
    assert np.isnan(values[1:, 1:]).all() and not values[2, 0].any()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"completions": COMPLETIONS[:, 0]}, ValueError, r"completions must .* \[2, n, M\]"),
        ({"lengths": [1.5, 2]}, TypeError, "lengths must hold integers"),
        ({"temperature": -1}, ValueError, "temperature must be finite and at least 0"),
        ({"temperature": [1, 1, 1]}, ValueError, r"temperature must have shape \[\] or \[2\]"),
        ({"temperature": None}, TypeError, "temperature must be a number"),
    ],
)
def test_wrong_arguments(change, error, message):
    arguments = {"prompts": PROMPTS, "lengths": LENGTHS, "completions": COMPLETIONS} | change
    with pytest.raises(error, match=message):
        fixture_model("llama3").logprobs(**arguments)


def each_alone(function, *arrays):
    """For each completion: what `function` gives for it after its prompt, and where that is."""
    for row, sample in np.ndindex(2, 3):
        places = np.r_[: LENGTHS[row], 13 + 7 * sample : 20 + 7 * sample]
        yield function(*(x[row, places][None] for x in arrays))[0], (row, places)


@pytest.mark.parametrize("span", [{"window": 4}, slow({"chunk": 5}), slow({})], ids=str)
def test_the_twins_let_a_completion_see_only_its_prompt_and_itself(span):
    groups, x = Groups.of(*BATCH), _rng.standard_normal((3, 2, 34, 2, toy.DIM), np.float32)
    x[1, 1, 8], x[2, 0, 22] = np.nan, np.inf  # In a prompt's padding, and in one completion.

    @jax.jit
    def mix(q, k, v, groups=None):
        options = {"sinks": jnp.ones(2), "score_mod": lambda s, h, q, k: s - jnp.float32(q - k) / 9}
        y = causal_attention(q, k[:, :, :1], v[:, :, :1], **options, **span, groups=groups)
        return y[:, :, 0] + recurrence(toy.STATE, toy.cell, q[:, :, 0], groups=groups)

    together = np.asarray(mix(*x, groups))
    for alone, index in each_alone(mix, *x):
        np.testing.assert_allclose(together[index], alone, atol=1e-5)
    assert np.isnan(together[0, 22]).all() and np.isfinite(together[0, 27:]).all()


def test_many_completions_go_a_few_at_a_time():
    groups = Groups.of(PROMPTS, LENGTHS, np.ones((2, 11, 2), np.int32))
    x = _rng.standard_normal((2, 35, 2, 4), np.float32)
    places = np.r_[:6, 33:35]
    together = jax.jit(lambda x: causal_attention(x, x, x, groups=groups))(x)
    alone = jax.jit(lambda x: causal_attention(x, x, x))(x[1, places])
    np.testing.assert_allclose(together[1, places], alone, atol=1e-5)


def test_a_cell_need_not_be_defined_on_padding():
    groups, x = Groups.of(*BATCH), _rng.standard_normal((2, 34, toy.DIM), np.float32)

    def loss(gain):
        def cell(state, token):
            x, is_on = token
            return toy.cell(state, jnp.where(is_on & True, gain * x / jnp.linalg.norm(x), 0))

        return recurrence(toy.STATE, cell, (x, x > 0), groups=groups).sum()

    assert np.isfinite(jax.jit(jax.grad(loss))(1.0))


@pytest.mark.usefixtures("usual_buffers")
@pytest.mark.parametrize("completions", [(4, 512), slow((1024, 2))], ids=str)
def test_memory_is_linear_in_the_tokens(completions):
    layers = [jaxkv.FullAttention(1, 8)] * 2
    config = models.DecoderConfig(
        vocab_size=4096, hidden_size=8, mlp_size=8, num_heads=1, layers=layers
    )
    model = jax.eval_shape(lambda: models.Decoder(config, rngs=nnx.Rngs(0)))
    batch = np.zeros((1, 2048), np.int32), np.int32([1]), np.zeros((1, *completions), np.int32)
    gradient = jax.jit(jax.grad(lambda model, *batch: model.logprobs(*batch).sum()))
    memory = gradient.lower(model, *batch).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2048 * 2048 * 4 / 2  # Half of the prompt's scores.


def test_cudnn_is_asked_for_the_same_attention(monkeypatch):
    q, k, v = (jnp.asarray(_rng.standard_normal((2, 34, n, 8)), jnp.float16) for n in (4, 2, 2))
    k = k.at[0, 20, 1].set(jnp.nan)
    expected, asked, by_xla = causal_attention(q, k, v, window=5), [], jax.nn.dot_product_attention

    def by_cudnn(*arrays, implementation, **options):
        asked.append(implementation)
        return by_xla(*map(jnp.float32, arrays), **options)

    pretend_to_be_on("h100", monkeypatch)
    monkeypatch.setattr(jax.nn, "dot_product_attention", by_cudnn)
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda x, cuda, default: cuda(x))
    np.testing.assert_allclose(causal_attention(q, k, v, window=5), expected, atol=4e-3)
    jax.eval_shape(lambda: causal_attention(q, k, v, soft_cap=5.0))
    jax.eval_shape(lambda: causal_attention(*map(jnp.float32, (q, k, v))))
    assert asked == ["cudnn"] and np.isnan(expected[0, :, 2:]).any(axis=(1, 2)).sum() == 5
