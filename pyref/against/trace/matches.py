"""Finds the step at which one run departs from another, by looking for each step's values in the other run.

A step has a match if the other run has its values, in any layout and up to a factor. One with no match is
harmless if something computed from it has one, as when queries are scaled early. The first that is neither is
the frontier.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyref.against.trace.parts import back_to_products, is_in_norm, is_move, layer_of, layers_of, origin
from pyref.against.trace.tape import Step, Tape, is_fill, moments, reach, telling
from pyref.against.trace.watching import MODULE, Place
from pyref.subject.instance import PRODUCTS

# Calls whose result takes on any factor that their operands share.
_PROPORTIONAL = PRODUCTS | {"mul", "div", "neg", "masked_fill", "where"}
# A pool tells values apart while a stranger finds a match less often than this.
_CROWDED = 0.2


def _is_float(value: Tensor) -> bool:
    return value.is_floating_point() or value.is_complex()


def is_real(step: Step) -> bool:
    return bool(step.moments) or any(map(_is_float, step.values))


def sizes_of(values: Iterable[Tensor]) -> Any:
    """Their sizes alone, since one style negates a factor where another subtracts a product."""
    return np.concatenate([np.zeros(0), *(telling(v).abs().numpy() for v in values if _is_float(v))])


def _activations(tape: Tape) -> list[Step]:
    """The calls that give floats which depend on the input."""
    return [step for step in tape.steps if step.is_data and is_real(step) and step.name != MODULE]


class Pool:
    """The values of many steps, sorted."""

    def __init__(self, parts: Iterable[Any]) -> None:
        self.values = np.sort(np.concatenate([[-np.inf, np.inf], *parts]))

    def holds(self, values: Any, within: Any) -> Any:
        return self.values[np.searchsorted(self.values, values - within)] <= values + within


class Matches:
    """`tolerance` is relative to a step's largest value. `share` of its values must be found."""

    def __init__(self, own: Tape, other: Tape, tolerance: float, share: float) -> None:
        self.own, self.other, self._tolerance, self._share = own, other, tolerance, share
        self._theirs = _activations(other)
        computed = [step for step in self._theirs if not is_move(step) or not step.parents]
        self._pool = Pool(sizes_of([*step.values, *_inside(step)]) for step in computed)
        self._is_crowded = tolerance * len(self._pool.values) > _CROWDED
        self._moments = functools.cache(lambda step: step.moments or moments(step.values[0]))
        self._patterns = {pattern for step in other.steps for pattern in _patterns(step)}
        self.is_exact = functools.cache(self._is_exact)
        self.factor = functools.cache(self._factor)
        cleared: set[Step] = set()
        for step in reversed(own.steps):
            if step.is_data and is_real(step):
                is_used = any(child in cleared and _takes_values(child, step) for child in step.children)
                if is_used or (step.name != MODULE and self._has_match(step)):
                    cleared.add(step)
        doubted = [step for step in _activations(own) if step not in cleared]
        self.wrong = [step for step in doubted if not (self._is_tiny(step) and self.is_exact(step))]

    def _is_tiny(self, step: Step) -> bool:
        return self._moments(step)[0] <= 3

    def _has_match(self, step: Step) -> bool:
        """A few values may match by chance, so they clear no step before them."""
        return not self._is_tiny(step) and bool(self.is_exact(step) or self.factor(step))

    def _is_exact(self, step: Step) -> bool:
        if step.moments or self._is_crowded:
            return abs(self.factor(step) - 1) < 10 * self._tolerance
        if _is_mask(step) and self._patterns.isdisjoint(_patterns(step)):
            return False  # it hides other keys
        values = sizes_of(step.values)
        if not len(values):
            return not step.values[0].isnan().any()
        return bool(self._pool.holds(values, self._tolerance * values.max()).mean() >= self._share)

    def _factor(self, step: Step) -> float:
        """How many times as large the step is as a match of its size, or 0. The nearest to 1 counts."""
        count, total, *_ = self._moments(step)
        totals = {other: self._moments(other)[:2] for other in self._theirs if other.size == step.size}
        ratios = [(total / its, other) for other, (n, its) in totals.items() if n == count and total and its]
        factors = [0.0, *(factor for factor, other in ratios if self._is_multiple(step, other, factor))]
        return min(factors, key=lambda factor: abs(math.log(factor)) if factor else math.inf)

    def _is_multiple(self, step: Step, other: Step, factor: float) -> bool:
        (_, total, squares, signed), its = self._moments(step), self._moments(other)
        gaps = abs(squares - its[2] * factor**2) / squares, abs(signed - its[3] * factor) / total
        if max(gaps) > self._tolerance:
            return False
        if step.moments:
            return True
        mine, theirs = (np.sort(telling(s.values[0]).numpy()) for s in (step, other))
        return bool(np.abs(mine - factor * theirs).max() <= self._tolerance * np.abs(mine).max())

    def frontier(self) -> Step:
        """With every value matched, the fault lies in what is done last."""
        computed = [s for s in self.own.steps if s.is_data and s.name != MODULE and s.site.stack]
        return self.wrong[0] if self.wrong else (computed or self.own.steps)[-1]

    def culprit(self) -> Step:
        """The step that made the frontier's operand wrong, if that can be seen, or else the frontier."""
        last = self.frontier()
        step = self._misarranged(last) or self._misscaled(last) or self._mismasked(last) or last
        return self._wrong_constant(step) or step

    def _misarranged(self, frontier: Step) -> Step | None:
        """Values do not show a wrong layout, so each move before the frontier is held against the others."""

        def moves(step: Step) -> bool:
            return is_move(step) or step.name == "embedding"

        chain = reach([frontier], lambda s: [p for p in s.data_parents() if moves(p)])
        for step in sorted(chain, key=lambda step: step.index):
            if not moves(step) or len(step.values) != 1 or step.name == MODULE or self._share < 1:
                continue
            value = step.values[0]
            within = self._tolerance * float(value.abs().max())
            alike = [
                turned
                for other in self._theirs
                if len(other.values) == 1 and other.values[0].dtype == value.dtype and other.size == step.size
                if _overlap(other.values[0], value, within)
                for turned in _turned_like(other.values[0], value)
            ]
            if alike and not any(float((turned - value).abs().max()) <= within for turned in alike):
                return step
        return None

    def _misscaled(self, frontier: Step) -> Step | None:
        """The step that brought in a factor which the frontier does not let through."""

        def is_scaled(step: Step) -> bool:
            return is_real(step) and bool(self.factor(step)) and not self.is_exact(step)

        operands = frontier.data_parents()
        if frontier.name in _PROPORTIONAL or (len(operands) > 1 and all(map(is_scaled, operands))):
            return None
        chain = list(reach(filter(is_scaled, operands), lambda step: filter(is_scaled, step.data_parents())))
        scalings = [step for step in chain if step.name in ("mul", "div") and len(step.data_parents()) == 1]
        if len(operands) > 1 and not scalings:  # a factor that comes later takes in both operands
            return None
        return scalings[0] if scalings else min(chain, key=lambda step: step.index, default=None)

    def _mismasked(self, frontier: Step) -> Step | None:
        """The step that applied a mask which hides nothing, where the other run's hides something."""
        theirs = [p for step in self._theirs if step.name == "softmax" for p in step.data_parents()]
        is_missing = any(map(_is_mask, theirs)) and not any(map(_is_mask, frontier.parents))
        if frontier.name != "softmax" or not is_missing:
            return None
        return next((s for s in back_to_products([frontier]) if s.name in ("masked_fill", "where")), None)

    def constants(self, step: Step) -> list[Step]:
        """What went into the tables, masks and indices that a step takes."""
        return sorted(reach(_constant_parents(step), _constant_parents), key=lambda step: step.index)

    def _wrong_constant(self, step: Step) -> Step | None:
        chain = [s for s in self.constants(step) if len(s.values) == 1 and s.name != MODULE]
        if any(_is_mask(s) for s in step.parents if s in chain):
            chain = [s for s in chain if _is_mask(s)]
        theirs = [s for s in self.other.steps if _is_constant(s) and len(s.values) == 1]
        pool = Pool(sizes_of(s.values) for s in theirs)
        integers = {_summary(s) for s in theirs if not is_real(s)}

        def has_match(s: Step) -> bool:
            if _is_mask(s):
                return not self._patterns.isdisjoint(_patterns(s))
            if not is_real(s):
                return _summary(s) in integers
            values = np.unique(sizes_of(s.values))
            return bool(pool.holds(values, max(self._tolerance, 1e-12) * values).mean() > 0.9)

        chain = [s for s in chain if not _is_trivial(s)]
        cleared = set(reach(filter(has_match, chain), lambda s: s.parents))
        return next((s for s in chain if s not in cleared and not is_move(s) and s.site.stack), None)

    def place(self, step: Step) -> Place | None:
        """The step's line or, if that line was right when it ran before, the line that called it."""
        stack, layers = step.site.stack, layers_of(self.own.root)
        before = [
            s.site.stack
            for s in self.own.steps
            if s.index < step.index and s.name == step.name != MODULE and s.is_data and s not in self.wrong
            if s.site.stack != stack and layer_of(s.site.module, layers) == layer_of(step.site.module, layers)
        ]
        for depth, place in enumerate(stack[:-1], 1):
            if all(other[:depth] != stack[:depth] for other in before):
                return place
        return stack[-1] if stack else None

    def caller(self, step: Step) -> Place | None:
        """The line that hands the step its operand, for a fault in what it is given."""
        # A norm has one operand, so its own earlier steps do not count.
        own = step.site.module if is_in_norm(step) else None
        makers = [origin(p).site.stack for p in step.data_parents() if p.site.module != own]
        depth = 0
        for mine, theirs in zip(reversed(step.site.stack[1:]), reversed(max(makers, key=len, default=()))):
            if mine != theirs:
                break
            depth += 1
        return step.site.stack[-1 - depth] if step.site.stack else None

    def counterparts(self, theirs: Matches) -> tuple[Tensor, Tensor] | None:
        """The first wrong values of the two runs that can be laid side by side."""
        others = [s.values[0] for s in theirs.wrong[:6] if s.values and not s.values[0].is_complex()]
        for value in (v for step in self.wrong[:3] for v in step.values[:1] if not v.is_complex()):
            got = _unfilled(value)
            if wanted := [_unfilled(turned) for other in others for turned in _turned_like(other, value)]:
                return got, min(wanted, key=lambda want: float((got - want).norm() / (want.norm() + 1e-300)))
        return None


