"""Runs real PyTorch on a case and writes down what it computed. Nothing here judges a result."""

from typing import Any

import torch

# A case's config.json. A key that is absent has its default.
Config = dict[str, Any]
# How to record one Hugging Face model, from Go's package recipe.
Recipe = dict[str, Any]
# Tensors by PyTorch's dotted names, in the order computed.
Tensors = dict[str, torch.Tensor]


def cast(tensors: Tensors, dtype: torch.dtype) -> Tensors:
    """Casts the floating tensors, masks too: PyTorch misreads a float32 mask on a float64 layer."""
    return {name: t.to(dtype) if t.is_floating_point() else t for name, t in tensors.items()}


def under(tensors: Tensors, path: str) -> Tensors:
    """Returns the tensors below a dotted path, with the path removed."""
    return {name[len(path) + 1 :]: t for name, t in tensors.items() if name.startswith(f"{path}.")}
