"""Moves whole blocks: within the pool, and to and from a layout that no backend shapes."""

import functools

import jax
import jax.numpy as jnp

from jaxkv.attention.codec import Encoded, made_safe
from jaxkv.attention.pages import Pages
from jaxkv.config import groups_of
from jaxkv.loops import fori_loop, iota, row_of, running_total
from jaxkv.masked import peek


@jax.jit
def copy_blocks(pages: Pages, sources: jax.Array, targets: jax.Array) -> Pages:
    """Copies all layers of `sources[n]` to `targets[n]`, which are other blocks, or -1 to skip."""
    if not len(targets):
        return pages
    at_once = 2 if pages.platform == "cpu" else 8  # A scatter of one may copy the pool.

    def copy_all(pages: Pages, sources: jax.Array, targets: jax.Array) -> Pages:
        done_by = running_total(targets >= 0)

        def copy_some(turn: jax.Array, pages: Pages) -> Pages:
            nth = turn * at_once + iota(at_once)
            pair = row_of(nth, done_by)
            source, target = (_pages_of(pages, peek(x, pair)) for x in (sources, targets))
            return pages.copy(source, target, (nth < done_by[-1])[:, None])

        return fori_loop(-(-done_by[-1] // at_once), copy_some, pages)

    return pages.update(copy_all, sources, targets, heads=(None, None))


@functools.partial(jax.jit, static_argnames="group")
def export_blocks(
    pages: Pages, group: int, blocks: jax.Array
) -> tuple[jax.Array, jax.Array | None]:
    """`blocks[n]` of one group: K and V `[n, layers, 2, S, H, D]`, and scales without the D."""
    groups = groups_of(pages.config)

    def export(pages: Pages, blocks: jax.Array) -> Encoded:
        kv = pages.take_tokens(_pages_of(pages, blocks).reshape(-1, 1), groups.specs[group])
        return jax.tree.map(lambda x: x.reshape(len(blocks), groups.size, *x.shape[1:]), kv)

    kv, scales = pages.compute(export, blocks, heads=(None,), result=4)
    return kv, None if scales is None else scales[..., 0]


@functools.partial(jax.jit, static_argnames="group")
def import_blocks(
    pages: Pages, group: int, blocks: jax.Array, kv: jax.Array, scales: jax.Array | None
) -> Pages:
    """Puts what `export_blocks` gave into `blocks[n]`, skipping -1."""
    config, groups = pages.config, groups_of(pages.config)
    spec = groups.specs[group]
    shape = len(blocks), groups.size, 2, config.block_size, spec.num_kv_heads, spec.head_dim
    if (kv.shape, kv.dtype) != (shape, config.dtype):
        raise ValueError(f"kv must be {config.dtype}{list(shape)}, got {kv.dtype}{list(kv.shape)}")

    def store(pages: Pages, blocks: jax.Array, kv: Encoded) -> Pages:
        page, offset, mask = jnp.broadcast_arrays(
            _pages_of(pages, blocks)[:, :, None],
            iota(config.block_size)[None, None, :],
            (blocks >= 0)[:, None, None],
        )
        tokens = jax.tree.map(lambda x: jax.lax.collapse(x.swapaxes(2, 3), 0, 3), kv)
        return pages.put(page.ravel(), offset.ravel(), mask.ravel(), made_safe(tokens))

    given = Encoded(kv, None if scales is None else scales[..., None])
    return pages.update(store, blocks, given, heads=(None, 4))


def _pages_of(pages: Pages, blocks: jax.Array) -> jax.Array:
    """`[n, layers]`: every page of `blocks[n]`."""
    return pages.page_of(iota(groups_of(pages.config).size)[None, :], blocks[:, None])
