"""Compiles for NVIDIA cards with the real compiler, and no GPU. `.ci/gpu` provides the environment.

JAXKV_GPU=all adds the cases that take minutes.
"""

import dataclasses
import functools
import os
import re

import jax
import jax.numpy as jnp
import pytest

import jaxkv
from benchmarks.gpu_compiler import CARDS, compile_for, mesh_of
from benchmarks.gpu_models import in_format, published_config
from benchmarks.gpu_program import (
    LLAMA_LAYER,
    abstract_cache,
    abstract_llama,
    compile_attend,
    compile_decode_step,
    compile_step_loop,
    gathered_bytes,
)
from jaxkv import ChunkedAttention, FullAttention, LatentAttention, SlidingWindow
from jaxkv.llm.memory import step_bytes
from jaxkv.models.sharding import weight_shardings
from jaxkv.products import ragged
from jaxkv.products.weights import is_quantized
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

MODE = os.environ.get("JAXKV_GPU")
pytestmark = [
    pytest.mark.skipif(MODE is None, reason="needs the GPU compiler: run .ci/gpu"),
    pytest.mark.usefixtures("optimized"),
]
GRAPHS_HOLD_BRANCHES = jax.__version_info__ >= (0, 12)
slow = pytest.mark.skipif(MODE != "all", reason="slow: set JAXKV_GPU=all")


def assert_in_place(program, cache):
    """Fresh memory is too small for a copy of any device's share of any large array."""
    pools = jax.tree.leaves((cache.pages.values, cache.states and cache.states.arrays))
    smallest = min(pool.size * pool.dtype.itemsize for pool in pools) // cache.placement.shards
    assert program.fresh_bytes < smallest


@pytest.mark.parametrize("card", CARDS)
def test_a_decode_step_copies_no_pool_and_only_the_portable_path_loops(card):
    cache = abstract_cache(mesh_of(CARDS[card]), [LLAMA_LAYER] * 2)
    step = compile_decode_step(cache)
    assert step.branches_on_host == 0 or not GRAPHS_HOLD_BRANCHES
    assert_in_place(step, cache)
    if card == "T4":
        assert jaxkv.attention_backend(cache) == "portable"
        assert len(step.open_loops) == len(cache.config.layers)
        assert 0 < gathered_bytes(step, cache) <= 2**27
    else:
        assert jaxkv.attention_backend(cache) == "pallas"
        assert step.open_loops == []
        assert gathered_bytes(step, cache) == 0
        assert step.fresh_bytes < 2**26


@pytest.mark.parametrize("speculates", [False, True])
def test_the_scheduler_waits_for_the_host_only_to_test_its_loop(speculates):
    cache = abstract_cache(mesh_of(CARDS["H100"]), [LLAMA_LAYER], pool_bytes=70 << 30)
    drafter = jaxkv.SuffixDrafter() if speculates else None
    loop = compile_step_loop(cache, as_engine=True, speculate=drafter)
    assert loop.cloned_products == []
    assert len(loop.open_loops) == 1
    assert loop.branches_on_host == 0 or not GRAPHS_HOLD_BRANCHES
    assert_in_place(loop, cache)


@pytest.mark.parametrize("card", ["H100", "A100", "L4"])
@pytest.mark.parametrize(("rows", "max_seq_len"), [(64, 8192), (1, 2**17)])
def test_a_layer_decodes_in_six_launches(card, rows, max_seq_len):
    cache = abstract_cache(mesh_of(CARDS[card]), [LLAMA_LAYER], max_seq_len=max_seq_len)
    assert 3 <= compile_attend(cache, tokens=(rows, 1)).launches <= 6


