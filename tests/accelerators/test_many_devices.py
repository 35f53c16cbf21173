"""Sharded caches, replicas and several processes, on CPU devices."""

import dataclasses
import functools
import json
import math
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, Mesh, NamedSharding

import jaxkv
from jaxkv.attention import block_bytes_on, copy_blocks, export_blocks, import_blocks
from jaxkv.models.sharding import weight_shardings
from tests.accelerators import tiny
from tests.accelerators.programs import PROGRAMS, abstract_model
from tests.attention.oracle import Session
from tests.examples.pages import run_page
from tests.marks import exhaustive, slow
from tests.platforms import pretend_to_be_on

COLLECTIVE = re.compile(r"all-(?:gather|reduce|to-all)|collective-permute|reduce-scatter")


def mesh_of(shape, names=("model",), kind=AxisType.Auto):
    devices = np.array(jax.devices("cpu")[: np.prod(shape)]).reshape(shape)
    return Mesh(devices, names, axis_types=(kind,) * len(names))


def shardings(tree):
    return [x.sharding for x in jax.tree.leaves(tree)]


@pytest.fixture(scope="module")
def model():
    return tiny.decoder()


def test_generate_on_four_devices_gives_one_devices_tokens_and_compiles_once(model, caplog):
    mesh = mesh_of((4,))
    sharded, empty = tiny.sharded(model, mesh), jaxkv.init(tiny.CONFIG, mesh=mesh)
    cache, out = tiny.generate(sharded, empty)
    tiny.assert_greedy(model, tiny.PROMPTS, out.tokens)
    shares = [shard.data.nbytes for shard in cache.pages.values.addressable_shards]
    assert shares == [tiny.CONFIG.pool_bytes // 4] * 4
    assert shardings(cache) == shardings(empty)
    with jax.log_compiles():
        _, warm = tiny.generate(sharded, cache)
    assert "_generate" not in caplog.text
    assert warm.cached.tolist() == [8, 8, 8]
    np.testing.assert_array_equal(warm.tokens, out.tokens)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "jitted"),
    [
        exhaustive(AxisType.Auto, False),
        (AxisType.Explicit, True),
        exhaustive(AxisType.Explicit, False),
    ],
)
def test_attachments_on_a_mesh_give_what_one_device_does(model, kind, jitted):
    mesh, (function, _) = mesh_of((2,), kind=kind), PROGRAMS["attachments"]
    rows, width = tiny.PROMPTS.shape
    arguments = tiny.PROMPTS, np.full(rows, width), np.tile(np.arange(2, 7), (rows, 1))
    _, expected = function(jaxkv.init(tiny.CONFIG), model, *arguments)
    with jax.set_mesh(mesh):
        run, cache = jax.jit(function) if jitted else function, jaxkv.init(tiny.CONFIG, mesh=mesh)
        for _ in range(2):
            cache, out = run(cache, tiny.sharded(model, mesh), *arguments)
            np.testing.assert_array_equal(out.tokens, expected.tokens)
            np.testing.assert_allclose(out.extras, expected.extras, atol=1e-4)
    assert out.cached.tolist() == [8] * rows


@pytest.mark.slow
def test_attend_on_an_explicit_mesh_is_right_and_adds_no_collective():
    mesh = mesh_of((2, 2), ("data", "heads"), AxisType.Explicit)
    layers = [jaxkv.FullAttention(2, 16), jaxkv.SlidingWindow(4, 4, 3)]
    config = dataclasses.replace(tiny.CONFIG, layers=layers, dtype=jnp.int8)
    session = Session(config, mesh=mesh, head_axis="heads")
    before = shardings(session.cache)
    session.feed([5, 2], (2, 5), atol=0.04)
    session.open([3, 5], (2, 5))
    assert shardings(session.cache) == before
    by_head = NamedSharding(mesh, jax.P(None, None, "heads"))
    qkv = jax.device_put(session.draw(1, (2, 5)), by_head)
    lowered = jax.jit(jaxkv.attend, static_argnums=2).lower(session.cache, session.step, 1, *qkv)
    compiled = lowered.compile()
    assert not COLLECTIVE.findall(compiled.as_text())
    assert compiled.output_shardings[1].is_equivalent_to(by_head, 4)


