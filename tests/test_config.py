import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct

import jaxkv
from jaxkv import (
    CacheConfig,
    ChunkedAttention,
    FullAttention,
    LatentAttention,
    RecurrentState,
    SlidingWindow,
)

FULL, WINDOW = FullAttention(2, 8), SlidingWindow(2, 8, 6)
STATE = RecurrentState(
    {"s": ShapeDtypeStruct((4, 8), jnp.float32), "c": ShapeDtypeStruct((3,), jnp.bfloat16)}
)


def config(layers=(FULL,), **changes):
    sizes = {"num_blocks": 10, "max_seqs": 2, "max_seq_len": 64, "block_size": 4}
    return CacheConfig(layers, **sizes | changes)


def test_equal_configs_hash_alike_however_they_are_spelled():
    assert len({config([FULL]), config((FULL,), dtype="float32", num_blocks=np.int64(10))}) == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        config().num_blocks = 3


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "int8", "float8_e4m3fn"])
@pytest.mark.parametrize(
    "layers",
    [
        [FULL] * 3,
        [WINDOW, WINDOW, FULL] * 2,
        [FullAttention(4, 2), WINDOW, FullAttention(1, 24)],
        [LatentAttention(24, 4)] * 2,
        [FULL, LatentAttention(24, 4)],
    ],
)
def test_memory_arithmetic_equals_the_arrays(layers, dtype):
    made = config(layers, dtype=dtype)
    pages = jax.tree.leaves(jax.eval_shape(lambda: jaxkv.init(made)).pages)
    assert sum(x.size * x.dtype.itemsize for x in pages) == made.pool_bytes == 10 * made.block_bytes


def test_a_block_holds_one_group():
    layer_bytes = 4 * 2 * 2 * 8 * 4
    assert config([FULL] * 6).block_bytes == 6 * layer_bytes
    assert config([WINDOW, WINDOW, FULL] * 2).block_bytes == 2 * layer_bytes
    assert config([WINDOW, WINDOW, FULL] * 2).blocks_needed(21) == 6 + 2 * 2


def test_qwen_3_5s_pattern_holds_k_and_v_for_its_attention_layers_alone():
    made, state_bytes = config([STATE, STATE, STATE, FULL] * 6), 18 * (128 + 6)
    assert made.num_checkpoints == 4 and made.block_bytes == config([FULL] * 6).block_bytes
    assert made.blocks_needed(21) == made.peak_blocks(21) == 6
    assert made.pool_bytes == 10 * made.block_bytes + (2 + 4) * state_bytes
    cache = jax.eval_shape(lambda: jaxkv.init(made))
    arrays = jax.tree.leaves((cache.pages, cache.states.arrays))
    assert sum(x.size * x.dtype.itemsize for x in arrays) == made.pool_bytes
    budget = made.pool_bytes + made.block_bytes - 1
    assert CacheConfig.for_memory(budget, made.layers, 2, 64, 4) == made
    with pytest.raises(ValueError, match=f"{6 * state_bytes} bytes of 2 live states and 4 check"):
        CacheConfig.for_memory(6 * state_bytes, made.layers, 2, 64, 4)


def test_a_model_that_is_recurrent_alone_has_no_k_and_v_and_never_lacks_a_block():
    made = config([STATE], num_blocks=1, num_checkpoints=0)
    assert (made.num_blocks, made.block_bytes, made.pool_bytes) == (2 * 16, 0, 2 * 134)
    assert CacheConfig.for_memory(2 * 134, [STATE], 2, 64, 4, num_checkpoints=0) == made
    assert "2 live states and 0 checkpoints of 134 bytes" in repr(jaxkv.init(made))


def test_a_recurrent_spec_is_known_by_its_shapes_and_dtypes():
    alike = RecurrentState({"c": jnp.ones(3, jnp.bfloat16), "s": np.zeros((4, 8), np.float32)})
    assert len({STATE, alike, RecurrentState(list(STATE.state.values()))}) == 2


