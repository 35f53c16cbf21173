"""The TPU kernel on what it is fed. Off a TPU, Pallas's interpreter runs it."""

import dataclasses
import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import ragged_paged_attention as upstream

import jaxkv
from jaxkv import CacheConfig, ChunkedAttention, FullAttention, LatentAttention, SlidingWindow
from jaxkv.attention import (
    AttentionOptions,
    block_shape,
    choose_backend,
    copy_blocks,
    empty_pages,
    export_blocks,
    import_blocks,
)
from jaxkv.attention.tpu import backend as pallas_tpu
from jaxkv.attention.tpu import kernel as tpu_kernel
from jaxkv.placement import Chip, Placement
from tests.accelerators.lowering import lowered_for_tpu
from tests.attention.oracle import Bare, Session, pages_for
from tests.marks import slow
from tests.platforms import pretend_to_be_on

CONFIG = CacheConfig([FullAttention(2, 128), SlidingWindow(2, 128, 6)], 48, 3, 32, block_size=4)


def chosen(wanted, pages, **options):
    return choose_backend(wanted, pages, pages.config.layers, AttentionOptions(1.0, **options)).name


class Loaded:
    """A reference's value, with those of its methods that the kernel calls on K and V."""

    def __init__(self, value):
        self.value, self.dtype = value, value.dtype

    def __getitem__(self, index):
        return self.value[index]

    def reshape(self, *shape):
        return Loaded(self.value.reshape(shape))

    def bitcast(self, dtype):
        return Loaded(pltpu.bitcast(self.value, dtype))


@pytest.fixture
def interpreted(monkeypatch):
    if jax.default_backend() == "tpu":
        yield
        return

    def store(ref, value, mask):
        ref[...] = jnp.where(mask, value, ref[...])

    # The interpreter can neither reshape nor bitcast a reference, nor mask a store into a part.
    monkeypatch.setattr(pltpu, "store", store)
    copy = upstream.kernel.MultiPageAsyncCopyDescriptor
    monkeypatch.setattr(copy, "wait", lambda self, wait=copy.wait: Loaded(wait(self)[...]))
    # Its callbacks share state, and only a CPU runs them in order.
    with pltpu.force_tpu_interpret_mode(), jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture
def kernel_alone(monkeypatch, interpreted):
    """Without the second pass, which would hide a NaN that a bad table let in."""
    monkeypatch.setattr(pallas_tpu, "_redo_nonfinite_rows", lambda *arguments: arguments[-1])
    monkeypatch.setattr(tpu_kernel, "_MOST_PAGES", 2)


@pytest.mark.usefixtures("kernel_alone")
def test_mixed_steps_with_empty_rows_over_a_poisoned_pool():
    bare = Bare(CONFIG, "tpu")
    bare.poison()
    for counts in [9, 0, 3], [0, 1, 11], [0, 0, 0], [1, 5, 1]:
        bare.feed(counts, (12,), backend="pallas", soft_cap=3.0)


def rounded(*dtypes):
    """An edit that rounds q, k and v, so that the oracle sees what the pool holds."""
    return lambda *qkv: [x.astype(dtype) for x, dtype in zip(qkv, dtypes, strict=True)]


@pytest.mark.usefixtures("kernel_alone")
@pytest.mark.parametrize(
    ("spec", "group", "q_dtype", "atol"),
    [
        (FullAttention(5, 64), 3, jnp.float32, 2e-5),  # Three slabs, the last half empty.
        slow(SlidingWindow(2, 256, 6), 1, jnp.bfloat16, 2e-2),
    ],
)
def test_heads_of_other_widths_are_folded_into_rows(spec, group, q_dtype, atol):
    bare = Bare(dataclasses.replace(CONFIG, layers=[spec], dtype=jnp.bfloat16), "tpu", group)
    bare.poison()
    edit = rounded(q_dtype, jnp.bfloat16, jnp.bfloat16)
    with jax.default_matmul_precision("highest"):
        for counts in [9, 0, 3], [1, 2, 0]:
            bare.feed(counts, (12,), edit, atol, backend="pallas")


@pytest.mark.usefixtures("kernel_alone")
def test_rows_whose_tables_do_not_fit_at_once_take_several_calls(monkeypatch):
    monkeypatch.setattr(tpu_kernel, "TABLE_ENTRIES", 2 * 128)
    bare = Bare(CacheConfig([FullAttention(1, 96)], 20, 5, 16, block_size=4), "tpu")
    bare.poison()
    for counts in [2, 1, 4, 3, 1], [0, 4, 0, 2, 1], [0] * 5:
        bare.feed(counts, (5, 4), backend="pallas")


@pytest.mark.usefixtures("kernel_alone")
def test_a_layer_that_only_reads_sees_what_the_step_wrote(monkeypatch):
    pretend_to_be_on("tpu", monkeypatch)
    session = Session(dataclasses.replace(CONFIG, layers=[FullAttention(2, 64)]))
    assert jaxkv.attention_backend(session.cache) == "pallas"
    session.open([9, 0, 3], (12,))
    session.attend(0, *session.draw(0, (12,)))
    session.attend(0, session.draw(0, (12,))[0])


