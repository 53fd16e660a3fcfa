"""Builds a class that is already understood again, with other settings."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any
from unittest.mock import patch

import torch

from pyref.base.errors import Refusal, attempt, guess, one_line
from pyref.lift import enlarging, inferring
from pyref.lift.inferring import Inference
from pyref.subject.building import Recipe
from pyref.subject.instance import Instance
from pyref.subject.masks import Unsupported

# How code says on purpose that it does not take something.
REFUSALS = (NotImplementedError, AssertionError, ValueError, KeyError)

# With the same parameters, only these settings can give one another role.
_REWIRING = {"norm_first", "final_norm", "nhead", "window"}
# In another design, what these do is also read again.
_DESIGNING = {"activation", "layer_norm_eps"}

# The head width at which a wide build is traced.
_NARROW = 4


def _built(found: Inference, changes: Mapping[str, Any], recipe: Recipe, dtype: torch.dtype) -> Inference:
    trial = dataclasses.replace(
        found.trial,
        instance=Instance(recipe.build, dtype),
        width=found.trial.width and changes.get("d_model", found.trial.width),
        heads=changes.get("nhead", found.trial.heads),
        batch_first=changes.get("batch_first", found.trial.batch_first),
    )
    return dataclasses.replace(found, recipe=recipe, trial=trial)


def rebuild(found: Inference, changes: Mapping[str, Any], **named: Any) -> Inference:
    """Raises Unsupported if the class refuses the settings. `named` gives single arguments."""
    asked = ", ".join(f"{key}={value}" for key, value in {**changes, **named}.items())
    recipe = found.recipe.changed(changes, **named)
    rebuilt = attempt(_built, found, changes, recipe, torch.float32)
    if isinstance(rebuilt, Exception):
        raise Unsupported(f"the constructor rejects {asked}: {one_line(rebuilt)}") from rebuilt
    trial, instance = rebuilt.trial, rebuilt.trial.instance
    runs = instance.make_parameters(trial.attempt)
    is_alike = instance.shapes() == found.trial.instance.shapes()
    if not runs and isinstance(error := attempt(trial.run), Exception):
        if isinstance(error, REFUSALS):
            raise Unsupported(f"the class rejects {asked}: {one_line(error)}") from error
        if not is_alike:
            raise error
    is_another = found.anatomy.is_another_design
    if is_alike and not (runs and changes.keys() & (_REWIRING | (_DESIGNING if is_another else set()))):
        return rebuilt
    try:
        traced = inferring.match(recipe, trial, found.settings, is_another)
    except Refusal as failure:
        if is_alike:
            return rebuilt  # the cases will show what it does with the weights where they were
        raise Unsupported(f"with {asked} the class cannot be matched with PyTorch's block") from failure
    return dataclasses.replace(rebuilt, anatomy=traced.anatomy, weights=traced.weights)


def widen(found: Inference, changes: Mapping[str, Any], dtype: torch.dtype) -> Inference | None:
    """A wider build that can answer cases, and has the anatomy of one with as many heads but narrow ones.

    Tracing that one is far quicker, and a fault that only wide heads have cannot then get into the map.
    """
    recipe, heads = found.recipe.changed(changes), changes.get("nhead", found.trial.heads)
    narrowest = inferring.ROTARY_WIDTH if "rope_fraction" in found.anatomy.config else _NARROW
    is_wider = "d_model" in changes and changes["d_model"] // heads > 2 * narrowest
    if not is_wider or "d_model" not in found.recipe.claims:
        return None
    hidden = min(recipe.offered["dim_feedforward"], found.recipe.offered["dim_feedforward"])
    narrow = guess(rebuild, found, {**changes, "d_model": heads * narrowest, "dim_feedforward": hidden})
    with undrawn():
        wide = narrow and guess(_built, found, changes, recipe, dtype)
    if not narrow or not wide:
        return None
    weights = enlarging.enlarge(narrow.weights, narrow.trial.instance.shapes(), wide.trial.instance.shapes())
    return dataclasses.replace(wide, anatomy=narrow.anatomy, weights=weights) if weights else None


@contextlib.contextmanager
def undrawn() -> Iterator[None]:
    """Skips the drawing of starting weights, which is most of a wide build's time."""

    def keep(parameter: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        return parameter

    with patch.multiple(torch.nn.Parameter, create=True, uniform_=keep, normal_=keep):
        yield
