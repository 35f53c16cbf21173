"""A small mixed-window model, and the greedy tokens that it gives on one device."""

import jax
import numpy as np
from flax import nnx

import jaxkv
from jaxkv.models.sharding import weight_shardings

LAYERS = [jaxkv.FullAttention(4, 8), jaxkv.SlidingWindow(4, 8, window=6)]
CONFIG = jaxkv.CacheConfig(LAYERS, num_blocks=32, max_seqs=2, max_seq_len=24, block_size=4)
PROMPTS = np.random.default_rng(0).integers(0, 64, (3, 9), np.int32)
ARCHITECTURE = jaxkv.models.DecoderConfig(
    vocab_size=64, hidden_size=32, mlp_size=32, num_heads=8, layers=LAYERS
)


def decoder():
    return jaxkv.models.Decoder(ARCHITECTURE, rngs=nnx.Rngs(0))


def sharded(model, mesh):
    return jax.device_put(jax.device_get(model), weight_shardings(model, mesh))


def generate(model, cache):
    return jaxkv.generate(model, cache, PROMPTS, [9] * len(PROMPTS), max_new_tokens=8)


def assert_greedy(model, prompts, tokens):
    """Each token is the likeliest after those before it, on one device and with no cache."""
    tokens = np.asarray(tokens)[:, 0]
    logits = model.forward(np.hstack([prompts, tokens]))
    np.testing.assert_array_equal(tokens, np.argmax(logits, -1)[:, prompts.shape[1] - 1 : -1])
    assert len(np.unique(tokens)) > 4
