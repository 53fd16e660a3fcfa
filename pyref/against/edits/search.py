"""Looks for the edits of a reference that give a candidate's output."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from pyref.against.cases.inputs import generator
from pyref.against.cases.recorder import Case
from pyref.against.edits import edits
from pyref.against.edits.change import NAMED, ROUNDABOUT, Change
from pyref.against.edits.edits import Edit
from pyref.against.trace.tape import Step, Tape, is_fill
from pyref.base.errors import guess

# What a search may spend, in the seconds that a tape counts. A large model still gets a few runs.
_SECONDS, _FEWEST_RUNS = 4.0, 24
_MOST_EDITS = 3
# However little gradients promise of them, this many of the best are tried, on runs of their own.
_BEST_GUESSES, _RUNS_FOR_EACH = 3, 4
# An edit that leaves more of the error than this is not built on.
_PROGRESS = 0.75
# A fitted number nearer to the reference's own than this could be rounding.
_ROUNDING = 2e-4
# Weights in half precision move an output by less than this share of it.
_SLIGHT = 0.05
# Gradients are taken along the error, and along this many other directions.
_RANDOM_DIRECTIONS = 5
# A fitted number is moved this far, to see which way the output goes.
_NUDGE = 1.25


@dataclasses.dataclass(frozen=True)
class _Winner:
    """The best edit so far that reproduces the answer."""

    edit: Edit
    error: Tensor | None
    holds: float  # the share of the other cases on which it does too
    first_misfit: float  # that of the first edit that reproduced the answer

    def rank(self) -> tuple[float, int, bool]:
        return -self.holds, *self.edit.simplicity()

    def may_yield_to(self, edit: Edit, misfit: float) -> bool:
        """Only an edit's likes are tried, for one that says more or holds on more cases."""
        says_no_more = self.holds == 1 and edit.simplicity() >= self.edit.simplicity()
        # Gradients misjudge a gross fault before a norm, so a named edit may look unlike a roundabout one.
        is_plainer = self.edit.change.rank == ROUNDABOUT and edit.change.rank <= NAMED
        return (misfit <= self.first_misfit + 0.2 or is_plainer) and not says_no_more


@dataclasses.dataclass(eq=False)
class Target:
    """A candidate's answer to a case."""

    name: str
    case: Case
    dtype: torch.dtype
    answer: Tensor
    threshold: float

    def output(self, made: Sequence[Edit], dtype: torch.dtype) -> Tensor:
        """That of the edited reference."""
        self.case.build.load(self.case.input.weights)
        return self.case.build.reference.altered(self.case.input, dtype, edits.alterations(made))

    def error(self, made: Sequence[Edit]) -> Tensor | None:
        """How far the answer is from the edited reference, or None if that does not run."""
        output = guess(self.output, made, self.dtype)
        return None if output is None else self.error_of(output)

    def error_of(self, output: Tensor) -> Tensor | None:
        if output.shape != self.answer.shape:
            return None
        error = (self.answer - output.detach()).masked_fill(~self.case.real(output), 0)
        return error if error.isfinite().all() else None

    def is_met(self, error: Tensor | None) -> bool:
        return error is not None and float(error.abs().max()) <= self.threshold

    def is_met_by(self, made: Sequence[Edit]) -> bool:
        return self.is_met(self.error(made))

    def onset(self, error: Tensor | None) -> int:
        """The first position that is wrong."""
        if error is None or error.dim() < 3:
            return 0
        batch_axis = 0 if self.case.build.reference.batch_first else 1
        return int((error.abs() > self.threshold).flatten(2).any(2).any(batch_axis).int().argmax())


def size(error: Tensor | None) -> float:
    return math.inf if error is None else float(error.norm())


