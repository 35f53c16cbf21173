"""Compiles for TPU with the real compiler, and no TPU. `.ci/tpu` provides the environment.

By default, a selection of cases runs on the first layers of each model. JAXKV_TPU=all takes every
combination, and JAXKV_TPU=deep the whole models. JAXKV_TPU=lower needs no libtpu: it only lowers
every combination, so it shows neither the compiler's refusals nor its copies.
"""

import itertools
import math
import os
import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding

import jaxkv
from benchmarks.gpu_models import in_format
from jaxkv import FullAttention, SlidingWindow
from jaxkv.models import DecoderConfig
from jaxkv.models.sharding import weight_shardings
from tests.accelerators.lowering import lowered_for_tpu
from tests.accelerators.programs import (
    COMPACT,
    PROGRAMS,
    SHALLOW,
    abstract_model,
    experts_layer,
    ints,
    published_model,
    run_experts,
)

MODE = os.environ.get("JAXKV_TPU")
TAKES_ALL = MODE in ("all", "lower")
pytestmark = pytest.mark.skipif(MODE is None, reason="needs the TPU compiler: run .ci/tpu")

# JAX's name for each chip, and the topology of four of them.
CHIPS = {
    "v4": ("TPU v4", "v4:2x2x1"),
    "v5e": ("TPU v5 lite", "v5e:2x2"),
    "v6e": ("TPU v6 lite", "v6e:2x2"),
}


def in_all(*cases):
    """Cases that the default selection leaves out."""
    return cases if TAKES_ALL else ()


# vocab_size, hidden_size, mlp_size, num_heads, layers, backend
MODELS = {
    "smollm2": (49_152, 576, 1536, 9, [FullAttention(3, 64)] * 30, "pallas"),
    "llama3_1b": (128_256, 2048, 8192, 32, [FullAttention(8, 64)] * 16, "pallas"),
    "gemma2_2b": (
        256_000,
        2304,
        9216,
        8,
        [SlidingWindow(4, 256, 4096), FullAttention(4, 256)] * 13,
        "pallas",
    ),
    "llama3_8b": (128_256, 4096, 14_336, 32, [FullAttention(8, 128)] * 32, "pallas"),
    "mixed": (
        32_000,
        1024,
        2048,
        8,
        [SlidingWindow(4, 128, 512), FullAttention(4, 128)] * 6,
        "pallas",
    ),
}
CASES = {
    "all": list(itertools.product(MODELS, PROGRAMS, ["v5e", "v6e"], [1, 4])),
    "deep": list(itertools.product(MODELS, ["decode", "generate"], ["v5e"], [4])),
}.get("all" if TAKES_ALL else MODE) or [
    ("smollm2", "decode", "v5e", 4),
    ("smollm2", "prefill", "v6e", 1),
    ("llama3_8b", "decode", "v6e", 1),
    ("mixed", "functions", "v5e", 1),
    ("mixed", "generate", "v6e", 4),
]


@pytest.fixture
def mesh_of(monkeypatch, optimized):
    """Gives a mesh of so many chips. New caches are then made for that chip."""

    def mesh_of(chip, chips):
        kind, topology = CHIPS[chip]
        device = SimpleNamespace(platform="tpu", device_kind=kind)
        monkeypatch.setattr("jaxkv.placement.device_of", lambda _: device)
        if MODE == "lower":
            devices = jax.devices("cpu")
        else:
            devices = topologies.get_topology_desc(topology, "tpu").devices
        return Mesh(np.array(devices[:chips]), ("model",))

    return mesh_of


def placed(tree, shardings):
    def place(sharding, part):
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), part
        )

    return jax.tree.map(place, shardings, tree)


def whole(tree, mesh):
    return placed(tree, NamedSharding(mesh, jax.P()))


