"""Dense attention in NumPy, and two ways to drive the paged one against it."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jaxkv
from jaxkv.attention import LayerView, Scoring, attend_layer, empty_pages, write_layer
from jaxkv.attention.codec import encode
from jaxkv.batch import Batch
from jaxkv.config import groups_of, table_width

DTYPES = [jnp.float32, jnp.float16, jnp.bfloat16, jnp.int8, jnp.float8_e4m3fn]


def dense(q, k, v, window=None, scale=None, soft_cap=None):
    """`q[Q, heads, D]` stands at the last Q positions of `k` and `v`."""
    q, k, v = (np.asarray(x, np.float64) for x in (q, k, v))
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    y = np.empty_like(q)
    for nth, end in enumerate(range(len(k) - len(q) + 1, len(k) + 1)):
        seen = slice(max(0, end - (window or end)), end)
        with np.errstate(invalid="ignore"):
            scores = np.einsum("hd,khd->hk", q[nth], k[seen]) * (scale or q.shape[2] ** -0.5)
            scores = soft_cap * np.tanh(scores / soft_cap) if soft_cap else scores
            weights = np.exp(scores - scores.max(1, keepdims=True))
            y[nth] = np.einsum("hk,khd->hd", weights / weights.sum(1, keepdims=True), v[seen])
        y[nth, ~np.isfinite(k[seen] + v[seen]).all((0, 2))] = np.nan
    return y


def spans(counts, shape):
    """Each row's slice of the flattened tokens of a packed `(T,)` or padded `(B, T)` step."""
    counts = np.asarray(counts)
    offsets = np.cumsum(counts) - counts if len(shape) == 1 else np.arange(shape[0]) * shape[1]
    return [slice(offset, offset + count) for offset, count in zip(offsets, counts, strict=True)]


def assert_close(got, want, atol=2e-5):
    got = np.asarray(got, np.float64).reshape(np.shape(want))
    np.testing.assert_allclose(got, want, atol=atol, rtol=0, equal_nan=True)


def pages_for(platform, config, **options):
    """A pool laid out and tiled as on `platform`, but held by the default device."""
    with mock.patch("jaxkv.attention.pages.target_platform", return_value=platform):
        return empty_pages(config, **options)


class History:
    """Draws q, k and v, remembers them by slot and layer, and knows what attention should give."""

    def __init__(self, config, group):
        self.config, self.group, self.kv = config, group, {}
        self.rng = np.random.default_rng(0)

    def draw(self, layer, shape):
        spec = self.config.layers[layer]
        heads = spec.num_kv_heads
        return [
            self.rng.standard_normal((*shape, count, spec.head_dim), np.float32)
            for count in (heads * self.group, heads, heads)
        ]

    def expect(self, layer, seqs, counts, q, k, v, **options):
        rows = spans(counts, q.shape[:-2])
        q, k, v = (np.asarray(x, np.float32).reshape(-1, *x.shape[-2:]) for x in (q, k, v))
        want = np.zeros(q.shape)
        for seq, row in zip(seqs, rows, strict=True):
            new = np.stack([k[row], v[row]])
            held = self.kv[seq, layer] = np.hstack([self.kv.get((seq, layer), new[:, :0]), new])
            want[row] = dense(q[row], *held, self.config.layers[layer].window, **options)
        return want


class Session(History):
    """Drives a cache through the public API. Row b is slot b, and all slots are live."""

    def __init__(self, config, group=2, **options):
        super().__init__(config, group)
        self.seqs = np.arange(config.max_seqs)
        prompts = np.zeros((config.max_seqs, 1), np.int32)
        cache = jaxkv.init(config, **options)
        self.cache, _ = jaxkv.admit(cache, self.seqs, prompts, np.ones_like(self.seqs))

    def open(self, counts, shape):
        self.counts = counts
        self.tokens = self.rng.integers(1, 2**30, shape)
        self.cache, self.step = jaxkv.allocate(self.cache, self.seqs, self.tokens, counts)

    def attend(self, layer, q, k, v, atol=2e-5, **options):
        self.cache, y = jaxkv.attend(self.cache, self.step, layer, q, k, v, **options)
        assert (y.shape, y.dtype) == (q.shape, q.dtype)
        assert_close(y, self.expect(layer, self.seqs, self.counts, q, k, v, **options), atol)
        return y

    def feed(self, counts, shape, **options):
        """One whole step, checked in every layer."""
        self.open(counts, shape)
        for layer in range(len(self.config.layers)):
            self.attend(layer, *self.draw(layer, shape), **options)
        self.cache = jaxkv.commit(self.cache, self.step)


