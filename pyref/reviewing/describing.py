"""Puts what was inferred about a class into the reply that the Go side reads."""

from __future__ import annotations

from typing import Any

from reviewing import source, training
from reviewing.inferring import Inference


def describe(found: Inference) -> dict[str, Any]:
    only, longest = found.lengths
    return {
        "config": found.anatomy.config,
        "weight_map": found.weights.describe(),
        "parameters": _parameters(found),
        "masks": [argument.describe() for argument in found.masks],
        "only_length": only,
        "max_length": longest,
        "training": training.measure(found),
        "notes": [*found.anatomy.notes, *found.weights.notes, *source.skipped(found.recipe.namespace)],
    }


def _parameters(found: Inference) -> int:
    """The number of parameters that PyTorch sees, evened out for differences that are no fault."""
    instance = found.trial.instance
    hidden = tuple(f"{path}." for path in instance.unregistered)
    count = sum(p.numel() for name, p in instance.parameters.items() if not name.startswith(hidden))
    for attention in found.anatomy.attentions:
        # The softmax cancels a bias on the keys, so leaving that one out changes nothing.
        if attention.q.bias.any() and not attention.k.bias.any() and not attention.rope:
            count += len(attention.k.bias)
    return count - found.anatomy.head_biases
