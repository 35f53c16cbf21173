"""Options for XLA's compiler."""

import functools
from typing import Any

import jax

from jaxkv._xla.tuning import tuning_for

# Programs are compiled side by side, so splitting each one among the cores only adds work.
_SIDE_BY_SIDE = (("xla_cpu_parallel_codegen_split_count", 1),)
# Bookkeeping is hundreds of tiny kernels, each of which a CPU takes some 10 ms to compile well and
# microseconds to run however it is compiled.
_UNOPTIMIZED = ("xla_backend_optimization_level", 0), ("xla_cpu_use_fusion_emitters", False)
# This pass counts a pool once for each loop and branch that it goes through. It then computes
# products twice to save memory that was never needed.
_NO_CLONES = (("xla_disable_hlo_passes", "rematerialization"),)


def compiler_options(platform: str, optimizes: bool) -> dict[str, Any]:
    """For one of several programs that are compiled at once."""
    if not tuning_for(platform).compiles_kernels_slowly:
        return dict(_NO_CLONES) if tuning_for(platform).overcounts_memory else {}
    return dict(filter(_is_known, _SIDE_BY_SIDE if optimizes else _SIDE_BY_SIDE + _UNOPTIMIZED))


@functools.cache
def _is_known(option: tuple[str, Any]) -> bool:
    """XLA's options come and go with its versions."""
    try:
        jax.jit(lambda: None).lower().compile(dict([option]))
    except jax.errors.JaxRuntimeError:
        return False
    return True
