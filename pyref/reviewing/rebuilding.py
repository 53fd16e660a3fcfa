"""Builds a class that is already understood again, with other settings."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import torch

from reviewing import CannotInfer, enlarging, inferring, one_line
from reviewing.inferring import Inference
from reviewing.instance import Instance
from reviewing.masks import Unsupported

# How code says on purpose that it does not take something.
REFUSALS = (NotImplementedError, AssertionError, ValueError, KeyError)

# With the same parameters, only these settings can give one another role.
_REWIRING = {"norm_first", "final_norm", "nhead"}

# Tracing takes over half a second for each million parameters.
LARGE = 500_000


def rebuild(found: Inference, changes: Mapping[str, Any], **named: Any) -> Inference:
    """Raises Unsupported if the class refuses the settings. `named` gives single arguments."""
    asked = ", ".join(f"{key}={value}" for key, value in {**changes, **named}.items())
    recipe = found.recipe.changed(changes, **named)
    try:
        instance = Instance(recipe.build, torch.float32)
    except Exception as error:
        raise Unsupported(f"the constructor rejects {asked}: {one_line(error)}") from error
    trial = dataclasses.replace(
        found.trial,
        instance=instance,
        width=found.trial.width and changes.get("d_model", found.trial.width),
        heads=changes.get("nhead", found.trial.heads),
        batch_first=changes.get("batch_first", found.trial.batch_first),
    )
    rebuilt = dataclasses.replace(found, recipe=recipe, trial=trial)
    runs = instance.make_parameters(trial.attempt)
    is_alike = instance.shapes() == found.trial.instance.shapes()
    if not runs:
        try:
            trial.run()
        except REFUSALS as error:
            raise Unsupported(f"the class rejects {asked}: {one_line(error)}") from error
        except Exception:
            if not is_alike:
                raise
    if is_alike and not (runs and _REWIRING & changes.keys()):
        return rebuilt
    if instance.size() > LARGE and (enlarged := _from_smaller(found, rebuilt, changes)):
        return enlarged
    try:
        traced = inferring.match(recipe, trial, found.settings)
    except CannotInfer as failure:
        if is_alike:
            return rebuilt  # the cases will show what it does with the weights where they were
        raise Unsupported(f"with {asked} the class cannot be matched with PyTorch's block") from failure
    return dataclasses.replace(rebuilt, anatomy=traced.anatomy, weights=traced.weights)


def _from_smaller(found: Inference, large: Inference, changes: Mapping[str, Any]) -> Inference | None:
    """Traces the class with the same heads and smaller widths, and enlarges what that shows."""
    widths = {key: large.recipe.offered[key] for key in ("d_model", "dim_feedforward")}
    common = math.gcd(large.recipe.offered["head_dim"], widths["dim_feedforward"])
    factor = next((n for n in range(common // 4, 1, -1) if common % (2 * n) == 0), None)
    if factor is None:
        return None
    try:
        small = rebuild(found, {**changes, **{key: width // factor for key, width in widths.items()}})
    except Unsupported:
        return None
    weights = enlarging.enlarge(
        small.weights, small.trial.instance.shapes(), large.trial.instance.shapes(), factor
    )
    return dataclasses.replace(large, anatomy=small.anatomy, weights=weights) if weights else None
