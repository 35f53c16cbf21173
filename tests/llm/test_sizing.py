"""The pool's size and the padded shapes. Nothing here compiles."""

import dataclasses
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jaxkv
from jaxkv.checks import parse_bytes
from jaxkv.llm import memory, sizing
from jaxkv.models import Decoder, DecoderConfig
from jaxkv.placement import Placement
from tests.models.checkpoints import FIXTURES, TEXT_MODELS, no_warning
from tests.platforms import placement_on, pretend_to_be_on

FULL, WINDOW = jaxkv.FullAttention(2, 16), jaxkv.SlidingWindow(2, 16, window=32)
BLOCK = 4096  # Bytes, of one such layer.
MIB = 2**20
STATE = jaxkv.RecurrentState(jax.ShapeDtypeStruct((16, 128, 128), jnp.float32))
QWEN = [STATE, STATE, STATE, jaxkv.FullAttention(2, 256)] * 6  # 18 MiB of states a sequence.

ARCHITECTURE = DecoderConfig(
    vocab_size=8, hidden_size=8, mlp_size=8, num_heads=24, layers=[FULL], max_positions=8192
)


def pool(memory=None, max_seq_len=None, on="cpu", block_size=16, **fields):
    config = dataclasses.replace(ARCHITECTURE, **fields)
    model = jax.eval_shape(lambda: Decoder(config, rngs=nnx.Rngs(0)))
    options = jnp.float32, placement_on(on), block_size, config.layers
    return sizing.pool_config(model, memory, None, max_seq_len, *options)


def hybrid(memory=None, max_seqs=None, num_checkpoints=None, max_seq_len=None, **options):
    layers, placement = options.get("layers", QWEN), options.get("on", placement_on("cpu"))
    sizes = memory, max_seqs, max_seq_len, jnp.float32, placement, 16
    return sizing.pool_config(
        jax.ShapeDtypeStruct((), jnp.float32), *sizes, layers, num_checkpoints
    )


def report(stats, monkeypatch):
    monkeypatch.setattr(memory, "device_of", lambda _: SimpleNamespace(memory_stats=lambda: stats))


@pytest.mark.parametrize(
    ("text", "size"),
    [("512MiB", 2**29), ("1.5 GB", 1_500_000_000), ("2g", 2 * 10**9), ("100", 100), (7, 7)],
)
def test_sizes_are_read(text, size):
    assert parse_bytes(text) == size


def test_the_budget_sets_the_pool_and_the_longest_sequence():
    config = pool(10 * BLOCK + 100)
    assert (config.num_blocks, config.max_seq_len) == (10, 160)
    assert pool(10 * BLOCK, layers=[WINDOW]).max_seq_len == 8192
    assert pool().pool_bytes == 4 * 16 * 512 * BLOCK  # Not the whole default, for so small a model.


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"memory": 100}, "a block of 4,096 bytes, got 100"),
        ({"memory": 10 * BLOCK, "max_seq_len": 161}, "161 tokens needs a memory of 45,056 bytes"),
        ({"memory": BLOCK, "layers": [FULL, WINDOW]}, "16 tokens needs a memory of 8,192 bytes"),
        ({"memory": 2**50}, "bytes at hand"),
        ({"max_seq_len": 0}, "max_seq_len must be at least 1"),
    ],
)
def test_a_budget_that_cannot_work_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        pool(**arguments)


def test_the_states_take_nothing_from_a_cpus_default_for_k_and_v(monkeypatch):
    monkeypatch.setattr("os.sysconf", lambda _: 2**17)
    config = hybrid()
    assert (config.max_seqs, config.num_checkpoints) == (16, 32)
    assert config.num_blocks == 2**30 // config.block_bytes


