"""Measures each step that a port shows: its error, that of rounding there, and the edits that explain it."""

from __future__ import annotations

import collections
import functools
import math
import statistics
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from pyref.against.cases.recorder import Case, source, stage
from pyref.against.edits import edits
from pyref.against.edits.edits import Edit
from pyref.against.edits.search import Fitting, size
from pyref.against.steps import replay
from pyref.against.steps.following import Following, kind_of
from pyref.against.steps.replay import PRECISIONS, Values
from pyref.against.trace.parts import is_move, layer_of
from pyref.against.trace.tape import Step, reach, seconds_of
from pyref.against.trace.watching import MODULE, Alterations
from pyref.base import progress
from pyref.base.errors import Refusal, guess

# What the search for edits may spend on one case, in the seconds that a tape counts.
_SECONDS = 6.0
# Of the steps of one kind that could be only rounded, this many are searched.
_WORST_FEW = 2
# An error is never taken to be less than one rounding.
_FLOORS = dict(zip(PRECISIONS, (2.0**-24, 2.0**-13, 2.0**-10, 0, 0)))
WRONG = len(PRECISIONS)


class Measured:
    """One step that the port shows, with the steps that lead to it from the last that it showed."""

    def __init__(self, step: Step, following: Following, pins: Values, margins: Mapping[str, float]) -> None:
        self.step, self.port, self._margins = step, following.matches[step].value, margins
        self.steps = replay.segment(step, pins.keys() - {step})
        self.pins = {p: pins[p] for s in self.steps for p in s.parents if p in pins}
        self.made: list[Edit] = []
        self._own: dict[str, float] = {}
        truth = replay.rounded(self.steps, self.pins, "float64")[step][0]
        self._real = following.real(step, truth)
        self._real = self._real & ~ties if (ties := self._near_ties()).any() else self._real
        self._truth = truth.masked_fill(~self._real, 0).float()
        # Each row counts alike, or one huge token would hide all the others.
        rows = self._truth.square().mean(-1, keepdim=True).sqrt()
        self._scale = rows.clamp(min=1e-3 * float(rows.max()) or 1) * math.sqrt(int(self._real.sum()) or 1)
        self.first = self.left = self.error_of(self._truth)

    def _near_ties(self) -> Tensor:
        """The tokens at which rounding could make a router choose other experts."""
        like, ties = self.step.values[0], torch.tensor(False)
        for choice in (s for s in self.steps if s.name == "topk" and s.is_data):
            coarse, fine = (
                replay.rounded(replay.segment(choice.parents[0], self.pins), self.pins, precision)
                if choice.parents[0] not in self.pins
                else self.pins
                for precision in ("4 bits", "float32")
            )
            votes, noisy, count = (
                fine[choice.parents[0]][0],
                coarse[choice.parents[0]][0],
                choice.values[0].shape[-1],
            )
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
            is_of_weights = self.part() == "products"
            self._own.update(
                {"8 bits": min(eight, four / 5) if is_of_weights else eight, "4 bits": max(eight, four)}
            )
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
        return bool(
            alike > 0.3 or (self.port.bfloat16() == self.port).float().mean() > 0.5 or len(self.steps) > 20
        )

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
            "error": size(self.first),
            "drift": drift,
            "left": size(self.left),
            "own": self._own,
            "reference_source": source(last.site.stack[0] if last.site.stack else None),
            "causes": [self._cause(edit, following) for edit in self.made],
        }

    def _cause(self, edit: Edit, following: Following) -> dict[str, Any]:
        first = edit.steps[0][0]
        # A tensor that is far off may not have been matched, and then shows the fault before this step does.
        values = replay.edited(self.steps, replay.rounded(self.steps, self.pins, "float32"), [edit])
        tensors = (following.tensor_with(step, value[0]) for step, value in values.items())
        return {
            "id": edit.change.fault,
            "what": edit.words(),
            "kind": edit.change.what if edit.change.own is not None else edit.words(),
            "stage": stage(first.site.module),
            "value": edit.value(),
            "tensor": next(filter(None, tensors), ""),
            "reference_source": source(first.site.stack[0] if first.site.stack else None),
        }


