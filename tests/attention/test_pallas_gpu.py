"""The GPU kernel against the oracle, over poisoned pools. Off a GPU, the interpreter runs it."""

import dataclasses
import functools
import importlib
import re
import sys
import warnings
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkv
from jaxkv import CacheConfig, ChunkedAttention, FullAttention, LatentAttention, SlidingWindow
from jaxkv.attention import backends
from jaxkv.attention.gpu import backend as pallas_gpu
from tests import platforms
from tests.accelerators import tiny
from tests.attention.oracle import Bare, Session
from tests.attention.runs import assert_runs_see_each_other
from tests.marks import slow

LONG = CacheConfig([FullAttention(2, 24), SlidingWindow(2, 24, 200)], 1300, 3, 1050, block_size=5)
SHORT = CacheConfig([FullAttention(2, 8)], 30, 3, 40, block_size=4)


@pytest.fixture(autouse=True)
def on_a_small_card(monkeypatch):
    """The interpreter runs a kernel's programs one by one, and a large card gets many."""
    monkeypatch.setitem(platforms.DEVICES, "h100", platforms.gpu("NVIDIA small", "9.0", 2))
    platforms.pretend_to_be_on("h100", monkeypatch)
    strays = platforms.interpret_gpu_kernels(monkeypatch)
    yield
    jax.effects_barrier()
    assert strays == []


def kernel_over(config, group=2):
    bare = Bare(config, "h100", group)
    bare.poison()
    return bare


def test_mixed_steps_of_long_rows_that_are_split_and_merged():
    bare = kernel_over(LONG, group=3)
    for counts in [299, 0, 1], [290, 2, 8], [1, 1, 298], [0, 0, 0], [300, 0, 0], [1, 1, 1]:
        bare.feed(counts, (300,), backend="pallas")


def test_chunks_in_one_traced_layer_with_a_soft_cap():
    layers = [ChunkedAttention(1, 16, 203), ChunkedAttention(1, 16, 1)]
    bare = kernel_over(dataclasses.replace(LONG, layers=layers), group=1)
    for counts in [140, 0, 1], [62, 140, 8], [1, 64, 140], [140, 1, 0]:
        bare.feed(counts, (3, 140), backend="pallas", soft_cap=2.0)


def test_a_nan_reaches_exactly_the_queries_that_see_it():
    def spoil(q, k, v):
        q[0, 1, 0, 0], v[0, 4, 1, 2], k[1, 5, 0, 7] = np.nan, np.inf, -np.inf
        return q, k, v

    def huge(q, k, v):
        return q * 0, k, np.full_like(v, 3e38)

    bare = kernel_over(SHORT)
    bare.feed([7, 6, 0], (3, 7), spoil, backend="pallas")
    bare.feed([7, 0, 5], (3, 7), backend="pallas")
    kernel_over(SHORT).feed([7, 7, 7], (3, 7), huge, atol=3e33, backend="pallas")


@pytest.mark.parametrize(
    ("dtype", "q_dtype", "atol", "in_pairs"),
    [
        (jnp.bfloat16, jnp.bfloat16, 4e-2, False),
        slow(jnp.float16, jnp.float16, 5e-3, False),
        (jnp.int8, jnp.bfloat16, 5e-2, True),
        slow(jnp.float8_e4m3fn, jnp.float32, 0.2, False),
    ],
)
def test_narrow_pools_of_layers_that_differ_in_shape(dtype, q_dtype, atol, in_pairs, monkeypatch):
    if in_pairs:  # As in a pool of 2 to 4 GiB.
        monkeypatch.setattr(pallas_gpu, "UNREACHABLE_BYTES", range(2**31))
    layers = [SlidingWindow(3, 6, 5), LatentAttention(20, 4)]
    bare = kernel_over(dataclasses.replace(SHORT, layers=layers, num_blocks=60, dtype=dtype))
    for counts in [7, 2, 0], [7, 1, 6]:
        bare.feed(counts, (3, 7), lambda q, *kv: (q.astype(q_dtype), *kv), atol, "pallas")


def test_every_float8_is_read_exactly():
    from jaxkv.attention.gpu.kernels import _from_8_bits

    bits = np.arange(256, dtype=np.uint8)[None]
    want = bits.view(jnp.float8_e4m3fn).astype(np.float32)
    for words in bits.view(np.int8), bits.view(np.int16):
        got = np.asarray(_from_8_bits(jnp.asarray(words), jnp.float8_e4m3fn))
        np.testing.assert_array_equal(got[np.isfinite(want)], want[np.isfinite(want)])


@pytest.mark.slow
def test_sinks_lse_and_reading_alone_on_a_mesh():
    mesh = jax.make_mesh((min(jax.device_count(), 2),), ("model",))
    session = Session(dataclasses.replace(SHORT, max_seqs=2), mesh=mesh)
    assert jaxkv.attention_backend(session.cache) == "pallas"
    session.open([5, 2], (2, 5))
    q, k, v = session.draw(0, (2, 5))
    session.attend(0, q, k, v, sinks=np.float32([0, 1, -2, -np.inf]), return_lse=True)
    session.attend(0, -q)

    # A row that is released with its step open has no blocks left to read.
    cache = jaxkv.release(session.cache, [0])
    y, before = (jaxkv.attend(x, session.step, 0, -q)[1] for x in (cache, session.cache))
    assert np.isnan(np.asarray(y)[0]).all()
    np.testing.assert_array_equal(np.asarray(y)[1], np.asarray(before)[1])


