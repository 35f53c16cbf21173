"""The decoder as a pytree: steps of each form, gradients, meshes and mistakes."""

import dataclasses
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType

import jaxkv
from jaxkv import models
from jaxkv.models.block import Block
from tests.marks import exhaustive, slow_but
from tests.models.checkpoints import FIXTURES, assert_close, copy_of, expected, fixture_model, lora
from tests.platforms import pretend_to_be_on

AXIS_TYPES = [AxisType.Auto, AxisType.Explicit]
UNLIKE_LLAMA = [
    "qwen3_5",
    "gemma4",
    "lfm2",
    "gpt_oss",
    "deepseek_v3",
    "qwen3_moe",
    "olmo3",
    "gpt2",
]


def new_cache(model, **options):
    config = model.cache_config(num_blocks=32, max_seqs=2, max_seq_len=24, block_size=4)
    return jaxkv.init(config, **options)


@jax.jit
def prefill_packed(model, cache, tokens):
    """The logits after 13 tokens of the first row and 7 of the second."""
    lengths = jnp.array([13, 7])
    packed = jnp.concatenate([tokens[0, :13], tokens[1, :7], jnp.full(4, -1)])
    cache, _ = jaxkv.admit(cache, [0, 1], tokens, lengths)
    cache, step = jaxkv.allocate(cache, [0, 1], packed, lengths)
    return model(cache, step)[1][:, 0]


@pytest.mark.parametrize("axis_type", slow_but([AxisType.Auto], AXIS_TYPES))
def test_a_packed_step_on_a_mesh_matches_transformers(axis_type):
    mesh = jax.make_mesh((2, 2), ("data", "tp"), (axis_type,) * 2, devices=jax.devices("cpu"))
    model = models.load(FIXTURES / "llama3", mesh=mesh, head_axis="tp")
    for weight in jax.tree.leaves(model):
        assert weight.ndim == 1 or weight.addressable_shards[0].data.size == weight.size // 2

    tokens, logits = expected("llama3")
    cache = new_cache(model, mesh=mesh, head_axis="tp")
    assert_close(prefill_packed(model, cache, tokens), logits[[0, 1], [12, 6]])
    assert_close(model.forward(tokens), logits)


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", [exhaustive(AxisType.Auto), AxisType.Explicit])
@pytest.mark.parametrize("name", UNLIKE_LLAMA)
def test_every_part_runs_on_a_mesh(name, axis_type):
    mesh = jax.make_mesh((2,), ("model",), (axis_type,), devices=jax.devices("cpu"))
    model, (tokens, logits) = models.load(FIXTURES / name, mesh=mesh), expected(name)
    for block in model.blocks:
        for projection in block.attention.o_proj, block.mlp.up_proj, block.mlp.down_proj:
            assert not projection.weight[...].is_fully_replicated
    cache = new_cache(model, mesh=mesh)
    assert_close(prefill_packed(model, cache, tokens), logits[[0, 1], [12, 6]])
    assert_close(model.forward(tokens), logits)


def test_heads_that_do_not_divide_are_replicated():
    mesh = jax.make_mesh((4,), ("model",), devices=jax.devices("cpu"))
    model = models.load(FIXTURES / "gemma3", mesh=mesh)
    assert model.blocks[0].attention.k_proj.weight[...].is_fully_replicated
    assert not model.blocks[0].attention.q_proj.weight[...].is_fully_replicated
    assert not model.blocks[0].mlp.up_proj.weight[...].is_fully_replicated
    tokens, logits = expected("gemma3")
    assert_close(model.forward(tokens), logits)
    with pytest.raises(ValueError, match=r"one of the mesh's axes \('model',\), .* got 'tp'"):
        models.load(FIXTURES / "gemma3", mesh=mesh, head_axis="tp")


