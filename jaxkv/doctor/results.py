"""Whether the device computes what it should."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

import jaxkv
from jaxkv.attention import AttentionOptions, choose_backend
from jaxkv.attention.backends import Backend
from jaxkv.attention.storage.codec import as_stored
from jaxkv.doctor.scene import Scene, narrow_dtype
from jaxkv.layers import PagedLayer
from jaxkv.placement import Placement, device_of, free_bytes

# Each row's cached and new tokens: a long decode that is split, a prefill of several tiles after a
# prefix, an idle row, and a first token.
_CACHED, _NEW = (1500, 70, 9, 0), (1, 150, 0, 1)


class Case(NamedTuple):
    name: str
    spec: PagedLayer
    heads: int
    pool: DTypeLike | None = None  # By default, the device's 16-bit dtype.
    soft_cap: float | None = None
    needs_lse: bool = False
    pool_bytes: int = 0  # Of unused blocks, which stand before those of the rows.

    @property
    def tolerance(self) -> float:
        """The error allowed in outputs of up to about 4, where bfloat16 has steps of 0.03."""
        return 1e-4 if self.pool == jnp.float32 else 4e-2


CASES = (
    Case("Full, head_dim 128", jaxkv.FullAttention(2, 128), 8),
    Case("Window and soft cap, head_dim 64", jaxkv.SlidingWindow(5, 64, 300), 15, soft_cap=20.0),
    Case("Full in float32, head_dim 128", jaxkv.FullAttention(1, 128), 4, jnp.float32),
    Case("Chunks and lse, head_dim 64", jaxkv.ChunkedAttention(1, 64, 200), 4, needs_lse=True),
    Case("Full, head_dim 256", jaxkv.FullAttention(2, 256), 4),
    Case("int8 pool, head_dim 128", jaxkv.FullAttention(2, 128), 8, jnp.int8),
    Case("float8 pool, head_dim 80", jaxkv.FullAttention(2, 80), 2, jnp.float8_e4m3fn),
    Case("Latent, 512 + 64", jaxkv.LatentAttention(512, 64), 16),
    Case("int8 pool past 2 GiB", jaxkv.FullAttention(2, 128), 8, jnp.int8, pool_bytes=9 << 28),
    Case("Pool past 4 GiB", jaxkv.FullAttention(2, 128), 8, pool_bytes=17 << 28),
)


def cases() -> list[Case]:
    """The cases that the device has room for. A check holds its pool twice."""
    free = free_bytes(device_of(None)) or 0
    return [case for case in CASES if 3 * case.pool_bytes <= max(free, 0)]


class Errors(NamedTuple):
    """The largest differences in one case. Each is NaN if an output was."""

    portable: float  # From dense attention in float64.
    kernel: float | None  # From the portable path, if the kernel serves the case.


def errors_of(case: Case) -> Errors:
    """Runs a step of decodes and a prefill through each backend that serves it."""
    spec, rng = case.spec, np.random.default_rng(0)
    dtype = jnp.float32 if case.pool == jnp.float32 else narrow_dtype(Placement.of())

    def draw(*shape: int, spread: float = 1) -> np.ndarray:
        return (spread * rng.standard_normal((*shape, spec.query_dim))).astype(dtype)

    # With large queries a few keys take most of the weight, so one wrong key shows.
    q = [draw(new, case.heads, spread=3) for new in _NEW]
    kv = [draw(2, total, spec.page_shape.heads) for total in np.add(_CACHED, _NEW)]
    scene = Scene.of(spec, case.pool or dtype, _CACHED, q, kv, case.pool_bytes)
    options = AttentionOptions(spec.query_dim**-0.5, case.soft_cap, case.needs_lse)

    def result(backend: Backend) -> np.ndarray:
        with jax.default_matmul_precision("highest"):
            return np.asarray(_result(backend, scene, options), np.float64)

    best, portable = (
        choose_backend(x, scene.pages, (spec,), options) for x in ("auto", "portable")
    )
    stored = _as_stored(spec, scene.pages.config.dtype, np.concatenate(kv, axis=1))
    by_row = (np.split(x, np.cumsum([row.shape[1] for row in kv])[:-1]) for x in stored)
    dense = [_dense(spec, options, *row) for row in zip(q, *by_row, strict=True)]
    reference = result(portable)
    return Errors(
        portable=float(np.abs(reference - np.concatenate(dense)).max()),
        kernel=None if best is portable else float(np.abs(result(best) - reference).max()),
    )


def bookkeeping_is_right() -> bool:
    """Whether two equal prompts come to share their blocks, which a later prompt then hits."""
    config = jaxkv.CacheConfig([jaxkv.FullAttention(1, 8)], 16, 2, 16, block_size=4)
    seqs, tokens, lengths = np.arange(2), np.tile(np.arange(14), (2, 1)), np.array([14, 14])
    cache, cold = jaxkv.admit(jaxkv.init(config), seqs, tokens, lengths)
    cache = jaxkv.commit(*jaxkv.allocate(cache, seqs, tokens, lengths))
    used = int(jaxkv.stats(cache).used_blocks)
    cache, warm = jaxkv.admit(jaxkv.release(cache, seqs), seqs, tokens, lengths)
    jaxkv.check(cache)
    return (cold.cached.tolist(), used, warm.cached.tolist()) == ([0, 0], 3 + 2, [12, 12])


@functools.partial(jax.jit, static_argnums=0)
def _result(backend: Backend, scene: Scene, options: AttentionOptions) -> jax.Array:
    """The output, with the log-sum-exp as one more feature if there is one."""
    _, out, lse = scene.attend(backend, scene.plan(backend), options)
    return out if lse is None else jnp.concatenate([out, lse[..., None]], axis=-1)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _as_stored(spec: PagedLayer, dtype: DTypeLike, kv: jax.Array) -> tuple[jax.Array, jax.Array]:
    """K and V after the pool's rounding, which is not what is being checked."""
    parts = (part.astype(jnp.float32) for part in spec.to_page(kv[0], kv[1]))
    return spec.from_page(*as_stored(next(parts), next(parts), dtype))


def _dense(spec: PagedLayer, options: AttentionOptions, *qkv: np.ndarray) -> np.ndarray:
    """What `_result` should give for one row, whose queries are its last tokens."""
    q, k, v = (np.asarray(x, np.float64).swapaxes(0, 1) for x in qkv)
    k, v = (np.repeat(x, len(q) // len(x), axis=0) for x in (k, v))
    scores = q @ k.swapaxes(1, 2) * options.scale
    if options.soft_cap:
        scores = options.soft_cap * np.tanh(scores / options.soft_cap)
    key = np.arange(k.shape[1])
    first = np.array([spec.first_visible(int(n)) for n in key])[len(key) - q.shape[1] :, None]
    visible = (first <= key) & (key <= key[len(key) - q.shape[1] :, None])
    scores = np.where(visible, scores, -np.inf)
    lse = np.logaddexp.reduce(scores, axis=2, keepdims=True)
    out = np.exp(scores - lse) @ v
    return (np.concatenate([out, lse], axis=2) if options.needs_lse else out).swapaxes(0, 1)