def test_rows_may_be_sharded_but_heads_only_if_the_cache_is():
    mesh = mesh_of((2, 2), ("data", "model"), AxisType.Explicit)
    tokens = jax.device_put(np.ones((2, 3), np.int32), NamedSharding(mesh, jax.P("data")))
    k = jax.device_put(jnp.ones((2, 3, 4, 8)), NamedSharding(mesh, jax.P(None, None, "model")))

    def step(cache, tokens, k):
        return jaxkv.attend(*jaxkv.allocate(cache, [0, 1], tokens, [3, 3]), 0, k, k, k)[1]

    assert jax.eval_shape(step, jaxkv.init(tiny.CONFIG, mesh=mesh), tokens, k).shape == k.shape
    with pytest.raises(ValueError, match="pass mesh= to"):
        jax.eval_shape(step, jaxkv.init(tiny.CONFIG), tokens, k)


def test_blocks_leave_a_sharded_pool_as_they_came():
    config = dataclasses.replace(tiny.CONFIG, dtype=jnp.int8)
    rng, block = np.random.default_rng(0), np.int32([3])
    kv = rng.integers(-127, 127, (1, 1, 2, 4, 4, 8), np.int8)
    scales = rng.random(kv.shape[:-1], np.float32)
    spec = config.layers[0]
    pages = import_blocks(jaxkv.init(config, mesh=mesh_of((2,))).pages, spec, block, kv, scales)
    back = export_blocks(copy_blocks(pages, block, block + 1), spec, block + 1)
    np.testing.assert_array_equal(back[0], kv)
    np.testing.assert_array_equal(back[1], scales)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(("heads", "kv_heads"), [(8, 2), (6, 2), (4, 1), (9, 3)])
def test_few_kv_heads_are_repeated_and_the_queries_are_shared_out(kind, heads, kv_heads, tmp_path):
    mesh, layers = mesh_of((4,), kind=kind), [jaxkv.FullAttention(kv_heads, 8)]
    architecture = dataclasses.replace(tiny.ARCHITECTURE, num_heads=heads, layers=layers)
    model = jaxkv.models.Decoder(architecture, rngs=nnx.Rngs(0))
    sharded = jax.device_put(model, weight_shardings(model, mesh))
    assert sharded.blocks[0].attention.q_proj.weight.sharding.is_fully_replicated == bool(heads % 4)
    config, tokens = model.cache_config(8, 2, 16, 4, jnp.int8), np.arange(9)[None]

    def feed(model, cache, tokens):
        cache, step = jaxkv.allocate(cache, [0], tokens, [tokens.shape[1]])
        cache, logits = model(cache, step)
        return jaxkv.commit(cache, step), np.asarray(logits)

    def admitted(**placement):
        return jaxkv.admit(jaxkv.init(config, **placement), [0], tokens, [9])[0]

    alone, cache = feed(model, admitted(), tokens)[0], feed(sharded, admitted(mesh=mesh), tokens)[0]
    shard = cache.pages.values.addressable_shards[0].data
    assert shard.size == alone.pages.values.size // math.gcd(kv_heads, 4)
    held = sum(leaf.nbytes for leaf in jax.tree.leaves(cache.pages))
    assert block_bytes_on(config, cache.placement) * config.num_blocks == held
    close = functools.partial(np.testing.assert_allclose, atol=0.03, equal_nan=False)
    jax.tree.map(close, jaxkv.read(cache, [0], 0), jaxkv.read(alone, [0], 0))
    close(sharded.forward(tokens), model.forward(tokens), atol=1e-5)

    jaxkv.save(tmp_path / "cache", cache)
    for each, where in (model, None), (sharded, mesh):
        restored = jaxkv.restore(tmp_path / "cache", mesh=where)
        close(feed(each, restored, tokens[:, :1])[1], feed(model, alone, tokens[:, :1])[1])


def test_a_pool_needs_its_axis_unless_it_is_replicated():
    config = dataclasses.replace(tiny.CONFIG, layers=[jaxkv.FullAttention(2, 8)])
    with pytest.raises(ValueError, match=r"axes \('data',\).*got 'model'"):
        jaxkv.init(config, mesh=mesh_of((4,), ("data",)))
    assert jaxkv.init(
        config, mesh=mesh_of((4,)), head_axis=None
    ).pages.values.sharding.is_fully_replicated


