"""Runs a page of the manual, so that tests check the very code that readers copy."""

import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROOT = Path(__file__).parents[2]


def run_page(name):
    """The names that the page's `python` blocks define. A `py` block is a fragment."""
    path, names = ROOT / name, {"__name__": __name__}
    text = path.read_text(encoding="utf-8")
    for block in re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        lines_above = "\n" * text.count("\n", 0, block.start(1))  # For true lines in tracebacks.
        exec(compile(lines_above + block[1], path, "exec"), names)
    return SimpleNamespace(**names)


def run_as_a_reader(name, folder):
    """Runs a page in a new process, on the model that it names."""
    settings = os.environ | {"MPLBACKEND": "agg"}
    if MODEL in (ROOT / name).read_text(encoding="utf-8"):  # It is too large to run unoptimised.
        settings["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "0"
    subprocess.run([sys.executable, "-P", __file__, name], cwd=folder, env=settings, check=True)


if __name__ == "__main__":
    run_page(sys.argv[1])