# The L4 has the least shared memory, and the A100 no float8.
@pytest.mark.parametrize(
    ("card", "spec", "pool", "call"),
    [
        ("L4", FullAttention(8, 128), {}, {"tokens": (1, 2048)}),
        ("L4", SlidingWindow(4, 256, 1024), {}, {"heads": 8, "tokens": (512,), "has_runs": True}),
        ("L4", FullAttention(1, 512), {"dtype": jnp.float32}, {"heads": 8, "dtype": jnp.float32}),
        ("L4", FullAttention(4, 256), {}, {"heads": 8, "tokens": (512,), "soft_cap": 30.0}),
        ("L4", LatentAttention(512, 64), {"dtype": jnp.int8}, {"heads": 128}),
        ("L4", LatentAttention(64, 256), {}, {"heads": 16, "tokens": (1, 512)}),
        ("A100", FullAttention(8, 128), {"dtype": jnp.float8_e4m3fn, "pool_bytes": 3 << 30}, {}),
        ("A100", ChunkedAttention(8, 64, 512), {"block_size": 5}, {"sinks": [0.0] * 32}),
        ("H100", FullAttention(8, 128), {"pool_bytes": 60 << 30}, {"tokens": (2048,)}),
        ("H100", FullAttention(1, 512), {}, {"heads": 8, "tokens": (512,), "soft_cap": 30.0}),
        ("H100", FullAttention(4, 256), {"dtype": jnp.int8}, {"heads": 8, "tokens": (512,)}),
        ("H100", LatentAttention(512, 64), {}, {"heads": 16, "tokens": (512,)}),
        (
            "H100",
            SlidingWindow(3, 80, 512),
            {"dtype": jnp.float16},
            {"heads": 9, "dtype": jnp.float16, "return_lse": True},
        ),
    ],
)
def test_the_kernel_compiles_and_fits_the_card(card, spec, pool, call):
    cache = abstract_cache(mesh_of(CARDS[card]), [spec], **pool)
    program = compile_attend(cache, backend="pallas", **call)
    assert program.shared_bytes <= CARDS[card].most_shared_bytes
    assert program.open_loops == []
    assert gathered_bytes(program, cache) == 0
    assert program.fresh_bytes < 2**26


@pytest.mark.parametrize("precision", ["high", "highest"])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_the_kernel_compiles_at_every_precision(precision, dtype):
    cache = abstract_cache(mesh_of(CARDS["A100"]), [LLAMA_LAYER], dtype)
    with jax.default_matmul_precision(precision):
        assert "jaxkv_attend_piece" in compile_attend(cache, dtype=dtype).thunks


@pytest.mark.parametrize(("card", "head_dim"), [("L4", 64), ("H100", 128)])
def test_exact_float32_keeps_its_numbers_in_registers(card, head_dim):
    cache = abstract_cache(mesh_of(CARDS[card]), [FullAttention(8, head_dim)], jnp.float32)
    with jax.default_matmul_precision("highest"):
        program = compile_attend(cache, tokens=(1, 1024), dtype=jnp.float32)
    assert any("jaxkv_attend_piece" in module for module in program.ptx)
    assert program.spilled_bytes == 0


@pytest.mark.parametrize("card", ["H100", "A100", "L4"])
@pytest.mark.parametrize("tokens", [(64, 1), (1, 1024)])
def test_k_and_v_are_loaded_a_turn_ahead(card, tokens):
    """With one buffer, each turn would wait until none of its asynchronous copies is left."""
    program = compile_attend(abstract_cache(mesh_of(CARDS[card]), [LLAMA_LAYER]), tokens=tokens)
    (kernel,) = (module for module in program.ptx if "jaxkv_attend_piece" in module)
    if card == "H100" and tokens == (1, 1024):  # Its products run beside the copies by themselves.
        assert "wgmma.mma_async" in kernel
        assert program.shared_bytes >= 2 * 2**16 or jax.__version_info__ < (0, 12)
    else:
        assert max(map(int, re.findall(r"cp\.async\.wait_group\s+(\d+)", kernel))) >= 1


def test_a_mesh_adds_no_collective():
    cache = abstract_cache(mesh_of(CARDS["H100"], devices=4), [LLAMA_LAYER])
    program = compile_attend(cache)
    assert not re.findall(r"all-(?:gather|reduce|to-all)|collective-permute", program.hlo)
    assert program.launches <= 6
    assert_in_place(program, cache)


