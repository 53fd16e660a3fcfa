"""Measures each step that a port shows, and finds the edits that explain its error."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import math
import re
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from pyref.against.cases.recorder import Case, stage
from pyref.against.edits import edits
from pyref.against.edits.change import ROUNDABOUT
from pyref.against.edits.edits import Edit
from pyref.against.edits.search import Fitting, size
from pyref.against.steps import replay
from pyref.against.steps.following import Following, kind_of
from pyref.against.steps.measured import HALF, WRONG, Measured
from pyref.against.steps.replay import PRECISIONS, Values
from pyref.against.trace.tape import Step, reach, seconds_of
from pyref.against.trace.watching import MODULE
from pyref.base import progress
from pyref.base.errors import Refusal, guess

# What the search for edits may spend on one case, in the seconds that a tape counts.
_SECONDS = 6.0
# Of the steps of one kind that could be only rounded, this many are searched.
_WORST_FEW = 2
# An edit is not the port's if it takes the output this many times as far from that one's.
_ASTRAY = 30
_MOST_EDITS = 3
# What the search for each edit of the whole reference may spend, in the seconds that a tape counts.
_SECONDS_TO_MEND = 18.0
# Such an edit must leave less than this share of the output's error.
_MENDED = 0.9


@dataclasses.dataclass(eq=False)
class Measuring:
    """The steps of one case."""

    case: Case
    tensors: Mapping[str, Tensor]
    margins: Mapping[str, float]
    known: dict[str, float]  # the words and the factors of the edits that other cases needed
    settings: tuple[Edit, ...] = ()  # the edits that are made in the whole reference
    drifts: dict[str, float] = dataclasses.field(default_factory=dict)  # from the reference with no edits

    def __post_init__(self) -> None:
        self._room, self._noise = _SECONDS, PRECISIONS[-1]
        self._matters: dict[str, bool] = {}
        self.window = 0  # one that a step showed, since another's first wrong position may be faint
        self.following = self._follow()
        with torch.no_grad():
            self._measure()
            self._drop_mismatches()
            self._explain_all()

    def usual_level(self) -> int:
        """The precision of most products."""
        levels = [each.level(each.left) for each in self.measured.values() if each.part() == "products"]
        return statistics.median_high([level for level in levels if level < WRONG] or [0])

    def output(self, made: Sequence[Edit], dtype: torch.dtype = torch.float32) -> Tensor | None:
        progress.report()
        altered = edits.alterations([*self.settings, *made])
        return guess(self.case.build.reference.altered, self.case.input, dtype, altered)

    def away(self, output: Tensor | None) -> float:
        """How far the port's output is from one of the reference's."""
        port = self.tensors.get("output")
        if output is None or port is None or port.numel() != output.numel():
            return math.inf
        return size((port.reshape(output.shape) - output)[self.case.real(output)].nan_to_num(1e9))

    def _follow(self) -> Following:
        """Which experts run depends on the values, so a mixture is taped again with the port's in place.

        So is a reference whose edits take a value from further back.
        """
        case, tensors = self.case, self.tensors
        pinned = edited = edits.alterations(self.settings)
        case.build.load(case.input.weights)
        for _ in range(3):
            tape = case.build.reference.tape(case.input, torch.float32, pinned, is_whole=True)
            for step in tape.steps:
                step.edits = edited.makers.get(step.site, ())
            following = Following(tape, case.input, tensors)
            self.drifts = {**following.drifts(), **self.drifts}
            sites = collections.Counter(step.site for step in tape.steps)
            # To replace what a submodule returns would cut all its steps off the tape.
            given = {_as_computed(step).site: match.value for step, match in following.matches.items()}
            once = {site: value for site, value in given.items() if sites[site] == 1}
            makers = {site: [(functools.partial(_given, value), 1.0)] for site, value in once.items()}
            is_again = any(e.change.is_wiring for e in self.settings) or any(
                s.name == "topk" for s in tape.steps
            )
            if makers.keys() <= pinned.makers.keys() or not is_again:
                break
            pinned = dataclasses.replace(edited, makers={**edited.makers, **makers})
        return following

    def _measured(self, step: Step) -> Measured:
        progress.report()
        found = guess(Measured, step, self.following, self.margins, self._noise)
        if found is None or not guess(found.is_repeatable):
            raise Refusal(f"the reference's steps up to {stage(step.site.module)} cannot be run apart")
        return found

    def _measure(self) -> None:
        steps = sorted(self.following.matches, key=lambda step: step.index)
        self.measured: dict[Step, Measured] = {step: self._measured(step) for step in steps}
        # A port that rounds less than the coarsest may is excused at fewer of a router's choices.
        choosing = [step for step in steps if self.measured[step].routing()]
        if levels := [each.first_level for each in self.measured.values() if each.step not in choosing]:
            self._noise = PRECISIONS[max([1, *(level for level in levels if level < WRONG)])]
            self.measured.update({step: self._measured(step) for step in choosing})

    def _drop_mismatches(self) -> None:
        # Where the products round, every step has some of the error of the one before.
        suspect = WRONG if self.usual_level() else 1
        for step in list(self.measured):
            if self.measured[step].first_level and step is not self.following.tape.steps[-1]:
                self._drop_if_unused(self.measured[step], suspect)
        for step in list(self.measured):
            if step in self.measured and self.measured[step].first_level == WRONG:
                self._drop_if_skipped(self.measured[step])

    def _later(self, of: Measured) -> list[Measured]:
        return [each for each in self.measured.values() if of.step in each.pins]

    def _drop_if_unused(self, one: Measured, suspect: int) -> None:
        """A tensor that only resembles a step is one that the port's later steps did not come from."""
        later = self._later(one)
        is_passed_on = any(size(each.first) > 0.3 * size(one.first) and each.first_level for each in later)
        if is_passed_on and max(each.first_level for each in (one, *later)) >= suspect:
            limit = 0.7 * sum(size(each.first) for each in later)
            self._drop([one], lambda across: sum(size(each.first) for each in across) < limit)

    def _drop_if_skipped(self, first: Measured) -> None:
        """A run of wrong steps was matched amiss if the port is right from before them to after them."""
        run = [first]
        for of in run:
            run += [each for each in self._later(of) if each.first_level == WRONG and each not in run]
        limit = min(size(each.first) for each in run) / 100
        if all(map(self._later, run)):
            self._drop(
                run, lambda across: all(m.first_level < HALF and size(m.first) < limit for m in across)
            )

    def _drop(self, some: list[Measured], is_better: Callable[[list[Measured]], bool]) -> None:
        """Forgets some matches, if the next steps are better when they are measured across them."""
        after = {each.step for of in some for each in self._later(of) if each not in some}
        matches = {each.step: self.following.matches.pop(each.step) for each in some}
        across = {step: self._measured(step) for step in after}
        if is_better(list(across.values())):
            self.measured = {s: across.get(s, each) for s, each in self.measured.items() if s not in matches}
        else:
            self.following.matches.update(matches)

    def _explain_all(self) -> None:
        # The worst of each kind comes first, so that a budget reaches them all.
        kinds: dict[str, list[Measured]] = collections.defaultdict(list)
        for each in sorted(self.measured.values(), key=lambda each: -size(each.first)):
            kinds[kind_of(each.step)] += [each] if each.first_level else []
        ranked = [(m.first_level < WRONG, rank, m) for kind in kinds.values() for rank, m in enumerate(kind)]
        for is_rounding, rank, each in sorted(ranked, key=lambda r: (r[1] > 0, r[0], r[1])):
            self._explain(each, is_new=not is_rounding or rank < _WORST_FEW)
        for _, _, each in ranked:  # a later step may have shown what an earlier one has
            self._explain(each, is_new=False)

    def _explain(self, each: Measured, is_new: bool = True) -> None:
        if each.made or not (is_new or self.known):
            return
        made: list[Edit] = []
        base, error = replay.rounded(each.steps, each.pins, "float32"), each.first
        onset = self._onset(each) if is_new or not self.window else self.window
        listed = edits.of(self.following.tape, onset, self.following.parts, each.steps)
        for _ in range(2):
            fitted = self._tried(each, base, made, listed, error, is_new)
            tried = [found for found in fitted if size(found[1]) < 0.87 * size(error)]
            least = min((size(left) for _, left in tried), default=0)
            near = [found for found in tried if size(found[1]) <= 1.1 * least or not each.level(found[1])]
            if not near:
                return
            edit, error = min(near, key=lambda found: found[0].simplicity())
            made.append(edit)
            if self._is_enough(each, error):
                each.made, each.left = [edit for edit in made if self._moves_output(edit)], error
                self.known.update({edit.change.what: edit.factor for edit in made})
                self.window = onset if edit.change.fault == "sliding-window" else self.window
                return

    def _tried(
        self, each: Measured, base: Values, made: list[Edit], listed: list[Edit], before: Tensor, is_new: bool
    ) -> Iterator[tuple[Edit, Tensor]]:
        """The edits that other steps needed and, unless one does, as many others as are affordable."""

        def error(edit: Edit) -> Tensor | None:
            edited = [step for step, _ in edit.steps]
            changed = reach(edited, lambda s: [c for c in s.children if c in inside])
            self._room -= seconds_of(list(changed))
            value = guess(lambda: replay.edited(each.steps, base, [*made, edit])[each.step][0])
            return each.error_of(value) if value is not None and value.shape == each.port.shape else None

        inside = set(each.steps)
        known = (edit.at(self.known[edit.change.what]) for edit in listed if edit.change.what in self.known)
        for edit in known:
            if (left := error(edit)) is not None and self._is_enough(each, left):
                yield edit, left
                return
        enough = 0.87 * size(before)
        fitting = Fitting(error, lambda left: size(left) < enough, lambda left: not each.level(left))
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
        alike = [o for o in self.measured.values() if o is not each and o.part() == each.part()]
        others = [other.level(other.left) for other in alike]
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
            plain, changed = (self.output(made, torch.float64) for made in ([], [edit]))
            self._matters[key] = True
            if plain is not None and changed is not None:
                is_idle = self.case.gap(plain, changed) < 1e-9 * float(plain.nan_to_num().abs().max())
                self._matters[key] = not is_idle and self.away(changed) <= _ASTRAY * self.away(plain)
        return self._matters[key]

    def _onset(self, each: Measured) -> int:
        """The first position that is wrong."""
        error, length = each.first, self.case.input.sizes()[1]
        if length not in error.shape:
            return 0
        axis = error.shape.index(length)
        by_position = error.movedim(axis, 0).flatten(1).norm(dim=1) if error.dim() > 1 else error
        so_far = by_position.abs().cummax(0).values.clamp(min=1e-6 * float(by_position.abs().max()))
        return 0 if so_far[0] > 0.1 * so_far[-1] else int((so_far[1:] / so_far[:-1]).argmax()) + 1

    def describe(self) -> list[dict[str, Any]]:
        return [
            each.describe(self.following, self.drifts.get(self.following.matches[each.step].tensor, 0))
            for each in sorted(self.measured.values(), key=lambda each: each.step.index)
        ]