@pytest.mark.parametrize(
    ("given", "counts"),
    [
        ({}, (9, 18)),  # Half of the memory holds 28 states.
        ({"max_seqs": 12}, (12, 16)),
        ({"max_seqs": 20}, (20, 20)),
        ({"num_checkpoints": 24}, (4, 24)),
        ({"num_checkpoints": 0}, (16, 0)),
        ({"max_seqs": 2, "num_checkpoints": 50}, (2, 50)),
        ({"max_seq_len": 2**15}, (4, 8)),  # Its K and V take 768 MiB.
        ({"layers": [STATE] * 24}, (14, 28)),
    ],
)
def test_the_counts_that_are_left_open_shrink_to_fit_the_states(given, counts):
    config = hybrid(1024 * MIB, **given)
    assert (config.max_seqs, config.num_checkpoints) == counts
    assert 1000 * MIB < config.pool_bytes <= 1024 * MIB


def test_a_model_that_is_recurrent_alone_has_blocks_for_every_slot_and_checkpoint():
    sizes = {"layers": [STATE], "max_seqs": 2, "max_seq_len": 64}
    assert hybrid(num_checkpoints=4, **sizes).num_blocks == (2 + 4) * 4
    assert hybrid(1024 * MIB, **sizes).num_blocks == 4 * 2 * 4


def test_small_checkpoints_get_an_eighth_of_the_memory():
    small = jaxkv.RecurrentState(jax.ShapeDtypeStruct((2**12,), jnp.float32))
    config = hybrid(64 * MIB, layers=[small, FULL])
    assert (config.max_seqs, config.num_checkpoints) == (16, 8 * MIB // 2**14)
    assert 63 * MIB < config.pool_bytes <= 64 * MIB


def test_every_shard_holds_all_the_states():
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("model",))
    config = hybrid(1024 * MIB, on=Placement.of(mesh, "model"))
    assert (config.max_seqs, config.num_checkpoints) == (4, 8)
    assert 1023 * MIB < config.pool_bytes + 12 * 18 * MIB <= 1024 * MIB


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"memory": 50 * MIB}, "max_seqs=1 .*num_checkpoints=2 need a memory of 57,016,320 "),
        ({"memory": 2**30, "max_seqs": 64}, "got 1,073,741,824. Each .* takes 18,874,368"),
        ({"memory": 2**30, "max_seq_len": 2**16}, "65,536 tokens, max_seqs=1 "),
        ({"memory": 2**50, "layers": [STATE], "num_checkpoints": 2**22}, "bytes at hand"),
        ({"memory": float("nan")}, "must be finite"),
        ({"num_checkpoints": -1}, "num_checkpoints must be at least 0"),
    ],
)
def test_a_budget_that_cannot_hold_the_states_is_refused(given, message):
    with pytest.raises(ValueError, match=message):
        hybrid(**given)


def test_the_block_size_is_the_callers():
    config = pool(10 * BLOCK, block_size=32)
    assert (config.block_size, config.num_blocks, config.max_seq_len) == (32, 5, 160)


def test_the_defaults_keep_the_tpu_kernel_at_a_long_context(monkeypatch):
    report({"bytes_limit": 32 * 2**30, "bytes_in_use": 16 * 2**30}, monkeypatch)
    config = pool(on="tpu", layers=[jaxkv.FullAttention(8, 128)], max_positions=2**17)
    assert (config.max_seqs, config.max_seq_len, config.block_size) == (64, 2**17, 16)
    pretend_to_be_on("tpu", monkeypatch)
    assert jaxkv.attention_backend(jax.eval_shape(lambda: jaxkv.init(config))) == "pallas"


def llama_8b_on(limit_gib, monkeypatch, **given):
    """Its pool, where JAX has so much of a card."""
    report({"bytes_limit": int(limit_gib * 2**30), "bytes_in_use": 15 * 2**30}, monkeypatch)
    matrices = [jax.ShapeDtypeStruct((rows, 4096), jnp.bfloat16) for rows in (128_256, 14_336)]
    sizes = given.get("memory"), None, given.get("max_seq_len"), jnp.bfloat16, placement_on("h100")
    layers, reserved = [jaxkv.FullAttention(8, 128)] * 32, memory.step_bytes(matrices, 1024)
    return sizing.pool_config(None, *sizes, 16, layers, None, given.get("replicas", 1), reserved)


