"""Every kind of layer and option in one model, on a mesh and in replicas."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import jaxkv
from tests.accelerators.test_many_devices import COLLECTIVE, mesh_of, shardings
from tests.attention.oracle import Session
from tests.attention.test_options import SINKS, SLOPES, alibi
from tests.generation import toy
from tests.marks import slow

LAYERS = [toy.STATE, jaxkv.FullAttention(2, 8), jaxkv.LatentAttention(6, 2)]
CONFIG = jaxkv.CacheConfig(LAYERS, num_blocks=32, max_seqs=2, max_seq_len=24, block_size=4)
KINDS = [slow(AxisType.Auto), AxisType.Explicit]
PARAMS = {
    "slopes": SLOPES,
    "sinks": SINKS,
    "w": np.random.default_rng(0).random((4, 8), np.float32),
}


def model(params, cache, step):
    """Each parameter has one entry for each of the four query heads."""

    def score_mod(score, head, q_position, k_position):
        return score - slopes[head] * (q_position - k_position).astype(score.dtype)

    def cell(state, x):
        return toy.cell(state, (x * params["w"]).sum(0))

    slopes, options = params["slopes"], {"sinks": params["sinks"], "score_mod": score_mod}
    q = jnp.sin(
        step.tokens[..., None, None].astype(jnp.float32) * params["w"][(None,) * step.tokens.ndim]
    )
    cache, x = jaxkv.recur(cache, step, 0, cell, q)
    k = jnp.stack([x, -x], axis=-2)
    cache, y = jaxkv.attend(cache, step, 1, q, k, k, **options)
    cache, y = jaxkv.attend(cache, step, 1, y, **options)
    cache, y = jaxkv.attend(cache, step, 2, y, k[..., :1, :], **options)
    return cache, step.last(y.sum(-2))


def serve(params, cache, prompts):
    model_of = jax.tree_util.Partial(model, params)
    return jaxkv.generate(model_of, cache, prompts, [9] * len(prompts), 6, n=2)


@pytest.mark.parametrize("kind", KINDS)
def test_attention_on_a_mesh_is_right_and_adds_no_collective(kind):
    mesh, layers = mesh_of((2,), kind=kind), [*LAYERS[1:], jaxkv.LatentAttention(20, 4)]
    session = Session(jaxkv.CacheConfig(layers, 32, 2, 24, 4, jnp.int8), mesh=mesh)
    session.feed([5, 2], (2, 5), atol=0.06, sinks=SINKS, score_mod=alibi, return_lse=True)
    session.open([3, 5], (2, 5))
    q, k, _ = session.draw(1, (2, 5))
    session.attend(1, q[:, :, :3], k, atol=0.06)  # Three heads cannot be split, so both take all.

    q = jax.device_put(q, NamedSharding(mesh, jax.P(None, None, "model")))
    lowered = jax.jit(jaxkv.attend, static_argnums=2).lower(session.cache, session.step, 1, q, k)
    assert not COLLECTIVE.findall(lowered.compile().as_text())


@pytest.mark.exhaustive
def test_generate_on_a_mesh_gives_one_devices_tokens():
    prompts, mesh = np.arange(18).reshape(2, 9), mesh_of((2,), kind=AxisType.Explicit)
    _, want = serve(PARAMS, jaxkv.init(CONFIG), prompts)
    params = jax.device_put(PARAMS, NamedSharding(mesh, jax.P("model")))
    params["slopes"] = jax.device_put(SLOPES, NamedSharding(mesh, jax.P()))
    empty = jaxkv.init(CONFIG, mesh=mesh)
    cache, cold = serve(params, empty, prompts)
    cache, warm = serve(params, cache, prompts)
    jaxkv.check(cache)
    assert warm.cached.tolist() == [8, 8]
    for leaf, sharding in zip(jax.tree.leaves(cache), shardings(empty), strict=True):
        assert leaf.sharding.is_equivalent_to(sharding, leaf.ndim)
    for out in cold, warm:
        np.testing.assert_array_equal(out.tokens, want.tokens)
        np.testing.assert_allclose(out.logprobs, want.logprobs, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_step_under_a_mesh_that_is_set_gives_one_devices_logits(kind):
    def logits(cache):
        cache, _ = jaxkv.admit(cache, [0], [[1, 2, 3]], [3])
        cache, step = jaxkv.allocate(cache, [0], [[1, 2, 3]], [3])
        return jax.jit(model)(jax.tree.map(jnp.asarray, PARAMS), cache, step)[1]

    want = logits(jaxkv.init(CONFIG))
    with jax.set_mesh(mesh := mesh_of((2,), kind=kind)):
        got = logits(jaxkv.init(CONFIG, mesh=mesh))
    np.testing.assert_allclose(got, want, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_generate_traces_under_a_mesh_that_is_set(kind):
    with jax.set_mesh(mesh := mesh_of((2,), kind=kind)):
        cache, params = jaxkv.init(CONFIG, mesh=mesh), jax.tree.map(jnp.asarray, PARAMS)
        lowered = jax.jit(serve).lower(params, cache, np.ones((2, 9), np.int32))
    assert lowered.out_info[1].tokens.shape == (2, 2, 6)


def test_replicas_pass_the_type_checks_of_shard_map():
    caches = jax.eval_shape(jax.vmap(lambda: jaxkv.init(CONFIG), axis_size=4))

    @jax.shard_map(
        mesh=mesh_of((4,), ("data",)), in_specs=(jax.P("data"), jax.P()), out_specs=jax.P("data")
    )
    def replica(caches, params):
        cache, _ = serve(params, jax.tree.map(lambda x: x[0], caches), np.ones((2, 9), np.int32))
        return jax.tree.map(lambda x: x[None], cache)

    chex.assert_trees_all_equal_shapes(jax.eval_shape(replica, caches, PARAMS), caches)
