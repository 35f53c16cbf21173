"""Options for XLA's compiler, and the settings that JAX keeps for each thread."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import jax
from jax.sharding import Mesh

from jaxkv._xla.tuning import tuning_for

# Programs are compiled side by side, so splitting each one among the cores only adds work.
_SIDE_BY_SIDE = (("xla_cpu_parallel_codegen_split_count", 1),)
# Bookkeeping is hundreds of tiny kernels, each of which a CPU takes some 10 ms to compile well and
# microseconds to run however it is compiled.
_UNOPTIMIZED = ("xla_backend_optimization_level", 0), ("xla_cpu_use_fusion_emitters", False)

_THREAD_LOCAL: tuple[Any, ...] = (
    jax.default_device,
    jax.default_matmul_precision,
    jax.enable_x64,
    jax.numpy_dtype_promotion,
    jax.numpy_rank_promotion,
)


def compiler_options(platform: str, optimizes: bool) -> dict[str, Any]:
    """For one of several programs that are compiled at once."""
    if not tuning_for(platform).compiles_kernels_slowly:
        return {}
    return dict(filter(_is_known, _SIDE_BY_SIDE if optimizes else _SIDE_BY_SIDE + _UNOPTIMIZED))


@functools.cache
def _is_known(option: tuple[str, Any]) -> bool:
    """XLA's options come and go with its versions."""
    try:
        jax.jit(lambda: None).lower().compile(dict([option]))
    except jax.errors.JaxRuntimeError:
        return False
    return True


class ThreadSettings(NamedTuple):
    """What a `with` block may have told JAX. Another thread that works for it must say so too."""

    values: tuple[Any, ...]
    mesh: Mesh | None

    @classmethod
    def now(cls, mesh: Mesh | None) -> Self:
        """`jax.set_mesh` counts only if it named this mesh, as no program could run on another."""
        is_set = mesh is not None and jax.sharding.get_abstract_mesh() == mesh.abstract_mesh
        return cls(tuple(setting.value for setting in _THREAD_LOCAL), mesh if is_set else None)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for setting, value in zip(_THREAD_LOCAL, self.values, strict=True):
                if setting.value != value:
                    stack.enter_context(setting(value))
            if self.mesh is not None:
                stack.enter_context(jax.set_mesh(self.mesh))
            yield
