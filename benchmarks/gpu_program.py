"""What XLA compiles for a decode step on four NVIDIA cards. It needs no GPU, and times nothing."""

import importlib.util
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh, NamedSharding

import jaxkv
from benchmarks.gpu_compiler import CARDS, Program, compile_for, mesh_of
from benchmarks.harness import table
from jaxkv.doctor.scene import narrow_dtype
from jaxkv.placement import Placement
from jaxkv.scheduler.loop import run_steps
from jaxkv.scheduler.shapes import StepShapes, count_weights

ROWS, MAX_SEQ_LEN, POOL_BYTES = 64, 8192, 8 << 30
LLAMA_LAYER, LLAMA_HEADS = jaxkv.FullAttention(8, 128), 32  # Of Llama 3 8B.


def usual_dtype(mesh: Mesh) -> Any:
    return narrow_dtype(Placement.of(mesh))


def abstract_cache(
    mesh: Mesh, layers: Sequence[Any], dtype: Any = None, pool_bytes: int = POOL_BYTES, **sizes: Any
) -> jaxkv.Cache:
    """A cache of shapes alone, with its pages split as `init` splits them."""
    sizes = {
        "max_seqs": ROWS,
        "max_seq_len": MAX_SEQ_LEN,
        "dtype": dtype or usual_dtype(mesh),
    } | sizes
    config = jaxkv.CacheConfig.for_memory(pool_bytes, layers, **sizes)
    cache = jax.eval_shape(lambda: jaxkv.init(config, mesh=mesh))

    def split(axis: int, x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        return x.update(sharding=cache.placement.sharding(axis))

    return cache.replace(pages=jax.tree.map(split, cache.pages.head_axes, cache.pages))


def abstract_llama(cache: jaxkv.Cache) -> jaxkv.models.Decoder:
    """Llama 3 8B, cut to the cache's layers."""
    dtype, layers = usual_dtype(cache.placement.mesh), cache.config.layers
    sizes = jaxkv.models.DecoderConfig(
        vocab_size=128_256, hidden_size=4096, mlp_size=14_336, num_heads=LLAMA_HEADS, layers=layers
    )
    return jax.eval_shape(lambda: jaxkv.models.Decoder(sizes, rngs=nnx.Rngs(0), dtype=dtype))


def compile_decode_step(cache: jaxkv.Cache, model: Any = None) -> Program:
    """`allocate`, the model and `commit`, for one token of each row."""
    mesh, model = cache.placement.mesh, model or abstract_llama(cache)

    def decode(cache: jaxkv.Cache, model: Any, seqs: Any, tokens: Any, counts: Any) -> Any:
        cache, step = jaxkv.allocate(cache, seqs, tokens, counts)
        cache, logits = model(cache, step)
        return jaxkv.commit(cache, step), logits

    return compile_for(mesh, decode, cache, model, _ints(ROWS), _ints(ROWS, 1), _ints(ROWS))


def compile_step_loop(
    cache: jaxkv.Cache,
    model: Any = None,
    scores: bool = False,
    as_engine: bool = False,
    **options: Any,
) -> Program:
    """The scheduler's inner loop, which it stays in while no request starts or ends.

    It has every shape of step that generates, and a sampler with top-k and top-p. With `scores`
    it has those that score instead. `options` are `init`'s.
    """
    queue = jax.eval_shape(lambda: jaxkv.scheduler.init(cache.config, token_budget=1024, **options))
    queue = queue.replace(sizes=queue.sizes._replace(scores=scores))
    model = model or abstract_llama(cache)
    shapes = StepShapes.of(queue.sizes, len(queue.rows), count_weights(model), "gpu")

    def run(state: Any, model: Any, steps: Any) -> Any:
        return run_steps(model, *state, steps, shapes)

    mesh = cache.placement.mesh
    return compile_for(mesh, run, (cache, queue), model, _ints(), as_engine=as_engine)


def compile_attend(
    cache: jaxkv.Cache,
    heads: int = LLAMA_HEADS,
    tokens: tuple[int, ...] = (ROWS, 1),
    dtype: Any = None,
    has_runs: bool = False,
    **options: Any,
) -> Program:
    """One `attend`, its write included, of a step whose tokens have the shape `tokens`."""
    mesh, spec = cache.placement.mesh, cache.config.layers[0]
    rows = _ints(tokens[0] if len(tokens) == 2 else ROWS)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        vectors = jax.ShapeDtypeStruct((len(rows), 8, 8), jnp.float32)
        runs = jaxkv.Embeddings(vectors, _ints(len(rows), 8), True) if has_runs else None
        _, step = jax.eval_shape(jaxkv.allocate, cache, rows, _ints(*tokens), rows, embeddings=runs)

    def by_head(count: int) -> jax.ShapeDtypeStruct:
        split = jax.P(*[None] * len(tokens), None if count % mesh.size else "model")
        shape = *tokens, count, spec.query_dim
        return jax.ShapeDtypeStruct(
            shape, dtype or usual_dtype(mesh), sharding=NamedSharding(mesh, split)
        )

    def attend(cache: jaxkv.Cache, step: jaxkv.Step, *qkv: jax.Array) -> Any:
        return jaxkv.attend(cache, step, 0, *qkv, **options)

    kv = [by_head(spec.page_shape.heads)] * (2 if spec.takes_values else 1)
    return compile_for(mesh, attend, cache, step, by_head(heads), *kv)


def gathered_bytes(program: Program, cache: jaxkv.Cache) -> int:
    """The largest copy of K and V that is gathered from the pool."""
    return program.most_gathered(cache.pages.layout.page_shape) * cache.pages.values.dtype.itemsize


def decode() -> None:
    def rows() -> Iterator[list[Any]]:
        for name, card in CARDS.items():
            cache = abstract_cache(mesh_of(card), [LLAMA_LAYER] * 2)
            step, attend = compile_decode_step(cache), compile_attend(cache)
            backend = jaxkv.attention_backend(cache)
            yield [
                name,
                backend,
                len(step.open_loops),
                step.branches_on_host,
                attend.launches if backend == "pallas" else "-",
                gathered_bytes(step, cache) >> 20,
                step.fresh_bytes // cache.config.pool_bytes,
                step.fresh_bytes >> 20,
            ]

    header = [
        *("Card", "Backend", "Loops of unknown count", "Branches on the host"),
        *("Launches in `attend`", "Gathered K and V, MiB", "Pool copies", "Other memory, MiB"),
    ]
    compiled_table(f"A decode step of {ROWS} rows through 2 layers of Llama 3 8B", header, rows())


def scheduler() -> None:
    kinds = {
        "Top-k and top-p": {},
        "With penalties and `top_logprobs`": {
            "sampling": jaxkv.Sampling(repetition_penalty=1.1, min_tokens=1),
            "top_logprobs": 5,
        },
        "With a `SuffixDrafter`": {"speculate": jaxkv.SuffixDrafter()},
    }

    def rows() -> Iterator[list[Any]]:
        cache = abstract_cache(mesh_of(CARDS["H100"]), [LLAMA_LAYER] * 2)
        for name, options in kinds.items():
            loop = compile_step_loop(cache, **options)
            waits = len(loop.open_loops), loop.branches_on_host
            yield [name, *waits, loop.fresh_bytes // cache.config.pool_bytes]

    header = "Sampler", "Loops of unknown count, itself included", "Branches on the host"
    compiled_table("The scheduler's loop of steps on an H100", [*header, "Pool copies"], rows())


def launches() -> None:
    kinds = {
        "Llama 3 8B": (LLAMA_LAYER, None, {}),
        "With a window and a soft cap": (
            jaxkv.SlidingWindow(8, 128, 512),
            None,
            {"soft_cap": 50.0},
        ),
        "With sinks": (LLAMA_LAYER, None, {"sinks": [0.0] * LLAMA_HEADS}),
        "With an int8 pool": (LLAMA_LAYER, jnp.int8, {}),
        "Latent, as in DeepSeek V3": (jaxkv.LatentAttention(512, 64), None, {"heads": 128}),
    }
    cards = {name: card for name, card in CARDS.items() if card.capability >= (8, 0)}

    def rows() -> Iterator[list[Any]]:
        for name, (spec, dtype, options) in kinds.items():
            caches = (abstract_cache(mesh_of(card), [spec], dtype) for card in cards.values())
            yield [name, *(compile_attend(cache, **options).launches for cache in caches)]

    compiled_table(
        "Launches of one `attend` in decode, its write included", ["Layer", *cards], rows()
    )


def compiled_table(title: str, header: Sequence[str], rows: Iterator[list[Any]]) -> None:
    if not any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13)):
        print(f'SKIPPED "{title}": it needs the GPU compiler. pip install "jax[cuda13]"')
        return
    table(title, header, rows, note=f"compiled by JAX {jax.__version__}, and not run")


def _ints(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.int32)


PARTS = decode, scheduler, launches
