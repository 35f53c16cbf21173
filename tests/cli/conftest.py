import io
import sys

import pytest

from jaxkv.cli import main
from tests.llm.conftest import checkpoint, llm  # noqa: F401
from tests.llm.tiny import MEMORY


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs `jaxkv WORDS...`, and gives its exit code, its output and its errors."""

    def run(*words, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        try:
            code = main([str(word) for word in words])
        except SystemExit as exit:
            code = exit.code
        return code, *capsys.readouterr()

    return run


@pytest.fixture
def on_tiny(command, checkpoint):  # noqa: F811
    """Runs a command on the tiny model, for 8 new tokens."""
    usual = [checkpoint, "--memory", MEMORY, "--max-new-tokens", 8]
    return lambda name, *words, **options: command(name, *usual, *words, **options)
