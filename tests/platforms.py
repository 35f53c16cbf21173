"""Makes new caches take the layouts, tiles and loops of hardware that is not here."""

from types import SimpleNamespace

from jaxkv.placement import Chip, Placement


def _gpu(kind, capability, multiprocessors):
    return SimpleNamespace(
        platform="gpu", device_kind=kind, compute_capability=capability, core_count=multiprocessors
    )


DEVICES = {
    "cpu": SimpleNamespace(platform="cpu"),
    "tpu": SimpleNamespace(platform="tpu", device_kind="TPU v6 lite"),
    "gpu": _gpu("Tesla T4", "7.5", 40),  # Too old for the kernel, so it takes the portable path.
    "h100": _gpu("NVIDIA H100 80GB HBM3", "9.0", 132),
}


def pretend_to_be_on(name, monkeypatch):
    monkeypatch.setattr("jaxkv.placement.device_of", lambda _: DEVICES[name])


def placement_on(name):
    return Placement(DEVICES[name].platform, chip=Chip.of(DEVICES[name]))
