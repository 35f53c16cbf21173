"""The pool's size and the padded shapes. Nothing here compiles."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jaxkv
from jaxkv.llm import sizing
from jaxkv.llm.batches import padded_requests
from jaxkv.models import Decoder, DecoderConfig
from jaxkv.placement import Placement

FULL, WINDOW = jaxkv.FullAttention(2, 16), jaxkv.SlidingWindow(2, 16, window=32)
BLOCK = 4096  # Bytes, of one such layer.


def pool(memory=None, max_seq_len=None, layers=(FULL,)):
    config = DecoderConfig(
        vocab_size=8, hidden_size=8, mlp_size=8, num_heads=2, layers=layers, max_positions=8192
    )
    model = jax.eval_shape(lambda: Decoder(config, rngs=nnx.Rngs(0)))
    return sizing.pool_config(model, memory, None, max_seq_len, jnp.float32, Placement.of())


@pytest.mark.parametrize(
    ("text", "size"),
    [("512MiB", 2**29), ("1.5 GB", 1_500_000_000), ("2g", 2 * 10**9), ("100", 100), (7, 7)],
)
def test_sizes_are_read(text, size):
    assert sizing.parse_bytes(text) == size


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


def test_lengths_limits_and_options_share_a_shape():
    config, key = pool(), jax.random.key(0)

    def shape(count, length, limit, sampling, stops, salt):
        prompts = [[1] * length] * count
        requests = padded_requests(config, "cpu", prompts, limit, 1, sampling, key, stops, salt)
        return jax.tree.structure(requests), [leaf.shape for leaf in jax.tree.leaves(requests)]

    greedy, warm = jaxkv.Sampling(0), jaxkv.Sampling(0.7, top_k=5)
    assert shape(1, 1, 1, greedy, [], None) == shape(1, 8000, 10**12, warm, [1, 2], "tenant")
    assert shape(5, 1, 1, greedy, [], None) == shape(16, 8000, 900, warm, [1, 2], 3)
    assert shape(4000, 20, 20, greedy, [], None)[1][0] == (4096, 64)  # Many rows are kept narrow.