@pytest.mark.slow
def test_generate_gives_the_greedy_tokens():
    model, cache = tiny.decoder(), jaxkv.init(tiny.CONFIG)
    assert jaxkv.attention_backend(cache) == "pallas"
    cache, out = tiny.generate(model, cache)
    tiny.assert_greedy(model, tiny.PROMPTS, out.tokens)
    jaxkv.check(cache)


@pytest.mark.parametrize(
    ("device", "spec", "why"),
    [
        ("h100", FullAttention(2, 8), r"^pallas, .*NVIDIA small.* no score_mod\.$"),
        ("h100", FullAttention(1, 1024), "^portable.* at most 512 features, got 1024"),
        ("gpu", FullAttention(2, 8), r"^portable.* 8\.0 or later, got Tesla T4 \(7\.5\)"),
        ("cpu", FullAttention(2, 8), "^portable.* made for a CPU"),
        ("tpu", jaxkv.LatentAttention(64, 8), r"^portable[^;]* K and V in all layers\.$"),
        ("h100", jaxkv.RecurrentState(jax.ShapeDtypeStruct((4,), "float32")), "no attention"),
    ],
)
def test_a_user_can_ask_why(device, spec, why, monkeypatch):
    platforms.pretend_to_be_on(device, monkeypatch)
    cache = jax.eval_shape(lambda: jaxkv.init(dataclasses.replace(SHORT, layers=[spec])))
    explanation = jaxkv.explain_backend(cache)
    assert re.search(why, explanation) and explanation.startswith(jaxkv.attention_backend(cache))


def test_a_jax_without_triton_takes_the_portable_path(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax.experimental.pallas.triton", None)
    cache = jax.eval_shape(lambda: jaxkv.init(SHORT))
    assert re.match("portable.* Triton backend, which JAX .* lacks", jaxkv.explain_backend(cache))


@pytest.mark.parametrize(("known", "start"), [("H100", "pallas"), (None, "portable.* not know")])
def test_a_jax_with_a_list_of_cards_is_asked_for_this_one(known, start, monkeypatch):
    importlib.import_module("jax.experimental.pallas.triton")
    cards = SimpleNamespace(gpu_version_from_device_kind=lambda kind: known)
    monkeypatch.setitem(sys.modules, "jax._src.pallas.triton.gpu_info", cards)
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 0))
    assert re.match(start, jaxkv.explain_backend(jax.eval_shape(lambda: jaxkv.init(SHORT))))


def test_a_capable_card_says_once_that_it_takes_the_portable_path():
    backends._warn_once.cache_clear()
    cache, x = jax.eval_shape(lambda: jaxkv.init(LONG)), np.zeros((1, 1, 2, 24), np.float32)

    def attend(cache, **options):
        step = jaxkv.allocate(cache, [0], [[1]], [1])
        return jaxkv.attend(*step, 0, x, x, x, score_mod=lambda score, *_: score, **options)

    with warnings.catch_warnings(record=True, action="always") as caught:
        jax.eval_shape(functools.partial(attend, backend="portable"), cache)
        assert not caught
        for scale in 1.0, 2.0:
            jax.eval_shape(functools.partial(attend, scale=scale), cache)
    (message,) = (str(each.message) for each in caught)
    assert re.search("portable path on this NVIDIA .* it takes no score_mod", message)


@pytest.mark.parametrize("backend", ["pallas", "portable"])
def test_no_float_is_added_in_an_order_that_a_gpu_could_vary(backend):
    cache, rows = jax.eval_shape(lambda: jaxkv.init(LONG)), np.arange(3)
    _, step = jax.eval_shape(jaxkv.allocate, cache, rows, np.zeros(300, int), rows)
    x = np.zeros((300, 2, 24), np.float32)
    attend = jax.make_jaxpr(lambda *both: jaxkv.attend(*both, 0, x, x, x, backend=backend))
    program = str(attend(cache, step))
    assert "scatter[" in program and not re.search("scatter.add|atomic", program)


def test_short_rows_are_split_into_no_more_pieces_than_they_have_kv_chunks(monkeypatch):
    """Each piece takes fresh memory, and a large card would ask for hundreds."""
    monkeypatch.setitem(platforms.DEVICES, "h100", platforms.gpu("NVIDIA large", "9.0", 132))
    blockings = []

    def attend_tiles(blocking, *arguments):
        blockings.append(blocking)
        return arguments[-1]

    def decode():
        cache, step = jaxkv.allocate(jaxkv.init(SHORT), [0, 1, 2], [[0]] * 3, [1] * 3)
        return jaxkv.attend(cache, step, 0, *[jnp.zeros((3, 1, 2, 8))] * 3, backend="pallas")

    monkeypatch.setattr("jaxkv.attention.gpu.kernels.attend_tiles", attend_tiles)
    jax.eval_shape(decode)
    assert [blocking.extra_pieces for blocking in blockings] == [3]


@pytest.mark.slow
def test_bidirectional_runs_that_span_tiles_and_pieces():
    assert_runs_see_each_other("pallas")
