"""Holds a run of a candidate class against the reference's, step by step."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyref.against.cases.builds import Build
from pyref.against.cases.recorder import Case
from pyref.against.cases.subject import Subject
from pyref.against.edits import edits
from pyref.against.edits.edits import Edit
from pyref.against.trace.matches import Matches, Pool, is_real, sizes_of
from pyref.against.trace.parts import is_move
from pyref.against.trace.tape import Step, is_fill, reach
from pyref.against.trace.watching import MODULE, Place, Site
from pyref.base.errors import guess
from pyref.subject.masks import ADDED, ENCODINGS, Form
from pyref.subject.runnable import Runnable

# What the edits near a frontier may take, in the seconds that a tape counts.
_SECONDS, _MOST_MENDS = 1.5, 40


class Stepping:
    """One example of a case, on both sides, in float64 if they run in that."""

    def __init__(self, case: Case, made: Sequence[Edit] = ()) -> None:
        assert case.build.candidate
        self.case, self.made = case, made
        self._reference, self._candidate = case.build.reference, case.build.candidate
        case.build.load(case.input.weights)
        try:
            self._run(torch.float64)
        except (RuntimeError, TypeError, AssertionError):
            self._run(torch.float32)

    def _run(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self.theirs = self._reference.tape(self.case.input, dtype, edits.alterations(self.made), lines=True)
        self.mine = self._candidate.tape(self.case.input, dtype, lines=True)
        self.error = self._error(self.theirs.output.detach(), self.mine.output.detach())
        # Between what rounding and short constants do, and what the fault does.
        self._tolerance = min(max(self.error / 1e3, 1e-11), 5e-8) if dtype is torch.float64 else 1e-5
        # Correct code differs at padded positions.
        is_padded = self.case.input.padding is not None or self.case.input.memory_padding is not None
        self._share = 0.5 if is_padded else 1.0
        self.candidate = Matches(self.mine, self.theirs, self._tolerance, self._share)
        self.reference = Matches(self.theirs, self.mine, self._tolerance, self._share)

    def _error(self, expected: Tensor, got: Tensor) -> float:
        if expected.shape != got.shape:
            return math.inf
        gap = self.case.gap(expected, got) / float(expected.nan_to_num(0, 0, 0).abs().max() or 1)
        return gap if math.isfinite(gap) else math.inf

    def agrees(self) -> bool:
        return self.error < (2e-7 if self._dtype is torch.float64 else 2e-5)

    def is_suspect(self, edit: Edit) -> bool:
        return any(step.site in self._suspects for step, _ in edit.steps)

    @functools.cached_property
    def _suspects(self) -> set[Site]:
        """The reference's steps that the first difference may come from."""
        matches = self.reference
        near = self._near(matches)
        near += reach([p for step in near[:2] for p in step.parents], _idle_parents)
        near += reach([p for step in near[8:] if step.is_data for p in step.parents], _idle_parents)
        near += reach(
            matches.wrong[:1],
            lambda s: [p for p in s.data_parents() if is_real(p) and not matches.is_exact(p)],
        )
        paths = {step.site.module for step in matches.wrong[:8]}
        near += [step for step in self.theirs.steps if step.name == MODULE and step.site.module in paths]
        return {step.site for step in near}

    @staticmethod
    def _near(matches: Matches) -> list[Step]:
        """The first wrong steps, and the moves, tables and masks that lead to the first two."""
        first = matches.wrong[:8] or [matches.frontier()]
        return [*first, *reach([matches.culprit(), *first[:2]], lambda step: filter(_is_idle, step.parents))]

    def advance(self, onset: int) -> Edit | None:
        """The edit near the frontier that gives matches to the most steps of the candidate."""
        listed = filter(self.is_suspect, edits.of(self.theirs, onset))
        tried = [fitted for edit in sorted(listed, key=_caution) for fitted in self._guesses(edit)]
        return self._furthest(self._reference, self.made, tried, self.candidate.wrong)

    def _guesses(self, edit: Edit) -> list[Edit]:
        """A fitted number may be any that the candidate has near its frontier."""
        own, frontier = edit.change.own, self.candidate.frontier()
        if own is None:
            return [edit]
        near = [s for s in self.mine.steps if frontier.index - 12 < s.index <= frontier.index]
        near += self.candidate.constants(frontier)
        numbers = {n for s in near for n in s.call.numbers() if n > 0}
        factors = [n / own for n in numbers if (n < 1e-2, n > 99) == (own < 1e-2, own > 99) and own != 1]
        factors += [self.candidate.factor(s) for s in frontier.data_parents() if is_real(s)]
        return [edit.at(factor) for factor in dict.fromkeys(factors) if factor and abs(factor - 1) > 1e-4][:4]

    def _furthest(
        self, side: Subject, made: Sequence[Edit], tried: list[Edit], wrong: list[Step]
    ) -> Edit | None:
        computed = [sizes_of(step.values) for step in wrong if not is_move(step)]
        samples = [values[:: max(1, len(values) // 64)] for values in computed if len(values) > 3]
        best: tuple[int, Edit | None] = 0, None
        if not samples or self._dtype is not torch.float64:
            return None
        unedited = self._matched(side, made, samples)
        for edit in tried[: int(_SECONDS / self.theirs.seconds) + 8]:
            if (matched := guess(self._matched, side, [*made, edit], samples)) is None:
                continue
            # The first few must follow, or the edit has only undone something later.
            count = int((matched & ~unedited).sum()) if matched[~unedited][:4].any() else 0
            best = (count, edit) if count > best[0] else best
            if matched[-1] and count:
                break
        return best[1]

    def _matched(self, side: Subject, made: Sequence[Edit], samples: list[Any]) -> Any:
        values = side.values(self.case.input, self._dtype, edits.alterations(made))
        pool = Pool([sizes_of(values)])
        return np.array([pool.holds(v, self._tolerance * v.max()).mean() >= self._share for v in samples])

    def place(self, onset: int, is_wiring: bool) -> Place | None:
        """The candidate's line: the one at which an edit mends it, or else the culprit's."""
        culprit = self.candidate.culprit()
        near = set(self._near(self.candidate))
        listed = [e for e in edits.of(self.mine, onset) if _may_mend(e) and e.steps[0][0] in near]
        listed.sort(key=lambda e: (culprit.site.stack[:1] not in _lines(e), not e.is_everywhere))
        if mended := self._furthest(self._candidate, (), listed[:_MOST_MENDS], self.reference.wrong):
            step = mended.steps[0][0]
            line = step.site.stack[0] if mended.is_everywhere else self.candidate.place(step)
            return self._changed_line(step) or line
        place = self.candidate.caller(culprit) if is_wiring else self.candidate.place(culprit)
        return self._changed_line(culprit) or place

    def _changed_line(self, culprit: Step) -> Place | None:
        """Where the class is mostly the reference's text, its own line that ran last before the culprit."""
        theirs = {place.text() for _, place in self.theirs.lines}
        own = [(index, place) for index, place in self.mine.lines if place.text() not in theirs]
        if len({place for _, place in own}) > 0.4 * len({place for _, place in self.mine.lines}):
            return None
        running = {place[:2] for place in culprit.site.stack}
        matched = [s for s in self.mine.steps if s.is_data and s not in self.candidate.wrong]
        right = {place[:2] for s in matched for place in s.site.stack[:1]}
        near = [p for i, p in own if p[:2] in running or (0 <= culprit.index - i < 16 and p[:2] not in right)]
        return next((p for p in near if p[:2] == culprit.site.stack[0][:2]), near[-1] if near else None)


def _lines(edit: Edit) -> set[tuple[Place, ...]]:
    return {step.site.stack[:1] for step, _ in edit.steps}


def _may_mend(edit: Edit) -> bool:
    """A mask can be mended where it is used, whichever line made it wrong, so that says nothing."""
    change = edit.change
    return change.own is None and not change.is_joint and not change.is_masking and len(_lines(edit)) == 1


def _caution(edit: Edit) -> tuple[int, int, bool]:
    """The next fault hides what an edit does beyond it. Wiring is seldom wrong on two lines alike."""
    lines = len(_lines(edit)) if edit.change.is_wiring and not edit.change.is_joint else 0
    return edit.change.rank, lines, not edit.is_everywhere


def _is_idle(step: Step) -> bool:
    """Whether a step computes nothing from the data."""
    return is_move(step) or not step.is_data or not is_real(step)


def _idle_parents(step: Step) -> list[Step]:
    return step.parents if _is_idle(step) else []


def smallest(case: Case, error: Tensor | None) -> Case:
    """The case cut down to its worst example."""
    batch, _ = case.input.sizes()
    if error is None or batch == 1 or error.dim() < 2:
        return case
    by_example = error if case.build.reference.batch_first else error.transpose(0, 1)
    worst = by_example.abs().flatten(1).amax(1)
    if len(worst) != batch:
        return case
    alone = Case(case.input.example(int(worst.argmax())), case.build)
    outputs = guess(_outputs, alone)
    # A fault may need neighbours.
    return alone if outputs and alone.gap(*outputs) > 0.5 * float(worst.max()) else case


def _outputs(case: Case) -> list[Tensor]:
    """The reference's output and the class's, if they have one shape."""
    assert case.build.candidate
    case.build.load(case.input.weights)
    sides = case.build.reference, case.build.candidate
    theirs, mine = (side.run(case.input, torch.float32).detach() for side in sides)
    return [theirs, mine] if theirs.shape == mine.shape else []


def arrange(build: Build) -> None:
    """Tries the other readings of a candidate, where a fault or the flow of values leaves one open."""
    candidate, case = build.candidate, Case(build.inputs.each("arranging", 2, 9)[0], build)
    if not candidate or not (candidate.runnable or build.pairing.links):
        return
    outputs = guess(_outputs, case)
    agrees = outputs and case.gap(*outputs) < 1e-4 * float(outputs[0].abs().max())
    if agrees or (outputs and build.reference.is_checkpoint):
        return
    now = _progress(case)
    for reading in _readings_of_masks(candidate.runnable) if candidate.runnable else ():
        before, candidate.runnable = candidate.runnable, reading
        if (other := _progress(case))[0] < now[0]:
            now = other
        else:
            candidate.runnable = before
    for _ in range(6):
        for pair in _open_swaps(build, now[1]) if now[0] and now[1] else ():
            build.swap(*pair)
            if (other := _progress(case))[0] < max(now[0] - 1, 1):
                now = other
                break
            build.swap(*pair)
        else:
            return


def _progress(case: Case) -> tuple[float, Stepping | None]:
    """How many steps of the reference the candidate does not have."""
    if not (steps := guess(Stepping, case)):
        return math.inf, None
    return 0 if steps.agrees() else len(steps.reference.wrong), steps


def _readings_of_masks(found: Runnable) -> Iterator[Runnable]:
    """A fault that mixes positions also hides what a mask's values mean, and that the future is hidden."""
    for causal in (found, *([] if found.is_causal else [dataclasses.replace(found, is_causal=True)])):
        yield from [causal] if causal is not found else []
        for argument in (argument for argument in found.masks if argument.state == "faulty"):
            for encoding in ENCODINGS:
                forms = [Form(form.shape, encoding, encoding == ADDED) for form in argument.forms]
                masks = [dataclasses.replace(a, forms=forms) if a is argument else a for a in found.masks]
                yield dataclasses.replace(causal, masks=masks)


def _open_swaps(build: Build, now: Stepping) -> list[tuple[int, int]]:
    """Those that move a weight which is used at the frontier or shortly before it."""
    first = now.candidate.wrong[:2] or [now.candidate.frontier()]
    near = reach(first, lambda s: [] if s.is_weight_product() and s not in first else s.parents)
    used = {name for step in near if step.index > first[0].index - 40 for name in step.used}
    movable = {i for i, (_, mine) in enumerate(build.pairing.links) if mine.name in used}
    pairs = [pair for pair in build.pairing.swaps() if movable.intersection(pair)]
    return sorted(pairs, key=lambda pair: pair[1] - pair[0])[:24]


def precision_lost(case: Case, dtype: torch.dtype) -> tuple[Step, bool] | None:
    """The step at which a class departs from its own float64 run, and whether it overflows there."""
    assert case.build.candidate
    case.build.load(case.input.weights)
    rough, truth = (case.build.candidate.tape(case.input, precision) for precision in (dtype, torch.float64))
    others: dict[object, list[Step]] = {}
    for step in truth.steps:
        others.setdefault(step.site, []).append(step)
    errors: dict[Step, float] = {}
    jumps = []
    for step in rough.steps:
        inherited = errors[step] = max((errors[parent] for parent in step.parents), default=0.0)
        other = others[step.site].pop(0) if others.get(step.site) else None
        if not other or not step.values or not other.values or not is_real(step):
            continue
        value, exact = step.values[0], other.values[0]
        if value.shape != exact.shape or value.is_complex() or not value.numel():
            continue
        kept = ~is_fill(exact)
        if not value[kept].isfinite().all() and exact[kept].isfinite().all():
            return step, True
        errors[step] = float((value - exact)[kept].norm() / (exact[kept].norm() or 1))
        jumps.append((errors[step] / (inherited + torch.finfo(dtype).eps), step))
    return (max(jumps, key=lambda jump: jump[0])[1], False) if jumps else None