def test_looped_blocks_with_a_remainder_match_the_cache_free_path():
    """On a CPU, the two kinds of block loop twice here, and a third round has one of them."""
    model, (tokens, _) = nnx.clone(fixture_model("gemma3")), expected("gemma3")
    others = fixture_model("gemma3").blocks
    for block in others[0], others[1], others[0]:
        model.blocks.append(jax.tree.map(lambda w: np.roll(w, len(model.blocks)), block))
    model.config = dataclasses.replace(model.config, layers=(model.config.layers * 3)[:5])
    desired = np.asarray(model.forward(tokens))[[0, 1], [12, 6]]
    assert_close(prefill_packed(model, new_cache(model), tokens), desired)


def test_chunked_layers_match_the_cache_free_path_and_other_kinds_are_refused():
    model, (tokens, logits) = fixture_model("qwen3"), expected("qwen3")
    layers = [jaxkv.ChunkedAttention(s.num_kv_heads, s.head_dim, 5) for s in model.config.layers]
    config = dataclasses.replace(model.config, layers=layers)
    shapes = jax.eval_shape(lambda: models.Decoder(config, rngs=nnx.Rngs(0)))
    model = jax.tree.unflatten(jax.tree.structure(shapes), jax.tree.leaves(model))
    cache_free = np.asarray(model.forward(tokens))
    assert_close(cache_free[:, :5], logits[:, :5])
    assert np.abs(cache_free[:, 5] - logits[:, 5]).max() > 1e-2
    assert_close(prefill_packed(model, new_cache(model), tokens), cache_free[[0, 1], [12, 6]])
    with pytest.raises(TypeError, match="must have K and V, got LatentAttention"):
        dataclasses.replace(config, layers=[jaxkv.LatentAttention(8, 2)])


@pytest.mark.usefixtures("usual_buffers")
def test_a_step_copies_no_weight_and_branches_only_on_a_cpu(monkeypatch):
    layers = [jaxkv.FullAttention(2, 8)] * 4
    config = models.DecoderConfig(
        vocab_size=2**14, hidden_size=512, mlp_size=2**14, num_heads=2, layers=layers
    )
    model = jax.eval_shape(lambda: models.Decoder(config, rngs=nnx.Rngs(0)))
    cache = jax.eval_shape(lambda: new_cache(model))
    traced = prefill_packed.trace(model, cache, expected("llama3")[0])
    if jax.default_backend() == "cpu":
        assert traced.lower().compile().memory_analysis().temp_size_in_bytes < 4 * 512 * 2**14 / 4

    def choices_of_a_layer(platform):
        pretend_to_be_on(platform, monkeypatch)
        cache = jax.eval_shape(lambda: new_cache(model))
        hlo = prefill_packed.lower(model, cache, expected("llama3")[0]).as_text("hlo")
        branches = re.findall(r"branch_computations=\{(.*?)\}", hlo)
        return sum(len(names.split(",")) == len(layers) for names in branches)

    assert choices_of_a_layer("cpu") == 7  # One for each product.
    assert choices_of_a_layer("gpu") == 0


@pytest.mark.parametrize(
    ("name", "kinds"), [("lfm2", 2), ("qwen3_5", 2), ("deepseek_v3", 2), ("gemma4", 4)]
)
def test_like_blocks_are_traced_once_in_whatever_order_they_come(name, kinds, monkeypatch):
    calls, call = [], Block.__call__
    monkeypatch.setattr(Block, "__call__", lambda *a, **k: calls.append(1) or call(*a, **k))
    pretend_to_be_on("cpu", monkeypatch)
    model = fixture_model(name)
    config = model.cache_config(num_blocks=11, max_seqs=2, max_seq_len=24)
    prefill_packed.trace(model, jax.eval_shape(lambda: jaxkv.init(config)), expected(name)[0])
    assert len(calls) == kinds < len(model.blocks)


def test_adapters_serve_with_the_cache_where_a_projection_is_absorbed():
    model, (tokens, logits) = copy_of(fixture_model("deepseek_v3")), expected("deepseek_v3")
    for block in model.blocks:
        block.attention.kv_up_proj = lora(block.attention.kv_up_proj)
    desired = np.asarray(model.forward(tokens))[[0, 1], [12, 6]]
    assert np.abs(desired - logits[[0, 1], [12, 6]]).max() > 1e-2
    assert_close(prefill_packed(model, new_cache(model), tokens), desired)


