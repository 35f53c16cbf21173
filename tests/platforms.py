"""Makes new caches take the layouts, tiles and loops of hardware that is not here."""

from types import SimpleNamespace


def pretend_to_be_on(platform, monkeypatch):
    monkeypatch.setattr("jaxkv.placement.device_of", lambda _: SimpleNamespace(platform=platform))
