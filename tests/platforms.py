"""Makes new caches take the layouts, tiles and loops of hardware that is not here."""

import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp

from jaxkv.placement import Chip, Placement


def gpu(kind, capability, multiprocessors):
    return SimpleNamespace(
        platform="gpu", device_kind=kind, compute_capability=capability, core_count=multiprocessors
    )


DEVICES = {
    "cpu": SimpleNamespace(platform="cpu"),
    "tpu": SimpleNamespace(platform="tpu", device_kind="TPU v6 lite"),
    "gpu": gpu("Tesla T4", "7.5", 40),  # Too old for the kernel, so it takes the portable path.
    "h100": gpu("NVIDIA H100 80GB HBM3", "9.0", 132),
}


def pretend_to_be_on(name, monkeypatch):
    monkeypatch.setattr("jaxkv.placement.device_of", lambda _: DEVICES[name])
    monkeypatch.setattr("jaxkv.config.is_tpu_machine", lambda: name == "tpu")


def placement_on(name):
    return Placement(DEVICES[name].platform, chip=Chip.of(DEVICES[name]))


def interpret_gpu_kernels(monkeypatch):
    """Off a GPU that can run them, Pallas's interpreter does, with what a GPU would hide laid bare.

    Memory that was never written holds NaN. Returns a list that gets the shape of each array that
    is read or written out of bounds.
    """
    from jax.experimental import pallas

    from jaxkv._xla import triton as triton_kernels

    strays, masked_place = [], triton_kernels._masked_place
    if Chip.of(jax.devices()[0]).capability >= (8, 0):
        return strays

    def checked_place(ref, index, mask):
        place, used = masked_place(ref, index, mask)
        for axis, size in zip(index, ref.shape, strict=False):
            is_stray = ((axis < 0) | (axis >= size)) & (True if mask is None else mask)
            jax.debug.callback(lambda n: strays.extend([ref.shape] * int(n)), is_stray.any())
        return place, used

    monkeypatch.setattr(triton_kernels, "_masked_place", checked_place)
    monkeypatch.setattr(jax.lax, "empty", lambda shape, dtype: jnp.full(shape, jnp.nan, dtype))
    interpreted = functools.partial(pallas.pallas_call, interpret=True)
    monkeypatch.setattr(pallas, "pallas_call", interpreted)
    return strays