def abstract_cache(layers, mesh, dtype=jnp.bfloat16, **sizes):
    """A pool of 1 GiB: the compiler copies small ones without reporting it."""
    sizes = {"max_seqs": 8, "max_seq_len": 4096} | sizes
    config = jaxkv.CacheConfig.for_memory(2**30, layers, dtype=dtype, **sizes)
    paged = next(spec for spec in layers if not isinstance(spec, jaxkv.RecurrentState))
    axis = None if paged.page_shape.heads % mesh.size else "model"
    options = {"mesh": mesh, "head_axis": axis} if mesh.size > 1 else {}
    cache = jax.eval_shape(lambda: jaxkv.init(config, **options))
    pages = jax.tree.map(
        lambda heads, x: placed(x, NamedSharding(mesh, cache.placement.split_at(heads))),
        cache.pages.head_axes,
        cache.pages,
    )
    return whole(cache, mesh).replace(pages=pages)


def compile_in_place(function, mesh, cache, *arguments):
    """The program's text, after checking that no chip copies its pages or lays them out anew."""
    jitted = jax.jit(function, donate_argnums=0)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        if MODE == "lower":
            return lowered_for_tpu(cache.placement.chip.kind, jitted, cache, *arguments)
        compiled = jitted.lower(cache, *arguments).compile()
    memory, text = compiled.memory_analysis(), compiled.as_text()
    pools = jax.tree.leaves((cache.pages, cache.states and cache.states.arrays))
    share = sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in pools)
    assert memory.alias_size_in_bytes >= share
    assert memory.temp_size_in_bytes < share
    for pool in pools:
        shape = pool.sharding.shard_shape(pool.shape)
        for sizes in re.findall(r"= \w+\[([\d,]+)\]\S* (?:copy|transpose|reshape)\(", text):
            assert math.prod(map(int, sizes.split(","))) != math.prod(shape)
        orders = re.findall(rf"\[{','.join(map(str, shape))}\]\{{([\d,]+)", text)
        assert len(set(orders)) == 1
    out = compiled.output_shardings[0].pages.values
    assert out.is_equivalent_to(cache.pages.values.sharding, cache.pages.values.ndim)
    return text


@pytest.mark.parametrize(("name", "program", "chip", "chips"), CASES)
def test_a_model_compiles_with_its_pool_in_place(name, program, chip, chips, mesh_of):
    *sizes, layers, backend = MODELS[name]
    layers = layers if MODE == "deep" else layers[:2]
    fields = dict(zip(["vocab_size", "hidden_size", "mlp_size", "num_heads"], sizes, strict=True))
    model = abstract_model(DecoderConfig(layers=layers, **fields), jnp.bfloat16)
    mesh = mesh_of(chip, chips)
    model, cache = placed(model, weight_shardings(model, mesh)), abstract_cache(layers, mesh)
    function, arguments = PROGRAMS[program]
    text = compile_in_place(function, mesh, cache, model, *whole(arguments, mesh))
    assert jaxkv.attention_backend(cache) == backend
    assert ("tpu_custom_call" in text) == (backend == "pallas" and program != "functions")


def test_compact_compiles_with_the_pool_in_place(mesh_of):
    mesh, (function, arguments) = mesh_of("v5e", 1), COMPACT
    cache = abstract_cache([jaxkv.FullAttention(4, 128)] * 4, mesh)
    assert "scatter" in compile_in_place(function, mesh, cache, None, *whole(arguments, mesh))


@pytest.mark.parametrize("program", ["decode", "packed"])
@pytest.mark.parametrize("name", SHALLOW)
def test_a_published_model_compiles_with_its_pools_in_place(name, program, mesh_of):
    mesh, (function, arguments) = mesh_of("v5e", 1), PROGRAMS[program]
    model = published_model(name, whole=MODE in ("deep", "lower"))
    cache = abstract_cache(model.config.layers, mesh)
    text = compile_in_place(function, mesh, cache, *whole((model, *arguments), mesh))
    assert ("tpu_custom_call" in text) == (jaxkv.attention_backend(cache) == "pallas")


