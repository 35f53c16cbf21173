"""Dense attention in NumPy, and two ways to drive the paged one against it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxkv
from jaxkv.attention import (
    AttentionOptions,
    LayerView,
    attend_layer,
    choose_backend,
    empty_pages,
    write_layer,
)
from jaxkv.attention.storage.codec import encode
from jaxkv.batch import Batch
from jaxkv.config import groups_of, table_width
from tests.kinds import first_seen
from tests.platforms import placement_on

DTYPES = [jnp.float32, jnp.float16, jnp.bfloat16, jnp.int8, jnp.float8_e4m3fn]


def dense(spec, q, k, v, scale=None, soft_cap=None, sinks=None, score_mod=None):
    """The output and the log-sum-exp. `q[Q, heads, D]` stands at the last Q positions of `k`."""
    q, k, v = (np.asarray(x, np.float64) for x in (q, k, v))
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    y, lse = np.empty((*q.shape[:2], v.shape[2])), np.empty(q.shape[:2])
    for nth, position in enumerate(range(len(k) - len(q), len(k))):
        seen = np.arange(first_seen(spec, position), position + 1)
        with np.errstate(invalid="ignore"):
            scores = np.einsum("hd,khd->hk", q[nth], k[seen]) * (scale or q.shape[2] ** -0.5)
            scores = soft_cap * np.tanh(scores / soft_cap) if soft_cap else scores
            if score_mod:
                scores = score_mod(np, scores, np.arange(q.shape[1])[:, None], position, seen)
            lse[nth] = np.logaddexp.reduce(scores, axis=1)
            lse[nth] = lse[nth] if sinks is None else np.logaddexp(lse[nth], sinks)
            weights = np.where(scores == -np.inf, 0, np.exp(scores - lse[nth, :, None]))
            y[nth] = np.einsum("hk,khd->hd", weights, v[seen])
        finite = np.isfinite(k[seen]).all((0, 2)) & np.isfinite(v[seen]).all((0, 2))
        y[nth, ~finite] = lse[nth, ~finite] = np.nan
    return y, lse


def spans(counts, shape):
    """Each row's slice of the flattened tokens of a packed `(T,)` or padded `(B, T)` step."""
    counts = np.asarray(counts)
    offsets = np.cumsum(counts) - counts if len(shape) == 1 else np.arange(shape[0]) * shape[1]
    return [slice(offset, offset + count) for offset, count in zip(offsets, counts, strict=True)]


def assert_close(got, want, atol=2e-5):
    got = np.asarray(got, np.float64).reshape(np.shape(want))
    np.testing.assert_allclose(got, want, atol=atol, rtol=0, equal_nan=True)


def pages_for(platform, config):
    """A pool laid out and tiled as on `platform`, but held by the default device."""
    return empty_pages(config, placement_on(platform))


def is_latent(spec):
    return isinstance(spec, jaxkv.LatentAttention)


class History:
    """Draws q, k and v, remembers them by slot and layer, and knows what attention should give."""

    def __init__(self, config, group):
        self.config, self.group, self.kv = config, group, {}
        self.rng = np.random.default_rng(0)

    def draw(self, layer, shape):
        """q, k and v. A latent layer's v is None."""
        spec = self.config.layers[layer]
        if is_latent(spec):
            counts, dim = (2 * self.group, 1), spec.latent_dim + spec.rope_dim
        else:
            counts, dim = np.multiply(spec.num_kv_heads, (self.group, 1, 1)), spec.head_dim
        drawn = [self.rng.standard_normal((*shape, count, dim), np.float32) for count in counts]
        return [*drawn, None][:3]

    def remember(self, seq, layer, k, v):
        new = np.stack([k, k if v is None else v])
        self.kv[seq, layer] = np.hstack([self.kv.get((seq, layer), new[:, :0]), new])

    def expect(self, layer, seqs, counts, q, k=None, v=None, **options):
        """The output, with the log-sum-exp left in `self.lse`. With no k, nothing is added."""
        spec, rows = self.config.layers[layer], spans(counts, q.shape[:-2])
        q, k, v = jax.tree.map(lambda x: np.float32(x).reshape(-1, *x.shape[-2:]), (q, k, v))
        width = spec.latent_dim if is_latent(spec) else spec.head_dim
        want, self.lse = np.zeros((*q.shape[:2], width)), np.full(q.shape[:2], -np.inf)
        for seq, row in zip(seqs, rows, strict=True):
            if k is not None:
                self.remember(seq, layer, k[row], None if v is None else v[row])
            keys, values = self.kv[seq, layer]
            want[row], self.lse[row] = dense(spec, q[row], keys, values[..., :width], **options)
        return want


