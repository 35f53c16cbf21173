"""The calls that touch K and V: `attend`, and `write` and `read` for an attention of one's own."""

import functools
import math
import numbers
import reprlib
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxkv.attention import (
    LayerView,
    Pages,
    Scoring,
    attend_layer,
    read_layer,
    write_layer,
)
from jaxkv.blocks.books import Books
from jaxkv.cache.arguments import checked_layer, int_array
from jaxkv.cache.state import Cache, books_of
from jaxkv.cache.step import Step, open_batch, opened_of
from jaxkv.config import LayerSpec
from jaxkv.masked import peek

Specs = tuple[LayerSpec, ...]


def attend(
    cache: Cache,
    step: Step,
    layer: int | jax.Array,
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    scale: float | jax.Array | None = None,
    soft_cap: float | None = None,
    backend: str = "auto",
) -> tuple[Cache, jax.Array]:
    """Writes the step's K and V, then runs causal attention over each sequence so far.

    Args:
      layer: May be traced if all layers have one shape. Out of range, it then writes nothing and
        gives NaN.
      q: `step.tokens.shape + (heads, head_dim)`. `heads` is a multiple of `num_kv_heads`, and
        query head h uses KV head `h // (heads // num_kv_heads)`.
      k, v: `step.tokens.shape + (num_kv_heads, head_dim)`.
      scale: Multiplies the scores; `head_dim ** -0.5` by default.
      soft_cap: If given, scores become `soft_cap * tanh(scores / soft_cap)`.
      backend: "portable", "pallas" (a TPU kernel), or "auto" for `attention_backend(cache)`.

    Returns:
      The cache, and the output in the shape and dtype of `q`. Padding gives 0, and the tokens of
      a refused row give NaN. So does a query that sees a K or a V which is not finite.
    """
    layer, specs = _layer_and_specs(cache, layer)
    k, v = _keys_and_values(cache, step, specs[0], k, v)
    q = _heads("q", q, step, specs[0], grouped=True)
    if isinstance(scale, jax.Array) and scale.shape == ():
        factor, scale = scale, 1.0
    else:
        factor, scale = None, specs[0].head_dim ** -0.5 if scale is None else scale
    cap = None if soft_cap is None else _number("soft_cap", soft_cap, above=0)
    options = specs, Scoring(_number("scale", scale), cap), cache.pages.backend(backend)
    pages, y = _attend(*options, cache.pages, cache.books, step, layer, q, k, v, factor)
    return cache.replace(pages=pages), y


def attention_backend(cache: Cache) -> str:
    """What `attend` runs by default on this cache: "pallas" or "portable"."""
    books_of(cache)
    return cache.pages.backend("auto")


def write(cache: Cache, step: Step, layer: int | jax.Array, k: ArrayLike, v: ArrayLike) -> Cache:
    """Stores the step's `k` and `v`, both `step.tokens.shape + (num_kv_heads, head_dim)`.

    Padding and refused rows are not written. Values beyond the range of the pool's dtype saturate.
    """
    layer, specs = _layer_and_specs(cache, layer)
    k, v = _keys_and_values(cache, step, specs[0], k, v)
    return cache.replace(pages=_write(specs, cache.pages, cache.books, step, layer, k, v))