@pytest.mark.usefixtures("interpreted")
def test_a_nan_reaches_exactly_the_queries_that_see_it():
    """The spoilt head shares its lanes with another, which must stay finite."""

    def spoil(q, k, v):
        v[0, 4, 1, 2] = np.inf
        return q, k, v

    bare = Bare(dataclasses.replace(CONFIG, layers=[SlidingWindow(3, 64, 6)]), "tpu", group=1)
    bare.poison()
    bare.feed([6, 0, 2], (3, 6), spoil, backend="pallas")
    bare.feed([6, 3, 0], (3, 6), backend="pallas")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"layers": [FullAttention(1, 64)]}, "pad 1 KV heads of 64 on each device by 100%"),
        ({"layers": [FullAttention(2, 256)]}, "at most 128 in float32, got 256"),
        ({"layers": [FullAttention(2, 512)], "dtype": jnp.bfloat16}, "at most 256 in bfloat16"),
        ({"block_size": 4096}, "block_size of at most 2048, got 4096"),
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


def test_the_kernel_is_picked_on_a_tpu_of_v4_or_later():
    tpu, gpu = (jax.eval_shape(lambda p=p: pages_for(p, CONFIG)) for p in ("tpu", "gpu"))
    assert [chosen(b, tpu) for b in ("auto", "portable")] == ["pallas", "portable"]
    assert chosen("auto", gpu) == "portable"
    with pytest.raises(ValueError, match="compute capability"):
        chosen("pallas", gpu)
    old = jax.eval_shape(lambda: empty_pages(CONFIG, Placement("tpu", chip=Chip("TPU v3"))))
    with pytest.raises(ValueError, match="v4 or later, got a TPU v3"):
        chosen("pallas", old)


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
    assert (
        choose_backend("auto", bare.pages, config.layers[:1], AttentionOptions(1.0)).name
        == "pallas"
    )
    assert chosen("auto", bare.pages) == "portable"
    for counts in [9, 0, 3], [1, 5, 4]:
        bare.feed(counts, (12,), backend="auto")


@pytest.mark.parametrize(
    ("heads", "head_dim", "stored"),
    [(8, 64, 512), (3, 64, 256), (3, 128, 384), (4, 96, 512), (4, 256, 1024), (1, 64, 64)],
)
def test_the_size_of_a_pool_counts_its_padding(heads, head_dim, stored, monkeypatch):
    pretend_to_be_on("tpu", monkeypatch)
    layers = [FullAttention(heads, head_dim)]
    config = CacheConfig.for_memory(2**20, layers, 2, 64, dtype=jnp.bfloat16)
    values = jax.eval_shape(lambda: jaxkv.init(config)).pages.values
    assert config.block_bytes == 16 * 2 * stored * 2
    assert 2**20 - config.block_bytes < 2 * values.size == config.pool_bytes <= 2**20


def test_a_mesh_adds_no_padding_that_the_size_leaves_out(monkeypatch):
    pretend_to_be_on("tpu", monkeypatch)
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("model",))
    for heads, backend in (4, "pallas"), (6, "portable"):
        config = dataclasses.replace(CONFIG, layers=[FullAttention(heads, 64)])
        cache = jax.eval_shape(lambda config=config: jaxkv.init(config, mesh=mesh))
        assert jaxkv.attention_backend(cache) == backend
        assert 4 * cache.pages.values.size == config.pool_bytes


def test_saved_blocks_move_into_and_out_of_padded_slabs():
    config = dataclasses.replace(CONFIG, layers=[FullAttention(5, 64)])
    spec = config.layers[0]
    kv = np.random.default_rng(0).standard_normal((2, *block_shape(config, spec)), np.float32)

    @jax.jit
    def move(pages, kv, first, copies, read):
        pages = copy_blocks(import_blocks(pages, spec, first, kv, None), first, copies)
        return export_blocks(pages, spec, read)[0]

    blocks = np.int32([[7, 2], [1, -1], [1, 2]])
    np.testing.assert_array_equal(move(pages_for("tpu", config), kv, *blocks), kv)


def lowered_attend(monkeypatch, kind, config, q_dtype, heads):
    """The text of a decode step's attention on a layer that only reads, lowered for a TPU."""
    device = SimpleNamespace(platform="tpu", device_kind=kind)
    monkeypatch.setattr("jaxkv.placement.device_of", lambda _: device)
    cache, rows = jax.eval_shape(lambda: jaxkv.init(config)), np.arange(config.max_seqs)
    _, step = jax.eval_shape(jaxkv.allocate, cache, rows, rows[:, None], rows)
    q = jax.ShapeDtypeStruct((len(rows), 1, heads, config.layers[0].head_dim), q_dtype)
    attend = jax.jit(lambda *arguments: jaxkv.attend(*arguments[:2], 0, arguments[2]))
    return lowered_for_tpu(kind, attend, cache, step, q)


@pytest.mark.parametrize(
    ("kind", "precision", "q_dtype", "operands", "vmem_mib"),
    [
        ("TPU v6 lite", "high", jnp.float32, "highest", 64),
        ("TPU v4", "highest", jnp.bfloat16, "default", 16),
    ],
)
def test_it_lowers_at_any_precision_within_the_chips_memory(
    kind, precision, q_dtype, operands, vmem_mib, monkeypatch
):
    calls = []

    def kernel(q, *arrays, kernel=upstream.ragged_paged_attention, **options):
        calls.append((jax.default_matmul_precision.value, q.shape[1], options["k_scale"]))
        return kernel(q, *arrays, **options)

    monkeypatch.setattr(upstream, "ragged_paged_attention", kernel)
    config = dataclasses.replace(CONFIG, layers=[FullAttention(3, 64)], dtype=jnp.bfloat16)
    with jax.default_matmul_precision(precision):
        text = lowered_attend(monkeypatch, kind, config, q_dtype, heads=9)
    # Precise products take float32 alone, and only a scale makes the kernel widen K and V.
    assert calls == [(operands, 16, 1.0 if operands == "highest" else None)]
    assert re.search(rf"tpu_custom_call.*size\\22: ?{vmem_mib * 2**20}\b", text)
