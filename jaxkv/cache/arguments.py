"""Turning what callers pass into arrays, with an error for every mistake that shapes can show."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv.blocks.digest import LANES
from jaxkv.config import CacheConfig

Shape = tuple[int | str, ...]  # A letter stands for any positive size.


def int_array(name: str, value: Any, *shapes: Shape, dtype: Any = np.int32) -> jax.Array:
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
        return converted  # type: ignore[return-value]  # jit takes it faster than asarray does.
    if any((sharding := jax.typeof(array).sharding).spec):  # The bookkeeping is replicated.
        array = jax.reshard(array, sharding.update(spec=jax.P()))
    return array if array.dtype == dtype else array.astype(dtype)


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
    """`uint32[rows, 4]`. No salt is the salt of zeros."""
    if isinstance(salt, str | bytes | int):
        raise TypeError(f"salt must be an array such as make_salt({salt!r}), got {salt!r}")
    salt = np.zeros(LANES, np.uint32) if salt is None else salt
    salt = int_array("salt", salt, (LANES,), (rows, LANES), dtype=np.uint32)
    return (np if isinstance(salt, np.ndarray) else jnp).broadcast_to(salt, (rows, LANES))


def checked_key(key: Any) -> jax.Array:
    """One typed PRNG key, from either kind that `jax.random` makes."""
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", None)
    if dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key) and shape == ():
        return key
    if dtype == np.uint32 and shape == (2,):
        return jax.random.wrap_key_data(key)
    got = repr(key) if dtype is None else f"{dtype} of shape {shape}"
    raise TypeError(f"key must be one PRNG key such as jax.random.key(0), got {got}")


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


def _fits(actual: tuple[int, ...], expected: Shape) -> bool:
    return len(actual) == len(expected) and all(
        size > 0 if isinstance(wanted, str) else size == wanted
        for size, wanted in zip(actual, expected, strict=True)
    )