@pytest.mark.parametrize(
    ("name", "step", "whole"),
    [
        ("Qwen3.5-0.8B", "packed", False),
        ("gemma-4-E2B", "decode", False),
        *(
            pytest.param(n, step, True, marks=slow)
            for n in SHALLOW
            for step in ("decode", "packed")
        ),
    ],
)
def test_a_published_model_keeps_its_pools_in_place(name, step, whole):
    mesh, (function, arguments) = mesh_of(CARDS["H100"]), PROGRAMS[step]
    model = published_model(name, whole)
    # With so many checkpoints, even the pool of the convolutions outweighs a step's activations.
    sizes = {"num_checkpoints": 2500} if model.config.recurrent else {}
    cache = abstract_cache(mesh, model.config.layers, pool_bytes=60 << 30, max_seqs=8, **sizes)
    program = compile_for(mesh, function, cache, model, *arguments)
    assert_in_place(program, cache)
    assert program.open_loops == []
    assert program.branches_on_host == 0 or not GRAPHS_HOLD_BRANCHES
    assert program.shared_bytes <= CARDS["H100"].most_shared_bytes
    assert gathered_bytes(program, cache) == 0


# The layer has 1,152 MiB of weights. `lax.ragged_dot` would take 8 GiB for the most tokens.
@pytest.mark.parametrize("card", ["H100", "T4"])
@pytest.mark.parametrize(("tokens", "most_mib"), [(1, 2), (64, 24), (2048, 512)])
def test_experts_copy_no_stack_and_loop_only_without_the_kernel(card, tokens, most_mib):
    program = compile_for(mesh_of(CARDS[card]), run_experts, *experts_layer(tokens))
    assert ("jaxkv_multiply_tile" in program.hlo) == (card == "H100")
    assert bool(program.open_loops) == (card == "T4" and tokens > 1)
    assert program.fresh_bytes < most_mib * 2**20


@pytest.mark.parametrize(
    ("card", "format"),
    [
        *(("H100", format) for format in ("int8", "int4", "fp8", "mxfp4")),
        ("L4", "mxfp4"),
        ("A100", "fp8"),
    ],
)
def test_a_decode_step_makes_no_wide_copy_of_a_quantised_weight(card, format):
    """In bfloat16, Llama's q_proj has 32 MiB, and a stack of gpt-oss's experts 506."""
    mesh = mesh_of(CARDS[card])
    if format == "mxfp4":
        config = published_config("gpt-oss-20b")
        model = abstract_model(dataclasses.replace(config, layers=config.layers[:2]), jnp.bfloat16)
    else:
        model = abstract_llama(abstract_cache(mesh, [LLAMA_LAYER]))
    cache, (step, arguments) = abstract_cache(mesh, model.config.layers), PROGRAMS["decode"]
    program = compile_for(mesh, step, cache, in_format(model, format), *arguments)
    assert program.fresh_bytes < 32 * 2**20
    assert program.shared_bytes <= CARDS[card].most_shared_bytes
    assert program.spilled_bytes == 0


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize("format", [None, "int8", "int4", "fp8", "mxfp4"])
def test_the_largest_tiles_of_experts_fit_an_l4(format, dtype):
    weight = jax.ShapeDtypeStruct((4, 2880, 2944), dtype)
    stack = in_format({"up_proj": {"weight": [weight]}}, format) if format else weight
    stack = stack["up_proj"]["weight"][0] if format else stack
    rows, layout = jax.ShapeDtypeStruct((1024, 2944), dtype), ragged.Layout(1024, ragged.OUTPUTS)
    multiply = functools.partial(ragged.multiply, layout)
    program = compile_for(mesh_of(CARDS["L4"]), multiply, rows, stack, ints(4))
    assert "jaxkv_multiply_tile" in program.hlo
    assert program.shared_bytes <= CARDS["L4"].most_shared_bytes