def test_for_memory_is_the_largest_pool_within_the_budget():
    sizes, block = {"max_seqs": 2, "max_seq_len": 64, "block_size": 4}, config().block_bytes
    assert CacheConfig.for_memory(11 * block - 1, layers=[FULL], **sizes) == config()
    assert CacheConfig.for_memory(1e18, [FULL], **sizes).num_blocks == (2**31 - 1) // 16
    with pytest.raises(ValueError, match=f"one block of {block} bytes, got 5"):
        CacheConfig.for_memory(5, [FULL], **sizes)


@pytest.mark.parametrize("chunk", [1, 3, 9])
@pytest.mark.parametrize("windows", [(None,), (2,), (6,), (None, 5, 9)])
def test_peak_blocks_is_the_worst_step(windows, chunk):
    made = config([SlidingWindow(1, 1, w) if w else FullAttention(1, 1) for w in windows])

    def held(start, end):
        return sum(len({p // 4 for p in range(end) if not w or p > start - w}) for w in windows)

    lengths = np.arange(30)
    worst = [max([0] + [held(max(e - chunk, 0), e) for e in range(n + 1)]) for n in lengths]
    assert [made.peak_blocks(int(n), chunk) for n in lengths] == worst
    assert made.peak_blocks(jnp.asarray(lengths), chunk).tolist() == worst
    assert made.blocks_needed(lengths).tolist() == [held(n, n) for n in lengths]


@pytest.mark.parametrize("step", [1, 3, 9])
@pytest.mark.parametrize("chunk", [1, 3, 4, 6, 8, 2**40])
def test_peak_blocks_of_a_chunked_layer_is_enough_and_in_the_end_exact(chunk, step):
    made, lengths = config([ChunkedAttention(1, 1, chunk)]), np.arange(60)
    held = [-(-end // 4) - max(end - step, 0) // chunk * chunk // 4 for end in lengths]
    worst, promised = np.maximum.accumulate(held), made.peak_blocks(lengths, step)
    assert (promised >= worst).all() and promised[-1] == worst[-1]
    assert made.blocks_needed(21) == 6 - 21 // chunk * chunk // 4


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: SlidingWindow(1, 1, 1), ValueError, "window must be at least 2, got 1"),
        (lambda: FullAttention(1.5, 1), TypeError, "num_kv_heads must be an integer, got 1.5"),
        (lambda: LatentAttention(0, 2), ValueError, "latent_dim must be at least 1, got 0"),
        (lambda: RecurrentState({}), ValueError, "at least one array"),
        (
            lambda: RecurrentState({"s": (4, 8)}),
            TypeError,
            r"state\['s'\]\[0\] must be a jax.Shape",
        ),
        (lambda: config([STATE], num_checkpoints=-1), ValueError, "num_checkpoints must be at le"),
        (lambda: config([STATE], num_checkpoints=2**30), ValueError, "checkpoints are too many"),
        (lambda: jaxkv.init(config([RecurrentState(np.zeros(2))])), ValueError, "jax_enable_x64"),
        (lambda: config([]), ValueError, "at least one layer"),
        (lambda: config(FULL), TypeError, "must be a sequence"),
        (lambda: config([FULL, 3]), TypeError, "got 3 at index 1"),
        (lambda: config(block_size=0), ValueError, "block_size must be at least 1, got 0"),
        (lambda: config(dtype=jnp.int32), ValueError, "float32, .* got int32"),
        (lambda: config([FULL] * 32, num_blocks=2**24), ValueError, "at most 16777215 .* 16777216"),
        (lambda: config(max_seqs=2**20, max_seq_len=2**20), ValueError, "tables are too large"),
        (lambda: config().blocks_needed(-1), ValueError, "length must be at least 0, got -1"),
    ],
)
def test_mistakes_are_named(make, error, message):
    with pytest.raises(error, match=message):
        make()
