"""Copies PyTorch's weights into a class's parameters, and its gradients back out."""

from __future__ import annotations

import re
from collections.abc import Mapping
from fractions import Fraction
from pathlib import Path

import torch
from torch import Tensor

from pyref.base import tensorfile
from pyref.base.errors import Refusal
from pyref.base.lines import at
from pyref.flow.graph import Parameter
from pyref.lift.anatomy import Anatomy
from pyref.subject.instance import Instance
from pyref.subject.masks import Unsupported


class WeightMap:
    is_enlarged = False

    def __init__(self, anatomy: Anatomy) -> None:
        graph = self._graph = anatomy.graph
        self._offsets = anatomy.offsets
        self.roles = anatomy.roles
        parameters = {node.name: node for node in graph.of_kind(Parameter)}
        own_shapes = {name: node.shape for name, node in parameters.items()}
        if own_shapes == {name: tuple(labels.shape) for name, labels in self.roles.items()}:
            # load_state_dict would fill such a class by name, so a swap or a transpose is a fault in it.
            self.roles = {name: node.labels() for name, node in parameters.items()}

        self._parameters = list(parameters.values())
        self.shapes = {name: tuple(labels.shape) for name, labels in self.roles.items()}
        self._growth: dict[str, Fraction] = {}  # of each parameter's rows, in a build that is wider
        size = 1 + sum(node.values.numel() for node in parameters.values())
        self._places = {name: _place(labels) for name, labels in self.roles.items()}
        self.blank = torch.zeros(size, dtype=torch.int8)
        uses = torch.bincount(torch.cat([labels.flatten() for labels in self.roles.values()]), minlength=size)
        spare = torch.zeros(size, dtype=torch.bool)
        for labels, value in anatomy.spares:
            self.blank[labels], spare[labels] = value, True
        self.unused = [name for name, node in parameters.items() if node not in graph.used]
        shared = []
        for name, node in parameters.items():
            labels = node.labels()
            if name in self.unused or name in anatomy.beside:
                continue
            if int(uses[labels].max()) > 1:
                shared.append(name)
            if not (uses[labels].any() or spare[labels].any()):
                where = at(graph.used[node])
                raise Refusal(f"its parameter {name} {list(node.shape)}, used{where}, has no counterpart")
        remarks = {
            "Used in several places that have weights of their own in PyTorch": shared,
            "Never used in forward": self.unused,
        }
        self.notes = [f"{remark}: {_some(names)}." for remark, names in remarks.items() if names]

    def owner(self, labels: Tensor) -> str:
        """The name of the last parameter that the labels belong to."""
        node = self._graph.latest(labels)
        assert isinstance(node, Parameter)
        return node.name

    def _check_shapes(self, weights: Mapping[str, Tensor]) -> None:
        for name, shape in self.shapes.items():
            if name in weights and (given := weights[name].shape) != shape:
                raise Unsupported(f"{name} is {list(given)} in a case, {list(shape)} in the class")

    def flat(self, weights: Mapping[str, Tensor], dtype: torch.dtype) -> Tensor:
        """The flat vector for these weights. What has no role does nothing."""
        self._check_shapes(weights)
        flat = self.blank.to(dtype)
        # Backwards, so that a parameter with two roles keeps its first: the second use is the slip.
        for name, place in reversed(self._places.items()):
            if (values := source_of(name, weights)) is not None:
                values = values.flatten().to(dtype)
                flat[place] = values - 1 if name in self._offsets else values
        return flat

    def fill(self, instance: Instance, path: Path) -> None:
        instance.load(self.flat(tensorfile.load(path), instance.dtype))

    def gradients(self, instance: Instance, shapes: Mapping[str, torch.Size]) -> dict[str, Tensor]:
        """A weight that the class lacks has a gradient of 0."""
        flat = instance.flat_gradient()
        return {
            f"grad.{name}": flat[self.roles[name]] if name in self.roles else flat.new_zeros(shape)
            for name, shape in shapes.items()
        }

    def describe(self) -> list[dict[str, str]]:
        return [{"name": name, "source": self._source(name, labels)} for name, labels in self.roles.items()]

    def _source(self, name: str, labels: Tensor) -> str:
        whole = self.spell(labels)
        if "in_proj" not in name or len(labels) % 3 or re.fullmatch(r"[\w.]+( transposed)?", whole):
            return whole
        return ", ".join(f"{role}: {self.spell(part)}" for role, part in zip("qkv", labels.chunk(3)))

    def spell(self, labels: Tensor) -> str:
        """Names the parameters that the labels belong to, and says how they are arranged."""
        owners = [node for node in self._graph.owners(labels) if isinstance(node, Parameter)]
        if not owners:
            return "none"
        if len(owners) > 1:
            patterns = {re.sub(r"\d+", "*", node.name) for node in owners}
            if len(patterns) == 1 and len(owners) > 3:
                return f"{owners[0].name} to {owners[-1].name}"
            return " + ".join(node.name for node in owners)
        (node,) = owners
        own, flat = node.labels(), labels.flatten()
        if torch.equal(own.flatten(), flat):
            return node.name
        if own.dim() == 2 and torch.equal(own.T.flatten(), flat):
            return f"{node.name} transposed"
        first = (int(flat[0]) - node.start) // own[0].numel()
        rows = own[first : first + len(labels)]
        if torch.equal(rows.flatten(), flat):
            growth = self._growth.get(node.name, 1)
            return f"{node.name}[{first * growth}:{(first + len(rows)) * growth}]"
        return f"{node.name} (rearranged)" if own.numel() == len(flat) else f"part of {node.name}"


def source_of(role: str, weights: Mapping[str, Tensor]) -> Tensor | None:
    """A case's weight for a role. A head that has none is tied."""
    return weights.get("embed_tokens.weight" if role == "head.weight" and role not in weights else role)


def _some(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def _place(labels: Tensor) -> Tensor | slice:
    """An index of the flat vector: a slice if it can be, which is far quicker to write to."""
    flat, first = labels.flatten(), int(labels.flatten()[0])
    is_run = torch.equal(flat, torch.arange(first, first + len(flat)))
    return slice(first, first + len(flat)) if is_run else flat