def _unfilled(value: Tensor) -> Tensor:
    return value.masked_fill(is_fill(value), 0)


def _is_constant(step: Step) -> bool:
    """Whether a step is a table, a mask or indices."""
    return not step.weights and not (step.is_data and is_real(step))


def _constant_parents(step: Step) -> list[Step]:
    return [parent for parent in step.parents if _is_constant(parent) and not parent.is_computed]


def _inside(step: Step) -> list[Tensor]:
    """What a fused call computes on its way, which other code may spell out."""
    x = step.call.tensors()[0].detach() if step.call.tensors() and step.values else None
    if x is None or x.is_meta or x.shape != step.values[0].shape:
        return []
    if step.name in ("layer_norm", "rms_norm"):
        mean = x.mean(-1, keepdim=True) * (step.name == "layer_norm")
        centred = x - mean
        variance = centred.square().mean(-1, keepdim=True)
        eps = next((n for n in step.call.numbers() if type(n) is float), 0.0)
        root = (variance + eps).sqrt()
        return [mean, centred, centred.square(), variance, variance + eps, root, 1 / root, centred / root]
    if step.name == "softmax":
        top = x.amax(-1, keepdim=True)
        return [top, x - top, (x - top).exp(), (x - top).exp().sum(-1)]
    return [1 / step.values[0]] if step.name in ("sqrt", "rsqrt") else []


