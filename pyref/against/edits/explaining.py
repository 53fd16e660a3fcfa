"""Says where a candidate's answers depart from the reference, and which edits of the reference give them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from pyref.against.cases.recorder import source, stage
from pyref.against.edits import edits, stepping
from pyref.against.edits.edits import Edit
from pyref.against.edits.search import Search, Target, size
from pyref.against.edits.stepping import Stepping
from pyref.against.trace.parts import is_move, layer_of, layers_of
from pyref.against.trace.tape import Step, reach
from pyref.against.trace.watching import CONSTRUCTOR, Alterations, Call, Make, Place, Site, Watcher, generic
from pyref.base.errors import guess

_MOST_FAULTS = 5
# The multiplications that may be spent on the other cases, for each edit that looks right and for the proof.
_CHECKING, _PROVING = 3e9, 3e11
# Two votes tie within this share of a token's largest, which is a few dozen roundings in float32.
_TIE = 4e-6
_MOST_TIES = 8


class Explanation:
    """`wrong` has the clearest first. `suspects` are the modules that a program's tensors leave in doubt."""

    def __init__(self, wrong: list[Target], right: list[Target], suspects: Sequence[str]) -> None:
        self._wrong, self._suspects = wrong, suspects
        # A fault that only another build has is an edit of that build alone.
        self._right = [target for target in right if target.case.build is wrong[0].case.build]
        self._is_class = wrong[0].case.build.candidate is not None
        self.made: list[Edit] = []
        self.findings: list[dict[str, Any]] = []
        self.tensors: dict[str, Tensor] = {}
        self._found_on: dict[Edit, Target] = {}

    def find(self) -> None:
        left: Target | None = self._wrong[0]
        for _ in range(_MOST_FAULTS):
            found = left and self._explain(left)
            if not left or not found or found == self.made or not self._spares_the_right(found):
                break
            self._found_on.update({edit: left for edit in found if edit not in self.made})
            self.made = found
            left = next((t for t in _affordable(self._wrong, _PROVING) if not t.is_met_by(found)), None)
        self._drop_needless()
        self.findings = [self._finding(edit) for edit in sorted(self.made, key=Edit.start)]
        if left:
            self.findings.append(self._unexplained(left))
        for target in _affordable(self._wrong, _PROVING) if self.made else ():
            guess(self._prove, target)  # a case with no proof stays unexplained

    def is_as_recorded(self, answers: Mapping[str, Tensor]) -> bool:
        """Whether this process's reference gives what was recorded, on every case that a proof could use."""
        targets = _affordable(self._wrong, _PROVING)
        recorded = (dataclasses.replace(t, answer=answers[f"{t.name}.recorded"]) for t in targets)
        return all(target.is_met_by([]) for target in recorded)

    def _explain(self, target: Target) -> list[Edit] | None:
        """The edits so far and those that the target needs. A class's steps lead from fault to fault."""
        if self._is_class:
            return guess(self._follow, target, self.made)
        search = Search(target, self._is_suspect, self._holds)
        if (found := search.run(self.made)) or not self.made:
            return found
        # The edits so far may only have resembled the fault, on the cases that they were found on.
        found = search.run([])
        return found if found and all(t.is_met_by(found) for t in self._found_on.values()) else None

    def _follow(self, target: Target, made: list[Edit]) -> list[Edit] | None:
        for _ in range(_MOST_FAULTS):
            error = target.error(made)
            if made != self.made and target.is_met(error):
                return made
            steps = Stepping(stepping.smallest(target.case, error), made)
            if steps.agrees() and not target.is_met(error) and target.dtype is not torch.float64:
                return None  # only its rounding is wrong
            if found := Search(target, steps.is_suspect, self._holds).run(made, most=1):
                return found
            if not (edit := steps.advance(target.onset(error))):
                return None
            made = [*made, edit]
        return None

    def _spares_the_right(self, made: Sequence[Edit]) -> bool:
        """Edits that spoil a case which passes only resemble the fault."""
        return all(target.is_met_by(made) for target in _affordable(self._right, _CHECKING))

    def _is_suspect(self, edit: Edit) -> bool:
        paths = [f"{stage(path)}." for path in edit.modules()]
        return not self._suspects or any(path.startswith(f"{s}.") for path in paths for s in self._suspects)

    def _holds(self, made: Sequence[Edit]) -> float:
        by_input = {target.case.input.name: target for target in (*reversed(self._wrong), *self._right[:3])}
        targets = _affordable(list(reversed(by_input.values())), _CHECKING)
        return sum(target.is_met_by(made) for target in targets) / len(targets) if targets else 1.0

    def _drop_needless(self) -> None:
        for edit in list(self.made) if len(self.made) > 1 else ():
            target, rest = self._found_on[edit], [other for other in self.made if other is not edit]
            without = target.error(rest)
            if target.is_met(without) and size(without) < 2 * size(target.error(self.made)):
                self.made = rest

    def _prove(self, target: Target) -> None:
        rough = torch.float32 if target.dtype is torch.float64 else target.dtype
        case = dataclasses.replace(target.case, input=dataclasses.replace(target.case.input, after=()))
        case.build.load(case.input.weights)
        results = {
            f"{target.name}.{key}.{name}": value.masked_fill(~case.real(value) & ~value.isfinite(), 0)
            for key, dtype in (("rough", rough), ("truth", torch.float64))
            for name, value in case.results(dtype, edits.alterations(self.made)).items()
        }
        self.tensors.update(results)

    def _finding(self, edit: Edit) -> dict[str, Any]:
        target = self._found_on[edit]
        rest = [other for other in self.made if other is not edit]
        every_layer = layers_of(target.case.build.reference.module)
        steps = [step for step, _ in edit.steps]
        modules = [stage(path) for path in edit.modules()]
        layers = {layer_of(path, every_layer) for path in modules}
        finding: dict[str, Any] = {
            "id": edit.change.fault,
            "what": edit.words(),
            "stage": modules[0],
            "sites": list(dict.fromkeys(modules if len(layers) == 1 else map(generic, modules))),
            "layer": layers.pop() if len(layers) == 1 and len(every_layer) > 1 else "",
            "value": edit.value(),
            "case": target.name,
            "reference_source": source(_line(steps[0]) if steps else None),
        }
        with_it, without = target.error(self.made), target.error(rest)
        if with_it is not None and without is not None:
            finding["size"] = float((with_it - without).abs().max())
        if self._is_class:
            if traced := guess(_lines, target, rest, edit.change.is_wiring):
                finding["source"] = traced[0]["source"]
                finding["reference_source"] = finding["reference_source"] or traced[0]["reference_source"]
        elif not finding["reference_source"]:
            finding["reference_source"] = source(_first_moved(target, edit, rest))
        return finding

    def _unexplained(self, target: Target) -> dict[str, Any]:
        finding: dict[str, Any] = {"id": "unexplained", "case": target.name}
        if not self._is_class or not (traced := guess(_lines, target, self.made)):
            return finding
        lines, steps = traced
        is_rounding = steps.agrees() and target.dtype is not torch.float64
        if is_rounding and (lost := guess(stepping.precision_lost, target.case, target.dtype)):
            step, overflows = lost
            finding.update(id="reduced-precision", what="overflows" if overflows else "loses precision")
            return {**finding, "stage": stage(step.site.module), "source": source(_line(step))}
        self.tensors.update(zip(("got", "want"), guess(steps.candidate.counterparts, steps.reference) or ()))
        return {**finding, **lines}


