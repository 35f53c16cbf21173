"""What the package promises as a whole: its names, its layers, and a light import."""

import ast
import enum
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import jaxkv
from jaxkv.layers import LayerSpec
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
    "layers",
    "config",
    "attention blocks recurrent",
    "cache",
    "identity sampling saving plots",
    "generation",
    "scheduler",
    "",
    "nnx",
    "models request_files",
    "doctor llm replay",
    "cli integrations",
    "__main__",
]


def signature(function):
    def bare(parameter):
        default = parameter.default
        if inspect.isclass(default) and default is not parameter.empty:
            default = default.__name__
        return parameter.replace(annotation=parameter.empty, default=default)

    return str(inspect.Signature([*map(bare, inspect.signature(function).parameters.values())]))


def describe(name, thing):
    """Lines for all that a program can lean on."""
    if not inspect.isclass(thing):
        return [name + signature(thing)]
    if issubclass(thing, enum.Enum):
        return [f"{name}.{member.name} = {member.value}" for member in thing]
    if issubclass(thing, Exception):
        return [f"{name} is a {thing.__base__.__name__}"]
    if thing in (
        jaxkv.Cache,
        jaxkv.Request,
        jaxkv.scheduler.Queue,
    ):  # Users do not construct these.
        lines = []
    elif thing in (jaxkv.Step, jaxkv.Completion, jaxkv.Likelihood, jaxkv.Usage):  # Nor these.
        lines = [f"{name}.{field}" for field in inspect.get_annotations(thing) if field[0] != "_"]
    else:
        lines = [name + signature(thing if issubclass(thing, tuple) else thing.__init__)]
    if issubclass(thing, LayerSpec | jaxkv.scheduler.Queue):  # Its methods are for the package.
        return lines
    ours = [base for base in thing.__mro__ if base.__module__.startswith("jaxkv")]
    for member, value in (item for base in ours for item in vars(base).items()):
        if member == "__call__" or (member[0] != "_" and member != "replace"):
            if isinstance(value, property):
                lines.append(f"{name}.{member}")
            elif inspect.isfunction(value) or isinstance(value, classmethod):
                lines.append(f"{name}.{member}{signature(getattr(thing, member))}")
    return lines


def test_the_public_names_and_signatures_are_the_pinned_ones():
    """The file may gain lines and keyword options. Nothing in it may go or change."""
    pinned = (ROOT / "tests/public_api.txt").read_text().splitlines()
    assert [line for item in PUBLIC.items() for line in describe(*item)] == pinned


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
