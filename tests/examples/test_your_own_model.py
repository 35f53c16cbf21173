"""Each way onto the cache gives what the same weights give without it."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxkv
from jaxkv.nnx import Rope, causal_attention
from tests.examples.pages import run_page

pytestmark = pytest.mark.slow
ROWS, LENGTHS = [0, 1], [12, 12]


@pytest.fixture(scope="module")
def page():
    return run_page("docs/your-own-model.md")


def assert_close(actual, desired):
    chex.assert_tree_all_finite(actual)
    chex.assert_trees_all_close(actual, desired, atol=1e-4, rtol=0)


def assert_prefill_and_decode_match(page, model, logits):
    """Feeds 10 tokens, then one, then one; `logits` are the cache-free ones of all 12."""
    cache = page.new_cache([jaxkv.FullAttention(page.HEADS, page.HEAD_DIM)] * page.DEPTH)
    cache, _ = jaxkv.admit(cache, ROWS, page.tokens, LENGTHS)
    apply = jax.jit(lambda model, cache, step: model(cache, step))
    for start, end in (0, 10), (10, 11), (11, 12):
        chunk = np.roll(page.tokens, -start, axis=1)
        cache, step = jaxkv.allocate(cache, ROWS, chunk, [end - start] * 2)
        cache, actual = apply(model, cache, step)
        cache = jaxkv.commit(cache, step)
        assert_close(actual[:, 0], logits[:, end - 1])


def test_one_nnx_model_trains_and_samples(page):
    score = jax.jit(lambda model: model.logprobs(page.tokens, [12, 7], page.out.tokens))
    trained = jax.tree.map(lambda weight, grad: weight + 1e-3 * grad, page.model, page.grads)
    assert_close(score(page.model), page.out.logprobs)
    assert score(trained).sum() > score(page.model).sum()

    texts, sampled = np.zeros((2, 20), np.int32), np.asarray(page.out.tokens)[:, 0]
    for row, length in enumerate([12, 7]):
        texts[row, : length + 8] = [*np.asarray(page.tokens)[row, :length], *sampled[row]]
    logprobs = np.asarray(jax.jit(lambda m: jax.nn.log_softmax(m.forward(texts)))(page.model))
    logprobs = np.stack([logprobs[0, 11:19], logprobs[1, 6:14]])
    assert sampled.tolist() == logprobs.argmax(-1).tolist()
    assert_close(np.asarray(page.out.logprobs)[:, 0], logprobs.max(-1))


@pytest.mark.parametrize("normalize_qk", [False, True])
def test_multi_head_attention_keeps_its_outputs(page, normalize_qk):
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(
        lambda: nnx.MultiHeadAttention(
            page.HEADS, page.WIDTH, normalize_qk=normalize_qk, decode=False, rngs=nnx.Rngs(0)
        )
    )
    mha = jax.tree.map(lambda w: rng.standard_normal(w.shape, np.float32) / 4, shapes)
    x = rng.standard_normal((2, 12, page.WIDTH), np.float32)
    desired = jax.jit(lambda mha, x: mha(x, mask=nnx.make_causal_mask(page.tokens)))(mha, x)

    def apply(mha, x, cache, step):
        cache, y = page.paged(
            mha, cache, step, 1, jnp.take_along_axis(x, step.positions[..., None], 1)
        )
        return cache, step.last(y)

    assert_prefill_and_decode_match(page, jax.tree_util.Partial(apply, mha, x), desired)


def test_linen(page):
    _, logits = jax.jit(page.LinenModel().apply)(page.variables, page.tokens)
    assert_prefill_and_decode_match(page, page.linen_model, logits)


def test_scan_over_layers(page):
    @jax.jit
    def forward(params, tokens):
        x, positions = params["embed"][tokens], jnp.indices(tokens.shape)[-1]
        for qkv, out in zip(params["qkv"], params["out"], strict=True):
            q, k, v = jnp.einsum("btd,dshe->sbthe", x, qkv)
            y = causal_attention(Rope()(q, positions), Rope()(k, positions), v)
            x += jnp.einsum("bthe,hed->btd", y, out)
        return x @ params["embed"].T

    assert_prefill_and_decode_match(page, page.scan_model, forward(page.params, page.tokens))
