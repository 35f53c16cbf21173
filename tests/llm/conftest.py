import pytest

import jaxkv
from tests.llm import tiny


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return tiny.write_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def llm(checkpoint):
    """With an empty cache. It must be left whole, and with no block held."""
    llm = jaxkv.LLM(checkpoint, memory=tiny.MEMORY)
    yield llm
    jaxkv.check(llm.cache)
    assert jaxkv.stats(llm.cache).used_blocks == 0
