"""Guesses, for every edit at once, whether it would move the output as the candidate has.

The output's change along a direction is, to first order, the gradient at a step times the change there.
So a few backward passes stand in for a run of each edit. The directions are the candidate's error and some
random ones.
"""

from __future__ import annotations

import collections
import math

import torch
from torch import Tensor

from pyref.against.cases.inputs import generator
from pyref.against.edits.change import Change
from pyref.against.edits.edits import Edit
from pyref.against.trace.tape import Step, Tape, is_fill
from pyref.base.errors import guess

_RANDOM_DIRECTIONS = 5
# A fitted number is moved this far, to see which way the output goes.
_NUDGE = 1.25


def misfits(tape: Tape, edits: list[Edit], error: Tensor, real: Tensor) -> dict[Edit, tuple[float, float]]:
    """For each edit that can be told: the share of the error that it would leave, and a first factor."""
    changes: dict[Step, dict[int, Change]] = collections.defaultdict(dict)
    for edit in edits:
        for step, change in edit.steps:
            if change.is_smooth and _has_gradient(step):
                changes[step][id(change)] = change
    random = generator(0, "directions")
    noise = [torch.randn(error.shape, generator=random).to(error.dtype) for _ in range(_RANDOM_DIRECTIONS)]
    directions = [error / error.norm() * math.sqrt(_RANDOM_DIRECTIONS), *(each * real for each in noise)]
    wanted = torch.stack([(direction * error).sum() for direction in directions]).double()
    try:
        gradients = [_gradients(tape, list(changes), direction) for direction in directions]
    except RuntimeError:  # the code wrote over something that the backward pass needs
        return {}

    moved: dict[int, Tensor] = {}
    with torch.no_grad():
        for step, its in changes.items():
            if step not in gradients[0]:
                continue
            stacked = torch.stack([of_direction.pop(step) for of_direction in gradients]).float()
            for identity, change in its.items():
                if (difference := guess(_difference, step, change)) is not None:
                    moved[identity] = (stacked @ difference).double()

    found = {}
    for edit in edits:
        if edit.steps and all(id(change) in moved for _, change in edit.steps):
            total, amount = torch.stack([moved[id(change)] for _, change in edit.steps]).sum(0), 1.0
            if edit.change.own is not None and total.any():
                amount = float(total @ wanted / (total @ total))
            misfit = float((amount * total - wanted).norm() / wanted.norm()) if total.any() else math.inf
            found[edit] = misfit, min(max(1 + amount * (_NUDGE - 1), 0.2), 1e3)
    return found


def _has_gradient(step: Step) -> bool:
    return len(step.results) == 1 and step.results[0].requires_grad and step.results[0].is_floating_point()


def _gradients(tape: Tape, steps: list[Step], direction: Tensor) -> dict[Step, Tensor]:
    results = [step.results[0] for step in steps]
    found = torch.autograd.grad(tape.output, results, direction, retain_graph=True, allow_unused=True)
    # A rough gradient will do, and a large model has many. A step that only leads to a choice has none.
    reached = {step: g for step, g in zip(steps, found) if g is not None}
    return {step: g.flatten().nan_to_num(0, 0, 0).bfloat16() for step, g in reached.items()}


def _difference(step: Step, change: Change) -> Tensor | None:
    own = step.values[0]
    changed = change.make(step.call, own, _NUDGE)
    difference: Tensor = (changed - own).masked_fill_(is_fill(own), 0).nan_to_num_(0, -1, -1)
    return difference.flatten().float() if changed.shape == own.shape else None
