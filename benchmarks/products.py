"""A Llama's matrix products and nothing else, as fast as JAX runs them.

q, k and v are one product, and so are gate and up. Each layer has random weights of its own, and
each product's whole result feeds the next, so XLA can leave nothing out.
"""

import functools
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness import MODEL, once
from jaxkv.models import load_config

PREFILL_ROWS = 512  # The products of a longer pass are no faster.
DECODE_STEPS = 16  # All steps are alike, so this many stand for any number.


class Layout(NamedTuple):
    """The order of a product's operands and of their axes: output, input and row."""

    weight: str
    x: str
    weight_first: bool
    widened: bool = False  # Converts the weight to float32, for a CPU with no bfloat16 products.
    summed: bool = False  # For one row: a sum of elementwise products.


LAYOUTS = (
    Layout("oi", "ir", weight_first=True),
    Layout("oi", "ri", weight_first=False),
    Layout("io", "ri", weight_first=False),
)
Timed = Callable[[], float]  # Does a piece of work, and gives its seconds.
Weights = tuple[list[list[jax.Array]], jax.Array]  # The four of each layer, and the output head.


@functools.cache
def _weights(dtype: str, axes: str) -> Weights:
    config, random = load_config(MODEL), np.random.default_rng(0)
    hidden, mlp, kv = config.hidden_size, config.mlp_size, config.layers[0]
    qkv = hidden + 2 * kv.num_kv_heads * kv.head_dim

    def weight(outputs: int, inputs: int) -> jax.Array:
        shape = (outputs, inputs) if axes == "oi" else (inputs, outputs)
        return (jnp.asarray(random.random(shape, np.float32)) - 0.5).astype(dtype) / inputs**0.5

    shapes = (qkv, hidden), (hidden, hidden), (2 * mlp, hidden), (hidden, mlp)
    layers = [[weight(*shape) for shape in shapes] for _ in config.layers]
    return layers, weight(config.vocab_size, hidden)


@functools.partial(jax.jit, static_argnames=("layout", "num_logits"))
def _forward(weights: Weights, x: jax.Array, layout: Layout, num_logits: int) -> list[jax.Array]:
    features, y = layout.x.index("i"), layout.x.replace("i", "o")

    def product(weight: jax.Array, x: jax.Array) -> jax.Array:
        weight = weight.astype(jnp.float32) if layout.widened else weight
        if layout.summed:
            return (weight * x).sum(axis=1)[None]
        operands = [(weight, layout.weight), (x.astype(weight.dtype), layout.x)]
        (a, a_axes), (b, b_axes) = operands if layout.weight_first else operands[::-1]
        assert (a_axes + b_axes).replace("i", "") == y  # The result needs no transpose.
        inputs = ([a_axes.index("i")], [b_axes.index("i")]), ([], [])
        return jax.lax.dot_general(a, b, inputs, preferred_element_type=jnp.float32)

    layers, head = weights
    for qkv, out, gate_up, down in layers:
        q, kv = jnp.split(product(qkv, x), [x.shape[features]], features)
        rest = jax.lax.slice_in_dim(q, kv.shape[features], None, axis=features)
        x += product(out, q + jnp.concatenate([kv, rest], features))
        x += product(down, jnp.add(*jnp.split(product(gate_up, x), 2, features)))
    if not num_logits:
        return [x]
    return [x, product(head, jax.lax.slice_in_dim(x, 0, num_logits, axis=1 - features))]


@functools.cache
def _pass(dtype: str, layout: Layout, rows: int, num_logits: int) -> Timed:
    """Compiles one pass through the model, with the output head for `num_logits` of its rows."""
    sizes = {"r": rows, "i": load_config(MODEL).hidden_size}
    x = jnp.ones([sizes[axis] for axis in layout.x])
    weights = _weights(dtype, layout.weight)
    program = _forward.lower(weights, x, layout, num_logits).compile()
    return lambda: once(lambda: program(weights, x))


def _layouts(dtype: str) -> Sequence[Layout]:
    return LAYOUTS if dtype == "float32" else (*LAYOUTS, LAYOUTS[0]._replace(widened=True))


def _fastest(passes: Sequence[Timed], trials: int) -> int:
    """Each pass runs its trials in a row, as some are slow until they have run a few times."""
    return int(np.argmin([min(timed() for _ in range(trials)) for timed in passes]))


def prefill(dtype: str, prompts: int, length: int) -> Timed:
    """The layers on every token, and the output head on one token of each prompt."""
    rows = min(PREFILL_ROWS, prompts * length)
    passes = [_pass(dtype, layout, rows, 0) for layout in _layouts(dtype)]
    best = _fastest(passes, trials=2)
    last = _pass(dtype, _layouts(dtype)[best], rows, prompts)
    return lambda: sum(passes[best]() for _ in range(prompts * length // rows - 1)) + last()


def decode(dtype: str, rows: int, steps: int) -> Timed:
    # In bfloat16, a row of padding can bring a faster kernel.
    sizes = (1, 2) if rows == 1 and dtype == "bfloat16" else (rows,)
    passes = [_pass(dtype, layout, size, size) for size in sizes for layout in _layouts(dtype)]
    if rows == 1 and dtype == "bfloat16":
        passes.append(_pass(dtype, LAYOUTS[1]._replace(widened=True, summed=True), 1, 1))
    step = passes[_fastest(passes, trials=6)]
    return lambda: steps * statistics.mean(step() for _ in range(DECODE_STEPS))
