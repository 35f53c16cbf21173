"""A small cache with the kinds of layer that came with version 2 of the format."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct

import jaxkv
from tests.saving.scene import NO_SALT, row

STATE = jaxkv.RecurrentState(
    {"sum": ShapeDtypeStruct((2,), jnp.float32), "last": [ShapeDtypeStruct((), jnp.bfloat16), None]}
)
CONFIG = jaxkv.CacheConfig(
    layers=[
        STATE,
        jaxkv.LatentAttention(3, 1),
        STATE,
        jaxkv.FullAttention(2, 2),
        jaxkv.ChunkedAttention(2, 2, 8),
    ],
    num_blocks=48,
    max_seqs=4,
    max_seq_len=32,
    block_size=4,
    num_checkpoints=8,
)

STALE = list(range(90, 99))  # Ran in slot 2 before `invalidate`.
UNPUBLISHED = list(range(70, 76))  # In slot 3, from before `invalidate`, with a checkpoint after 4.
OLD = list(range(10, 23))  # Cached, with checkpoints after 4 and 8 tokens, which are spare, and 12.
RUNNING = [*OLD[:9], 40, 41, 42, 43, 44]  # In slot 1, with checkpoints after 8 and 12.


def heads(tokens, layer):
    """K `[..., heads, features]` that tells the token and the place apart."""
    shape = (1, 4) if layer == 1 else (2, 2)
    return tokens[..., None, None] + jnp.arange(4.0).reshape((1,) * tokens.ndim + shape) / 8


def cell(state, token):
    return {"sum": state["sum"] + jnp.stack([token, 1.0]), "last": [token, None]}, state


@jax.jit
def _step(cache, slot, tokens, count):
    cache, step = jaxkv.allocate(cache, slot[None], tokens, count[None])
    x, before = tokens.astype(jnp.float32), []
    for layer, spec in enumerate(cache.config.layers):
        if spec == STATE:
            cache, states = jaxkv.recur(cache, step, layer, cell, x + layer)
            before.append(jax.tree.map(lambda leaf: leaf[0, 0], states))
        else:
            k = heads(x, layer)
            cache = jaxkv.write(cache, step, layer, k, None if layer == 1 else -k)
    return cache, step, before


def written(cache, slot, tokens):
    """The cache with an open step that holds `tokens`, that step, and the states before it."""
    return _step(cache, np.int32(slot), row(tokens), np.int32(len(tokens)))


def start(cache, slot, tokens):
    """Runs `tokens` a block at a time. Returns the cache and the hit."""
    cache, (cached, _) = jaxkv.admit(cache, [slot], row(tokens), [len(tokens)], salt=NO_SALT)
    for done in range(int(cached[0]), len(tokens), 4):
        cache = jaxkv.commit(*written(cache, slot, tokens[done : done + 4])[:2])
    return cache, int(cached[0])


def build(config=CONFIG, **options):
    cache = jaxkv.init(config, key=jax.random.key(5), **options)
    cache = jaxkv.release(start(cache, 2, STALE)[0], [2])
    cache = jaxkv.invalidate(start(cache, 3, UNPUBLISHED)[0])
    cache = start(jaxkv.release(start(cache, 0, OLD)[0], [0]), 1, RUNNING)[0]
    return jaxkv.admit(cache, [2], row([5]), [1], salt=NO_SALT)[0]  # It has no token yet.
