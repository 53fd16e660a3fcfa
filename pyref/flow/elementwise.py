"""Labels the result of an element-wise operation, and notes the norm, bias or gate that it is part of."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pyref.base.lines import here
from pyref.flow.graph import (
    Context,
    Embedding,
    Gate,
    Graph,
    Input,
    Node,
    Norm,
    Normed,
    Parameter,
    Projection,
    Scores,
    Statistic,
    Step,
    Sum,
)

_ADDS = ("add", "sub", "rsub")
_SCALES = ("mul", "div")


@dataclasses.dataclass
class Operand:
    values: Tensor
    labels: Tensor
    node: Node | None  # None for a constant

    def changed(self, change: Callable[[Tensor], Tensor]) -> Operand:
        return Operand(change(self.values), change(self.labels), self.node)


def _vector(labels: Tensor) -> Tensor:
    """A parameter's labels without the repeats that broadcasting made."""
    return torch.tensor(list(dict.fromkeys(labels.flatten().tolist())))


class Elementwise:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._norms: list[Norm] = []
        self._early_gains: dict[Node, Operand] = {}  # as in weight * x / rms, which scales before it norms

    def open_norm(self, source: Node) -> Norm:
        """The norm that a statistic of source belongs to."""
        if isinstance(source, Statistic):
            return source.norm
        for norm in reversed(self._norms):
            if not norm.has_scaled and source in (norm.source, norm.output):
                return norm
        self._norms.append(Norm(source))
        return self._norms[-1]

    def give_gain(self, norm: Norm, gain: Operand) -> None:
        if isinstance(gain.node, Parameter):
            norm.gain = _vector(gain.labels)
            last = int(gain.labels.argmax())
            stored = gain.node.values.flatten()[gain.labels.flatten()[last] - gain.node.start]
            norm.gain_offset = float(abs(gain.values.flatten()[last] - stored - 1) < 1e-5)

    def apply(self, name: str, named: dict[str, Any], operands: list[Operand], output: Tensor) -> Tensor:
        shape = (*output.shape, 2) if output.is_complex() else tuple(output.shape)
        labelled = [operand for operand in operands if operand.node]
        if not all(_broadcasts(operand.labels, shape) for operand in labelled):
            depth = max(operand.node.depth for operand in labelled if operand.node)
            return self._graph.add(Node(shape, depth)).labels()
        constants = [operand.values for operand in operands if not operand.node]
        scalar = _scalar(named, constants)
        if not (output.is_floating_point() or output.is_complex()):
            return self._integers(name, labelled[0], scalar, output)
        if name in ("tril", "triu"):
            constants.append(getattr(torch.ones(shape[-2:]), name)(named.get("diagonal", 0)))
        self._graph.constants.extend(constants)

        parameters = [o for o in labelled if isinstance(o.node, Parameter)]
        statistics = [o for o in labelled if isinstance(o.node, Statistic)]
        features = [o for o in labelled if not isinstance(o.node, (Parameter, Statistic))]
        norm = next((o.node.norm for o in labelled if isinstance(o.node, Statistic)), None)
        if not features:
            if norm and parameters:
                self.give_gain(norm, parameters[0])
            elif norm and scalar is not None and name in ("add", "clamp", "clamp_min", "maximum"):
                norm.eps = scalar
            return (statistics or parameters)[0].labels

        labels = self._join(name, features, shape)
        if norm:
            labels = self._normalise(name, norm, labels)
        node = self._graph.latest(labels)
        if parameters and node:
            if name in (*_ADDS, "addcmul"):
                self._shift(node, labels, parameters[0].labels, output)
            if name in (*_SCALES, "addcmul"):
                self._scale(node, parameters[-1])
        elif isinstance(node, Embedding) and len(features) == 1:
            if name in _ADDS and constants and node.positions is None:
                node.positions, node.adds_constant = constants[0].expand(shape), True
            node.scale *= scalar if name == "mul" and scalar else 1
        elif output.is_complex() and name == "mul":
            self._rotate(labels, labels.flip(-1))
        is_normed_projection = isinstance(node, Normed) and isinstance(node.norm.source, Projection)
        if isinstance(node, (Projection, Scores)) or is_normed_projection:
            step = Step(name, here(), self._graph.before(labels, [Normed]), _real(output).clone(), scalar)
            step.parameter = parameters[0].labels.expand(shape) if parameters else None
            self._record(step, [table for table in constants if table.dim()])
        return labels

    def _record(self, step: Step, tables: list[Tensor]) -> None:
        if tables and tables[0].is_complex():  # a cosine and a sine
            tables = [part[..., None] for part in (tables[0].real, tables[0].imag)]
        steps = [dataclasses.replace(step, constant=table.expand(step.labels.shape)) for table in tables]
        self._graph.steps += steps or [step]

    def _rotate(self, own: Tensor, partners: Tensor) -> bool:
        """Notes that features of one projection, normed or not, are mixed in pairs, if they are."""
        own, partners = (self._graph.before(labels, [Normed]) for labels in (own, partners))
        node = self._graph.latest(own)
        if not isinstance(node, Projection) or not node.holds(own).all():
            return False
        node.partners[own - node.start] = partners
        return True

    def _integers(self, name: str, source: Operand, scalar: float | None, output: Tensor) -> Tensor:
        """Token ids keep their labels through copies; comparisons give constants."""
        are_ids = isinstance(source.node, Input) and not source.values.is_floating_point()
        if are_ids and name in ("eq", "ne") and scalar is not None:
            self._graph.special_ids.add(int(scalar))
        return source.labels if are_ids and output.dtype is not torch.bool else torch.tensor(0)

    def _join(self, name: str, features: list[Operand], shape: tuple[int, ...]) -> Tensor:
        first, last = features[0], features[-1]
        a, b = first.labels.expand(shape), last.labels.expand(shape)
        if torch.equal(a, b) or first.node is None or last.node is None:
            return a
        depth = max(first.node.depth, last.node.depth)
        if name == "mul" and isinstance(first.node, Projection) and isinstance(last.node, Projection):
            values = first.values.expand(shape), last.values.expand(shape)
            return self._graph.add(Gate(shape, depth, (a, b), values)).labels()
        if first.node is last.node and self._rotate(a, b):
            return a
        latest = torch.maximum(a, b)
        if isinstance(first.node, (Scores, Context)) and type(first.node) is type(last.node):
            return latest  # attention computed piece by piece
        return self._graph.add(Sum(shape, depth, latest, (first.node, last.node))).labels()

    def _normalise(self, name: str, norm: Norm, labels: Tensor) -> Tensor:
        norm.centres |= name in _ADDS
        norm.has_scaled |= name not in _ADDS
        if norm.output is None:
            norm.output = self._graph.add(Normed(tuple(labels.shape), norm.source.depth, norm, labels))
            if early := self._early_gains.pop(norm.source, None):
                self.give_gain(norm, early)
        return labels if self._graph.latest(labels) is norm.output else _shaped(norm.output.labels(), labels)

    def _scale(self, node: Node, gain: Operand) -> None:
        if isinstance(node, Normed) and node.norm.gain is None:
            self.give_gain(node.norm, gain)
        else:
            self._early_gains[node] = gain
            self._graph.gains.append((node, _vector(gain.labels)))

    def _shift(self, node: Node, labels: Tensor, shift: Tensor, output: Tensor) -> None:
        if isinstance(node, Normed) and node.norm.shift is None:
            node.norm.shift = _vector(shift)
        elif isinstance(node, Embedding) and len(_vector(shift)) == labels.shape[-1]:
            node.types = shift
        elif isinstance(node, Embedding):
            node.positions, node.adds_constant = shift.expand(labels.shape), False
        # In x + h @ w + b the bias meets a sum, and still belongs to the product.
        labels = self._graph.before(labels, [Sum])
        for owner in self._graph.owners(labels):
            if isinstance(owner, Projection):
                held = owner.holds(labels)
                owner.biases[labels[held] - owner.start] = shift.expand(labels.shape)[held]
                owner.values[labels[held] - owner.start] = output.detach()[held].to(owner.values.dtype)


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()


def _shaped(labels: Tensor, like: Tensor) -> Tensor:
    return labels.view(like.shape) if labels.numel() == like.numel() else like


def _broadcasts(tensor: Tensor, shape: tuple[int, ...]) -> bool:
    sizes = zip(reversed(tensor.shape), reversed(shape))
    return tensor.dim() <= len(shape) and all(size in (1, wanted) for size, wanted in sizes)


def _scalar(named: dict[str, Any], constants: list[Tensor]) -> float | None:
    """The operation's one constant number, if it has one."""
    for key in ("other", "min", "self"):
        if isinstance(named.get(key), (int, float)):
            return float(named[key])
    if len(constants) == 1 and constants[0].numel() == 1 and not constants[0].is_complex():
        return float(f"{float(constants[0]):.7g}")  # as it was written, before float32 rounded it
    return None
