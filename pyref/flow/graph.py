"""What one call of a module computed, element by element.

Each element of each parameter and of each computed value has an integer label. Labels travel with their
elements through every reshape, split and concatenation, so the operands of a product say exactly which
weights met which features, whatever the code looked like. Label 0 marks a constant.
"""

from __future__ import annotations

import bisect
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from pyref.base.lines import Origin, here


@dataclasses.dataclass(eq=False)
class Node:
    """A value with labels of its own: start, start + 1 and so on, in row-major order."""

    shape: tuple[int, ...]
    depth: int  # how many attentions and feed-forward networks lie before it
    start: int = dataclasses.field(init=False, default=0)
    origin: Origin | None = dataclasses.field(init=False, default=None)

    def labels(self) -> Tensor:
        return torch.arange(self.start, self.start + math.prod(self.shape)).view(self.shape)

    def holds(self, labels: Tensor) -> Tensor:
        return (labels >= self.start) & (labels < self.start + math.prod(self.shape))


@dataclasses.dataclass(eq=False)
class Parameter(Node):
    name: str
    values: Tensor


@dataclasses.dataclass(eq=False)
class Input(Node):
    is_memory: bool


@dataclasses.dataclass(eq=False)
class Embedding(Node):
    table: Tensor
    positions: Tensor | None = None  # what was added: a parameter's labels, or a constant's values
    adds_constant: bool = False
    types: Tensor | None = None  # the labels of a row that was added to every token
    scale: float = 1.0


@dataclasses.dataclass(eq=False)
class Product(Node):
    """left (batch, rows, inner) times right (batch, inner, columns), both as labels."""

    left: Tensor
    right: Tensor

    def locate(self, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        _, rows, columns = self.shape
        index = labels - self.start
        return index // (rows * columns), index // columns % rows, index % columns


@dataclasses.dataclass(eq=False)
class Projection(Product):
    """Features on the left, weights on the right."""

    source: Node
    consumed: Tensor  # the values on the left
    values: Tensor  # flat, with the bias added
    biases: Tensor  # flat: the label of the bias added to each element
    partners: Tensor  # flat: the label of the element that each was rotated with


class Scores(Product):
    """Queries times keys, in either order."""


class Context(Product):
    """Attention weights on the left, values on the right."""


@dataclasses.dataclass(eq=False)
class Sum(Node):
    latest: Tensor  # the labels of the term that was computed last
    terms: tuple[Node, ...] = ()


@dataclasses.dataclass(eq=False)
class Gate(Node):
    factors: tuple[Tensor, Tensor]
    values: tuple[Tensor, Tensor]


@dataclasses.dataclass(eq=False)
class Norm:
    """One use of a normalisation, built in or written by hand."""

    source: Node
    eps: float | None = None
    width: int = 0  # how many features share a statistic
    gain: Tensor | None = None
    gain_offset: float = 0.0  # 1 where the code multiplies by 1 + weight
    shift: Tensor | None = None
    centres: bool = False
    has_scaled: bool = False
    output: Normed | None = None


@dataclasses.dataclass(eq=False)
class Statistic(Node):
    norm: Norm


@dataclasses.dataclass(eq=False)
class Normed(Node):
    norm: Norm
    latest: Tensor  # the labels of its input


@dataclasses.dataclass
class Step:
    """An element-wise operation on projected features or on scores. Its tensors have one shape."""

    name: str
    origin: Origin | None
    labels: Tensor
    result: Tensor
    scalar: float | None = None
    constant: Tensor | None = None  # an operand that is a table of constants
    parameter: Tensor | None = None  # the labels of an operand that is a parameter


N = TypeVar("N", bound=Node)


class Graph:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.used: dict[Node, Origin | None] = {}  # parameters, and where each is first used
        self.steps: list[Step] = []
        self.routers: dict[Node, int] = {}  # the projections that choose experts, and how many for a token
        self.gains: list[tuple[Node, Tensor]] = []  # parameters that multiplied something other than a norm
        self.constants: list[Tensor] = []  # constant operands, among which a causal mask would be
        self.triangles: list[Tensor] = []  # what tril and triu made, whether or not it was then used
        self.special_ids: set[int] = set()  # token ids that the code singles out, as it would padding
        self.numbers: list[float] = []  # those that the module keeps, in attributes or in a config
        self.output: Node | None = None
        self._starts: list[int] = []
        self._end = 1

    def add(self, node: N) -> N:
        node.start, node.origin = self._end, here() if not isinstance(node, (Parameter, Input)) else None
        self._end += math.prod(node.shape)
        self._starts.append(node.start)
        self.nodes.append(node)
        return node

    def latest(self, labels: Tensor) -> Node | None:
        """The node that was computed last among those that the labels belong to."""
        label = int(labels.max()) if labels.numel() else 0
        return self.nodes[bisect.bisect_right(self._starts, label) - 1] if label else None

    def owners(self, labels: Tensor) -> list[Node]:
        """Every node that the labels belong to, in the order computed."""
        if (last := self.latest(labels)) is None or int(labels.min()) >= last.start:
            return [last] if last else []
        places = torch.bucketize(labels.contiguous(), torch.tensor(self._starts), right=True)
        counts = torch.bincount(places.flatten()).tolist()
        return [self.nodes[place - 1] for place, count in enumerate(counts) if place and count]

    def of_kind(self, kind: type[N]) -> list[N]:
        return [node for node in self.nodes if isinstance(node, kind)]

    def steps_on(self, labels: Tensor) -> Iterator[Step]:
        """The steps that any of these elements went through, in their layout. NaN stands for the rest."""
        for step in self.steps:
            if not torch.isin(labels, step.labels).any():
                continue
            ordered, order = step.labels.flatten().sort()
            places = torch.searchsorted(ordered, labels.contiguous()).clamp(max=len(ordered) - 1)
            index, met = order[places], ordered[places] == labels
            result = step.result.flatten()[index].float().where(met, torch.nan)
            table = step.constant
            constant = None if table is None else table.flatten()[index].float().where(met, torch.nan)
            parameter = None if step.parameter is None else step.parameter.flatten()[index] * met
            yield Step(step.name, step.origin, labels, result, step.scalar, constant, parameter)

    def keys_attended(self) -> int:
        """How many positions the first attention mixes."""
        return next((node.right.shape[1] for node in self.of_kind(Context)), 0)

    def before(self, labels: Tensor, kinds: Sequence[type[Sum] | type[Normed]]) -> Tensor:
        """Follows labels back through sums or norms."""
        for node in self.owners(labels):
            if isinstance(node, (Sum, Normed)) and type(node) in kinds:
                index = (labels - node.start).clamp(0, node.latest.numel() - 1)
                earlier = torch.where(node.holds(labels), node.latest.flatten()[index], labels)
                return self.before(earlier, kinds)
        return labels