def test_a_tight_card_gives_the_pool_all_that_a_step_leaves_and_names_the_limit(monkeypatch):
    monkeypatch.delenv("XLA_PYTHON_CLIENT_MEM_FRACTION", raising=False)
    advice = "for 4.5 GiB more, set XLA_PYTHON_CLIENT_MEM_FRACTION=0.95"
    with pytest.warns(UserWarning, match=f"holds only 8,704 tokens. .*{advice}"):
        llama_8b_on(0.75 * 22.5, monkeypatch)
    for too_much in {"max_seq_len": 2**14}, {"memory": 2**31}:
        with pytest.raises(ValueError, match=advice):
            llama_8b_on(0.75 * 22.5, monkeypatch, **too_much)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.95")
    with no_warning():
        assert llama_8b_on(0.95 * 22.5, monkeypatch).pool_bytes == 5.5 * 2**30
        # Saving the caches of replicas takes room for one more pool.
        assert llama_8b_on(0.95 * 22.5, monkeypatch, replicas=2).pool_bytes == 2.75 * 2**30


def test_a_roomy_card_keeps_half_of_its_free_memory_for_other_work(monkeypatch):
    with no_warning():
        assert llama_8b_on(60, monkeypatch).pool_bytes == 21 * 2**30
        assert llama_8b_on(60, monkeypatch, max_seq_len=2**18).pool_bytes >= 32 * 2**30


@pytest.mark.parametrize("spec", [jaxkv.FullAttention(1, 64), jaxkv.LatentAttention(96, 32)])
def test_the_budget_covers_every_copy_that_a_mesh_holds(spec):
    mesh = jax.sharding.Mesh(jax.devices("cpu"), ("model",))
    config = hybrid(64 * MIB, layers=[spec], on=Placement.of(mesh, "model"))
    assert config.pool_bytes == 16 * MIB


def test_the_budget_covers_the_padding_on_a_tpu(monkeypatch):
    report(None, monkeypatch)
    layers = [jaxkv.FullAttention(3, 64)]
    blocks = [pool(24 * 2**15, on=on, layers=layers).num_blocks for on in ("tpu", "gpu")]
    assert blocks == [24, 32]


@pytest.mark.parametrize("stats", [None, {"bytes_limit": 0, "bytes_in_use": 0}])
def test_an_accelerator_that_reports_no_memory_is_not_taken_to_have_the_hosts(stats, monkeypatch):
    report(stats, monkeypatch)
    monkeypatch.setattr("os.sysconf", lambda _: 2**19)  # A host with 256 GiB.
    layers = [jaxkv.FullAttention(8, 128)]
    with pytest.warns(UserWarning, match="GPU does not report its free memory.* 1 GiB"):
        assert pool(on="gpu", layers=layers).pool_bytes == 2**30
    assert pool(2**39, on="gpu", layers=layers).pool_bytes == 2**39


@pytest.mark.parametrize(
    ("on", "usual", "gemma"),
    [
        ("cpu", jnp.float32, jnp.float32),
        ("gpu", jnp.float16, jnp.float32),
        ("h100", jnp.bfloat16, jnp.bfloat16),
        ("tpu", jnp.bfloat16, jnp.bfloat16),
    ],
)
def test_the_default_dtype_is_one_that_the_hardware_multiplies(on, usual, gemma):
    assert sizing.default_dtype(ARCHITECTURE, placement_on(on)) == usual
    with_post_norms = dataclasses.replace(ARCHITECTURE, post_norms=True)
    assert sizing.default_dtype(with_post_norms, placement_on(on)) == gemma


def test_only_the_families_whose_branches_end_in_a_norm_avoid_float16():
    configs = {name: jaxkv.models.load_config(FIXTURES / name) for name in TEXT_MODELS}
    gpu = placement_on("gpu")
    wide = {name for name, c in configs.items() if sizing.default_dtype(c, gpu) == jnp.float32}
    assert wide == {"gemma2", "gemma3", "gemma4", "gemma4_moe", "olmo3", "lfm3"}
