"""The README, the docs and the notebooks, as files. `.ci/run` executes the notebooks."""

import json
import re

import matplotlib
import pytest

from tests.examples.pages import ROOT, run_page

PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]
TESTED_IN_DEPTH = "docs/accelerators.md", "docs/recipes.md", "docs/your-own-model.md"


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in text_of(page) and page not in TESTED_IN_DEPTH]
)
def test_the_code_runs_and_its_assertions_hold(page):
    matplotlib.use("agg")
    assert "\nassert " in text_of(page)
    run_page(page)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, heading in re.findall(r"\]\((?!https:)([^)#]+)#?([^)]*)\)", text_of(page)):
        path = (ROOT / page).parent / target
        assert path.exists(), target
        if heading:
            assert f"# {heading.replace('-', ' ')}\n" in text_of(path).lower()
    assert page == "README.md" or f"({page})" in text_of("README.md")


def test_notebooks_have_no_outputs_and_one_first_cell():
    notebooks = [json.loads(text_of(path))["cells"] for path in ROOT.glob("colab/*.ipynb")]
    assert len(notebooks) == 3
    assert not any(cell.get("outputs") for cells in notebooks for cell in cells)
    assert all(cells[0] == notebooks[0][0] for cells in notebooks)
