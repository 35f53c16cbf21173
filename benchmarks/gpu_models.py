"""Whole models as XLA compiles them for a card: what fits, and how long the compiler takes."""

import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

import jaxkv
from benchmarks.gpu_compiler import CARDS, mesh_of
from benchmarks.gpu_program import (
    LLAMA_LAYER,
    abstract_cache,
    abstract_llama,
    compile_step_loop,
    compiled_table,
)
from jaxkv.llm.memory import step_bytes
from jaxkv.models.checkpoint.reading import format_for, may_be_quantized
from jaxkv.models.decoder import abstract_decoder
from jaxkv.models.sharding import weight_names
from jaxkv.products.quantizing import quantize
from jaxkv.products.weights import Quantized, is_quantized

PUBLISHED = Path(__file__).parents[1] / "tests/models/published"
POOL_TOKENS = 16_000


def published_config(name: str) -> jaxkv.models.DecoderConfig:
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(PUBLISHED / f"{name}.json", Path(folder, "config.json"))
        return jaxkv.models.load_config(folder)


def in_format(model: Any, format: Any) -> Any:
    """An abstract model as `load` would give it. MXFP4 is for the experts alone, as in gpt-oss."""

    def convert(path: Any, weight: Any) -> Any:
        if not may_be_quantized(weight_names(path)) or (format == "mxfp4" and weight.ndim < 3):
            return weight
        if format in ("int8", "int4"):
            own = format_for(weight_names(path), format)
            return jax.eval_shape(lambda w: quantize(w, own, weight.dtype), weight)
        *rows, inputs = weight.shape
        arrays = {
            "mxfp4": [(inputs // 2, jnp.uint8), (inputs // 32, jnp.uint8)],
            "fp8": [(inputs, jnp.float8_e4m3fn), (inputs // 128, jnp.float32)],
        }[format]
        codes, scales = (jax.ShapeDtypeStruct((*rows, size), dtype) for size, dtype in arrays)
        return Quantized(codes, scales, format, weight.dtype)

    return jax.tree.map_with_path(convert, model)


def _gib(tree: Any) -> float:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree)) / 2**30


def fits() -> None:
    """Each layer has room for all the pool's tokens, although a window needs fewer."""

    def rows() -> Iterator[list[str]]:
        gpt_oss = abstract_decoder(published_config("gpt-oss-20b"), jnp.bfloat16)
        for name, card in ("gpt-oss-20b, as published", "L4"), ("Llama 3 8B in int8", "T4"):
            layers = gpt_oss.config.layers if card == "L4" else [LLAMA_LAYER] * 32
            token = sum(4 * spec.num_kv_heads * spec.head_dim for spec in layers)
            cache = abstract_cache(mesh_of(CARDS[card]), layers, pool_bytes=POOL_TOKENS * token)
            if card == "L4":
                model = in_format(gpt_oss, "mxfp4")
            else:
                model = in_format(abstract_llama(cache), "int8")
            steps = [compile_step_loop(cache, model, scores, True) for scores in (False, True)]
            matrices = [w for w in jax.tree.leaves(model, is_leaf=is_quantized) if w.ndim > 1]
            sizes = [_gib(model), _gib(cache), *(step.fresh_bytes / 2**30 for step in steps)]
            sizes += step_bytes(matrices, 1024) / 2**30, sum(sizes[:2]) + max(sizes[2:])
            yield [name, card, *(f"{size:.2f}" for size in sizes), f"{CARDS[card].memory_gib}"]

    header = "Weights", "Pool", "To generate", "To score", "`LLM` keeps", "In all", "The card"
    compiled_table(
        f"GiB, with a pool of {POOL_TOKENS:,} tokens", ["Model", "Card", *header], rows()
    )


def compiling() -> None:
    def rows() -> Iterator[list[Any]]:
        for card in "L4", "T4":
            cache = abstract_cache(mesh_of(CARDS[card]), [LLAMA_LAYER] * 32, pool_bytes=2 << 30)
            wall, processor = time.perf_counter(), sum(os.times()[:4])
            program = compile_step_loop(cache, as_engine=True)
            seconds = time.perf_counter() - wall, sum(os.times()[:4]) - processor
            backend = jaxkv.attention_backend(cache)
            yield [card, backend, f"{program.launches:,}", *(f"{each:.0f}" for each in seconds)]

    header = "Card", "Backend", "Kernels", "Seconds", "CPU seconds"
    compiled_table("Compiling the scheduler's steps for Llama 3 8B", header, rows())


PARTS = fits, compiling
