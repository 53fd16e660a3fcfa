"""What one call of a module computed, element by element.

Each element of each parameter and of each computed value has an integer label. Labels travel with their
elements through every reshape, split and concatenation, so the operands of a product say exactly which
weights met which features, whatever the code looked like. Label 0 marks a constant.
"""

from __future__ import annotations

import bisect
import dataclasses
import math
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor


@dataclasses.dataclass(eq=False)
class Node:
    """A value with labels of its own: start, start + 1 and so on, in row-major order."""

    shape: tuple[int, ...]
    depth: int  # how many attentions and feed-forward networks lie before it
    start: int = dataclasses.field(init=False, default=0)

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


@dataclasses.dataclass(eq=False)
class Scores(Product):
    """Queries times keys, in either order."""


@dataclasses.dataclass(eq=False)
class Context(Product):
    """Attention weights on the left, values on the right."""


@dataclasses.dataclass(eq=False)
class Sum(Node):
    latest: Tensor  # the labels of the term that was computed last


@dataclasses.dataclass(eq=False)
class Gate(Node):
    factors: tuple[Tensor, Tensor]
    first_values: Tensor
    second_values: Tensor


@dataclasses.dataclass(eq=False)
class Norm:
    """One use of a normalisation, built in or written by hand."""

    source: Node
    eps: float | None = None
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


N = TypeVar("N", bound=Node)


class Graph:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.used: set[Node] = set()
        self.gains: list[tuple[Node, Tensor]] = []  # parameters that multiplied something other than a norm
        self.constants: list[Tensor] = []  # constant operands, among which a causal mask would be
        self.triangles: list[Tensor] = []  # what tril and triu made, whether or not it was then used
        self.special_ids: set[int] = set()  # token ids that the code singles out, as it would padding
        self.output: Node | None = None
        self._starts: list[int] = []
        self._end = 1

    def add(self, node: N) -> N:
        node.start = self._end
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
        places = torch.bucketize(labels.contiguous(), torch.tensor(self._starts), right=True)
        counts = torch.bincount(places.flatten()).tolist()
        return [self.nodes[place - 1] for place, count in enumerate(counts) if place and count]

    def of_kind(self, kind: type[N]) -> list[N]:
        return [node for node in self.nodes if isinstance(node, kind)]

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
