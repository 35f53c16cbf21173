"""A model that compiles quickly, and whose every logit depends on all that its layers see."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

import jaxkv
from tests.kinds import first_seen

VOCAB, DIM = 12, 8
FULL, WINDOW = jaxkv.FullAttention(1, DIM), jaxkv.SlidingWindow(1, DIM, 6)
LATENT, CHUNKED = jaxkv.LatentAttention(DIM, DIM), jaxkv.ChunkedAttention(1, DIM, 8)
STATE = jaxkv.RecurrentState(jax.ShapeDtypeStruct((DIM,), jnp.float32))


def weights(seed, layers, vocab=VOCAB):
    rng = np.random.default_rng(seed)
    shapes = {
        "embed": (vocab, DIM),
        "position": (128, DIM),
        "qkv": (layers, DIM, 3 * DIM),
        "head": (DIM, vocab),
    }
    return {name: 0.6 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def cell(state, x, xp=jnp):
    """It forgets so slowly that a wrong state shows many tokens later."""
    state = 0.97 * xp.roll(state, 1) + 0.3 * x
    return state, xp.sin(state)


def paged(params, cache, step):
    cache, last = run_layers(params, cache, step, jnp.asarray(params["embed"])[step.tokens])
    return cache, last @ params["head"]


def run_layers(params, cache, step, x):
    x += jnp.asarray(params["position"])[step.positions]
    for layer, (spec, qkv) in enumerate(zip(cache.config.layers, params["qkv"], strict=True)):
        q, k, v = jnp.split((x @ qkv)[..., None, :], 3, axis=-1)
        if spec == STATE:
            cache, y = jaxkv.recur(cache, step, layer, cell, v[..., 0, :])
        elif spec == LATENT:
            q, k = jnp.concatenate([0 * q, q], axis=-1), jnp.concatenate([v, k], axis=-1)
            cache, y = jaxkv.attend(cache, step, layer, q, k, scale=DIM**-0.5)
        else:
            cache, y = jaxkv.attend(cache, step, layer, q, k, v)
        x = jnp.tanh(x + y.reshape(x.shape))
    return cache, step.last(x)


def model(params):
    return jax.tree_util.Partial(paged, params)


def logprobs(params, layers, tokens):
    """`[len(tokens), VOCAB]`, in float64 and with no cache."""
    hidden = run_dense(params, layers, params["embed"][tokens], np.arange(len(tokens)))
    return log_softmax(hidden @ params["head"])


def run_dense(params, layers, x, last_visible):
    position = np.arange(len(x))
    x = np.float64(x + params["position"][position])
    for spec, qkv in zip(layers, params["qkv"], strict=True):
        q, k, v = np.split(x @ qkv, 3, axis=-1)
        if spec == STATE:
            state, y = np.zeros(DIM), np.empty_like(v)
            for token in position:
                state, y[token] = cell(state, v[token], np)
        else:
            first = np.array([first_seen(spec, p) for p in position])
            seen = (first[:, None] <= position) & (position <= last_visible[:, None])
            scores = np.where(seen, np.exp(q @ k.T / np.sqrt(DIM)), 0)
            y = scores / scores.sum(1, keepdims=True) @ v
        x = np.tanh(x + y)
    return x


def log_softmax(logits):
    return logits - np.log(np.exp(logits).sum(1, keepdims=True))


def ban(token, logits, sample):
    return jnp.where(jnp.arange(len(logits)) == token, -jnp.inf, logits)


def hash_of(state, tokens):
    for token in tokens:
        state = (31 * state + token + 1) % 10_007
    return state


# Its state depends on every token so far, and so does the token that it bans.
HASHER = jaxkv.Processor(
    apply=lambda logits, sample: ban(sample.state % VOCAB, logits, sample),
    init=lambda request: request,
    update=lambda state, token: hash_of(state, [token]),
)


class Liar(struct.PyTreeNode):
    """Passes on another drafter's guesses as certain, with nonsense at about one place in five."""

    honest: jaxkv.SuffixDrafter
    calls: int = 0

    @property
    def max_tokens(self):
        return self.honest.max_tokens

    def propose(self, texts):
        honest, tokens, _ = self.honest.propose(texts)
        noise = jax.random.randint(jax.random.key(self.calls), tokens.shape, -2, 6 * VOCAB)
        return Liar(honest, self.calls + 1), jnp.where(noise < VOCAB + 2, noise, tokens), 1.0