@pytest.mark.parametrize("format", ["int8", "int4", "mxfp4"])
def test_quantised_experts_are_widened_one_at_a_time(format, mesh_of):
    x, model = experts_layer(64)
    x, model = whole((x, in_format(model, format)), mesh_of("v5e", 1))
    if MODE == "lower":
        assert "stablehlo.while" in lowered_for_tpu(CHIPS["v5e"][0], jax.jit(run_experts), x, model)
    else:
        memory = jax.jit(run_experts).lower(x, model).compile().memory_analysis()
        assert memory.temp_size_in_bytes < model.blocks[0].mlp.up_proj.weight.size / 4


def test_experts_are_ragged_products_that_copy_no_weight(mesh_of):
    x, model = whole(experts_layer(64), mesh_of("v5e", 1))
    if MODE == "lower":
        text = lowered_for_tpu(CHIPS["v5e"][0], jax.jit(run_experts), x, model)
        assert "ragged_dot" in text and "stablehlo.while" not in text
    else:
        memory = jax.jit(run_experts).lower(x, model).compile().memory_analysis()
        assert memory.temp_size_in_bytes < 2 * model.blocks[0].mlp.up_proj.weight.size


@pytest.mark.parametrize(
    ("heads", "spec", "dtype", "chips", "sizes"),
    [
        (32, FullAttention(8, 128), jnp.int8, 1, {}),
        (28, FullAttention(4, 128), jnp.bfloat16, 4, {"max_seqs": 24, "max_seq_len": 2**17}),
        (8, FullAttention(1, 256), jnp.bfloat16, 4, {}),  # Each chip has a copy of the KV head.
        (32, FullAttention(32, 128), jnp.float32, 1, {"block_size": 128}),
        *in_all(
            (32, FullAttention(8, 128), jnp.float8_e4m3fn, 4, {}),
            (32, FullAttention(8, 128), jnp.bfloat16, 1, {"max_seqs": 64, "max_seq_len": 2**17}),
            (32, FullAttention(8, 128), jnp.bfloat16, 1, {"block_size": 2048}),
        ),
    ],
)
def test_attend_alone_is_in_place_and_adds_no_collective(heads, spec, dtype, chips, sizes, mesh_of):
    mesh = mesh_of("v5e", chips)
    cache = abstract_cache([spec], mesh, dtype, **sizes)
    rows = np.arange(cache.config.max_seqs)
    _, step = jax.eval_shape(jaxkv.allocate, cache, rows, rows[:, None], rows)

    def by_head(count):
        split = NamedSharding(mesh, jax.P(None, None, None if count % chips else "model"))
        return jax.ShapeDtypeStruct(
            (len(rows), 1, count, spec.head_dim), "bfloat16", sharding=split
        )

    q, k = by_head(heads), by_head(spec.num_kv_heads)

    def attend(cache, step, q, k):
        return jaxkv.attend(cache, step, 0, q, k, -k, soft_cap=30.0)

    text = compile_in_place(attend, mesh, cache, whole(step, mesh), q, k)
    assert not re.findall(r"all-(?:gather|reduce|to-all)|collective-permute", text)


