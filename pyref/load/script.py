"""Runs the user's own modules a statement at a time, since any of them may be a training script."""

from __future__ import annotations

import ast
import importlib.abc
import importlib.machinery
import sys
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from pyref.base.errors import one_line
from pyref.load import guard, statements
from pyref.load.statements import Statement


class _Unfinished(ModuleType):
    """A module of which some statements failed or were left out. Asking it for a name requires that name."""

    __names__: set[str]
    __require__: Callable[[Collection[str]], None]

    def __getattribute__(self, name: str) -> Any:
        if guard.is_on() and not name.startswith("__") and name in self.__names__:
            self.__require__([name])
        return super().__getattribute__(name)


class Script:
    """One file, and what has become of its statements."""

    def __init__(self, module: ModuleType, path: Path, names: Collection[str]) -> None:
        self.namespace = vars(module)
        self.path = path
        self.statements = statements.read(ast.parse(path.read_bytes(), str(path)), str(path))
        self.required = statements.needed(self.statements, names) if names else set(self.statements)
        self.tried: set[Statement] = set()
        self.failures: dict[Statement, BaseException] = {}
        self.is_optional = False  # the running statement may be catching a failed import, as a try does

    def run(self, chosen: Collection[Statement], is_strict: bool = False) -> None:
        """Passes over a failure: it may be a missing data set, or an assertion on the bug to be found."""
        for statement in self.statements:
            if statement not in chosen or statement in self.tried:
                continue
            self.tried.add(statement)
            self.is_optional = is_strict or isinstance(statement.node, ast.Try)
            try:
                # One that is run only in case it alters the class, as launch(Block) might, may write nothing.
                is_loop = isinstance(statement.node, (ast.For, ast.While))
                with guard.creating(statement in self.required and bool(statement.binds) and not is_loop):
                    self._execute(statement)
            except (Exception, SystemExit) as error:  # it is kept, and raised if the class needs it
                if is_strict:
                    raise
                self.failures[statement] = error
        self.is_optional = False

    def _execute(self, statement: Statement) -> None:
        node = statement.node
        if isinstance(node, ast.ImportFrom) and node.names[0].name == "*":
            source = "." * node.level + (node.module or "")
            module = importlib.import_module(source, self.namespace["__package__"])
            if isinstance(module, _Unfinished):  # Python would ask it for every name, and so require them all
                held = vars(module)
                names = held.get("__all__", [name for name in {*held, *module.__names__} if name[0] != "_"])
                used = {name for required in self.required for name in required.reads}
                self.namespace.update({name: held[name] for name in names if name in held})
                self.namespace.update({name: getattr(module, name) for name in names if name in used})
                return
        exec(statement.code, self.namespace)

    def require(self, names: Collection[str]) -> None:
        """Runs what the names need, and raises the failure of any import or definition among that."""
        needed = statements.needed(self.statements, names)
        self.run(needed)
        for statement, error in self.failures.items():
            if statement in needed and (statement.is_essential or isinstance(error, ImportError)):
                raise error

    def offer(self, module: ModuleType) -> None:
        """Puts what is unfinished behind require, for when another module takes it by name."""
        if type(module) is ModuleType and (self.failures or len(self.tried) < len(self.statements)):
            names = {name for statement in self.statements for name in statement.binds}
            self.namespace.update(__names__=names, __require__=self.require)
            module.__class__ = _Unfinished

    def notes(self) -> list[str]:
        notes = []
        if self.failures:
            statement, error = next(iter(self.failures.items()))
            notes.append(
                f"{len(self.failures)} statement(s) of {self.path.name} failed and were passed over: "
                f"line {statement.node.lineno} raised {one_line(error)}."
            )
        if left := [s for s in self.statements if s not in self.tried and _has_effect(s)]:
            notes.append(f"Not run, as the class does not need it: {self.path.name}, {_lines(left)}.")
        return notes


def _has_effect(statement: Statement) -> bool:
    return any(isinstance(node, ast.Call) for node in ast.walk(statement.node))


def _lines(some: Iterable[Statement]) -> str:
    first, *rest = (str(statement.node.lineno) for statement in some)
    more = " and more" if rest[9:] else ""
    return f"lines {', '.join([first, *rest[:9]])}{more}" if rest else f"line {first}"


class ScriptFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """While it is entered, imports as scripts the modules that lie under its roots and are not installed."""

    def __init__(self) -> None:
        self.roots: list[Path] = []
        self.scripts: list[Script] = []

    def __enter__(self) -> None:
        sys.meta_path.insert(sys.meta_path.index(importlib.machinery.PathFinder), self)

    def __exit__(self, *_: object) -> None:
        sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec is None or not (file := spec.origin or "").endswith(".py") or guard.is_installed(file):
            return None
        if not any(Path(file).resolve().is_relative_to(root) for root in self.roots):
            return None
        spec.loader = self
        return spec

    def exec_module(self, module: ModuleType) -> None:
        self.run(module, Path(module.__file__ or "").resolve(), ())

    def run(self, module: ModuleType, path: Path, names: Collection[str]) -> Script:
        """Runs a file for these names or, with none, for whoever imports it."""
        # Under a try, a failure must reach the importer, which then chooses its fallback.
        is_strict = any(script.is_optional for script in self.scripts)
        script = Script(module, path, names)
        self.scripts.append(script)
        if names:
            script.run(statements.for_class(script.statements, names))
            return script
        try:
            script.run(statements.for_import(script.statements), is_strict)
        except BaseException:  # raised again, once the script is forgotten
            self.scripts.remove(script)
            raise
        script.offer(module)
        return script