class Measuring:
    """The steps of one case. `known` are the words and the factors of the edits that other cases needed."""

    def __init__(
        self, case: Case, tensors: Mapping[str, Tensor], margins: Mapping[str, float], known: dict[str, float]
    ) -> None:
        self._case, self._margins, self._known, self._room = case, margins, known, _SECONDS
        self._matters: dict[str, bool] = {}
        self._window = 0  # one that a step showed, since another's first wrong position may be faint
        self._drifts: dict[str, float] = {}
        self.following = self._follow(tensors)
        with torch.no_grad():
            self._measure()

    def _follow(self, tensors: Mapping[str, Tensor]) -> Following:
        """Which experts run depends on the values, so a mixture is taped again with the port's in place."""
        case, pinned = self._case, Alterations()
        case.build.load(case.input.weights)
        for _ in range(3):
            tape = case.build.reference.tape(case.input, torch.float32, pinned, is_whole=True)
            following = Following(tape, case.input, tensors)
            self._drifts = {**following.drifts(), **self._drifts}
            sites = collections.Counter(step.site for step in tape.steps)
            # To replace what a submodule returns would cut all its steps off the tape.
            given = {_as_computed(step).site: match.value for step, match in following.matches.items()}
            makers = {
                site: [(functools.partial(_given, value), 1.0)]
                for site, value in given.items()
                if sites[site] == 1
            }
            if len(makers) <= len(pinned.makers) or not any(step.name == "topk" for step in tape.steps):
                break
            pinned = Alterations(makers)
        return following

    def _measured(self, step: Step) -> Measured:
        progress.report()
        found = guess(Measured, step, self.following, self.following.pins(), self._margins)
        if found is None:
            raise Refusal(f"the reference's steps up to {stage(step.site.module)} cannot be run apart")
        return found

    def _measure(self) -> None:
        self.measured = {
            step: self._measured(step) for step in sorted(self.following.matches, key=lambda s: s.index)
        }
        for step in list(self.measured):
            if (
                self.measured[step].level(self.measured[step].first)
                and step is not self.following.tape.steps[-1]
            ):
                self._drop_if_unused(step)
        # The worst of each kind comes first, so that a budget reaches them all.
        kinds: dict[str, list[Measured]] = collections.defaultdict(list)
        for each in sorted(self.measured.values(), key=lambda each: -size(each.first)):
            kinds[kind_of(each.step)] += [each] if each.level(each.first) else []
        ranked = [
            (each.level(each.first) < WRONG, rank, each)
            for group in kinds.values()
            for rank, each in enumerate(group)
        ]
        for is_rounding, rank, each in sorted(ranked, key=lambda r: (r[1] > 0, r[0], r[1])):
            self._explain(each, is_new=not is_rounding or rank < _WORST_FEW)
        for _, _, each in ranked:  # a later step may have shown what an earlier one has
            self._explain(each, is_new=False)

    def _drop_if_unused(self, step: Step) -> None:
        """A tensor that only resembles a step is one that the port's later steps did not come from."""
        later = [each for each in self.measured.values() if step in each.pins]
        if not any(
            size(each.first) > 0.3 * size(self.measured[step].first) and each.level(each.first)
            for each in later
        ):
            return
        if self.measured[step].level(self.measured[step].first) < WRONG and all(
            each.level(each.first) < WRONG for each in later
        ):
            return
        match = self.following.matches.pop(step)
        without = {each.step: self._measured(each.step) for each in later}
        if sum(size(each.first) for each in without.values()) < 0.7 * sum(size(each.first) for each in later):
            del self.measured[step]
            self.measured.update(without)
        else:
            self.following.matches[step] = match

    def _explain(self, each: Measured, is_new: bool = True) -> None:
        if each.made or not (is_new or self._known):
            return
        made: list[Edit] = []
        base, error = replay.rounded(each.steps, each.pins, "float32"), each.first
        onset = self._onset(each) if is_new or not self._window else self._window
        listed = edits.of(self.following.tape, onset, self.following.parts, each.steps)
        for _ in range(2):
            tried = [
                found
                for found in self._tried(each, base, made, listed, error, is_new)
                if size(found[1]) < 0.87 * size(error)
            ]
            least = min((size(left) for _, left in tried), default=0)
            near = [found for found in tried if size(found[1]) <= 1.1 * least or not each.level(found[1])]
            if not near:
                return
            edit, error = min(near, key=lambda found: found[0].simplicity())
            made.append(edit)
            if self._is_enough(each, error):
                each.made, each.left = [edit for edit in made if self._moves_output(edit)], error
                self._known.update({edit.change.what: edit.factor for edit in made})
                self._window = onset if edit.change.fault == "sliding-window" else self._window
                return

    def _tried(
        self, each: Measured, base: Values, made: list[Edit], listed: list[Edit], before: Tensor, is_new: bool
    ) -> Iterator[tuple[Edit, Tensor]]:
        """The edits that other steps needed and, unless one does, as many others as are affordable."""

        def error(edit: Edit) -> Tensor | None:
            changed = reach(
                [step for step, _ in edit.steps], lambda s: [c for c in s.children if c in inside]
            )
            self._room -= seconds_of(list(changed))
            value = guess(lambda: replay.edited(each.steps, base, [*made, edit])[each.step][0])
            return each.error_of(value) if value is not None and value.shape == each.port.shape else None

        inside = set(each.steps)
        for edit in (
            edit.at(self._known[edit.change.what]) for edit in listed if edit.change.what in self._known
        ):
            if (left := error(edit)) is not None and self._is_enough(each, left):
                yield edit, left
                return
        fitting = Fitting(
            error, lambda left: size(left) < 0.87 * size(before), lambda left: not each.level(left)
        )
        for edit in sorted(listed, key=Edit.simplicity) if is_new else ():
            if self._room > 0:
                # An eps may be off by many powers of ten, and do nothing until it is near.
                own = edit.change.own or 1
                starts = [10.0**-power / own for power in range(2, 8)] if 0 < own < 1e-2 else []
                start = min(starts, key=lambda factor: size(error(edit.at(factor))), default=1.25)
                edit, left = fitting.tried(edit, start, before)
                yield from [] if left is None else [(edit, left)]

    def _is_enough(self, each: Measured, left: Tensor) -> bool:
        """Whether edits leave only rounding of a kind that the port has, and do more than such rounding."""
        level, gain = each.level(left), size(each.first) / (size(left) or 1e-30)
        if level == WRONG:
            return False
        others = [
            o.level(o.left) for o in self.measured.values() if o is not each and o.part() == each.part()
        ]
        usual = statistics.median_high([other for other in others if other < WRONG] or [0])
        if level > usual:
            return level < 3 and gain > 10
        if not level:
            return gain > 4
        return gain > 4 or (gain > 1.4 and size(each.first - left) > 1.5 * each.own(PRECISIONS[level]))

    def _moves_output(self, edit: Edit) -> bool:
        """Some edits change a step and no output, as leaving out the bias of the keys does."""
        if edit.words() + kind_of(edit.steps[0][0]) not in self._matters:
            run = functools.partial(self._case.build.reference.altered, self._case.input, torch.float64)
            plain, changed = (guess(run, edits.alterations(made)) for made in ([], [edit]))
            is_idle = (
                plain is not None
                and changed is not None
                and self._case.gap(plain, changed) < 1e-9 * float(plain.nan_to_num().abs().max())
            )
            self._matters[edit.words() + kind_of(edit.steps[0][0])] = not is_idle
        return self._matters[edit.words() + kind_of(edit.steps[0][0])]

    def _onset(self, each: Measured) -> int:
        """The first position that is wrong."""
        length = self._case.input.sizes()[1]
        axis = next((i for i, n in enumerate(each.first.shape) if n == length), None)
        if axis is None:
            return 0
        by_position = (
            each.first.movedim(axis, 0).flatten(1).norm(dim=1) if each.first.dim() > 1 else each.first
        )
        so_far = by_position.abs().cummax(0).values.clamp(min=1e-6 * float(by_position.abs().max()))
        return 0 if so_far[0] > 0.1 * so_far[-1] else int((so_far[1:] / so_far[:-1]).argmax()) + 1

    def describe(self) -> list[dict[str, Any]]:
        return [
            each.describe(self.following, self._drifts.get(self.following.matches[each.step].tensor, 0))
            for each in sorted(self.measured.values(), key=lambda each: each.step.index)
        ]


def _as_computed(step: Step) -> Step:
    return _as_computed(step.parents[0]) if step.name == MODULE and step.parents else step


def _given(value: Tensor, _: Any, result: Any, __: float) -> Any:
    return value.clone() if isinstance(result, Tensor) and value.shape == result.shape else result
