"""One step that a port shows: its error, and the reference's own there in each precision."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pyref.against.cases.recorder import source, stage
from pyref.against.edits.edits import Edit
from pyref.against.edits.search import size
from pyref.against.steps import replay
from pyref.against.steps.following import Following, kind_of
from pyref.against.steps.replay import PRECISIONS
from pyref.against.trace.parts import is_move, layer_of
from pyref.against.trace.tape import Step, reach
from pyref.base.errors import guess

# An error is never taken to be less than one rounding.
_FLOORS = dict(zip(PRECISIONS, (2.0**-24, 2.0**-13, 2.0**-10, 0, 0)))
# The places in PRECISIONS of the last that is a float, and of an error that is no rounding.
HALF, WRONG = PRECISIONS.index("bfloat16"), len(PRECISIONS)


class Measured:
    """One step that the port shows, with the steps that lead to it from the last that it showed."""

    def __init__(self, step: Step, following: Following, margins: Mapping[str, float], noise: str) -> None:
        """`noise` is the coarsest precision that the port may have."""
        self.step, self.port, self._margins = step, following.matches[step].value, margins
        pins = following.pins()
        self.steps = replay.segment(step, pins.keys() - {step})
        self.pins = {p: pins[p] for s in self.steps for p in s.parents if p in pins}
        self.made: list[Edit] = []
        self.settings: list[Edit] = []  # the edits of the whole reference without which it is wrong
        self._own: dict[str, float] = {}
        truth = replay.rounded(self.steps, self.pins, "float64")[step][0]
        self._real = following.real(step, truth)
        self._real = self._real & ~ties if (ties := self._near_ties(noise)).any() else self._real
        self._truth = truth.masked_fill(~self._real, 0).float()
        # Each row counts alike, or one huge token would hide all the others.
        rows = self._truth.square().mean(-1, keepdim=True).sqrt()
        self._scale = rows.clamp(min=1e-3 * float(rows.max()) or 1) * math.sqrt(int(self._real.sum()) or 1)
        self.first = self.left = self.error_of(self._truth)
        self.error = size(self.first)  # with no edits

    @functools.cached_property
    def first_level(self) -> int:
        return self.level(self.first)

    def is_repeatable(self) -> bool:
        """Steps that give other values when they are run apart would excuse any error."""
        if self.own("float32") < 1e-4:
            return True
        again = replay.rounded(self.steps, {pin: pin.values for pin in self.pins}, "float32")[self.step][0]
        return size(self.error_of(again, self.step.values[0])) < 1e-4

    def routing(self) -> list[Step]:
        """Those of its steps that lead to a choice of experts."""
        choices = [step for step in self.steps if step.name == "topk" and step.is_data]
        return list(reach(choices, lambda step: [p for p in step.parents if p not in self.pins]))

    def _near_ties(self, rounding: str) -> Tensor:
        """The tokens at which rounding could make a router choose other experts."""
        like, ties = self.step.values[0], torch.tensor(False)
        for choice in (s for s in self.steps if s.name == "topk" and s.is_data):
            voter, count = choice.parents[0], choice.values[0].shape[-1]
            steps = [] if voter in self.pins else replay.segment(voter, self.pins)
            noisy, votes = (replay.rounded(steps, self.pins, p)[voter][0] for p in (rounding, "float32"))
            ranked = votes.sort(-1, descending=True).values
            tokens = math.prod(like.shape[:-1])
            if ranked.shape[-1] > count and ranked[..., 0].numel() == tokens:
                noise = 2 * (noisy - votes).abs().amax(-1)
                ties = ties | (ranked[..., count - 1] - ranked[..., count] < noise).view(*like.shape[:-1], 1)
        return ties

    def error_of(self, value: Tensor, port: Tensor | None = None) -> Tensor:
        gap = ((self.port if port is None else port) - value).masked_fill(~self._real, 0)
        return gap.nan_to_num(1e9, 1e9, -1e9) / self._scale

    def own(self, precision: str) -> float:
        """The reference's error here in a precision. It is 0 for integers, where there is no product."""
        if precision in PRECISIONS[3:] and precision not in self._own:
            # With one scale for a whole matrix, 8 bits can lose as much as 4 do with many.
            eight, four = (self._error_in(p) if self.part() != "the rest" else 0 for p in PRECISIONS[3:])
            self._own["8 bits"] = min(eight, four / 5) if self.part() == "products" else eight
            self._own["4 bits"] = max(eight, four)
        elif precision not in self._own:
            self._own[precision] = self._error_in(precision)
        return self._own[precision]

    def _error_in(self, precision: str) -> float:
        values = guess(replay.rounded, self.steps, self.pins, precision)
        if not values:
            return _FLOORS[precision]
        rough = values[self.step][0]
        if precision == "bfloat16" and self.part() == "products" and not self._is_like(rough):
            return 0
        return max(size(self.error_of(self._truth, rough)), _FLOORS[precision])

    def _is_like(self, rough: Tensor) -> bool:
        """Whether the port rounds to bfloat16 here. Weights of 8 bits give an error of that size too."""
        alike = torch.cosine_similarity(self.left.flatten(), self.error_of(self._truth, rough).flatten(), 0)
        is_rounded = (self.port.bfloat16() == self.port).float().mean() > 0.5
        return bool(alike > 0.3 or is_rounded or len(self.steps) > 20)

    def level(self, error: Tensor | None) -> int:
        """The place in PRECISIONS of the first that accounts for an error, or else WRONG."""
        fitting = (i for i, p in enumerate(PRECISIONS) if size(error) <= self._margins[p] * self.own(p))
        return next(fitting, WRONG)

    def part(self) -> str:
        if any(s.is_weight_product() or s.name == "embedding" for s in self.steps):
            return "products"
        return "attention" if any(s.is_data_product() for s in self.steps) else "the rest"

    def describe(self, following: Following, drift: float) -> dict[str, Any]:
        modules = dict.fromkeys(s.site.module for s in self.steps if s.is_data and not is_move(s))
        layers = {layer_of(module, following.parts.layers) for module in modules}
        last = next((s for s in reversed(self.steps) if not is_move(s)), self.step)
        self.level(self.left)
        return {
            "stage": stage(last.site.module),
            "layer": layer_of(last.site.module, following.parts.layers),
            "layers": len(layers - {""}),
            "kind": kind_of(last),
            "part": self.part(),
            "tensor": following.matches[self.step].tensor,
            "modules": list(map(stage, modules)),
            "error": self.error,
            "strays": following.strays(self.steps),
            "drift": drift,
            "left": size(self.left),
            "own": self._own,
            "reference_source": source(last.site.line),
            "causes": [self._cause(edit, following) for edit in (*self.settings, *self.made)],
        }

    def _cause(self, edit: Edit, following: Following) -> dict[str, Any]:
        first = edit.steps[0][0] if edit.steps else self.step
        # A tensor that is far off may not have been matched, and then shows the fault before this step does.
        values = replay.edited(self.steps, replay.rounded(self.steps, self.pins, "float32"), [edit])
        tensors = (following.tensor_with(step, value[0]) for step, value in values.items())
        return {
            "id": edit.change.fault,
            "what": edit.words(),
            "kind": edit.change.what if edit.change.own is not None else edit.words(),
            "stage": stage(edit.modules()[0]),
            "is_whole": edit in self.settings,
            "value": edit.value(),
            "tensor": next(filter(None, tensors), ""),
            "reference_source": source(first.site.line),
        }
