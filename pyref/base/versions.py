"""The versions that every report gives, and the oldest that a reference may have."""

import contextlib
import importlib.metadata
import sys

import torch
from torch.torch_version import TorchVersion

from pyref.base.errors import Refusal

_ADVICE = 'Add --python "$(torchparity env install --with transformers)"'


def versions() -> dict[str, str]:
    found = {"torch": str(torch.__version__)}
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        loaded = getattr(sys.modules.get("transformers"), "__version__", None)
        found["transformers"] = loaded or importlib.metadata.version("transformers")
    return found


def require_for_a_reference() -> None:
    """Refuses versions that `make test-oldest` does not cover. Before 2.4, a trace misses indexing."""
    if torch.__version__ < "2.4":
        raise Refusal(f"--against needs PyTorch 2.4 or later, and this is {torch.__version__}. {_ADVICE}")


def require_of_transformers(version: str) -> None:
    if TorchVersion(version) < "4.57":
        raise Refusal(f"hf: needs transformers 4.57 or later, and this is {version}. {_ADVICE}")
