"""Turning what callers pass into arrays, with an error for every mistake that shapes can show."""

import numbers
import reprlib
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh
from jax.typing import ArrayLike

from jaxkv._xla.closures import as_pytree
from jaxkv.blocks.digest import LANES
from jaxkv.config import CacheConfig
from jaxkv.placement import replicated

ScoreMod = Callable[[jax.Array, jax.Array, jax.Array, jax.Array], ArrayLike]
ShapePattern = tuple[int | str, ...]  # A letter stands for any positive size.


def int_array(name: str, value: Any, *shapes: ShapePattern, dtype: Any = np.int32) -> jax.Array:
    """`value` as an array of `dtype`, if it holds integers and has one of the shapes."""
    array = _as_array(name, value)
    if not any(_fits(array.shape, shape) for shape in shapes):
        expected = " or ".join(f"[{', '.join(map(str, shape))}]" for shape in shapes)
        empty = ", which is empty" if array.size == 0 else ""
        raise ValueError(f"{name} must have shape {expected}, got {list(array.shape)}{empty}")
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} must hold integers, got {array.dtype}")
    if isinstance(array, np.ndarray):
        converted = array.astype(dtype)  # A copy too: JAX may alias what the caller will reuse.
        if (converted != array).any():
            raise ValueError(
                f"{name} must fit in {np.dtype(dtype)}, got {array[converted != array][0]}"
            )
        # It stays a NumPy array, which `jit` moves to the device faster than `jnp.asarray` does.
        return converted  # type: ignore[return-value]
    array = replicated(array)  # Every device holds all of the bookkeeping.
    return array if array.dtype == dtype else array.astype(dtype)


def checked_flags(name: str, value: Any, count: int) -> Any:
    """One bool, or one for each row, as `bool[count]`."""
    array = _as_array(name, value)
    if array.dtype != bool:
        raise TypeError(f"{name} must be a bool, or one for each row, got {reprlib.repr(value)}")
    if array.shape not in ((), (count,)):
        raise ValueError(f"{name} must have shape [] or [{count}], got {list(array.shape)}")
    array = array.copy() if isinstance(array, np.ndarray) else replicated(array)
    return array_module(array).broadcast_to(array, (count,))


def on_host(array: Any) -> Any:
    """`array` as NumPy's if it can be, as each new shape of an eager operation would compile."""
    if isinstance(array, jax.core.Tracer) or not getattr(array, "is_fully_addressable", False):
        return array
    return np.array(array)


def array_module(*arrays: Any) -> Any:
    return np if all(isinstance(array, np.ndarray) for array in arrays) else jnp


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def float_array(name: str, value: Any) -> jax.Array:
    """`value` as an array, if it holds floats."""
    try:
        array = value if isinstance(value, jax.Array) else jnp.array(value)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be an array of floats, got {reprlib.repr(value)}") from None
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(f"{name} must have a floating dtype, got {array.dtype}")
    return array


def checked_layer(config: CacheConfig, layer: Any) -> int | jax.Array:
    """A layer's index: a Python int if its value is known, or else a traced int32."""
    if isinstance(layer, jax.core.Tracer):
        return int_array("layer", layer, ())
    if not isinstance(layer, numbers.Integral) or isinstance(layer, bool):
        layer = int_array("layer", layer, ())
    if not 0 <= int(layer) < len(config.layers):
        raise ValueError(f"layer must be in 0 .. {len(config.layers) - 1}, got {layer}")
    return int(layer)


def checked_salt(salt: Any, rows: int) -> jax.Array:
    """`salt` as `uint32[rows, 4]`. None stands for zeros."""
    if isinstance(salt, str | bytes | int):
        raise TypeError(f"salt must be an array such as make_salt({salt!r}), got {salt!r}")
    salt = np.zeros(LANES, np.uint32) if salt is None else salt
    salt = int_array("salt", salt, (LANES,), (rows, LANES), dtype=np.uint32)
    return array_module(salt).broadcast_to(salt, (rows, LANES))


