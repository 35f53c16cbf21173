"""A step with long bidirectional runs, against the cache-free twin and a dense mask."""

import jax
import numpy as np

import jaxkv
from jaxkv.nnx import causal_attention

WINDOW, LENGTHS = 40, (330, 200, 21)
RUNS = [range(25, 300), range(301, 330)], [range(20, 30), range(150, 170)], []
CONFIG = jaxkv.CacheConfig(
    [jaxkv.FullAttention(1, 8), jaxkv.SlidingWindow(1, 8, WINDOW)], 240, 3, 330, 5, np.float32
)


def dense(q, k, v, runs, window):
    position = np.arange(len(q))
    seen = position <= position[:, None]
    for run in runs:
        seen[np.ix_(run, run)] = True
    seen &= position > position[:, None] - (window or len(q))
    weights = np.where(seen, np.exp(np.einsum("qhd,kd->hqk", q, k[:, 0]) / np.sqrt(8)), 0)
    return np.einsum("hqk,kd->qhd", weights / weights.sum(2, keepdims=True), v[:, 0])


def assert_runs_see_each_other(backend):
    """Each row has 20 tokens, and then gets the rest in one packed step."""
    random = np.random.default_rng(0)
    q, k, v = (random.standard_normal((3, 330, heads, 8), np.float32) for heads in (2, 1, 1))
    is_embedded = np.array([[any(p in run for run in runs) for p in range(330)] for runs in RUNS])
    positions = np.where(is_embedded, np.arange(330), -1)
    embeddings = jaxkv.Embeddings(np.ones((3, 330, 1), np.float32), positions, True)
    cache = jaxkv.admit(jaxkv.init(CONFIG), [0, 1, 2], [[0], [1], [2]], [1] * 3)[0]
    for counts in [20] * 3, np.subtract(LENGTHS, 20):
        tokens = random.integers(1000, size=500)  # Rows with equal tokens would share their blocks.
        cache, step = jaxkv.allocate(cache, [0, 1, 2], tokens, counts, embeddings=embeddings)
        index, mask = (np.asarray(step.rows), np.asarray(step.positions)), np.asarray(step.mask)
        for layer, window, sees_runs in (0, None, True), (1, WINDOW, True), (1, WINDOW, False):
            options = {"backend": backend, "bidirectional": sees_runs}
            cache, y = jaxkv.attend(cache, step, layer, q[index], k[index], v[index], **options)
            rows = zip(q, k, v, RUNS if sees_runs else [[]] * 3, strict=True)
            expected = np.stack([dense(*row, window) for row in rows])
            np.testing.assert_allclose(np.asarray(y)[mask], expected[index][mask], atol=2e-5)
            twin = jax.jit(causal_attention, static_argnames="window")
            y = twin(q, k, v, window=window, runs=is_embedded & sees_runs)
            np.testing.assert_allclose(y, expected, atol=2e-5)
        cache = jaxkv.commit(cache, step)
