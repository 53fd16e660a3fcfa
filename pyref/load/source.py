"""Imports the user's file the way its own repository would, running only what is wanted of it."""

from __future__ import annotations

import argparse
import ast
import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch

from pyref.base.errors import Refusal, one_line, refusing
from pyref.load import guard, statements
from pyref.load.script import Script, ScriptFinder

_ROOT_MARKERS = (".git", "pyproject.toml", "setup.py", "setup.cfg")
_SCRIPTS = "__scripts__"
# A script often has variables of these names, which --call does not see.
_GIVEN_TO_A_CALL = {"block", "module", "model", "layer", "m", "x", "memory", "mask"}


def load(path: Path, stubs: Sequence[str], wanted: Sequence[str] = (), call: str = "") -> ModuleType:
    """Runs what the wanted expressions and a --call need of the file, or with none all that does not act."""
    names = statements.names_in(wanted) | (statements.names_in([call]) - _GIVEN_TO_A_CALL)
    path = path.resolve()
    sys.dont_write_bytecode = True
    sys.argv = [str(path)]
    sys.meta_path.insert(0, _StubFinder(stubs))
    finder = ScriptFinder()
    try:
        tree = ast.parse(path.read_bytes(), str(path))
        base = _import_base(path, tree)
        finder.roots = [base, *_other_roots(path)]
        # Beside a package the file's own folder comes last, since its modules could shadow installed ones.
        sys.path.insert(0, str(base))
        sys.path.extend(str(folder) for folder in finder.roots[1:])
        defaults = patch.object(argparse.ArgumentParser, "parse_known_args", _parse_defaults)
        with defaults, finder, guard.files():
            module = _import(path, base, names, finder)
    except (Exception, SystemExit) as error:  # a file can raise anything, and the message says where
        if isinstance(error, ImportError) and (missing := _missing(finder.scripts)):
            raise Refusal(
                f"{path.name} needs the module {error.name if error.name in missing else missing[0]}, which "
                f"{sys.executable} does not have. Pass --python with an interpreter that has it, or add "
                f"--stub {','.join(missing)} if the class does not use that"
            ) from error
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
        line = f" at line {frames[-1].lineno}" if frames else ""
        failure = f"importing {path.name} failed{line}: {one_line(error)}"
        raise Refusal("\n".join([failure, *skipped({_SCRIPTS: finder.scripts})])) from error
    vars(module)[_SCRIPTS] = finder.scripts
    return module


def find(name: str, stubs: Sequence[str], wanted: Sequence[str], call: str) -> ModuleType:
    """Loads a file or a dotted module. One under this folder is run as a file is; any other is imported."""
    stem = Path(*name.split("."))
    for path in [Path(name)] if name.endswith(".py") else [stem.with_suffix(".py"), stem / "__init__.py"]:
        if name.endswith(".py") or path.is_file():
            return load(path, stubs, wanted, call)
    sys.dont_write_bytecode = True
    sys.meta_path.insert(0, _StubFinder(stubs))
    with refusing(f"importing {name} failed in {sys.executable}, and --python names another interpreter"):
        return importlib.import_module(name)


def namespace(request: Mapping[str, Any]) -> dict[str, Any]:
    """Runs the file of the class that a request names."""
    if torch.__version__ < "2":
        raise Refusal(f"reviewing a class needs PyTorch 2.0 or later, and this is {torch.__version__}")
    wanted = [request["class"], request["new"]]
    module = find(request["file"], request["stubs"] or [], wanted, request["call"])
    found = vars(module)
    if request["class"] not in found and hasattr(module, request["class"]):  # transformers imports on demand
        cls = getattr(module, request["class"])
        found = {**vars(sys.modules[cls.__module__]), request["class"]: cls}
    torch.set_grad_enabled(True)  # the file may have switched it off, which selects PyTorch's fused path
    torch.set_default_dtype(torch.float32)
    return found


def skipped(namespace: Mapping[str, Any]) -> list[str]:
    """Notes on the statements that failed or were not run, if there were any."""
    return [note for script in namespace.get(_SCRIPTS, []) for note in script.notes()]


def _missing(scripts: Sequence[Script]) -> list[str]:
    errors = [error for script in scripts for error in script.failures.values()]
    return list(dict.fromkeys(e.name for e in errors if isinstance(e, ModuleNotFoundError) and e.name))


def _import_base(path: Path, tree: ast.Module) -> Path:
    """The folder that the file's dotted name starts from: above every package, and every relative import."""
    level = max((node.level for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)), default=0)
    base = path.parents[min(level, len(path.parents) - 1)]
    while (base / "__init__.py").exists() and base != base.parent:
        base = base.parent
    return base


def _other_roots(path: Path) -> Iterator[Path]:
    """Where else absolute imports may start: each folder up to the repository's root, and the current one."""
    for depth, folder in enumerate(path.parents):
        if any((folder / marker).exists() for marker in _ROOT_MARKERS):
            yield from list(path.parents)[: depth + 1]
            yield folder / "src"
            break
    else:
        yield from list(path.parents)[:3]
    yield Path.cwd()


def _import(path: Path, base: Path, names: set[str], finder: ScriptFinder) -> ModuleType:
    parts = path.relative_to(base).with_suffix("").parts
    if parts[-1] == "__init__":
        parts = parts[:-1]
    taken = sys.modules.get(parts[0])
    is_another = taken is not None and base not in Path(getattr(taken, "__file__", None) or "").parents
    if is_another or any("." in part for part in parts):
        # The name is taken, as with a file called types.py, or is not one that import can spell.
        package = ModuleType("reviewed")
        package.__path__ = [str(path.parent)]
        sys.modules["reviewed"] = package
        parts = ("reviewed", path.stem.replace(".", "_"))
    name = ".".join(parts)
    if len(parts) > 1:
        importlib.import_module(".".join(parts[:-1]))
    # A module that its package has already imported is kept, since other modules hold its classes.
    script = next((script for script in finder.scripts if script.path == path), None)
    if script is None or name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        script = finder.run(sys.modules[name], path, names)
    script.require(names)
    return sys.modules[name]


_parse = argparse.ArgumentParser.parse_known_args


def _parse_defaults(parser: argparse.ArgumentParser, args: Any = None, namespace: Any = None) -> Any:
    """Lets a script that parses its command line at import go on with its defaults."""
    for action in parser._actions:
        action.required = False
    return _parse(parser, args, namespace)


class _Stub(ModuleType):
    """Stands in for a module and for anything reached through it."""

    __version__ = "0"

    def __getattr__(self, name: str) -> _Stub:
        if name.startswith("__"):
            raise AttributeError(name)
        return _Stub(f"{self.__name__}.{name}")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_decorating = len(args) == 1 and not kwargs and callable(args[0])
        return args[0] if is_decorating else self

    def __getitem__(self, key: Any) -> _Stub:
        return self

    def __or__(self, other: Any) -> _Stub:
        return self

    __ror__ = __or__

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def __mro_entries__(self, bases: Any) -> tuple[type, ...]:
        return ()


class _StubFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, names: Sequence[str]) -> None:
        self.prefixes = tuple(f"{name}." for name in names)

    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if not f"{name}.".startswith(self.prefixes):
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> ModuleType:
        return _Stub(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """A stub has no code."""
