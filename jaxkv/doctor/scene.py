"""One attention layer in the middle of a step, set up with no bookkeeping to compile."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxkv.attention import (
    AttentionOptions,
    LayerView,
    Pages,
    attend_layer,
    empty_pages,
    write_layer,
)
from jaxkv.attention.backends import Backend
from jaxkv.batch import Batch
from jaxkv.config import CacheConfig
from jaxkv.layers import PagedLayer
from jaxkv.placement import Placement

_BLOCK_SIZE = 16


class Scene(NamedTuple):
    """A pool that holds the rows' earlier tokens, in shuffled blocks, and the step that follows."""

    pages: Pages
    view: LayerView
    batch: Batch
    q: jax.Array  # [N, heads, D]
    k: jax.Array  # [N, H, D]
    v: jax.Array | None

    @classmethod
    def of(
        cls,
        spec: PagedLayer,
        pool_dtype: DTypeLike,
        cached: Sequence[int],
        q: Sequence[np.ndarray],
        kv: Sequence[np.ndarray],
        unused_bytes: int = 0,
    ) -> Self:
        """Row b has the queries `q[b]`, and `kv[b][2, T, H, D]`: `cached[b]` old, and then new."""
        rows, blocks = len(cached), -(-max(x.shape[1] for x in kv) // _BLOCK_SIZE)
        config = CacheConfig([spec], 1, rows, blocks * _BLOCK_SIZE, _BLOCK_SIZE, pool_dtype)
        unused = unused_bytes // config.block_bytes
        config = dataclasses.replace(config, num_blocks=unused + rows * blocks)
        tables = unused + np.random.default_rng(0).permutation(rows * blocks).astype(np.int32)
        view = LayerView.of(config, jnp.asarray(tables.reshape(rows, 1, -1)), jnp.int32(0), (spec,))

        def packed(parts: list[np.ndarray]) -> tuple[jax.Array, jax.Array | None]:
            k, v = np.concatenate(parts, axis=1)
            return jnp.asarray(k), jnp.asarray(v) if spec.takes_values else None

        pages = empty_pages(config, Placement.of())
        assert pages is not None
        if any(cached):
            old = packed([x[:, :count] for x, count in zip(kv, cached, strict=True)])
            pages = _write(pages, view, _batch([0] * rows, cached), *old)
        new = packed([x[:, count:] for x, count in zip(kv, cached, strict=True)])
        batch = _batch(cached, [len(x) for x in q])
        return cls(pages, view, batch, jnp.asarray(np.concatenate(q)), *new)

    def plan(self, backend: Backend) -> Any:
        return backend.plan(self.pages.config, self.pages.placement, self.view.tables, self.batch)

    def attend(
        self, backend: Backend, plan: Any, options: AttentionOptions
    ) -> tuple[Pages, jax.Array, jax.Array | None]:
        """The step's write and its attention."""
        pages = write_layer(self.pages, self.view, self.batch, self.k, self.v)
        return attend_layer(backend, pages, self.view, self.batch, plan, self.q, options)


def narrow_dtype(placement: Placement) -> DTypeLike:
    """The 16-bit dtype that suits a device."""
    is_old_gpu = placement.platform == "gpu" and not placement.multiplies_bfloat16
    return jnp.float16 if is_old_gpu else jnp.bfloat16


def _batch(starts: Sequence[int], counts: Sequence[int]) -> Batch:
    """Rows back to back. Rows of one length are a padded step, as decoding makes it."""
    offsets, rows = np.cumsum(counts) - counts, np.repeat(np.arange(len(counts)), counts)
    positions = np.arange(len(rows)) + (starts - offsets)[rows]
    fields = np.arange(len(counts)), offsets, starts, counts, rows, positions
    seqs, first, start, count, row, position = (jnp.asarray(x, jnp.int32) for x in fields)
    packed = len(set(counts)) > 1
    width = len(rows) if packed else counts[0]
    return Batch(seqs, first, start, count, row, position, jnp.ones(len(rows), bool), width, packed)


_write = jax.jit(write_layer, donate_argnums=0)
