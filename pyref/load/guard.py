"""Keeps the user's code from training, or from destroying a file, while it is imported.

Statements that plainly do either are not run at all. This stops those that hide it behind a call that the
class needs. It prevents accidents, and is no sandbox.
"""

from __future__ import annotations

import contextlib
import importlib.util
import os
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

_STANDARD = Path(sysconfig.get_path("stdlib"))

# The audit events that lose what a file held, with the positions of the arguments that name such files.
_DESTROYS = {"open": [0], "os.remove": [0], "os.truncate": [0], "os.rename": [0, 1], "shutil.rmtree": [0]}
_WRITES = os.O_WRONLY | os.O_RDWR
_STARTS = ("os.system", "subprocess.Popen", "os.exec", "os.spawn")


class _Import:
    # The files made during the import, which it may change as it likes. None when no import is under way.
    made: set[str] | None = None
    may_create = True


class Stopped(Exception):
    """Not an OSError, which code that cleans up often ignores."""


def is_on() -> bool:
    return _Import.made is not None


def is_installed(file: str) -> bool:
    path = Path(file)
    return path.is_relative_to(_STANDARD) or not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


@contextlib.contextmanager
def files() -> Iterator[None]:
    with patch.object(_Import, "made", set()), patch.object(torch.autograd, "backward", _refuse_training):
        yield


def creating(is_allowed: bool) -> contextlib.AbstractContextManager[bool]:
    """Says whether the code inside may make a new file or add to one, which loses nothing."""
    return patch.object(_Import, "may_create", is_allowed)


def _refuse_training(*args: Any, **kwargs: Any) -> None:
    raise Stopped("a review does not let the file train")


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if _Import.made is None:
        return
    if event in _STARTS and not is_installed(_caller()):
        raise Stopped("a review does not let the file start a program")
    if event == "open" and (not args[2] & _WRITES or (args[2] & os.O_APPEND and _Import.may_create)):
        return
    if event in ("os.mkdir", *_DESTROYS):
        for position in _DESTROYS.get(event, [0]):
            if not isinstance(args[position], int):
                _check(Path(os.fsdecode(args[position])).absolute(), event != "os.mkdir", _Import.made)


def _check(path: Path, writes: bool, made: set[str]) -> None:
    is_new = not os.path.lexists(path)
    is_theirs = not is_new and str(path) not in made and (path.is_file() or path.is_dir())
    is_barred = is_theirs or (is_new and not _Import.may_create)
    if writes and is_barred and not _is_library_at_work(path):
        raise Stopped(f"a review does not let the file change {path}")
    if is_new:
        made.add(str(path))


def _is_library_at_work(path: Path) -> bool:
    """A library may keep its own caches and locks: by their usual names, or anywhere while it is imported."""
    if is_installed(_caller()) and (path.suffix == ".lock" or ".cache" in path.parts):
        return True
    modules = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "<module>")
    return next((is_installed(frame.f_code.co_filename) for frame in modules), False)


def _caller() -> str:
    """The file of the innermost code that is neither ours nor the standard library's."""
    for frame, _ in traceback.walk_stack(None):
        file = frame.f_code.co_filename
        is_standard = Path(file).is_relative_to(_STANDARD) and "site-packages" not in file
        if file != __file__ and not file.startswith("<frozen") and not is_standard:
            return file
    return ""


def _announcing(write: Callable[..., Any], position: int) -> Callable[..., Any]:
    """Native code opens its files without an audit event, so this raises one for it."""

    def announced(*args: Any, **kwargs: Any) -> Any:
        if len(args) > position and isinstance(args[position], (str, os.PathLike)):
            _audit("open", (args[position], "w", os.O_WRONLY))
        return write(*args, **kwargs)

    return announced


sys.addaudithook(_audit)
vars(torch.serialization)["_open_zipfile_writer"] = _announcing(torch.serialization._open_zipfile_writer, 0)
if importlib.util.find_spec("safetensors"):
    _serialize = vars(importlib.import_module("safetensors"))["serialize_file"]
    # Its submodules that are loaded already hold the function under their own names.
    for _name, _module in list(sys.modules.items()):
        if _name.startswith("safetensors") and vars(_module).get("serialize_file") is _serialize:
            vars(_module)["serialize_file"] = _announcing(vars(_module)["serialize_file"], 1)
