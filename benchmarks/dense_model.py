"""A jaxkv `Decoder`'s own weights and products on a dense cache, as a peer for rollouts."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxkv import Sampling
from jaxkv.models import Decoder
from jaxkv.sampling.draws import Keys, below_highest, draw

Dense = list[tuple[jax.Array, jax.Array]]  # Each layer's K and V, [B, kv_heads, length, head_dim].


def _attend(q: jax.Array, k: jax.Array, v: jax.Array, positions: jax.Array) -> jax.Array:
    groups = q.reshape(*q.shape[:2], k.shape[1], -1, q.shape[-1]) * q.shape[-1] ** -0.5
    scores = jnp.einsum("bqhgd,bhkd->bhgqk", groups, k, preferred_element_type=jnp.float32)
    visible = jnp.arange(k.shape[2]) <= positions[:, None]
    weights = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf)).astype(v.dtype)
    return jnp.einsum("bhgqk,bhkd->bqhgd", weights, v).reshape(q.shape)


def _feed(model: Decoder, cache: Dense, tokens: jax.Array, start: Any) -> tuple[Dense, jax.Array]:
    positions, x, written = start + jnp.arange(tokens.shape[1]), model._embed(tokens), []
    for block, stored in zip(model.blocks, cache, strict=True):
        where = jnp.broadcast_to(positions, tokens.shape)
        q, *new = block.attention._heads(block.attention_norm(x), where)
        k, v = (
            lax.dynamic_update_slice_in_dim(old, fresh.swapaxes(1, 2), start, axis=2)
            for old, fresh in zip(stored, new, strict=True)
        )
        written.append((k, v))
        x += block.attention._merge(_attend(q, k, v, positions))
        x += block.mlp(block.mlp_norm(x))
    return written, model._logits(x[:, -1])


@functools.partial(jax.jit, static_argnames="length")
def _prefill(model: Decoder, prompts: jax.Array, length: int) -> tuple[Dense, jax.Array]:
    shapes = [
        (len(prompts), s.num_kv_heads, prompts.shape[1], s.head_dim) for s in model.config.layers
    ]
    empty = [(jnp.zeros(shape, model.embedding.weight.dtype),) * 2 for shape in shapes]
    cache, logits = _feed(model, empty, prompts, 0)
    room = ((0, 0), (0, 0), (0, length - prompts.shape[1]), (0, 0))
    return jax.tree.map(lambda x: jnp.pad(x, room), cache), logits


@functools.partial(jax.jit, static_argnames=("start", "new"), donate_argnames="cache")
def _decode(model: Decoder, cache: Dense, logits: jax.Array, start: int, new: int) -> Any:
    def sample(logits: jax.Array, position: Any) -> jax.Array:
        """With jaxkv's sampler, which on a CPU is faster than `jax.random.categorical`."""
        ones, rows = jnp.ones(len(logits)), jnp.arange(len(logits))
        sampling = Sampling(ones, 0 * rows, ones, 0 * ones)
        keys = Keys(jnp.zeros((len(logits), 2), jnp.uint32), rows)
        place = jnp.full_like(rows, position)
        return draw(below_highest(logits), sampling, keys, rows, place, jax.default_backend())[0]

    def step(state: tuple[Dense, jax.Array], position: jax.Array) -> Any:
        cache, logits = _feed(model, state[0], state[1][:, None], position)
        tokens = sample(logits, position)
        return (cache, tokens), tokens

    return lax.scan(step, (cache, sample(logits, 0)), start + jnp.arange(new - 1))


def prefill(model: Decoder, prompts: jax.Array, n: int, new: int) -> Any:
    """A cache of `n` rows for each prompt, from one prefill that is copied."""
    prefilled = _prefill(model, prompts, prompts.shape[1] + new)
    return jax.tree.map(lambda x: jnp.concatenate([x] * n), prefilled)


def decode(model: Decoder, prefilled: Any, start: int, new: int) -> Any:
    """Samples `new` tokens for every row at temperature 1."""
    return _decode(model, *prefilled, start, new)