def _as_computed(step: Step) -> Step:
    return _as_computed(step.parents[0]) if step.name == MODULE and step.parents else step


def _given(value: Tensor, _: Any, result: Any, __: float) -> Any:
    return value.clone() if isinstance(result, Tensor) and value.shape == result.shape else result


def mended(now: Measuring, earlier: Sequence[Edit]) -> Measuring:
    """Edits the whole reference where no edit of one step explains a port, and follows the port again.

    Such an edit may change which steps there are, which experts run, and which tensors the steps match.
    Those that `earlier` cases needed come first, since in a short case an edit of a step may resemble one.
    """
    put_right: dict[Edit, set[str]] = {}
    errors = {name: each.error for name, each in _by_tensor(now).items()}
    while len(now.settings) < _MOST_EDITS and _wrong(now):
        new = _likely(now) if _wrong(now, is_explained=True) else ()
        for edit in itertools.chain((edit for edit in earlier if edit not in now.settings), new):
            after = guess(lambda: dataclasses.replace(now, settings=(*now.settings, edit)))  # noqa: B023 (it is called at once)
            if after and len(_wrong(after)) < len(_wrong(now)):
                put_right[edit], now = _wrong(now) - _wrong(after), after
                break
        else:
            break
    for edit, tensors in put_right.items():
        shown = {name: each for name, each in _by_tensor(now).items() if name in tensors}
        for name, each in shown.items() or list(_by_tensor(now).items())[:1]:
            each.settings, each.error = [*each.settings, edit], errors.get(name, each.error)
    return now


