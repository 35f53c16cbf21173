"""`jaxkv demo`, and the command as a process."""

import os
import re
import subprocess
import sys

import pytest

from jaxkv.cli import demo


def test_the_offline_demo_shows_reuse_and_speculation(command):
    code, out, _ = command("demo", "--offline")
    assert code == 0 and "The answers are the same" in out
    assert len(re.findall(r"  Q: .+\n  A: .+", out)) == len(demo.QUESTIONS)

    def row(name):
        cells = re.search(rf"{name} +(\S+) +(\S+)\n", out).groups()
        return [float(cell.replace(",", "")) for cell in cells]

    (prompt, _), (cold, warm) = row("Prompt tokens"), row("Tokens reused")
    assert 0.65 * prompt < cold < 0.75 * prompt and 0.95 * prompt < warm < prompt
    assert 0 < row("at most")[0] < prompt / 16 / 2
    assert min(row("Tokens per second")) > 0
    assert row("Calls of the model")[1] < row("Calls of the model")[0] / 2
    assert re.search(r"\d+ of \d+ guesses were right", out)


@pytest.mark.slow
def test_without_the_model_the_demo_names_the_offline_one(tmp_path):
    env = {name: value for name, value in os.environ.items() if not name.startswith("JAX_COMP")}
    env |= {"HF_HUB_OFFLINE": "1", "XDG_CACHE_HOME": str(tmp_path)}
    env |= dict.fromkeys(["HF_HOME", "HF_HUB_CACHE"], str(tmp_path / "hub"))
    words = [sys.executable, "-m", "jaxkv", "demo"]
    result = subprocess.run(words, env=env, capture_output=True, text=True)
    assert result.returncode == 1 and result.stderr.count("\n") == 1
    assert "`jaxkv demo --offline`" in result.stderr
    assert (tmp_path / "jaxkv").stat().st_mode & 0o777 == 0o700  # For compiled programs.


def test_no_arguments_list_the_commands(command):
    code, out, _ = command()
    assert code == 0 and all(name in out for name in ("demo", "generate", "chat", "replay"))


@pytest.mark.parametrize("name", ["demo", "generate", "chat", "replay", "doctor"])
def test_each_command_has_help(command, name):
    code, out, _ = command(name, "--help")
    assert code == 0 and out.startswith(f"usage: jaxkv {name}")
    assert name != "generate" or "\n\nTo resume" in out  # Its notes keep their paragraphs.


def test_an_unknown_command_or_model_is_one_line(command):
    for words, expected in ((["serve"], 2), (["generate", "./missing", "hi"], 1)):
        code, _, err = command(*words)
        assert code == expected and err.count("\n") == 1
