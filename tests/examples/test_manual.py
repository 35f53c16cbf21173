"""The README, the docs and the notebooks, as files. `.ci/run` executes the notebooks."""

import json
import re

import matplotlib
import pytest

from tests.examples.pages import ROOT, run_page
from tests.llm.tiny import write_checkpoint
from tests.marks import slow_but

PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]
TESTED_ELSEWHERE = [
    f"docs/{name}.md"
    for name in ("accelerators", "evaluations", "recipes", "tunix", "your-own-model")
]


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


WITH_CODE = [
    page for page in PAGES if "```python" in text_of(page) and page not in TESTED_ELSEWHERE
]


@pytest.mark.parametrize("page", slow_but(["README.md", "docs/concepts.md"], WITH_CODE))
@pytest.mark.filterwarnings("ignore:max_seq_len=2048 is past")
def test_the_code_runs_and_its_assertions_hold(page, tmp_path, monkeypatch):
    """A tiny checkpoint stands in for the one on the hub."""
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    assert "\nassert " in text_of(page)
    run_page(page, write_checkpoint(tmp_path))


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, heading in re.findall(r"\]\((?!https:)([^)#]+)#?([^)]*)\)", text_of(page)):
        path = (ROOT / page).parent / target
        assert path.exists(), target
        if heading:
            assert f"#-{heading}\n" in text_of(path).lower().replace(" ", "-")
    assert page == "README.md" or f"({page})" in text_of("README.md")


def test_notebooks_have_no_outputs_and_one_first_cell():
    notebooks = [json.loads(text_of(path))["cells"] for path in ROOT.glob("colab/*.ipynb")]
    assert len(notebooks) == 3
    assert not any(cell.get("outputs") for cells in notebooks for cell in cells)
    assert all(cells[0] == notebooks[0][0] for cells in notebooks)
