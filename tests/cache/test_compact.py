"""`compact` moves the right bits, for each head, and a model goes on as if the rest were masked."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkv
from jaxkv import Status
from tests.generation import toy
from tests.marks import exhaustive, slow
from tests.platforms import pretend_to_be_on

LAYERS = [
    jaxkv.FullAttention(2, 4),
    toy.STATE,
    jaxkv.LatentAttention(4, 2),
    jaxkv.FullAttention(2, 4),
]
LENGTHS, COUNTS = np.array([22, 13], np.int32), np.array([9, 4], np.int32)


@jax.jit
def fill(cache):
    """Two sequences of random K and V."""
    tokens = jnp.arange(48).reshape(2, 24)
    cache, _ = jaxkv.admit(cache, [0, 1], tokens, LENGTHS)
    cache, step = jaxkv.allocate(cache, [0, 1], tokens, LENGTHS)
    for layer, spec in enumerate(cache.config.layers):
        if spec != toy.STATE:
            shape = 2, 2, 24, spec.page_shape.heads, spec.query_dim
            k, v = jax.random.normal(jax.random.key(layer), shape)
            cache = jaxkv.write(cache, step, layer, k, v if spec.takes_values else None)
    return jaxkv.commit(cache, step)


def random_places(layers, heads):
    rng, kept = np.random.default_rng(0), np.full((2, layers, heads, 10), 99)
    for index in np.ndindex(kept.shape[:3]):
        count = COUNTS[index[0]]
        kept[index][:count] = np.sort(rng.permutation(LENGTHS[index[0]])[:count])
    return kept


@pytest.mark.parametrize(
    ("dtype", "where", "layers"),
    [
        ("int8", None, LAYERS),
        slow("bfloat16", "mesh", LAYERS),
        slow("float32", None, LAYERS[:1] * 3),
        slow("bfloat16", "tpu", [jaxkv.FullAttention(2, 64)] * 2),
        slow("float8_e4m3fn", "gpu", LAYERS),
        exhaustive("float16", "h100", LAYERS[:1] * 2),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_head_gets_its_own_tokens_in_a_full_pool(dtype, where, layers, monkeypatch):
    mesh = jax.make_mesh((4,), ("model",), devices=jax.devices("cpu")) if where == "mesh" else None
    if where and not mesh:
        pretend_to_be_on(where, monkeypatch)
    config = jaxkv.CacheConfig(layers, 1, 2, 24, 4, dtype)
    config = dataclasses.replace(config, num_blocks=int(config.blocks_needed(LENGTHS).sum()))
    before, kept = fill(jaxkv.init(config, mesh=mesh)), random_places(len(layers), 2)
    cache, status = jaxkv.compact(before, [0, 1], kept, COUNTS)
    jaxkv.check(cache)
    assert status.tolist() == [0, 0] and jaxkv.seq_lengths(cache).tolist() == COUNTS.tolist()
    assert jaxkv.stats(cache).used_blocks == config.blocks_needed(COUNTS).sum()
    for layer in (n for n, spec in enumerate(layers) if spec != toy.STATE):
        (*old, _), (*new, valid) = jax.device_get(
            [jaxkv.read(c, [0, 1], layer) for c in (before, cache)]
        )
        assert valid.sum(axis=1).tolist() == COUNTS.tolist()
        for row, head in np.ndindex(2, old[0].shape[2]):
            places = kept[row, layer, head, : COUNTS[row]]
            for got, expected in zip(new, old, strict=True):
                assert (
                    got[row, : len(places), head].tobytes() == expected[row, places, head].tobytes()
                )


def test_a_model_runs_past_max_seq_len_as_if_the_dropped_tokens_were_masked():
    params, tokens = toy.weights(0, 1), np.random.default_rng(1).integers(toy.VOCAB, size=60)
    cache = jaxkv.init(jaxkv.CacheConfig([toy.FULL], 3, 1, 12, 4))
    cache, held = jaxkv.admit(cache, [0], [[0]], [1])[0], []

    @jax.jit
    def feed(cache, token):
        cache, step = jaxkv.allocate(cache, [0], token[None, None], [1])
        cache, logits = toy.paged(params, cache, step)
        return jaxkv.commit(cache, step), jax.nn.log_softmax(logits[0, 0])

    for position, token in enumerate(tokens):
        if len(held) == 12:
            places = [0, 1, 7, 9, 10, 11]
            cache, held = jaxkv.compact(cache, [0], [places], [6])[0], [held[p] for p in places]
        cache, got = feed(cache, np.int32(token))
        held.append(position)
        # One layer's K and V depend only on their own token and position.
        own = params | {"position": params["position"][held]}
        np.testing.assert_allclose(got, toy.logprobs(own, [toy.FULL], tokens[held])[-1], atol=1e-4)
    assert jaxkv.stats(cache).refusals == 0


def test_a_place_that_a_layer_never_wrote_stays_hidden():
    cache = jaxkv.admit(jaxkv.init(jaxkv.CacheConfig([toy.FULL] * 2, 4, 1, 8, 4)), [0], [[0]], [1])[
        0
    ]
    kv = jnp.ones((1, 3, 1, toy.DIM))
    for layers in [0], [0, 1]:
        cache, step = jaxkv.allocate(cache, [0], [[1, 2, 3]], [3])
        for layer in layers:
            cache = jaxkv.write(cache, step, layer, kv, kv)
        cache = jaxkv.commit(cache, step)
    cache, _ = jaxkv.compact(cache, [0], [[2, 3, 5]], [3])
    assert [jaxkv.read(cache, [0], n)[2][0, :4].tolist() for n in (0, 1)] == [
        [1, 1, 1, 0],
        [0, 1, 1, 0],
    ]

    embeddings = jaxkv.Embeddings(np.ones((1, 1, 2), np.float32), [[7]])
    _, step = jaxkv.allocate(cache, [0], [[1, 2, 3]], [3], embeddings=embeddings)
    assert (step.positions.tolist(), step.is_embedded.tolist()) == ([[6, 7, 8]], [[0, 1, 0]])


def test_bad_places_refuse_their_row_alone():
    cache, kept = (
        fill(jaxkv.init(jaxkv.CacheConfig(LAYERS, 30, 2, 24, 4, "int8"))),
        random_places(4, 2),
    )
    kept[:, 1], kept[:, 2, 1] = -5, -5  # A recurrent layer, and a head that the latent one lacks.
    for place in LENGTHS[1], kept[1, 3, 1, 2]:
        kept[1, 3, 1, 3] = place
        after, status = jaxkv.compact(cache, [0, 1], kept, COUNTS)
        assert status.tolist() == [Status.OK, Status.BAD_LENGTH]
        assert jaxkv.seq_lengths(after).tolist() == [9, 13]
    with pytest.raises(ValueError, match=r"kept must have shape \[2, K\] or \[2, 4, 2, K\]"):
        jaxkv.compact(cache, [0, 1], kept[:, :3], COUNTS)


@pytest.mark.parametrize("spec", [toy.WINDOW, toy.CHUNKED])
def test_windows_and_chunks_are_refused_by_name(spec):
    cache = jaxkv.init(jaxkv.CacheConfig([toy.FULL, spec], 4, 1, 8))
    with pytest.raises(ValueError, match=f"{type(spec).__name__}.* as layer 1"):
        jaxkv.compact(cache, [0], [[0]], [1])


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="reads the CPU's program")
@pytest.mark.usefixtures("usual_buffers")
def test_it_copies_no_pool():
    config = jaxkv.CacheConfig(LAYERS, 50_000, 2, 64, dtype="bfloat16")
    arguments = jax.eval_shape(lambda: jaxkv.init(config)), COUNTS, random_places(4, 2), COUNTS
    compiled = jax.jit(jaxkv.compact, donate_argnums=0).lower(*arguments).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * config.num_blocks
