"""Lowers a program for a TPU without libtpu. Pallas checks a kernel, but nothing compiles it."""

import inspect
from unittest import mock

from jax.experimental.pallas import tpu as pltpu


def lowered_for_tpu(kind, jitted, *arguments):
    """The program's text. `kind` is JAX's name for the chip, such as "TPU v6 lite"."""
    # Pallas asks which chip it lowers for. An abstract mesh could say, but `shard_map` would then
    # refuse a mesh of CPUs.
    chip = {"get_device_kind": lambda: kind, "get_num_device_cores": lambda: 1}
    try:
        with mock.patch.multiple(inspect.getmodule(pltpu.TpuInfo), **chip):
            return jitted.trace(*arguments).lower(lowering_platforms=("tpu",)).as_text()
    finally:
        pltpu.get_tpu_info.cache_clear()