@dataclasses.dataclass
class Search:
    """Looks for the edits that reproduce one target."""

    target: Target
    is_likely: Callable[[Edit], bool]  # marks the edits to try first
    holds: Callable[[Sequence[Edit]], float]  # the share of the other cases that some edits reproduce
    _runs_left: int = 0
    _first_size: float = math.inf  # of the error that the search starts from

    def run(self, made: Sequence[Edit], most: int = _MOST_EDITS) -> list[Edit] | None:
        """The edits that reproduce the target, with those that are made already, or None."""
        found, self._first_size = list(made), size(self.target.error(made))
        for _ in range(most if math.isfinite(self._first_size) else 0):
            edit, error = self._best(found)
            if edit is None:
                return None
            found.append(edit)
            if self._reproduces(error):
                return found
            # A number that was fitted beside another fault is fitted again.
            fitted = [i for i in range(len(made), len(found) - 1) if found[i].change.own is not None]
            for index in fitted * 2:
                for again in (index, len(found) - 1):
                    if found[again].change.own is not None:
                        others = found[:again] + found[again + 1 :]
                        before = self.target.error(others)
                        found[again], error = self._fitting(others).fitted(found[again], before)
                if self._reproduces(error):
                    return found
        return None

    def _reproduces(self, error: Tensor | None) -> bool:
        """To lower a faint error to just within the threshold proves nothing."""
        return self.target.is_met(error) and size(error) < self._first_size / 5

    def _best(self, made: list[Edit]) -> tuple[Edit | None, Tensor | None]:
        target, case = self.target, self.target.case
        case.build.load(case.input.weights)
        is_long = case.input.sizes()[1] > 1000  # its gradients would take too much memory
        tape = case.build.reference.tape(case.input, target.dtype, edits.alterations(made), not is_long)
        before = target.error_of(tape.output)
        if before is None:
            return None, None
        # A class's steps say where to look, so it needs few runs.
        self._runs_left = max(_FEWEST_RUNS, int(_SECONDS / tape.seconds / (3 if case.build.candidate else 1)))
        order = self._ordered(tape, before, is_long)
        del tape

        best: tuple[float, Edit | None, Tensor | None] = _PROGRESS * size(before), None, None
        winner: _Winner | None = None
        for misfit, edit, start in order:
            if self._runs_left <= 0:
                break
            if winner and not winner.may_yield_to(edit, misfit):
                continue
            edit, error = self._fitting(made).tried(edit, start, before)
            if self._reproduces(error):
                first_misfit = winner.first_misfit if winner else max(misfit, 0.0)
                found = _Winner(edit, error, self.holds([*made, edit]), first_misfit)
                if not winner:
                    self._runs_left = min(self._runs_left, max(_FEWEST_RUNS // 3, self._runs_left // 3))
                winner = min(winner or found, found, key=_Winner.rank)
            elif size(error) < best[0]:
                best = size(error), edit, error
        return (winner.edit, winner.error) if winner else best[1:]

    def _ordered(self, tape: Tape, error: Tensor, is_long: bool) -> list[tuple[float, Edit, float]]:
        listed = edits.of(tape, self.target.onset(error))
        if size(error) < _SLIGHT * size(self.target.answer.nan_to_num()):
            listed += edits.of_rounding(tape)
        misfits = {} if is_long else _misfits(tape, listed, error, self.target.case.real(error))
        guesses = []
        for edit in listed:
            change = edit.change
            # One that gradients cannot tell goes after the promising, and before the rest.
            untold = 0.42 + 0.1 * (not edit.is_everywhere) + 0.3 * is_long * change.is_smooth
            misfit, start = misfits.get(edit, (untold, 0.5))
            penalty = 0.03 * change.rank + 0.12 * (change.own is not None) + 0.5 * (not self.is_likely(edit))
            if math.isfinite(misfit):
                guesses.append((min(misfit, 1.2) + penalty, edit, start))
        order = sorted(guesses, key=lambda guess: guess[0])
        # A gross fault is far from linear and looks poor. A large model's runs would end before its turn.
        best = [place for place, guess in enumerate(order) if guess[1] in misfits][:_BEST_GUESSES]
        late = [order[place] for place in best if place >= self._runs_left // 2]
        self._runs_left += _RUNS_FOR_EACH * len(late)
        return [*late, *(guess for guess in order if guess not in late)]

    def _fitting(self, made: list[Edit]) -> Fitting:
        def error(edit: Edit) -> Tensor | None:
            self._runs_left -= 1
            return self.target.error([*made, edit])

        return Fitting(error, self._reproduces, self.target.is_met)


@dataclasses.dataclass
class Fitting:
    """Tries one edit at a time, and fits its number if it has one."""

    error: Callable[[Edit], Tensor | None]
    reproduces: Callable[[Tensor | None], bool]
    is_met: Callable[[Tensor | None], bool]  # by an error that is only rounding

    def tried(self, edit: Edit, start: float, before: Tensor) -> tuple[Edit, Tensor | None]:
        if edit.change.own is None:
            return edit, self.error(edit)
        if not edit.change.is_smooth:  # angles wrap around, so a fit needs a start that is near
            starts = (0.01, 0.1, 0.5, 10, 100) if edit.change.own > 99 else (0.125, 0.25, 0.5, 2, 4, 8)
            start = min(starts, key=lambda factor: size(self.error(edit.at(factor))))
            if start > 4 or start < 0.2:  # the slope from so far off says nothing
                return self.fitted(edit.at(start), self.error(edit.at(1.2 * start)), math.log(1.2 * start))
        return self.fitted(edit.at(start), before)

    def fitted(self, edit: Edit, before: Tensor | None, at: float = 0.0) -> tuple[Edit, Tensor | None]:
        """Follows the secant through the two best logarithms of the factor. `at` is that of `before`."""
        points: list[tuple[float, Tensor]] = [] if before is None else [(at, before)]
        guess = math.log(edit.factor) if abs(edit.factor - 1) > 1e-9 else 0.2
        for turn in range(14):
            error = self.error(edit.at(math.exp(guess)))
            if error is None or not points:
                break
            least = size(points[0][1])
            points = sorted([*points, (guess, error)], key=lambda point: size(point[1]))[:2]
            (a, at_a), (b, at_b) = points
            slope = (at_b - at_a).double() / (b - a or 1)
            step = -float((slope * at_a).sum() / (slope.square().sum() or 1))
            foreseen = size(at_a + step * slope)
            is_stuck = turn > 0 and size(at_a) > 0.98 * least and (turn > 3 or self.is_met(at_a))
            if abs(step) < 1e-9 or foreseen > 0.98 * size(at_a) or is_stuck:
                break
            guess = a + max(-3.0, min(3.0, step))
        if not points or abs(points[0][0]) < _ROUNDING:
            return edit, None
        fitted, error = edit.at(math.exp(points[0][0])), points[0][1]
        return self._rounded(fitted, error) if self.reproduces(error) else (fitted, error)

    def _rounded(self, edit: Edit, error: Tensor) -> tuple[Edit, Tensor | None]:
        """The number with the fewest digits that does as well."""
        for value in dict.fromkeys(float(f"{edit.value():.{digits}g}") for digits in (1, 2, 4)):
            rounded = edit.at(value / (edit.change.own or 1))
            if abs(math.log(rounded.factor / edit.factor)) < 0.05 * abs(math.log(edit.factor)):
                again = self.error(rounded)
                if size(again) <= 1.3 * size(error) or (self.is_met(again) and size(again) < 1e-9):
                    return rounded, again
        return edit, error


def _misfits(tape: Tape, listed: list[Edit], error: Tensor, real: Tensor) -> dict[Edit, tuple[float, float]]:
    """For each edit that can be told: the share of the error that it would leave, and a first factor.

    The output's change along a direction is, to first order, the gradient at a step times the change there.
    So a few backward passes stand in for a run of each edit. The directions are the candidate's error and
    some random ones.
    """
    changes: dict[Step, dict[int, Change]] = collections.defaultdict(dict)
    for edit in listed:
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
    for edit in listed:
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
