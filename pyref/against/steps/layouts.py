"""Finds which of a port's tensors has a step's values, with its axes or its features in any order."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from pyref.against.trace.tape import is_fill

# Tensors are compared at this many places, and whole only once they are matched.
_SAMPLES, _MOST_ORDERS, _MOST_FEATURES = 512, 24, 8192
_MOST_ALIKE = 16


@dataclasses.dataclass(frozen=True, eq=False)
class Nearness:
    name: str
    distance: float  # as a share of the step's length
    cosine: float
    own: Tensor  # the port's tensor, with its axes in the order that fits
    axes: tuple[int, ...]  # the order of the step's axes that fits
    features: Tensor | None  # for each of the port's features, which of the step's it is

    @property
    def gap(self) -> float:
        """The distance, in which a wrong size counts for little beside a wrong direction."""
        return min(self.distance, 0.2 + self.sine)

    @property
    def sine(self) -> float:
        return math.sqrt(max(1 - self.cosine**2, 0))

    def aligned(self, like: Tensor) -> Tensor:
        """The port's values in the step's layout."""
        turned = like.squeeze().permute(self.axes)
        values = self.own.float().reshape(turned.shape)
        if self.features is not None:
            values = values.reshape(-1, len(self.features))[:, self.features.argsort()].view(turned.shape)
        return values.permute([self.axes.index(axis) for axis in range(turned.dim())]).reshape(like.shape)


def _orders(tensor: Tensor) -> list[tuple[int, ...]]:
    return list(itertools.islice(itertools.permutations(range(tensor.squeeze().dim())), _MOST_ORDERS))


@functools.cache
def _places(count: int) -> Tensor:
    return torch.randint(count, (_SAMPLES,), generator=torch.Generator().manual_seed(0))


def sample(value: Tensor) -> Tensor:
    return _finite(torch.take(value, _places(value.numel())))


def _finite(values: Tensor) -> Tensor:
    return values.double().masked_fill(is_fill(values), 0)


class Shown:
    """A port's tensors. `tokens` is how many its input has."""

    def __init__(self, tensors: Mapping[str, Tensor], tokens: int) -> None:
        self._tokens = tokens
        self._layouts: dict[int, list[tuple[str, Tensor]]] = collections.defaultdict(list)
        for name, tensor in tensors.items():
            if tensor.is_floating_point() and tensor.numel() > 1:
                turned = (tensor.squeeze().permute(order) for order in _orders(tensor))
                self._layouts[tensor.numel()] += [(name, own) for own in turned]
        layouts = self._layouts.items()
        self._samples = {count: torch.stack([sample(own) for _, own in each]) for count, each in layouts}
        self._squares = {count: samples.square() for count, samples in self._samples.items()}
        self._sums: dict[int, Tensor] = {}
        self._features: list[Tensor] = []  # the orders that have been seen

    def has_size(self, count: int) -> bool:
        return count in self._samples

    def near(self, value: Tensor, may_reorder: bool) -> dict[str, Nearness]:
        """The tensors that most resemble a value, each in its best layout. A NaN in it is passed over."""
        count, squeezed = value.numel(), value.squeeze()
        places = _places(count)
        known = [order for order in self._features if may_reorder and count % len(order) == 0]
        ways = list(itertools.product(_orders(value), [None, *known]))
        moved = [places if o is None else places - places % len(o) + o[places % len(o)] for _, o in ways]
        taken = torch.stack([torch.take(squeezed.permute(axes), at) for (axes, _), at in zip(ways, moved)])
        theirs, kept, own = _finite(taken), (~is_fill(taken)).double(), self._samples[count]
        # A few huge values, which every later residual has too, must not outweigh the rest.
        typical = theirs.abs().kthvalue(_SAMPLES * 9 // 10, 1, keepdim=True).values
        kept = kept / theirs.abs().maximum(typical).square().clamp(min=1e-200)
        product, square = own @ (kept * theirs).T, (kept * theirs.square()).sum(1)
        own_square = self._squares[count] @ kept.T
        distances = ((own_square - 2 * product + square).clamp(min=0) / square).sqrt()
        cosines = (product / (own_square * square).sqrt()).nan_to_num(0)
        best = cosines.flatten().topk(min(_MOST_ALIKE, cosines.numel()))
        found: dict[str, Nearness] = {}
        for cosine, index in zip(best.values.tolist(), best.indices.tolist()):
            row, way = divmod(index, len(ways))
            name, tensor = self._layouts[count][row]
            if cosine > 0.4 and name not in found:
                found[name] = Nearness(name, float(distances[row, way]), cosine, tensor, *ways[way])
        return found

    def readings(self, name: str, value: Tensor) -> Iterator[Nearness]:
        """The ways in which a tensor could be a step's, when its values do not say."""
        for own in (own for other, own in self._layouts[value.numel()] if other == name):
            for axes in _orders(value):
                if own.shape[0] == value.squeeze().shape[axes[0]] and list(axes[1:]) == sorted(axes[1:]):
                    yield Nearness(name, 1, 0, own, axes, None)

    def names(self, count: int) -> list[str]:
        return list(dict.fromkeys(name for name, _ in self._layouts[count]))

    def learn_order(self, value: Tensor) -> bool:
        """Looks for a tensor with a value's features in another order. No order changes a token's sum."""
        count = value.numel()
        width = count // self._tokens
        if count % self._tokens or self._tokens < 4 or not 1 < width <= _MOST_FEATURES:
            return False
        if count not in self._sums:
            rows = (_finite(own.reshape(self._tokens, width)) for _, own in self._layouts[count])
            self._sums[count] = torch.stack([own.sum(1) for own in rows])
        for axes in _orders(value):
            theirs = value.squeeze().permute(axes).reshape(self._tokens, width)
            is_real = ~theirs.isnan().any(1)
            theirs = _finite(theirs[is_real])
            gaps = (self._sums[count][:, is_real] - theirs.sum(1)).norm(dim=1) / theirs.sum(1).norm()
            for row in (row for row in gaps.argsort()[:2].tolist() if gaps[row] < 0.5):
                own = _finite(self._layouts[count][row][1].reshape(self._tokens, width)[is_real])
                order = torch.cdist(own.T, theirs.T).argmin(1)
                if len(set(order.tolist())) == width and not order.equal(torch.arange(width)):
                    self._features += [] if any(map(order.equal, self._features)) else [order]
                    return True
        return False
