"""Carries a live module to another process of the same interpreter.

pickle gives only the name of a class or a function. That finds nothing for one from a notebook, a script or a
test, and the wrong code for one that was patched or whose file has changed. Those are sent whole.
"""

from __future__ import annotations

import builtins
import dataclasses
import enum
import functools
import importlib
import inspect
import linecache
import marshal
import pickle
import site
import sys
import sysconfig
import types
import typing
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, Callable

import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

_LIBRARIES = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
_CACHED = type(functools.cache(len))
# Python and PyTorch make these anew for each class.
_OWN_TO_A_CLASS = {"__dict__", "__weakref__", "__slots__", "_abc_impl", "_backward_cls"}
# dataclasses tells these apart by identity.
_MARKERS = {id(v): k for k, v in vars(dataclasses).items() if type(v).__module__ == "dataclasses"}

Reduced = tuple[Any, ...]


def save(module: nn.Module, path: Path) -> None:
    pickling = ModuleType("pickling")
    vars(pickling)["Pickler"] = _Pickler
    _is_importable.cache_clear()
    try:
        torch.save((list(_patches(module)), module), path, pickling, pickle.HIGHEST_PROTOCOL)
    except Exception as error:  # any object may refuse to be pickled, in its own way
        name = type(module).__name__
        raise TypeError(f"{name} holds something that cannot be copied to the review: {error}") from error


def load(path: str) -> nn.Module:
    """Makes a new copy, on the CPU, and out of sight of whatever is watching PyTorch's operations."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        mapped: Any = {"mmap": True} if torch.__version__ >= "2.1" else {}  # most copies are never written to
        patches, module = torch.load(path, map_location="cpu", weights_only=False, **mapped)
    if path not in _filled:
        _filled.add(path)
        for owner, name, value in patches:
            setattr(owner, name, value)
    assert isinstance(module, nn.Module)
    return module


def _is_installed(name: str | None) -> bool:
    if name not in sys.modules or name == "__main__":
        return False
    file = getattr(sys.modules[name or ""], "__file__", None)
    if file is None:
        return "." in (name or "") or name in sys.builtin_module_names
    return file.startswith(tuple(_LIBRARIES)) or "site-packages" in file


@functools.cache
def _is_importable(name: str | None) -> bool:
    """Whether the review can import a Python module. It must not run the script or test that is calling."""
    if not name or name == "__main__" or name not in sys.modules:
        return False
    if _is_installed(name):
        return True
    if any(frame.frame.f_globals is vars(sys.modules[name]) for frame in inspect.stack(0)):
        return False
    parent = name.rpartition(".")[0]
    if parent and not _is_importable(parent):
        return False
    path = getattr(sys.modules[parent], "__path__", []) if parent else None
    # pytest's own finder, which is left out, is not there in the review.
    finders = [finder for finder in sys.meta_path if not type(finder).__module__.startswith("_pytest")]
    spec = next(filter(None, (finder.find_spec(name, path) for finder in finders)), None)
    return spec is not None and spec.origin == getattr(sys.modules[name], "__file__", None)


def _has_name(value: Any) -> bool:
    """Whether importing its name gives this class or function."""
    if not _is_importable(value.__module__):
        return False
    found: Any = sys.modules[value.__module__]
    for part in value.__qualname__.split("."):
        found = getattr(found, part, None)
    return found is value


def _is_users(function: FunctionType) -> bool:
    """A wrapper takes the name of what it wraps, and either may be the user's."""
    return not _is_installed(function.__module__) or not _is_installed(function.__globals__.get("__name__"))


def _names(code: CodeType) -> set[str]:
    """The globals and attributes that code may read."""
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if type(inner) is CodeType))


