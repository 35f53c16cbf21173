"""Turns a decoder whose projections have adapters into the plain weights that compute the same."""

import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.experimental import multihost_utils

from jaxkv.models.checkpoint.hub import CheckpointError
from jaxkv.nnx.linear import Linear
from jaxkv.placement import lies_on_host
from jaxkv.products.quantizing import dequantize_on_host
from jaxkv.products.weights import Quantized, is_quantized

Attributes = tuple[str, ...]  # The way from the model to one of its parts.

_PRECISION_ONLY = "dtype", "param_dtype"
_PROBES_AT_ONCE = 1024
_PROBE_SIZE = 2.0**10  # So large that subtracting the bias costs the matrix no precision.


class Part(NamedTuple):
    """A projection or a single weight, beside the one that a plain decoder has in its place."""

    attributes: Attributes
    actual: Any
    plain: Any


def has_adapters(parts: list[Part]) -> bool:
    """Whether some projection is more than a matrix and a bias."""
    return any(isinstance(p.plain, Linear) and not _computes_as(p.actual, Linear) for p in parts)


def weights_of(part: Part) -> Iterator[tuple[Attributes, np.ndarray]]:
    """The part's weights on the host. What had to be merged is in float32."""
    attributes, actual, plain = part
    if not isinstance(plain, Linear):
        yield attributes, _with_shape(attributes, _on_host(actual), plain.shape)
        return
    matrix, bias = _affine_map(attributes, actual, plain.weight.shape[1])
    yield (*attributes, "weight"), _with_shape(attributes, matrix, plain.weight.shape)
    if plain.bias is not None:
        bias = np.zeros(len(matrix), np.float32) if bias is None else bias
        yield (*attributes, "bias"), _with_shape(attributes, bias, plain.bias.shape)
    elif bias is not None and bias.any():
        raise _refusal(attributes, "it adds a bias, for which config.json has no place")


def find_parts(actual: Any, plain: Any, attributes: Attributes = ()) -> Iterator[Part]:
    """Everything that has weights. Refuses a model that differs in more than its projections."""
    is_table = attributes[-1:] in (("embedding",), ("position_embedding",))
    is_projection = isinstance(plain, Linear) and not is_table and callable(actual)
    if is_projection or (isinstance(plain, nnx.Variable) and isinstance(actual, nnx.Variable)):
        yield Part(attributes, actual, plain)
    elif not isinstance(plain, nnx.Module):
        has_weights = isinstance(actual, nnx.Variable | nnx.Module | jax.Array | np.ndarray)
        if has_weights or actual != plain:
            got = type(actual).__name__ if has_weights else repr(actual)
            raise _refusal(attributes, f"by config.json it must be {plain!r}, got {got}")
    elif not _computes_as(actual, type(plain)):
        expected, got = type(plain).__name__, type(actual).__name__
        raise _refusal(attributes, f"only projections are merged: expected {expected}, got {got}")
    elif isinstance(plain, Linear):  # A table, whose weight is indexed and never called.
        yield Part(attributes, actual, plain)
    elif isinstance(plain, nnx.List):
        if len(actual) != len(plain):
            raise _refusal(attributes, f"by config.json there are {len(plain)}, got {len(actual)}")
        for index, item in enumerate(plain):
            yield from find_parts(actual[index], item, (*attributes, str(index)))
    else:
        for name, value in vars(plain).items():
            if not name.startswith("_") and name not in ("config", *_PRECISION_ONLY):
                yield from find_parts(getattr(actual, name), value, (*attributes, name))


def _computes_as(module: Any, kind: type) -> bool:
    """Whether the module is of this class, or of one that replaces none of its methods."""
    classes = type(module).__mro__
    added = {name for other in classes if other not in kind.__mro__ for name in vars(other)}
    methods = {name for name, value in vars(kind).items() if inspect.isfunction(value)}
    return kind in classes and not added & methods - {"__init__"}


