"""Turns the weight map of a narrow build into that of a wide one, which would take too long to trace.

Each weight is cut into blocks that lie whole in one parameter, and each block grows with that parameter. That
is right where the features of a head are stored side by side, in whatever order the heads and projections
are. For any other layout there is no result.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from fractions import Fraction
from pathlib import Path

import torch
from torch import Tensor

from pyref.base import tensorfile
from pyref.flow.graph import Parameter
from pyref.lift.weights import WeightMap, source_of
from pyref.subject.instance import Instance

Shapes = Mapping[str, tuple[int, ...]]

_MANY = 1 << 22


class _Scattered(Exception):
    """Some features that belong together do not lie together."""


@dataclasses.dataclass(frozen=True)
class _Block:
    """Some rows and columns of one of PyTorch's weights, and where a parameter holds them."""

    part: tuple[slice, ...]
    owner: str
    place: tuple[slice, ...]
    is_transposed: bool

    def inside(self, parameter: Tensor) -> Tensor:
        shape = [side.stop - side.start for side in self.part]
        view = parameter[self.place].squeeze()
        return (view.T if self.is_transposed else view).view(shape)


class _Enlarged(WeightMap):
    """It spells weights by the narrow build's labels, and fills the wide build's parameters."""

    is_enlarged = True

    def __init__(self, narrow: WeightMap, large: Shapes) -> None:
        vars(self).update(vars(narrow))
        self._large, self._blocks, self.shapes = large, {}, {}
        self._growth = {node.name: _growth(node, large)[0] for node in self._parameters if node.shape}
        for name, labels in self.roles.items():
            self._blocks[name], self.shapes[name] = self._cut(labels)

    def _cut(self, labels: Tensor) -> tuple[list[_Block], tuple[int, ...]]:
        edges = [labels] if labels.dim() == 1 else [labels[:, 0], labels[0]]
        blocks, shapes = [], set()
        for part in itertools.product(*map(self._runs, edges)):
            if labels[part].any():
                block, growth = self._locate(labels[part], part)
                blocks.append(block)
                shapes.add(tuple(_grown(size, by) for size, by in zip(labels.shape, growth)))
        if len(shapes) != 1:
            raise _Scattered
        return blocks, shapes.pop()

    def _position(self, label: int) -> tuple[Parameter | None, tuple[int, ...]]:
        owner = next((node for node in reversed(self._parameters) if 0 < node.start <= label), None)
        index, rest = [], label - (owner.start if owner else 0)
        for size in reversed(owner.shape if owner else ()):
            rest, at = divmod(rest, size)
            index.append(at)
        return owner, tuple(reversed(index))

    def _runs(self, labels: Tensor) -> Iterator[slice]:
        """Cuts a line of labels wherever it leaves a line of one parameter."""
        positions = [self._position(label) for label in labels.tolist()]
        start = 0
        for end, (owner, index) in enumerate(positions):
            first_owner, first = positions[start]
            moves = [to - at for at, to in zip(first, index) if to != at]
            if end > start and (owner is not first_owner or (owner and moves != [end - start])):
                yield slice(start, end)
                start = end
        yield slice(start, len(positions))

    def _locate(self, labels: Tensor, part: tuple[slice, ...]) -> tuple[_Block, list[Fraction]]:
        """A block in the wide build, and by how much it has grown along each axis."""
        flat = labels.flatten()
        (owner, first), (last_owner, last) = self._position(int(flat[0])), self._position(int(flat[-1]))
        if owner is None or owner is not last_owner:
            raise _Scattered
        place = tuple(slice(start, end + 1) for start, end in zip(first, last))
        held, grows = owner.labels()[place].squeeze(), _growth(owner, self._large)
        is_transposed = not torch.equal(held, labels.squeeze())
        if is_transposed and not (held.dim() == 2 and torch.equal(held.T, labels)):
            raise _Scattered
        # A single feature may stand for many that lie far apart.
        if any(by != 1 and start == end for by, start, end in zip(grows, first, last)):
            raise _Scattered
        along = [by for by, start, end in zip(grows, first, last) if end > start]
        growth = [along.pop(-1 if is_transposed else 0) if size > 1 else Fraction(1) for size in labels.shape]
        return _Block(_scaled(part, growth), owner.name, _scaled(place, grows), is_transposed), growth

    def fill(self, instance: Instance, path: Path) -> None:
        self._check_shapes(weights := tensorfile.load(path))
        with torch.no_grad():
            given = [name for name in self.roles if source_of(name, weights) is not None]
            is_given = torch.zeros(len(self.blank), dtype=torch.bool)
            is_given[torch.cat([self.roles[name].flatten() for name in given])] = True
            for node in self._parameters:
                if not is_given[node.labels()].all():
                    _stretch(self.blank[node.labels()], into=instance.parameters[node.name])
            # Backwards, so that a parameter with two roles keeps its first.
            for name, blocks in reversed(self._blocks.items()):
                if (values := source_of(name, weights)) is None:
                    continue
                values = values.to(instance.dtype) - 1 if name in self._offsets else values
                for block in blocks:
                    block.inside(instance.parameters[block.owner]).copy_(values[block.part])
                if values.numel() > _MANY:
                    weights = tensorfile.load(path)  # the pages that were read go with the old mapping

    def gradients(self, instance: Instance, shapes: Mapping[str, torch.Size]) -> dict[str, Tensor]:
        gradients = {name: torch.zeros(shape, dtype=instance.dtype) for name, shape in shapes.items()}
        for name, gradient in gradients.items():
            for block in self._blocks.get(name, []):
                if (whole := instance.parameters[block.owner].grad) is not None:
                    gradient[block.part] = block.inside(whole)
        return {f"grad.{name}": gradient for name, gradient in gradients.items()}


def enlarge(weights: WeightMap, small: Shapes, large: Shapes) -> WeightMap | None:
    if [(name, len(shape)) for name, shape in small.items()] != [(n, len(s)) for n, s in large.items()]:
        return None
    try:
        return _Enlarged(weights, large)
    except _Scattered:
        return None


def _stretch(values: Tensor, into: Tensor) -> None:
    for axis, (size, wide) in enumerate(zip(values.shape, into.shape)):
        values = values.index_select(axis, torch.arange(wide) * size // wide)
    into.copy_(values)


def _growth(parameter: Parameter, large: Shapes) -> list[Fraction]:
    return [Fraction(wide, size) for size, wide in zip(parameter.shape, large[parameter.name])]


def _grown(size: int, by: Fraction) -> int:
    if (size * by).denominator != 1:
        raise _Scattered
    return int(size * by)


def _scaled(sides: tuple[slice, ...], growth: list[Fraction]) -> tuple[slice, ...]:
    return tuple(slice(_grown(side.start, by), _grown(side.stop, by)) for side, by in zip(sides, growth))
