"""The versions that every report gives."""

from __future__ import annotations

import contextlib
import importlib.metadata
import sys

import torch


def versions() -> dict[str, str]:
    found = {"torch": str(torch.__version__)}
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        loaded = getattr(sys.modules.get("transformers"), "__version__", None)
        found["transformers"] = loaded or importlib.metadata.version("transformers")
    return found
