import pytest


@pytest.fixture
def small_chunks(monkeypatch):
    """Makes the loops take several turns on tiny pools, as they do on real ones."""
    monkeypatch.setattr("jaxkv._xla.loops.CPU_CHUNK", 4)
    monkeypatch.setattr("jaxkv._xla.loops.ACCELERATOR_CHUNK", 8)
