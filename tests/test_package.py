"""What the package promises as a whole: its names, its layers, and a light import."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import jaxkv
from tests.marks import SHARES, share_of

ROOT = Path(__file__).parents[1]
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (jaxkv, jaxkv.models, jaxkv.nnx, jaxkv.scheduler)
    for name in module.__all__
}

# From the bottom up. A part may import those on earlier lines. "" is the package's exports.
LAYERS = [
    "_xla",
    "checks status batch lines placement slips",
    "layers products",
    "config",
    "attention blocks recurrent",
    "cache",
    "drafting identity sampling plots",
    "replicas",
    "host",
    "saving",
    "scheduler",
    "engine",
    "generation",
    "",
    "nnx",
    "models request_files",
    "doctor llm replay",
    "cli integrations",
    "__main__",
]


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_is_documented(name):
    thing = PUBLIC[name]
    assert not thing.__doc__.startswith(f"{thing.__name__}(")  # What a dataclass makes up.
    manual = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    assert re.search(rf"`{thing.__name__}\b", manual)


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            continue
        yield from (f"{name}.".split(".")[1] for name in names if name.split(".")[0] == "jaxkv")


def test_each_exhaustive_case_has_its_turn_at_some_commits():
    cases = list(range(135))
    shares = [share_of(cases, f"{commit:040x}") for commit in range(SHARES)]
    assert sorted(case for share in shares for case in share) == cases
    assert max(map(len, shares)) == 12


def test_imports_run_one_way():
    level = {part: n for n, line in enumerate(LAYERS) for part in line.split(" ")}
    package = ROOT / "jaxkv"
    for path in set(package.rglob("*.py")) - {package / "__init__.py"}:
        own = path.relative_to(package).parts[0].removesuffix(".py")
        for part in set(imported_parts(path)) - {own}:
            assert level.get(part, level[""]) < level[own], f"{path} imports jaxkv.{part}"


def test_import_and_sizing_start_no_backend_and_load_nothing_heavy():
    script = """
import sys, jaxkv, jax._src.xla_bridge as bridge
jaxkv.CacheConfig.for_memory(2**30, [jaxkv.FullAttention(3, 64)], 8, 1024).pool_bytes
heavy = {"transformers", "tokenizers", "huggingface_hub", "matplotlib", "jinja2", "flax.nnx"}
print(sorted(heavy & set(sys.modules)), bridge.backends_are_initialized())
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
    assert printed.strip() == "[] False"
