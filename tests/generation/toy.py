"""A model that compiles quickly, and whose every logit depends on all that its layers see."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxkv

VOCAB, DIM = 12, 8


def weights(seed, layers):
    rng = np.random.default_rng(seed)
    shapes = {
        "embed": (VOCAB, DIM),
        "position": (128, DIM),
        "qkv": (layers, DIM, 3 * DIM),
        "head": (DIM, VOCAB),
    }
    return {name: 0.6 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def paged(params, cache, step):
    x = jnp.asarray(params["embed"])[step.tokens] + jnp.asarray(params["position"])[step.positions]
    for layer, qkv in enumerate(params["qkv"]):
        q, k, v = jnp.split((x @ qkv)[..., None, :], 3, axis=-1)
        cache, y = jaxkv.attend(cache, step, layer, q, k, v)
        x = jnp.tanh(x + y[..., 0, :])
    return cache, step.last(x) @ params["head"]


def model(params):
    return jax.tree_util.Partial(paged, params)


def logprobs(params, windows, tokens):
    """`[len(tokens), VOCAB]`, in NumPy and with no cache."""
    position = np.arange(len(tokens))
    behind = position[:, None] - position[None]
    x = params["embed"][tokens] + params["position"][position]
    for window, qkv in zip(windows, params["qkv"], strict=True):
        q, k, v = np.split(x @ qkv, 3, axis=-1)
        seen = (behind >= 0) & (behind < (window or len(tokens)))
        scores = np.where(seen, np.exp(q @ k.T / np.sqrt(DIM)), 0)
        x = np.tanh(x + scores / scores.sum(1, keepdims=True) @ v)
    logits = x @ params["head"]
    return logits - np.log(np.exp(logits).sum(1, keepdims=True))


def config(windows, **sizes):
    layers = [jaxkv.SlidingWindow(1, DIM, w) if w else jaxkv.FullAttention(1, DIM) for w in windows]
    return jaxkv.CacheConfig(layers, **sizes)
