"""Moves whole blocks: within the pool, and to and from an order that no backend shapes."""

import functools

import jax
import jax.numpy as jnp

from jaxkv._xla.loops import for_pairs, iota
from jaxkv.attention.storage.codec import Encoded, make_safe
from jaxkv.attention.storage.pages import Pages, distinct_heads, head_axis_of, repeat_heads
from jaxkv.config import CacheConfig, groups_of
from jaxkv.layers import PagedLayer


@jax.jit
def copy_blocks(pages: Pages, sources: jax.Array, targets: jax.Array) -> Pages:
    """Copies all layers of `sources[n]` to `targets[n]`, which are other blocks, or -1 to skip."""

    def copy_some(pages: Pages, source: jax.Array, target: jax.Array, mask: jax.Array) -> Pages:
        return pages.copy(_pages_of(pages, source), _pages_of(pages, target), mask[:, None])

    def copy_all(pages: Pages, sources: jax.Array, targets: jax.Array) -> Pages:
        return for_pairs(sources, targets, copy_some, pages, platform=pages.placement.platform)

    return pages.update(copy_all, sources, targets, heads=(None, None))


def block_shape(config: CacheConfig, spec: PagedLayer) -> tuple[int, ...]:
    """The shape of an exported block: `[layers, parts, block_size, H, D]`.

    Its two parts are the key part and the value part. Where their widths differ, there is one
    part, with the value's features before the key's. Scales always have two parts, and no D.
    """
    heads, key_dim, value_dim = spec.page_shape
    parts, dim = (2, key_dim) if key_dim == value_dim else (1, value_dim + key_dim)
    return groups_of(config).size, parts, config.block_size, heads, dim


@functools.partial(jax.jit, static_argnames="spec")
def export_blocks(
    pages: Pages, spec: PagedLayer, blocks: jax.Array
) -> tuple[jax.Array, jax.Array | None]:
    """`blocks[n]` of a group that stores what `spec` does, each in `block_shape`, and scales."""

    def joined(k: jax.Array, v: jax.Array) -> jax.Array:
        both = jnp.stack([k, v], 1) if k.shape == v.shape else jnp.concatenate([v, k], -1)[:, None]
        return both.reshape(len(blocks), -1, *both.shape[1:])

    def export(pages: Pages, blocks: jax.Array) -> Encoded:
        return jax.tree.map(
            joined, *pages.take_tokens(_pages_of(pages, blocks).reshape(-1, 1), spec)
        )

    stored = pages.compute(export, blocks, heads=(None,), result=head_axis_of(spec, 4))
    kv, scales = distinct_heads(stored, 4, spec, pages.placement)
    return kv, None if scales is None else scales[..., 0]


@functools.partial(jax.jit, static_argnames="spec")
def import_blocks(
    pages: Pages,
    spec: PagedLayer,
    blocks: jax.Array,
    kv: jax.Array,
    scales: jax.Array | None = None,
) -> Pages:
    """Puts what `export_blocks` gave into `blocks[n]`, skipping -1."""
    config, shape = pages.config, (len(blocks), *block_shape(pages.config, spec))
    if (kv.shape, kv.dtype) != (shape, config.dtype):
        raise ValueError(f"kv must be {config.dtype}{list(shape)}, got {kv.dtype}{list(kv.shape)}")

    def parts(both: jax.Array) -> list[jax.Array]:
        tokens = jax.lax.collapse(both.swapaxes(2, 3), 0, 3)
        if tokens.shape[1] == 2:
            return [tokens[:, 0], tokens[:, 1]]
        return jnp.split(tokens[:, 0], [spec.page_shape.value_dim], axis=-1)[::-1]

    def store(pages: Pages, blocks: jax.Array, given: Encoded) -> Pages:
        page, offset, mask = jnp.broadcast_arrays(
            _pages_of(pages, blocks)[:, :, None],
            iota(config.block_size)[None, None, :],
            (blocks >= 0)[:, None, None],
        )
        scales = [None, None] if given.scales is None else parts(given.scales)
        k, v = map(Encoded, parts(given.values), scales)
        return pages.put(page.ravel(), offset.ravel(), mask.ravel(), *make_safe(k, v))

    given = Encoded(kv, None if scales is None else scales[..., None])
    given = repeat_heads(given, 4, spec, pages.placement)
    return pages.update(store, blocks, given, heads=(None, head_axis_of(spec, 4)))


def _pages_of(pages: Pages, blocks: jax.Array) -> jax.Array:
    """`[n, layers]`: every page of `blocks[n]`."""
    return pages.page_of(iota(groups_of(pages.config).size)[None, :], blocks[:, None])