def _by_tensor(now: Measuring) -> dict[str, Measured]:
    return {now.following.matches[step].tensor: each for step, each in now.measured.items()}


def _wrong(now: Measuring, is_explained: bool = False) -> set[str]:
    """The port's tensors that have more error than half precision has, and than its usual products."""
    coarsest = max(HALF, now.usual_level()) if len(now.measured) > 1 else HALF
    errors = {name: each.left if is_explained else each.first for name, each in _by_tensor(now).items()}
    return {name for name, each in _by_tensor(now).items() if each.level(errors[name]) > coarsest}


def _likely(now: Measuring) -> Iterator[Edit]:
    """The first edit that a step showed, made everywhere. Then the switch that best mends the output."""
    tape, parts = now.following.tape, now.following.parts
    made = list({(e.words(), e.steps[0][0]): e for each in now.measured.values() for e in each.made}.values())

    def left(some: list[Edit]) -> float:
        return now.away(now.output(some))

    for first in made[:1]:
        lines = {step.site.stack[:1] for step, _ in first.steps}
        listed = edits.of(tape, now.window, parts, [s for s in tape.steps if s.site.stack[:1] in lines])
        whole = next((e.at(first.factor) for e in listed if e.change.what == first.change.what), None)
        if whole and left([whole]) < _MENDED * left([]):
            yield whole
    routers = [step for each in now.measured.values() for step in each.routing()]
    of_routers = edits.of(tape, 0, parts, routers) if routers else []
    listed = [edit for edit in of_routers if edit.is_everywhere and edit.change.rank < ROUNDABOUT]
    listed = [edit for edit in (*listed, *edits.of_attributes(parts)) if edit.change.own is None]
    listed.sort(key=lambda edit: bool(re.search(" [1-9]", edit.words())))
    tried = {edit: left([*made, edit]) for edit in listed[: int(_SECONDS_TO_MEND / tape.seconds)]}
    best = min(tried, key=tried.__getitem__, default=None)
    if best and tried[best] < _MENDED * left(made):
        yield best