def _patches(module: nn.Module) -> Iterator[tuple[Any, str, Any]]:
    """What the module's code reaches in importable classes and files, that an import may not give."""
    classes = {cls for part in module.modules() for cls in type(part).__mro__[:-1] if cls is not nn.Module}
    places: list[tuple[Any, str]] = [(cls, name) for cls in classes for name in vars(cls)]
    seen = set()
    while places:
        owner, name = place = places.pop()
        if place in seen or name not in vars(owner):
            continue
        seen.add(place)
        value, is_class = vars(owner)[name], isinstance(owner, type)
        is_wrapped = isinstance(value, (staticmethod, classmethod))
        function = getattr(value, "__func__", value) if is_wrapped else value
        home = owner.__module__ if is_class else owner.__name__
        if type(function) is FunctionType:
            is_moved = function.__name__ != name and _has_name(function)
            may_differ = is_moved or (_is_users(function) and not (_is_installed(home) and name[:2] == "__"))
            inner = inspect.unwrap(function)
            if type(inner) is FunctionType and (is_class or _is_users(inner)):
                scope, names = inner.__globals__, _names(inner.__code__)
                files = [sys.modules.get(scope.get("__name__", "")), *map(scope.get, names)]
                places += [(file, used) for file in files if isinstance(file, ModuleType) for used in names]
        else:
            is_constant = type(value) in (bool, int, float, str) and not name.startswith("__")
            may_differ = is_constant and not _is_installed(home)
        if may_differ and (_has_name(owner) if is_class else _is_importable(home)):
            yield owner, name, value


class _Pickler(pickle.Pickler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._scopes: dict[int, dict[str, Any]] = {}

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type):
            return _reduce_class(obj)
        if type(obj) is FunctionType:
            if obj.__globals__ is globals() or (_has_name(obj) and not _is_users(obj)):
                return NotImplemented
            # Functions that share their globals here share them there.
            blank = {key: obj.__globals__.get(key) for key in ("__name__", "__package__")}
            return _reduce_function(obj, self._scopes.setdefault(id(obj.__globals__), blank))
        if isinstance(obj, ModuleType):
            return _reduce_file(obj)
        if isinstance(obj, nn.Module) and nn.utils.parametrize.is_parametrized(obj):  # it refuses pickle
            return object.__new__, (type(obj),), vars(obj)
        if isinstance(obj, torch.device):
            return torch.device, ("cpu",)
        if id(obj) in _MARKERS:
            return getattr, (dataclasses, _MARKERS[id(obj)])
        return _REDUCERS[type(obj)](obj) if type(obj) in _REDUCERS else NotImplemented


_REDUCERS: dict[type, Callable[[Any], Any]] = {
    types.CellType: lambda cell: (_new_cell, (), _contents(cell), None, None, _fill_cell),
    types.MappingProxyType: lambda proxy: (_new_proxy, (dict(proxy),)),
    # pickle would look the method up by its name, which a patch need not have.
    types.MethodType: lambda method: (_bind, (method.__func__, method.__self__)),
    typing.TypeVar: lambda variable: (typing.TypeVar, (variable.__name__,)),
    staticmethod: lambda method: (staticmethod, (method.__func__,)),
    classmethod: lambda method: (classmethod, (method.__func__,)),
    property: lambda held: (property, (held.fget, held.fset, held.fdel)),
    functools.cached_property: lambda held: (type(held), (held.func,), {"attrname": held.attrname}),
    _CACHED: lambda cached: NotImplemented if _has_name(cached) else (functools.cache, (cached.__wrapped__,)),
    torch.jit.ScriptFunction: lambda compiled: (_same, (compiled._torchdynamo_inline,)),
}


def _reduce_file(file: ModuleType) -> Reduced:
    if _is_importable(file.__name__):
        return importlib.import_module, (file.__name__,)
    held = {name: value for name, value in vars(file).items() if not name.startswith("__")}
    return ModuleType, (file.__name__,), held, None, None, _set_attributes


