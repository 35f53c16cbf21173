"""Keeps XLA from fusing work into the kernels that use its result.

A CPU's compiler may drop a barrier, but it fuses nothing out of a branch or a loop.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxkv._xla.loops import Carry, varying, when
from jaxkv._xla.masked import NONE
from jaxkv._xla.tuning import tuning_for


def compute_if(condition: jax.Array, compute: Callable[[], Any], like: Any = None) -> Any:
    """`compute()` in a branch, or else zeros. With its shapes in `like`, it is traced only once."""
    like = jax.eval_shape(compute) if like is None else like
    return lax.cond(
        condition, lambda: varying(compute()), lambda: varying(jax.tree.map(jnp.zeros_like, like))
    )


def compute_once(
    compute: Callable[[], jax.Array], shape: tuple[int, ...], page: jax.Array
) -> jax.Array:
    """`compute()`, which is `float32[shape]`, in a branch that every `page` takes.

    Otherwise XLA would repeat the work in each kernel that uses the result. Keep axes of size 1
    out of what enters and leaves the branch, or it is copied from one layout to an equal one.
    """
    return compute_if(page[0, 0] >= NONE, compute, jax.ShapeDtypeStruct(shape, jnp.float32))


def run_unfused(
    update: Callable[[Carry], Carry], carry: Carry, mask: jax.Array, platform: str
) -> Carry:
    """`update(carry)`, done before anything uses it. It may be skipped if `mask` is all false."""
    if tuning_for(platform).drops_barriers:
        return when(mask.any(), update, carry)
    return lax.optimization_barrier(update(carry))
