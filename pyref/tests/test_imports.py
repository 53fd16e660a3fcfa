"""Which package may import which, as tools/project holds it for Go."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SHARED = {"base", "flow", "subject", "checks", "load"}
MAY_IMPORT = {
    "base": set(),
    "load": {"base"},
    "flow": {"base"},
    "subject": {"base", "flow"},
    "checks": {"base", "flow", "subject"},
    # The two engines share what is above, and know nothing of each other.
    "lift": SHARED,
    "against": SHARED | {"record"},
    # What PyTorch is recorded and timed with has nothing to do with a class under review.
    "record": {"base"},
    "replaying": {"base", "record"},
    "timing": {"base", "record"},
    # It runs where there is no PyTorch.
    "llama": {"base"},
    # The wheel holds none of the rest.
    "package": set(),
}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert node.level < 2, f"{path} has a relative import from outside its folder"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_every_package_has_a_rule():
    assert {path.parent.name for path in ROOT.glob("*/__init__.py")} | {"package"} == MAY_IMPORT.keys()


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_import_directions(package):
    for path in (ROOT / package).rglob("*.py"):
        used = {name.split(".")[1] for name in imported(path) if name.startswith("pyref.")}
        assert used <= MAY_IMPORT[package] | {package}, path


def catches_everything(node):
    if isinstance(node, ast.ExceptHandler):
        caught = node.type or ast.Name("BaseException")
    elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("suppress"):
        caught = node
    else:
        return False
    return any(getattr(part, "id", "") in ("Exception", "BaseException") for part in ast.walk(caught))


def test_few_places_catch_every_exception_and_each_says_why():
    lines = []
    for path in ROOT.rglob("*.py"):
        text = path.read_text(encoding="utf-8")
        found = filter(catches_everything, ast.walk(ast.parse(text)))
        lines += [text.splitlines()[node.lineno - 1] for node in found if path.parent.name != "tests"]
    assert 0 < len(lines) <= 15
    assert [line for line in lines if "  # " not in line] == []