def _takes_values(child: Step, parent: Step) -> bool:
    """Indices carry no values, so the tokens that a router picks say nothing of its shares."""
    taken = [t for t in child.call.tensors() if child.maker(t) is parent]
    return not taken or any(map(_is_float, taken))


def _is_mask(step: Step) -> bool:
    """Whether a step is a mask, or scores that went through one."""
    value = step.values[0] if step.values else torch.zeros(0)
    return value.dtype is torch.bool or (value.is_floating_point() and bool(is_fill(value).any()))


def _patterns(step: Step) -> list[frozenset[bytes]]:
    """Which keys a mask hides from which queries, for either meaning of true. Like heads count once."""
    if not _is_mask(step):
        return []
    value = torch.atleast_2d(step.values[0])  # type: ignore[no-untyped-call]
    hidden = (value if value.dtype is torch.bool else is_fill(value)).reshape(-1, *value.shape[-2:])
    hidden = hidden.expand(-1, *[max(hidden.shape[1:])] * 2) if 1 in hidden.shape[1:] else hidden
    return [frozenset(square.tobytes() for square in side.numpy()) for side in (hidden, ~hidden)]


def _is_trivial(step: Step) -> bool:
    flat = step.values[0].flatten()
    return bool((flat == flat[:1]).all())


def _summary(step: Step) -> tuple[float, ...]:
    """The same for integers that differ only in sign, order or repeats."""
    values, counts = torch.unique(step.values[0].long().abs(), return_counts=True)
    return *values.tolist(), *(counts / counts.sum()).tolist()


def _overlap(a: Tensor, b: Tensor, within: float) -> bool:
    return bool(Pool([telling(a).numpy()]).holds(telling(b).numpy(), within).sum() > 0.5 * b.numel())


def _turned_like(value: Tensor, like: Tensor) -> Iterator[Tensor]:
    """The value in each order of its axes that gives another's shape. Axes of size 1 do not count."""
    squeezed = value.squeeze()
    if sorted(squeezed.shape) == sorted(like.squeeze().shape) and squeezed.dim() < 7:
        for order in itertools.permutations(range(squeezed.dim())):
            if squeezed.permute(order).shape == like.squeeze().shape:
                yield squeezed.permute(order).reshape(like.shape)