def test_a_wrapper_of_a_layer_that_shares_keys_and_values_must_hand_them_on():
    class Wrapper(nnx.Module):
        def __init__(self, inner):
            self.inner = inner

        def __call__(self, *arguments):
            return self.inner(*arguments)

    model, (tokens, logits) = copy_of(fixture_model("gemma4")), expected("gemma4")
    for block in model.blocks:
        block.attention = Wrapper(block.attention)
    with pytest.raises(TypeError, match="must have Attention's project_kv and attend_over, got Wr"):
        model.forward(tokens)
    Wrapper.project_kv = lambda self, *a: self.inner.project_kv(*a)
    Wrapper.attend_over = lambda self, *a, **k: self.inner.attend_over(*a, **k)
    assert_close(model.forward(tokens), logits)


def test_learned_positions_are_a_limit():
    model = fixture_model("gpt2")
    with pytest.raises(ValueError, match=r"max_seq_len must be at most the 64 positions .* got 65"):
        model.cache_config(num_blocks=8, max_seqs=1, max_seq_len=65)
    with pytest.raises(ValueError, match="T must be at most the 64 positions"):
        model.forward(np.zeros((1, 65), np.int32))


def test_loaded_and_random_models_share_one_trace():
    first, second = fixture_model("gemma3"), models.load(FIXTURES / "gemma3")
    random = jax.eval_shape(lambda: models.Decoder(first.config, rngs=nnx.Rngs(0)))
    chex.clear_trace_counter()
    norm = jax.jit(chex.assert_max_traces(lambda model: model.norm.scale[...].sum(), n=1))
    assert norm(first) == norm(second)
    chex.assert_trees_all_equal_shapes_and_dtypes(first, random)


@pytest.mark.parametrize("name", slow_but(["gemma3"], ["gemma3", *UNLIKE_LLAMA]))
def test_the_gradient_is_the_slope_of_the_loss(name):
    model, (tokens, _) = fixture_model(name), expected(name)

    @jax.jit
    @jax.value_and_grad
    def loss(model):
        logprobs = jax.nn.log_softmax(model.forward(tokens[:, :-1]))
        return -jnp.take_along_axis(logprobs, tokens[:, 1:, None], axis=-1).mean()

    weights, gradient = jax.device_get((model, loss(model)[1]))
    by_path = {jax.tree_util.keystr(p): g for p, g in jax.tree.leaves_with_path(gradient)}
    assert all(g.any() == ("selection_bias" not in path) for path, g in by_path.items())
    squares = [np.square(g).sum() for g in by_path.values()]
    by = 1e-3 / max(1, sum(squares) ** 0.5)  # Too short to change a token's experts.

    def moved(by):
        return loss(jax.tree.map(lambda w, g: w + by * g, weights, gradient))[0]

    assert (moved(by) - moved(-by)) / (2 * by) == pytest.approx(sum(squares), rel=1e-2)


def test_an_8b_model_can_be_abstract():
    config = models.DecoderConfig(
        vocab_size=128_256,
        hidden_size=4096,
        mlp_size=14_336,
        num_heads=32,
        layers=[jaxkv.FullAttention(8, 128)] * 32,
    )
    model = jax.eval_shape(lambda: models.Decoder(config, rngs=nnx.Rngs(0), dtype=jnp.bfloat16))
    assert sum(weight.size for weight in jax.tree.leaves(model)) == 8_030_261_248
    assert model.cache_config(num_blocks=8, max_seqs=1, max_seq_len=64).dtype == jnp.bfloat16


@pytest.mark.parametrize("token", [-1, 48])
def test_a_token_outside_the_vocabulary_is_loud_in_its_row_alone(token):
    tokens, logits = expected("qwen3")
    tokens[0, 3] = token
    actual = fixture_model("qwen3").forward(tokens)
    assert jnp.isnan(actual[0, 3:]).all()
    assert_close(actual[0, :3], logits[0, :3])
    assert_close(actual[1], logits[1])