def _reduce_function(function: FunctionType, blank: dict[str, Any]) -> Reduced:
    """The function is made first and filled in afterwards, since what it holds may lead back to it."""
    code, scope = function.__code__, function.__globals__
    home = scope.get("__name__") or "__main__"
    is_imported = _is_importable(home) and vars(sys.modules[home]) is scope
    names = _names(code)
    used = {} if is_imported else {name: scope[name] for name in names if name in scope}
    # A notebook's cells are in no file.
    lines = [] if is_imported else linecache.getlines(code.co_filename)
    # `import a.b` binds only a, so the code's name for b is the only sign of it.
    packages = [value.__name__ for value in used.values() if isinstance(value, ModuleType)]
    parts = [sys.modules.get(f"{package}.{name}") for package in packages for name in names]
    attributes = ("__name__", "__qualname__", "__module__", "__defaults__", "__kwdefaults__", "__dict__")
    state = used, {name: getattr(function, name) for name in attributes}, list(filter(None, parts))
    arguments = marshal.dumps(code), sys.modules[home] if is_imported else blank, function.__closure__, lines
    return _new_function, arguments, state, None, None, _fill_function


def _reduce_class(cls: type) -> Any:
    is_builtin = not cls.__flags__ & (1 << 9)  # not a heap type
    if is_builtin or _has_name(cls):
        return NotImplemented
    if issubclass(cls, enum.Enum):
        members = {name: member.value for name, member in cls.__members__.items()}
        methods = {k: v for k, v in vars(cls).items() if type(v) in (FunctionType, property) and k[0] != "_"}
        definition = id(cls), cls.__name__, cls.__bases__, members
        return _new_enum, definition, methods, None, None, _set_attributes
    own = {key: value for key, value in vars(cls).items() if key not in _OWN_TO_A_CLASS}
    held = {key: value for key, value in own.items() if not inspect.ismemberdescriptor(value)}
    first = {key: getattr(cls, key) for key in ("__module__", "__qualname__")}
    first.update({key: held.pop(key) for key in ("__orig_bases__",) if key in held})
    file = sys.modules[cls.__module__] if _is_importable(cls.__module__) else None
    arguments = id(cls), type(cls), cls.__name__, cls.__bases__, first, file
    return _new_class, arguments, held, None, None, _fill_class


def _contents(cell: types.CellType) -> list[Any]:
    try:
        return [cell.cell_contents]
    except ValueError:  # its variable has no value yet
        return []


# The rest runs in the review. Every copy of a module shares its classes, as instances do.
_classes: dict[int, type] = {}
_filled: set[type | str] = set()


def _new_class(key: int, meta: type, name: str, bases: Any, first: dict[str, Any], file: Any) -> type:
    if key not in _classes:
        sys.modules.setdefault(first["__module__"], file or ModuleType(first["__module__"]))
        _classes[key] = types.new_class(name, bases, {"metaclass": meta}, lambda body: body.update(first))
    return _classes[key]


def _fill_class(cls: type, values: dict[str, Any]) -> None:
    if cls not in _filled:
        _filled.add(cls)
        _set_attributes(cls, values)


def _new_enum(key: int, name: str, bases: tuple[type, ...], members: dict[str, Any]) -> type:
    def fill(body: dict[str, Any]) -> None:
        for member, value in members.items():
            body[member] = value

    return _classes.setdefault(key, types.new_class(name, bases, None, fill))


def _set_attributes(owner: Any, values: dict[str, Any]) -> None:
    for name, value in values.items():
        setattr(owner, name, value)


def _new_function(code: bytes, home: Any, cells: Any, lines: list[str]) -> FunctionType:
    scope = home if isinstance(home, dict) else vars(home)
    scope.setdefault("__builtins__", builtins)
    function = FunctionType(marshal.loads(code), scope, closure=cells)
    if lines:
        file = function.__code__.co_filename
        linecache.cache[file] = 0, None, lines, file
    return function


def _fill_function(function: FunctionType, state: tuple[dict[str, Any], dict[str, Any], Any]) -> None:
    function.__globals__.update(state[0])
    _set_attributes(function, state[1])


def _new_cell() -> types.CellType:
    return types.CellType()


def _fill_cell(cell: types.CellType, contents: list[Any]) -> None:
    if contents:
        cell.cell_contents = contents[0]


def _new_proxy(values: dict[str, Any]) -> Any:
    return types.MappingProxyType(values)


def _bind(function: Any, owner: Any) -> Any:
    return types.MethodType(function, owner)


def _same(value: Any) -> Any:
    return value
