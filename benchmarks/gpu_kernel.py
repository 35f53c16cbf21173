"""The GPU kernel on a card: against dense attention, and against its own other block sizes.

One call from Python is mostly dispatch there, so every side runs in a compiled loop. Paged times
include writing the new K and V. The dense peers get a cache that is already written.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jaxkv
from benchmarks.attention import dense_einsum, dense_library
from benchmarks.harness import compiled, on_a_gpu, ratio, table
from benchmarks.sequences import race
from jaxkv.attention import AttentionOptions, choose_backend
from jaxkv.attention.gpu.blocking import Blocking
from jaxkv.doctor.scene import Scene
from jaxkv.layers import PagedLayer

CALLS, DTYPE = 32, jnp.bfloat16
LLAMA3, SMOLLM2 = (jaxkv.FullAttention(8, 128), 32), (jaxkv.FullAttention(3, 64), 9)
GEMMA2, DEEPSEEK = (jaxkv.FullAttention(4, 256), 8), jaxkv.LatentAttention(512, 64)


class Case(NamedTuple):
    spec: PagedLayer
    heads: int
    rows: int
    longest: int
    kind: str = "decode"  # Or "ragged", where rows have a quarter on average, or "prefill".
    pool: Any = DTYPE

    def __str__(self) -> str:
        heads = f"{self.heads}/{self.spec.page_shape.heads}/{self.spec.query_dim}"
        pool = "" if self.pool == DTYPE else f", {self.pool.dtype}"
        return f"{self.kind.capitalize()}, {self.rows} x {self.longest:,}, {heads}{pool}"

    @property
    def lengths(self) -> np.ndarray:
        """Of each row, after the step."""
        if self.kind == "ragged":
            return np.linspace(16, self.longest // 2 - 16, self.rows).astype(int)
        return np.full(self.rows, self.longest)

    @property
    def width(self) -> int:
        return self.longest if self.kind == "prefill" else 1

    def drawn(self) -> tuple[np.ndarray, np.ndarray]:
        """One row's queries, and its K and V."""
        rng, dim = np.random.default_rng(0), self.spec.query_dim
        shapes = (self.width, self.heads, dim), (2, self.longest, self.spec.page_shape.heads, dim)
        q, kv = (rng.standard_normal(shape, np.float32).astype(DTYPE) for shape in shapes)
        return q, kv

    def scene(self) -> Scene:
        q, kv = self.drawn()
        rows = [kv[:, :length] for length in self.lengths]
        return Scene.of(self.spec, self.pool, self.lengths - self.width, [q] * self.rows, rows)


CASES = (
    Case(*LLAMA3, 64, 2048),
    Case(*LLAMA3, 64, 4096, "ragged"),
    Case(*LLAMA3, 8, 2048),
    Case(*LLAMA3, 1, 32_768),
    Case(*SMOLLM2, 256, 2048),
    Case(*GEMMA2, 64, 2048),
    Case(*LLAMA3, 64, 2048, pool=jnp.int8),
    Case(*LLAMA3, 64, 2048, pool=jnp.float8_e4m3fn),
    Case(DEEPSEEK, 16, 64, 4096),
    Case(DEEPSEEK, 128, 64, 4096),
    Case(*LLAMA3, 1, 2048, "prefill"),
    Case(*LLAMA3, 1, 8192, "prefill"),
    Case(*SMOLLM2, 1, 8192, "prefill"),
    Case(*GEMMA2, 1, 8192, "prefill"),
)


class Loop:
    """`CALLS` times `carry = work(carry, *arguments)`, so that no call can be dropped or moved."""

    def __init__(self, work: Callable[..., Any], carry: Any, *arguments: Any) -> None:
        def repeated(carry: Any, arguments: Any) -> Any:
            return jax.lax.fori_loop(0, CALLS, lambda _, carry: work(carry, *arguments), carry)

        self.carry, self.arguments = jax.tree.map(jnp.copy, carry), arguments
        self.program = compiled(jax.jit(repeated, donate_argnums=0).lower(carry, arguments))

    def __call__(self) -> Any:
        self.carry = self.program.result()(self.carry, self.arguments)
        return self.carry


def micros_a_call(loops: dict[Any, Loop]) -> dict[Any, float]:
    for loop in loops.values():
        loop.program.result()  # Nothing is timed while anything compiles.
    return {name: seconds / CALLS * 1e6 for name, seconds in race(loops).items()}


def paged(scene: Scene, backend_name: str = "pallas") -> Loop:
    options = AttentionOptions(scene.q.shape[-1] ** -0.5)
    backend = choose_backend(backend_name, scene.pages, (scene.view.spec,), options)

    def attend(carry: Any, scene: Scene, plan: Any) -> Any:
        pages, out, _ = scene._replace(pages=carry[0], q=carry[1]).attend(backend, plan, options)
        return pages, carry[1].at[..., : out.shape[-1]].set(out.astype(DTYPE))

    plan = jax.jit(Scene.plan, static_argnums=1)(scene, backend)
    return Loop(attend, (scene.pages, scene.q), scene._replace(pages=None, q=None), plan)