class Bare(History):
    """Drives `jaxkv.attention` alone, over shuffled tables: no bookkeeping has to be compiled."""

    def __init__(self, config, platform, group=2):
        super().__init__(config, group)
        self.pages = pages_for(platform, config)
        shape = config.max_seqs, len(groups_of(config)), table_width(config)
        self.tables = self.rng.permutation(config.num_blocks)[: np.prod(shape)].reshape(shape)
        self.lengths = np.zeros(config.max_seqs, np.int32)

    def batch(self, counts, shape):
        counts, size = np.asarray(counts), np.prod(shape)
        rows, positions, mask = np.zeros(size, int), np.zeros(size, int), np.zeros(size, bool)
        places = spans(counts, shape)
        for row, span in enumerate(places):
            rows[span], mask[span] = row, True
            positions[span] = self.lengths[row] + np.arange(counts[row])
        offsets = [span.start for span in places]
        ints = np.arange(len(counts)), offsets, self.lengths, counts, rows, positions
        return Batch(*(np.array(x, np.int32) for x in ints), mask, shape[-1], len(shape) == 1)

    def trimmed_tables(self):
        tables = self.tables.astype(np.int32)
        for group, window in enumerate(groups_of(self.config).windows):
            for seq, length in enumerate(self.lengths):
                tables[seq, group, : max(0, length - window + 1) // self.config.block_size] = -1
        return tables

    def feed(self, counts, shape, edit=None, atol=2e-5, backend="portable", soft_cap=None):
        """One step in every layer. `edit(q, k, v)` may replace what was drawn."""
        batch, tables = self.batch(counts, shape), self.trimmed_tables()
        one_shape = len({(s.num_kv_heads, s.head_dim) for s in self.config.layers}) == 1
        for layer, spec in enumerate(self.config.layers):
            qkv = self.draw(layer, shape)
            qkv = edit(*qkv) if edit else qkv
            specs = tuple(dict.fromkeys(self.config.layers)) if one_shape else (spec,)
            options = specs, Scoring(spec.head_dim**-0.5, soft_cap), backend
            self.pages, y = _write_and_attend(options, self.pages, tables, layer, batch, *qkv)
            want = self.expect(layer, range(len(counts)), counts, *qkv, soft_cap=soft_cap)
            assert_close(y, want, atol)
        self.lengths += np.asarray(counts, np.int32)

    def poison(self):
        """Fills the whole pool with what NaN and infinities leave behind."""
        size, count = self.config.block_size, len(self.pages.values)
        spec = max(self.config.layers, key=lambda s: s.num_kv_heads * s.head_dim)
        shape = count * size, 2, spec.num_kv_heads, spec.head_dim
        self.pages = _fill(self.pages, self.rng.choice([np.nan, np.inf, -3e38], shape))


@functools.partial(jax.jit, static_argnums=0)
def _write_and_attend(options, pages, tables, layer, batch, *qkv):
    specs, scoring, backend = options
    view = LayerView.of(pages.config, tables, layer, specs)
    q, k, v = (x.reshape(-1, *x.shape[-2:]) for x in qkv)
    pages = write_layer(pages, view, batch, k, v)
    return attend_layer(pages, view, batch, q, scoring, backend)


@jax.jit
def _fill(pages, kv):
    page, offset = jnp.divmod(jnp.arange(len(kv)), pages.config.block_size)
    return pages.put(page, offset, page >= 0, encode(kv, pages.config.dtype))