@pytest.mark.skipif(not TAKES_ALL, reason="needs JAXKV_TPU=all")
@pytest.mark.parametrize("shape", [(8, 1), (1, 512)], ids=["decode", "prefill"])
@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(
    ("heads", "spec", "dtype", "q_dtype", "precision"),
    [
        (9, FullAttention(3, 64), jnp.float32, jnp.float32, None),
        (15, FullAttention(5, 64), jnp.bfloat16, jnp.bfloat16, None),
        (14, FullAttention(2, 64), jnp.bfloat16, jnp.bfloat16, None),
        (32, FullAttention(32, 96), jnp.bfloat16, jnp.bfloat16, None),
        (12, FullAttention(2, 128), jnp.bfloat16, jnp.bfloat16, None),
        (40, FullAttention(10, 128), jnp.bfloat16, jnp.bfloat16, None),
        (4, SlidingWindow(1, 256, 512), jnp.bfloat16, jnp.bfloat16, None),
        (8, FullAttention(2, 256), jnp.bfloat16, jnp.float32, "highest"),
        (32, FullAttention(8, 128), jnp.float32, jnp.float32, "high"),
        (32, FullAttention(8, 128), jnp.float32, jnp.bfloat16, "highest"),
        (32, FullAttention(8, 128), jnp.bfloat16, jnp.float32, None),
        (32, FullAttention(8, 128), jnp.bfloat16, jnp.float32, "highest"),
        (32, FullAttention(8, 128), jnp.bfloat16, jnp.bfloat16, "highest"),
    ],
)
def test_the_kernel_serves_a_layer_that_writes_and_one_that_only_reads(
    heads, spec, dtype, q_dtype, precision, chip, shape, mesh_of
):
    mesh = mesh_of(chip, 1)
    cache, rows = abstract_cache([spec], mesh, dtype), ints(shape[0])
    _, step = jax.eval_shape(jaxkv.allocate, cache, rows, ints(*shape), rows)
    q, k = (
        jax.ShapeDtypeStruct((*shape, count, spec.head_dim), q_dtype)
        for count in (heads, spec.num_kv_heads)
    )

    def attend_twice(cache, step, q, k):
        cache, y = jaxkv.attend(cache, step, 0, q, k, -k, backend="pallas")
        return jaxkv.attend(cache, step, 0, y, backend="pallas")

    with jax.default_matmul_precision(precision):
        text = compile_in_place(attend_twice, mesh, cache, *whole((step, q, k), mesh))
    assert "tpu_custom_call" in text


@pytest.mark.parametrize(
    ("spec", "dtype", "chip", "chips"),
    [
        (jaxkv.LatentAttention(512, 64), jnp.bfloat16, "v5e", 1),
        (jaxkv.ChunkedAttention(4, 128, 512), jnp.bfloat16, "v5e", 4),
        *in_all(
            (jaxkv.LatentAttention(512, 64), jnp.bfloat16, "v6e", 4),
            (jaxkv.ChunkedAttention(8, 64, 512), jnp.bfloat16, "v6e", 1),
            (jaxkv.ChunkedAttention(4, 128, 512), jnp.int8, "v6e", 1),
            (FullAttention(2, 256), jnp.bfloat16, "v6e", 1),
        ),
    ],
)
def test_latent_chunked_and_recurrent_layers_are_in_place(spec, dtype, chip, chips, mesh_of):
    shapes = {"delta": ((16, 128, 128), jnp.float32), "conv": ((3, 6144), jnp.bfloat16)}
    state = jaxkv.RecurrentState({name: jax.ShapeDtypeStruct(*x) for name, x in shapes.items()})
    mesh = mesh_of(chip, chips)
    cache = abstract_cache([spec, state, state], mesh, dtype, num_checkpoints=200)

    def cell(state, x):
        window = jnp.concatenate([state["conv"], jnp.resize(x, (1, 6144))])
        delta = 0.9 * state["delta"] + jnp.resize(window.sum(0), (16, 128, 1)).astype(jnp.float32)
        return {"delta": delta, "conv": window[1:]}, jnp.resize(delta.sum(1), x.shape).astype(
            x.dtype
        )

    def life(cache, seqs, prompts, q):
        cache, _ = jaxkv.admit(cache, seqs, prompts, seqs)
        cache, step = jaxkv.allocate(cache, seqs, prompts[:, :1], seqs)
        for layer in 1, 2:
            cache, q = jaxkv.recur(cache, step, layer, cell, q)
        k = q[:, :, : spec.page_shape.heads]
        cache, y = jaxkv.attend(
            cache, step, 0, q, k, k if spec.takes_values else None, sinks=q[0, 0, :, 0]
        )
        return jaxkv.fork(jaxkv.commit(cache, step), seqs, seqs + 1)[0], y

    q = jax.ShapeDtypeStruct((4, 1, 16, spec.query_dim), jnp.bfloat16)
    compile_in_place(life, mesh, cache, *whole((ints(4), ints(4, 64), q), mesh))