def _first_moved(target: Target, edit: Edit, rest: list[Edit]) -> Place | None:
    """The first line of the reference that an edit changes, for one that is made outside its code."""
    reference, input = target.case.build.reference, target.case.input
    if reference.is_checkpoint:
        return None
    tapes = [reference.tape(input, torch.float32, edits.alterations(made)) for made in (rest, [*rest, edit])]
    pairs = zip(*(tape.steps for tape in tapes))
    return next((a.site.stack[0] for a, b in pairs if a.site.stack and not _same(a, b)), None)


def _lines(target: Target, made: Sequence[Edit], is_wiring: bool = False) -> tuple[dict[str, Any], Stepping]:
    """Where the two sides part, and the steps that show it."""
    error = target.error(made)
    steps = Stepping(stepping.smallest(target.case, error), made)
    culprit, frontier = steps.reference.culprit(), steps.reference.frontier()
    return {
        "source": source(steps.place(target.onset(error), is_wiring)),
        "reference_source": source(steps.reference.place(culprit) or _line(frontier)),
        "stage": stage((frontier if culprit.site.module == CONSTRUCTOR else culprit).site.module),
    }, steps


def _line(step: Step) -> Place | None:
    """A step's line or, for a step on the inputs, the first line that uses it."""
    uses = (s for s in reach([step], lambda s: s.children) if s is step or not is_move(s))
    return next((s.site.stack[0] for s in uses if s.site.stack), None)