def dense_peers(case: Case) -> dict[Any, Loop]:
    """cuDNN, and for decoding the four einsums. All are in bfloat16, whatever the pool."""
    if not case.spec.takes_values:
        return {}
    q, kv = case.drawn()
    q, k, v = (jnp.tile(x, (case.rows, 1, 1, 1)) for x in (q, *kv))
    if case.kind == "prefill":
        return {"cudnn": Loop(functools.partial(dense_library, is_causal=True), q, k, v)}

    def cudnn(q: jax.Array, k: jax.Array, v: jax.Array, held: jax.Array) -> jax.Array:
        return dense_library(q, k, v, key_value_seq_lengths=held if case.kind == "ragged" else None)

    held = jnp.asarray(case.lengths, jnp.int32)
    peers: dict[Any, Loop] = {"cudnn": Loop(cudnn, q, k, v, held)}
    grouped, values = q.reshape(case.rows, k.shape[2], -1, k.shape[3]), v.swapaxes(1, 2)
    for keys in "bhkd", "bhdk":
        laid_out = jnp.einsum(f"bkhd->{keys}", k)
        for scores in "bhgk", "bhkg":
            einsum = functools.partial(dense_einsum, keys, scores)
            peers[keys, scores] = Loop(einsum, grouped, laid_out, values, held)
    return peers


def rate(case: Case, scene: Scene, micros: float) -> str:
    """Of reading the live K and V once, or of a prefill's products."""
    if case.kind == "prefill":
        products = 2 * case.rows * case.longest**2 * case.heads * case.spec.query_dim
        return f"{products / micros / 1e6:,.0f} TFLOP/s"
    token_bytes = scene.pages.config.block_bytes / scene.pages.config.block_size
    return f"{case.lengths.sum() * token_bytes / micros / 1e3:,.0f} GB/s"


@on_a_gpu
def speed() -> None:
    def row(case: Case) -> list[str]:
        scene = case.scene()
        ours = {name: paged(scene, name) for name in ("pallas", "portable")}
        times = micros_a_call(ours | dense_peers(case))
        kernel, portable, cudnn = (times.pop(x, None) for x in ("pallas", "portable", "cudnn"))
        peers = cudnn, min(times.values(), default=None), portable
        cells = f"{kernel:,.0f}", rate(case, scene, kernel), *(ratio(x, kernel) for x in peers)
        return [str(case), *cells]

    header = "Rows x tokens, heads", "Kernel, µs", "Rate", "Speed-up on cuDNN"
    header += "On the best einsum", "On the portable path"
    table("One layer in a compiled loop, bfloat16", header, map(row, CASES))


def blocking_of(case: Case, scene: Scene) -> Blocking:
    backend = choose_backend("pallas", scene.pages, (case.spec,), AttentionOptions(1.0))
    (schedule,) = jax.eval_shape(lambda: scene.plan(backend))
    return Blocking.of(scene.pages, case.spec, schedule, case.heads, DTYPE)


def paged_with(scene: Scene, blocking: Blocking) -> Loop:
    with mock.patch.object(Blocking, "of", return_value=blocking):
        return paged(scene)


def neighbours(chosen: Blocking) -> Iterator[tuple[str, int]]:
    """Each size, one step down and one step up."""
    for name, least in ("block_m", 16), ("block_k", 16), ("warps", 1), ("extra_pieces", 1):
        size = getattr(chosen, name)
        yield from ((name, other) for other in (size // 2, size * 2) if other >= least)
    yield from (("stages", other) for other in (chosen.stages - 1, chosen.stages + 1) if other)


@on_a_gpu
def blocks() -> None:
    def row(case: Case) -> list[str]:
        scene = case.scene()
        chosen = blocking_of(case, scene)
        others = {
            f"`{name}` {size}": paged_with(scene, chosen._replace(**{name: size}))
            for name, size in neighbours(chosen)
        }
        # A block may not fit in shared memory.
        fitting = {name: loop for name, loop in others.items() if not loop.program.exception()}
        times = micros_a_call({"chosen": paged(scene), **fitting})
        ours, best = times.pop("chosen"), min(times, key=times.__getitem__)
        return [str(case), f"{ours:,.0f}", best, ratio(ours, times[best])]

    header = "Rows x tokens, heads", "As chosen, µs", "The best single change", "Its speed-up"
    table("The kernel's block sizes, each a step up and down", header, map(row, CASES))


PARTS = speed, blocks
