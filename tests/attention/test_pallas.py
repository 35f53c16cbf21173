"""The TPU kernel on what it is fed. Off a TPU, Pallas's interpreter runs it."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import ragged_paged_attention as upstream

from jaxkv import CacheConfig, ChunkedAttention, FullAttention, LatentAttention, SlidingWindow
from jaxkv.attention import Options, choose_backend, pallas_tpu
from tests.attention.oracle import Bare, pages_for

CONFIG = CacheConfig([FullAttention(2, 128), SlidingWindow(2, 128, 6)], 48, 3, 32, block_size=4)


def chosen(wanted, pages, **options):
    return choose_backend(wanted, pages, pages.config.layers, Options(1.0, **options)).name


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    if jax.default_backend() == "tpu":
        yield
        return

    def store(ref, value, mask):
        ref[...] = jnp.where(mask, value, ref[...])

    # The interpreter can neither reshape a reference nor mask a store into a part of one.
    monkeypatch.setattr(pltpu, "store", store)
    copy = upstream.kernel.MultiPageAsyncCopyDescriptor
    monkeypatch.setattr(copy, "wait", lambda self, wait=copy.wait: wait(self)[...])
    with pltpu.force_tpu_interpret_mode():
        yield


@pytest.fixture
def kernel_alone(monkeypatch):
    """Without the second pass, which would hide a NaN that a bad table let in."""
    monkeypatch.setattr(pallas_tpu, "_mended", lambda *arguments: arguments[-1])
    monkeypatch.setattr(pallas_tpu, "_MOST_PAGES", 2)


@pytest.mark.usefixtures("kernel_alone")
def test_mixed_steps_with_empty_rows_over_a_poisoned_pool():
    bare = Bare(CONFIG, "tpu")
    bare.poison()
    for counts in [9, 0, 3], [0, 1, 11], [0, 0, 0], [1, 5, 1]:
        bare.feed(counts, (12,), backend="pallas", soft_cap=3.0)


def test_a_nan_reaches_exactly_the_queries_that_see_it():
    def spoil(q, k, v):
        v[0, 4, 1, 2] = np.inf
        return q, k, v

    bare = Bare(dataclasses.replace(CONFIG, layers=CONFIG.layers[1:]), "tpu", group=1)
    bare.poison()
    bare.feed([6, 0, 2], (3, 6), spoil, backend="pallas")
    bare.feed([6, 3, 0], (3, 6), backend="pallas")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"layers": [FullAttention(3, 128)]}, "KV heads on each device, got 3"),
        ({"layers": [FullAttention(2, 64)]}, "head_dim of 128, got 64"),
        ({"layers": [FullAttention(1, 128), FullAttention(2, 128)]}, "in all layers"),
        ({"layers": [LatentAttention(128, 128)]}, "separate K and V"),
        ({"dtype": jnp.int8}, "float32 or bfloat16, got int8"),
        ({"max_seq_len": 2**20}, "raise block_size"),
    ],
)
def test_forcing_the_kernel_on_a_cache_that_it_cannot_serve_says_why(change, reason):
    pages = jax.eval_shape(lambda: pages_for("tpu", dataclasses.replace(CONFIG, **change)))
    assert chosen("auto", pages) == "portable"
    with pytest.raises(ValueError, match=reason):
        chosen("pallas", pages)


def test_the_kernel_is_picked_on_a_tpu_alone():
    tpu, gpu = (jax.eval_shape(lambda p=p: pages_for(p, CONFIG)) for p in ("tpu", "gpu"))
    assert [chosen(b, tpu) for b in ("auto", "portable")] == ["pallas", "portable"]
    assert chosen("auto", gpu) == "portable"
    with pytest.raises(ValueError, match="made for a GPU"):
        chosen("pallas", gpu)


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"needs_lse": True}, "no log-sum-exp"), ({"score_mod": lambda *_: 0.0}, "no score_mod")],
)
def test_a_call_that_the_kernel_cannot_serve_takes_the_portable_path(options, reason):
    pages = jax.eval_shape(lambda: pages_for("tpu", CONFIG))
    assert chosen("auto", pages, **options) == "portable"
    with pytest.raises(ValueError, match=f"cannot serve this call: .*{reason}"):
        chosen("pallas", pages, **options)


def test_a_chunked_layer_takes_the_portable_path_over_the_kernels_pages():
    config = dataclasses.replace(
        CONFIG, layers=[FullAttention(2, 128), ChunkedAttention(2, 128, 6)]
    )
    bare = Bare(config, "tpu")
    assert choose_backend("auto", bare.pages, config.layers[:1], Options(1.0)).name == "pallas"
    assert chosen("auto", bare.pages) == "portable"
    for counts in [9, 0, 3], [1, 5, 4]:
        bare.feed(counts, (12,), backend="auto")
