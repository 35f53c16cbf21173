"""The toy model with attachments and extras, and what it must compute for one sequence."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxkv
from tests.generation import toy


def apply(params, cache, step):
    x = jnp.asarray(params["embed"])[step.tokens]
    if step.embeddings is not None:
        x = jnp.where(step.is_embedded[..., None], step.embeddings, x)
    if step.inputs is not None:
        x += step.inputs["shift"][step.rows]
    cache, last = toy.run_layers(params, cache, step, x)
    return cache, last @ params["head"], {"hidden": last, "position": step.last(step.positions)}


def model(params):
    return jax.tree_util.Partial(apply, params)


def expected(params, layers, tokens, shift=0.0, embeddings=None):
    """Each position's logprobs and hidden state. `embeddings` have no axis R."""
    x, last = np.float64(params["embed"][tokens]), np.arange(len(tokens))
    if embeddings is not None:
        placed = dict(zip(embeddings.positions.tolist(), embeddings.vectors, strict=True))
        for position in sorted(placed.keys() - {-1}, reverse=True):
            x[position] = placed[position]
            if embeddings.bidirectional and position + 1 in placed:
                last[position] = last[position + 1]
    hidden = toy.run_dense(params, layers, x + shift, last)
    return toy.log_softmax(hidden @ params["head"]), hidden


def row(embeddings, request):
    return jax.tree.map(lambda column: column[request], embeddings)


def image(seed, start, count, bidirectional=True, width=None):
    """One prompt's run of vectors, padded to `width`."""
    vectors = np.random.default_rng(seed).standard_normal((width or count, toy.DIM), np.float32)
    nth = np.arange(len(vectors))
    return jaxkv.Embeddings(vectors, np.where(nth < count, start + nth, -1), bidirectional)


def stack(*each):
    return jax.tree.map(lambda *rows: np.stack(rows), *each)
