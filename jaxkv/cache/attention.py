"""The calls that touch K and V: `attend`, and `write` and `read` for an attention of one's own."""

import functools
import math
import numbers
from typing import Any, Literal, overload

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxkv._xla.masked import NONE, after_reading, gather_clipped
from jaxkv.attention import (
    AttentionOptions,
    LayerView,
    Pages,
    attend_layer,
    choose_backend,
    explain,
    pool_backend,
    read_layer,
    write_layer,
)
from jaxkv.attention.backends import Backend
from jaxkv.attention.options import add_sinks
from jaxkv.batch import Batch
from jaxkv.blocks import gaps, rows
from jaxkv.blocks.state import BlockState
from jaxkv.cache.arguments import (
    ScoreMod,
    checked_layer,
    checked_score_mod,
    checked_sinks,
    float_array,
    int_array,
    jit_without_gradient,
)
from jaxkv.cache.state import Cache, checked_cache, with_written
from jaxkv.cache.step import Step, allocation_of, open_batch, plans_of
from jaxkv.config import groups_of
from jaxkv.layers import PagedLayer

Specs = tuple[PagedLayer, ...]


@overload
def attend(
    cache: Cache,
    step: Step,
    layer: int | jax.Array,
    q: ArrayLike,
    k: ArrayLike | None = None,
    v: ArrayLike | None = None,
    *,
    return_lse: Literal[False] = False,
    **options: Any,
) -> tuple[Cache, jax.Array]: ...


@overload
def attend(
    cache: Cache,
    step: Step,
    layer: int | jax.Array,
    q: ArrayLike,
    k: ArrayLike | None = None,
    v: ArrayLike | None = None,
    *,
    return_lse: Literal[True],
    **options: Any,
) -> tuple[Cache, jax.Array, jax.Array]: ...


def attend(  # type: ignore[misc]  # The overloads abbreviate the options.
    cache: Cache,
    step: Step,
    layer: int | jax.Array,
    q: ArrayLike,
    k: ArrayLike | None = None,
    v: ArrayLike | None = None,
    *,
    scale: float | jax.Array | None = None,
    soft_cap: float | None = None,
    backend: str = "auto",
    sinks: ArrayLike | None = None,
    score_mod: ScoreMod | None = None,
    return_lse: bool = False,
    spec: PagedLayer | None = None,
    bidirectional: bool = True,
) -> tuple[Any, ...]:
    """Writes the step's K and V, then runs causal attention over each sequence so far.

    With neither k nor v it only reads. A layer that shares an earlier one's K and V has no entry
    in the config, and passes that layer's number once the step has written it.

    Args:
      layer: May be traced if all attention layers have one shape, or if `spec` is given. If it then
        names no such layer, the call writes nothing and gives NaN.
      q: `step.tokens.shape + (heads, head_dim)`. `heads` is a multiple of `num_kv_heads`, and
        query head h uses KV head `h // (heads // num_kv_heads)`.
      k, v: `step.tokens.shape + (num_kv_heads, head_dim)`. A latent layer takes no v. There, k has
        one head, and q and k have `latent_dim + rope_dim` features.
      scale: Multiplies the scores; `q.shape[-1] ** -0.5` by default. A latent layer needs that of
        the model's unabsorbed heads, which it was trained with.
      soft_cap: If given, scores become `soft_cap * tanh(scores / soft_cap)`.
      backend: "portable", "pallas" (the GPU or TPU kernel), or "auto" for the best that serves.
      sinks: `float[heads]`: a logit that joins each softmax and has no value.
      score_mod: `score_mod(score, head, q_position, k_position)` gives the score to use, from the
        float32 one after scale and soft cap. It works element by element, and may close over JAX
        arrays, traced ones included. `head` counts over the whole model, also on a mesh. -inf hides
        a key, and nothing reveals one that the layer does not see.
      return_lse: Whether to return the log-sum-exp too.
      spec: The entry of `CacheConfig.layers` that `layer` must have.
      bidirectional: Whether the vectors of a bidirectional run see each other in this layer, as far
        back as its window or chunk allows. If not, it is causal throughout.

    Returns:
      The cache, and the output in the shape and dtype of `q`, but `latent_dim` wide in a latent
      layer. Padding gives 0, as does a query whose keys are all hidden. The tokens of a refused row
      give NaN. So does a query that sees a K or a V which is not finite, or a place that the layer
      has not written: in this step so far, or in a step that skipped the layer.

      With `return_lse`, also the float32 log-sum-exp of each query's scores and sink, in the shape
      `q.shape[:-1]`. It is -inf for padding.
    """
    pages, layer, specs = _paged_layer(cache, layer, spec)
    kv = None if k is None and v is None else _checked_kv(pages, step, specs[0], k, v)
    q = _checked_heads("q", q, step, specs[0], grouped=True)
    if not isinstance(return_lse, bool):
        raise TypeError(f"return_lse must be a Python bool, got {type(return_lse).__name__}")
    if isinstance(scale, jax.Array) and scale.shape == ():
        factor, scale = scale, 1.0
    else:
        factor, scale = None, q.shape[-1] ** -0.5 if scale is None else scale
    options = AttentionOptions(
        scale=_number("scale", scale),
        soft_cap=None if soft_cap is None else _number("soft_cap", soft_cap, above=0),
        needs_lse=return_lse or sinks is not None,
        score_mod=None if score_mod is None else checked_score_mod(score_mod),
        bidirectional=bool(bidirectional) and allocation_of(step).batch.last_visible is not None,
    )
    sinks = None if sinks is None else checked_sinks(sinks, q.shape[-2])
    chosen, state = choose_backend(backend, pages, specs, options), cache.block_state
    arrays = pages, state, step, layer, q, kv, factor, sinks, options
    pages, written, y, lse = _attend(specs, chosen, *arrays)
    cache = with_written(cache, written, pages=pages)
    return (cache, y, lse) if return_lse else (cache, y)