@pytest.mark.parametrize(("card", "scores"), [("T4", False), ("T4", True), ("L4", True)])
def test_llm_keeps_enough_for_a_step(card, scores):
    cache = abstract_cache(mesh_of(CARDS[card]), [LLAMA_LAYER], pool_bytes=1 << 30)
    model = in_format(abstract_llama(cache), "int8")
    matrices = [w for w in jax.tree.leaves(model, is_leaf=is_quantized) if w.ndim > 1]
    loop = compile_step_loop(cache, model, scores, as_engine=True)
    assert loop.fresh_bytes < step_bytes(matrices, 1024)


@slow
@pytest.mark.parametrize("tokens", [1, 64, 2048])
def test_experts_on_a_mesh_only_add_up_their_outputs(tokens):
    mesh, (x, model) = mesh_of(CARDS["H100"], devices=4), experts_layer(tokens)
    model = jax.tree.map(lambda w, s: w.update(sharding=s), model, weight_shardings(model, mesh))
    hlo = compile_for(mesh, run_experts, x, model).hlo
    assert set(re.findall(r"all-(?:gather|reduce|to-all)|collective-permute", hlo)) == {
        "all-reduce"
    }


@slow
def test_a_hybrid_decodes_with_no_wait_and_its_states_in_place():
    state = jaxkv.RecurrentState({"h": jax.ShapeDtypeStruct((16, 128, 128), jnp.float32)})
    layers = [SlidingWindow(2, 64, 512), state, FullAttention(2, 64), state]
    mesh = mesh_of(CARDS["H100"])
    cache = abstract_cache(mesh, layers, num_checkpoints=1000)

    def cell(state, x):
        h = 0.9 * state["h"] + x.astype(jnp.float32).sum()
        return {"h": h}, h[:2, 0, :64].astype(x.dtype)

    def decode(cache, seqs, tokens, x):
        cache, step = jaxkv.allocate(cache, seqs, tokens, seqs)
        for layer in 0, 2:
            cache, x = jaxkv.attend(cache, step, layer, x, x, x)
            cache, x = jaxkv.recur(cache, step, layer + 1, cell, x)
        return jaxkv.commit(cache, step), x

    x = jax.ShapeDtypeStruct((64, 1, 2, 64), jnp.bfloat16)
    program = compile_for(mesh, decode, cache, ints(64), ints(64, 1), x)
    assert program.open_loops == []
    assert program.branches_on_host == 0 or not GRAPHS_HOLD_BRANCHES
    assert_in_place(program, cache)


def test_compact_keeps_the_pool_in_place():
    mesh, (function, arguments) = mesh_of(CARDS["H100"]), COMPACT
    cache = abstract_cache(mesh, [FullAttention(4, 128)] * 4, jnp.bfloat16, max_seqs=8)
    assert_in_place(compile_for(mesh, function, cache, None, *arguments), cache)


@slow
@pytest.mark.parametrize("card", ["H100", "T4"])
@pytest.mark.parametrize("name", ["functions", "prefill", "generate", "attachments"])
def test_every_program_keeps_its_pool_in_place(card, name):
    mesh, (function, arguments) = mesh_of(CARDS[card]), PROGRAMS[name]
    layers = [SlidingWindow(4, 128, 512), FullAttention(4, 128)]
    sizes = {"vocab_size": 32_000, "hidden_size": 1024, "mlp_size": 2048, "num_heads": 8}
    model = abstract_model(jaxkv.models.DecoderConfig(layers=layers, **sizes), jnp.float16)
    cache = abstract_cache(mesh, layers, jnp.float16, max_seqs=8)
    program = compile_for(mesh, function, cache, model, *arguments)
    assert_in_place(program, cache)
    if name in ("functions", "prefill") and card != "T4":
        # Only a rollback has to settle, round by round, which rows fit.
        assert [loop for loop in program.open_loops if "rollback" not in loop] == []