@pytest.mark.slow
def test_the_replicas_of_the_docs_give_one_devices_tokens():
    page = run_page("docs/accelerators.md")
    tiny.assert_greedy(page.model, page.prompts, page.tokens)
    assert len(page.caches.pages.values.sharding.device_set) == jax.device_count()


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_cache_that_is_made_inside_a_shard_map_is_split_by_head(kind):
    mesh = mesh_of((2, 2), ("data", "model"), kind)

    def replicas(*axes):
        def stacked():
            return jax.tree.map(lambda x: x[None], jaxkv.init(tiny.CONFIG, mesh=mesh))

        specs = {"in_specs": (), "out_specs": jax.P("data"), "axis_names": set(axes)}
        return jax.jit(jax.shard_map(stacked, mesh=mesh, **specs))()

    shares = [shard.data.nbytes for shard in replicas("data").pages.values.addressable_shards]
    assert shares == [tiny.CONFIG.pool_bytes // 2] * 4
    with pytest.raises(ValueError, match="'model' is already mapped by shard_map"):
        replicas("data", "model")


def in_two_processes(work):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "tests.accelerators.worker", str(port)]
    direct = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    options = {"stdout": subprocess.PIPE, "cwd": Path(__file__).parents[2], "env": direct}
    workers = [subprocess.Popen([*command, rank, work], **options) for rank in "01"]
    try:
        outputs = [worker.communicate(timeout=600)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert [worker.returncode for worker in workers] == [0, 0]
    return [json.loads(output.splitlines()[-1]) for output in outputs]


@pytest.mark.slow
def test_two_processes_serve_threads_that_call_in_different_orders(model):
    first, second = in_two_processes("serve_threads")
    assert first == second
    tiny.assert_greedy(model, tiny.PROMPTS, first["served"])


@pytest.mark.slow
def test_two_processes_give_one_devices_tokens(model):
    results = in_two_processes("generate")
    assert results[0]["keys"] == results[1]["keys"]
    assert len(set(map(tuple, results[0]["keys"]))) == 3
    for result in results:
        tiny.assert_greedy(model, tiny.PROMPTS, result["tokens"])
        assert result["held"] == tiny.CONFIG.pool_bytes // 2


@pytest.mark.parametrize(
    ("program", "device", "backend"),
    [
        ("functions", "cpu", "portable"),
        slow("functions", "gpu", "portable"),
        slow("attachments", "h100", "pallas"),
        ("decode", "cpu", "portable"),
        slow("decode", "gpu", "portable"),
        ("decode", "h100", "pallas"),
        ("decode", "tpu", "pallas"),
    ],
)
def test_replicas_pass_the_type_checks_of_shard_map(program, device, backend, monkeypatch):
    """Here only the cache differs between the replicas; on the docs' page the prompts do too."""
    pretend_to_be_on(device, monkeypatch)
    layers = [jaxkv.FullAttention(4, 128), jaxkv.SlidingWindow(4, 128, window=6)] * 2
    model = abstract_model(dataclasses.replace(tiny.ARCHITECTURE, layers=layers), jnp.float32)
    config = model.cache_config(num_blocks=64, max_seqs=8, max_seq_len=64)
    caches = jax.eval_shape(jax.vmap(lambda: jaxkv.init(config), axis_size=4))
    assert jaxkv.attention_backend(caches) == backend
    function, arguments = PROGRAMS[program]

    @jax.shard_map(
        mesh=mesh_of((4,), ("data",)),
        in_specs=(jax.P("data"), jax.P()),
        out_specs=jax.P("data"),
        check_vma=device != "tpu",  # JAX's kernel declares no such types.
    )
    def replica(caches, rest):
        cache, _ = function(jax.tree.map(lambda x: x[0], caches), *rest)
        return jax.tree.map(lambda x: x[None], cache)

    chex.assert_trees_all_equal_shapes(jax.eval_shape(replica, caches, (model, *arguments)), caches)