def _same(a: Step, b: Step) -> bool:
    return a.site == b.site and all(map(torch.equal, a.values, b.values))


def _affordable(targets: list[Target], budget: float) -> list[Target]:
    """The first of the targets, as far as the multiplications allow."""
    chosen: list[Target] = []
    for target in targets:
        input, module = target.case.input, target.case.build.reference.module
        batch, length = input.sizes()
        tokens = max(batch * length, math.prod(target.answer.shape[:-1]), 200 * batch * (input.x is None))
        cost = tokens * (sum(p.numel() for p in module.parameters()) + 1000 * length)
        if cost <= budget or (budget == _PROVING and not chosen):
            chosen.append(target)
            budget -= cost * (cost <= budget)
    return chosen


class _Ties(Watcher):
    def __init__(self, target: Target) -> None:
        super().__init__(target.case.build.reference.instance(target.dtype).module, Alterations())
        self.found: list[tuple[Site, Make]] = []

    def wants(self, name: str) -> bool:
        return name == "topk"

    def see(self, call: Call) -> Any:
        result = super().see(call)
        if call.site.name != "topk":
            return result
        with self.paused():
            votes, count = call.args[0].detach(), result[1].shape[-1]
            if votes.is_floating_point() and count < votes.shape[-1]:
                self.found += [(call.site, make) for make in _flips(votes, count)]
        return result


def _flips(votes: Tensor, count: int) -> Iterator[Make]:
    """For each tie, the change that lets its loser win."""
    best, which = votes.topk(count + 1)
    width = _TIE * best.abs().amax(-1)
    gap = best[..., -2] - best[..., -1]
    for row in ((gap < width) & (best[..., -1] != 0)).nonzero().tolist():  # a 0 stands for no vote
        nudge = torch.zeros_like(votes)
        nudge[(*row, int(which[(*row, -1)]))] = 2 * gap[tuple(row)] + width[tuple(row)] / 8
        yield lambda call, *_, nudge=nudge: call.again({0: call.args[0] + nudge})


def is_tie(target: Target) -> bool:
    """Whether an answer differs only because a router's tie fell the other way, as rounding lets it."""
    if target.dtype is not torch.float32 or target.case.input.has_gradients:
        return False
    case, ties = target.case, _Ties(target)
    case.build.load(case.input.weights)
    error = target.error_of(case.build.reference.run(case.input, target.dtype, ties))
    kept: dict[Site, list[tuple[Make, float]]] = {}
    for site, make in ties.found[:_MOST_TIES]:
        tried = {**kept, site: [*kept.get(site, []), (make, 1.0)]}
        left = target.error_of(case.build.reference.altered(case.input, target.dtype, Alterations(tried)))
        kept, error = (tried, left) if size(left) < 0.9 * size(error) else (kept, error)
    return bool(kept) and target.is_met(error)
