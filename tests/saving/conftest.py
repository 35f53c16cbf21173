import pytest

import jaxkv
from tests.saving import scene


@pytest.fixture(scope="session")
def cache():
    return scene.build()


@pytest.fixture
def path(cache, tmp_path):
    """A file that holds `cache`, with no fingerprint."""
    jaxkv.save(tmp_path / "cache.safetensors", cache)
    return tmp_path / "cache.safetensors"
