"""Builds a class that is already understood again, with other settings."""

from __future__ import annotations

import dataclasses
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
_REWIRING = {"norm_first", "final_norm", "nhead", "window"}
# In another design, what these do is also read again.
_DESIGNING = {"activation", "layer_norm_eps"}

# The head width at which a wide build is traced.
_NARROW = 4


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
    is_another = found.anatomy.is_another_design
    if is_alike and not (runs and changes.keys() & (_REWIRING | (_DESIGNING if is_another else set()))):
        return rebuilt
    if enlarged := _from_narrower(found, rebuilt, changes):
        return enlarged
    try:
        traced = inferring.match(recipe, trial, found.settings, is_another)
    except CannotInfer as failure:
        if is_alike:
            return rebuilt  # the cases will show what it does with the weights where they were
        raise Unsupported(f"with {asked} the class cannot be matched with PyTorch's block") from failure
    return dataclasses.replace(rebuilt, anatomy=traced.anatomy, weights=traced.weights)


def _from_narrower(found: Inference, wide: Inference, changes: Mapping[str, Any]) -> Inference | None:
    """Traces the class with as many heads but narrow ones, and enlarges what that shows.

    That is far quicker, and a fault that only wide heads have cannot then get into the map.
    """
    sizes = wide.recipe.offered
    width, hidden = sizes["d_model"] // wide.trial.heads, sizes["dim_feedforward"]
    narrowest = inferring.ROTARY_WIDTH if "rope_fraction" in found.anatomy.config else _NARROW
    factor = next((n for n in range(width // narrowest, 2, -1) if width % (2 * n) == 0), None)
    if factor is None or "d_model" not in wide.recipe.claims or "head_dim" in found.settings:
        return None
    narrowed = {
        "d_model": sizes["d_model"] // factor,
        "dim_feedforward": hidden if hidden % (2 * factor) else hidden // factor,
    }
    try:
        narrow = rebuild(found, {**changes, **narrowed})
    except Exception:
        return None
    shapes = narrow.trial.instance.shapes(), wide.trial.instance.shapes()
    weights = enlarging.enlarge(narrow.weights, *shapes, factor)
    return dataclasses.replace(wide, anatomy=narrow.anatomy, weights=weights) if weights else None
