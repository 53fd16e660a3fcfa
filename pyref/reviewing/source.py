"""Imports the user's file the way its own repository would."""

from __future__ import annotations
import __future__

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

from reviewing import CannotInfer, one_line

_ROOT_MARKERS = (".git", "pyproject.toml", "setup.py", "setup.cfg")
_FAILURES = "__failures__"


def load(path: Path, stubs: Sequence[str]) -> ModuleType:
    """Runs the file as an imported module, so code under `if __name__ == "__main__"` stays out."""
    path = path.resolve()
    sys.dont_write_bytecode = True
    sys.argv = [str(path)]
    sys.meta_path.insert(0, _StubFinder(stubs))
    tree = ast.Module([], [])
    try:
        tree = ast.parse(path.read_bytes(), str(path))
        base = _import_base(path, tree)
        # Beside a package the file's own folder comes last, since its modules could shadow installed ones.
        sys.path.insert(0, str(base))
        sys.path.extend(str(folder) for folder in _other_roots(path))
        with patch.object(argparse.ArgumentParser, "parse_known_args", _parse_defaults):
            return _import(path, base, tree)
    except ModuleNotFoundError as error:
        missing = ",".join(dict.fromkeys([error.name or "MODULE", *_missing_imports(tree)]))
        raise CannotInfer(
            f"{path.name} needs the module {error.name}, which {sys.executable} does not have. "
            f"Pass --python with an interpreter that has it, or add --stub {missing} if the class "
            "does not use that"
        ) from error
    except (Exception, SystemExit) as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
        line = f" at line {frames[-1].lineno}" if frames else ""
        raise CannotInfer(f"importing {path.name} failed{line}: {one_line(error)}") from error


def _missing_imports(tree: ast.Module) -> Iterator[str]:
    for statement in tree.body:
        names = [alias.name for alias in statement.names] if isinstance(statement, ast.Import) else []
        if isinstance(statement, ast.ImportFrom) and statement.module and not statement.level:
            names = [statement.module]
        for package in (name.partition(".")[0] for name in names):
            if package not in sys.modules and importlib.util.find_spec(package) is None:
                yield package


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


def _import(path: Path, base: Path, tree: ast.Module) -> ModuleType:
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
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    _execute(tree, str(path), vars(module))
    return module


def _execute(tree: ast.Module, filename: str, namespace: dict[str, Any]) -> None:
    """Runs a file that may be a script, for the sake of its definitions.

    A loop after the last definition ends it, since that is where scripts train. A statement that fails is
    passed over unless it defines or imports: it may open a data set, or assert on the very bug to be found.
    """
    definitions = (ast.ClassDef, ast.FunctionDef)
    last = max((i for i, statement in enumerate(tree.body) if isinstance(statement, definitions)), default=-1)
    flags = compile(tree, filename, "exec", dont_inherit=True).co_flags & __future__.annotations.compiler_flag
    failures = namespace[_FAILURES] = []
    for index, statement in enumerate(tree.body):
        if index > last >= 0 and isinstance(statement, (ast.For, ast.While)):
            return
        try:
            exec(compile(ast.Module([statement], []), filename, "exec", flags, dont_inherit=True), namespace)
        except (Exception, SystemExit) as error:
            if isinstance(error, ImportError) or isinstance(
                statement, (*definitions, ast.Import, ast.ImportFrom)
            ):
                raise
            failures.append(f"line {statement.lineno} raised {one_line(error)}")


def skipped(namespace: Mapping[str, Any]) -> list[str]:
    """A note on the statements that were passed over, if there were any."""
    failures = namespace.get(_FAILURES, [])
    return (
        [f"{len(failures)} statement(s) of the file failed and were passed over: {failures[0]}."]
        if failures
        else []
    )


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