def is_key(x: Any) -> bool:
    """Whether `x` is an array of typed PRNG keys, which NumPy cannot hold."""
    return jnp.issubdtype(getattr(x, "dtype", int), jax.dtypes.prng_key)


def checked_key(key: Any) -> jax.Array:
    """One typed PRNG key, from either kind that `jax.random` makes."""
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", None)
    if is_key(key) and shape == ():
        return key
    if dtype == np.uint32 and shape == (2,):
        return jax.random.wrap_key_data(key)
    got = repr(key) if dtype is None else f"{dtype} of shape {shape}"
    raise TypeError(f"key must be one PRNG key such as jax.random.key(0), got {got}")


def checked_sinks(sinks: Any, heads: int) -> jax.Array:
    """`sinks` as `float[heads]`: one for each query head."""
    sinks = float_array("sinks", sinks)
    if sinks.shape != (heads,):
        raise ValueError(
            f"sinks must have shape ({heads},), one for each query head, got {sinks.shape}"
        )
    return sinks


def checked_score_mod(score_mod: ScoreMod) -> Callable[..., jax.Array]:
    """`score_mod` as a pytree that takes one score, with its head and positions, and gives one."""
    expected = "score_mod(score, head, q_position, k_position)"
    if not callable(score_mod):
        raise TypeError(f"score_mod must be callable as {expected}, got {score_mod!r}")

    def checked(*arguments: jax.Array) -> jax.Array:
        try:
            score = jnp.asarray(score_mod(*arguments))
        except jax.errors.TracerArrayConversionError as error:
            raise TypeError(
                "score_mod gets traced arguments, which cannot index a NumPy array or enter a "
                "NumPy function: use jnp, as in jnp.asarray(slopes)[head]"
            ) from error
        if score.dtype == bool:
            raise TypeError(
                "score_mod must return a score, got a bool. To mask, return "
                "jnp.where(visible, score, -jnp.inf)"
            )
        if score.shape != ():
            raise ValueError(
                f"{expected} must work element by element, but gave shape {score.shape} for one "
                "score. Index the arrays that it closes over, as in slopes[head]"
            )
        return score.astype(jnp.float32)

    dtypes = jnp.float32, jnp.int32, jnp.int32, jnp.int32
    # A program that is traced under a mesh is tied to it, and this one runs in a `shard_map`.
    mesh = jax.sharding.get_abstract_mesh()
    with jax.sharding.use_abstract_mesh(mesh if mesh.manual_axes else AbstractMesh((), ())):
        return as_pytree(checked, *(jax.ShapeDtypeStruct((), dtype) for dtype in dtypes))


def jit_without_gradient(
    call: str, twin: str, static: tuple[int, ...] = ()
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """`jax.jit` for what a public `call` runs. Differentiating it raises, and names its `twin`."""

    def refuse(*_: Any) -> NoReturn:
        raise TypeError(
            f"{call} cannot be differentiated: the cache holds values, not their gradients. "
            f"Train with jaxkv.nnx.{twin}, which computes the same without a cache"
        )

    def guard(function: Callable[..., Any]) -> Callable[..., Any]:
        guarded = jax.custom_jvp(jax.jit(function, static_argnums=static), static)
        guarded.defjvp(refuse)
        return guarded

    return guard


def _as_array(name: str, value: Any) -> Any:
    if isinstance(value, jax.Array | np.ndarray):
        return value
    try:
        return np.asarray(value)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(value)
    except ValueError:
        raise ValueError(
            f"{name} must have rows of one length, got ragged ones: pad them with any token"
        ) from None


def _fits(actual: tuple[int, ...], expected: ShapePattern) -> bool:
    return len(actual) == len(expected) and all(
        size > 0 if isinstance(wanted, str) else size == wanted
        for size, wanted in zip(actual, expected, strict=True)
    )
