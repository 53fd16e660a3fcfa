"""Measures each step that a port shows: its error, that of rounding there, and the edits that explain it."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
import re
import statistics
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from pyref.against.cases.recorder import Case, stage
from pyref.against.edits import edits
from pyref.against.edits.edits import Edit
from pyref.against.edits.search import Fitting, size
from pyref.against.steps import replay
from pyref.against.steps.following import Following, kind_of
from pyref.against.steps.measured import HALF, WRONG, Measured
from pyref.against.steps.replay import PRECISIONS, Values
from pyref.against.trace.tape import Step, reach, seconds_of
from pyref.against.trace.watching import MODULE
from pyref.base import progress
from pyref.base.errors import Refusal, attempt, guess

# What the search for edits may spend on one case, in the seconds that a tape counts.
_SECONDS = 6.0
# Of the steps of one kind that could be only rounded, this many are searched.
_WORST_FEW = 2
_MOST_SETTINGS = 3
# An edit is not the port's if it takes the output this many times as far from that one's.
_ASTRAY = 30


class Measuring:
    """The steps of one case. `known` are the words and the factors of the edits that other cases needed."""

    following: Following
    measured: dict[Step, Measured]
    _noise: str  # the coarsest precision that the port may have

    def __init__(
        self, case: Case, tensors: Mapping[str, Tensor], margins: Mapping[str, float], known: dict[str, float]
    ) -> None:
        self._case, self._margins, self._known = case, margins, known
        self._matters: dict[str, bool] = {}
        self._window = 0  # one that a step showed, since another's first wrong position may be faint
        self._drifts: dict[str, float] = {}
        self._tensors, self._settings = tensors, list[Edit]()
        self._shown_by: dict[Edit, list[str]] = {}  # for each setting, the tensors that it put right
        self._measure()
        while len(self._settings) < _MOST_SETTINGS and self._try_setting():
            pass

    def _try_setting(self) -> bool:
        """Another value of an attribute may change which steps there are, so the port is followed again."""
        before = self.following, self.measured
        unexplained = self._beyond_rounding(lambda each: each.left)
        if not unexplained or not (setting := self._likeliest_setting()):
            return False
        wrong = self._beyond_rounding(lambda each: each.first)
        self._settings.append(setting)
        still = wrong if attempt(self._measure) else self._beyond_rounding(lambda each: each.first)
        if len(still) < len(wrong):
            self._known[setting.words()] = 1
            self._shown_by[setting] = [tensor for tensor in wrong if tensor not in still]
            return True
        self.following, self.measured = before
        self._settings.pop()
        return False

    def _beyond_rounding(self, error: Callable[[Measured], Tensor]) -> list[str]:
        """The port's tensors that have more error than its usual products do, and than half precision."""
        coarsest = max(HALF, self._usual_level()) if len(self.measured) > 1 else HALF
        wrong = (each.step for each in self.measured.values() if each.level(error(each)) > coarsest)
        return [self.following.matches[step].tensor for step in wrong]

    def _usual_level(self) -> int:
        """The precision of most products."""
        levels = [each.level(each.left) for each in self.measured.values() if each.part() == "products"]
        return statistics.median_high([level for level in levels if level < WRONG] or [0])

    def _likeliest_setting(self) -> Edit | None:
        """The one that brings the output nearest, as far as the budget goes. Switches are tried first."""
        if "output" not in self._tensors:
            return None
        tape, parts = self.following.tape, self.following.parts
        listed = [*edits.of_attributes(parts)]
        # A step cannot be run apart with other experts than it had, so a router's edits are tried whole too.
        if routers := [step for each in self.measured.values() for step in each.routing()]:
            listed += [
                edit for edit in edits.of(tape, 0, parts, routers) if edit.is_everywhere and edit.change.fault
            ]
        listed = [edit for edit in listed if edit.change.own is None]
        listed.sort(
            key=lambda edit: (edit.words() not in self._known, bool(re.search(r" [1-9]", edit.words())))
        )
        made = {(e.words(), e.steps[0][0]): e for each in self.measured.values() for e in each.made}.values()
        affordable = listed[: int(3 * _SECONDS / tape.seconds)]
        left = {edit: self._away(self._output([*made, edit], torch.float32)) for edit in affordable}
        best = min(left, key=left.__getitem__, default=None)
        return best if best and left[best] < 0.9 * self._away(self._output([*made], torch.float32)) else None

    def _output(self, made: list[Edit], dtype: torch.dtype) -> Tensor | None:
        progress.report()
        altered = edits.alterations([*self._settings, *made])
        return guess(self._case.build.reference.altered, self._case.input, dtype, altered)

    def _away(self, output: Tensor | None) -> float:
        """How far the port's output is from one of the reference's."""
        port = self._tensors.get("output")
        if output is None or port is None or port.numel() != output.numel():
            return math.inf
        return size((port.reshape(output.shape) - output)[self._case.real(output)].nan_to_num(1e9))

    def _follow(self) -> Following:
        """Which experts run depends on the values, so a mixture is taped again with the port's in place."""
        case, tensors = self._case, self._tensors
        pinned = edited = edits.alterations(self._settings)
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
            if makers.keys() <= pinned.makers.keys() or not any(step.name == "topk" for step in tape.steps):
                break
            pinned = dataclasses.replace(edited, makers={**edited.makers, **makers})
        return following

    def _measured(self, step: Step) -> Measured:
        progress.report()
        found = guess(Measured, step, self.following, self._margins, self._noise)
        if found is None or not guess(found.is_repeatable):
            raise Refusal(f"the reference's steps up to {stage(step.site.module)} cannot be run apart")
        return found

    def _measure(self) -> None:
        self.following, self._noise, self._room = self._follow(), PRECISIONS[-1], _SECONDS
        with torch.no_grad():
            steps = sorted(self.following.matches, key=lambda step: step.index)
            self.measured = {step: self._measured(step) for step in steps}
            # A port that rounds less than the coarsest may is excused at fewer of a router's choices.
            choosing = [step for step in steps if self.measured[step].routing()]
            levels = [each.level(each.first) for each in self.measured.values() if each.step not in choosing]
            self._noise = PRECISIONS[
                max([1, *(level for level in levels if level < WRONG)]) if levels else -1
            ]
            self.measured.update({step: self._measured(step) for step in choosing})
            self._explain_all()

    def _explain_all(self) -> None:
        for step in list(self.measured):
            if (
                self.measured[step].level(self.measured[step].first)
                and step is not self.following.tape.steps[-1]
            ):
                self._drop_if_unused(step)
        for step in list(self.measured):
            if step in self.measured and self.measured[step].level(self.measured[step].first) == WRONG:
                self._drop_if_skipped(step)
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

    def _drop_if_skipped(self, step: Step) -> None:
        """A run of wrong steps was matched amiss if the port is right from before them to after them."""

        def later(of: Step) -> list[Step]:
            return [each.step for each in self.measured.values() if of in each.pins]

        def is_wrong(of: Step) -> bool:
            return self.measured[of].level(self.measured[of].first) == WRONG

        run = list(reach([step], lambda of: list(filter(is_wrong, later(of)))))
        after = {each for of in run for each in later(of)} - set(run)
        matches = {of: self.following.matches.pop(of) for of in run}
        across = {of: self._measured(of) for of in after}
        least = min(size(self.measured[of].first) for of in run)
        if all(map(later, run)) and all(
            m.level(m.first) < HALF and size(m.first) < least / 100 for m in across.values()
        ):
            self.measured = {of: across.get(of, each) for of, each in self.measured.items() if of not in run}
        else:
            self.following.matches.update(matches)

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
        """Some edits change a step and no output, as leaving out the bias of the keys does.

        One that takes the output far from the port's has only found a tensor that was matched too late.
        """
        key = edit.words() + kind_of(edit.steps[0][0])
        if key not in self._matters:
            plain, changed = (self._output(made, torch.float64) for made in ([], [edit]))
            self._matters[key] = True
            if plain is not None and changed is not None:
                is_idle = self._case.gap(plain, changed) < 1e-9 * float(plain.nan_to_num().abs().max())
                self._matters[key] = not is_idle and self._away(changed) <= _ASTRAY * self._away(plain)
        return self._matters[key]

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
        by_tensor = {match.tensor: self.measured[step] for step, match in self.following.matches.items()}
        for setting, tensors in self._shown_by.items():
            for each in [by_tensor[name] for name in tensors if name in by_tensor] or [*by_tensor.values()][
                :1
            ]:
                each.made.append(setting)
        return [
            each.describe(self.following, self._drifts.get(self.following.matches[each.step].tensor, 0))
            for each in sorted(self.measured.values(), key=lambda each: each.step.index)
        ]


def _as_computed(step: Step) -> Step:
    return _as_computed(step.parents[0]) if step.name == MODULE and step.parents else step


def _given(value: Tensor, _: Any, result: Any, __: float) -> Any:
    return value.clone() if isinstance(result, Tensor) and value.shape == result.shape else result