def read(
    cache: Cache, seqs: ArrayLike, layer: int | jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """A dense copy of one layer of `seqs[B]`, an open step included.

    `write` that step first: until then, its places hold whatever the block's last owner left.

    Returns:
      K and V, `[B, max_seq_len, num_kv_heads, head_dim]` in the pool's dtype (float32 for an 8-bit
      pool), and `valid`, `bool[B, max_seq_len]`. K and V are 0 where a token is not valid: past
      the end, trimmed, or in an empty slot. Where either was not finite, both read as NaN.
    """
    layer, specs = _layer_and_specs(cache, layer)
    return _read(specs, cache.pages, cache.books, int_array("seqs", seqs, ("B",)), layer)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _attend(
    specs: Specs,
    scoring: Scoring,
    backend: str,
    pages: Pages,
    books: Books,
    step: Step,
    layer: Any,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    factor: jax.Array | None,
) -> tuple[Pages, jax.Array]:
    view = LayerView.of(pages.config, books.seqs.tables, layer, specs)
    batch, refused = open_batch(books, step)
    pages = write_layer(pages, view, batch, _flat(k), _flat(v))
    queries = q if factor is None else q.astype(jnp.float32) * factor.astype(jnp.float32)
    pages, y = attend_layer(pages, view, batch, _flat(queries), scoring, backend)
    failed = refused | (batch.mask & ~view.exists)
    return pages, jnp.where(failed[:, None, None], jnp.nan, y).astype(q.dtype).reshape(q.shape)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
@functools.partial(jax.jit, static_argnums=0)
def _write(
    specs: Specs, pages: Pages, books: Books, step: Step, layer: Any, k: jax.Array, v: jax.Array
) -> Pages:
    view = LayerView.of(pages.config, books.seqs.tables, layer, specs)
    return write_layer(pages, view, open_batch(books, step)[0], _flat(k), _flat(v))


@_attend.defjvp
def _refuse_to_differentiate(*_: Any) -> NoReturn:
    raise TypeError(
        "attend and write cannot be differentiated: the cache holds values, not their gradients. "
        "Train with jaxkv.nnx.causal_attention, which is the same attention without a cache"
    )


_write.defjvp(_refuse_to_differentiate)


@functools.partial(jax.jit, static_argnums=0)
def _read(
    specs: Specs, pages: Pages, books: Books, seqs: jax.Array, layer: Any
) -> tuple[jax.Array, jax.Array, jax.Array]:
    view = LayerView.of(pages.config, books.seqs.tables, layer, specs)
    committed = peek(books.seqs.length, seqs)
    live = (seqs >= 0) & (seqs < pages.config.max_seqs) & (committed >= 0)
    lengths = jnp.where(live, committed + peek(books.seqs.pending, seqs), 0)
    return read_layer(pages, view, seqs, lengths)


def _flat(heads: jax.Array) -> jax.Array:
    return jax.lax.collapse(heads, 0, heads.ndim - 2)


def _layer_and_specs(cache: Cache, layer: Any) -> tuple[int | jax.Array, Specs]:
    """The checked layer, and the specs that it may have."""
    config = books_of(cache).config
    layer = checked_layer(config, layer)
    if isinstance(layer, int):
        return layer, (config.layers[layer],)
    specs = tuple(dict.fromkeys(config.layers))
    if len(shapes := {(spec.num_kv_heads, spec.head_dim) for spec in specs}) > 1:
        raise ValueError(
            "layer may be traced only if all layers have one (num_kv_heads, head_dim), "
            f"got {sorted(shapes)}. Pass a Python int"
        )
    return layer, specs


def _keys_and_values(
    cache: Cache, step: Step, spec: LayerSpec, k: Any, v: Any
) -> tuple[jax.Array, jax.Array]:
    k, v = _heads("k", k, step, spec), _heads("v", v, step, spec)
    if cache.pages.mesh is None and any(split := jax.typeof(k).sharding.spec):
        raise ValueError(f"k is sharded as {split}, but the cache is not: pass mesh= to jaxkv.init")
    return k, v


def _heads(name: str, value: Any, step: Step, spec: LayerSpec, grouped: bool = False) -> jax.Array:
    """`value` as floats with a token's heads in the last two axes."""
    opened_of(step)
    try:
        array = value if isinstance(value, jax.Array) else jnp.array(value)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be an array of floats, got {reprlib.repr(value)}") from None
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(f"{name} must have a floating dtype, got {array.dtype}")
    heads = spec.num_kv_heads
    if grouped and array.ndim >= 2:
        heads *= max(1, array.shape[-2] // heads)
    if array.shape != (*step.tokens.shape, heads, spec.head_dim):
        count = f"a multiple of {spec.num_kv_heads}" if grouped else heads
        expected = ", ".join(map(str, (*step.tokens.shape, count, spec.head_dim)))
        raise ValueError(
            f"{name} must have shape ({expected}): the step's tokens, heads and head_dim, "
            f"got {array.shape}"
        )
    return array


def _number(name: str, value: Any, above: float = -math.inf) -> float:
    if getattr(value, "shape", None) == () and not isinstance(value, jax.core.Tracer):
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not above < float(value) < math.inf:
        bound = f" and above {above}" if above > -math.inf else ""
        raise ValueError(f"{name} must be finite{bound}, got {value}")
    return float(value)
