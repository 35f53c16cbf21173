"""Runs a page of the manual, so that tests check the very code that readers copy."""

import re
from pathlib import Path
from types import SimpleNamespace

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROOT = Path(__file__).parents[2]


def run_page(name, checkpoint=MODEL):
    """The names that the page's `python` blocks define. A `py` block is a fragment."""
    path, names = ROOT / name, {"__name__": __name__}
    text = path.read_text(encoding="utf-8").replace(MODEL, str(checkpoint))
    for block in re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        lines_above = "\n" * text.count("\n", 0, block.start(1))  # For true lines in tracebacks.
        exec(compile(lines_above + block[1], path, "exec"), names)
    return SimpleNamespace(**names)