def attention_backend(cache: Cache) -> str:
    """What `attend` runs by default on this cache: "pallas" or "portable".

    A call that the kernel cannot serve, such as one with a `score_mod`, takes the portable path.
    """
    return pool_backend(checked_cache(cache).config, cache.placement).name


def explain_backend(cache: Cache) -> str:
    """`attention_backend` with its reasons, and the calls that miss the kernel, for a person."""
    return explain(checked_cache(cache).config, cache.placement)


def write(
    cache: Cache, step: Step, layer: int | jax.Array, k: ArrayLike, v: ArrayLike | None = None
) -> Cache:
    """Stores the step's `k` and `v`, which are as for `attend`, for an attention of one's own.

    Padding and refused rows are not written. Values beyond the range of the pool's dtype saturate.
    """
    pages, layer, specs = _paged_layer(cache, layer)
    kv = _checked_kv(pages, step, specs[0], k, v)
    pages, written = _write(specs, pages, cache.block_state, step, layer, kv)
    return with_written(cache, written, pages=pages)


def read(
    cache: Cache, seqs: ArrayLike, layer: int | jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """A dense copy of one attention layer of `seqs[B]`, an open step included.

    Returns:
      K and V, `[B, max_seq_len, num_kv_heads, head_dim]` in the pool's dtype (float32 for an 8-bit
      pool), and `valid`, `bool[B, max_seq_len]`. K and V are 0 where a token is not valid: past
      the end, trimmed, never written, or in an empty slot. Where either was not finite, both read
      as NaN. In a latent layer K is the stored vector, as one head, and V is its first
      `latent_dim` features.
    """
    pages, layer, specs = _paged_layer(cache, layer)
    return _read(specs, pages, cache.block_state, int_array("seqs", seqs, ("B",)), layer)


@jit_without_gradient("attend", "causal_attention", static=(0, 1))
def _attend(
    specs: Specs,
    backend: Backend,
    pages: Pages,
    state: BlockState,
    step: Step,
    layer: Any,
    q: jax.Array,
    kv: tuple[jax.Array, jax.Array | None] | None,
    factor: jax.Array | None,
    sinks: jax.Array | None,
    options: AttentionOptions,
) -> tuple[Pages, jax.Array, jax.Array, jax.Array | None]:
    view = LayerView.of(pages.config, state.seqs.tables, layer, specs)
    batch, refused = open_batch(state, step)
    failed = ~view.exists | _sees_gap(step, view, layer, batch)
    if kv is None:
        written = state.written
        failed |= ~gaps.has_written(state, layer, gather_clipped(batch.seqs, batch.rows))
    else:
        pages, written = _store(pages, state, step, view, layer, batch, kv)

    # The plan may still list rows that are no longer open. They are only read, and end as NaN.
    plan = plans_of(step, state).get(backend.name)
    plan = backend.plan(pages.config, pages.placement, view.tables, batch) if plan is None else plan
    queries = q if factor is None else q.astype(jnp.float32) * factor.astype(jnp.float32)
    pages, y, lse = attend_layer(backend, pages, view, batch, plan, _flat(queries), options)

    failed = (refused | (batch.mask & failed))[:, None]
    if lse is not None:
        if sinks is not None:
            y, lse = add_sinks(y, lse, sinks)
        lse = jnp.where(failed, jnp.nan, jnp.where(batch.mask[:, None], lse, -jnp.inf))
        lse = lse.reshape(q.shape[:-1])
    y = jnp.where(failed[..., None], jnp.nan, y).astype(q.dtype)
    return pages, written, y.reshape(*q.shape[:-1], y.shape[-1]), lse


@jit_without_gradient("write", "causal_attention", static=(0,))
def _write(
    specs: Specs, pages: Pages, state: BlockState, step: Step, layer: Any, kv: Any
) -> tuple[Pages, jax.Array]:
    view = LayerView.of(pages.config, state.seqs.tables, layer, specs)
    return _store(pages, state, step, view, layer, open_batch(state, step)[0], kv)


def _store(
    pages: Pages, state: BlockState, step: Step, view: LayerView, layer: Any, batch: Batch, kv: Any
) -> tuple[Pages, jax.Array]:
    """The pages with the step's K and V in them, and the new `state.written`."""
    # `commit` writes the gaps from these stamps, so it then waits for `allocate` to read them.
    has_tokens = after_reading(allocation_of(step).gap_ends[:, 0], batch.counts > 0)
    written = gaps.stamp_layer(state, layer, batch.seqs, has_tokens & view.exists)
    return write_layer(pages, view, batch, *jax.tree.map(_flat, kv)), written


def _sees_gap(step: Step, view: LayerView, layer: Any, batch: Batch) -> jax.Array:
    """`bool[N]`: the queries that see a place which an earlier step left unwritten."""
    gap_end = gather_clipped(allocation_of(step).gap_ends, (batch.rows, layer))
    return view.first_visible(batch.positions) < gap_end


@functools.partial(jax.jit, static_argnums=0)
def _read(
    specs: Specs, pages: Pages, state: BlockState, seqs: jax.Array, layer: Any
) -> tuple[jax.Array, jax.Array, jax.Array]:
    view = LayerView.of(pages.config, state.seqs.tables, layer, specs)
    is_written = gaps.find_written(state, layer, seqs) & rows.is_live(state, seqs)[:, None]
    return read_layer(pages, view, seqs, is_written)


def _flat(heads: jax.Array) -> jax.Array:
    return jax.lax.collapse(heads, 0, heads.ndim - 2)


def _paged_layer(
    cache: Cache, layer: Any, known: PagedLayer | None = None
) -> tuple[Pages, int | jax.Array, Specs]:
    """The pages, the checked layer, and the specs that it may have."""
    config = checked_cache(cache).config
    layer = checked_layer(config, layer)
    spec = config.layers[layer] if isinstance(layer, int) else groups_of(config).specs[0]
    if cache.pages is None or not isinstance(spec, PagedLayer):
        which = f"layer {layer} is" if isinstance(layer, int) else "every layer is"
        raise ValueError(f"{which} recurrent, and has no K or V: use recur or read_state")
    specs = (spec,) if isinstance(layer, int) else groups_of(config).distinct_specs
    if known is not None and known not in specs:
        raise ValueError(f"spec must be {' or '.join(map(str, specs))}, got {known!r}")
    if isinstance(layer, int):
        return cache.pages, layer, specs
    if known is not None:
        has_spec = jnp.array([spec == known for spec in config.layers])
        return cache.pages, jnp.where(gather_clipped(has_spec, layer), layer, NONE), (known,)
    if len({(spec.page_shape, spec.query_dim) for spec in specs}) > 1:
        shapes = sorted({(spec.page_shape.heads, spec.query_dim) for spec in specs})
        raise ValueError(
            "layer may be traced only if all attention layers store one shape, got "
            f"{shapes} as their (num_kv_heads, head_dim). Pass a Python int, or its spec"
        )
    return cache.pages, layer, specs


def _checked_kv(
    pages: Pages, step: Step, spec: PagedLayer, k: Any, v: Any
) -> tuple[jax.Array, jax.Array | None]:
    k = _checked_heads("k", k, step, spec)
    if pages.placement.mesh is None and any(split := jax.typeof(k).sharding.spec):
        raise ValueError(f"k is sharded as {split}, but the cache is not: pass mesh= to jaxkv.init")
    if spec.takes_values:
        return k, _checked_heads("v", v, step, spec)
    if v is not None:
        raise TypeError(f"{spec} takes no v: its values are the first features of k")
    return k, None


def _checked_heads(
    name: str, value: Any, step: Step, spec: PagedLayer, grouped: bool = False
) -> jax.Array:
    """`value` as floats with a token's heads in the last two axes."""
    allocation_of(step)
    array, kv_heads = float_array(name, value), spec.page_shape.heads
    group = max(1, array.shape[-2] // kv_heads) if grouped and array.ndim >= 2 else 1
    if array.shape != (*step.tokens.shape, group * kv_heads, spec.query_dim):
        heads = f"a multiple of {kv_heads}" if grouped else kv_heads
        expected = ", ".join(map(str, (*step.tokens.shape, heads, spec.query_dim)))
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