def _affine_map(
    attributes: Attributes, module: Any, inputs: int
) -> tuple[np.ndarray, np.ndarray | None]:
    """The `[outputs, inputs]` matrix and the bias that compute what the module does."""

    def low_rank(lora: nnx.LoRA) -> np.ndarray:
        a, b = (_on_host(x).astype(np.float32) for x in (lora.lora_a, lora.lora_b))
        return b.T @ a.T

    def plus(update: np.ndarray, matrix: np.ndarray) -> np.ndarray:
        return np.add(_with_shape(attributes, update, matrix.shape), matrix, out=update)

    if _computes_as(module, nnx.LoRA):
        if module.base_module is None:
            return low_rank(module), None
        matrix, bias = _affine_map(attributes, module.base_module, inputs)
        return plus(low_rank(module), matrix), bias
    if _computes_as(module, Linear):
        matrix = _on_host(module.weight)
    elif _computes_as(module, nnx.Linear) and module.dot_general is jax.lax.dot_general:
        matrix = _on_host(module.kernel).T
    elif _computes_as(module, nnx.LoRALinear) and module.dot_general is jax.lax.dot_general:
        matrix = plus(low_rank(module.lora), _on_host(module.kernel).T)
    else:
        return _probed(attributes, module, inputs)
    return matrix, None if module.bias is None else _on_host(module.bias)


def _probed(attributes: Attributes, module: Any, inputs: int) -> tuple[np.ndarray, np.ndarray]:
    """Reads any module's matrix off its answers to unit vectors, and checks it on random ones."""

    def widened(leaf: Any) -> Any:
        is_float = hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating)
        return jnp.asarray(_on_host(leaf), jnp.float32) if is_float else leaf

    local = jax.tree.map(widened, module, is_leaf=is_quantized)

    def answer(rows: np.ndarray) -> np.ndarray:
        with jax.default_matmul_precision("highest"):
            return np.asarray(local(jnp.asarray(rows[None], jnp.float32))[0], np.float32)

    bias = answer(np.zeros((1, inputs)))[0]
    matrix = np.empty((len(bias), inputs), np.float32)
    for start in range(0, inputs, _PROBES_AT_ONCE):
        units = np.eye(min(_PROBES_AT_ONCE, inputs - start), inputs, start, np.float32)
        matrix[:, start : start + len(units)] = (answer(units * _PROBE_SIZE) - bias).T / _PROBE_SIZE

    x = np.random.default_rng(0).standard_normal((32, inputs), np.float32)
    x *= np.geomspace(2**-6, 2**12, len(x), dtype=np.float32)[:, None]
    predicted = x @ matrix.T + bias
    error, size = (np.linalg.norm(y, axis=1) for y in (answer(x) - predicted, predicted))
    if not (error <= 1e-4 * size).all():
        raise _refusal(
            attributes,
            f"no matrix computes what this {type(module).__name__} does. It must be linear, "
            "work in float32, and have any dropout turned off",
        )
    return matrix, bias


def _on_host(weight: Any) -> np.ndarray:
    array = weight.get_value() if isinstance(weight, nnx.Variable) else weight
    if isinstance(array, Quantized):
        return dequantize_on_host(jax.tree.map(_on_host, array))
    if not isinstance(array, jax.Array):
        return np.asarray(array)
    if not array.is_fully_addressable:
        return multihost_utils.process_allgather(array.copy(), tiled=True)
    # JAX keeps the host's copy for as long as the array lives. One CPU device needs no copy.
    return np.asarray(array if lies_on_host(array) else array.copy())


def _with_shape(attributes: Attributes, values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if values.shape != shape:
        raise _refusal(attributes, f"its weight must have shape {shape}, got {values.shape}")
    return values


def _refusal(attributes: Attributes, reason: str) -> CheckpointError:
    return CheckpointError(f"{'.'.join(('model', *attributes))} cannot be saved: {reason}")
