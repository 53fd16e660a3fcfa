"""Goes through a reference's steps, and after each that a port shows goes on from the port's tensor."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import math
import re
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from pyref.against.cases.inputs import Input
from pyref.against.steps import layouts, replay
from pyref.against.steps.layouts import Nearness, Shown
from pyref.against.steps.replay import Values
from pyref.against.trace.parts import Parts, back_to_products, is_move
from pyref.against.trace.tape import Step, Tape, is_fill, reach
from pyref.against.trace.watching import MODULE, generic
from pyref.base.errors import guess
from pyref.subject.instance import PRODUCTS

# A tensor this near to a step is that step. One that is further from a step that ports seldom show is not.
_EXACT, _NEAR = 1e-4, 1e-2
# A step this near to a tensor has only float32's rounding, which no other match can better.
_SETTLED = 1e-5
# No rounding takes a step this far.
_FAR = 0.2
# How many later steps that resemble one are computed, to see if a tensor is nearer to them.
_LOOK_AHEAD = 3
# A kind of step that the port has not shown before counts as this much further.
_UNFAMILIAR = 1.5
_MOST_RECOVERIES = 1500


@dataclasses.dataclass
class Match:
    tensor: str
    value: Tensor  # the port's, in the step's layout


def kind_of(step: Step) -> str:
    """What a step has in common with its like in every other layer."""
    return f"{generic(step.site.module)} {step.name} {step.site.stack[:2]} {step.site.inner}"


class Following:
    def __init__(self, tape: Tape, input: Input, tensors: Mapping[str, Tensor]) -> None:
        self.tape, self.parts, self._input = tape, Parts(tape), input
        self.matches: dict[Step, Match] = {}
        batch, length = input.sizes()
        self._shown = Shown({k: t for k, t in tensors.items() if k != "output"}, batch * max(length, 1))
        self._steps = [step for step in tape.steps if self._may_be_shown(step)]
        self._values: Values = {}
        # Each tensor's distances from the steps of the plain run, and from the nearest that is pinned so far.
        self._plain: dict[str, list[tuple[int, float]]] = collections.defaultdict(list)
        self._least: dict[str, float] = collections.defaultdict(lambda: math.inf)
        self._names: dict[str, str] = {}  # the port's, by the kind of step
        self._given_up: set[str] = set()
        self._recoveries = _MOST_RECOVERIES
        # The queries and keys, for which only the product counts.
        self._scored = {s for scores in self.parts.scores for s in back_to_products(scores.data_parents())}
        with torch.no_grad():
            self._follow()
        # For each tensor that matched nothing, the index of the step that it most resembles.
        left = (name for name, alike in self._plain.items() if alike and self._least[name] > _NEAR)
        self._unmatched = {name: min(self._plain[name], key=lambda at: at[1])[0] for name in left}
        self.matches = {_as_returned(step): match for step, match in self.matches.items()}
        if "output" in tensors:
            last = tape.steps[-1]
            self.matches[last] = Match("output", tensors["output"].float().reshape(last.values[0].shape))

    def pins(self) -> Values:
        return {step: [match.value] for step, match in self.matches.items()}

    def drifts(self) -> dict[str, float]:
        """How far each of the port's tensors is from the tape's, as a share of that one's length."""
        found = {}
        for step, match in self.matches.items():
            real, own = self.real(step, step.values[0]), step.values[0]
            found[match.tensor] = float((match.value - own)[real].norm() / own[real].norm())
        return found

    def tensor_with(self, step: Step, value: Tensor) -> str:
        """The port's tensor that has these values, if it shows one."""
        found = self._near(step, value).values() if self._may_be_shown(step) else ()
        return next((near.name for near in found if near.distance < _NEAR), "")

    def strays(self, steps: list[Step]) -> list[str]:
        """The port's tensors that match no step, and most resemble one of these."""
        inside = {step.index for step in steps}
        return [name for name, index in self._unmatched.items() if index in inside]

    def real(self, step: Step, value: Tensor) -> Tensor:
        """Which elements are neither at padded tokens nor stand for a hidden key."""
        real = ~is_fill(value) if step in self.parts.on_scores else torch.tensor(True).expand(value.shape)
        hidden = self._input.padding
        if hidden is None:
            return real
        if value.dim() == 2 and len(value) == hidden.numel():
            return real & ~hidden.reshape(-1, 1)
        axes = [value.shape.index(size) if size in value.shape else None for size in hidden.shape]
        batch_axis, axis = axes
        if batch_axis is None or axis is None or axis == batch_axis:
            return real
        shape = [n if i in (axis, batch_axis) else 1 for i, n in enumerate(value.shape)]
        if (step in self.parts.scores or step in self.parts.on_scores) and value.shape[-1] == hidden.shape[1]:
            real = real & ~hidden.view(len(hidden), *[1] * (value.dim() - 2), -1)  # the keys
        return real & ~(hidden if batch_axis < axis else hidden.T).reshape(shape)

    def _may_be_shown(self, step: Step) -> bool:
        if not step.is_data or len(step.values) != 1 or not step.values[0].is_floating_point():
            return False
        if any(c.name == "copy" and c.maker(c.call.args[0]) is step for c in step.children):
            return False  # it is only a place to write to
        is_part = any(parent.size > step.size for parent in step.data_parents())
        return self._shown.has_size(step.size) and (not is_move(step) or (is_part and step.name != MODULE))

    def _near(self, step: Step, value: Tensor) -> dict[str, Nearness]:
        if value.numel() != step.size:  # an expert has other tokens than it had on the tape
            return {}
        return self._shown.near(self._masked(step, value), may_reorder=step in self._scored)

    def _masked(self, step: Step, value: Tensor) -> Tensor:
        return value if self._input.padding is None else value.masked_fill(~self.real(step, value), torch.nan)

    def _follow(self) -> None:
        for step in self._steps:
            for name, alike in self._near(step, step.values[0]).items():
                self._plain[name].append((step.index, alike.gap))
        for step in self._steps:
            value = self._value(step, self._values)
            found = self._near(step, value)
            is_missed = not any(near.distance < _FAR for near in found.values())
            may_be_reordered = is_missed and step in self._scored and _is_usually_shown(step)
            if may_be_reordered and self._shown.learn_order(self._masked(step, value)):
                found = self._near(step, value)
            near = self._nearest(step, found)
            if (not near or near.distance > _EXACT) and _is_usually_shown(step):
                near = self._confirmed(step, value, found, near) or near
            if (not near or self._gap(step, near) > _FAR) and _is_usually_shown(step):
                near = self._witnessed(step, value, found) or near
            if near:
                self._pin(step, near, value)

    def _is_scaled(self, step: Step, near: Nearness) -> bool:
        """A port may scale its queries or keys where the reference scales the scores."""
        is_multiple = near.sine < _FAR and near.distance > 0.4
        return step in self._scored and is_multiple and not self._ends_layer(step)

    def _gap(self, step: Step, near: Nearness) -> float:
        return near.sine if self._is_scaled(step, near) else near.gap

    def _nearest(self, step: Step, found: Mapping[str, Nearness]) -> Nearness | None:
        """The tensor that is nearer to this step than to any other, if there is one."""
        weight = 1 if kind_of(step) in self._names or self._ends_layer(step) else _UNFAMILIAR
        for near in sorted(found.values(), key=lambda near: self._gap(step, near)):
            gap, plain = self._gap(step, near), self._plain[near.name]
            later = min((far for index, far in plain if index > step.index), default=math.inf)
            is_likely = (gap < _NEAR or _is_usually_shown(step)) and gap < later
            # A mixture's second tape has the port's tensors in their places already.
            is_there = any(index == step.index and far < _EXACT for index, far in plain)
            if weight * gap < self._least[near.name]:
                if gap < _EXACT or is_there:
                    return near
                if is_likely and not self._is_nearer_later(step, near.name, weight * gap):
                    return near
        return None

    def _confirmed(
        self, step: Step, value: Tensor, found: Mapping[str, Nearness], nearest: Nearness | None
    ) -> Nearness | None:
        """Among tensors that are all alike, as residuals are, the one that makes the next step exact."""
        free = sorted((near for near in found.values() if self._least[near.name] > 0), key=lambda n: n.gap)
        alike = [near for near in free[:_LOOK_AHEAD] if near.gap < min(2 * _FAR, 3 * free[0].gap)]
        witness = next(iter(self._witnesses(step)), None)
        if alike in ([], [nearest]) or not witness or witness.name in PRODUCTS:
            return None
        if (before := self._testimony(witness, dict(self._values), "")) < _SETTLED:
            return None
        after = [self._testimony(witness, self._supposing(step, near, value), near.name) for near in alike]
        return alike[after.index(min(after))] if min(after) < min(_NEAR, before / 10) else None

    def _witnesses(self, step: Step) -> list[Step]:
        """The next steps that a port would show."""
        after = reach([step], lambda s: [c for c in s.children if c.index < step.index + 100])
        shown = (s for s in after if s is not step and self._may_be_shown(s) and _is_usually_shown(s))
        return sorted(shown, key=lambda s: s.index)[:_LOOK_AHEAD]

    def _testimony(self, witness: Step, known: Values, but: str) -> float:
        """How near a later step comes to any tensor that has no better place."""
        found = self._near(witness, self._value(witness, known)).values()
        return min([1.0, *(n.distance for n in found if n.name != but and self._least[n.name] > n.distance)])

    def _supposing(self, step: Step, near: Nearness, value: Tensor) -> Values:
        return {**self._values, step: [torch.where(self.real(step, value), near.aligned(value), value)]}

    def _witnessed(self, step: Step, value: Tensor, found: Mapping[str, Nearness]) -> Nearness | None:
        """A step that is grossly wrong is like no tensor. Its own is one from which a later one follows."""
        kind = kind_of(step)
        strays = [
            name
            for name in self._shown.names(step.size)
            if (name in found and self._least[name] > _NEAR)
            or (self._least[name] > _FAR and all(far > _FAR for _, far in self._plain[name]))
        ]
        if not strays or (kind in self._given_up and kind not in self._names):
            return None
        # The port's name for it in another layer says where to start.
        strays.sort(key=lambda name: _unnumbered(name) != self._names.get(kind))
        witnesses = self._witnesses(step)

        def gaps(known: Values, but: str) -> Iterator[float]:
            for witness in witnesses:
                gap = self._testimony(witness, known, but)
                yield gap if witness.name in PRODUCTS else 10 * gap  # only a product is so noisy

        before = list(gaps(dict(self._values), ""))
        likely = sorted((near for near in found.values() if near.name in strays), key=lambda near: near.gap)
        for near in itertools.chain(likely, *(self._shown.readings(name, value) for name in strays)):
            if self._recoveries <= 0 or min(before, default=0) < _FAR:
                break
            self._recoveries -= 1
            after = gaps(self._supposing(step, near, value), near.name)
            if any(gap < min(_FAR, old / 4) for gap, old in zip(after, before)):
                return near
        self._given_up.add(kind)
        return None

    def _pin(self, step: Step, near: Nearness, value: Tensor) -> None:
        real, own = self.real(step, value), near.aligned(value)
        own = own * float(value[real].norm() / own[real].norm()) if self._is_scaled(step, near) else own
        own = own if real.all() else torch.where(real, own, value)
        self.matches[step] = Match(near.name, own)
        # Later values come from this one. Those far back are seldom needed, and can be computed again.
        recent = range(step.index - 199, step.index)
        needed = (s for s in self._values if s in self.matches or not s.is_data or s.index in recent)
        self._values = {s: self._values[s] for s in needed}
        self._values[step] = [own]
        for name, other in self._near(step, own).items():  # a copy of that tensor is no other step
            self._least[name] = min(self._least[name], other.gap)
        self._least[near.name] = -1
        if self._gap(step, near) < _FAR or near.cosine == 0:
            self._names[kind_of(step)] = _unnumbered(near.name)

    def _value(self, step: Step, known: Values) -> Tensor:
        """Adds to what is known all that the step needs. One that no longer runs keeps the tape's values."""
        for each in replay.segment(step, known) if step not in known else ():
            is_moved = any(known.get(p, p.values) is not p.values for p in each.parents)
            known[each] = (guess(replay.computed, each, known) if is_moved else None) or each.values
        return known[step][0]

    def _is_nearer_later(self, step: Step, name: str, gap: float) -> bool:
        """A residual looks like the next one, and a value like itself with a bias or a gain."""
        own, known = layouts.sample(step.values[0]), dict(self._values)
        later = [s for s in self._steps if step.index < s.index < step.index + 300 and s.size == step.size]
        alike = [s for s in later if torch.cosine_similarity(layouts.sample(s.values[0]), own, 0) > 0.5]
        coming = list(filter(_is_usually_shown, later)) if gap > _FAR or is_move(step) else []
        for other in (*alike[:_LOOK_AHEAD], *coming[:_LOOK_AHEAD]):
            near = self._near(other, self._value(other, known)).get(name)
            if near and near.gap * (1 if self._ends_layer(other) else _UNFAMILIAR) < 0.999 * gap:
                return True
        return False

    def _ends_layer(self, step: Step) -> bool:
        return any(s.name == MODULE and s.site.module in self.parts.layers for s in _moves_of(step))


def _as_returned(step: Step) -> Step:
    """The same value once the submodules that it ends have returned it. An edit may replace one whole."""
    while len(step.children) == 1 and step.children[0].name == MODULE and len(step.values) == 1:
        step = step.children[0]
    return step


def _unnumbered(name: str) -> str:
    return re.sub(r"\d+", "", name)


def _moves_of(step: Step) -> list[Step]:
    return list(reach([step], lambda s: filter(is_move, s.children)))


def _is_usually_shown(step: Step) -> bool:
    """Whether a value is a product, a sum of two paths, a submodule's result, or goes into a product."""
    is_sum = step.name == "add" and len(step.data_parents()) == 2
    uses = [child.name for moved in _moves_of(step) for child in moved.children]
    return is_sum or step.name in PRODUCTS or any(use == MODULE or use in PRODUCTS for use in uses)
