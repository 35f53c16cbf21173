"""How fast one layer of Llama 3 8B attends, beside dense attention and the memory's own speed."""

import functools
import timeit
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv._xla.loops import fori_loop
from jaxkv.attention import AttentionOptions, choose_backend
from jaxkv.doctor.scene import Scene, narrow_dtype
from jaxkv.layers import FullAttention
from jaxkv.placement import Placement

_SPEC, _HEADS = FullAttention(8, 128), 32


class Workload(NamedTuple):
    rows: int
    length: int  # Of each row, after the step.
    is_prefill: bool = False  # If not, each row adds its last token.

    def __str__(self) -> str:
        return f"{'Prefill' if self.is_prefill else 'Decode'}, {self.rows} x {self.length:,}"


class Times(NamedTuple):
    """Seconds for one layer."""

    paged: float  # Its write included.
    dense: float  # Over K and V that are contiguous, and already written.
    read: float  # To read those once, and do next to nothing with them.
    kv_bytes: int


def workloads(placement: Placement) -> list[Workload]:
    if placement.is_host:
        return [Workload(16, 2048), Workload(1, 1024, is_prefill=True)]
    return [Workload(64, 2048), Workload(1, 32_768), Workload(1, 2048, is_prefill=True)]


def dense_implementation(placement: Placement) -> Literal["cudnn", "xla"]:
    """The best that `jax.nn.dot_product_attention` has there."""
    return "cudnn" if placement.chip.capability >= (8, 0) else "xla"


def times_of(workload: Workload) -> Times:
    placement, (rows, length, is_prefill) = Placement.of(), workload
    dtype = jnp.float32 if placement.is_host else narrow_dtype(placement)
    rng, new = np.random.default_rng(0), length if is_prefill else 1
    q = rng.standard_normal((new, _HEADS, _SPEC.head_dim), np.float32).astype(dtype)
    kv = rng.standard_normal((2, length, *_SPEC.page_shape[:2]), np.float32).astype(dtype)
    scene = Scene.of(_SPEC, dtype, [length - new] * rows, [q] * rows, [kv] * rows)
    options = AttentionOptions(_SPEC.head_dim**-0.5)
    backend = choose_backend("auto", scene.pages, (_SPEC,), options)

    # Each takes its last result in, so that no call can be dropped or moved out of the loop.
    def paged(carry: Any, scene: Scene, plan: Any) -> Any:
        pages, out, _ = scene._replace(pages=carry[0], q=carry[1]).attend(backend, plan, options)
        return pages, out.astype(dtype)

    def dense(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        implementation = dense_implementation(placement)
        return jax.nn.dot_product_attention(
            q, k, v, is_causal=is_prefill, implementation=implementation
        )

    def read(least: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        return jnp.maximum(jnp.maximum(k, v), least).sum(dtype=jnp.float32).astype(dtype) * 1e-9

    # A loop on the device leaves Python out of the time. Slow calls need none.
    seconds = functools.partial(_seconds, calls=1 if placement.is_host else 20)
    plan = jax.jit(Scene.plan, static_argnums=1)(scene, backend)
    rest = scene._replace(pages=None, q=None)  # type: ignore[arg-type]  # These two are donated.
    paged_time = seconds(paged, (scene.pages, scene.q), rest, plan)
    queries, k, v = (jnp.tile(x, (rows, 1, 1, 1)) for x in (q, *kv))
    read_time = seconds(read, jnp.zeros((), dtype), k, v)
    return Times(paged_time, seconds(dense, queries, k, v), read_time, k.nbytes + v.nbytes)


def _seconds(work: Callable[..., Any], carry: Any, *arguments: Any, calls: int) -> float:
    """The best time of `carry = work(carry, *arguments)`, warm."""

    @functools.partial(jax.jit, donate_argnums=0)
    def repeated(carry: Any, arguments: Any) -> Any:
        return fori_loop(calls, lambda _, carry: work(carry, *arguments), carry, max_steps=calls)

    def run() -> None:
        nonlocal carry
        carry = jax.block_until_ready(repeated(carry, arguments))

    run()
    return min(timeit.repeat(run, number=1, repeat=5)) / calls
