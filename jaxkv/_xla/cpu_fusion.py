"""Two ways to steer XLA's CPU compiler. Neither changes a result."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxkv._xla.loops import varying
from jaxkv._xla.masked import NONE


def computed_once(
    compute: Callable[[], jax.Array], shape: tuple[int, ...], page: jax.Array
) -> jax.Array:
    """`compute()`, which is `float32[shape]`, in a branch that every `page` takes.

    Otherwise XLA would repeat the work in each kernel that uses the result. Keep axes of size 1
    out of what enters and leaves the branch, or it is copied from one layout to an equal one.
    """
    return lax.cond(
        page[0, 0] >= NONE,
        lambda: varying(compute()),
        lambda: varying(jnp.zeros(shape, jnp.float32)),
    )


def keeping_threads(out: jax.Array) -> jax.Array:
    """`out` unchanged, by way of a sort of two numbers.

    JAX 0.12 runs a loop on one thread if nothing in it calls a library, as a sort does. Without
    matrix products in attention, that would befall a whole model's loop over its layers at batch 1.
    """
    first = (0,) * out.ndim
    return out.at[first].set(jnp.sort(jnp.stack([out[first]] * 2))[0])
