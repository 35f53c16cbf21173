"""The README, the docs and the notebooks, as files. `.ci/run` executes the notebooks."""

import json
import re

import pytest

import jaxkv
from tests.examples.pages import MODEL, ROOT, run_as_a_reader, run_page

PAGES = [
    "README.md",
    "CHANGELOG.md",
    *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md")),
]
NEED_OTHER_LIBRARIES = "docs/evaluations.md", "docs/tunix.md"  # `.ci/integrations` runs them.


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


WITH_CODE = [p for p in PAGES if "```python" in text_of(p) and p not in NEED_OTHER_LIBRARIES]


@pytest.mark.slow
@pytest.mark.parametrize("page", WITH_CODE)
def test_a_page_runs_as_a_reader_would_run_it(page, tmp_path):
    if MODEL in text_of(page):
        try:
            jaxkv.models.load_config(MODEL)
        except jaxkv.models.CheckpointError as error:
            pytest.skip(str(error))
    run_as_a_reader(page, tmp_path)


def test_the_readmes_code_runs_and_its_assertion_holds():
    assert "\nassert " in text_of("README.md")
    run_page("README.md")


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
    assert len(notebooks) == 4
    assert not any(cell.get("outputs") for cells in notebooks for cell in cells)
    assert all(cells[0] == notebooks[0][0] for cells in notebooks)


def test_the_notebook_that_trains_in_ci_has_the_code_of_the_rl_page():
    cells = json.loads(text_of("colab/4_grpo.ipynb"))["cells"]
    blocks = re.findall(r"^```py(?:thon)?\n(.*?)\n```", text_of("docs/rl.md"), re.M | re.S)
    assert blocks and set(blocks) <= {"".join(cell["source"]) for cell in cells}
