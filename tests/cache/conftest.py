import dataclasses

import pytest

from jaxkv._xla import tuning


@pytest.fixture
def small_chunks(monkeypatch):
    """Makes the loops take several turns on tiny pools, as they do on real ones."""
    for name, items in ("_CPU", 4), ("_GPU", 8), ("_TPU", 8):
        small = dataclasses.replace(getattr(tuning, name), items_per_pass=items)
        monkeypatch.setattr(tuning, name, small)