class Session(History):
    """Drives a cache through the public API. Row b is slot b, and all slots are live."""

    def __init__(self, config, group=2, **options):
        super().__init__(config, group)
        self.seqs = np.arange(config.max_seqs)
        prompts = np.zeros((config.max_seqs, 1), np.int32)
        cache = jaxkv.init(config, **options)
        cache = cache.replace(pages=poisoned(cache.pages, self.rng))
        self.cache, _ = jaxkv.admit(cache, self.seqs, prompts, np.ones_like(self.seqs))

    def open(self, counts, shape):
        self.counts = counts
        self.tokens = self.rng.integers(1, 2**30, shape)
        self.cache, self.step = jaxkv.allocate(self.cache, self.seqs, self.tokens, counts)

    def attend(self, layer, q, k=None, v=None, atol=2e-5, return_lse=False, **options):
        """Here `score_mod` takes NumPy or its JAX twin first, so that it serves both sides."""
        want = self.expect(layer, self.seqs, self.counts, q, k, v, **options)
        if options.get("score_mod"):
            options["score_mod"] = functools.partial(options["score_mod"], jnp)
        self.cache, y, *lse = jaxkv.attend(
            self.cache, self.step, layer, q, k, v, return_lse=return_lse, **options
        )
        assert (y.shape, y.dtype) == ((*q.shape[:-1], want.shape[-1]), q.dtype)
        assert_close(y, want, atol)
        if return_lse:
            assert (lse[0].shape, lse[0].dtype) == (q.shape[:-1], jnp.float32)
            assert_close(lse[0], self.lse, atol)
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
        for group, spec in enumerate(groups_of(self.config).specs):
            for seq, length in enumerate(self.lengths):
                tables[seq, group, : first_seen(spec, length) // self.config.block_size] = -1
        return tables

    def feed(self, counts, shape, edit=None, atol=2e-5, backend="portable", soft_cap=None):
        """One step in every layer. `edit(q, k, v)` may replace what was drawn."""
        batch, tables = self.batch(counts, shape), self.trimmed_tables()
        one_shape = len({spec.page_shape for spec in self.config.layers}) == 1
        for layer, spec in enumerate(self.config.layers):
            qkv = self.draw(layer, shape)
            qkv = edit(*qkv) if edit else qkv
            specs = tuple(dict.fromkeys(self.config.layers)) if one_shape else (spec,)
            options = specs, AttentionOptions(qkv[0].shape[-1] ** -0.5, soft_cap), backend
            self.pages, y = _write_and_attend(options, self.pages, tables, layer, batch, *qkv)
            want = self.expect(layer, range(len(counts)), counts, *qkv, soft_cap=soft_cap)
            assert_close(y, want, atol)
        self.lengths += np.asarray(counts, np.int32)

    def write(self, counts, shape):
        """One step in every layer, with no attention."""
        batch, tables = self.batch(counts, shape), self.trimmed_tables()
        for layer, spec in enumerate(self.config.layers):
            k, v = jax.tree.map(lambda x: x.reshape(-1, *x.shape[-2:]), self.draw(layer, shape)[1:])
            self.pages = _write((spec,), self.pages, tables, layer, batch, k, v)
            for seq, row in enumerate(spans(counts, shape)):
                self.remember(seq, layer, k[row], None if v is None else v[row])
        self.lengths += np.asarray(counts, np.int32)

    def poison(self):
        self.pages = poisoned(self.pages, self.rng)


def poisoned(pages, rng):
    """The whole pool, filled with what NaN and infinities leave behind in each kind of layer."""
    specs, tokens = (
        groups_of(pages.config).distinct_specs,
        len(pages.values) * pages.config.block_size,
    )
    kind = rng.integers(len(specs), size=tokens)
    for nth, spec in enumerate(specs):
        heads, *dims = spec.page_shape
        parts = (rng.choice(np.float32([np.nan, np.inf, -3e38]), (tokens, heads, n)) for n in dims)
        pages = _fill(pages, spec.splits_heads, kind == nth, *parts)
    return pages


@functools.partial(jax.jit, static_argnums=0)
def _write_and_attend(static, pages, tables, layer, batch, *qkv):
    specs, options, wanted = static
    backend = choose_backend(wanted, pages, specs, options)
    view = LayerView.of(pages.config, tables, layer, specs)
    q, k, v = jax.tree.map(lambda x: x.reshape(-1, *x.shape[-2:]), qkv)
    pages = write_layer(pages, view, batch, k, v)
    plan = backend.plan(pages.config, pages.placement, tables, batch)
    return attend_layer(backend, pages, view, batch, plan, q, options)[:2]


@functools.partial(jax.jit, static_argnums=0)
def _write(specs, pages, tables, layer, batch, k, v):
    return write_layer(pages, LayerView.of(pages.config, tables, layer, specs), batch, k, v)


@functools.partial(jax.jit, static_argnums=1)
def _fill(pages, splits_heads, mask, k, v):
    def fill(pages, mask, k, v):
        page, offset = jnp.divmod(jnp.arange(len(k)), pages.config.block_size)
        return pages.put(page, offset, mask, *encode(k, v, pages.config.dtype))

    axis = 1 if splits_heads else None
    return pages.update(fill, mask, k, v, heads=(None, axis, axis))
