"""Puts an exception into the form that error.txt has: one line, and then where it was raised."""

from __future__ import annotations

import traceback

from torch import nn


def raising_submodule(error: BaseException, model: nn.Module) -> str:
    """Returns the dotted path of the innermost submodule that was running, or "forward" for the model."""
    names = {id(module): name for name, module in model.named_modules()}
    running = (
        names.get(id(frame.f_locals.get("self"))) for frame, _ in traceback.walk_tb(error.__traceback__)
    )
    path = [name for name in running if name]
    return path[-1] if path else "forward"