def test_the_padding_of_generate_reaches_no_logit_and_no_gradient():
    model, (tokens, logits) = fixture_model("qwen3"), expected("qwen3")
    is_real = np.arange(24) < np.array([[9], [0]])
    padded = np.where(is_real, tokens, -1)
    assert_close(model.forward(padded)[0, :9], logits[0, :9])

    @jax.jit
    @jax.grad
    def gradient(model, tokens):
        logprobs = jax.nn.log_softmax(model.forward(tokens)[:, :-1])
        chosen = jnp.take_along_axis(logprobs, tokens[:, 1:, None], axis=-1)[..., 0]
        return (chosen * is_real[:, 1:].astype(np.float32)).sum()

    assert_close(gradient(model, padded), gradient(model, tokens))


def test_mistakes_are_named():
    model, (tokens, _) = fixture_model("qwen3"), expected("qwen3")
    with pytest.raises(ValueError, match=r"layers, 2 x FullAttention.* got 2 x SlidingWindow"):
        prefill_packed(model, new_cache(fixture_model("mistral")), tokens)
    with pytest.raises(ValueError, match=r"\[B, T\].* got shape \(24,\)"):
        model.forward(tokens[0])
    with pytest.raises(TypeError, match=r"got NoneType and ndarray.* model.forward"):
        model(None, tokens)
    with pytest.raises(TypeError, match="integers, got float32"):
        model.forward(tokens.astype(np.float32))
    with pytest.warns(UserWarning, match="max_seq_len=65 is past the 64 positions"):
        model.cache_config(num_blocks=8, max_seqs=1, max_seq_len=65)
    with pytest.raises(ValueError, match="multiple of num_kv_heads=2, got 3"):
        dataclasses.replace(model.config, num_heads=3)
    with pytest.raises(ValueError, match=r"activation must be one of silu, .* got 'tanh'"):
        dataclasses.replace(model.config, activation="tanh")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma4", "deepseek_v3", "qwen3_5", "gpt2"])
def test_vectors_give_the_same_through_the_cache_and_without(name):
    model, tokens = fixture_model(name), expected(name)[0]
    vectors = np.random.default_rng(0).standard_normal((2, 8, model.config.hidden_size), np.float32)
    positions = np.array([[3, 4, 5, 6, 7, 8, 9, 10], [20, 0, 1, 23, 22, -1, -1, 11]])
    embeddings = jaxkv.Embeddings(vectors, positions, bidirectional=True)
    tokens = np.where(np.isin(np.arange(24), positions[0]) & [[True], [False]], 10**6, tokens)
    cache = jaxkv.admit(jaxkv.init(model.cache_config(64, 2, 24, 4)), [0, 1], tokens, [24, 24])[0]
    cache, step = jaxkv.allocate(
        cache, [0, 1], tokens, [24, 24], num_logits=24, embeddings=embeddings
    )
    logits = model.forward(tokens, embeddings=embeddings)
    assert_close(model(cache, step)[1], logits)
    causal = model.forward(tokens, embeddings=embeddings.replace(bidirectional=False))
    assert_close(causal[0, :3], logits[0, :3])
    assert np.abs(causal[0, 3] - logits[0, 3]).max() > 1e-3


def test_forward_gives_vectors_a_gradient_and_a_malformed_row_nan():
    model, tokens = fixture_model("qwen3"), expected("qwen3")[0]
    vectors = np.ones((2, 2, model.config.hidden_size), np.float32)

    def logits(vectors, positions):
        return model.forward(tokens, embeddings=jaxkv.Embeddings(vectors, np.array(positions)))

    gradient = jax.grad(lambda vectors: logits(vectors, [[0, 1], [0, -1]])[:, -1, 0].sum())(vectors)
    assert np.abs(gradient).max(axis=2).astype(bool).tolist() == [[True, True], [True, False]]
    for bad in [1, 1], [1, 24], [1, -2]:
        assert np.isnan(logits(vectors, [[0, 1], bad])).all(axis=(1, 2)).tolist() == [False, True]
    with pytest.raises(ValueError, match="hidden_size of 24 features, got 5"):
        logits(vectors[..., :5], [[0, 1]] * 2)
