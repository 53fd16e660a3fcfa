"""Finds the line of a user's code that is running, or that raised."""

from __future__ import annotations

import inspect
import linecache
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from pyref.base.errors import Result, one_line

Origin = tuple[str, int]  # a file and a line

# How the names of files begin that are not the user's: ours, PyTorch's, generated code, and --new or --call.
LIBRARIES = (f"{Path(__file__).parents[1]}{os.sep}", f"{Path(torch.__file__).parent}{os.sep}", "<", "--")


def here() -> Origin | None:
    """The innermost line that is running in the class's own code."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not traced.__code__:
        if not frame.f_code.co_filename.startswith(LIBRARIES):
            return frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back
    return None


def raised_at(error: BaseException) -> Origin | None:
    """The innermost line of the class's own code that an error came through."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(LIBRARIES)]
    return (frames[-1].filename, frames[-1].lineno or 0) if frames else None


def with_line(error: BaseException) -> str:
    """An error in one line, with the place in the class's own code that it came through."""
    return one_line(error) + at(raised_at(error))


def traced(call: Callable[[], Result]) -> Result:
    """Marks the frame at which `here` stops looking."""
    return call()


def at(place: Any) -> str:
    """The end of a sentence about a line, or about anything that has an origin."""
    origin = getattr(place, "origin", place)
    return f" at {Path(origin[0]).name}:{origin[1]}" if origin else ""


def line(origin: Origin | None) -> dict[str, Any]:
    """A line as a report has it."""
    if not origin:
        return {}
    return {"file": origin[0], "line": origin[1], "text": linecache.getline(*origin).strip()}


def methods(module: torch.nn.Module) -> dict[str, dict[str, Any]]:
    """Where a class's two methods start, for a finding that belongs to no one step."""
    functions = {name: inspect.unwrap(getattr(type(module), name)) for name in ("__init__", "forward")}
    codes = {name: getattr(function, "__code__", None) for name, function in functions.items()}
    return {name: line((code.co_filename, code.co_firstlineno)) for name, code in codes.items() if code}
